"""Loading: all is read and checked in host memory before the model is touched."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distfp8.persistence import generators
from distfp8.persistence.errors import (
    CheckpointError,
    checked_folder,
    first_few,
    gather,
    sharing_errors,
    world,
)
from distfp8.persistence.inventory import Inventory
from distfp8.persistence.items import fingerprint
from distfp8.persistence.manifest import Manifest, read_manifest
from distfp8.persistence.model_state import MODEL, StagedModel, check_names
from distfp8.persistence.optimizer_state import StagedOptimizer
from distfp8.persistence.reading import Source
from distfp8.persistence.values import on_host, to_json


def _open(manifest: Manifest, inventory: Inventory) -> Source:
    """Collective. Checks the files and the names, and finds out whether the layout is the same."""
    rank, size = world()
    with sharing_errors():
        for index in range(rank, len(manifest.file_sizes), size):
            manifest.check_file(index)
        same = size == len(manifest.file_sizes)
        same = same and Source(manifest, True).value("layout") == inventory.layout()
    answers = gather((manifest.data.name, same, [*inventory.tensors, *inventory.values]))
    if len({data for data, _, _ in answers}) > 1:
        raise CheckpointError("the ranks see different checkpoints there")
    source = Source(manifest, all(same for _, same, _ in answers))
    check_names(set(source.names(MODEL)), {name for _, _, names in answers for name in names})
    return source


def _generators_to_restore(source: Source, states: dict[str, Any]) -> list[str]:
    """Collective. In another layout, only those that neither run has seeded rank by rank."""
    if source.same_layout:
        return [name for name in states if source.find(f"rng/{name}")]
    ours = {name: fingerprint(to_json(state, name)) for name, state in states.items()}
    everyone = gather(ours)
    alike = [name for name in ours if all(theirs.get(name) == ours[name] for theirs in everyone)]
    return [name for name in alike if f"rng/{name}" in source.manifest.entries]


@torch.no_grad()
def _install(parts: list[StagedModel | StagedOptimizer], states: dict[str, Any]) -> None:
    """Collective. A module or an optimizer can still refuse its state, and then all ranks go back."""
    replaced: list[tuple[Tensor, Tensor]] = []
    previous_states = generators.get_states()
    try:
        with sharing_errors():
            for part in parts:
                while part.copies:
                    # The old values take the host memory that the new ones give up.
                    target, staged = part.copies.pop()
                    if target.numel():
                        replaced.append((target, on_host(target)))
                        target.copy_(staged)
                part.install()
            generators.set_states(states)
    except CheckpointError:
        for target, old in reversed(replaced):
            target.copy_(old)
        generators.set_states(previous_states)
        with sharing_errors():
            for part in reversed(parts):
                part.undo()
        raise


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None) -> Any:
    with checked_folder("load", path) as folder:
        with sharing_errors():
            manifest, inventory = read_manifest(folder), Inventory(model)
        source = _open(manifest, inventory)
        restored = _generators_to_restore(source, generators.get_states())
        with sharing_errors():
            staged = StagedModel(source, inventory)
            parts: list[StagedModel | StagedOptimizer] = [staged]
            parts += [] if optimizer is None else [StagedOptimizer(source, optimizer, inventory)]
            states = {name: source.value(f"rng/{name}") for name in restored}
            extra = source.value("extra", or_first_rank=True)
        source.fetch()
        with sharing_errors():
            staged.check_ties()
        _install(parts, states)
    if source.from_first_rank:
        warnings.warn(
            f"the ranks that saved {path} differed in {first_few(source.from_first_rank)}. The layout has "
            "changed, so all ranks get the first rank's.",
            stacklevel=3,
        )
    return extra
