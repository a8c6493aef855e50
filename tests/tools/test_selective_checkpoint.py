"""The oracle is the same model with no checkpoint: the results must have the same bits."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import distfp8
from distfp8 import ops
from distfp8.linear import core
from distfp8.recipe import DelayedScaling
from recipes import MAIN
from tool_models import assert_same

aten = torch.ops.aten
GEMMS = {aten.mm.default, aten.addmm.default, aten._scaled_mm.default}


def gemms():
    return lambda context, op, *args, **kwargs: op in GEMMS


def every_second_gemm():
    """With the maximum, which is a peer's amax, this is what torchtitan saves."""
    counts = {False: itertools.count(), True: itertools.count()}

    def policy(context, op, *args, **kwargs):
        saves = not next(counts[context.is_recompute]) % 2 if op in GEMMS else op is aten.max.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return policy


def everything():
    return lambda context, op, *args, **kwargs: True


def selectively(function, policy, mutable=False):
    def contexts():
        return create_selective_checkpoint_contexts(policy(), allow_cache_entry_mutation=mutable)

    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def train(model, run, recipe, batches):
    results = []
    for x in batches:
        torch.manual_seed(1)
        x = x.clone().requires_grad_()
        with distfp8.autocast(recipe=recipe):
            y = run(x)
        results.append((y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])))
    return results, model.state_dict()


def check(model, recipe, batches, policy=gemms, mutable=False):
    other = copy.deepcopy(model)
    expected = train(other, other, recipe, batches)
    assert_same(train(model, selectively(model, policy, mutable), recipe, batches), expected)


def mlp(device="cpu"):
    layers = nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32, bias=False), nn.Tanh()
    return distfp8.convert(nn.Sequential(*layers).to(device))


@pytest.mark.parametrize("name", MAIN)
def test_every_recipe(name):
    check(mlp(), MAIN[name][0], torch.randn(2, 16, 32))


@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_each_back_end(device, name):
    check(mlp(device), MAIN[name][0], torch.randn(2, 16, 32, device=device))


@pytest.mark.parametrize("mutable", [False, True])
@pytest.mark.parametrize("policy", [gemms, every_second_gemm, everything])
def test_a_transformer_layer(policy, mutable):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = distfp8.TransformerLayer(32, 64, 2, attention_dropout=0.0)
            self.angles = distfp8.RotaryPositionEmbedding(16)(8)

        def forward(self, x):
            return self.layer(x, rotary_pos_emb=self.angles)

    check(Model(), DelayedScaling(warm_start=True), torch.randn(2, 8, 2, 32), policy, mutable)


def test_ops_and_an_autocast_inside_the_region():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.ops = ops.Sequential(ops.Quantize(), ops.Linear(32, 32), ops.AddExtraInput())

        def forward(self, x):
            with distfp8.autocast(), torch.autocast("cpu"):
                y = self.ops(x, x.bfloat16())
            return y / y.abs().amax().sin()

    model, batches = Model(), torch.randn(3, 8, 32)
    other, results = copy.deepcopy(model), []
    for each, run in ((model, selectively(model, everything)), (other, other)):
        for x in batches:
            run(x).float().square().sum().backward()
        results.append(([p.grad for p in each.parameters()], each.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize(("policy", "count"), [(gemms, 6), (every_second_gemm, 7)])
def test_a_saved_gemm_does_not_run_again(monkeypatch, policy, count):
    calls, multiply, model = [], core.multiply, mlp()
    monkeypatch.setattr(core, "multiply", lambda *args: calls.append(1) or multiply(*args))
    train(model, selectively(model, policy), DelayedScaling(), torch.randn(1, 16, 32))
    assert len(calls) == count


def test_a_policy_reads_the_shapes_of_nn_linear():
    shapes, model = [], mlp()

    def policy(context, op, *args):
        shapes.extend([(args[0].shape, args[1].shape)] if op in GEMMS else [])
        return False

    selectively(model, lambda: policy)(torch.randn(2, 8, 32))
    assert shapes == [((16, 32), (32, 48)), ((16, 48), (48, 32))]


def test_inside_a_compiled_graph():
    model, batches = mlp(), torch.randn(2, 16, 32)
    other, contexts = (
        copy.deepcopy(model),
        functools.partial(create_selective_checkpoint_contexts, list(GEMMS)),
    )
    run = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_same(train(model, run, DelayedScaling(), batches), train(other, other, DelayedScaling(), batches))


def _under_tp(sequence_parallel):
    options = {"tp_group": dist.group.WORLD, "sequence_parallel": sequence_parallel}
    model = nn.Sequential(distfp8.LayerNormMLP(32, 64, set_parallel_mode=True, **options), nn.Tanh())
    batches = torch.randn(2, 2, 8, 32)[:, dist.get_rank() * sequence_parallel]
    check(model, DelayedScaling(), batches)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_under_tensor_parallelism(ranks, sequence_parallel):
    ranks(2).run(_under_tp, sequence_parallel)
