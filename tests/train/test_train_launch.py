"""The commands that users type, as real processes."""

import contextlib
import io
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from distfp8 import cli
from distfp8.train.config.arguments import parse_config
from distfp8.train.errors import LOST_CONTACT
from ranks import RankPool
from training_runs import EVERY_STEP, SMALL, checkpoints, log, run, text_log

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, "-m", "distfp8", "train"]
BRIEF = ["device=cpu", "train.steps=2", "eval.batches=1"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def start(tmp_path):
    """Starts a command in an empty folder."""
    processes = []

    def start(*command, stdout=subprocess.PIPE, **variables):
        env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        env |= {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        options = {"cwd": tmp_path, "stdout": stdout, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=env | variables, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=60)


def finish(process, status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err
    return out, err


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def test_local_sh_learns_in_fp8_at_tp2_and_logs(start, tmp_path):
    out, err = finish(start(ROOT / "launch/local.sh", "device=cpu", "train.steps=40"))
    assert err == ""
    assert "TP=2 with SP x DP=1" in out and "FP8 with delayed scaling" in out
    assert re.findall(r"^step +(\d+)  loss \S+  \S+ tokens/s", out, re.MULTILINE) == [
        "0",
        "10",
        "20",
        "30",
        "39",
    ]
    (folder,) = (tmp_path / "runs").iterdir()
    metrics, stats = records(folder / "metrics.jsonl"), records(folder / "stats.jsonl")
    assert [record["step"] for record in metrics] == list(range(40))
    assert max(metrics[-1]["loss"], metrics[-1]["val_loss"]) < 0.7 * metrics[0]["loss"]
    inside = (
        "self_attention.layernorm_linear_qkv",
        "self_attention.proj",
        "layernorm_mlp.fc1",
        "layernorm_mlp.fc2",
    )
    layers = {f"layers.{i}.{name}" for i in (0, 1) for name in inside} | {"lm_head"}
    assert {(record["step"], record["layer"]) for record in stats} == {
        (s, n) for s in (0, 20) for n in layers
    }
    asked = parse_config(["device=cpu", "train.steps=40", "parallel.tp=2"])
    assert parse_config([str(folder / "resolved_config.yaml")]) == asked


def test_triton_kernels_train_like_the_reference(start, tmp_path, ranks):
    """Two ranks with TP and SP, the fused loss, and a file that the tuner has just written."""
    finish(start(*TRAIN[:-1], "tune", "--toy", "--out", "new/tuning.json", DISTFP8_TUNING="new/tuning.json"))
    words = "parallel.tp=2 train.steps=2 train.global_batch_size=2 checkpoint.every=0 debug.config=default"
    command = [*TRAIN, "--nproc", "2", *SMALL.split(), *words.split(), "out_dir=triton"]
    variables = {"DISTFP8_BACKEND": "triton", "TRITON_INTERPRET": "1", "DISTFP8_TUNING": "new/tuning.json"}
    out, file = finish(start(*command, **variables))[0], tmp_path / "new/tuning.json"
    assert "TP=2 with SP" in out and f"tuning  {file}\n" in out
    assert (tmp_path / "triton/resolved_tuning.json").read_bytes() == file.read_bytes()
    assert os.listdir(file.parent) == [file.name] and len(json.loads(file.read_text())["tunings"]) > 30
    ranks(2).run(run, tmp_path / "reference", words)
    ours, theirs = (records(tmp_path / name / "metrics.jsonl") for name in ("triton", "reference"))
    # The two GEMMs differ in fp32's last bit, which tips a few later FP8 roundings the other way.
    # test_train_numerics.py takes that difference away and gets equal bits.
    assert [r["loss"] for r in ours] == pytest.approx([r["loss"] for r in theirs], rel=1e-3)
    assert len(ours) == 2 and records(tmp_path / "triton/stats.jsonl")


def test_plain_python_draws_a_bar_on_a_terminal_and_keeps_earlier_runs(start, tmp_path):
    # Whichever second the run starts in, its first choice of folder is taken.
    now = time.time()
    for second in range(600):
        (tmp_path / "runs" / time.strftime("%Y%m%d-%H%M%S", time.localtime(now + second))).mkdir(parents=True)
    ours, theirs = pty.openpty()
    process = start(sys.executable, "-m", "distfp8.train", *BRIEF, stdout=theirs, TERM="xterm", COLUMNS="100")
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
    finish(process)
    assert re.search(r"2/2.* loss \d\.\d+  [\d,]+ tokens/s", screen.decode(errors="replace"))
    (metrics,) = tmp_path.glob("runs/*/metrics.jsonl")
    assert metrics.parent.name.endswith("-2") and len(records(metrics)) == 2


def test_a_failed_run_has_a_failing_status_and_no_traceback(start):
    words = [*SMALL.split(), "optim.lr=1e30", "train.steps=20"]
    _, err = finish(start(sys.executable, "-m", "distfp8.train", *words), status=1)
    assert "training diverged: steps 1 to 11" in err and "Traceback" not in err


def launch_in_place_of_python(program):
    os.environ["PYTHON_EXEC"] = str(program)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with contextlib.redirect_stderr(io.StringIO()) as err:
        return cli.main(["train", "--nproc=2", "parallel.timeout=2", *BRIEF]), err.getvalue()


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ("exit 1", 1, "rank 1 failed with exit status 1"),
        ("kill -KILL $$", 137, "rank 1 was killed by SIGKILL"),
        ("kill -STOP $$", 3, "rank 1 was stopped for parallel.timeout=2 seconds, and has been killed"),
        ("kill -HUP $PPID; exec sleep 60", 129, "stopped by SIGHUP"),
    ],
)
def test_the_launcher_says_in_one_line_how_a_run_ended(script, status, message, tmp_path):
    """The ranks are a shell script, which need not import torch. Rank 0 soon gives up on its peer."""
    rank = tmp_path / "rank.sh"
    rank.write_text(f'#!/bin/sh\nif [ "$RANK" = 0 ]; then sleep 1.5; exit {LOST_CONTACT}; fi\n{script}\n')
    rank.chmod(0o755)
    # In a process of its own, whose signal handlers, logging and environment torchrun may change.
    with contextlib.closing(RankPool(1)) as pool:
        assert pool.run(launch_in_place_of_python, rank) == [(status, f"distfp8 train: {message}\n")]


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def is_rank(pid):
    with contextlib.suppress(OSError):
        return b"\0distfp8.train\0" in Path(f"/proc/{pid}/cmdline").read_bytes()


def read_up_to(process, start):
    assert any(line.startswith(start) for line in process.stdout), process.stderr.read()


def rank_ids(launcher):
    """The process ids, in the order of the ranks."""

    def rank(pid):
        return re.search(rb"\0RANK=(\d+)", b"\0" + Path(f"/proc/{pid}/environ").read_bytes())[1]

    return sorted(children(launcher.pid), key=rank)


@linux_only
@pytest.mark.parametrize(
    ("size", "sent", "status", "last_words"),
    [
        (2, "SIGTERM", 143, "stopped by SIGTERM"),
        (1, "SIGINT", 130, "stopped by SIGINT"),
        (1, "SIGKILL", -9, "on SIGHUP; resume with out_dir=mon café $$"),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_ranks_stay_on_loopback_and_a_signal_leaves_no_process(
    size, sent, status, last_words, start, tmp_path
):
    words = [*SMALL.split(), "checkpoint.every=0", "train.steps=100000", "out_dir=mon café $$"]
    hangups = signal.signal(signal.SIGHUP, signal.SIG_IGN if sent == "SIGTERM" else signal.SIG_DFL)
    process = start(ROOT / "launch/local.sh", f"--nproc={size}", *words, TMPDIR=str(tmp_path))
    signal.signal(signal.SIGHUP, hangups)
    read_up_to(process, "step")
    workers = rank_ids(process)
    assert len(workers) == size
    for pid in (process.pid, *workers):
        assert listening_addresses(pid) <= {"0100007F", "00000000000000000000000001000000"}
    assert listening_addresses(process.pid)
    if sent == "SIGTERM":
        # As under nohup, this must change nothing.
        for pid in (process.pid, *workers):
            os.kill(pid, signal.SIGHUP)
        read_up_to(process, "step")
    os.kill(process.pid, signal.Signals[sent])
    # The ranks hold the pipes, so this also waits for them.
    _, err = finish(process, status)
    assert err.splitlines()[-1].endswith(last_words) and "Traceback" not in err, err
    assert status == -9 or not any(Path(f"/proc/{pid}").exists() for pid in workers)
    steps = len(log(tmp_path / "mon café $$"))
    if status in (143, -9):
        assert checkpoints(tmp_path / "mon café $$") == [steps]
    assert steps


@linux_only
def test_a_launcher_that_is_killed_as_its_rank_starts_leaves_no_run(start, tmp_path):
    process = start(*TRAIN, *SMALL.split(), "out_dir=run", TMPDIR=str(tmp_path))
    # Once the rank has its own program, it needs seconds to import torch.
    while process.poll() is None and not any(map(is_rank, children(process.pid))):
        time.sleep(0.05)
    process.kill()
    _, err = finish(process, -9)
    assert "the launcher ended before training started" in err and not (tmp_path / "run").exists()


@linux_only
def test_torchrun_restarts_a_killed_rank_and_the_logs_are_those_of_an_unbroken_run(start, tmp_path, ranks):
    (tmp_path / "debug.yaml").write_text(EVERY_STEP.replace("freq: 1", "freq: 3"))
    words = f"parallel.tp=2 train.steps=40 eval.every=0 checkpoint.every=7 debug.config={tmp_path}/debug.yaml"
    # Like the launcher, own the port first: torchrun would listen on every interface.
    program = (
        "import sys; from distfp8.train.launch.launcher import _loopback_store, torchrun; "
        "store = _loopback_store(); torchrun.main([f'--master-port={store.port}', *sys.argv[1:]])"
    )
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--max-restarts=1", "-m", "distfp8.train"]
    process = start(sys.executable, "-c", program, *options, *SMALL.split(), *words.split(), "out_dir=run")
    read_up_to(process, "step 10")
    os.kill(rank_ids(process)[1], signal.SIGKILL)
    out, _ = finish(process)
    assert "resume  from run/checkpoints/step_0000" in out
    ranks(2).run(run, tmp_path / "unbroken", f"{words} checkpoint.every=0")
    for read in (log, lambda folder: log(folder, "stats.jsonl"), text_log):
        assert read(tmp_path / "run") == read(tmp_path / "unbroken")
    assert len(log(tmp_path / "run")) == 40


@linux_only
def test_slurm_script_joins_two_nodes_through_torchrun(start, tmp_path):
    tools = {
        "scontrol": "echo 127.0.0.1; echo second-node",
        "srun": "while [[ $1 == --* ]]; do shift; done\n"
        'SLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!',
    }
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "JOB_NODELIST": "n[0-1]",
        "JOB_NUM_NODES": "2",
        "GPUS_ON_NODE": "1",
        "CPUS_ON_NODE": "1",
        "SUBMIT_DIR": ROOT,
    }
    variables = {f"SLURM_{name}": str(value) for name, value in job.items()}
    variables |= {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    out, _ = finish(start(ROOT / "launch/slurm.sbatch", *BRIEF, "out_dir=a é $$", **variables))
    assert "TP=1 x DP=2" in out
    assert len(records(tmp_path / "a é $$/metrics.jsonl")) == 2


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"NNODES": ""}, "set NNODES"),
        ({"NODE_RANK": "3"}, "NODE_RANK=3 must be below NNODES=3"),
        ({"MASTER_ADDR": ""}, "set MASTER_ADDR"),
        ({}, "parallel.tp=4 must divide the number of ranks, which is 6"),
    ],
)
def test_multinode_sh_refuses_in_one_line_before_torchrun(changed, message, start):
    variables = {"NNODES": "3", "NPROC": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"} | changed
    _, err = finish(start(ROOT / "launch/multinode.sh", "parallel.tp=4", **variables), status=2)
    assert message in err and err.count("\n") == 1
