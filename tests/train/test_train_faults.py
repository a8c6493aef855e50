"""Faults inside a run, on real ranks. Kills and restarts are in test_train_launch.py."""

import contextlib
import errno
import fcntl
import gc
import math
import os
import resource
import signal
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from distfp8.config_files import ConfigError
from distfp8.train import rendezvous
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import RunFailed, naming_lost_contact
from distfp8.train.model.world import build_world
from distfp8.train.run.outputs import claim_out_dir, start_logs
from distfp8.train.run.resume import starting_point
from distfp8.train.run.trainer import Trainer
from training_runs import EVERY_STEP, checkpoints, config_of, files, log, run


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def around_each_step(manager):
    real = Trainer.step

    def step(trainer, number, lr):
        with contextlib.contextmanager(manager)(trainer, number):
            return real(trainer, number, lr)

    return mock.patch.object(Trainer, "step", step)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def learned(trainer):
    """The weights, then Adam's state."""
    optimizer = trainer.optimizer
    tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [local(tensor).detach().clone() for tensor in tensors]


def run_with_bad_steps(out_dir, words, bad, stop_at=None):
    """The last rank alone overflows: in backward on odd steps, and in one finished gradient on even ones."""

    def overflow(_module, _inputs, output):
        output.register_hook(lambda gradient: gradient * math.inf)

    def fault(trainer, number):
        before, reduce = learned(trainer), trainer.gradients.reduce

        def reduce_wrongly():
            reduce()
            local(trainer.optimizer.param_groups[1]["params"][0].grad)[0] = math.nan

        with contextlib.ExitStack() as faults:
            if number in bad and is_last_rank() and number % 2:
                faults.enter_context(trainer.model.norm.register_forward_hook(overflow))
            elif number in bad and is_last_rank():
                faults.enter_context(mock.patch.object(trainer.gradients, "reduce", reduce_wrongly))
            yield
        after = learned(trainer)
        assert all(map(torch.equal, before, after)) == (number in bad)
        assert all(tensor.isfinite().all() for tensor in after)

    with around_each_step(fault):
        return run(out_dir, words, stop_at)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (1, "fp8.recipe=none optim.max_grad_norm=0"),
        (2, "parallel.tp=2 parallel.sequence_parallel=false fp8.recipe=blockwise"),
        (4, "parallel.tp=2"),
        (4, "parallel.tp=2 parallel.fsdp=true fp8.all_gather=true"),
    ],
)
def test_all_ranks_skip_a_non_finite_step_and_resume_bit_for_bit(size, words, ranks, tmp_path):
    words, bad = f"{words} train.steps=5 train.global_batch_size=4 checkpoint.every=3", (0, 2, 3)
    printed = ranks(size).run(run_with_bad_steps, tmp_path / "a", words, bad)
    assert [text.count("skipped step") for text in printed] == [3] + [0] * (size - 1)
    records = log(tmp_path / "a")
    assert [record.get("skipped", False) for record in records] == [True, False, True, True, False]
    assert records[3]["grad_norm"] in ("nan", "inf") and records[4]["grad_norm"] > 0
    (tmp_path / "a/checkpoints/step_000005").rename(tmp_path / "last")
    assert "step_000003" in ranks(size).run(run_with_bad_steps, tmp_path / "a", words, bad)[0]
    assert log(tmp_path / "a") == records


def test_too_many_skipped_steps_in_a_row_end_the_run_also_across_a_resume(ranks, tmp_path):
    words, bad = "parallel.tp=2 optim.max_skipped_steps=2", range(1, 6)
    ranks(2).run(run_with_bad_steps, tmp_path, words, bad, 2)
    for printed in ranks(2).run(run_with_bad_steps, tmp_path, words, bad):
        assert "training diverged: steps 1 to 3 all had a non-finite" in printed
    assert len(log(tmp_path)) == 4 and checkpoints(tmp_path) == [2]


def test_a_short_run_that_learns_nothing_fails(ranks, tmp_path):
    (printed,) = ranks(1).run(run_with_bad_steps, tmp_path, "train.steps=2", (0, 1))
    assert "training diverged: steps 0 to 1" in printed


def run_until_signal(out_dir, words, sent):
    def fault(_trainer, number):
        if number == 2 and is_last_rank():
            os.kill(os.getpid(), signal.Signals[sent])
        yield

    # The tests may run under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with around_each_step(fault):
        return run(out_dir, words)


@pytest.mark.parametrize("sent", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_one_rank_saves_on_all_even_with_no_checkpoints_asked_for(sent, ranks, tmp_path):
    words, stopped = "checkpoint.every=0", tmp_path / "b"
    for printed in ranks(2).run(run_until_signal, stopped, words, sent):
        assert f"saved after 3 steps on {sent}; resume with out_dir={stopped}" in printed
    for folder in (stopped, tmp_path / "a"):
        ranks(2).run(run, folder, words)
    assert log(stopped) == log(tmp_path / "a") and checkpoints(stopped) == [3, 6]


def run_on_a_full_disk(out_dir, words, full):
    """During the steps in `full`, no file may grow past the middle of the next line of metrics."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fault(_trainer, number):
        if number == full.start:
            room = (out_dir / "metrics.jsonl").stat().st_size + 20
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        if number == full.stop:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        yield

    try:
        with around_each_step(fault):
            return run(out_dir, words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_disk_that_is_full_for_a_while_costs_no_step_and_no_record(ranks, tmp_path):
    ranks(2).run(run, tmp_path / "a", "checkpoint.every=0")
    printed = ranks(2).run(run_on_a_full_disk, tmp_path / "b", "checkpoint.keep=0", range(2, 5))[0]
    assert printed.count("cannot write") == printed.count("cannot save checkpoint") == 1
    assert log(tmp_path / "b") == log(tmp_path / "a")
    assert checkpoints(tmp_path / "b") == [2, 6]


def test_a_resume_does_without_its_metrics_log(ranks, tmp_path):
    ranks(1).run(run, tmp_path, "", 3)
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "metrics.jsonl").mkdir()
    (printed,) = ranks(1).run(run, tmp_path)
    assert printed.count("cannot write") == 1 and checkpoints(tmp_path) == [4, 6]


def claim_at_once(out_dir, has_locks):
    """Each rank plays a run of its own, and both look at the folder before either writes."""
    config = config_of(out_dir, f"train.seed={dist.get_rank()}")
    no_locks = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with contextlib.ExitStack() as cleanup, contextlib.nullcontext() if has_locks else no_locks:
        try:
            try:
                start = starting_point(claim_out_dir(config, cleanup), config, Corpus(config))
            finally:
                dist.barrier()
            start_logs(out_dir, config, start.step, start.is_new)
        except ConfigError as error:
            return str(error)
    return ""


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_runs_that_start_at_once_one_gets_the_folder(has_locks, ranks, tmp_path):
    refusals = ranks(2).run(claim_at_once, tmp_path / "run", has_locks)
    winner = refusals.index("")
    assert "is in use by a run" in refusals[1 - winner]
    assert f"seed: {winner}\n" in files(tmp_path)[tmp_path / "run/resolved_config.yaml"].decode()


def rendezvous_in(store, rank, size, settings, seconds):
    with mock.patch.object(dist, "rendezvous", return_value=iter([(store, rank, size)])):
        return rendezvous.rendezvous(settings, seconds)


def start_with(folder, words, words_of_last_rank):
    """What the rendezvous objects to, or else how many ranks have ever counted in the store that it gives."""
    store = dist.FileStore(str(folder / "store"))
    try:
        config = config_of("run", f"{words} {words_of_last_rank if is_last_rank() else ''}")
        settings = rendezvous.shared_settings(config, Corpus(config))
    except ConfigError as error:
        settings = rendezvous.refusal(error)
    try:
        fresh = rendezvous_in(store, dist.get_rank(), dist.get_world_size(), settings, 60)
    except ConfigError as error:
        return str(error)
    return fresh.add("arrived", 1)


def test_ranks_that_differ_are_told_how_and_a_restart_finds_nothing_stale(ranks, tmp_path):
    for name, tokens in (
        ("a", np.arange(999) % 256),
        ("copy", np.arange(999) % 256),
        ("b", np.arange(999) % 7),
    ):
        np.save(tmp_path / name, tokens)
    words = f"data.path={tmp_path}/a.npy"
    differences = {
        "fp8.recipe=current": "differ in fp8.recipe (ranks [0, 1, 2]: delayed; ranks [3]: current)",
        "model.hidden_size=64": "differ in model.hidden_size (ranks [0, 1, 2]: 32; ranks [3]: 64)",
        "train.micro_batch_size=1": "differ in train.micro_batch_size",
        "device=cuda": "differ in device (ranks [0, 1, 2]: cpu; ranks [3]: cuda)",
        "debug.config=default": "differ in debug.config (ranks [0, 1, 2]: none; ranks [3]: default)",
        f"data.path={tmp_path}/b.npy": "differ in the tokens of data.path",
        "data.path=gone.npy": "rank 3 cannot start: data.path: cannot read gone.npy",
    }
    # All in one store, as under torchrun's restarts.
    for changed, message in differences.items():
        (told,) = set(ranks(4).run(start_with, tmp_path, words, changed))
        assert message in told
    for harmless in (f"data.path={tmp_path}/copy.npy", "optim.lr=0.0030"):
        assert sorted(ranks(4).run(start_with, tmp_path, words, harmless)) == [1, 2, 3, 4]


def test_a_rank_that_never_starts_is_named():
    with pytest.raises(RunFailed, match=r"ranks \[1, 2\] have not come to the start of training"):
        rendezvous_in(dist.HashStore(), 0, 3, {}, 0.05)


def miss_the_last_rank():
    world = build_world(config_of("run", "parallel.tp=2 parallel.timeout=1"))
    # Rank 3 stays away from its TP peer and from its DP peer.
    group, message = {1: world.dp_group, 2: world.tp_group}.get(dist.get_rank()), None
    try:
        with naming_lost_contact(1):
            if group is not None:
                dist.all_reduce(torch.ones(1), group=group)
    except RunFailed as error:
        message = str(error)
    dist.barrier()
    return message


def test_the_time_out_holds_in_the_tp_and_the_dp_group(ranks):
    for message in ranks(4).run(miss_the_last_rank, timeout=100)[1:3]:
        assert message.endswith("lost contact with the others: no answer for parallel.timeout=1 seconds")


def growth_of_live_objects(out_dir, words):
    counts = []

    def census(_trainer, number):
        if number in (3, 11, 19):
            gc.collect()
            counts.append(Counter(type(thing).__name__ for thing in gc.get_objects()))
            # Containers of numbers or text grow with no new object that the collector tracks.
            plain = (thing for thing in gc.get_objects() if type(thing) in (list, dict, set))
            counts[-1]["items"] = sum(map(len, plain))
        yield

    # Leaves torch's million objects out of the census.
    gc.freeze()
    try:
        with around_each_step(census):
            run(out_dir, words)
    finally:
        gc.unfreeze()
    # A cache may fill at any time, but a leak grows in both stretches.
    return dict((counts[1] - counts[0]) & (counts[2] - counts[1]))


@pytest.mark.parametrize(
    "words", ["parallel.tp=2", "parallel.fsdp=true fp8.all_gather=true", ""], ids=["tp", "fsdp", "dp"]
)
def test_steps_leave_nothing_behind(words, ranks, tmp_path):
    (tmp_path / "debug.yaml").write_text(EVERY_STEP)
    words += " train.steps=20 train.global_batch_size=4 eval.every=4 checkpoint.every=8"
    for growth in ranks(2).run(
        growth_of_live_objects, tmp_path / "run", f"{words} debug.config={tmp_path}/debug.yaml"
    ):
        # One object a step would be 8.
        assert max(growth.values(), default=0) < 4, growth
