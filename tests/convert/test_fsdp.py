"""The oracle is FSDP2's own gather in high precision: the results must have the same bits."""

import contextlib
import functools
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, parallel
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8 import debug
from distfp8.linear.fsdp.gather import WeightGather
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8RowwiseScaling
from layers import uneven
from probes import Trace, saved_tensors
from recipes import EVERY, MAIN

RECIPES = {name: recipe for name, (recipe, _) in EVERY.items()} | {
    "warm": DelayedScaling(warm_start=True),
    # A power of two rounds alike in any block until values underflow, and would hide a wrong amax.
    "rowwise": Float8RowwiseScaling(use_power_2_scales=False),
    "blockwise": Float8BlockScaling(use_f32_scales=True),
}
EVEN, UNEVEN = (64, 256, 256), (40, 75, 33)
# `is_first_microbatch` for each microbatch of a step.
CACHED, UNCACHED = (True, False, False), (None, None)


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


class Setup(NamedTuple):
    name: str
    widths: tuple = EVEN
    # distfp8.Linear inside autocast, or else converted layers.
    ours: bool = False
    reshard: bool = True
    dtype: torch.dtype = torch.float32
    flags: tuple = (None,)
    recompute: bool | None = None
    tp: int = 1
    keep_gathered: bool = False
    backend: str | None = None
    evaluates: bool = False
    steps: int = 3


class Stack(nn.Module):
    def __init__(self, setup, fp8):
        super().__init__()
        self.setup, sizes = setup, list(zip(setup.widths, setup.widths[1:], strict=False))
        if setup.ours:
            group = mesh_of(setup.tp)["tp"].get_group()
            options = {"tp_group": group, "sequence_parallel": True, "fp8_all_gather": fp8}
            modes = ("column", "row")
            layers = [
                distfp8.Linear(*size, parallel_mode=modes[i], **options) for i, size in enumerate(sizes)
            ]
        else:
            layers = [nn.Linear(*size) for size in sizes]
        self.layers = nn.ModuleList(layers)
        with torch.no_grad():
            for layer in layers:
                layer.weight.mul_(uneven(*layer.weight.shape) * (1 + mesh_of(setup.tp).get_local_rank("tp")))

    def forward(self, x, flag=None):
        for layer in self.layers:
            recomputes = self.setup.recompute is not None
            x = (
                checkpoint(layer, x, flag, use_reentrant=self.setup.recompute)
                if recomputes
                else layer(x, flag)
            )
        return x


def build(setup, fp8):
    torch.manual_seed(0)
    model, mesh = Stack(setup, fp8), mesh_of(setup.tp)
    if not setup.ours:
        distfp8.convert(model, RECIPES[setup.name], fp8_all_gather=fp8)
        if setup.tp > 1:
            column, row = distfp8.ColwiseParallel, distfp8.RowwiseParallel
            plan = {"layers.0": column(input_layouts=Shard(0)), "layers.1": row(output_layouts=Shard(0))}
            parallel.parallelize_module(model, mesh["tp"], plan)
    options = {"mesh": mesh["dp"], "mp_policy": MixedPrecisionPolicy(setup.dtype, torch.float32)}
    if setup.recompute is None and setup.backend is None:
        for layer in model.layers:
            fully_shard(layer, reshard_after_forward=setup.reshard, **options)
    if setup.backend is not None:
        torch._dynamo.reset()
        model.forward = torch.compile(model.forward, backend=setup.backend, fullgraph=True)
    return fully_shard(model, reshard_after_forward=setup.reshard, **options)


def context(setup):
    return distfp8.autocast(recipe=RECIPES[setup.name]) if setup.ours else contextlib.nullcontext()


class Run(NamedTuple):
    results: list
    # Of the last step.
    gathered_bytes: int
    reductions: int
    notices: set


def train(setup, fp8):
    model, results = build(setup, fp8), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(setup.steps):
            if setup.evaluates:
                with torch.no_grad():
                    results.append(model(uneven(128, setup.widths[0])))
                    with context(setup):
                        results.append(model(100 * uneven(128, setup.widths[0])))
            trace = Trace()
            with trace if setup.backend is None else contextlib.nullcontext():
                for position, flag in enumerate(setup.flags, start=1):
                    model.set_reshard_after_backward(not setup.keep_gathered or position == len(setup.flags))
                    x = uneven(128, setup.widths[0]).requires_grad_()
                    with context(setup):
                        y = model(x, flag)
                    y.float().square().sum().backward()
                    results += [y.detach(), x.grad]
            distfp8.update_scales(model)
            optimizer.step()
            optimizer.zero_grad()
    results += [
        value.to_local() if hasattr(value, "to_local") else value for value in model.state_dict().values()
    ]
    assert all(type(result) is torch.Tensor for result in results)
    return Run(
        results,
        sum(call.numel * call.dtype.itemsize for call in trace.gathers()),
        sum(call.name == "allreduce_" for call in trace.collectives),
        {str(warning.message) for warning in caught if "fp8_all_gather" in str(warning.message)},
    )


def compare(setup):
    plain, fp8 = train(setup, False), train(setup, True)
    for position, (ours, theirs) in enumerate(zip(fp8.results, plain.results, strict=True)):
        assert torch.equal(ours, theirs) and ours.float().isfinite().all(), position
    ratio = fp8.gathered_bytes / max(plain.gathered_bytes, 1)
    return ratio, fp8.reductions - plain.reductions, fp8.notices


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        *((name, False) for name in MAIN),
        *(
            (name, True)
            for name in ("delayed", "warm", "20.0-300.0-delayed", "rowwise", "mxfp8, tiled weight")
        ),
    ],
)
def test_a_byte_an_element_and_one_collective(ranks, name, ours):
    ratio, reductions, notices = ranks(2).run(compare, Setup(name, ours=ours, dtype=torch.bfloat16))[0]
    needs_no_amax = name.startswith(("blockwise", "mxfp8", "20.0"))
    assert 0.5 <= ratio < 0.53 and reductions == (not needs_no_amax) and not notices


def _as_if_offloaded(setup):
    """On a CPU, the offloaded shard is already where it is needed."""
    shard = WeightGather._shard

    def from_the_upload(gather, values=None):
        assert values is not None, "a second upload"
        return shard(gather, values)

    with mock.patch.multiple(WeightGather, _is_offloaded=lambda _: True, _shard=from_the_upload):
        return compare(setup)


@pytest.mark.parametrize("name", ["warm", "current", "rowwise"])
def test_an_offloaded_shard_is_measured_from_fsdps_upload(ranks, name):
    _, reductions, notices = ranks(2).run(_as_if_offloaded, Setup(name, flags=(None, None)))[0]
    assert reductions == 2 and not notices


def _without_the_cached_scale(setup):
    distfp8.scaling.caster._static_scale.cache_clear()
    build(setup, True)(uneven(128, 64))
    return distfp8.scaling.caster._static_scale.cache_info().currsize


def test_the_gather_fills_a_static_scale_on_its_own_stream(ranks):
    # Only the activation's is cached.
    assert ranks(2).run(_without_the_cached_scale, Setup("20.0-300.0-delayed")) == [1, 1]


@pytest.mark.parametrize("name", ["delayed", "rowwise", "blockwise", "mxfp8"])
def test_uneven_and_empty_shards(ranks, name):
    ratio, reductions, notices = ranks(4).run(compare, Setup(name, widths=(70, 301, 3, 50)))[0]
    assert ratio < 0.27 and reductions == 1 and not notices


@pytest.mark.parametrize(
    ("name", "widths", "dtype"),
    [
        ("delayed", UNEVEN, torch.bfloat16),
        ("rowwise", EVEN, torch.bfloat16),
        ("rowwise", UNEVEN, torch.float32),
        ("blockwise", EVEN, torch.float32),
        ("blockwise", UNEVEN, torch.bfloat16),
        ("mxfp8", EVEN, torch.float32),
        ("mxfp8", UNEVEN, torch.bfloat16),
    ],
    ids=str,
)
def test_without_resharding(ranks, name, widths, dtype):
    ratio, _, notices = ranks(2).run(compare, Setup(name, widths, reshard=False, dtype=dtype))[0]
    copies = 2 if name in ("rowwise", "mxfp8") else 1
    assert ratio == pytest.approx(copies / dtype.itemsize, abs=0.04)
    assert ["two FP8 copies" in notice for notice in notices] == [True] * (copies == dtype.itemsize)


@pytest.mark.parametrize(
    ("name", "flags", "keep_gathered"),
    [
        ("delayed", CACHED, False),
        ("delayed", UNCACHED, False),
        ("delayed", UNCACHED, True),
        ("warm", CACHED, True),
        ("current", CACHED, False),
        ("current", UNCACHED, True),
        ("mxfp8", CACHED, True),
    ],
    ids=str,
)
def test_microbatches(ranks, name, flags, keep_gathered):
    setup = Setup(
        name, (64, 64, 64), ours=True, flags=flags, keep_gathered=keep_gathered, reshard=not keep_gathered
    )
    ratio, reductions, notices = ranks(2).run(compare, setup)[0]
    scale_moves = name in ("delayed", "warm") and flags[0] is None
    assert bool(notices) == (scale_moves and keep_gathered)
    assert notices or (ratio < 0.53 and reductions <= 1 + scale_moves)


@pytest.mark.parametrize(("name", "reentrant"), [("delayed", False), ("delayed", True), ("mxfp8", False)])
def test_recompute(ranks, name, reentrant):
    assert ranks(2).run(compare, Setup(name, ours=True, recompute=reentrant))[0][0] < 0.4


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_evaluation_in_either_precision(ranks, name):
    assert ranks(2).run(compare, Setup(name, ours=True, evaluates=True))[0][0] < 0.27


@pytest.mark.parametrize(
    ("name", "ours"),
    [("delayed", False), ("current", True), ("rowwise", False), ("rowwise", True), ("blockwise", False)],
)
def test_with_tensor_parallelism(ranks, name, ours):
    # The weights of earlier tests take five steps to leave the shared message.
    setup = Setup(name, (128, 256, 128), ours, tp=2, steps=7 if name == "blockwise" else 3)
    ratio, reductions, notices = ranks(4).run(compare, setup)[0]
    assert ratio < 0.8 and reductions <= 1 and not notices


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled(ranks, backend):
    ranks(2).run(compare, Setup("delayed", ours=True, backend=backend))


def _watched(folder):
    watch = {"enabled": True, "tensors": ["weight"], "stats": ["l2_norm"], "freq": 2}
    features = {"LogTensorStats": watch, "LogFp8TensorStats": watch | {"stats": ["mse"]}}
    config = {"all": {"enabled": True, "layers": {"layer_types": ["layers"]}, "transformer_engine": features}}
    outputs = []
    for fp8 in (False, True):
        model = build(Setup("delayed"), fp8)
        debug.initialize(config, log_dir=folder / str(fp8))
        for _ in range(3):
            outputs.append(model(torch.ones(4, 64)))
            outputs[-1].sum().backward()
            distfp8.update_scales(model)
            debug.step()
        debug.end_debug()
    assert all(map(torch.equal, outputs[:3], outputs[3:]))


def test_the_debugger_sees_the_true_weight(ranks, tmp_path):
    ranks(2).run(_watched, tmp_path)
    plain, fp8 = (list(debug.read_log(tmp_path / name)) for name in ("False", "True"))
    assert plain == fp8 and len(plain) == 8


def _changed_outside_an_optimizer():
    outputs = []
    for fp8 in (False, True):
        model, x = build(Setup("current", widths=(8, 7, 5)), fp8), torch.ones(4, 8)
        changes = [
            lambda model: None,
            lambda model: model.layers[0].weight.data.mul_(9),
            lambda model: model.load_state_dict(
                {key: 3 * value for key, value in model.state_dict().items()}
            ),
            lambda model: model.load_state_dict(
                {k: 3 * v for k, v in model.state_dict().items()}, assign=True
            ),
            lambda model: model.to("cpu"),
            lambda model: [value.mul_(2) for value in model.state_dict().values()],
            lambda model: [value.to_local().mul_(2) for value in model.state_dict().values()],
            lambda model: dist.get_rank() or torch.optim.SGD(nn.Linear(1, 1).parameters()).step(),
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for change in changes:
                change(model)
                outputs.append(model(x))
                outputs[-1].sum().backward()
    assert all(map(torch.equal, outputs[:8], outputs[8:]))


def test_weights_that_change_outside_an_optimizer(ranks):
    ranks(2).run(_changed_outside_an_optimizer)


def _from_meta(ours):
    outputs = []
    for fp8 in (False, True):
        with torch.device("meta"):
            layer = distfp8.Linear(8, 7, fp8_all_gather=fp8) if ours else nn.Linear(8, 7)
        distfp8.convert(layer, DelayedScaling(), fp8_all_gather=fp8)
        fully_shard(layer, mesh=mesh_of(1)["dp"]).to_empty(device="cpu")
        torch.manual_seed(0)
        layer.reset_parameters()
        with Trace() as trace:
            outputs.append(layer(torch.ones(2, 8)))
    # The first two compare the ranks' settings.
    assert torch.equal(*outputs) and [call.dtype for call in trace.gathers()[2:]] == [torch.uint8]


@pytest.mark.parametrize("ours", [False, True], ids=["converted", "ours"])
def test_built_on_the_meta_device(ranks, ours):
    ranks(2).run(_from_meta, ours)


def _nothing_whole_is_kept(fp8):
    model = build(Setup("current"), fp8)
    with saved_tensors() as saved:
        model(torch.ones(4, 64, requires_grad=True)).sum().backward()
    return max(tensor.numel() for tensor in saved)


@pytest.mark.parametrize("fp8", [False, True])
def test_forward_keeps_no_copy_of_a_sharded_weight(ranks, fp8):
    assert ranks(2).run(_nothing_whole_is_kept, fp8)[0] == 256 * 16


def _tied():
    gradients = []
    for fp8 in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9, bias=False))
        model[2].weight = model[0].weight
        with pytest.warns(UserWarning, match="tied") if fp8 else contextlib.nullcontext():
            distfp8.convert(model, fp8_all_gather=fp8)
        fully_shard(model, mesh=mesh_of(1)["dp"])(torch.arange(9)).square().sum().backward()
        assert model[2].weight is model[0].weight
        gradients.append(model[0].weight.grad.full_tensor())
    assert torch.equal(*gradients)


def test_tied_weights(ranks):
    ranks(2).run(_tied)


def _different_experts():
    class Experts(nn.Sequential):
        def forward(self, x):
            return self[dist.get_rank()](x)

    model = Experts(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    fully_shard(distfp8.convert(model, RECIPES["rowwise"], fp8_all_gather=True), mesh=mesh_of(1)["dp"])
    with pytest.raises(RuntimeError, match=r"same layers, unlike ranks \[0\]: 0; ranks \[1\]: 1"):
        model(torch.ones(2, 8, requires_grad=True)).sum().backward()


def test_shards_of_different_weights_never_meet(ranks):
    ranks(2).run(_different_experts)


def _partial_resharding():
    layer = distfp8.convert(nn.Linear(8, 8), fp8_all_gather=True)
    with pytest.raises(ValueError, match="True or False, not 2"):
        fully_shard(layer, mesh=mesh_of(1)["dp"], reshard_after_forward=2)(torch.ones(2, 8))


def test_partial_resharding_is_refused(ranks):
    ranks(4).run(_partial_resharding)


def _broadcast_state(name):
    whole, model = distfp8.convert(Stack(Setup(name), False), RECIPES[name]), build(Setup(name), True)
    whole(torch.ones(4, 64)).sum().backward()
    distfp8.update_scales(whole)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else whole.state_dict(), options=options)
    assert torch.equal(model(torch.ones(4, 64)), whole(torch.ones(4, 64)))


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_a_state_dict_from_rank_0(ranks, name):
    ranks(2).run(_broadcast_state, name)


def _misuse():
    mesh, x = mesh_of(1)["dp"], torch.ones(2, 8)
    late = fully_shard(nn.Linear(8, 8), mesh=mesh)
    late(x)
    with pytest.raises(ValueError, match="before the first forward pass"):
        distfp8.convert(late, fp8_all_gather=True)
    with pytest.raises(ValueError, match="fuse_wgrad_accumulation"):
        distfp8.Linear(8, 8, fp8_all_gather=True, fuse_wgrad_accumulation=True)
    layer = distfp8.convert(nn.Linear(8, 8, bias=False), fp8_all_gather=True)
    expected = distfp8.convert(nn.Linear(8, 8, bias=False))
    expected.load_state_dict(layer.state_dict())
    fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    with pytest.warns(UserWarning, match="not sharded along dimension 0"):
        assert torch.equal(layer(x), expected(x))
    with pytest.raises(RuntimeError, match="only its own layer can"):
        layer.weight.sum()


def test_misuse(ranks):
    ranks(2).run(_misuse)
