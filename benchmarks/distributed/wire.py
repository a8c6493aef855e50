"""Counts a rank's collectives and the bytes that it must send for them."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# operator: (kind, the position of what it sends)
OPERATORS = {
    "c10d::_allgather_base_": ("all-gather", 1),
    "c10d::allgather_": ("all-gather", 1),
    "c10d::_reduce_scatter_base_": ("reduce-scatter", 1),
    "c10d::allreduce_": ("all-reduce", 0),
    "c10d::alltoall_base_": ("all-to-all", 1),
    "c10d::send": ("send", 0),
    "_c10d_functional::all_gather_into_tensor": ("all-gather", 0),
    "_c10d_functional::reduce_scatter_tensor": ("reduce-scatter", 0),
    "_c10d_functional::all_reduce": ("all-reduce", 0),
    "_c10d_functional::all_to_all_single": ("all-to-all", 0),
}
SEND_NOTHING = {"recv_", "wait_tensor", "_wrap_tensor_autograd"}
# The part of its input that a rank sends under the best algorithm for two ranks.
SHARE = {"all-gather": 1, "reduce-scatter": 0.5, "all-reduce": 1, "all-to-all": 0.5, "send": 1}


class Sent(NamedTuple):
    kind: str
    dtype: torch.dtype
    bytes: float
    is_max: bool


class Wire(TorchDispatchMode):
    """For groups of two ranks. A collective that it does not know is an error."""

    def __init__(self) -> None:
        super().__init__()
        self.sent: list[Sent] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back here with its local operations and collectives.
        name = func._schema.name
        if "c10d" in func.namespace and name.split("::")[1] not in SEND_NOTHING:
            kind, position = OPERATORS[name]
            tensors = tree_leaves(args[position])
            is_max = name == "c10d::allreduce_" and args[2].op() == int(dist.ReduceOp.MAX)
            share = SHARE[kind]
            if kind == "all-to-all" and sum(splits := args[4 if func.namespace == "c10d" else 2]):
                share = 1 - splits[dist.get_rank()] / sum(splits)
            self.sent.append(Sent(kind, tensors[0].dtype, share * sum(t.nbytes for t in tensors), is_max))
        return func(*args, **(kwargs or {}))

    def bytes(self, kind: str | None = None) -> float:
        return sum(each.bytes for each in self.sent if kind in (None, each.kind))


def transmitted(interface: str) -> int:
    """The kernel's count of the bytes that left through an interface of this network namespace."""
    lines = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counters.split()[8]) for name, _, counters in lines if name.strip() == interface)
