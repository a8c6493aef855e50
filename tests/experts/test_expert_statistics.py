"""The debugger sees each expert as the dense layer that it would be, however the experts are sharded."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import block_oracle
import distfp8
import distfp8_kernels
import oracle
from debugging import (
    FP8_STATS,
    STATS,
    TENSORS,
    assert_logged,
    debugging,
    fp8_statistics,
    logged,
    section,
    statistics,
)
from distfp8 import debug
from distfp8_kernels import Groups
from experts_oracle import Experts, assert_each_expert_close, layer_with, step, tokens, weights
from oracle import E4M3, E5M2
from ranks import grid
from recipes import MAIN, MX, ROW, RUN, TILE, WHOLE

OPERANDS, COUNTS = TENSORS[:3], [0, 1, 17, 140]
# For the activation, the weight and the gradient: the blocks, the rule, and the gradient's format.
CASTS = {
    "current": ([WHOLE] * 3, {}, E5M2),
    "rowwise": ([ROW] * 3, {"power_of_two": True}, E4M3),
    "blockwise": ([RUN, TILE, RUN], {"power_of_two": True}, E4M3),
    "mxfp8": ([MX] * 3, {"e8m0": True}, E4M3),
}
PREFIXES = {"current": "fp8_current_scaling_", "rowwise": "fp8_rowwise_scaling_", "mxfp8": "mxfp8_"}
CURRENT = MAIN["current"][0]
pytestmark = pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")


def watching(*what_ifs):
    """Selects the layer by its own name."""
    prefixes = ["", *(PREFIXES[name] for name in what_ifs)]
    names = [prefix + stat + end for prefix in prefixes for stat in FP8_STATS for end in ("", "_columnwise")]
    return section(
        {"exact_layer_names": ["fc"]},
        LogTensorStats={"tensors": TENSORS, "stats": STATS},
        LogFp8TensorStats={"tensors": OPERANDS, "stats": names},
    )


def lost(x, block, rule, dtype):
    code, scale_inv = block_oracle.encode(x, block, dtype, **rule)
    x, rounded = x.cpu(), block_oracle.decode(code, scale_inv, block, dtype)
    return {
        "underflows%": 100 * float(x.count_nonzero() - rounded.count_nonzero()) / x.numel(),
        "overflows%": 0,
        "scale_inv_min": float(scale_inv.min()),
        "scale_inv_max": float(scale_inv.max()),
        "mse": float((x - rounded).square().mean()),
    }


def assert_statistics(log, where, *parts):
    """A GEMM's result is known only to its rounding, which a mean or a smallest element would magnify."""
    expected = statistics(*parts)
    if where[2] not in OPERANDS:
        assert log[*where, "mean"]["value"] == pytest.approx(expected.pop("mean"), abs=1e-5 * expected["std"])
        del expected["dynamic_range"]
    assert_logged(log, where, expected)


def assert_experts_logged(log, at, name, what_ifs, x, counts, weight, dy):
    y, dx, dw = Experts(MAIN[name][1], len(counts)).step(x, counts, weight, None, dy)
    by_expert = x.split(counts), weight, dy.split(counts), y.split(counts), dx.split(counts), dw
    for expert, (count, *tensors) in enumerate(zip(counts, *by_expert, strict=True)):
        layer = f"fc.expert_{expert}"
        assert log[at, layer, "tokens", "count"]["value"] == count
        assert {record["expert"] for key, record in log.items() if key[1] == layer} == {expert}
        for index, (tensor, whole) in enumerate(zip(TENSORS, tensors, strict=True)):
            if not len(whole):
                assert not any(key[:3] == (at, layer, tensor) for key in log)
                continue
            assert_statistics(log, (at, layer, tensor), whole)
            for cast in (None, *what_ifs) if tensor in OPERANDS else ():
                (blocks, rule, _), dtype = CASTS[cast or name], CASTS[name][2] if index == 2 else E4M3
                for matrix, suffix in ((whole, ""), (whole.T, "_columnwise")):
                    expected = lost(matrix, blocks[index], rule, dtype)
                    assert_logged(log, (at, layer, tensor), expected, PREFIXES.get(cast, ""), suffix)


@pytest.mark.parametrize("name", CASTS)
def test_each_expert_has_the_statistics_of_a_dense_layer(tmp_path, name):
    x, weight, dy = tokens(COUNTS, 40), weights(4, 24, 40), tokens(COUNTS, 24)
    with debugging(tmp_path, watching(*PREFIXES)):
        step(layer_with(weight, name="fc"), x, COUNTS, dy, MAIN[name][0])
        debug.step()
    assert_experts_logged(logged(tmp_path), 0, name, PREFIXES, x, COUNTS, weight, dy)


def test_each_expert_s_delayed_scale_is_logged_and_a_delayed_wgrad_is_seen(tmp_path):
    counts, layer = [3, 0, 18], layer_with(weights(3, 8, 16), name="fc", delay_wgrad_compute=True)
    x = tokens(counts, 16)
    with debugging(tmp_path, watching()):
        for size in (1, 2):
            with distfp8.autocast(recipe=MAIN["delayed"][0]):
                y = layer((size * x).requires_grad_(), counts)
            y.sum().backward()
            layer.backward_dw()
            debug.step()
    log = logged(tmp_path)
    for expert, rows in ((0, x[:3]), (2, x[3:])):
        expected = fp8_statistics(E4M3, (2 * rows, oracle.scale_for(oracle.amax(rows), E4M3)))
        assert_logged(log, (1, f"fc.expert_{expert}", "activation"), expected)
        assert log[1, f"fc.expert_{expert}", "wgrad", "cur_amax"]["value"] > 0


@pytest.mark.interpreter
def test_the_triton_kernel_reads_an_expert_s_view_of_a_grouped_copy(tmp_path, triton_backend, monkeypatch):
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    monkeypatch.setattr(
        distfp8_kernels, "fp8_statistics", pytest.importorskip("distfp8_kernels.gpu").fp8_statistics
    )
    counts = [3, 0, 18]
    x, weight, dy = tokens(counts, 16), weights(3, 16, 16), tokens(counts, 16)
    stats = {"tensors": ["activation"], "stats": ["mse", "mse_columnwise"]}
    with debugging(tmp_path, LogFp8TensorStats=stats):
        step(layer_with(weight, name="fc"), x, counts, dy, MAIN["rowwise"][0])
        debug.step()
    for matrix, suffix in ((x[3:], ""), (x[3:].T, "_columnwise")):
        expected = {"mse": lost(matrix, ROW, CASTS["rowwise"][1], E4M3)["mse"]}
        assert_logged(logged(tmp_path), (0, "fc.expert_2", "activation"), expected, suffix=suffix)


def test_rows_that_belong_to_nobody_are_not_measured(tmp_path):
    x, weight, dy = tokens(COUNTS, 40), weights(4, 24, 40), tokens(COUNTS, 24)
    padded_x, padded_dy = (torch.cat([each, torch.full_like(each[:5], math.nan)]) for each in (x, dy))
    counts = Groups.unchecked(torch.tensor(COUNTS), len(padded_x))
    with debugging(tmp_path, watching()):
        step(layer_with(weight, single=True, name="fc"), padded_x, counts, padded_dy, MAIN["blockwise"][0])
        debug.step()
    assert_experts_logged(logged(tmp_path), 0, "blockwise", (), x, COUNTS, weight, dy)


def test_a_step_that_logs_nothing_does_not_read_the_counts(tmp_path, monkeypatch):
    counts, layer = Groups.unchecked(torch.tensor([2, 3]), 5), layer_with(weights(2, 8, 8))
    with debugging(tmp_path, LogTensorStats={"tensors": TENSORS, "stats": "max", "start_step": 1}):
        monkeypatch.delattr(Groups, "read_counts")
        assert not layer._linear_state.prepare(
            torch.Size((5, 8)), counts.device, torch.float32, True, counts=counts
        ).watchers


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_microbatches_add_up_and_recompute_and_evaluation_do_not(tmp_path, use_reentrant):
    weight, microbatches = weights(3, 8, 16), ([2, 0, 5], [3, 0, 0])
    layer, inputs = layer_with(weight, name="fc"), [tokens(counts, 16) for counts in microbatches]
    with debugging(tmp_path, watching()), distfp8.autocast(recipe=CURRENT):
        with torch.no_grad():
            layer(inputs[0], microbatches[0])
        for index, (x, counts) in enumerate(zip(inputs, microbatches, strict=True)):
            checkpoint(
                layer, x.requires_grad_(), counts, index == 0, use_reentrant=use_reentrant
            ).sum().backward()
        debug.step()
    log = logged(tmp_path)
    assert [log[0, f"fc.expert_{expert}", "tokens", "count"]["value"] for expert in range(3)] == [5, 0, 5]
    assert_statistics(log, (0, "fc.expert_0", "activation"), inputs[0][:2], inputs[1])
    assert_statistics(log, (0, "fc.expert_2", "weight"), weight[2])


def test_experts_change_no_byte_of_a_dense_layer_s_records(tmp_path):
    dense, experts, x = (
        distfp8.Linear(8, 8, name="dense"),
        layer_with(weights(2, 8, 8), name="fc"),
        tokens([5], 8),
    )
    lines = []
    for with_experts in (False, True):
        with debugging(tmp_path, LogTensorStats={"tensors": ["activation", "weight"], "stats": STATS}):
            if with_experts:
                experts(x, [2, 3])
            dense(x)
            debug.step()
        lines.append((tmp_path / "stats.jsonl").read_text().splitlines())
    assert [line for line in lines[1] if '"expert"' not in line] == lines[0]
    assert list(json.loads(lines[0][0])) == ["step", "layer", "tensor", "stat", "value", "lowest", "highest"]


@debug.register_feature(namespace="experts")
class LargestDecoded:
    def inspect_tensor(self, config, layer_name, tensor_name, expert, columnwise_quantized_tensor):
        debug.log_scalar(layer_name, tensor_name, "largest", columnwise_quantized_tensor.dequantize().max())
        debug.log_scalar(layer_name, tensor_name, "index", expert)


def test_hooks_and_dumps_get_one_expert_at_a_time(tmp_path):
    x, weight, dy = tokens(COUNTS, 40), weights(4, 24, 40), tokens(COUNTS, 24)
    dumps = section(
        DumpTensors={"tensors": "activation", "high_precision_tensor": True, "quantized_tensor": True}
    )
    dumps["experts"] = {"LargestDecoded": {"enabled": True, "tensors": ["activation"]}}
    with debugging(tmp_path, dumps):
        step(layer_with(weight, name="fc"), x, COUNTS, dy, MAIN["blockwise"][0])
        debug.step()
    log, folder = logged(tmp_path), tmp_path / "tensor_dumps/rank_0/iter_000000"
    assert [key[2] for key in log if key[1] == "fc.expert_0"] == ["tokens"]
    for expert, rows in enumerate(x.split(COUNTS)):
        dump = torch.load(folder / f"fc_expert_{expert}_activation.pt", weights_only=True)
        assert torch.equal(dump["high_precision"], rows)
        if len(rows):
            code, scale_inv = block_oracle.encode(rows, (128, 1), E4M3, power_of_two=True)
            copy, where = dump["quantized_columnwise"], (0, f"fc.expert_{expert}", "activation")
            assert torch.equal(copy["data"].view(torch.uint8), code) and torch.equal(
                copy["scale_inv"], scale_inv
            )
            largest = float(block_oracle.decode(code, scale_inv, (128, 1), E4M3).max())
            assert_logged(log, where, {"largest": largest, "index": expert})
            assert log[*where, "largest"]["expert"] == expert


def own_rows(counts, experts):
    return slice(sum(counts[: experts.start]), sum(counts[: experts.stop]))


# In the second step, the first expert-parallel rank has no tokens at all.
ORDERS = [2, 0, 18, 40], [0, 0, 6, 4]


def _expert_and_tensor_parallel(log_dir, name, what_if, mode):
    tp, ep = grid(2)
    own, weight = slice(2 * ep.rank(), 2 * ep.rank() + 2), weights(4, 64, 64)

    def part(whole, dim, split_by):
        return whole.chunk(2, dim)[tp.rank()] if mode == split_by else whole

    shard = part(weight[own], 1 + (mode == "row"), mode)
    layer = layer_with(shard, sizes=(64, 64), parallel_mode=mode, tp_group=tp, ep_group=ep, name="fc")
    batches = [(tokens(counts, 64), counts, weight, tokens(counts, 64)) for counts in ORDERS]
    with debugging(log_dir, watching(what_if)):
        for x, counts, _, dy in batches:
            rows = own_rows(counts, own)
            step(layer, part(x[rows], 1, "row"), counts[own], part(dy[rows], 1, "column"), MAIN[name][0])
            debug.step()
    if dist.get_rank() == 0:
        for at, batch in enumerate(batches):
            assert_experts_logged(logged(log_dir), at, name, [what_if], *batch)
        assert not any("replicas" in record for record in debug.read_log(log_dir))


@pytest.mark.parametrize(
    ("name", "what_if", "mode"), [("current", "rowwise", "column"), ("rowwise", "current", "row")]
)
def test_expert_and_tensor_parallel(ranks, tmp_path, name, what_if, mode):
    ranks(4).run(_expert_and_tensor_parallel, tmp_path, name, what_if, mode)


def _expert_and_data_parallel(log_dir):
    """The second replica has one token of an expert, or none."""
    ep, dp = grid(2)
    own, weight = slice(2 * ep.rank(), 2 * ep.rank() + 2), weights(4, 24, 40)
    layers = [layer_with(weight[own], single=True, ep_group=ep, name=name) for name in ("fc", "next")]
    counts = [[2, 0, 18, 40], [0, 0, 1, 0]]
    x, dy = ([tokens(each, features) for each in counts] for features in (40, 24))
    ours, rows = counts[dp.rank()], own_rows(counts[dp.rank()], own)
    with debugging(log_dir, LogTensorStats={"tensors": TENSORS, "stats": STATS}):
        for group in (None, ep):
            debug.set_tensor_reduction_group(group)
            for layer in layers:
                step(layer, x[dp.rank()][rows], ours[own], dy[dp.rank()][rows], None)
            debug.step()
    if dist.get_rank():
        return
    log = logged(log_dir)
    names = [f"{layer}.expert_{expert}" for layer in ("fc", "next") for expert in range(4)]
    assert list(dict.fromkeys(key[1] for key in log)) == names
    for at, replicas in enumerate(([0, 1], [0])):
        for expert, name in enumerate(names[:4]):
            assert log[at, name, "tokens", "count"]["value"] == sum(counts[r][expert] for r in replicas)
            inputs, gradients = (
                [each[r].split(counts[r])[expert].double() for r in replicas] for each in (x, dy)
            )
            assert_statistics(log, (at, name, "weight"), weight[expert])
            assert_statistics(
                log, (at, name, "wgrad"), *(b.T @ a for a, b in zip(inputs, gradients, strict=True))
            )
            if expert != 1:
                assert_statistics(log, (at, name, "activation"), *inputs)
    ends = [log[0, names[2], "tokens", "count"][end] for end in ("lowest", "highest")]
    assert ends == [{"rank": 3, "value": 1}, {"rank": 1, "value": 18}]


def test_expert_and_data_parallel(ranks, tmp_path):
    ranks(4).run(_expert_and_data_parallel, tmp_path)


def _first_nan(log_dir, poisoned, expected):
    """The second expert-parallel rank measures much less: only one of its experts has tokens, and late."""
    ep = grid(2)[0]
    rank = ep.rank()
    layers = [layer_with(weights(4, 8, 8), ep_group=ep, name=name) for name in "ab"]
    with debugging(log_dir, LogTensorStats={"tensors": "activation", "stats": "max"}):
        for microbatch in range(3):
            counts = [0, 0, 0, min(microbatch, 1)] if rank else [1] * 4
            for layer in layers:
                x = torch.ones(sum(counts), 8)
                x[-1:, 0] = math.nan if poisoned[rank] == (microbatch, layer.name) else 1
                layer(x, counts)
        debug.step()
    if dist.get_rank() == 0:
        text = next((log_dir / "nvdlfw_inspect_logs").iterdir()).read_text()
        assert f"First non-finite value: layer {expected}, tensor activation, step 0" in text


@pytest.mark.parametrize(
    ("poisoned", "expected"),
    [
        ([(1, "a"), (1, "b")], "a.expert_3"),
        ([(1, "b"), (1, "a")], "a.expert_7"),
        ([(1, "b"), (2, "a")], "b.expert_3"),
    ],
)
def test_the_first_nan_is_found_among_all_ranks_experts(ranks, tmp_path, poisoned, expected):
    ranks(4).run(_first_nan, tmp_path, poisoned, expected)


class Edited:
    """A dense layer under delayed scaling. `changes` has a function for each slot that differs."""

    def __init__(self, changes):
        self.changes, self.delayed = changes, oracle.Linear(oracle.Delayed)

    def _value(self, gemm, name, x):
        return (
            self.changes.get((gemm, name), getattr(self.delayed, name, exact))(x) if x.numel() else x.double()
        )

    def step(self, x, weight, bias, dy):
        value = self._value
        y = value("fprop", "activation", x) @ value("fprop", "weight", weight).T
        dx = value("dgrad", "gradient", dy) @ value("dgrad", "weight", weight)
        dw = value("wgrad", "gradient", dy).T @ value("wgrad", "activation", x)
        for name in OPERANDS:
            getattr(self.delayed, name).update()
        return value("fprop", "output", y), value("dgrad", "dgrad", dx), value("wgrad", "wgrad", dw)


def exact(x):
    return x.double()


def mx(x):
    return block_oracle.round_trip(x, MX, E4M3, e8m0=True)


@debug.register_feature
class CastByRecipe:
    def modify_tensor(self, config, layer_name, tensor, default_quantizer):
        return default_quantizer(tensor)


@debug.register_feature
class Centred:
    def modify_tensor(self, config, layer_name, tensor):
        return tensor - tensor.mean()


READS = {"fprop": OPERANDS[:2], "dgrad": OPERANDS[1:], "wgrad": OPERANDS[::2]}


def in_high_precision(*gemms):
    return {(gemm, name): exact for gemm in gemms for name in READS[gemm]}


EVERYWHERE = {"gemms": list(READS), "tensors": OPERANDS}
ALL_EXACT = in_high_precision(*READS)
EDITS = {
    **{f"no {gemm}": ({"DisableFP8GEMM": {"gemms": gemm}}, in_high_precision(gemm)) for gemm in READS},
    "no FP8": ({"DisableFP8Layer": {}}, ALL_EXACT),
    "current": (
        {"PerTensorScaling": {"gemms": ["fprop", "dgrad"], "tensors": ["activation", "weight"]}},
        dict.fromkeys(
            [("fprop", "activation"), ("fprop", "weight"), ("dgrad", "weight")], oracle.Current(E4M3)
        ),
    ),
    "fake operands": (
        {"FakeQuant": {"gemms": ["dgrad", "wgrad"], "tensors": "gradient", "quant_format": "FP8E4M3"}},
        in_high_precision("dgrad", "wgrad")
        | dict.fromkeys([("dgrad", "gradient"), ("wgrad", "gradient")], oracle.Current(E4M3)),
    ),
    "fake results": (
        {"FakeQuant": {"gemms": list(READS), "tensors": TENSORS[3:], "quant_format": "FP8E5M2"}},
        ALL_EXACT | dict.fromkeys(zip(READS, TENSORS[3:], strict=True), oracle.Current(E5M2)),
    ),
    "fake MX": (
        {"FakeQuant": {"gemms": list(READS), "tensors": TENSORS, "quant_format": "MXFP8E4M3"}},
        dict.fromkeys([*ALL_EXACT, *zip(READS, TENSORS[3:], strict=True)], mx)
        | {
            slot: lambda x: mx(x.T).T
            for slot in (("dgrad", "weight"), ("wgrad", "gradient"), ("wgrad", "activation"))
        },
    ),
    "modified as the recipe would": ({"CastByRecipe": EVERYWHERE}, {}),
    "modified": (
        {"Centred": {"gemms": ["fprop", "wgrad"], "tensors": ["activation", "output", "wgrad"]}},
        {
            slot: lambda x: x.double() - x.double().mean()
            for slot in (
                ("fprop", "activation"),
                ("wgrad", "activation"),
                ("fprop", "output"),
                ("wgrad", "wgrad"),
            )
        },
    ),
}


@pytest.mark.filterwarnings("ignore:FP8 statistics leave out")
@pytest.mark.parametrize("name", EDITS)
def test_a_change_of_precision_treats_each_expert_by_itself(tmp_path, name):
    (features, changes), weight = EDITS[name], weights(3, 24, 40)
    layer, expected = layer_with(weight, name="fc"), [Edited(changes) for _ in weight]
    with debugging(tmp_path, watching(), **features):
        for counts in ([3, 0, 35], [1, 6, 0], [4, 2, 17]):
            x, dy = tokens(counts, 40), tokens(counts, 24)
            parts = zip(expected, x.split(counts), weight, dy.split(counts), strict=True)
            y, dx, dw = zip(*(dense.step(a, w, None, b) for dense, a, w, b in parts), strict=True)
            found = step(layer, x, counts, dy, MAIN["delayed"][0])
            assert_each_expert_close(found, (torch.cat(y), torch.cat(dx), torch.stack(dw)), counts)
            debug.step()
    assert all(math.isfinite(record["value"]) for record in debug.read_log(tmp_path))
