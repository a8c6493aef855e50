"""Saving: the ranks fill a new data folder, and then rank 0 points the manifest at it."""

import contextlib
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from distfp8.persistence import generators
from distfp8.persistence.errors import (
    CheckpointError,
    checked_folder,
    first_few,
    gather,
    sharing_dcp_errors,
    sharing_errors,
    world,
)
from distfp8.persistence.inventory import Inventory
from distfp8.persistence.items import Item
from distfp8.persistence.manifest import new_data_folder
from distfp8.persistence.model_state import MODEL, model_items
from distfp8.persistence.optimizer_state import optimizer_items
from distfp8.persistence.writing import Planner, Writer


def _write(folder: Path, items: dict[str, Item]) -> list[str]:
    """Returns the names that were saved rank by rank."""
    rank, size = world()
    data, planner = gather(new_data_folder(folder))[0], Planner(items)
    writer, committed = Writer(data, planner), False
    is_new = not os.path.lexists(folder)
    try:
        with sharing_errors():
            if rank == 0:
                if folder.exists() and not folder.is_dir():
                    raise CheckpointError("it is a file, not a folder")
                data.mkdir(parents=True)
        with sharing_dcp_errors():
            metadata = dcp.save({}, storage_writer=writer, planner=planner, no_dist=size == 1)
        with sharing_errors():
            if writer.manifest is not None:
                writer.manifest.commit()
                committed = True
                # The save has succeeded, and the next one tries this again.
                with contextlib.suppress(OSError):
                    writer.manifest.remove_older_data()
    except CheckpointError:
        if rank == 0 and not committed:
            shutil.rmtree(data, ignore_errors=True)
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        raise
    return metadata.planner_data


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None, extra: Any) -> None:
    with checked_folder("save", path) as folder:
        with sharing_errors():
            inventory = Inventory(model)
            items = model_items(inventory)
            items |= {} if optimizer is None else optimizer_items(optimizer, inventory)
            values = {"extra": extra, "layout": inventory.layout()}
            values |= {f"rng/{name}": state for name, state in generators.get_states().items()}
            items |= {name: Item.of_value(value, name) for name, value in values.items()}
        if len(set(gather(optimizer is None))) > 1:
            raise CheckpointError("only some ranks passed an optimizer")
        by_rank = set(_write(folder, items))
    parameters = (name for name, held in inventory.tensors.items() if isinstance(held.owner, nn.Parameter))
    if unequal := [name for name in parameters if MODEL + name in by_rank]:
        warnings.warn(
            f"checkpoint {path} will load only in this layout: ranks that should hold copies of "
            f"{first_few(unequal)} hold different values. If those are shards, mark them "
            "tensor_model_parallel.",
            stacklevel=3,
        )
