import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import block_oracle
import distfp8
import oracle
from distfp8 import Float8BlockQuantizer, MXFP8Quantizer, RecipeState
from distfp8.recipe import Float8BlockScaling, Float8RowwiseScaling, MixedScaling, MMParams, MXFP8BlockScaling
from layers import MODES, Sharding, step, tolerance, uneven
from oracle import E4M3
from probes import Trace, launches, saved_tensors
from ranks import grid
from recipes import BLOCKED, EVERY, MAIN, MIXES, VARIANTS

WHOLE = Sharding(None, False, None)
# A power of two rounds alike in any block until values underflow, so only these show a wrong amax at once.
ANY_SCALE = ["rowwise, hybrid, any scale", "blockwise, tiled activation"]


def _follows_the_oracle(name, sharding, tokens, features, outputs, device="cpu", steps=2):
    recipe, make_oracle = EVERY[name]
    weight, bias = (uneven(outputs, features) / 9).to(device), torch.randn(outputs, device=device)
    layer, expected = sharding.layer(weight, bias), make_oracle()
    for size in range(1, steps + 1):
        x, dy = (uneven(*tokens, width).to(device) * size for width in (features, outputs))
        sharding.check(layer, x, dy, recipe, expected.step(x, weight, bias, dy), tolerance(device))


@pytest.mark.parametrize("name", BLOCKED | VARIANTS)
def test_ragged_shapes(device, name):
    steps = 2 if EVERY[name][0].delayed() else 1
    _follows_the_oracle(name, WHOLE, (3, 47), 150, 135, device, steps)


@pytest.mark.parametrize("name", MIXES)
def test_mixes(name):
    _follows_the_oracle(name, WHOLE, (17,), 40, 24, steps=3)


@pytest.mark.parametrize("name", BLOCKED)
def test_degenerate_values(device, name):
    recipe, layer = BLOCKED[name][0], distfp8.Linear(40, 24, bias=False, device=device)
    y, dx, wgrad = step(layer, torch.zeros(0, 40, device=device), torch.zeros(0, 24, device=device), recipe)
    assert y.shape == (0, 24) and dx.shape == (0, 40) and not wgrad.any()
    x, dy = torch.randn(5, 40, device=device), torch.randn(5, 24, device=device)
    x[1], dy[2], x[3, 7] = 0, 0, torch.inf
    y, dx, _ = step(layer, x, dy, recipe)
    assert not y[1].any() and not dx[2].any() and y[3].isnan().all() and y[4].isfinite().all()


def _sharded(name, tp, mode, sp, block=128):
    size = block * tp
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole blocks")
        _follows_the_oracle(name, Sharding(mode, sp, grid(tp)[0]), (size // 2, 2), size, size)


@pytest.mark.parametrize(
    ("name", "mode", "sp"),
    [
        *((name, mode, sp) for name in ("mixed", *ANY_SCALE) for mode, sp in MODES[1:]),
        *(
            (name, mode, True)
            for name in (*BLOCKED, "blockwise, tiled gradient")
            for mode in ("column", "row")
        ),
        ("rowwise, plain wgrad", "row", False),
        ("mxfp8", "column", False),
        ("mxfp8", None, False),
    ],
)
def test_sharding_changes_nothing(ranks, name, mode, sp):
    ranks(2).run(_sharded, name, 2, mode, sp)


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("name", [ANY_SCALE[0], "mxfp8"])
def test_four_ranks(ranks, name, mode):
    ranks(4).run(_sharded, name, 4, mode, True, block=32)


def _traffic(name, mode):
    sharding = Sharding(mode, True, grid(2)[0])
    layer, x = sharding.layer(torch.randn(256, 256)), torch.randn(256, 256)
    with Trace() as trace, saved_tensors() as saved:
        step(layer, sharding.input(x), sharding.output(x), EVERY[name][0])
    large = [call.dtype for call in trace.gathers() if call.numel == x.numel()]
    return large, {tensor.itemsize for tensor in saved if tensor.numel() > x.numel() // 32}


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("name", ["rowwise", "blockwise", "mxfp8"])
def test_bytes_travel_and_are_saved(ranks, name, mode):
    assert ranks(2).run(_traffic, name, mode)[0] == ([torch.uint8] * 2, {1})


def _cut_blocks(name, mode):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _follows_the_oracle(name, Sharding(mode, True, grid(2)[0]), (10, 15), 256, 256)
    return sum("whole blocks" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize(
    "name", ["blockwise", "mxfp8", "blockwise, tiled activation", "blockwise, tiled gradient"]
)
def test_a_shard_that_cuts_blocks_is_cast_after_the_gather(ranks, name, mode):
    assert ranks(2).run(_cut_blocks, name, mode) == [1, 1]


def _narrow_shards():
    sharding, x, weight = Sharding("row", False, grid(2)[0]), uneven(8, 96), uneven(16, 96)
    with (
        pytest.warns(UserWarning, match="whole blocks of 128"),
        distfp8.autocast(recipe=Float8BlockScaling()),
    ):
        y = sharding.layer(weight)(sharding.input(x))
    halves = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
    oracle.assert_close(y, sum(BLOCKED["blockwise"][1]().step(*half, None, y)[0] for half in halves))


def test_blocks_start_anew_on_narrow_shards(ranks):
    ranks(2).run(_narrow_shards)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["mixed", *BLOCKED])
def test_cache_and_recompute_change_nothing(name, reentrant):
    recipe, weight, batches = MAIN[name][0], uneven(24, 40), torch.randn(3, 9, 40)
    results = []
    for plain in (True, False):
        layer, xs = WHOLE.layer(weight), batches.clone().requires_grad_()
        for index, x in enumerate(xs):
            with distfp8.autocast(recipe=recipe):
                y = layer(x, not index) if plain else checkpoint(layer, x, not index, use_reentrant=reentrant)
            y.square().sum().backward()
        results.append((xs.grad, layer.weight.grad))
    assert all(map(torch.equal, *results))


@pytest.mark.interpreter
@pytest.mark.parametrize(("name", "casts"), [("blockwise", 3), ("mxfp8", 3)])
def test_a_block_recipe_reads_each_tensor_once(triton_backend, name, casts):
    layer, x = distfp8.Linear(256, 256, bias=False), torch.randn(256, 256)
    with launches() as trace:
        step(layer, x, x, BLOCKED[name][0])
    assert sum("cast" in work or "amax" in work or "transpose" in work for work in trace.work) == casts


@pytest.mark.parametrize(
    ("quantizer", "block", "rule"),
    [
        (Float8BlockQuantizer(E4M3), (128, 128), {"power_of_two": True}),
        (Float8BlockQuantizer(E4M3, block_scaling_dim=1, force_pow_2_scales=False), (1, 128), {}),
        (MXFP8Quantizer(E4M3), (1, 32), {"e8m0": True}),
        (
            RecipeState(Float8RowwiseScaling(), mode="forward").make_quantizers()[0],
            (1, None),
            {"power_of_two": True},
        ),
    ],
    ids=["tiles", "runs", "mx", "rows"],
)
def test_block_quantizers(device, quantizer, block, rule):
    x = uneven(130, 200).to(device)
    data, scale_inv = block_oracle.encode(x, block, E4M3, **rule)
    for result in (quantizer(x), quantizer.make_empty(x.shape, device=device).quantize_(x)):
        assert torch.equal(result.fp8_data.view(torch.uint8).cpu(), data)
        assert torch.equal(result.scale_inv.float().cpu(), scale_inv)
        result.update_usage(rowwise_usage=False)
        oracle.assert_close(result.dequantize(), block_oracle.round_trip(x.T, block, E4M3, **rule).T, 1e-7)
    if block[0] == 1:
        with pytest.raises(ValueError, match="quantize again"):
            result.update_usage(rowwise_usage=True)


def test_recipe_state_follows_the_slots():
    x, weight, _ = RecipeState(Float8BlockScaling(), mode="forward", num_quantizers=3).make_quantizers()
    assert (x.block_scaling_dim, weight.block_scaling_dim) == (1, 2)
    x, weight = RecipeState(MixedScaling("current", 8.0), mode="forward", num_quantizers=2).make_quantizers()
    assert x(torch.ones(1)).fp8_data.float() == 448 and weight(torch.ones(1)).fp8_data.float() == 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MixedScaling(weight="static"), "weight must be"),
        (lambda: MixedScaling(gradient=0), "gradient must be"),
        (lambda: MixedScaling(activation=float("nan")), "activation must be"),
        (lambda: MixedScaling(activation=True), "activation must be"),
        (lambda: Float8BlockScaling(x_block_scaling_dim=2), "only one"),
        (lambda: Float8BlockScaling(w_block_scaling_dim=3), "1 or 2"),
        (lambda: Float8BlockScaling(fp8_gemm_fprop=MMParams(False)), "split accumulator"),
        (lambda: MXFP8BlockScaling(margin=1), "no margin"),
        (lambda: Float8RowwiseScaling("yes"), "True or False"),
    ],
)
def test_bad_recipes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
