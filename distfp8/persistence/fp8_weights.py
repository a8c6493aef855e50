"""The bytes of weights that exist only in FP8. They are saved beside the values, which any layout loads."""

from typing import Any

import torch
from torch import Tensor

from distfp8.persistence.errors import CheckpointError
from distfp8.persistence.inventory import LocalTensor
from distfp8.persistence.items import Item
from distfp8.persistence.placement import Placement
from distfp8.persistence.reading import Source
from distfp8.quantization.stored import FORMAT_VERSION, StoredWeight
from distfp8.quantization.weight import Float8Weight

FP8 = "fp8/"


def byte_items(name: str, weight: Float8Weight) -> dict[str, Item]:
    state = weight.stored.state()
    described = state | {"parts": len(state["parts"]), "values": state["values"] is not None}
    items = {f"{FP8}{name}/{index}": Item.of_tensor(part) for index, part in enumerate(state["parts"])}
    return items | {FP8 + name: Item.of_value(described, name)}


class StagedWeight:
    """Takes the saved bytes if this rank holds the same part of the weight, and else casts the `values`."""

    def __init__(self, source: Source, name: str, held: LocalTensor, values: Tensor) -> None:
        assert isinstance(held.local, Float8Weight)
        self._weight, self._values = held.local, values
        self._weight.stored.requires_grad = held.owner.requires_grad
        self._state = self._saved_state(source, FP8 + name, held)
        self._previous: StoredWeight | None = None

    def _saved_state(self, source: Source, name: str, held: LocalTensor) -> dict[str, Any] | None:
        is_whole = not held.placement.is_split and name in source.manifest.entries
        if not (source.same_layout or is_whole) or source.find(name) is None:
            return None
        state = source.value(name)
        if state.get("version") != FORMAT_VERSION:
            raise CheckpointError(
                f"its {name} has version {state.get('version')!r}, and this distfp8 reads {FORMAT_VERSION}"
            )
        if tuple(state["shape"]) != self._weight.stored.form.shape:
            return None
        names = [f"{name}/{index}" for index in range(state["parts"])]
        if not source.same_layout and not all(each in source.manifest.entries for each in names):
            return None
        entries = [source.find(each) for each in names]
        if None in entries:
            raise CheckpointError(f"it lacks a part of {name}")
        shapes = {entry: source.manifest.entries[entry].shape for entry in filter(None, entries)}
        return state | {"parts": [source.request(at, Placement.whole(shape)) for at, shape in shapes.items()]}

    def install(self) -> None:
        """After the fetch."""
        weight, new = self._weight, self._values
        self._previous = weight.stored.moved(torch.device("cpu"), weight.dtype)
        if self._state is not None:
            values = weight._oriented(new).contiguous() if self._state["values"] else None
            new = Float8Weight(
                StoredWeight.from_state(self._state | {"values": values}), weight.is_transposed
            )
        weight.copy_(new)

    def undo(self) -> None:
        if self._previous is not None:
            self._weight.stored.go_back_to(self._previous)
