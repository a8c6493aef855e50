"""A `Float8Tensor` as a layer's input or weight."""

import pytest
import torch
from torch import nn

import distfp8
import oracle
from distfp8 import ops
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling
from layers import MODES, Sharding, step, tolerance, uneven
from oracle import E4M3, E5M2
from probes import kernel_calls
from ranks import grid
from recipes import MAIN


def fixed(device="cpu", dtype=E4M3, **usage):
    """A scale that no recipe would choose, so a second cast shows."""
    return distfp8.Float8Quantizer(
        torch.tensor([13.0], device=device), torch.zeros(1, device=device), dtype, **usage
    )


def casts(calls):
    return calls["cast"] + calls["cast_blocks"]


def run(layer, x, weight, dy, recipe, quantizers, call=torch.func.functional_call):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    with distfp8.autocast(recipe=recipe):
        operands = quantizers[0](x), quantizers[1](weight)
        with kernel_calls() as calls:
            y = call(layer, {"weight": operands[1]}, operands[0])
    return (y, *torch.autograd.grad(y, (x, weight), dy)), casts(calls)


@pytest.mark.parametrize("usage", [{}, {"columnwise": False}, {"rowwise": False}], ids=str)
@pytest.mark.parametrize(
    "recipe", [DelayedScaling(warm_start=True), Float8CurrentScaling()], ids=["delayed", "current"]
)
def test_one_scale_is_used_as_it_is(device, recipe, usage):
    x, weight, dy = (uneven(*shape).to(device) for shape in ((5, 4, 32), (48, 32), (5, 4, 48)))
    layer = distfp8.Linear(32, 48, bias=False, device=device)
    found, count = run(layer, x, weight, dy, recipe, [fixed(device, **usage)] * 2)
    expected = oracle.Linear(oracle.Current)
    expected.activation.scale = expected.weight.scale = lambda _: 13
    assert count == 0
    for ours, theirs in zip(found, expected.step(x, weight, None, dy), strict=True):
        oracle.assert_close(ours, theirs, tolerance(device))


def in_blocks(name, **usage):
    if name == "mxfp8":
        return [distfp8.MXFP8Quantizer(E4M3, **usage)] * 2
    return [distfp8.Float8BlockQuantizer(E4M3, block_scaling_dim=dim, **usage) for dim in (1, 2)]


@pytest.mark.parametrize("name", ["blockwise", "mxfp8"])
def test_blocks_are_used_as_they_are(device, name):
    recipe, make_oracle = MAIN[name]
    x, weight, dy = (uneven(*shape).to(device) for shape in ((5, 8, 160), (48, 160), (5, 8, 48)))
    layer = distfp8.Linear(160, 48, bias=False, device=device)
    found, count = run(layer, x, weight, dy, recipe, in_blocks(name))
    assert count == 0
    for ours, theirs in zip(found, make_oracle().step(x, weight, None, dy), strict=True):
        oracle.assert_close(ours, theirs, tolerance(device))


@pytest.mark.parametrize(
    ("recipe", "quantizer"),
    [
        (Float8CurrentScaling(), fixed(dtype=E5M2)),
        (Float8CurrentScaling(), distfp8.MXFP8Quantizer(E4M3)),
        (Float8BlockScaling(), fixed()),
        (MXFP8BlockScaling(), distfp8.Quantizer(block_shape=(1, 32))),
        (None, fixed()),
    ],
)
def test_what_does_not_fit_is_decoded_and_cast(device, recipe, quantizer):
    if isinstance(quantizer, distfp8.Float8Quantizer):
        quantizer = fixed(device, quantizer.dtype)
    layer, (x, dy) = distfp8.Linear(32, 32, device=device), uneven(2, 32, 32).to(device)
    found = step(layer, quantizer(x), dy, recipe)
    torch.testing.assert_close(found, step(layer, quantizer(x).dequantize(), dy, recipe), rtol=0, atol=0)


def test_a_missing_copy_is_cast_from_the_decoded_values():
    layer, (x, weight, dy) = distfp8.Linear(32, 32, bias=False), uneven(3, 32, 32)
    quantizers = in_blocks("mxfp8", columnwise=False)
    found, count = run(layer, x, weight, dy, MXFP8BlockScaling(), quantizers)
    decoded = [quantizers[0](each).dequantize() for each in (x, weight)]
    assert count == 2
    for ours, theirs in zip(found, MAIN["mxfp8"][1]().step(*decoded, None, dy), strict=True):
        oracle.assert_close(ours, theirs)


def _on_ranks():
    weight, x, dy = uneven(3, 64, 64)
    for mode, sp in MODES:
        sharding = Sharding(mode, sp, grid(2)[0])
        # Each rank's part has a scale of its own, which a gather must not take for all.
        quantized = distfp8.Float8CurrentScalingQuantizer(E4M3)(sharding.input(x))
        decoded = sharding.wholes("dgrad", quantized.dequantize())[0]
        expected = oracle.Linear(oracle.Current)
        if (mode, sp) != ("column", True):
            expected.activation = type("AsItIs", (oracle.Current,), {"__call__": lambda _, x: x.double()})(
                E4M3
            )
        y = step(sharding.layer(weight), quantized, sharding.output(dy), Float8CurrentScaling())[0]
        oracle.assert_close(y, sharding.output(expected.step(decoded, weight, None, dy)[0]))

        quantized, layer = distfp8.MXFP8Quantizer(E4M3)(sharding.input(x)), sharding.layer(weight)
        with kernel_calls() as calls:
            found = step(layer, quantized, sharding.output(dy), MXFP8BlockScaling())
        assert casts(calls) == 2
        expected = step(layer, sharding.input(x), sharding.output(dy), MXFP8BlockScaling())
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_under_tensor_parallelism(ranks):
    ranks(2).run(_on_ranks)


@pytest.mark.parametrize(
    ("name", "backend"), [("current", "aot_eager"), ("blockwise", "aot_eager"), ("mxfp8", "inductor")]
)
def test_a_compiled_layer_does_the_same(name, backend):
    layer, (x, dy) = distfp8.Linear(32, 32, bias=False), uneven(2, 4, 8, 32)
    quantizers = [fixed()] * 2 if name == "current" else in_blocks(name)
    layer.weight = nn.Parameter(quantizers[1](layer.weight.detach()), requires_grad=False)

    def forward(x):
        with distfp8.autocast(recipe=MAIN[name][0]):
            return layer(quantizers[0](x))

    results = []
    for function in (forward, torch.compile(forward, backend=backend, fullgraph=True)):
        with kernel_calls() as calls:
            y = function(x.requires_grad_())
            results.append((y, *torch.autograd.grad(y, x, dy)))
        assert casts(calls) == 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_op_in_front_of_a_linear_op_takes_over_its_cast(compiled):
    linear, (x, dy) = ops.Linear(32, 32), uneven(2, 16, 32)
    model, recipe = ops.Sequential(ops.Quantize(), linear), Float8CurrentScaling()
    model.weight = linear.weight
    expected = step(linear, x, dy, recipe)
    with kernel_calls() as calls:
        found = step(
            torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model, x, dy, recipe
        )
    assert casts(calls) == 3
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
