"""One rank, against the oracle."""

import copy
import math

import pytest
import torch
from torch import nn

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import RECIPES, scales, step, tolerance

CURRENT = Float8CurrentScaling()


def make(in_features=48, out_features=32, **options):
    layer = distfp8.Linear(in_features, out_features, **options)
    if layer.bias is not None:
        nn.init.normal_(layer.bias, std=0.1)
    return layer


@pytest.mark.parametrize("name", RECIPES)
def test_matches_the_oracle_while_the_range_moves(device, name):
    recipe, expected_layer = RECIPES[name][0], RECIPES[name][1]()
    layer = make(device=device)
    for size in (1, 30, 0.01, 0.02, 0.5):
        x, dy = torch.randn(4, 8, 48, device=device) * size, torch.randn(4, 8, 32, device=device) / size
        expected = expected_layer.step(x, layer.weight, layer.bias, dy)
        for actual, wanted in zip(step(layer, x, dy, recipe), expected, strict=True):
            oracle.assert_close(actual, wanted, tolerance(device))
        oracle.assert_close(layer.bias.grad, dy.sum((0, 1)))
        layer.weight.data.mul_(1.3)


@pytest.mark.parametrize("shape", [(1, 712), (17, 712), (712,), (2, 1, 3, 712), (0, 712), (3, 0, 712)])
def test_any_shape(device, shape):
    layer = make(712, 90, device=device)
    x, dy = torch.randn(shape, device=device), torch.randn(*shape[:-1], 90, device=device)
    expected = oracle.Linear(oracle.Current).step(x, layer.weight, layer.bias, dy)
    for actual, wanted in zip(step(layer, x, dy, CURRENT), expected, strict=True):
        oracle.assert_close(actual, wanted, tolerance(device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("out_features", [32, 21])
def test_16_bit_layers(device, dtype, out_features):
    layer = make(48, out_features, device=device, params_dtype=dtype)
    x, dy = (torch.randn(32, width, device=device).to(dtype) for width in (48, out_features))
    expected = oracle.Linear(oracle.Current).step(x, layer.weight, layer.bias, dy)
    for actual, wanted in zip(step(layer, x, dy, CURRENT), expected, strict=True):
        assert actual.dtype == dtype
        oracle.assert_close(actual, wanted, torch.finfo(dtype).eps + tolerance(device))


def test_under_torch_autocast_masters_are_cast_once_and_get_fp32_gradients(device):
    layer = make(device=device)
    x, dy = (
        torch.randn(32, 48, device=device, requires_grad=True),
        torch.randn(32, 32, device=device).bfloat16(),
    )
    with torch.autocast(device, torch.bfloat16), distfp8.autocast(recipe=CURRENT):
        y = layer(x)
        y.backward(dy)
    expected = oracle.Linear(oracle.Current).step(x, layer.weight, layer.bias, dy)
    assert y.dtype == torch.bfloat16
    oracle.assert_close(y, expected[0], 2**-8 + tolerance(device))
    oracle.assert_close(x.grad, expected[1], tolerance(device))
    oracle.assert_close(layer.weight.grad, expected[2], tolerance(device))


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float64, False), (torch.float32, True)]
)
def test_outside_autocast_it_is_nn_linear(device, dtype, autocast):
    plain = nn.Linear(48, 32, device=device, dtype=dtype)
    layer = distfp8.Linear(48, 32, device=device, params_dtype=dtype)
    layer.load_state_dict(plain.state_dict(), strict=True)
    x, dy = torch.randn(5, 7, 48).to(plain.weight), torch.randn(5, 7, 32).to(plain.weight)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = [(*step(module, x, dy, None), module.bias.grad) for module in (layer, plain)]
    for actual, wanted in zip(*results, strict=True):
        assert actual.dtype == wanted.dtype
        oracle.assert_close(actual, wanted, 2**-8 if autocast else 1e-6)


@pytest.mark.parametrize("frozen", ["weight", "input", "both"])
def test_frozen_tensors(device, frozen):
    layer = make(device=device)
    layer.weight.requires_grad_(frozen == "input")
    x = torch.randn(32, 48, device=device, requires_grad=frozen == "weight")
    dy = torch.randn(32, 32, device=device)
    with distfp8.autocast():
        y = layer(x)
    y.backward(dy)
    expected = oracle.Linear(oracle.Delayed).step(x, layer.weight, layer.bias, dy)
    for tensor, wanted in ((x, expected[1]), (layer.weight, expected[2]), (layer.bias, dy.sum(0))):
        if tensor.requires_grad:
            oracle.assert_close(tensor.grad, wanted, tolerance(device))
        else:
            assert tensor.grad is None


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_a_non_finite_input_shows_in_its_step_only(device, name, bad):
    layer, recipe, expected_layer = make(device=device), RECIPES[name][0], RECIPES[name][1]()
    x, dy = torch.randn(16, 48, device=device), torch.randn(16, 32, device=device)
    poisoned = x.clone()
    poisoned[3, 5] = bad
    y, _, wgrad = step(layer, poisoned, dy, recipe)
    assert y.isnan().any(1).nonzero().tolist() == [[3]] and wgrad[:, 5].isnan().all()
    expected_layer.step(poisoned, layer.weight, layer.bias, dy)
    expected = expected_layer.step(x, layer.weight, layer.bias, dy)
    oracle.assert_close(step(layer, x, dy, recipe)[0], expected[0], tolerance(device))


def test_return_bias():
    layer, x = make(return_bias=True), torch.randn(4, 48)
    y, bias = layer(x)
    assert bias is layer.bias
    oracle.assert_close(y, x @ layer.weight.T)
    assert make(return_bias=True, bias=False)(x)[1] is None


def test_output_may_be_changed_in_place_and_the_graph_kept():
    layer, x = make(), torch.randn(2, 3, 48)
    with distfp8.autocast(recipe=CURRENT):
        loss = layer(x).relu_().sum()
    first = torch.autograd.grad(loss, layer.weight, retain_graph=True)[0]
    assert first.any() and torch.equal(first, torch.autograd.grad(loss, layer.weight)[0])


def test_blocks_nest():
    layer, x = make(), torch.randn(4, 48)
    with distfp8.fp8_autocast(fp8_recipe=CURRENT):
        with distfp8.autocast(enabled=False):
            exact = layer(x)
        rounded = layer(x)
    assert torch.equal(exact, layer(x))
    oracle.assert_close(rounded, oracle.Linear(oracle.Current).step(x, layer.weight, layer.bias, rounded)[0])


def test_default_initialization():
    layer = distfp8.Linear(256, 256)
    assert layer.weight.std().item() == pytest.approx(0.023, rel=0.02) and not layer.bias.any()


def test_meta_device_then_reset_parameters():
    with torch.device("meta"):
        layer = distfp8.Linear(48, 32, parallel_mode="column")
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.weight.tensor_model_parallel
    assert all(
        result.isfinite().all()
        for result in step(layer, torch.randn(4, 48), torch.randn(4, 32), DelayedScaling())
    )


def test_a_deep_copy_goes_on_alone_from_the_same_scales():
    layer, recipe, x, dy = make(), DelayedScaling(), torch.randn(4, 48), torch.randn(4, 32)
    step(layer, x, dy, recipe)
    twin, before = copy.deepcopy(layer), scales(layer)
    result = step(twin, 3 * x, dy, recipe)
    assert torch.equal(scales(layer), before)
    assert all(map(torch.equal, result, step(layer, 3 * x, dy, recipe)))
    assert torch.equal(scales(twin), scales(layer)) and twin.weight.partition_dim == -1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: make(name="fc")(torch.randn(4, 47)), ValueError, r"fc: .*\(4, 47\).* 48"),
        (lambda: make()(torch.randn(4, 48).bfloat16()), TypeError, "bfloat16.*float32"),
        (lambda: make(parallel_mode="rows"), ValueError, "parallel_mode"),
        (lambda: make(parallel_mode="row", tp_size=5), ValueError, r"in_features \(48\).*\(5\)"),
        (lambda: make(tp_size=2)(torch.randn(4, 48)), RuntimeError, "set_tensor_parallel_group"),
        (lambda: make(tp_group=[0, 1]), TypeError, "tp_group must be a ProcessGroup"),
        (lambda: make(ub_overlap_ag=True), ValueError, "ub_overlap_ag"),
        (lambda: distfp8.autocast(recipe="delayed").__enter__(), TypeError, "recipe must be"),
        (lambda: distfp8.autocast(CURRENT).__enter__(), TypeError, "recipe="),
        (lambda: distfp8.autocast(calibrating=True).__enter__(), ValueError, "calibrating"),
        (lambda: DelayedScaling(fp8_format=distfp8.recipe.Format.E5M2), ValueError, "fp8_format"),
        (lambda: DelayedScaling(amax_history_len=0), ValueError, "amax_history_len"),
        (lambda: DelayedScaling(amax_compute_algo="mean"), ValueError, "amax_compute_algo"),
        (lambda: Float8CurrentScaling(fp8_dpa=True), ValueError, "attention"),
        (lambda: make()(torch.randn(4, 48)).sum().backward(create_graph=True), RuntimeError, "second deriv"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
