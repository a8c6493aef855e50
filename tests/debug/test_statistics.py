"""Every logged value is what one process computes on the whole tensor."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
from debugging import (
    FP8_STATS,
    STATS,
    TENSORS,
    assert_logged,
    block_range,
    debugging,
    fp8_statistics,
    logged,
    section,
    statistics,
)
from distfp8 import debug
from distfp8.debug.stats import collector
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import Sharding, step, uneven
from oracle import E4M3, E5M2
from probes import Trace, launches
from ranks import grid

WHAT_IF = "fp8_current_scaling_"
BLOCKS = [{"max_blockwise_dynamic_range": {"block_size": 4, "dims": dims}} for dims in (1, 2)]
ORDINARY = section(LogTensorStats={"tensors": TENSORS, "stats": STATS})
EVERYTHING = section(
    LogTensorStats={"tensors": TENSORS, "stats": STATS + BLOCKS},
    LogFp8TensorStats={
        "tensors": TENSORS[:3],
        "stats": [f"{p}{s}{x}" for s in FP8_STATS for p, x in [("", ""), ("", "_columnwise"), (WHAT_IF, "")]],
    },
)


def data(replicas, size):
    """[microbatch, replica, ...]. Means differ between parts, and some values underflow."""
    x, dy = uneven(2, replicas, 8, 2, 32) * size + torch.arange(32) / 8, uneven(2, replicas, 8, 2, 16) * size
    x[..., 3] *= 1e-5
    dy[..., 5] *= 1e-10
    return x, dy + 0.1 * (torch.arange(16) > 8)


def _train(log_dir, tp, mode, sp, recompute=None, device="cpu"):
    """Two steps of two microbatches, then checks the log against the tensors of all ranks."""
    tp_group, dp_group = grid(tp) if dist.is_initialized() else (None, None)
    replicas, replica = (dp_group.size(), dp_group.rank()) if dp_group else (1, 0)
    sharding, weight = Sharding(mode, sp, tp_group), (uneven(16, 32) / 9 + 0.1).to(device)
    layer, expected = sharding.layer(weight, name="fc"), []
    scalers = {
        "activation": oracle.Delayed(E4M3),
        "weight": oracle.Delayed(E4M3),
        "gradient": oracle.Delayed(E5M2),
    }
    with debugging(log_dir, EVERYTHING):
        for size in (1, 5):
            casts, results = {name: [] for name in scalers}, {name: [] for name in TENSORS[3:]}
            for index, (x, dy) in enumerate(zip(*(t.to(device) for t in data(replicas, size)), strict=True)):
                args = sharding.input(x[replica]).clone().requires_grad_(), index == 0
                layer.zero_grad()
                with distfp8.autocast(amax_reduction_group=dp_group):
                    y = (
                        layer(*args)
                        if recompute is None
                        else checkpoint(layer, *args, use_reentrant=recompute)
                    )
                y.backward(sharding.output(dy[replica]))
                for name, tensor in [("activation", x), ("gradient", dy)] + [("weight", weight[None])] * (
                    not index
                ):
                    scale = scalers[name].scale(tensor)
                    casts[name] += [(part, scale) for part in tensor]
                    scalers[name].update()
                # Results are taken from the product, which other tests check: a statistic such as the
                # dynamic range would magnify the rounding of the sums.
                for name, part in zip(results, (y, args[0].grad, layer.weight.grad), strict=True):
                    results[name] += sharding.wholes(name, part.detach())
            with torch.no_grad(), distfp8.autocast():
                layer(sharding.input(x[replica]) * 1000)
            debug.step()
            expected.append((casts, results))
    if dist.is_initialized() and dist.get_rank():
        return
    log = logged(log_dir)
    assert len(log) == 2 * (6 * 12 + 3 * 15)
    for number, (casts, results) in enumerate(expected):
        for name, parts in (results | {name: [x for x, _ in cast] for name, cast in casts.items()}).items():
            where, both = (number, "fc", name), name in ("activation", "weight")
            assert_logged(log, where, statistics(*parts))
            for dims, shapes in ((1, [(1, 4), (4, 1)][: 1 + both]), (2, [(4, 4)])):
                stat = (
                    f"max_blockwise_dynamic_range_block_size_4_dims_{dims}" + "_max_over_orientations" * both
                )
                assert_logged(log, where, {stat: max(block_range(x, *s) for x in parts for s in shapes)})
        for name, cast in casts.items():
            where, dtype = (number, "fc", name), scalers[name].dtype
            real = fp8_statistics(dtype, *cast)
            assert_logged(log, where, real)
            assert_logged(log, where, real, suffix="_columnwise")
            own_scales = [(x, oracle.Current(dtype).scale(x)) for x, _ in cast]
            assert_logged(log, where, fp8_statistics(dtype, *own_scales), prefix=WHAT_IF)
    assert (
        log[1, "fc", "activation", "overflows%"]["value"]
        > 0
        < log[1, "fc", "gradient", "underflows%"]["value"]
    )


def test_one_process(tmp_path, device):
    _train(tmp_path, 1, None, False, device=device)


# TP is 2, so four ranks are also two data-parallel replicas.
@pytest.mark.parametrize(
    ("size", "mode", "sp"),
    [
        (2, None, True),
        (2, "column", False),
        (2, "row", False),
        (4, None, False),
        (4, None, True),
        (4, "row", True),
    ],
)
def test_tensor_and_data_parallel(ranks, tmp_path, size, mode, sp):
    ranks(size).run(_train, tmp_path, 2, mode, sp)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [
        *["nvdlfw_inspect_globalrank-0.log"] * 2,
        "stats.jsonl",
    ]


@pytest.mark.parametrize(("size", "use_reentrant"), [(4, True), (2, False)])
def test_a_recomputed_forward_counts_once(ranks, tmp_path, size, use_reentrant):
    ranks(size).run(_train, tmp_path, 2, "column", True, use_reentrant)


def _every_second_step(log_dir):
    weight, inputs = uneven(16, 32), uneven(4, 3, 2, 8, 32)
    layer = Sharding(None, False, None).layer(weight, name="fc")
    config = section(LogTensorStats={"tensors": ["activation", "weight"], "stats": ["l1_norm"], "freq": 2})
    with debugging(log_dir, config):
        for microbatches in inputs:
            for x in microbatches:
                with distfp8.autocast():
                    y = checkpoint(layer, x[dist.get_rank()], use_reentrant=False)
                y.sum().backward()
            debug.step()
    return {(number, "fc", "weight", "l1_norm"): weight.abs().sum() for number in (0, 2)} | {
        (number, "fc", "activation", "l1_norm"): inputs[number].abs().sum() for number in (0, 2)
    }


def test_data_parallel_ranks_count_each_microbatch_and_their_weight_once(ranks, tmp_path):
    expected = ranks(2).run(_every_second_step, tmp_path)[0]
    found = {key: record["value"] for key, record in logged(tmp_path).items()}
    assert found == pytest.approx({key: float(value) for key, value in expected.items()}, rel=1e-5)


def _small_budget(log_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collector, "_WAITING_BYTES", 3000)
        _train(log_dir, 2, "row", True)


def test_what_if_casts_that_outgrow_their_budget_are_still_exact(ranks, tmp_path):
    ranks(2).run(_small_budget, tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        lambda: torch.randn(300, 40).add(100).bfloat16(),
        lambda: torch.randn(300, 40).mul(1e4).clamp(-6e4, 6e4).half(),
        lambda: torch.randn(300, 40) * 1e-2 + 1e5,
        lambda: torch.randn(30, 40) * 1e37,
        lambda: torch.full((7, 3), 0.1),
        lambda: torch.zeros(7, 3),
        lambda: torch.tensor([[1.0, -2, math.inf]]),
        lambda: torch.tensor([[-math.inf, 1, math.inf]]),
        lambda: torch.tensor([[math.nan, 1, math.inf]]),
    ],
    ids=["bf16", "fp16", "far from 0", "huge", "constant", "zero", "inf", "both infs", "nan"],
)
def test_hard_values(tmp_path, device, values):
    parts = [values().to(device), values().to(device)]
    with debugging(tmp_path, ORDINARY):
        for part in [*parts, parts[0][:0]]:
            debug.inspect_tensor("fc", "activation", part)
        debug.step()
    expected = statistics(*parts)
    expected["std"] = 0 if abs(expected["std"]) < 1e-15 else expected["std"]
    assert_logged(logged(tmp_path), (0, "fc", "activation"), expected)


def _stages(log_dir, bad=None):
    """Ranks 0 and 1 are replicas of stage 0, ranks 2 and 3 of stage 1. Each skips `b` in turn."""
    rank = dist.get_rank()
    stage, replica = divmod(rank, 2)
    layers = [distfp8.Linear(8, 8, name=f"{stage}.{name}") for name in "ab"]
    only_late = section({"exact_layer_names": ["1.b"]}, DisableFP8Layer={})
    with debugging(log_dir, ORDINARY, only_late), pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda message, **_: pytest.fail(message))
        for number in range(3):
            for layer in layers[: 1 if replica == number else 2]:
                x = torch.full((2, 8), rank + 1.0)
                if bad and number >= 1 and (rank, layer.name) in bad:
                    x[0, 0] = math.inf
                step(layer, x, torch.ones(2, 8), Float8CurrentScaling())
            debug.step()
    return layers[1].weight.detach()


def test_pipeline_stages_and_skipped_layers(ranks, tmp_path):
    weight = ranks(4).run(_stages, tmp_path)[2]
    log = logged(tmp_path)
    assert len(log) == 3 * 4 * 6 * len(STATS)
    for number, holders in enumerate([[3], [2], [2, 3]]):
        assert_logged(log, (number, "1.b", "weight"), statistics(weight))
        record = log[number, "1.b", "activation", "l1_norm"]
        assert record["value"] == sum(16 * (rank + 1) for rank in holders)
        for end, rank in (("lowest", holders[0]), ("highest", holders[-1])):
            assert record[end] == {"rank": rank, "value": 16 * (rank + 1)}


def test_the_first_non_finite_value_is_named(ranks, tmp_path):
    # The later stage sees it in its first layer, but the earlier stage had it first.
    ranks(4).run(_stages, tmp_path, bad=[(0, "0.b"), (2, "1.a"), (3, "1.a")])
    messages = next(tmp_path.glob("nvdlfw_inspect_logs/*")).read_text()
    assert messages.count("non-finite") == 1
    assert "layer 0.b, tensor activation, step 1, rank 0 (0 NaN, 1 inf)" in messages
    log = logged(tmp_path)
    assert log[1, "1.a", "activation", "inf_count"]["value"] == 2
    assert log[1, "1.a", "output", "nan_count"]["value"] == 16
    assert log[2, "0.a", "activation", "max"]["value"] == 2
    assert '"value": "inf"' in (tmp_path / "stats.jsonl").read_text()


def _one_group(log_dir):
    with debugging(log_dir, ORDINARY):
        debug.set_tensor_reduction_group(grid(2)[0])
        debug.inspect_tensor("fc", "activation", torch.full((1, 2), dist.get_rank() + 1.0))
        debug.log_scalar("fc", "activation", "mine", dist.get_rank())
        debug.log_message("everyone says this")
        debug.log_message(f"rank {dist.get_rank()} speaks", "fc")
        debug.step()


def test_a_reduction_group_scalars_and_messages_from_other_ranks(ranks, tmp_path):
    ranks(4).run(_one_group, tmp_path)
    assert_logged(logged(tmp_path), (0, "fc", "activation"), {"l1_norm": 6, "mine": 0.5})
    (file,) = tmp_path.glob("nvdlfw_inspect_logs/*")
    assert file.read_text().count("everyone") == 1 and "LAYER=fc: rank 3 speaks (rank 3)" in file.read_text()


def _costs(log_dir, blocks, tp):
    modes, group = ["column", "row"] * blocks, grid(tp)[0]
    model = torch.nn.Sequential(
        *(distfp8.Linear(32, 32, parallel_mode=m, tp_group=group, name=f"fc{i}") for i, m in enumerate(modes))
    )

    def traced_step():
        with Trace() as trace:
            with distfp8.autocast():
                y = model(torch.randn(8, 32))
            y.sum().backward()
            debug.step()
        return trace

    plain = [traced_step() for _ in range(2)][1]
    config = {name: {**settings, "freq": 2} for name, settings in EVERYTHING["transformer_engine"].items()}
    with debugging(log_dir, **config):
        _, idle, logging = (traced_step() for _ in range(3))
    assert (idle.work, idle.collectives) == (plain.work, plain.collectives)
    assert "_local_scalar_dense" not in logging.work
    return len(logging.collectives) - len(plain.collectives), [
        call.numel for call in logging.collectives[-3:]
    ]


def test_collectives_grow_with_neither_layers_nor_ranks(ranks, tmp_path):
    count, sizes = ranks(2).run(_costs, tmp_path, 1, 2)[0]
    assert count == 4 == ranks(2).run(_costs, tmp_path, 5, 2)[0][0]
    assert ranks(4).run(_costs, tmp_path, 1, 2)[0] == ranks(4).run(_costs, tmp_path, 1, 4)[0] == (4, sizes)


def test_one_pass_for_ordinary_statistics_and_one_for_fp8(tmp_path, triton_backend):
    layer, x = distfp8.Linear(32, 16, bias=False), torch.randn(16, 32)
    stats = [f"{prefix}{stat}" for stat in FP8_STATS for prefix in ("", "fp8_delayed_scaling_")] + [
        "mse_columnwise"
    ]
    more = section(
        LogTensorStats={"tensors": "activation", "stats": "max"},
        LogFp8TensorStats={"tensors": "activation", "stats": stats},
    )
    with debugging(tmp_path, ORDINARY, more):
        step(layer, x, torch.ones(16, 16), DelayedScaling())
        with launches() as trace, distfp8.autocast():
            layer(x)
    assert [name for name in trace.work if "cast" not in name and "update" not in name] == [
        "_statistics_kernel",
        "_fp8_statistics_kernel",
        "_scaled_mm",
        "_statistics_kernel",
    ]


@pytest.mark.gpu
def test_one_copy_to_the_host(tmp_path):
    class Copies(Trace):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if any(getattr(arg, "is_cuda", False) for arg in args) and not getattr(result, "is_cuda", True):
                copies.append(func)
            return result

    copies, layer = [], distfp8.Linear(32, 16, device="cuda")
    with debugging(tmp_path, EVERYTHING), Copies() as trace:
        step(layer, torch.randn(16, 32, device="cuda"), torch.ones(16, 16, device="cuda"), DelayedScaling())
        debug.step()
    assert len(copies) == 1 and "_local_scalar_dense" not in trace.work


def test_each_copy_of_an_operand_is_measured_as_it_was_cast(tmp_path):
    layer, x = distfp8.Linear(32, 16, name="fc"), torch.randn(7, 32) * 1000
    with debugging(
        tmp_path,
        PerTensorScaling={"gemms": "wgrad", "tensors": "activation"},
        DisableFP8GEMM={"gemms": "dgrad"},
        LogFp8TensorStats={
            "tensors": TENSORS[:3],
            "stats": ["mse", "mse_columnwise", "overflows%_columnwise"],
        },
    ):
        with pytest.warns(UserWarning, match="stay in high precision"):
            step(layer, x, torch.ones(7, 16), DelayedScaling())
        debug.step()
    log, where = logged(tmp_path), (0, "fc", "activation")
    assert_logged(log, where, {"mse": fp8_statistics(E4M3, (x, 1))["mse"], "overflows%_columnwise": 0})
    current = fp8_statistics(E4M3, (x, oracle.Current(E4M3).scale(x)))
    assert_logged(log, where, {"mse_columnwise": current["mse"]})
    assert (0, "fc", "weight", "mse_columnwise") not in log and (0, "fc", "gradient", "mse") in log


def test_the_delayed_prefix_needs_its_recipe(tmp_path):
    with (
        debugging(tmp_path, LogFp8TensorStats={"tensors": "weight", "stats": "fp8_delayed_scaling_mse"}),
        pytest.raises(RuntimeError, match="need the DelayedScaling recipe"),
    ):
        step(distfp8.Linear(4, 4), torch.ones(1, 4), torch.ones(1, 4), Float8CurrentScaling())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_logged_only_while_nothing_trains(tmp_path, mode):
    layer = distfp8.Linear(4, 4, name="fc")
    with debugging(tmp_path, ORDINARY):
        for trains in (False, True, False):
            with mode():
                layer(torch.full((1, 4), 9.0))
            if trains:
                layer(torch.ones(1, 4))
            debug.step()
    maxima = {
        key[0]: record["value"]
        for key, record in logged(tmp_path).items()
        if key[2:] == ("activation", "max")
    }
    assert maxima == {0: 9, 1: 1}


def test_layers_that_share_a_name_share_their_statistics(tmp_path):
    layers = [distfp8.Linear(4, 4, name="fc") for _ in range(2)]
    with debugging(tmp_path, ORDINARY):
        for layer in layers * 2:
            layer(torch.ones(1, 4))
        debug.step()
    assert_logged(logged(tmp_path), (0, "fc", "weight"), statistics(*(layer.weight for layer in layers)))


def test_the_element_that_made_the_scale_is_no_overflow(tmp_path, device):
    layer = distfp8.Linear(4, 4, name="fc", device=device)
    recipe = DelayedScaling(amax_compute_algo="most_recent")
    # A value for which 448 * (1 / (448 / value)) is below the value in fp32.
    values = torch.rand(200)
    value = values[448 * (1 / (torch.tensor(448.0) / values)) < values][0].item()
    x = torch.full((2, 4), value, device=device)
    with debugging(tmp_path, LogFp8TensorStats={"tensors": "activation", "stats": "overflows%"}):
        for size in (1, 1, 1.001):
            step(layer, x * size, x, recipe)
            debug.step()
    assert [record["value"] for record in debug.read_log(tmp_path)] == [0, 0, 100]


def test_layers_are_logged_in_forward_order_and_in_any_dtype(tmp_path):
    model = torch.nn.Sequential(*(distfp8.Linear(4, 4, name=name) for name in "abc")).double()
    with debugging(tmp_path, LogTensorStats={"tensors": "gradient", "stats": "max"}):
        model(torch.ones(1, 4).double()).sum().backward()
        debug.step()
    assert [record["layer"] for record in debug.read_log(tmp_path)] == ["a", "b", "c"]


def test_what_is_logged_by_hand_outlives_evaluation_and_a_weight_counts_once(tmp_path):
    layer = distfp8.Linear(4, 4, name="fc")
    with debugging(tmp_path, ORDINARY):
        with torch.no_grad():
            debug.log_scalar("model", "loss", "validation", layer(torch.zeros(1, 4)).sum() + 3)
        for _ in range(3):
            debug.inspect_tensor("embedding", "weight", torch.ones(4, 4))
            layer(torch.ones(1, 4))
        debug.step()
    log = logged(tmp_path)
    assert log[0, "model", "loss", "validation"]["value"] == 3
    assert log[0, "embedding", "weight", "l1_norm"]["value"] == 16
    assert_logged(log, (0, "fc", "weight"), statistics(layer.weight))


def _in_a_group(log_dir, which):
    layer = Sharding("column", False, grid(2)[0]).layer(torch.ones(4, 4), name="fc")
    with debugging(log_dir, ORDINARY):
        debug.set_tensor_reduction_group(grid(2)[which])
        layer(torch.ones(2, 4))
        debug.inspect_tensor("odd", "output", torch.tensor([1, 1, 1, math.nan][dist.get_rank()]))
        debug.step()


@pytest.mark.parametrize(("which", "replicas"), [(0, 1), (1, 2)], ids=["tp group", "dp group"])
def test_a_reduction_group_cuts_no_tensor_and_hides_no_nan(ranks, tmp_path, which, replicas):
    ranks(4).run(_in_a_group, tmp_path, which)
    assert_logged(logged(tmp_path), (0, "fc", "activation"), {"l1_norm": 8 * replicas})
    assert_logged(logged(tmp_path), (0, "fc", "output"), {"l1_norm": 32 * replicas})
    assert (
        "layer odd, tensor output, step 0, rank 3" in next(tmp_path.glob("nvdlfw_inspect_logs/*")).read_text()
    )


def _one_tp_rank_is_empty(log_dir, budget):
    layer, x = Sharding(None, True, grid(2)[0]).layer(torch.ones(4, 4), name="fc"), torch.randn(6, 4)
    with debugging(log_dir, EVERYTHING), pytest.MonkeyPatch.context() as patch:
        patch.setattr(collector, "_WAITING_BYTES", budget)
        part = x[: 6 * (1 - dist.get_rank())]
        step(layer, part, part, DelayedScaling())
        debug.step()
    return x


@pytest.mark.parametrize("budget", [2**28, 50])
def test_an_empty_rank_causes_no_hang(ranks, tmp_path, budget):
    x = ranks(2).run(_one_tp_rank_is_empty, tmp_path, budget)[0]
    expected = fp8_statistics(E4M3, (x, oracle.Current(E4M3).scale(x)))
    assert_logged(logged(tmp_path), (0, "fc", "activation"), expected, prefix=WHAT_IF)


def _scalars_at_every_step(log_dir):
    sizes, windows = [], [[6, 8]]
    with debugging(log_dir, LogTensorStats={"tensors": "weight", "stats": "max", "start_end_list": windows}):
        for number in range(12):
            debug.log_scalar("model", "loss", "train", number)
            with Trace() as trace:
                debug.step()
            sizes += [call.numel for call in trace.collectives[-1:]]
        assert not debug.api._session.collector.measurements
    return sizes


def test_values_logged_by_hand_wait_for_a_logged_step_or_are_dropped_aloud(ranks, tmp_path):
    assert ranks(2).run(_scalars_at_every_step, tmp_path)[0] == [7, 7, 1]
    assert [(r["step"], r["value"]) for r in debug.read_log(tmp_path)] == [(n, n) for n in range(9)]
    assert "statistics were dropped" in next(tmp_path.glob("nvdlfw_inspect_logs/*")).read_text()


def _named_differently(log_dir):
    layer = Sharding("column", False, grid(2)[0]).layer(torch.ones(4, 4), name=f"fc{dist.get_rank()}")
    with debugging(log_dir, ORDINARY), pytest.raises(RuntimeError, match=r"fc0 .* on rank 1"):
        layer(torch.ones(2, 4))
        debug.step()


def test_shards_under_different_names_are_an_error_on_every_rank(ranks, tmp_path):
    ranks(2).run(_named_differently, tmp_path)
