"""Saving in one parallel layout and loading in another, on real ranks."""

import warnings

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
from distfp8 import load_checkpoint, save_checkpoint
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
