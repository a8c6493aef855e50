"""The oracle is the layers' own cast in each first microbatch: the results must have the same bits."""

import contextlib
import copy
import functools
import gc
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8 import debug
from distfp8.loops.steps import TrainingSteps
from distfp8.optim import AdamW
from distfp8.quantization.quantizers import Quantizer
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8RowwiseScaling, MixedScaling
from layers import uneven
from probes import Trace, launches
from recipes import MAIN

RECIPES = {name: recipe for name, (recipe, _) in MAIN.items()} | {
    "warm": DelayedScaling(warm_start=True, amax_history_len=2),
    "static": MixedScaling(weight=30.0),
    # A power of two rounds alike in any block until values underflow, and would hide a wrong amax.
    "rowwise": Float8RowwiseScaling(use_power_2_scales=False),
    "blockwise": Float8BlockScaling(use_f32_scales=True),
}
WIDTH, TOKENS = 48, 20


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


class Setup(NamedTuple):
    name: str
    kind: str = "linear"
    copies: str = "both"
    hidden: int = 160
    device: str = "cpu"
    steps: int = 4
    microbatches: int = 2
    # When a converted model's scales are updated. None runs under `autocast`.
    update: str | None = None
    recompute: bool = False
    # With ranks.
    tp: int | None = None
    wrapper: str | None = None


class Model(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.setup, options = setup, {}
        if setup.tp:
            options = {"tp_group": mesh_of(setup.tp)["tp"].get_group()}
        if "experts" in setup.kind:
            options = {"ep_group": options.get("tp_group"), "single_grouped_weight": "stacked" in setup.kind}
            up, down = (distfp8.GroupedLinear(2, *size, **options) for size in self._sizes())
        else:
            options |= {"fp8_all_gather": setup.wrapper == "fsdp", "sequence_parallel": True}
            split = {"a": 128, "b": setup.hidden - 128} if setup.kind == "parts" else None
            up = distfp8.Linear(
                WIDTH, setup.hidden, parallel_mode="column", parameters_split=split, **options
            )
            down = distfp8.Linear(setup.hidden, WIDTH, parallel_mode="row", **options)
        self.layers = nn.ModuleList([up, down])
        with torch.no_grad():
            for weight in (each for each in self.parameters() if each.dim() > 1):
                rank = mesh_of(setup.tp).get_local_rank("tp") if setup.tp else 0
                weight.mul_(uneven(*weight.shape[-2:]) * (1 + rank))

    def _sizes(self):
        return (WIDTH, self.setup.hidden), (self.setup.hidden, WIDTH)

    def forward(self, x, flag=None):
        for layer in self.layers:
            arguments = ([7, TOKENS - 7], flag) if "experts" in self.setup.kind else (flag,)
            run = functools.partial(checkpoint, layer, use_reentrant=False) if self.setup.recompute else layer
            x = run(x, *arguments)
        return x


class Run:
    """With `copies` "none", the loop passes `is_first_microbatch`."""

    def __init__(self, setup):
        torch.manual_seed(0)
        self.setup, self.model, self.count = setup, Model(setup).to(setup.device), 0
        if setup.update:
            distfp8.convert(self.model, RECIPES[setup.name])
        if setup.wrapper == "fsdp":
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in (*self.model.layers, self.model):
                fully_shard(module, mesh=mesh_of(setup.tp)["dp"], mp_policy=policy)
        else:
            self.model.bfloat16()
        if setup.wrapper == "ddp":
            group = mesh_of(setup.tp)["dp"].get_group()
            self.model = nn.parallel.DistributedDataParallel(self.model, process_group=group)
        self.optimizer = AdamW(self.model.parameters(), 0.01, moments="fp8", fp8_weights=setup.copies)

    def context(self):
        group = dist.group.WORLD if self.setup.tp and self.setup.name in ("delayed", "current") else None
        autocast = distfp8.autocast(recipe=RECIPES[self.setup.name], amax_reduction_group=group)
        return contextlib.nullcontext() if self.setup.update else autocast

    def input(self, index):
        seed = 100 * self.count + index + (10 * dist.get_rank() if self.setup.tp else 0)
        x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed))
        return x.to(self.setup.device, torch.bfloat16).requires_grad_()

    def passes(self):
        results = []
        for index in range(self.setup.microbatches):
            x = self.input(index)
            with self.context():
                y = self.model(x, index == 0 if self.setup.copies == "none" else None)
            y.float().square().mean().backward()
            results += [y.detach(), x.grad]
        return results

    def finish(self):
        if self.setup.tp:
            distfp8.reduce_sequence_parallel_grads(self.model, mesh_of(self.setup.tp)["tp"].get_group())
        if self.setup.update == "before":
            distfp8.update_scales(self.model)
        self.optimizer.step()
        if self.setup.update == "after":
            distfp8.update_scales(self.model)
        self.optimizer.zero_grad()
        self.count += 1

    def step(self):
        results = self.passes()
        self.finish()
        return results

    def state(self):
        values = self.model.state_dict().values()
        return [(each.to_local() if hasattr(each, "to_local") else each).clone() for each in values]


@contextlib.contextmanager
def casts_of_weights():
    """The shapes that a quantizer casts or measures, other than those of tokens."""
    seen = []

    def noting(function):
        def noted(self, matrix, *args, **kwargs):
            if matrix.shape[0] % TOKENS or matrix.shape[0] > 2 * TOKENS:
                seen.append(tuple(matrix.shape))
            return function(self, matrix, *args, **kwargs)

        return noted

    with mock.patch.multiple(Quantizer, cast=noting(Quantizer.cast), measure=noting(Quantizer.measure)):
        yield seen


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def compare(setup, between=lambda run: None):
    """Returns the casts of weights in the last step's passes."""
    found = []
    for each in (setup._replace(copies="none"), setup):
        run, results = Run(each), []
        for _ in range(setup.steps):
            with casts_of_weights() as seen:
                results.append(run.passes())
            run.finish()
            results += [run.state(), between(run)]
        found.append(results)
    assert_same(*found)
    return seen


@pytest.mark.parametrize("kind", ["linear", "parts", "experts", "stacked experts"])
@pytest.mark.parametrize("name", RECIPES)
def test_no_pass_casts_a_weight(name, kind):
    assert compare(Setup(name, kind, hidden=160 if kind == "parts" else 136)) == []


@pytest.mark.parametrize("kind", ["linear", "experts"])
@pytest.mark.parametrize("name", RECIPES)
def test_with_one_copy_backward_transposes_it_or_casts_the_other_way(name, kind):
    casts = compare(Setup(name, kind, "rowwise", steps=3))
    # 160 rows are not whole blocks of 128, so those experts have padding between them.
    is_recast = name in ("rowwise", "rowwise, plain wgrad", "mxfp8") or (name, kind) == (
        "blockwise",
        "experts",
    )
    assert len(casts) == 4 * is_recast


@pytest.mark.parametrize(
    "setup",
    [
        Setup("delayed", "parts"),
        Setup("rowwise", "stacked experts", hidden=40),
        Setup("blockwise", "experts", "rowwise", hidden=128),
        Setup("mxfp8", hidden=40),
    ],
    ids=lambda setup: setup.name,
)
@pytest.mark.parametrize(
    "device", [pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("interpreter", "gpu")], indirect=True
)
def test_the_kernels_write_the_layouts_that_the_layers_do(device, setup):
    compare(setup._replace(device=device, steps=2, microbatches=1))


@pytest.mark.parametrize("update", ["before", "after"])
@pytest.mark.parametrize("name", ["delayed", "warm"])
def test_update_scales_may_come_before_or_after_the_step(name, update):
    assert compare(Setup(name, update=update, recompute=True)) == []


def _edit(run):
    with torch.no_grad():
        run.model.layers[0].weight.mul_(1.5)


def _load(run):
    run.model.load_state_dict({k: v if "extra" in k else v * 0.75 for k, v in run.model.state_dict().items()})


def _write_through_data(run):
    run.model.layers[0].weight.data.mul_(1.5)
    distfp8.clear_weight_caches(run.model)


def _replace_data(run):
    run.model.layers[0].weight.data = run.model.layers[0].weight.data * 1.5


def _evaluate_an_average(run):
    weight = run.model.layers[0].weight
    kept = weight.data.clone()
    weight.data.mul_(0.5)
    with torch.no_grad(), run.context():
        y = run.model(run.input(0))
    weight.data.copy_(kept)
    return y


def _step_another_optimizer(run):
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()


def _skip_a_step(run):
    results = run.passes()
    run.optimizer.zero_grad()
    return results


def _step_master_copies(run):
    run.passes()
    run.model.layers[0].weight.data.mul_(1.5)
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()


@pytest.mark.parametrize(
    "between",
    [
        _edit,
        _load,
        _write_through_data,
        _replace_data,
        _evaluate_an_average,
        _step_another_optimizer,
        _skip_a_step,
        _step_master_copies,
    ],
)
@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_other_changes_of_a_weight_are_seen(name, between):
    casts = compare(Setup(name, steps=3), between)
    assert (casts == []) == (between not in (_edit, _load, _write_through_data, _replace_data))


@pytest.mark.parametrize(
    "setup", [Setup("warm"), Setup("delayed", update="after", copies="rowwise")], ids=lambda setup: setup.name
)
def test_a_resumed_run_has_the_same_bits(setup, tmp_path):
    first, second = Run(setup), Run(setup)
    for _ in range(3):
        first.step()
    distfp8.save_checkpoint(tmp_path / "saved", first.model, first.optimizer)
    distfp8.load_checkpoint(tmp_path / "saved", second.model, second.optimizer)
    second.count = first.count
    for _ in range(2):
        assert_same((first.step(), first.state()), (second.step(), second.state()))


@pytest.mark.parametrize("copies", ["both", "rowwise"])
def test_the_debugger_sees_both_copies(copies, tmp_path):
    feature = {"enabled": True, "tensors": ["weight"], "stats": ["mse", "mse_columnwise"], "freq": 2}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}}
    logs = []
    for setup in (Setup("mxfp8", copies=copies), Setup("mxfp8", copies="none")):
        run, folder = Run(setup), tmp_path / setup.copies
        run.model.layers[0].name, run.model.layers[1].name = "up", "down"
        config = {"weights": section | {"transformer_engine": {"LogFp8TensorStats": feature}}}
        debug.initialize(config_file=config, log_dir=folder)
        try:
            for _ in range(3):
                run.step()
                debug.step()
        finally:
            debug.end_debug()
        logs.append([line for line in (folder / "stats.jsonl").read_text().splitlines() if "mse_col" in line])
    assert logs[0] and logs[0] == logs[1]


@pytest.mark.parametrize("setup", [Setup("current"), Setup("mxfp8", copies="rowwise")], ids=lambda s: s.name)
def test_a_graph_from_before_the_step_is_refused(setup):
    run = Run(setup)
    run.passes()
    with run.context():
        y = run.model(run.input(0))
    run.finish()
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|changed in place"):
        y.sum().backward()


def test_parts_that_share_a_block_are_cast_by_their_layer():
    layer = distfp8.Linear(32, 96, parameters_split=("q", "k", "v"))
    optimizer, x = AdamW(layer.parameters(), 0.1), torch.randn(TOKENS, 32)
    with distfp8.autocast(recipe=RECIPES["blockwise"]):
        layer(x).sum().backward()
        with pytest.warns(UserWarning, match="not whole blocks"):
            optimizer.step()
        assert_same(layer(x), copy.deepcopy(layer)(x))


def test_the_copies_are_freed():
    def copy_of(run):
        run.step()
        return weakref.ref(
            run.model.layers[0]._linear_state.precomputed.recast.copies.rowwise.data.untyped_storage()
        )

    run = Run(Setup("current"))
    gc.disable()
    try:
        held = copy_of(run)
        distfp8.clear_weight_caches(run.model)
        assert held() is None
        held = copy_of(run)
        for _ in range(5):
            run.optimizer.step()
        assert held() is None
        held = copy_of(run)
        torch.optim.SGD(run.model.parameters()).step()
        assert held() is None
        held = copy_of(run := Run(Setup("current")))
        del run
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.interpreter
@pytest.mark.parametrize(("name", "casts"), [("delayed", 2), ("current", 3), ("rowwise", 3), ("mxfp8", 1)])
@pytest.mark.parametrize("layers", [1, 6])
def test_launches_do_not_grow_with_the_layers(triton_backend, name, casts, layers):
    model = nn.Sequential(*(distfp8.Linear(32, 32) for _ in range(layers)))
    optimizer = AdamW(model.parameters())
    for _ in range(2):
        with launches(), distfp8.autocast(recipe=RECIPES[name]):
            model(torch.ones(16, 32)).sum().backward()
        with launches() as trace:
            optimizer.step()
    assert len([name for name in trace.work if "record_function" not in name]) == 2 + casts


def _on_ranks(setup):
    casts = compare(setup)
    run = Run(setup)
    run.step(), run.step(), run.passes()
    with Trace() as trace:
        run.optimizer.step()
    return casts, len(trace.collectives)


@pytest.mark.parametrize(
    ("name", "kind", "reductions"),
    [
        ("delayed", "linear", 0),
        ("current", "linear", 1),
        ("rowwise", "linear", 1),
        ("rowwise, plain wgrad", "linear", 1),
        ("blockwise", "linear", 0),
        ("current", "stacked experts", 1),
        ("delayed", "experts", 0),
    ],
)
def test_tp_and_ep_reduce_all_weights_amax_at_once(ranks, name, kind, reductions):
    assert ranks(2).run(_on_ranks, Setup(name, kind, hidden=256, tp=2, steps=3)) == [([], reductions)] * 2


def test_with_ddp_beside_tp(ranks):
    assert ranks(4).run(_on_ranks, Setup("current", tp=2, wrapper="ddp", steps=3)) == [([], 1)] * 4


@pytest.mark.parametrize("hidden", [256, 75])
@pytest.mark.parametrize("name", RECIPES)
def test_fsdp_gathers_shards_that_the_step_has_cast(ranks, name, hidden):
    # The second layer's 48 rows are no whole blocks.
    expected = [], int(name != "static")
    assert ranks(2).run(_on_ranks, Setup(name, hidden=hidden, tp=1, wrapper="fsdp")) == [expected] * 2


@pytest.mark.parametrize(("name", "reductions"), [("delayed", 1), ("rowwise", 2)])
def test_with_fsdp_beside_tp(ranks, name, reductions):
    assert ranks(4).run(_on_ranks, Setup(name, tp=2, wrapper="fsdp", steps=3)) == [([], reductions)] * 4


def _evaluate(run):
    with torch.no_grad(), run.context():
        return run.model(run.input(0))


def _end_as_a_callback_does(run):
    TrainingSteps(run.model, 1).end()
    with torch.inference_mode():
        run.model(run.input(0))


def _scale_shard(run):
    run.model.layers[0].weight.data.mul_(1.5)


@pytest.mark.parametrize(
    ("setup", "between"),
    [
        (Setup("delayed"), _evaluate),
        (Setup("delayed"), _scale_shard),
        (Setup("current"), _edit),
        (Setup("rowwise", update="after"), _end_as_a_callback_does),
        (Setup("rowwise", copies="rowwise"), _evaluate),
        (Setup("warm", update="after", recompute=True), _step_another_optimizer),
    ],
)
def test_fsdp_sees_what_comes_between_steps(ranks, setup, between):
    casts = ranks(2).run(compare, setup._replace(tp=1, wrapper="fsdp", steps=3), between)[0]
    assert (casts == []) == (between not in (_scale_shard, _edit) and setup.copies == "both")


def _under_zero():
    ours, theirs = (Run(Setup("current", copies="none", tp=1, wrapper="ddp")) for _ in range(2))
    with pytest.raises(ValueError, match='fp8_weights="none"'):
        ZeroRedundancyOptimizer(ours.model.parameters(), AdamW)
    options = {"lr": 0.01, "moments": "fp8", "fp8_weights": "none"}
    ours.optimizer = ZeroRedundancyOptimizer(ours.model.parameters(), AdamW, **options)
    for _ in range(3):
        assert_same(ours.step(), theirs.step())


def test_zero_takes_it_without_the_fp8_weights(ranks):
    ranks(2).run(_under_zero)


def test_a_compiled_model_uses_them_too():
    ours, theirs = Run(Setup("delayed", update="after")), Run(Setup("delayed", update="after", copies="none"))
    ours.model = torch.compile(ours.model, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        with casts_of_weights() as seen:
            results = ours.step()
        assert_same(results, theirs.step())
    assert seen == []


def test_an_optimizer_of_one_rank_alone_adds_no_collective(ranks):
    assert ranks(2).run(compare, Setup("current", tp=2, steps=3), _step_another_optimizer) == [[], []]


def test_scales_that_are_updated_every_other_step_see_each_weight():
    def shrink_and_update(run):
        run.optimizer.param_groups[0]["weight_decay"] = 20
        if run.count % 2:
            distfp8.update_scales(run.model)

    compare(Setup("delayed", update="by hand", steps=5), shrink_and_update)


@pytest.mark.interpreter
def test_a_weight_that_is_offloaded_and_comes_back_is_read_where_it_is(triton_backend):
    layer, x, held = distfp8.convert(nn.Linear(16, 16)), torch.randn(16, 16), []
    optimizer, storage = AdamW(layer.parameters(), 0.1), layer.weight.untyped_storage()
    for _ in range(2):
        layer(x).sum().backward()
        optimizer.step()
        values = layer.weight.detach().clone()
        storage.resize_(0)
        held.append(torch.full((16, 16), torch.nan))
        storage.resize_(values.nbytes)
        layer.weight.data.copy_(values)
    assert_same(layer(x), copy.deepcopy(layer)(x))


def test_passes_may_see_other_memory_than_the_step():
    """As under DDP's mixed precision."""
    layer, x = distfp8.convert(nn.Linear(16, 16)), torch.randn(16, 16)
    optimizer, own, working = AdamW(layer.parameters(), 0.1), layer.weight.data, torch.empty(16, 16)
    for _ in range(3):
        expected = copy.deepcopy(layer)(x)
        layer.weight.data = working.copy_(own)
        assert_same(y := layer(x), expected)
        y.sum().backward()
        layer.weight.data = own
        optimizer.step()


def _changes_of_a_dtensor():
    model, x = distfp8.convert(nn.Sequential(nn.Linear(16, 32, bias=False))), torch.randn(TOKENS, 16)
    parallelize_module(model, mesh_of(2)["tp"], {"0": distfp8.ColwiseParallel()})
    optimizer, weight = AdamW(model.parameters(), 0.1), model[0].weight
    for change in (weight.zero_, lambda: model.state_dict()["0.weight"].to_local().zero_()):
        for _ in range(2):
            with casts_of_weights() as seen:
                model(x).sum().backward()
            optimizer.step()
        assert seen == [] and model(x).any()
        with torch.no_grad():
            change()
        assert not model(x).any()


def test_changes_of_a_dtensor_are_seen(ranks):
    ranks(2).run(_changes_of_a_dtensor)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_backward_casts_the_weight_that_forward_saw_whatever_hooks_put_in_its_place(is_frozen):
    layer, x = distfp8.convert(nn.Linear(32, 32), RECIPES["rowwise"]), torch.randn(8, 32, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    AdamW(layer.requires_grad_(not is_frozen).parameters(), fp8_weights="rowwise")
    y = layer(x)
    layer.weight.data = torch.zeros(32, 32)
    assert_same(torch.autograd.grad(y.sum(), x)[0], expected)
