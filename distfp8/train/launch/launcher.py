"""Chooses a layout for this machine, checks the run, and starts its ranks with torchrun."""

import logging
import math
import os
import signal
import socket
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from distfp8.train.config.arguments import build_config, read_settings, spelled
from distfp8.train.errors import LOST_CONTACT, RunFailed
from distfp8.train.launch.stopped_ranks import killing_stopped_ranks
from distfp8.train.model.world import device_type
from distfp8.train.preflight import preflight
from distfp8.train.resolve import resolved
from distfp8.train.run.stop_request import LAUNCHER_VARIABLE, stop_signals

_LOOPBACK = "127.0.0.1"


def choose_layout(settings: Mapping[str, Any], nproc: int | None, prefer_tp: int) -> tuple[int, int]:
    """The number of ranks and the TP size. What the user has set is kept, possible or not."""
    config = build_config(settings)
    gpus = torch.cuda.device_count() if device_type(config) == "cuda" else 0
    tp = config.parallel.tp
    if "parallel.tp" not in settings:
        fits = nproc % prefer_tp == 0 if nproc else not 0 < gpus < prefer_tp
        tp = prefer_tp if fits else tp
    if nproc is None:
        replicas = [dp for dp in range(1, gpus // tp + 1) if config.train.global_batch_size % dp == 0]
        nproc = tp * max(replicas, default=1)
    return nproc, tp


def _loopback_store() -> dist.TCPStore:
    """torchrun's own store listens on every interface. It reuses this one, which already owns a free port."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _rank_failure(error: ChildFailedError, stopped: set[int], timeout: float) -> RunFailed:
    def blame(rank: int) -> tuple[float, ...]:
        """The lowest is the cause. torchrun ends the others with SIGTERM, unless they notice first."""
        failure = error.failures[rank]
        status, was_running = failure.exitcode, failure.pid not in stopped
        return was_running, status == -signal.SIGTERM, status == LOST_CONTACT, failure.timestamp, status > 0

    rank = min(error.failures, key=blame)
    failure = error.failures[rank]
    if failure.pid in stopped:
        message = f"rank {rank} was stopped for parallel.timeout={timeout:g} seconds, and has been killed"
        return RunFailed(message, LOST_CONTACT)
    if failure.exitcode - 128 in (signal.SIGTERM, signal.SIGHUP):
        return RunFailed(f"stopped by {signal.Signals(failure.exitcode - 128).name}", failure.exitcode)
    if failure.exitcode < 0:
        return RunFailed(f"rank {rank} was killed by {failure.signal_name()}", 128 - failure.exitcode)
    return RunFailed(f"rank {rank} failed with exit status {failure.exitcode}", failure.exitcode)


def _torchrun(nproc: int, arguments: Sequence[str], timeout: float) -> None:
    # The time to save in after SIGTERM, and NCCL's way to fail: launch/multinode.sh says why.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(max(30, math.ceil(timeout))))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    # That program may stand between this process and the ranks.
    if "PYTHON_EXEC" not in os.environ:
        os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    # torchrun logs a failure or a signal at length, and RunFailed says the same in one line.
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)
    store = _loopback_store()
    with tempfile.TemporaryDirectory(prefix="distfp8-") as scratch, killing_stopped_ranks(timeout) as killed:
        options = {
            "nnodes": 1,
            "nproc-per-node": nproc,
            "rdzv-backend": "static",
            "master-addr": _LOOPBACK,
            "master-port": store.port,
            "log-dir": scratch,
            "signals-to-handle": ",".join(
                number.name for number in (*stop_signals(), signal.SIGINT, signal.SIGQUIT)
            ),
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        # torchrun reads each argument as a template.
        words = [argument.replace("$", "$$") for argument in arguments]
        try:
            torchrun.run(torchrun.parse_args([*flags, "--module", "distfp8.train", *words]))
        except ChildFailedError as error:
            raise _rank_failure(error, killed, timeout) from None
        except SignalException as error:
            raise RunFailed(f"stopped by {error.sigval.name}", 128 + error.sigval) from None


def launch(arguments: Sequence[str], nproc: int | None, prefer_tp: int) -> None:
    # The file is read once: it may be a pipe, or be edited for the next run while the ranks start.
    settings = resolved(read_settings(arguments))
    nproc, settings["parallel.tp"] = choose_layout(settings, nproc, prefer_tp)
    config = build_config(settings)
    preflight(config, nproc, nproc)
    _torchrun(
        nproc, [f"{key}={spelled(key, value)}" for key, value in settings.items()], config.parallel.timeout
    )
