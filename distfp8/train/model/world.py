"""The device of this rank, and its place in the mesh of data- and tensor-parallel ranks."""

import os
import sys
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distfp8 import _compat
from distfp8.train.config.schema import Config


class World(NamedTuple):
    """A group of one rank is None, so that no collective is spent on it."""

    device: torch.device
    tp_group: ProcessGroup | None
    dp_group: ProcessGroup | None
    dp_rank: int
    dp_size: int
    dp_mesh: DeviceMesh


def device_type(config: Config) -> str:
    if config.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return config.device


def launched_ranks() -> tuple[int, int]:
    """The ranks that torchrun started, in all and on this machine. One without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join_process_group(config: Config, store: dist.Store | None = None) -> None:
    """Several ranks pass the `store` in which they have met."""
    ranks, local_ranks = launched_ranks()
    if ranks == local_ranks:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    backend, device = "gloo", None
    if device_type(config) == "cuda":
        backend, device = "nccl", torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        store=dist.HashStore() if ranks == 1 else store,
        rank=int(os.environ["RANK"]) if ranks > 1 else 0,
        world_size=ranks,
        timeout=timedelta(seconds=config.parallel.timeout),
        device_id=device,
    )


def build_world(config: Config) -> World:
    """Neighbouring ranks share a TP group, which keeps its traffic inside a machine."""
    kind, tp = device_type(config), config.parallel.tp
    dp = dist.get_world_size() // tp
    mesh = init_device_mesh(kind, (dp, tp), mesh_dim_names=("dp", "tp"))
    for group in mesh.get_all_groups():
        # A mesh gives its groups torch's default time-out, not the world's.
        if group is not dist.group.WORLD:
            _compat.set_group_timeout(timedelta(seconds=config.parallel.timeout), group)
    return World(
        device=torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device("cpu"),
        tp_group=mesh.get_group("tp") if tp > 1 else None,
        dp_group=mesh.get_group("dp") if dp > 1 else None,
        dp_rank=mesh.get_local_rank("dp"),
        dp_size=dp,
        dp_mesh=mesh["dp"],
    )
