"""The collectives and the tensor-parallel ops, on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist

import distfp8
import oracle
from distfp8 import ops
from distfp8.recipe import DelayedScaling
from layers import MODES, Sharding, uneven
from op_checks import same
from recipes import MAIN


def _collectives(backend):
    torch._dynamo.reset()
    rank, xs, dys = dist.get_rank(), torch.randn(2, 3, 4).mT, torch.randn(2, 8, 3)
    cases = [
        (ops.AllGather(), dys[rank], torch.cat(list(xs)), dys.sum(0).chunk(2)[rank]),
        (ops.ReduceScatter(), dys[rank, :2], xs.sum(0).chunk(2)[rank], torch.cat(list(dys[:, :2]))),
        (ops.AllReduce(dist.group.WORLD), dys[rank, :4], xs.sum(0), dys[rank, :4]),
    ]
    for op, dy, y, dx in cases:
        op, x = copy.deepcopy(op), xs[rank].clone().requires_grad_()
        found = (torch.compile(op, backend=backend, fullgraph=True) if backend else op)(x)
        found.backward(dy)
        same([found, x.grad, x], [y, dx, xs[rank]])
    with pytest.raises(ValueError, match="over 2 ranks"):
        ops.ReduceScatter()(torch.ones(3))
    alone = dist.new_subgroups(1)[0]
    assert all(kind(alone)(xs) is xs for kind in (ops.AllGather, ops.ReduceScatter, ops.AllReduce))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_collectives(ranks, backend):
    ranks(2).run(_collectives, backend)


def _linear(mode, sequence_parallel, fuses):
    sharding, (recipe, make_oracle) = Sharding(mode, sequence_parallel, dist.group.WORLD), MAIN["delayed"]
    weight, bias, expected = uneven(48, 32), uneven(48), make_oracle()
    op = ops.Linear(
        32,
        48,
        tensor_parallel_mode=mode,
        tensor_parallel_group=dist.group.WORLD,
        sequence_parallel=sequence_parallel,
    )
    op.load_state_dict(
        {"basic_ops.0.weight": sharding.weight(weight), "basic_ops.1.bias": sharding.bias(bias)}
    )
    if not fuses:
        op.basic_ops[1].register_forward_hook(lambda *_: None)
    for _ in range(2):
        x, dy = uneven(8, 2, 32), uneven(8, 2, 48)
        sharding.check(op, x, dy, recipe, expected.step(x, weight, bias, dy))
        oracle.assert_close(op.bias.grad, sharding.bias(dy.sum((0, 1))))


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize(("mode", "sequence_parallel"), MODES)
def test_parallel_linear_follows_the_oracle_and_adds_its_bias_once(ranks, mode, sequence_parallel, fuses):
    ranks(2).run(_linear, mode, sequence_parallel, fuses)


def _block(parallel):
    column, row = (
        {"tensor_parallel_mode": mode, "sequence_parallel": True} if parallel else {}
        for mode in ("column", "row")
    )
    return ops.Sequential(
        ops.LayerNorm(32, sequence_parallel=parallel),
        ops.Linear(32, 64, **column),
        ops.GELU(),
        ops.Linear(64, 32, **row),
        ops.AddExtraInput(),
    )


def _train(path, parallel):
    """Loads the model of one rank, takes a step, and returns the output of the next."""
    model, generator = _block(parallel), torch.Generator().manual_seed(1)
    distfp8.load_checkpoint(path, model)
    assert len(model.fusions()) == 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        x, dy = torch.randn(2, 8, 2, 32, generator=generator)
        x, dy = (whole.chunk(2)[dist.get_rank()] if parallel else whole for whole in (x, dy))
        with distfp8.autocast(recipe=DelayedScaling()):
            y = model(x, x)
        y.backward(dy)
        distfp8.reduce_sequence_parallel_grads(model)
        optimizer.step()
    return y.detach()


def test_a_sharded_block_loads_and_trains_like_the_whole(ranks, tmp_path):
    model = _block(False)
    torch.nn.init.normal_(model[1].bias)
    distfp8.save_checkpoint(tmp_path / "whole", model)
    parts = ranks(2).run(_train, tmp_path / "whole", True)
    oracle.assert_close(torch.cat(parts), _train(tmp_path / "whole", False))
