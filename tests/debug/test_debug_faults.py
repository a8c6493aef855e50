"""Ranks that disagree, output that cannot be written, hostile names, and long runs."""

import gc
import re
import resource
import threading
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distfp8
from debugging import debugging, logged, section
from distfp8 import debug
from distfp8.config_files import ConfigError
from distfp8.debug import session
from distfp8.debug.output import messages
from distfp8.recipe import DelayedScaling
from layers import step

MAXIMA = {"tensors": ["activation"], "stats": ["max"]}
DUMP = {"tensors": ["activation"], "high_precision_tensor": True, "quantized_tensor": True}
TEXT = "nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-0.log"
MESSAGES = "nvdlfw_inspect_logs/nvdlfw_inspect_globalrank-0.log"


def column_layer():
    group = dist.group.WORLD
    return distfp8.Linear(16, 32, parallel_mode="column", tp_group=group, sequence_parallel=True, name="fc")


def train_one_step(layer, tokens=4):
    step(layer, torch.randn(tokens, 16), torch.ones(2 * tokens, 16), DelayedScaling())
    debug.step()


def _outcome(log_dir, config, start=0, resume=None, before_the_group=False):
    try:
        with mock.patch.object(dist, "is_initialized", lambda: not before_the_group):
            debug.initialize(config, log_dir=log_dir, init_training_step=start)
        if resume is not None:
            debug.initialize_training_step(resume)
        train_one_step(column_layer())
    except ConfigError as error:
        return str(error)
    finally:
        debug.end_debug()
    return "agreed"


def _disagreements(folder):
    rank = dist.get_rank()
    same, off = {"s": section(LogTensorStats=MAXIMA)}, {"s": section(DisableFP8Layer={"enabled": rank == 1})}
    respelled = {"s": section(LogTensorStats={"stats": "MAX", "tensors": "activation", "enabled": "yes"})}
    return {
        "freq": _outcome(folder, {"s": section(LogTensorStats={**MAXIMA, "freq": 1 + rank})}),
        "feature": _outcome(folder, off),
        "feature, early": _outcome(folder, off, before_the_group=True),
        "no config": _outcome(folder, same if rank else None),
        "no file": _outcome(folder, folder / "missing.yaml" if rank else same),
        "start": _outcome(folder, same, start=5 * rank),
        "resume": _outcome(folder, same, resume=5 * rank),
        "spelling": _outcome(folder, {**respelled, "other": {"enabled": False}} if rank else same),
    }


def test_ranks_that_disagree_all_get_the_difference(ranks, tmp_path):
    first, second = ranks(2).run(_disagreements, tmp_path, timeout=90)
    assert first.pop("no file") == f"rank 1 could not start the debugger: {second.pop('no file')}"
    assert first == second
    assert first["freq"].endswith("s.transformer_engine.LogTensorStats.freq (ranks [0]: 1; ranks [1]: 2)")
    assert first["feature"].endswith("DisableFP8Layer.enabled (ranks [0]: not set; ranks [1]: true)")
    assert first["feature, early"] == first["feature"]
    assert "s.enabled (ranks [0]: not set; ranks [1]: true)" in first["no config"]
    assert first["start"].endswith("the training step (ranks [0]: 0; ranks [1]: 5)")
    assert first["resume"] == first["start"]
    assert first["spelling"] == "agreed"


def fill_disk_under(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to("/dev/full")


def put_file_at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("in the way")


# The rank that is hit, the step before which it happens (-1: before the start), and how.
FAULTS = {
    "no folder": (0, -1, put_file_at),
    "full at the start": (0, -1, lambda folder: fill_disk_under(folder / MESSAGES)),
    "records": (0, 2, lambda folder: fill_disk_under(folder / "stats.jsonl")),
    "text": (0, 2, lambda folder: fill_disk_under(folder / TEXT)),
    "no dump folder": (1, -1, lambda folder: put_file_at(folder / "tensor_dumps/rank_1")),
    "half a dump": (1, 2, lambda folder: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, -1))),
}


def _train_through(folder, victim=None, at=None, fault=None):
    torch.manual_seed(0)
    layer, hit = column_layer(), dist.get_rank() == victim
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if hit and at == -1:
            fault(folder)
        with debugging(folder, LogTensorStats=MAXIMA, DumpTensors=DUMP):
            for number in range(4):
                if hit and at == number:
                    fault(folder)
                debug.log_message("step", extra_cachable_args=number)
                train_one_step(layer, tokens=2**14 if number == 2 else 4)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return [str(warning.message) for warning in caught], layer.fp8_meta["scaling_fwd"].scale.tolist()


def _faults(folder):
    results = {name: _train_through(folder / name, *fault) for name, fault in FAULTS.items()}
    return results | {"none": _train_through(folder / "none")}


def test_output_that_cannot_be_written_stops_with_one_warning(ranks, tmp_path):
    results = ranks(2).run(_faults, tmp_path, timeout=90)
    for name, (victim, _, _) in FAULTS.items():
        assert [result[name][1] for result in results] == [result["none"][1] for result in results], name
        (warning,), others = results[victim][name][0], results[1 - victim][name][0]
        causes = "No space left on device|Not a directory|File exists|File too large"
        assert re.match(rf"cannot write to {tmp_path}/{name}.*: ({causes})\. ", warning) and not others
    # What was written before stays whole, and so does all that the other rank writes.
    assert [key[0] for key in logged(tmp_path / "text")] == [0, 1, 2]
    assert logged(tmp_path / "half a dump") == logged(tmp_path / "none")
    dumps = sorted((tmp_path / "half a dump/tensor_dumps/rank_1").rglob("*.pt"))
    assert [len(torch.load(path)["high_precision"]) for path in dumps] == [4, 4]


def test_a_full_disk_under_tensorboard(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    died = threading.Event()
    monkeypatch.setattr(threading, "excepthook", lambda _: died.set())
    writer = SummaryWriter(tmp_path / "board")
    writer.flush()
    fill_disk_under(next((tmp_path / "board").iterdir()))
    with debugging(tmp_path, LogTensorStats=MAXIMA, options={"tb_writer": writer}), pytest.warns() as caught:
        for _ in range(3):
            debug.inspect_tensor("fc", "activation", torch.ones(1))
            debug.step()
            # It writes in a thread, and fails the call after the one that could not be written.
            assert died.wait(60)
    assert [str(warning.message).split(". ")[0] for warning in caught] == [
        "cannot write to tb_writer: No space left on device"
    ]


def test_names_stay_on_their_line_and_in_their_folder(tmp_path, capsys):
    hostile = ["../../up", "/root", "..", "c:\\x", "a\r\nb\x85c\u2028d\x1b[2J\0", "\udc80", "é" * 300]
    names, folder = [*hostile, "é" * 301, "a.b", "a_b", "A_b"], tmp_path / "mes journaux à moi"
    with debugging(folder, LogTensorStats=MAXIMA, DumpTensors=DUMP):
        for index, name in enumerate(names):
            debug.inspect_tensor(name, "activation", torch.tensor([float(index)]))
            debug.log_message("seen", name, level=30)
        debug.step()
    assert [record["layer"] for record in debug.read_log(folder)] == names
    texts = [(folder / name).read_bytes().decode() for name in ("stats.jsonl", TEXT, MESSAGES)]
    for text, more in zip([*texts, capsys.readouterr().err], [0, 0, 1, 0], strict=True):
        assert len(text.splitlines()) == len(names) + more and re.sub("[\n\t]", "", text).isprintable()
    dumps = list(tmp_path.rglob("*.pt"))
    assert {path.parent for path in dumps} == {folder / "tensor_dumps/rank_0/iter_000000"}
    assert len({path.name.lower().split(".")[0] for path in dumps}) == len(names)
    assert sorted(torch.load(path)["high_precision"].item() for path in dumps) == list(range(len(names)))


def references_from(root):
    """How much `root` holds: each entry of each container that can be reached from it."""
    opaque = type | types.ModuleType | types.FunctionType | torch.Tensor
    seen, pending, count = {id(root)}, [root], 0
    while pending:
        for held in gc.get_referents(pending.pop()):
            count += 1
            if id(held) not in seen and not isinstance(held, opaque):
                seen.add(id(held))
                pending.append(held)
    return count


def _held_over_steps(folder, features):
    layer, held = column_layer(), []
    with (
        mock.patch.multiple(messages, MAX_REMEMBERED=8, MAX_UNSENT=4),
        mock.patch.object(session, "MAX_STEPS_WITHOUT_EXCHANGE", 8),
        debugging(folder, **features),
    ):
        for number in range(64):
            debug.log_scalar("run", "loss", "value", float(number))
            debug.log_message(f"step {number}", extra_cachable_args=number)
            step(layer, torch.ones(4, 16), torch.ones(8, 16), DelayedScaling(margin=number))
            debug.step()
            held.append(references_from(debug.api._session))
    return max(held[16:40]), max(held[40:])


@pytest.mark.parametrize(
    "features",
    [{"LogTensorStats": MAXIMA, "DumpTensors": DUMP}, {"LogTensorStats": {**MAXIMA, "start_step": 10**6}}],
    ids=["at every step", "much later"],
)
def test_the_debugger_holds_nothing_that_grows_with_the_steps(ranks, tmp_path, features):
    for early, late in ranks(2).run(_held_over_steps, tmp_path, features):
        assert late <= early
    assert [record["value"] for record in debug.read_log(tmp_path) if record["layer"] == "run"] == [
        *range(64)
    ]
