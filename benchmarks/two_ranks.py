"""Runs a function on two gloo ranks that meet on loopback."""

import datetime
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
import torch._dynamo  # Optimizers import it. The ranks are forked, so they need not.
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=120)


def forked(processes: int) -> ProcessPoolExecutor:
    """The caller must not have run anything in torch yet, because its threads would not survive the fork."""
    return ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), torch.set_num_threads, (1,))


def _as_rank(rank: int, folder: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=TIMEOUT)
    try:
        torch.manual_seed(0)
        result = function(*args)
        dist.barrier()
        return result
    finally:
        dist.destroy_process_group()


def on_two_ranks(function: Callable[..., Any], *args: Any) -> Any:
    """Returns rank 0's result, or raises the first error."""
    with tempfile.TemporaryDirectory() as folder, forked(2) as pool:
        ranks = [pool.submit(_as_rank, rank, folder, function, args) for rank in range(2)]
        for finished in as_completed(ranks):
            finished.result()
        return ranks[0].result()
