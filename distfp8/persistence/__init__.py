"""Checkpoints that load in any parallel layout. See docs/checkpoints.md and docs/formats.md."""

import os
from typing import Any

from torch import nn
from torch.optim import Optimizer

from distfp8.persistence.errors import CheckpointError


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Saves weights, buffers, scales, the optimizer, random generators and the plain data `extra`.

    All ranks call it, between steps, with one folder that all can reach. A checkpoint that is already
    there stays whole until the new one is. A failure raises `CheckpointError` on every rank.
    """
    # torch.distributed.checkpoint is slow to import, and many programs never need it.
    from distfp8.persistence.save import save

    save(path, model, optimizer, extra)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Restores what `save_checkpoint` saved, in this or another layout, and returns its `extra`.

    All ranks call it. A failure raises `CheckpointError` on every rank, and changes nothing.
    """
    from distfp8.persistence.load import load

    return load(path, model, optimizer)
