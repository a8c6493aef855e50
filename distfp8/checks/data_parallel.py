"""torch's DDP and FSDP2 span all ranks by default, and then take a layer's different shards for copies."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from distfp8 import _compat
from distfp8.parallel.distributed_tensors import is_dtensor


def ranks_averaging(ddp: DistributedDataParallel, parameter: Tensor) -> list[int]:
    """Those over which `ddp` averages the gradient of `parameter`."""
    manages = any(other is parameter for other in _compat.ddp_parameters(ddp))
    return dist.get_process_group_ranks(ddp.process_group) if manages else []


def check_apart(name: str, wrapper: str, ranks: Iterable[int], tp_group: ProcessGroup) -> None:
    both = sorted(set(ranks).intersection(dist.get_process_group_ranks(tp_group)))
    if len(both) > 1:
        raise RuntimeError(
            f"{name} is split over ranks {both}, but {wrapper} takes their shards for copies and mixes "
            "them up. Give it only the data-parallel ranks."
        )


def check_fsdp(name: str, parameter: Any, tp_group: ProcessGroup) -> None:
    if is_dtensor(parameter) and getattr(parameter, "tensor_model_parallel", False):
        check_apart(name, "the mesh of fully_shard", parameter.device_mesh.mesh.flatten().tolist(), tp_group)
