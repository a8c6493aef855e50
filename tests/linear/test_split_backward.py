"""The input's gradient first and the weights' later: by autograd, by a schedule, or by `backward_dw`."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

import distfp8
import oracle
from distfp8 import debug, ops
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import MODES, Sharding, scales, uneven
from probes import kernel_calls
from ranks import grid
from recipes import MAIN

MODULES = {
    "Linear": lambda **options: distfp8.Linear(32, 32, **options),
    "split": lambda **options: distfp8.Linear(32, 32, parameters_split=("a", "b"), **options),
    "LayerNormLinear": lambda **options: distfp8.LayerNormLinear(32, 32, **options),
    "LayerNormMLP": lambda **options: distfp8.LayerNormMLP(32, 48, activation="swiglu", **options),
}
DELAYING = {
    **MODULES,
    "ops": lambda **options: ops.Sequential(
        ops.Linear(32, 32, **options), ops.ReLU(), ops.BasicLinear(32, 32, **options)
    ),
    "TransformerLayer": lambda **options: distfp8.TransformerLayer(
        32, 48, 2, hidden_dropout=0, attention_dropout=0, **options
    ),
    "classic": lambda **options: distfp8.RowParallelLinear(32, 32, **options),
}
L1_NORMS = {"enabled": True, "stats": ["l1_norm"], "tensors": ["gradient", "dgrad", "wgrad"]}
CONFIG = {
    "s": {
        "enabled": True,
        "layers": {"layer_types": ["all"]},
        "transformer_engine": {"LogTensorStats": L1_NORMS},
    }
}


def output(layer, x, recipe):
    with distfp8.autocast(recipe is not None, recipe=recipe):
        y = layer(x)
    return y[0] if isinstance(y, tuple) else y


def whole(layer, x, dy, recipe):
    return torch.autograd.grad(output(layer, x, recipe), [x, *layer.parameters()], dy)


def split(layer, x, dy, recipe, second=lambda dy: dy):
    y = output(layer, x, recipe)
    dx = torch.autograd.grad(y, x, dy, retain_graph=True)
    return dx + torch.autograd.grad(y, list(layer.parameters()), second(dy))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", MAIN)
def test_a_split_backward_against_the_oracle(device, name):
    (recipe, make_oracle), layer = MAIN[name], distfp8.Linear(32, 48, device=device)
    expected = make_oracle()
    for _ in range(2):
        x, dy = uneven(16, 32).to(device).requires_grad_(), uneven(16, 48).to(device)
        dx, dw, db = split(layer, x, dy, recipe)
        for ours, theirs in zip((dx, dw), expected.step(x, layer.weight, layer.bias, dy)[1:], strict=True):
            oracle.assert_close(ours, theirs, 1e-5 if device == "cpu" else 2e-3)
        oracle.assert_close(db, dy.sum(0))


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("second", [lambda dy: dy, torch.clone], ids=["same", "equal"])
def test_it_does_the_work_and_leaves_the_history_of_a_whole_one(kind, second):
    layer = MODULES[kind]()
    twin = copy.deepcopy(layer)
    for x, dy in torch.randn(3, 2, 4, 4, 32):
        with kernel_calls() as ours:
            found = split(layer, x.requires_grad_(), dy, DelayedScaling(), second)
        with kernel_calls() as theirs:
            assert_equal(found, whole(twin, x, dy, DelayedScaling()))
        assert ours == theirs
        assert_equal(scales(layer), scales(twin))


def test_it_is_logged_once(tmp_path):
    model, (x, dy), logs = (
        nn.Sequential(MODULES["Linear"](), MODULES["LayerNormMLP"]()),
        torch.randn(2, 8, 32),
        [],
    )
    for run in (whole, split):
        debug.initialize(CONFIG, log_dir=tmp_path / run.__name__)
        try:
            twin = copy.deepcopy(model)
            found = run(twin, x.requires_grad_(), dy, DelayedScaling())
            debug.step()
        finally:
            debug.end_debug()
        values = sorted(
            (record["tensor"], record["value"]) for record in debug.read_log(tmp_path / run.__name__)
        )
        logs.append((values, found, scales(twin[1])))
    assert len(logs[0][0]) == 9 and logs[0][0] == logs[1][0]
    assert_equal(logs[0][1:], logs[1][1:])


@pytest.mark.parametrize("in_place", [False, True])
def test_another_gradient_in_the_second_pass_gives_its_own_result(device, in_place):
    layer, recipe = distfp8.Linear(32, 32, device=device), DelayedScaling(warm_start=True)
    x, dy = torch.randn(2, 16, 32, device=device)
    larger = 1000 * dy
    _, dw, db = split(
        layer, x.requires_grad_(), dy, recipe, lambda dy: dy.copy_(larger) if in_place else larger
    )
    expected = oracle.Linear(oracle.Current).step(x, layer.weight, None, larger)[2]
    oracle.assert_close(dw, expected, 1e-5 if device == "cpu" else 2e-3)
    oracle.assert_close(db, larger.sum(0))


def test_a_retained_pass_for_the_input_alone_runs_no_wgrad_and_hides_no_later_backward():
    layer, x = distfp8.Linear(32, 32), torch.randn(8, 32, requires_grad=True)
    y = output(layer, x, DelayedScaling())
    with kernel_calls() as calls:
        torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    assert calls["gemm"] == 1
    y.backward(torch.full_like(y, 2.0))
    assert layer.fp8_meta["scaling_bwd"].amax_history[-2:, 0].tolist() == [1, 2]


def _split_on_ranks():
    weight, x, dy = uneven(3, 64, 64)
    for (mode, sp), name in zip(
        MODES * 2, ["delayed"] * 6 + ["current", "rowwise", "mxfp8"] * 2, strict=True
    ):
        sharding, recipe = Sharding(mode, sp, grid(2)[0]), MAIN[name][0]
        layers = [
            sharding.layer(weight, delay_wgrad_compute=delays) for delays in (False, False, False, True)
        ]
        ours = sharding.input(x).clone().requires_grad_(), sharding.output(dy), recipe
        expected = whole(layers[0], *ours)
        assert_equal(split(layers[1], *ours, torch.clone), expected)
        # A gradient that differs on one rank makes all of them cast again.
        assert_equal(split(layers[2], *ours, lambda dy: dy * (1 - dist.get_rank()))[0], expected[0])
        output(layers[3], ours[0], recipe).backward(ours[1])
        layers[3].backward_dw()
        assert_equal((ours[0].grad, layers[3].weight.grad), expected)


def test_under_tensor_parallelism(ranks):
    ranks(2).run(_split_on_ranks)


def _zero_bubble(fused):
    rank, recipe, cpu = dist.get_rank(), Float8CurrentScaling(), torch.device("cpu")
    model = distfp8.convert(
        nn.Sequential(*(distfp8.Linear(32, 32, fuse_wgrad_accumulation=fused) for _ in range(4))), recipe
    )
    ours = {index: copy.deepcopy(model[index]) for index in (rank, rank + 2)}
    for layer in (*model, *ours.values()):
        layer.weight.main_grad = torch.zeros(32, 32)
    stages = [PipelineStage(layer, index, 4, cpu) for index, layer in ours.items()]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, nn.functional.mse_loss, scale_grads=False)
    for x, target in torch.randn(2, 2, 16, 32):
        with kernel_calls() as calls:
            schedule.step(target=target) if rank else schedule.step(x)
        for part, wanted in zip(x.chunk(4), target.chunk(4), strict=True):
            nn.functional.mse_loss(model(part), wanted).backward()
    for index, layer in ours.items():
        for name, kind in (("weight", "main_grad" if fused else "grad"), ("bias", "grad")):
            assert_equal(*(getattr(getattr(each, name), kind) for each in (layer, model[index])))
    return calls["gemm"], calls["cast"]


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="its schedules free a Python autograd node too early")
@pytest.mark.parametrize("fused", [False, True])
def test_a_zero_bubble_schedule(ranks, fused):
    # For 4 microbatches and 2 layers. The first layer has no dgrad.
    assert ranks(2).run(_zero_bubble, fused) == [(20, 24), (24, 24)]


def _microbatches(layer, batches, recipe, delays):
    for x, dy in batches:
        output(layer, x.clone().requires_grad_(), recipe).backward(dy)
    if delays:
        assert all(p.grad is None for p in layer.parameters() if p.dim() == 2)
        for _ in batches:
            layer.backward_dw()
    return [p.main_grad if p.grad is None else p.grad for p in layer.parameters()]


@pytest.mark.parametrize("kind", DELAYING)
@pytest.mark.parametrize("recipe", [None, DelayedScaling()], ids=["high precision", "delayed"])
def test_delayed_microbatches_add_up(kind, recipe):
    batches, found = torch.randn(3, 2, 4, 4, 32), []
    for delays in (False, True):
        torch.manual_seed(1)
        found.append(_microbatches(DELAYING[kind](delay_wgrad_compute=delays), batches, recipe, delays))
    assert_equal(*found)


@pytest.mark.parametrize(
    "how", ["main_grad", "compiled", "compiled in high precision", "recompute", "converted"]
)
def test_a_delayed_wgrad_with_other_features(how):
    batches, found = torch.randn(2, 2, 16, 32), []
    for delays in (False, True):
        torch.manual_seed(1)
        options = {"fuse_wgrad_accumulation": how == "main_grad", "checkpoint": how == "recompute"}
        layer = (
            distfp8.convert(nn.Linear(32, 32)) if how == "converted" else MODULES["LayerNormMLP"](**options)
        )
        layer.delay_wgrad_compute = delays
        for parameter in layer.parameters():
            parameter.main_grad = torch.zeros_like(parameter)
        if "compiled" in how:
            layer.compile(backend="aot_eager", fullgraph=True)
        found.append(_microbatches(layer, batches, None if "high" in how else DelayedScaling(), delays))
    assert_equal(*found)


def test_a_delayed_wgrad_is_queued_once_by_a_split_backward():
    layer, (x, dy) = distfp8.Linear(32, 32, delay_wgrad_compute=True), torch.randn(2, 8, 32)
    y = layer(x.requires_grad_())
    torch.autograd.grad(y, x, dy, retain_graph=True)
    oracle.assert_close(torch.autograd.grad(y, layer.bias, dy)[0], dy.sum(0))
    layer.backward_dw()
    oracle.assert_close(layer.weight.grad, dy.T @ x)
    with pytest.raises(RuntimeError, match="no backward pass to finish"):
        layer.backward_dw()


def test_hooks_fire_when_the_gradient_is_there():
    layer, hooks = distfp8.Linear(32, 32, bias=False, delay_wgrad_compute=True), mock.Mock()
    layer.weight.register_post_accumulate_grad_hook(lambda _: hooks.parameter() and None)
    layer.register_wgrad_accumulation_and_reduce_hooks(hooks.module)
    layer(torch.randn(8, 32)).sum().backward()
    assert not hooks.mock_calls
    layer.backward_dw()
    assert [call[0] for call in hooks.mock_calls if "." not in call[0]] == ["parameter", "module"]


def test_without_the_option_or_with_a_frozen_weight_there_is_nothing_to_do():
    plain, frozen = (
        distfp8.Linear(32, 32),
        distfp8.Linear(32, 32, delay_wgrad_compute=True).requires_grad_(False),
    )
    frozen(plain(torch.randn(8, 32))).sum().backward()
    before = plain.weight.grad.clone()
    plain.backward_dw()
    frozen.backward_dw()
    assert torch.equal(plain.weight.grad, before) and frozen.weight.grad is None


def test_mistakes_are_named():
    layer, x = distfp8.Linear(32, 32, delay_wgrad_compute=True), torch.randn(8, 32)
    layer(x).sum().backward()
    with pytest.warns(match=r"call backward_dw\(\)"):
        torch.optim.SGD(layer.parameters()).step()
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place before wgrad"):
        layer.backward_dw()


def _wrapped():
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        with pytest.raises(RuntimeError, match="delay_wgrad_compute"):
            wrap(distfp8.Linear(32, 32, delay_wgrad_compute=True))(torch.randn(8, 32))


def test_wrappers_that_reduce_during_backward_are_refused(ranks):
    ranks(2).run(_wrapped)
