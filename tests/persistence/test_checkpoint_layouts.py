"""Saving in one parallel layout and loading in another, on real ranks."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distfp8
from checkpointing import build, manifest, mesh_of, same, snapshot, stored, tp_shard, train, whole_weights
from distfp8 import CheckpointError, load_checkpoint, save_checkpoint
from distfp8.recipe import DelayedScaling

LAYOUTS = [
    (1, 1, ""),
    (2, 1, "ddp"),
    (2, 2, ""),
    (4, 4, ""),
    (4, 1, "fsdp"),
    (4, 2, "ddp"),
    (4, 2, "fsdp"),
]
layouts = pytest.mark.parametrize(("size", "tp", "wrapper"), LAYOUTS)


def plain_training(steps):
    """The losses, and the weights and moments by entry name, from torch alone."""
    w = {name: weight.requires_grad_() for name, weight in whole_weights().items()}
    optimizer, losses = torch.optim.AdamW(w.values(), lr=0.01, eps=1e-3), []
    for step in range(steps):
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
        gate, up = F.linear(x, w["fc1.weight"], w["fc1.bias"]).chunk(2, -1)
        hidden = F.linear(F.silu(gate) * up, w["fc2.weight"], w["fc2.bias"])
        loss = (F.linear(hidden, w["head.weight"], w["head.bias"]) * w["gain"]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    state = {f"model/{name}": weight.detach() for name, weight in w.items()}
    for name, weight in w.items():
        state |= {f"optimizer/state/{name}/{key}": value for key, value in optimizer.state[weight].items()}
    return losses, state


def train_and_save(path, tp, wrapper, recipe=None):
    model, optimizer = build(tp, wrapper, whole_weights())
    train(model, optimizer, range(3), recipe)
    with warnings.catch_warnings(action="error"):
        save_checkpoint(path, model, optimizer, extra={"step": 3})
    return train(model, optimizer, range(3, 6), recipe)


@pytest.fixture(scope="module")
def saved_at_tp2_dp2(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("tp2_dp2")
    ranks(4).run(train_and_save, path, 2, "fsdp")
    return path


@layouts
def test_every_layout_stores_the_whole_tensors(size, tp, wrapper, ranks, tmp_path):
    ranks(size).run(train_and_save, tmp_path, tp, wrapper)
    entries, (_, expected) = stored(tmp_path), plain_training(3)
    expected["model/calls"] = torch.tensor(3)
    actual = {name: entries[name] for name in entries if name.startswith(("model/", "optimizer/state/"))}
    torch.testing.assert_close(actual, expected)
    assert entries["extra"] == {"step": 3}
    writers = {chunk["rank"] for chunk in manifest(tmp_path)["entries"]["model/fc1.weight"]["chunks"]}
    assert len(writers) >= (size if wrapper == "fsdp" else tp)


def load_and_train(path, tp, wrapper):
    model, optimizer = build(tp, wrapper)
    with warnings.catch_warnings(action="error"):
        assert load_checkpoint(path, model, optimizer) == {"step": 3}
    entries, mesh = stored(path), mesh_of(tp)
    for name, parameter in model.named_parameters():
        name = name.removeprefix("module.")
        held = {
            f"model/{name}": parameter,
            f"optimizer/state/{name}/exp_avg": optimizer.state[parameter]["exp_avg"],
        }
        for entry, tensor in held.items():
            tensor = tensor.full_tensor() if wrapper == "fsdp" else tensor
            same(tensor, tp_shard(name, entries[entry], tp, mesh.get_local_rank("tp")))
    return train(model, optimizer, range(3, 6))


@layouts
def test_a_save_at_tp2_dp2_goes_on_in_every_layout(size, tp, wrapper, ranks, saved_at_tp2_dp2):
    for losses in ranks(size).run(load_and_train, saved_at_tp2_dp2, tp, wrapper):
        assert losses == pytest.approx(plain_training(6)[0][3:], rel=1e-5)


def test_a_sharded_save_loads_with_no_process_group(saved_at_tp2_dp2):
    model, optimizer = build()
    load_checkpoint(saved_at_tp2_dp2, model, optimizer)
    assert train(model, optimizer, range(3, 6)) == pytest.approx(plain_training(6)[0][3:], rel=1e-5)


def draws():
    return torch.rand(2).tolist(), random.random(), np.random.rand()


def seed_all(seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def check_same_layout(path, tp, wrapper, recipe, shared):
    # Data-parallel ranks see different sizes, so without a group their scales differ.
    options = (recipe, dist.group.WORLD if shared else None, 3.0 ** (dist.get_rank() // tp))
    model, optimizer = build(tp, wrapper, whole_weights())
    seed_all(dist.get_rank())
    train(model, optimizer, range(3), *options)
    save_checkpoint(path, model, optimizer, extra={"position": dist.get_rank()})
    expected = train(model, optimizer, range(3, 6), *options), draws()
    final = snapshot(model, optimizer)
    # The model that has moved on, and then one that has never run.
    for fresh in (False, True):
        model, optimizer = build(tp, wrapper) if fresh else (model, optimizer)
        assert load_checkpoint(path, model, optimizer) == {"position": dist.get_rank()}
        assert (train(model, optimizer, range(3, 6), *options), draws()) == expected
        same(snapshot(model, optimizer), final)
    return set(manifest(path)["by_rank"])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("scales", ["shared", "no group", "not reduced"])
def test_the_same_layout_resumes_bit_for_bit(wrapper, scales, ranks, tmp_path):
    recipe = DelayedScaling(amax_history_len=4, reduce_amax=scales != "not reduced", warm_start=True)
    by_rank = ranks(4).run(check_same_layout, tmp_path, 2, wrapper, recipe, scales != "no group")[0]
    assert ("scales/fc1" in by_rank) == (scales != "shared")


def save_scales_of_own(path):
    """Rank 1's input is 100 times rank 0's, and only rank 1 runs the second layer."""
    model = nn.ModuleList(distfp8.Linear(4, 4) for _ in range(2))
    with distfp8.autocast(recipe=DelayedScaling(amax_history_len=2)):
        for layer in model[: dist.get_rank() + 1]:
            layer(torch.full((2, 4), 0.5 * 100 ** dist.get_rank() / (100 if layer is model[1] else 1)))
    save_checkpoint(path, model)


def loaded_scales(path):
    model = nn.ModuleList(distfp8.Linear(4, 4) for _ in range(2))
    load_checkpoint(path, model)
    states = [layer.fp8_meta["scaling_fwd"] for layer in model]
    return [(state.scale[0].item(), state.amax_history[:, 0].max().item()) for state in states]


@pytest.mark.parametrize("size", [1, 4])
def test_another_layout_gets_the_scale_that_suits_every_rank(size, ranks, tmp_path):
    ranks(2).run(save_scales_of_own, tmp_path)
    expected = [(np.float32(448 / 50), 50), (448 / 0.5, 0.5)]
    assert ranks(size).run(loaded_scales, tmp_path) == [expected] * size


def resume_in_fp8(path, tp, wrapper):
    model, optimizer = build(tp, wrapper)
    load_checkpoint(path, model, optimizer)
    return train(model, optimizer, range(3, 6), DelayedScaling())


def test_delayed_scaling_goes_on_in_another_layout(ranks, tmp_path):
    expected = ranks(4).run(train_and_save, tmp_path, 2, "fsdp", DelayedScaling())[0]
    for size in (1, 4):
        assert ranks(size).run(resume_in_fp8, tmp_path, size, "")[0] == pytest.approx(expected, rel=1e-5)


def plain_mlp(width):
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 6))


def check_dtensors(path, tp, how, width):
    def sharded():
        model, mesh = plain_mlp(width), mesh_of(tp)
        if "styles" in how:
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if "fsdp" in how:
            fully_shard(model, mesh=mesh["dp"])
        if how == "hsdp":
            fully_shard(model, mesh=mesh)
        if how == "columns":
            fully_shard(model, mesh=mesh["dp"], shard_placement_fn=lambda p: Shard(p.ndim - 1))
        return model, torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, foreach=False)

    model, optimizer = sharded()
    for parameter in model.parameters():
        parameter.grad = 2 * parameter.detach()
    optimizer.step()
    save_checkpoint(path, model, optimizer)
    entries = stored(path)
    for name, whole in plain_mlp(width).state_dict().items():
        same(entries[f"model/{name}"], whole)
        same(entries[f"optimizer/state/{name}/momentum_buffer"], 2 * whole)
    other, its_optimizer = sharded()
    for parameter in other.parameters():
        parameter.detach().zero_()
    load_checkpoint(path, other, its_optimizer)
    same(snapshot(other, its_optimizer), snapshot(model, optimizer))


@pytest.mark.parametrize(
    ("tp", "how", "width"),
    [
        (4, "styles", 5),
        (2, "styles fsdp", 8),
        (2, "styles fsdp", 6),
        (2, "styles fsdp", 5),
        (2, "hsdp", 5),
        (2, "columns", 8),
    ],
)
def test_dtensors_with_uneven_and_empty_shards(tp, how, width, ranks, tmp_path):
    ranks(4).run(check_dtensors, tmp_path, tp, how, width)


def converted(tp, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))
    distfp8.convert(model, recipe=DelayedScaling(), fp8_all_gather=dist.get_world_size() > 1)
    if tp > 1:
        styles = {"0": distfp8.ColwiseParallel(), "2": distfp8.RowwiseParallel()}
        parallelize_module(model, mesh_of(tp)["tp"], styles)
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=mesh_of(tp)["dp"])
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def train_converted(path, tp, resume):
    (model, optimizer), losses = converted(tp, seed=int(resume)), []
    if resume:
        load_checkpoint(path, model, optimizer)
    for step in range(2 * resume, 4):
        if step == 2 and not resume:
            save_checkpoint(path, model, optimizer)
        optimizer.zero_grad()
        loss = model(torch.randn(8, 6, generator=torch.Generator().manual_seed(step))).square().mean()
        loss.backward()
        optimizer.step()
        distfp8.update_scales(model)
        losses.append(loss.item())
    return losses[-2:]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_converted_model_that_gathers_in_fp8(tp, ranks, tmp_path):
    expected = ranks(4).run(train_converted, tmp_path, tp, False)
    assert ranks(4).run(train_converted, tmp_path, tp, True) == expected
    assert ranks(1).run(train_converted, tmp_path, 1, True)[0] == pytest.approx(expected[0], rel=1e-5)


def check_tied_shards(path):
    def tied():
        head = distfp8.Linear(4, 8, bias=False, parallel_mode="column", tp_group=dist.group.WORLD)
        model = nn.ModuleDict({"embedding": nn.Embedding(4, 4), "head": head})
        model.embedding.weight = head.weight
        return model

    model, other = tied(), tied()
    save_checkpoint(path, model)
    load_checkpoint(path, other)
    assert other.embedding.weight is other.head.weight
    same(other.head.weight, model.head.weight)
    return model.head.weight.detach()


def test_a_tied_shard_takes_the_group_of_either_module(ranks, tmp_path):
    whole = torch.cat(ranks(2).run(check_tied_shards, tmp_path))
    for name in ("embedding", "head"):
        same(stored(tmp_path)[f"model/{name}.weight"], whole)


def check_stages(path):
    def stage():
        return nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(3, 3)})

    model, other = stage(), stage()
    save_checkpoint(path, model)
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))
    return snapshot(model)


def test_ranks_may_hold_different_layers(ranks, tmp_path):
    first, second = ranks(2).run(check_stages, tmp_path)
    model = nn.ModuleDict({f"stage{rank}": nn.Linear(3, 3) for rank in range(2)})
    load_checkpoint(tmp_path, model)
    same(snapshot(model), first | second)


def save_unmarked_shards(path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    # The same values in another order, which a mere sum would not tell apart.
    model.weight.data = torch.arange(4.0).roll(dist.get_rank()).view(2, 2)
    with pytest.warns(UserWarning, match="only in this layout: .* copies of weight hold different"):
        save_checkpoint(path, model)
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))


def test_unequal_replicas_are_all_kept_and_refused_in_another_layout(ranks, tmp_path):
    ranks(2).run(save_unmarked_shards, tmp_path)
    with pytest.raises(CheckpointError, match="model/weight was saved rank by rank"):
        load_checkpoint(tmp_path, nn.Linear(2, 2))


def save_statistics_of_own(path):
    model, other = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    model(torch.randn(4, 2) + dist.get_rank())
    save_checkpoint(path, model, extra=dist.get_rank())
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))
    return snapshot(model)


def test_unequal_buffers_are_kept_and_another_layout_is_told(ranks, tmp_path):
    first, _ = ranks(2).run(save_statistics_of_own, tmp_path)
    model = nn.BatchNorm1d(2)
    with pytest.warns(UserWarning, match="differed in model/running_mean.* extra"):
        assert load_checkpoint(tmp_path, model) == 0
    same(snapshot(model), first)


def with_adafactor(tp):
    model, _ = build(tp, weights=whole_weights())
    return model, torch.optim.Adafactor(model.parameters())


def check_factored_state(path, tp):
    model, optimizer = with_adafactor(tp)
    train(model, optimizer, range(2))
    save_checkpoint(path, model, optimizer)
    load_checkpoint(path, *(other := with_adafactor(tp)))
    same(snapshot(*other), snapshot(model, optimizer))


def refuse_factored_state(path, tp, message):
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(path, *with_adafactor(tp))


@pytest.mark.parametrize(("tp", "other", "message"), [(2, 1, "rank by rank"), (1, 2, "cannot be split")])
def test_optimizer_state_of_another_shape_stays_in_its_layout(tp, other, message, ranks, tmp_path):
    ranks(tp).run(check_factored_state, tmp_path, tp)
    ranks(other).run(refuse_factored_state, tmp_path, other, message)


def save_generators(path, by_rank):
    model = nn.Linear(1, 1)
    seed_all(5 + by_rank * dist.get_rank())
    save_checkpoint(path, model)
    return draws()


def load_generators(path, by_rank):
    model, seed = nn.Linear(1, 1), 9 + by_rank * dist.get_rank()
    seed_all(seed)
    untouched = draws()
    seed_all(seed)
    load_checkpoint(path, model)
    return draws(), untouched


@pytest.mark.parametrize(("saved_by_rank", "seeded_by_rank"), [(False, False), (True, False), (False, True)])
def test_another_layout_restores_only_generators_that_ranks_share(
    saved_by_rank, seeded_by_rank, ranks, tmp_path
):
    saved = ranks(2).run(save_generators, tmp_path, saved_by_rank)[0]
    for drawn, untouched in ranks(4).run(load_generators, tmp_path, seeded_by_rank):
        assert drawn == (untouched if saved_by_rank or seeded_by_rank else saved)
