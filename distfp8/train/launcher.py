"""Chooses a layout for this machine, checks the run, and starts its ranks with torchrun."""

import logging
import os
import signal
import socket
import tempfile
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from distfp8.train.arguments import build_config, read_settings
from distfp8.train.errors import RunFailed
from distfp8.train.preflight import preflight
from distfp8.train.world import device_type

_LOOPBACK = "127.0.0.1"


def choose_layout(arguments: Sequence[str], nproc: int | None, prefer_tp: int) -> tuple[int, int]:
    """The number of ranks and the TP size. What the user has set is kept, possible or not."""
    settings = read_settings(arguments)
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


def _rank_failure(error: ChildFailedError) -> RunFailed:
    # torchrun ends the other ranks with SIGTERM, and they are not the cause.
    rank, failure = min(
        error.failures.items(),
        key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp, item[1].exitcode > 0),
    )
    if failure.exitcode < 0:
        return RunFailed(f"rank {rank} was killed by {failure.signal_name()}", 128 - failure.exitcode)
    return RunFailed(f"rank {rank} failed with exit status {failure.exitcode}", failure.exitcode)


def _torchrun(nproc: int, arguments: Sequence[str]) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    # torchrun logs a failure or a signal at length, and RunFailed says the same in one line.
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)
    store = _loopback_store()
    with tempfile.TemporaryDirectory(prefix="distfp8-") as scratch:
        options = {
            "nnodes": 1,
            "nproc-per-node": nproc,
            "rdzv-backend": "static",
            "master-addr": _LOOPBACK,
            "master-port": store.port,
            "log-dir": scratch,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        try:
            torchrun.run(torchrun.parse_args([*flags, "--module", "distfp8.train", *arguments]))
        except ChildFailedError as error:
            raise _rank_failure(error) from None
        except SignalException as error:
            raise RunFailed(f"stopped by {error.sigval.name}", 128 + error.sigval) from None


def launch(arguments: Sequence[str], nproc: int | None, prefer_tp: int) -> None:
    nproc, tp = choose_layout(arguments, nproc, prefer_tp)
    arguments = [*arguments, f"parallel.tp={tp}"]
    preflight(build_config(read_settings(arguments)), nproc, nproc)
    _torchrun(nproc, arguments)
