"""The trainer's checkpoints: stopping, going on, and what is refused."""

import fcntl
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from distfp8.config_files import ConfigError
from distfp8.persistence.manifest import read_manifest
from distfp8.train.data.corpus import Corpus
from distfp8.train.preflight import preflight
from training_runs import EVERY_STEP, checkpoints, config_of, files, log, run, text_log

LEANEST = "train.params_dtype=bf16 optim.master_weights=false optim.moments=fp8 optim.fp8_weights=rowwise"


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (2, "parallel.tp=2"),
        (2, "parallel.fsdp=true fp8.all_gather=true"),
        (2, f"parallel.fsdp=true fp8.all_gather=true {LEANEST}"),
    ],
)
def test_a_run_that_stops_and_goes_on_logs_what_an_unbroken_one_does(size, words, ranks, tmp_path):
    (tmp_path / "debug.yaml").write_text(EVERY_STEP)
    words += f" train.micro_batch_size=4 debug.config={tmp_path}/debug.yaml"
    whole, broken = tmp_path / "a", tmp_path / "b"
    ranks(size).run(run, whole, f"{words} checkpoint.every=0")
    # Before the first checkpoint, and then one step after it, in the middle of a line and of a save.
    for stop_at in (1, 3):
        ranks(size).run(run, broken, words, stop_at)
    assert len(log(broken)) == 3
    for name in ("metrics.jsonl", "stats.jsonl"):
        with open(broken / name, "a") as file:
            file.write('{"step": 3, "lo')
    (broken / "checkpoints/step_000003/data-0123456789abcdef").mkdir(parents=True)
    assert f"resume  from {broken}/checkpoints/step_000002" in ranks(size).run(run, broken, words)[0]
    assert log(broken) == log(whole) and len(log(whole)) == 6
    assert log(broken, "stats.jsonl") == log(whole, "stats.jsonl")
    assert Counter(record["step"] for record in log(broken, "stats.jsonl")) == dict.fromkeys(range(6), 10)
    assert checkpoints(broken) == [4, 6]
    assert text_log(broken) == text_log(whole) and not list(broken.rglob("*.1"))


def test_a_run_of_the_first_release_goes_on(ranks, tmp_path):
    """Commit 1f9a86c logged four steps on one rank. Only the checkpoint after two is kept."""
    folder = shutil.copytree(Path(__file__).with_name("run_of_1f9a86c"), tmp_path / "run")
    np.save(tmp_path / "ids.npy", np.arange(400) ** 2 % 13)
    expected = log(folder)
    words = (
        "model.vocab_size=16 model.hidden_size=8 model.ffn_hidden_size=8 model.num_heads=2 "
        f"model.num_kv_heads=1 fp8.amax_history_len=4 train.steps=4 data.path={tmp_path}/ids.npy"
    )
    assert "resume  from" in ranks(1).run(run, folder, words)[0]
    assert log(folder) == [pytest.approx(record, rel=1e-5) for record in expected]


def test_a_resume_keeps_to_a_validation_file_or_to_none(ranks, tmp_path):
    (tmp_path / "held.txt").write_text("Some other words. " * 9)
    words = f"train.steps=3 data.val_path={tmp_path}/held.txt"
    ranks(1).run(run, tmp_path / "run", words, 2)
    assert "holds a run with a data.val_path" in ranks(1).run(run, tmp_path / "run", "train.steps=3")[0]
    assert "validation loss" in ranks(1).run(run, tmp_path / "run", f"{words} train.recompute=true")[0]


def test_a_run_goes_on_in_other_layouts(ranks, tmp_path):
    common, whole, moved = "fp8.recipe=none checkpoint.every=1", tmp_path / "a", tmp_path / "b"
    ranks(1).run(run, whole, common)
    legs = [
        (2, "", 2),
        (1, "train.micro_batch_size=8", 3),
        (4, "parallel.tp=4", 4),
        (4, "parallel.tp=2 parallel.fsdp=true", 5),
        (2, "parallel.tp=2 parallel.sequence_parallel=false", None),
    ]
    for size, words, stop_at in legs:
        ranks(size).run(run, moved, f"{common} {words}", stop_at)
        assert checkpoints(moved)[-1] == (stop_at or 6)
    for ours, theirs in zip(log(moved), log(whole), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(("words", "kept"), [("checkpoint.keep=1", [5]), ("checkpoint.keep=0", [2, 4, 5])])
def test_the_last_step_is_saved_and_a_finished_run_is_left_alone(words, kept, ranks, tmp_path):
    ranks(1).run(run, tmp_path, f"{words} train.steps=5")
    assert checkpoints(tmp_path) == kept
    before = files(tmp_path)
    assert "already finished its 5 steps" in ranks(1).run(run, tmp_path, f"{words} train.steps=5")[0]
    assert files(tmp_path) == before


def test_a_run_at_a_constant_rate_can_be_made_longer(ranks, tmp_path):
    for name, steps in (("a", 6), ("b", 3), ("b", 6)):
        ranks(1).run(run, tmp_path / name, f"optim.final_lr_ratio=1 train.steps={steps}")
    assert log(tmp_path / "b") == log(tmp_path / "a")


@pytest.fixture(scope="module")
def stopped_once(ranks, tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("stopped")
    ranks(2).run(run, out_dir, "", 5)
    return out_dir


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A copy of a run with checkpoints after 2 and 4 steps, and 5 steps in its log."""
    return shutil.copytree(stopped_once, tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optim.lr=0.001", "optim.lr=0.003, not 0.001"),
        ("model.num_kv_heads=8", "model.num_kv_heads=4, not 8"),
        ("fp8.recipe=current", "fp8.recipe=delayed, not current"),
        ("fp8.power_of_two_scales=true", "fp8.power_of_two_scales=auto, not true"),
        ("train.seed=1", "train.seed=0, not 1"),
        ("train.steps=8", "train.steps=6, not 8"),
        ("train.steps=3", "train.steps=6, not 3"),
        ("data.val_fraction=0.1", "data.val_fraction=0.05, not 0.1"),
        (f"data.path={__file__}", "other tokens than data.path gives now"),
    ],
    ids=lambda value: value.split("=")[0],
)
def test_another_config_is_refused_by_key_before_any_rank_starts(words, message, stopped_once):
    with pytest.raises(ConfigError, match=f"holds a run with {message}"):
        preflight(config_of(stopped_once, words), 2, 2)


def test_the_corpus_is_known_by_its_tokens_and_not_by_its_path(stopped_once, tmp_path):
    text, config = tmp_path / "moved.txt", config_of(stopped_once, f"data.path={tmp_path}/moved.txt")
    content = Corpus(config_of(stopped_once, "")).tokens.tobytes()
    text.write_bytes(content)
    preflight(config, 1, 1)
    text.write_bytes(content[:100_000] + b"\0" + content[100_001:])
    with pytest.raises(ConfigError, match="other tokens"):
        preflight(config, 1, 1)


def test_a_run_goes_on_with_its_text_saved_another_way_and_says_so(stopped, ranks, tmp_path):
    content = Corpus(config_of(stopped, "")).tokens.tobytes().decode()
    (tmp_path / "book.txt").write_text(content, encoding="utf-16", newline="\r\n")
    before = log(stopped)
    printed = ranks(2).run(run, stopped, f"data.path={tmp_path}/book.txt")[0]
    assert "book.txt: decoded from UTF-16\n" in printed and "book.txt: line ends are read as LF\n" in printed
    assert "step_000004" in printed and log(stopped)[:-1] == before


def test_a_damaged_checkpoint_is_refused_and_the_one_before_it_serves(stopped, ranks):
    newest = stopped / "checkpoints/step_000004"
    os.truncate(next(newest.glob("*/rank-1.bin")), 10)
    before = files(stopped)
    for printed in ranks(2).run(run, stopped):
        assert f"cannot load checkpoint {newest}: it is damaged" in printed
    assert files(stopped) == before
    newest.rename(stopped / "damaged")
    assert "step_000002" in ranks(2).run(run, stopped)[0]
    assert [record["step"] for record in log(stopped)] == list(range(6))


def test_a_log_with_no_checkpoint_to_match_is_not_overwritten(stopped):
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(ConfigError, match="no checkpoint to resume from"):
        preflight(config_of(stopped, ""), 2, 2)


@pytest.mark.parametrize("name", ["checkpoints/step_1/model.pt", "resolved_config.yaml", "stats.jsonl"])
def test_another_programs_folder_is_refused(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("theirs")
    with pytest.raises(ConfigError, match=f"already holds a run's {name.removesuffix('/model.pt')},"):
        preflight(config_of(tmp_path, ""), 1, 1)


def test_only_our_own_old_checkpoints_are_removed(stopped, ranks):
    (stopped / "checkpoints/step_3").mkdir()
    (stopped / "checkpoints/step_3/model.pt").write_text("exported")
    ranks(2).run(run, stopped)
    assert checkpoints(stopped) == [3, 4, 6]


def test_a_short_run_whose_checkpoint_was_moved_is_not_overwritten_by_a_longer_one(ranks, tmp_path):
    ranks(1).run(run, tmp_path, "train.steps=2")
    (tmp_path / "checkpoints").rename(tmp_path / "kept")
    with pytest.raises(ConfigError, match=r"holds a run with train\.steps=2, not 6"):
        preflight(config_of(tmp_path, ""), 1, 1)


def test_a_folder_in_use_is_refused(stopped, ranks):
    with open(stopped / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert all("in use by a run that is still going" in printed for printed in ranks(2).run(run, stopped))


def test_only_a_failed_last_save_ends_the_run_and_the_checkpoints_stay(stopped, ranks):
    for step in (5, 6):
        (stopped / f"checkpoints/step_00000{step}").touch()
    before = files(stopped / "checkpoints")
    printed = ranks(2).run(run, stopped, "checkpoint.every=1")
    assert "step_000005: it is a file, not a folder (on rank 0); training goes on" in printed[0]
    assert all(text.endswith("step_000006: it is a file, not a folder (on rank 0)\n") for text in printed)
    assert files(stopped / "checkpoints") == before and len(log(stopped)) == 6


def test_a_run_on_bf16_parameters_follows_one_on_fp32_and_may_change_its_moments(ranks, tmp_path):
    common = "train.dtype=bf16 parallel.tp=2 model.tie_embeddings=true"
    ranks(2).run(run, tmp_path / "fp32", common)
    ranks(2).run(run, tmp_path / "bf16", f"{common} train.params_dtype=bf16", 3)
    ranks(4).run(run, tmp_path / "bf16", f"{common} train.params_dtype=bf16 optim.moments=fp8")
    losses = [[record["loss"] for record in log(tmp_path / name)] for name in ("fp32", "bf16")]
    assert losses[1] == pytest.approx(losses[0], rel=2e-3) and losses[0][-1] < 0.97 * losses[0][0]
    stored = read_manifest(tmp_path / "bf16/checkpoints/step_000006").entries
    dtypes = {
        name.rpartition("/")[2]: entry.dtype for name, entry in stored.items() if "/norm.weight" in name
    }
    assert dtypes.pop("step") == "float32" and dtypes.pop("remainder") == "int16"
    assert dtypes == dict.fromkeys(("norm.weight", "exp_avg", "exp_avg_sq"), "bfloat16")
