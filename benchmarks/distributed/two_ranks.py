"""Runs a function on two gloo ranks that meet on loopback."""

import datetime
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=120)
# The fork server imports these, and none may touch CUDA. Optimizers need the second.
SLOW_IMPORTS = ["torch", "torch._dynamo"]


def process_pool(processes: int) -> ProcessPoolExecutor:
    """A fork of the caller would inherit whatever it has done with CUDA, and could then not use it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return ProcessPoolExecutor(processes, context, torch.set_num_threads, (1,))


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
    with tempfile.TemporaryDirectory() as folder, process_pool(2) as pool:
        ranks = [pool.submit(_as_rank, rank, folder, function, args) for rank in range(2)]
        for finished in as_completed(ranks):
            finished.result()
        return ranks[0].result()
