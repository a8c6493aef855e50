"""Real rank processes that many tests share, because starting them takes seconds."""

import datetime
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# The fork server imports these. None may touch CUDA, as inductor does: its ranks could then not use a GPU.
SLOW_IMPORTS = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "pytest",
]


def _serve(rank, size, backend, store, connection):
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # Inherited from whichever test happened to start the pool.
    os.environ.pop("DISTFP8_BACKEND", None)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            # An earlier test may have built unnamed layers on some ranks only.
            if identity := sys.modules.get("distfp8.scaling.identity"):
                identity._unnamed = itertools.count(1)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class RankPool:
    """`size` processes on loopback, with a GPU each under NCCL. A failure or a hang restarts them."""

    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self.processes = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        self.connections = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, self.backend, f"{self.folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def run(self, function, *args, timeout=180, **kwargs):
        """Calls a module-level function on every rank, seeded alike. Returns the results in rank order."""
        if not self.processes:
            self._start()
        try:
            for connection in self.connections:
                connection.send((function, args, kwargs))
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _collect(self, deadline):
        results = {}
        while len(results) < self.size:
            silent = [rank for rank in range(self.size) if rank not in results]
            ready = wait([self.connections[rank] for rank in silent], deadline - time.monotonic())
            assert ready, f"ranks {silent} hang"
            for connection in ready:
                rank = self.connections.index(connection)
                succeeded, results[rank] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        return [results[rank] for rank in range(self.size)]

    def has_many_groups(self, threads=30):
        """Each gloo group that tests leave behind has a thread that polls, and slows all later tests."""
        return any(len(os.listdir(f"/proc/{process.pid}/task")) > threads for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []


@functools.cache
def grid(tp):
    """This rank's (TP group, DP group), with neighbouring ranks in one TP group."""
    ranks = torch.arange(dist.get_world_size()).view(-1, tp)
    return tuple(dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (ranks, ranks.T))
