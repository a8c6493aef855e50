"""Sharding does not change an expert's numbers: expert, tensor and data parallelism, and checkpoints."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distfp8
import oracle
from experts_oracle import Experts, assert_each_expert_close, layer_with, stacked, step, tokens, weights
from layers import RECIPES
from probes import Trace
from ranks import grid
from recipes import MAIN

EVERY = MAIN | {"warm": RECIPES["delayed most recent, warm"]}
DELAYED = MAIN["delayed"][0]
# In the second step, the first expert-parallel rank has no tokens at all.
ORDERS = [2, 0, 18, 140], [0, 0, 6, 4], [8, 4, 0, 2]


def own_rows(counts, experts):
    return slice(sum(counts[: experts.start]), sum(counts[: experts.stop]))


def _expert_and_tensor_parallel(name, mode):
    (recipe, dense), (tp, ep) = EVERY[name], grid(2)
    own, weight, expected = slice(2 * ep.rank(), 2 * ep.rank() + 2), weights(4, 256, 256), Experts(dense, 4)

    def part(whole, dim, split_by):
        return whole.chunk(2, dim)[tp.rank()] if mode in split_by else whole

    def shard(whole):
        return part(whole[own], 1 + (mode == "row"), [mode])

    layer = layer_with(shard(weight), sizes=(256, 256), parallel_mode=mode, tp_group=tp, ep_group=ep)
    for counts in ORDERS:
        x, dy, rows = tokens(counts, 256), tokens(counts, 256), own_rows(counts, own)
        y, dx, dw = step(
            layer,
            part(x[rows], 1, ["row"]),
            counts[own],
            part(dy[rows], 1, ["column"]),
            recipe,
            dist.group.WORLD,
        )
        dist.all_reduce(y if mode == "row" else dx, group=tp)
        wanted = expected.step(x, counts, weight, None, dy)
        wanted = part(wanted[0][rows], 1, ["column"]), part(wanted[1][rows], 1, ["row"]), shard(wanted[2])
        assert_each_expert_close((y, dx, dw), wanted, counts[own])


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("name", ["delayed", "warm", "current", "rowwise", "blockwise"])
def test_expert_and_tensor_parallel(ranks, name, mode):
    ranks(4).run(_expert_and_tensor_parallel, name, mode)


def _expert_and_data_parallel(name):
    """The amax group has all ranks, as in Megatron, and a dense layer shares its message."""
    (recipe, dense), (ep, dp) = EVERY[name], grid(2)
    own, weight, expected = slice(2 * ep.rank(), 2 * ep.rank() + 2), weights(4, 24, 40), Experts(dense, 4)
    layer, after = layer_with(weight[own], single=True, ep_group=ep), distfp8.Linear(24, 8)
    for counts in ORDERS:
        x, dy, rows = tokens(counts, 40), tokens(counts, 24), own_rows(counts, own)
        ours, halves = x[rows][dp.rank() :: 2].requires_grad_(), [count // 2 for count in counts[own]]
        layer.zero_grad()
        with Trace() as trace, distfp8.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
            y = layer(ours, halves)
            after(torch.full((1, 24), 1.0 + dist.get_rank()))
        y.backward(dy[rows][dp.rank() :: 2])
        dist.all_reduce(layer.weight.grad, group=dp)
        wanted = expected.step(x, counts, weight, None, dy)
        wanted = [*(each[rows][dp.rank() :: 2] for each in wanted[:2]), wanted[2][own]]
        assert_each_expert_close((y, ours.grad, layer.weight.grad), wanted, halves)
    if name == "delayed":
        assert len(trace.collectives) == 1 and after.fp8_meta["scaling_fwd"].scale[0] == 448 / 4


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_a_scale_is_reduced_over_the_ranks_that_hold_its_expert(ranks, name):
    ranks(4).run(_expert_and_data_parallel, name)


def _first_weights(single):
    tp, ep = grid(2)
    options = {"single_grouped_weight": single, "bias": False}
    torch.manual_seed(3)
    whole = stacked(distfp8.GroupedLinear(4, 8, 6, **options), field="data")
    torch.manual_seed(3)
    layer = distfp8.GroupedLinear(2, 8, 6, parallel_mode="row", tp_group=tp, ep_group=ep, **options)
    assert torch.equal(stacked(layer, field="data"), whole.chunk(2)[ep.rank()].chunk(2, 2)[tp.rank()])
    assert all((p.partition_dim, p.allreduce) == (1 + single, False) for p in layer.parameters())


@pytest.mark.parametrize("single", [False, True])
def test_no_layout_changes_the_first_weights(ranks, single):
    ranks(4).run(_first_weights, single)


def _under_fsdp(name, single):
    recipe, weight, mesh = EVERY[name][0], weights(4, 24, 40), init_device_mesh("cpu", (2,))
    plain, sharded = (
        layer_with(weight, None, single),
        fully_shard(layer_with(weight, None, single), mesh=mesh),
    )
    for counts in ORDERS:
        x, dy = tokens(counts, 40), tokens(counts, 24)
        expected, given = step(plain, x, counts, dy, recipe), x.clone().requires_grad_()
        sharded.zero_grad()
        with distfp8.autocast(recipe=recipe):
            y = sharded(given, counts)
        y.backward(dy)
        dw = torch.stack([p.grad.full_tensor() for p in sharded.parameters()]).view(weight.shape)
        assert all(torch.equal(a, b) for a, b in zip((y, given.grad, dw), expected, strict=True))


@pytest.mark.parametrize(("name", "single"), [("delayed", True), ("blockwise", False)])
def test_fsdp_changes_no_bit(ranks, name, single):
    ranks(2).run(_under_fsdp, name, single)


def _train(path, single, ep_size, tp_size, steps, loads):
    """Every replica sees all its experts' tokens. Returns this rank's experts, weights and scales."""
    tp, ep = grid(2) if tp_size == 2 else (None, grid(ep_size)[0])
    local, first = 4 // ep_size, ep.rank() * 4 // ep_size
    torch.manual_seed(loads)
    options = {"single_grouped_weight": single, "single_grouped_bias": single, "parallel_mode": "column"}
    model = torch.nn.ModuleDict(
        {"experts": distfp8.GroupedLinear(local, 8, 6, tp_group=tp, ep_group=ep, **options)}
    )
    layer, optimizer, own = (
        model["experts"],
        torch.optim.Adam(model.parameters(), 0.01),
        slice(first, first + local),
    )
    if loads:
        distfp8.load_checkpoint(path, model, optimizer)
    for counts in (ORDERS[index] for index in steps):
        torch.manual_seed(sum(counts))
        x, dy = (tokens(counts, features)[own_rows(counts, own)] for features in (8, 6))
        step(layer, x, counts[own], dy.chunk(tp_size, 1)[tp.rank() if tp else 0], DELAYED)
        optimizer.step()
    if not loads:
        distfp8.save_checkpoint(path, model, optimizer)
    scales = [layer.fp8_meta[name].scale.view(local, -1) for name in ("scaling_fwd", "scaling_bwd")]
    return own, stacked(layer, field="data"), stacked(layer, "bias", "data"), *scales


@pytest.mark.parametrize("single", [False, True])
def test_a_checkpoint_loads_at_another_expert_parallel_size(ranks, tmp_path, single):
    run = functools.partial(ranks(4).run, _train)
    whole = run(tmp_path / "whole", single, 1, 1, [0, 1, 2], False)[0]
    run(tmp_path / "first", single, 2, 2, [0, 1], False)
    for ep_size in (4, 1):
        for own, *found in run(tmp_path / "first", single, ep_size, 1, [2], True):
            for ours, theirs in zip(found, whole[1:], strict=True):
                oracle.assert_close(ours, theirs[own])


def test_a_stored_checkpoint_of_experts_still_loads():
    """Two EP ranks saved it after one step. Never write it anew: it stands for the files that users have."""
    layer = distfp8.GroupedLinear(2, 2, 2, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    distfp8.load_checkpoint(Path(__file__).with_name("format_1"), layer, optimizer)
    # The weights began as 4 and 8. The inputs were 1 and 2, the output's gradient 1 and the rate 0.5.
    assert [p.unique().item() for p in layer.parameters()] == [3.5, 7]
    assert [optimizer.state[p]["momentum_buffer"].unique().item() for p in layer.parameters()] == [1, 2]
    assert layer.fp8_meta["scaling_fwd"].scale.tolist() == [448, 448 / 4, 1, 448 / 2, 448 / 8, 1]


def _replicas_with_their_own_scales(path, single, ep_size, loads):
    """Under FSDP2. Two of the four experts are idle in one of their two replicas."""
    mesh, local = init_device_mesh("cpu", (4 // ep_size, ep_size), mesh_dim_names=("dp", "ep")), 4 // ep_size
    torch.manual_seed(loads)
    layer = distfp8.GroupedLinear(
        local, 8, 6, bias=False, ep_group=mesh["ep"].get_group(), single_grouped_weight=single
    )
    model = torch.nn.Sequential(fully_shard(layer, mesh=mesh["dp"]))
    if loads:
        distfp8.load_checkpoint(path, model)
    else:
        with distfp8.autocast(recipe=DELAYED):
            y = layer(torch.full((5, 8), 2.0 ** dist.get_rank()), [2, 3] if dist.get_rank() < 2 else [0, 5])
        y.sum().backward()
        distfp8.save_checkpoint(path, model)
    weight = torch.stack([p.detach().full_tensor() for p in layer.parameters()]).view(local, 6, 8)
    return weight, layer.fp8_meta["scaling_fwd"].scale[::3].tolist()


@pytest.mark.parametrize("single", [False, True])
def test_a_replica_in_which_an_expert_was_idle_has_no_say_in_its_loaded_scale(ranks, tmp_path, single):
    run = functools.partial(ranks(4).run, _replicas_with_their_own_scales, tmp_path / "step", single)
    (first, _), (second, _), *_ = run(2, False)
    for weight, scales in run(1, True):
        assert torch.equal(weight, torch.cat([first, second])) and scales == [448, 112, 224, 56]
