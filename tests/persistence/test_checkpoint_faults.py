"""Damage, mismatches and saves that fail."""

import contextlib
import errno
import os
import pickle
import resource
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
from checkpointing import build, manifest, rewrite_manifest, same, snapshot, train
from distfp8 import CheckpointError, load_checkpoint, save_checkpoint
from distfp8.recipe import DelayedScaling
from ranks import RankPool


def trained(steps, tp=1):
    model, optimizer = build(tp)
    train(model, optimizer, range(steps), DelayedScaling())
    return model, optimizer


def save_trained(path, tp=1):
    save_checkpoint(path, *trained(2, tp), extra="old")


def refusal(path, model, optimizer=None):
    """The message of a load that must fail and change nothing."""
    before, generator = snapshot(model, optimizer), torch.get_rng_state()
    with pytest.raises(CheckpointError) as error:
        load_checkpoint(path, model, optimizer)
    same((snapshot(model, optimizer), torch.get_rng_state()), (before, generator))
    assert str(error.value).startswith(f"cannot load checkpoint {path}: ") and "\n" not in str(error.value)
    return str(error.value)


def refusal_at_tp2(path):
    return refusal(path, *trained(1, tp=2))


def flip(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def damage(path, kind):
    index = manifest(path)
    file, entries = path / index["data"] / "rank-1.bin", index["entries"]
    if kind == "flipped":
        # Only rank 1 reads this, and after all weights.
        chunks = entries["optimizer/state/fc2.weight/exp_avg"]["chunks"]
        flip(file, next(chunk["start"] for chunk in chunks if chunk["rank"] == 1))
    elif kind == "truncated":
        os.truncate(file, file.stat().st_size - 1)
    elif kind == "missing":
        file.unlink()
    elif kind == "no manifest":
        (path / "manifest.jsonl").unlink()
    elif kind == "cut manifest":
        os.truncate(path / "manifest.jsonl", 500)
    elif kind == "newer":
        rewrite_manifest(path, {}, version=2)
    elif kind == "hole":
        entries["model/fc2.weight"]["chunks"].pop()
        rewrite_manifest(path, index)
    elif kind == "elsewhere":
        rewrite_manifest(path, index | {"data": ".."})
    elif kind == "gone":
        shutil.rmtree(path)


DAMAGE = {
    "flipped": "rank-1.bin does not match its checksum (on rank 1)",
    "truncated": "rank-1.bin has",
    "missing": "rank-1.bin is missing",
    "no manifest": "manifest.jsonl is missing",
    "cut manifest": "damaged: manifest.jsonl",
    "newer": "format version 2, and this distfp8 reads up to 1",
    "hole": "the chunks of model/fc2.weight do not make up",
    "elsewhere": "names no data folder",
    "gone": "no such folder",
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_on_every_rank_and_changes_nothing(kind, ranks, tmp_path):
    ranks(2).run(save_trained, tmp_path, 2)
    damage(tmp_path, kind)
    first, second = ranks(2).run(refusal_at_tp2, tmp_path)
    assert first == second and DAMAGE[kind] in first


def test_a_flipped_bit_is_found_wherever_it_is(tmp_path):
    save_trained(tmp_path)
    index, target = manifest(tmp_path), trained(1)
    data, text = tmp_path / index["data"] / "rank-0.bin", tmp_path / "manifest.jsonl"
    places = [(data, entry["chunks"][0]["start"]) for entry in index["entries"].values()]
    places += [(text, at) for at in (*range(70), *range(70, text.stat().st_size, 211))]
    for file, position in places:
        flip(file, position)
        assert "it is damaged" in refusal(tmp_path, *target), position
        flip(file, position)
    assert load_checkpoint(tmp_path, *target) == "old"


def test_loading_unpickles_nothing(tmp_path):
    save_trained(tmp_path)
    target = trained(1)
    with (
        mock.patch.multiple(pickle, load=pytest.fail, loads=pytest.fail, Unpickler=pytest.fail),
        mock.patch.object(torch, "load", pytest.fail),
    ):
        assert load_checkpoint(tmp_path, *target) == "old"


def test_another_model_is_refused_by_name(tmp_path):
    save_trained(tmp_path)
    changes = {
        "its head.weight is float32 (5, 6), but the model's is float32 (4, 6)": {"head": nn.Linear(6, 4)},
        "but the model's is bfloat16 (5, 6)": {"head": nn.Linear(6, 5).bfloat16()},
        "the model lacks its head.bias": {"head": nn.Linear(6, 5, bias=False)},
        "it lacks the model's more.bias, more.weight": {"more": nn.Linear(1, 1)},
    }
    for message, modules in changes.items():
        model, _ = build()
        for name, module in modules.items():
            model.add_module(name, module)
        assert message in refusal(tmp_path, model)
    with torch.device("meta"), pytest.raises(CheckpointError, match="meta device: call to_empty"):
        load_checkpoint(tmp_path, build()[0])


def test_different_weights_do_not_load_into_a_tie(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_checkpoint(tmp_path, model)
    model[1].weight = model[0].weight
    assert "0.weight and 1.weight differ, but the model ties them" in refusal(tmp_path, model)


def test_another_optimizer_is_refused_by_name(tmp_path):
    save_trained(tmp_path)
    model, optimizer = trained(1)
    gain, *rest = model.parameters()
    others = {
        "its optimizer is AdamW, not SGD": torch.optim.SGD(model.parameters()),
        "1 parameter groups, and this one 2": torch.optim.AdamW([{"params": [gain]}, {"params": rest}]),
        "only one of the two optimizers has gain in group 0": torch.optim.AdamW(rest),
        "is not the model's": build()[1],
    }
    for message, other in others.items():
        assert message in refusal(tmp_path, model, other)
    save_checkpoint(tmp_path, model)
    assert "saved without an optimizer" in refusal(tmp_path, model, optimizer)


def refuse_late(path):
    def object_on_rank_1(*_):
        if dist.get_rank() == 1:
            raise ValueError("not today")

    model, optimizer = trained(1, tp=2)
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.register_load_state_dict_post_hook(object_on_rank_1)
    return refusal(path, model, optimizer), optimizer.param_groups[0]["lr"]


def test_a_refusal_in_the_last_moment_is_undone_on_every_rank(ranks, tmp_path):
    ranks(2).run(save_trained, tmp_path, 2)
    for message, lr in ranks(2).run(refuse_late, tmp_path):
        assert message.endswith("ValueError: not today (on rank 1)") and lr == 0.25


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def fail_to_save(path, kind):
    (model, optimizer), extra, is_second = trained(3, tp=2), "new", dist.get_rank() == 1
    limits, replace = resource.getrlimit(resource.RLIMIT_FSIZE), os.replace
    if kind == "full disk" and is_second:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    elif kind == "rename":
        replace = mock.Mock(side_effect=OSError(errno.EIO, "Input/output error"))
    elif kind == "object" and is_second:
        extra = {"loader": [object()]}
    elif kind == "paths" and is_second:
        path = path / "mine"
    elif kind == "file":
        path = path / "manifest.jsonl"
    elif kind == "optimizer" and is_second:
        optimizer = None
    elif kind == "no group":
        vars(model.head.weight).update(tensor_model_parallel=True, partition_dim=0)
    elif kind == "group to come":
        model.late = distfp8.Linear(2, 2, parallel_mode="row", tp_size=2)
    try:
        with mock.patch.object(os, "replace", replace), pytest.raises(CheckpointError) as error:
            save_checkpoint(path, model, optimizer, extra=extra)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(error.value)


FAILURES = {
    "full disk": "File too large (on rank 1)",
    "rename": "Input/output error (on rank 0)",
    "object": "extra['loader'][0] is a object, which is not plain data",
    "paths": "but rank 1 was given",
    "file": "it is a file, not a folder",
    "optimizer": "only some ranks passed an optimizer",
    "no group": "head.weight is marked tensor_model_parallel, but its module has no tp_group",
    "group to come": "late.weight is a shard with no group",
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failed_save_is_named_on_every_rank_and_keeps_the_last(kind, ranks, tmp_path):
    ranks(2).run(save_trained, tmp_path, 2)
    before = files(tmp_path)
    for message in ranks(2).run(fail_to_save, tmp_path, kind):
        assert message.startswith("cannot save checkpoint") and FAILURES[kind] in message
    assert files(tmp_path) == before


def save_and_die(path, model, calls):
    """Saves in a child that is killed before its call number `calls` to the disk. Returns whether it was."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    countdown, status = iter(range(calls, -1, -1)), 1

    def deadly(function):
        def call(*args, **kwargs):
            if not next(countdown):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    try:
        for name in ("mkdir", "fsync", "replace", "unlink", "rmdir"):
            setattr(os, name, deadly(getattr(os, name)))
        save_checkpoint(path, model, extra="new")
        status = 0
    finally:
        os._exit(status)


def kill_at_every_stage(path):
    models, seen = {"old": nn.Linear(3, 3), "new": nn.Linear(3, 3)}, []
    (path / "notes.txt").write_text("mine")
    for calls in range(100):
        save_checkpoint(path, models["old"], extra="old")
        # The manifest, one data folder and the notes: what the last kill left is gone.
        assert len(list(path.iterdir())) == 3
        killed, loaded = save_and_die(path, models["new"], calls), nn.Linear(3, 3)
        seen.append(load_checkpoint(path, loaded))
        same(snapshot(loaded), snapshot(models[seen[-1]]))
        if not killed:
            break
    return seen


def test_a_kill_at_any_stage_leaves_the_old_checkpoint_or_the_new(tmp_path):
    # In a new process, which has no GPU state for a fork to break.
    with contextlib.closing(RankPool(1)) as pool:
        seen = pool.run(kill_at_every_stage, tmp_path)[0]
    assert seen == sorted(seen, reverse=True) and seen.count("old") > 3 and seen.count("new") > 1
