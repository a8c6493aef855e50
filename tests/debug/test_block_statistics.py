"""Features that watch under the rowwise, block, MX and mixed recipes, against the block oracle."""

import warnings

import pytest
import torch
import torch.distributed as dist

import block_oracle
import distfp8
import oracle
from debugging import FP8_STATS, assert_logged, block_range, debugging, logged, section
from distfp8 import debug
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8RowwiseScaling,
    MixedScaling,
    MXFP8BlockScaling,
)
from layers import Sharding, step, uneven
from oracle import E4M3, E5M2
from probes import Trace
from ranks import grid
from recipes import EVERY, MX, ROW, RUN, TILE, WHOLE

OPERANDS, SUFFIXES = ["activation", "weight", "gradient"], ["", "_columnwise"]
CURRENT, ROWWISE, BLOCK = "fp8_current_scaling_", "fp8_rowwise_scaling_", "fp8_block_scaling_"
POWER_OF_TWO, E8M0 = {"power_of_two": True}, {"e8m0": True}
# prefix: (the block of each operand, the rule)
SCHEMES = {
    CURRENT: ([WHOLE] * 3, {}),
    ROWWISE: ([ROW] * 3, POWER_OF_TWO),
    BLOCK: ([RUN, TILE, RUN], POWER_OF_TWO),
    "mxfp8_": ([MX] * 3, E8M0),
}
# recipe: (its prefix, its blocks and rule, the gradient's format)
RUNNING = {
    "rowwise": (ROWWISE, SCHEMES[ROWWISE], E4M3),
    "blockwise": (BLOCK, SCHEMES[BLOCK], E4M3),
    "mxfp8": ("mxfp8_", SCHEMES["mxfp8_"], E4M3),
    "blockwise, tiled activation": (BLOCK, ([TILE, RUN, RUN], {}), E5M2),
    "current, power of two": (CURRENT, ([WHOLE] * 3, POWER_OF_TWO), E5M2),
}
UNSHARDED = Sharding(None, False, None)
pytestmark = pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")


def fp8_stats(prefixes=("", *SCHEMES), tensors=OPERANDS, stats=FP8_STATS):
    names = [prefix + stat + suffix for prefix in prefixes for stat in stats for suffix in SUFFIXES]
    return section(LogFp8TensorStats={"tensors": tensors, "stats": names})


def lost(x, block, rule, dtype=E4M3, columnwise=False):
    x = x.detach().cpu().flatten(0, -2)
    x = x.T if columnwise else x
    code, scale_inv = block_oracle.encode(x, block, dtype, **rule)
    rounded = block_oracle.decode(code, scale_inv, block, dtype)
    return {
        "underflows%": 100 * float(x.count_nonzero() - rounded.count_nonzero()) / x.numel(),
        "overflows%": 0,
        "scale_inv_min": float(scale_inv.min()),
        "scale_inv_max": float(scale_inv.max()),
        "mse": float((x - rounded).square().mean()),
    }


def wild(*shape):
    """Sizes differ by row and by column, so that every block shape loses something else."""
    return uneven(*shape) * (3 * torch.randn(*shape[:-1], 1)).exp() * (3 * torch.randn(shape[-1])).exp()


def _follow_the_oracle(log_dir, name, sharding, tokens, widths, prefixes=("", *SCHEMES), device="cpu"):
    x, weight, dy = wild(*tokens, widths[0]), wild(widths[1], widths[0]), wild(*tokens, widths[1])
    with debugging(log_dir, fp8_stats(prefixes)):
        parts = sharding.input(x).to(device), sharding.output(dy).to(device)
        step(sharding.layer(weight.to(device), name="fc"), *parts, EVERY[name][0])
        debug.step()
    if dist.is_initialized() and dist.get_rank():
        return
    log, (own_prefix, own, gradient_dtype) = logged(log_dir), RUNNING[name]
    for prefix in prefixes:
        blocks, rule = own if prefix in ("", own_prefix) else SCHEMES[prefix]
        operands = zip(OPERANDS, (x, weight, dy), blocks, (E4M3, E4M3, gradient_dtype), strict=True)
        for tensor, whole, block, dtype in operands:
            for columnwise, suffix in enumerate(SUFFIXES):
                expected = lost(whole, block, rule, dtype, columnwise)
                assert_logged(log, (0, "fc", tensor), expected, prefix, suffix)


@pytest.mark.parametrize("name", RUNNING)
def test_every_prefix_under_every_recipe(tmp_path, name):
    _follow_the_oracle(tmp_path, name, UNSHARDED, (3, 47), (150, 135))


def test_on_each_back_end(tmp_path, device):
    _follow_the_oracle(tmp_path, "mxfp8", UNSHARDED, (35,), (40, 33), ["", ROWWISE], device)


def _sharded(log_dir, name, mode, sp, tokens, tp=2):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*what-if")
        _follow_the_oracle(log_dir, name, Sharding(mode, sp, grid(tp)[0]), tokens, (128 * tp, 128 * tp))


@pytest.mark.parametrize(
    ("name", "mode", "sp"),
    [
        ("rowwise", None, True),
        ("rowwise", "column", False),
        ("rowwise", "row", False),
        ("blockwise", "column", True),
        ("blockwise", "row", True),
    ],
)
def test_sharding_changes_no_statistic(ranks, tmp_path, name, mode, sp):
    ranks(2).run(_sharded, tmp_path, name, mode, sp, (128, 2))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("rowwise", "column"),
        ("rowwise", "row"),
        ("blockwise", "row"),
        ("mxfp8", "column"),
        ("blockwise, tiled activation", "column"),
        ("current, power of two", "row"),
    ],
)
def test_a_gathered_shard_that_cuts_blocks_has_the_bytes_of_the_whole(ranks, tmp_path, name, mode):
    tokens = (10, 15) if mode == "column" else (12, 12)
    ranks(2).run(_sharded, tmp_path, name, mode, True, tokens)


def _cut_in_triton(log_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFP8_BACKEND", "triton")
        _follow_the_oracle(log_dir, "mxfp8", Sharding("column", True, grid(2)[0]), (38,), (32, 64), [""])


@pytest.mark.interpreter
def test_cut_blocks_in_triton(ranks, tmp_path, triton_backend):
    ranks(2).run(_cut_in_triton, tmp_path)


def values_of(dumped):
    data = dumped["data"].flatten(0, -2)
    code, scale_inv = data.view(torch.uint8), dumped["scale_inv"].float()
    return block_oracle.decode(code, scale_inv, dumped["block_shape"], data.dtype).view(dumped["data"].shape)


def both_round_trips(x, block, rule):
    matrix = x.flatten(0, -2)
    return [block_oracle.round_trip(matrix, b, E4M3, **rule).view(x.shape) for b in (block, block[::-1])]


@debug.register_feature
class Remembering:
    def inspect_tensor(self, config, layer_name, **seen):
        Remembering.last = seen


def _batch_first(log_dir, mode):
    """Each rank holds 12 tokens of each of 5 sequences."""
    rank, tensor = dist.get_rank(), "activation" if mode == "column" else "gradient"
    sharding, whole, other = Sharding(mode, True, grid(2)[0]), wild(5, 24, 64), wild(5, 24, 64)
    layer = sharding.layer(uneven(64, 64), name="fc")
    layout = layer._linear_state.identity.layout
    layer._linear_state.identity.layout = type(layout)(mode, True, layout.group, sequence_dim=1)
    parts = whole.chunk(2, 1)[rank], other.chunk(2, 2)[rank]
    ranges = [{"max_blockwise_dynamic_range": {"block_size": 4, "dims": 2}}]
    watching = {
        "DumpTensors": {"tensors": tensor, "quantized_tensor": True},
        "LogTensorStats": {"tensors": [tensor, "output", "dgrad"], "stats": ranges},
        "Remembering": {"tensors": tensor},
    }
    with debugging(log_dir, fp8_stats(["", BLOCK], tensor), **watching):
        step(layer, *(parts if mode == "column" else parts[::-1]), MXFP8BlockScaling())
        debug.step()
    dump = torch.load(next(log_dir.glob(f"tensor_dumps/rank_{rank}/*/*.pt")), weights_only=True)
    names = [
        ("quantized", "rowwise_quantized_tensor"),
        ("quantized_columnwise", "columnwise_quantized_tensor"),
    ]
    for (key, keyword), expected in zip(names, both_round_trips(whole, MX, E8M0), strict=True):
        assert torch.equal(values_of(dump[key]), expected.chunk(2, 1)[rank])
        assert torch.equal(Remembering.last[keyword].dequantize().double(), expected.chunk(2, 1)[rank])
    if rank == 0:
        log, where = logged(log_dir), (0, "fc", tensor)
        assert_logged(log, where, lost(whole, MX, E8M0, columnwise=True), suffix="_columnwise")
        assert_logged(log, where, lost(whole, RUN, POWER_OF_TWO, columnwise=True), BLOCK, "_columnwise")
        stat = "max_blockwise_dynamic_range_block_size_4_dims_2" + "_max_over_orientations" * (
            mode == "column"
        )
        assert_logged(log, where, {stat: block_range(whole, 4, 4)})


@pytest.mark.parametrize("mode", ["column", "row"])
def test_dumps_and_hooks_see_the_bytes_of_a_late_cast(ranks, tmp_path, mode):
    ranks(2).run(_batch_first, tmp_path, mode)


def _collectives(log_dir):
    sharding = Sharding("column", True, grid(2)[0])
    layers, x, counts = [sharding.layer(uneven(256, 32), name=name) for name in "abc"], uneven(10, 32), []
    for sections in ([], [fp8_stats(stats=["mse"])]):
        with debugging(log_dir, *sections):
            for _ in range(2):
                with Trace() as trace:
                    for layer in layers:
                        step(layer, x, torch.ones(20, 128), MXFP8BlockScaling())
                    debug.step()
        counts.append(len(trace.collectives))
    return counts[1] - counts[0]


def test_late_casts_and_all_what_ifs_share_one_collective(ranks, tmp_path):
    assert ranks(2).run(_collectives, tmp_path) == [4, 4]


def _narrow(log_dir):
    sharding, x = Sharding("row", False, grid(2)[0]), wild(8, 96)
    with debugging(log_dir, fp8_stats([BLOCK], "activation")):
        with pytest.warns(UserWarning, match="fc: the activation is not split into whole blocks of 128"):
            step(sharding.layer(uneven(4, 96), name="fc"), sharding.input(x), x[:, :4], DelayedScaling())
        debug.step()
    return x


def test_a_what_if_starts_its_blocks_anew_where_the_recipe_would(ranks, tmp_path):
    x = ranks(2).run(_narrow, tmp_path)[0]
    assert_logged(logged(tmp_path), (0, "fc", "activation"), lost(x, (1, 48), POWER_OF_TWO), BLOCK)


def test_one_copy_never_stands_for_another(tmp_path):
    layer, x, dy = distfp8.Linear(40, 40, name="fc"), wild(40, 40), wild(40, 40)
    layer.requires_grad_(False)
    dumps = {"tensors": "gradient", "quantized_tensor": True}
    with debugging(tmp_path, fp8_stats(["", "mxfp8_"]), DisableFP8GEMM={"gemms": "dgrad"}, DumpTensors=dumps):
        with pytest.warns(UserWarning, match="copies that no GEMM needs"):
            step(layer, x, dy, MXFP8BlockScaling())
            debug.step()
            step(layer.requires_grad_(), x, dy, MXFP8BlockScaling())
        debug.step()
    log = logged(tmp_path)
    assert (0, "fc", "activation", "mse_columnwise") not in log and (1, "fc", "gradient", "mse") not in log
    assert_logged(log, (0, "fc", "activation"), lost(x, MX, E8M0, columnwise=True), "mxfp8_", "_columnwise")
    assert_logged(log, (1, "fc", "gradient"), lost(dy, MX, E8M0), "mxfp8_")
    assert list(torch.load(next(tmp_path.rglob("*.pt")), weights_only=True)) == ["quantized_columnwise"]


def test_a_prefix_does_not_describe_a_features_cast(tmp_path):
    layer, x = distfp8.Linear(40, 40, name="fc"), wild(40, 40)
    fake = {"gemms": "fprop", "tensors": "activation", "quant_format": "FP8E5M2"}
    with debugging(tmp_path, fp8_stats(["", "mxfp8_"], "activation"), FakeQuant=fake):
        step(layer, x, x, MXFP8BlockScaling())
        debug.step()
    assert_logged(logged(tmp_path), (0, "fc", "activation"), lost(x, WHOLE, {}, E5M2))
    assert_logged(logged(tmp_path), (0, "fc", "activation"), lost(x, MX, E8M0), "mxfp8_")


def test_the_rowwise_prefix_follows_a_plain_wgrad_and_works_outside_fp8(tmp_path):
    layer, x = distfp8.Linear(40, 40, name="fc"), wild(40, 40)
    with debugging(tmp_path, fp8_stats([ROWWISE])):
        for recipe in (Float8RowwiseScaling(high_precision_wgrad=True), None):
            step(layer, x, x, recipe)
            debug.step()
    for number, block in enumerate([WHOLE, ROW]):
        expected = lost(layer.weight, block, POWER_OF_TWO, columnwise=True)
        assert_logged(logged(tmp_path), (number, "fc", "weight"), expected, ROWWISE, "_columnwise")
        assert_logged(logged(tmp_path), (number, "fc", "gradient"), lost(x, ROW, POWER_OF_TWO), ROWWISE)


def test_mixed_scaling_is_judged_tensor_by_tensor(tmp_path):
    layer, x = distfp8.Linear(40, 40, bias=False, name="fc"), wild(40, 40)
    recipe, current = MixedScaling(4.0, "delayed", "current"), oracle.Current(E4M3)
    with debugging(tmp_path, fp8_stats(["", CURRENT]), fp8_stats(["fp8_delayed_scaling_"], "weight")):
        step(layer, x, x, recipe)
        debug.step()
    log = logged(tmp_path)
    assert_logged(log, (0, "fc", "activation"), {"overflows%": 100 * float((x.abs() > 112).sum()) / 1600})
    assert_logged(log, (0, "fc", "activation"), lost(x, WHOLE, {}), CURRENT)
    assert_logged(log, (0, "fc", "weight"), {"fp8_delayed_scaling_scale_inv_max": 1})
    with debugging(tmp_path, PerTensorScaling={"gemms": "fprop", "tensors": OPERANDS}):
        oracle.assert_close(step(layer, x, x, recipe)[0], current(x) @ current(layer.weight).T)
        with pytest.raises(RuntimeError, match="needs a delayed or static scale, but the activation of fc"):
            step(layer, x, x, Float8BlockScaling())
    with (
        debugging(tmp_path, fp8_stats(["fp8_delayed_scaling_"])),
        pytest.raises(RuntimeError, match="MixedScaling with a delayed activation"),
    ):
        step(layer, x, x, recipe)


def test_a_hook_gets_both_copies_and_a_quantizer_that_repeats_them(tmp_path):
    x = wild(3, 50, 140)
    with debugging(tmp_path, Remembering={"tensors": "activation"}):
        step(distfp8.Linear(140, 8), x, torch.ones(3, 50, 8), Float8BlockScaling())
    seen, (rowwise, columnwise) = Remembering.last, both_round_trips(x, RUN, POWER_OF_TWO)
    assert torch.equal(seen["rowwise_quantized_tensor"].dequantize().double(), rowwise)
    assert torch.equal(seen["quantizer"](x).dequantize().double(), rowwise)
    assert torch.equal(seen["columnwise_quantized_tensor"].dequantize().double(), columnwise)


@pytest.mark.parametrize("way", ["quantizer", "one tensor", "two tensors"])
def test_inspect_tensor_takes_block_quantizers(tmp_path, way):
    x, quantizer = (
        wild(140, 150),
        distfp8.Float8BlockQuantizer(E4M3, block_scaling_dim=1, force_pow_2_scales=False),
    )
    given = {"quantizer": quantizer} if way == "quantizer" else {"rowwise_quantized_tensor": quantizer(x)}
    with debugging(tmp_path, fp8_stats()):
        if way == "two tensors":
            only_rows = given["rowwise_quantized_tensor"]
            only_rows.update_usage(columnwise_usage=False)
            with pytest.raises(ValueError, match="has no columnwise copy"):
                debug.inspect_tensor("fc", "activation", x, columnwise_quantized_tensor=only_rows)
            given["columnwise_quantized_tensor"] = quantizer(x)
        debug.inspect_tensor("fc", "activation", x, **given)
        debug.step()
    for prefix, block, rule in [("", RUN, {}), (BLOCK, RUN, {}), ("mxfp8_", MX, E8M0), (CURRENT, WHOLE, {})]:
        for columnwise, suffix in enumerate(SUFFIXES):
            expected = lost(x, block, rule, columnwise=columnwise)
            assert_logged(logged(tmp_path), (0, "fc", "activation"), expected, prefix, suffix)
