"""Every private name of torch that distfp8 uses. tests/test_compat.py fails if the meaning of one changes."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# In a backward pass: whether it is a plain `backward()`, and whether it retains the graph.
wants_all_gradients = torch.autograd._is_checkpoint_valid
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that goes to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True  # torch refuses to answer for a leaf that `autograd.grad` was asked for.


def is_under_fsdp(module: nn.Module | None) -> bool:
    return module is not None and "_is_fsdp_managed_module" in module.__dict__


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module
