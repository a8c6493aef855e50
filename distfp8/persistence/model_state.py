"""A model's weights, buffers, extra state and scales."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.persistence.errors import CheckpointError, first_few
from distfp8.persistence.fp8_weights import StagedWeight, byte_items
from distfp8.persistence.inventory import Inventory, LocalTensor
from distfp8.persistence.items import Item
from distfp8.persistence.reading import Source
from distfp8.persistence.scales import merged
from distfp8.persistence.values import bytes_of, dtype_name
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling.delayed import stored_scales
from distfp8.scaling.identity import LayerIdentity

MODEL, SCALES = "model/", "scales/"


def _scales(inventory: Inventory) -> dict[str, Tensor]:
    return {name: stored_scales.encode(linear.scales) for name, linear in inventory.linear_states.items()}


def _record_names(name: str, identity: LayerIdentity) -> list[str]:
    """Each expert's scales stand under its index among all ranks' experts."""
    return [name] if identity.experts is None else [f"{name}.{index}" for index in identity.experts.indices]


def model_items(inventory: Inventory) -> dict[str, Item]:
    items = {MODEL + name: Item.of_tensor(h.local, h.placement) for name, h in inventory.tensors.items()}
    items |= {MODEL + name: Item.of_value(inventory.state[k], name) for name, k in inventory.values.items()}
    for name, held in inventory.tensors.items():
        if isinstance(held.local, Float8Weight):
            items |= byte_items(name, held.local)
    for name, state in _scales(inventory).items():
        names = _record_names(name, inventory.linear_states[name].identity)
        items |= {
            SCALES + at: Item.of_tensor(part) for at, part in zip(names, state.chunk(len(names)), strict=True)
        }
    return items


def check_names(saved: set[str], ours: set[str]) -> None:
    """`ours` are the names of all ranks, which differ between pipeline stages."""
    problems = [f"it lacks the model's {first_few(sorted(ours - saved))}"] if ours - saved else []
    problems += [f"the model lacks its {first_few(sorted(saved - ours))}"] if saved - ours else []
    if problems:
        raise CheckpointError("; ".join(problems))


def _request(source: Source, name: str, held: LocalTensor) -> Tensor:
    # Buffers such as BatchNorm's differ between data-parallel ranks, and DDP takes rank 0's too.
    or_first_rank = not isinstance(held.owner, nn.Parameter) and not held.placement.is_split
    stored = source.find(MODEL + name, or_first_rank)
    if stored is None:
        raise CheckpointError(f"it lacks this rank's {name}")
    entry, placement = source.manifest.entries[stored], source.placed(MODEL + name, stored, held.placement)
    if (entry.dtype, entry.shape) != (dtype_name(held.local.dtype), placement.shape):
        raise CheckpointError(
            f"its {name} is {entry.dtype} {entry.shape}, but the model's is "
            f"{dtype_name(held.local.dtype)} {placement.shape}"
        )
    return source.request(stored, placement)


def _saved_record(source: Source, name: str, identity: LayerIdentity) -> Tensor | None:
    if source.same_layout:
        stored = source.find(SCALES + name)
        return None if stored is None else source.manifest.read_whole(stored)
    states = [source.manifest.read_whole(stored) for stored in source.manifest.versions(SCALES + name)]
    return merged(states, identity) if len(states) > 1 else next(iter(states), None)


def _saved_scales(source: Source, name: str, inventory: Inventory) -> Tensor | None:
    identity = inventory.linear_states[name].identity
    records = [_saved_record(source, each, identity) for each in _record_names(name, identity)]
    found = [record for record in records if record is not None]
    return torch.cat(found) if found else None


class StagedModel:
    """Checks the saved model against this one and asks `source` for its tensors."""

    def __init__(self, source: Source, inventory: Inventory) -> None:
        self.inventory = inventory
        self._staged = {name: _request(source, name, held) for name, held in inventory.tensors.items()}
        # Pairs of a tensor of the model and the host tensor to fill it from.
        self.copies: list[tuple[Tensor, Tensor]] = []
        self._fp8_weights: list[StagedWeight] = []
        for name, held in inventory.tensors.items():
            if isinstance(held.local, Float8Weight):
                self._fp8_weights.append(StagedWeight(source, name, held, self._staged[name]))
            else:
                self.copies.append((held.local, self._staged[name]))
        self._values = {key: source.value(MODEL + name, True) for name, key in inventory.values.items()}
        self._scales = {name: _saved_scales(source, name, inventory) for name in inventory.linear_states}
        self._previous_values = {key: copy.deepcopy(inventory.state[key]) for key in self._values}
        self._previous_scales = _scales(inventory)

    def check_ties(self) -> None:
        """After the fetch. The last of two different weights would win silently."""
        first: dict[Tensor, tuple[str, Tensor]] = {}
        for name, held in self.inventory.tensors.items():
            staged = self._staged.pop(name)
            other, theirs = first.setdefault(held.owner, (name, staged))
            if other != name and bytes_of(staged) != bytes_of(theirs):
                raise CheckpointError(f"its {other} and {name} differ, but the model ties them")

    def _load(self, values: dict[str, Any], scales: Any) -> None:
        # The tensors are the model's own and already filled. Modules still need the call, to drop caches.
        self.inventory.state.update(values)
        self.inventory.model.load_state_dict(self.inventory.state)
        for name, linear in self.inventory.linear_states.items():
            if scales[name] is None:
                linear.scales.reset()
            else:
                stored_scales.decode(linear.scales, scales[name])

    def install(self) -> None:
        """After `copies` are made."""
        for weight in self._fp8_weights:
            weight.install()
        self._load(self._values, self._scales)

    def undo(self) -> None:
        for weight in reversed(self._fp8_weights):
            weight.undo()
        self._load(self._previous_values, self._previous_scales)
