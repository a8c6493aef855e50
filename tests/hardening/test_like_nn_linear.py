"""What works with `nn.Linear` works with every layer and every recipe."""

import copy
import io
import weakref

import pytest
import torch

import distfp8
from models import KINDS, Model, assert_same, batch
from probes import saved_tensors

# Every layer with delayed scales, which have state, and with a block recipe. Every recipe in two layers.
CASES = [(kind, "delayed") for kind in KINDS] + [
    ("Linear", "current"),
    ("Linear", "blockwise"),
    ("converted", "warm"),
    ("converted", "mixed"),
    ("converted", "rowwise"),
    ("LayerNormLinear", "rowwise"),
    ("LayerNormLinear", "plain wgrad"),
    ("LayerNormMLP", "warm"),
    ("LayerNormMLP", "mxfp8"),
    ("LayerNormMLP", "plain wgrad"),
    ("TransformerLayer", "current"),
    ("TransformerLayer", "blockwise"),
    ("ops", "mixed"),
    ("ops", "mxfp8"),
]
pytestmark = [
    pytest.mark.filterwarnings("ignore:MXFP8"),
    pytest.mark.parametrize(("kind", "recipe"), CASES),
]


def trained(kind, recipe):
    """With scales that have moved and a cached weight."""
    model = Model(kind, recipe)
    model.step(*batch(1), True)
    return model


def test_copies_go_on_alone(kind, recipe):
    model, file = trained(kind, recipe), io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = [*model.step(*batch(2)), *model.step(*batch(3))]
    for other in copies:
        assert_same([*other.step(*batch(2)), *other.step(*batch(3))], expected)


def test_to_converts_the_weights_and_keeps_the_scales(kind, recipe):
    model, x_and_dy = trained(kind, recipe), batch(2).bfloat16()
    fresh = Model(kind, recipe, seed=1).bfloat16()
    fresh.load_state_dict(model.state_dict())
    assert_same(model.to(torch.bfloat16).step(*x_and_dy, False), fresh.step(*x_and_dy, True))
    with model.to("meta").fp8():
        assert model(x_and_dy[0].to("meta"), False).shape == x_and_dy[0].shape


@pytest.mark.parametrize("first", [True, False], ids=["first of all", "between steps"])
def test_inference_mode_leaves_no_trace(kind, recipe, first):
    model, untouched = ((Model if first else trained)(kind, recipe) for _ in range(2))
    with torch.inference_mode(), model.fp8():
        evaluated = model(batch(2)[0])
        model(1000 * batch(4)[0], True)
    expected = untouched.step(*batch(2))
    assert_same([evaluated, *model.step(*batch(2))], [expected[0], *expected])
    assert_same(model.step(*batch(3), False), untouched.step(*batch(3), False))


def test_a_retained_graph_gives_its_gradients_again(kind, recipe):
    model, (x, dy) = trained(kind, recipe), batch(2)
    with model.fp8():
        y = model(x.requires_grad_(), False)
    # Each pass moves a delayed gradient scale, until the layers' histories have settled one after another.
    count = 12 if model.recipe.delayed() else 2
    passes = [
        torch.autograd.grad(y, [x, *model.parameters()], dy, retain_graph=i > 0) for i in range(count)[::-1]
    ]
    assert_same(passes[-1], passes[-2])
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(dy)


def test_strides_change_nothing(kind, recipe):
    x, dy = batch(2)
    row = dy[:1, :1].expand_as(dy)
    views = [
        (x.permute(2, 1, 0).contiguous().permute(2, 1, 0), dy.transpose(0, 1).contiguous().transpose(0, 1)),
        (torch.stack([x, x], -1)[..., 1], torch.cat([dy, dy], -1)[..., 3:43]),
        (row, row),
    ]
    for view in views:
        found, expected = (
            trained(kind, recipe).step(*pair) for pair in (view, [v.contiguous() for v in view])
        )
        # Sums over tokens in high precision may take another order.
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_any_number_of_leading_dimensions(kind, recipe):
    shapes = [(0, 2), (1, 1), (17, 1)] + [(), (0,), (2, 0, 3), (2, 1, 3, 2)] * (kind != "TransformerLayer")
    for shape in shapes:
        x, dy = batch(2, shape)
        y, dx, *gradients = Model(kind, recipe).step(x, dy)
        assert y.shape == dx.shape == x.shape
        if not x.numel():
            assert not any(gradient.any() for gradient in gradients)
        elif kind != "TransformerLayer":
            flat = Model(kind, recipe).step(x.reshape(-1, x.shape[-1]), dy.reshape(-1, x.shape[-1]))
            assert_same(
                [y.flatten(), dx.flatten(), *gradients], [flat[0].flatten(), flat[1].flatten(), *flat[2:]]
            )


def test_an_overflow_spoils_only_its_own_step(kind, recipe):
    for position in range(2):
        model, pair = trained(kind, recipe), batch(2)
        pair[position, 1, 1, 1] = torch.inf
        gradients = model.step(*pair)[2:]
        assert not all(gradient.isfinite().all() for gradient in gradients)
        assert all(result.isfinite().all() for result in model.step(*batch(2)))


def test_fp8_copies_are_freed(kind, recipe):
    def bytes_alive_after_a_step():
        with saved_tensors() as saved:
            model.step(*batch(1), True)
        copies = [weakref.ref(tensor.untyped_storage()) for tensor in saved if tensor.itemsize == 1]
        saved.clear()
        return lambda: sum(copy().nbytes() for copy in copies if copy() is not None)

    model = Model(kind, recipe)
    for free in (distfp8.clear_weight_caches, torch.nn.Module.float, lambda model: delattr(model, "layer")):
        alive = bytes_alive_after_a_step()
        assert bool(alive()) == (kind != "ops")
        free(model)
        assert not alive()
