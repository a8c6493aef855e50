"""The weight cache and fused weight gradients."""

import pytest
import torch

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import step, tolerance

CURRENT = Float8CurrentScaling()


class ThroughData(torch.optim.Optimizer):
    """Leaves `_version` alone, as fused optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(2)


def forward(layer, x, flag, recipe=CURRENT):
    with distfp8.autocast(recipe=recipe):
        return layer(x, is_first_microbatch=flag)


def test_the_cache_does_not_change_a_stateless_recipe(device):
    runs = []
    for caches in (False, True):
        torch.manual_seed(0)
        layer = distfp8.Linear(32, 16, device=device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(3):
            for index, x in enumerate(torch.randn(4, 16, 32, device=device)):
                forward(layer, x, index == 0 if caches else None).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(layer.weight)
    assert torch.equal(*runs)


def test_cached_bytes_keep_their_own_scale(device):
    layer, activation = distfp8.Linear(32, 16, bias=False, device=device), oracle.Delayed(oracle.E4M3)
    weight = oracle.round_trip(layer.weight, 1, oracle.E4M3)
    for index, x in enumerate(torch.randn(5, 16, 32, device=device)):
        y = forward(layer, x, index == 0, DelayedScaling())
        oracle.assert_close(y, activation(x) @ weight.T, tolerance(device))
        activation.update()
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 1].count_nonzero() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: ThroughData(layer.parameters()).step(),
        lambda layer: layer.weight.detach().mul_(2),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.data * 2)),
        lambda layer: layer.load_state_dict({"weight": layer.weight.data * 2}),
    ],
    ids=["optimizer", "in place", "new data", "new parameter", "load"],
)
def test_an_outdated_cache_is_refreshed(change):
    layer, x = distfp8.Linear(32, 16, bias=False), torch.randn(4, 32)
    before = forward(layer, x, True)
    change(layer)
    assert torch.equal(forward(layer, x, False), 2 * before)


def test_a_cache_filled_without_input_gradients_serves_dgrad():
    layer, x, dy = distfp8.Linear(32, 16), torch.randn(4, 32), torch.randn(4, 16)
    expected = step(layer, x, dy, CURRENT)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            forward(layer, x, True)
        assert all(map(torch.equal, step(layer, x, dy, CURRENT, is_first_microbatch=False), expected))


def test_evaluation_does_not_replace_the_bytes_that_training_reuses():
    layer, x, recipe = distfp8.Linear(32, 16), torch.randn(4, 32), DelayedScaling()
    forward(layer, x, True, recipe)
    expected = forward(layer, x, False, recipe)
    with torch.no_grad():
        assert not torch.equal(forward(layer, x, True, recipe), expected)
    assert torch.equal(forward(layer, x, False, recipe), expected)


def fused(device="cpu", out_features=16, **options):
    layer = distfp8.Linear(32, out_features, fuse_wgrad_accumulation=True, device=device, **options)
    layer.weight.main_grad = torch.full(layer.weight.shape, 7.0, device=device)
    return layer


def wgrad(x, dy, fp8=True):
    if not fp8:
        return (dy.double().T @ x.double()).cpu()
    return oracle.Current(oracle.E5M2)(dy).T @ oracle.Current(oracle.E4M3)(x)


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad_is_overwritten_after_true_and_else_added_to(device, dtype, fp8):
    layer, expected = fused(device, params_dtype=dtype), 7
    for flag in (None, False, True, False, None):
        x, dy = torch.randn(16, 32, device=device).to(dtype), torch.randn(16, 16, device=device).to(dtype)
        step(layer, x, dy, CURRENT if fp8 else None, is_first_microbatch=flag)
        expected = wgrad(x, dy, fp8) + (0 if flag else expected)
        oracle.assert_close(layer.weight.main_grad, expected, tolerance(device))
        assert layer.weight.grad is None and layer.bias.grad is not None


@pytest.mark.parametrize("tied", [False, True])
def test_a_weight_used_twice_gets_both_gradients(tied):
    first = second = fused()
    if tied:
        second = fused()
        second.weight = first.weight
    xs, dys = torch.randn(2, 4, 32), torch.randn(2, 4, 16)
    torch.autograd.backward([forward(first, xs[0], True), forward(second, xs[1], False)], list(dys))
    oracle.assert_close(first.weight.main_grad, wgrad(xs[0], dys[0]) + wgrad(xs[1], dys[1]))


def test_an_empty_first_microbatch_zeroes_main_grad(device):
    layer = fused(device)
    forward(layer, torch.ones(0, 32, device=device), True).sum().backward()
    assert not layer.weight.main_grad.any()


def test_megatron_attributes():
    layer, x, dy = fused(), torch.randn(4, 32), torch.randn(4, 16)
    weight = layer.weight
    weight.grad_added_to_main_grad, weight.zero_out_wgrad, weight.overwrite_main_grad = False, True, True
    step(layer, x, dy, CURRENT)
    assert weight.grad_added_to_main_grad and not weight.grad.any()
    oracle.assert_close(weight.main_grad, wgrad(x, dy))


def test_a_missing_main_grad_is_named():
    layer = distfp8.Linear(32, 16, fuse_wgrad_accumulation=True, name="fc")
    with pytest.raises(RuntimeError, match=r"fc: .*main_grad"):
        forward(layer, torch.randn(4, 32), True).sum().backward()


def test_a_pass_for_the_input_gradient_alone_leaves_main_grad_alone():
    layer, x, dy = fused(), torch.randn(4, 32, requires_grad=True), torch.randn(4, 16)
    y = forward(layer, x, True)
    torch.autograd.grad(y, x, dy, retain_graph=True)
    assert (layer.weight.main_grad == 7).all()
    y.backward(dy, inputs=[layer.weight])
    oracle.assert_close(layer.weight.main_grad, wgrad(x, dy))
