"""The operands of a weight that exists only in FP8. It may be one Parameter for each expert."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.quantization.plan import Cast, Plan, Slot
from distfp8.quantization.stored import StoredWeight, transposed
from distfp8.quantization.weight import Float8Weight
from distfp8.recipe import Recipe, describe
from distfp8.scaling import dry_runs
from distfp8.scaling.identity import LayerIdentity
from distfp8_kernels import Groups, QuantizedMatrix

_DECODED = (
    "a layer whose weight exists only in FP8 runs in high precision, so the weight is decoded in every pass. "
    "Run it inside autocast, with the recipe that the weight was cast for."
)
_DEBUGGED = (
    "the debugger gets the decoded values of a weight that exists only in FP8. Its statistics and other "
    "casts cannot show what that weight's own cast has lost."
)


def _is_stored_as(slot: Slot, cast: Cast) -> bool:
    return slot == cast or (isinstance(slot, Cast) and slot.measuring == cast)


def check_recipe(weight: Float8Weight, recipe: Recipe | None, plan: Plan, layer: LayerIdentity) -> None:
    if recipe is None:
        layer.notify(_DECODED)
        return
    form, name = weight.stored.form, type(recipe).__name__
    if name != form.recipe or not all(map(_is_stored_as, plan.uses["weight"], form.casts)):
        other = " with other settings" if name == form.recipe else ""
        raise RuntimeError(
            f"{layer.name}: the weight exists only in FP8, cast for {form.recipe}{other}, so it cannot run "
            f"under {describe(recipe)}. Use the recipe that it was cast for."
        )


def check_debugger(edited: Plan, watched: Container[str], plan: Plan, layer: LayerIdentity) -> None:
    if "weight" in watched or edited.measuring.uses["weight"] != plan.measuring.uses["weight"]:
        layer.notify(_DEBUGGED)


class StoredOperands:
    """For one forward pass and its backward pass, which reads the copies as they are by then."""

    def __init__(self, weight: Sequence[Any], layer: LayerIdentity, has_experts: bool) -> None:
        if not all(type(part) is Float8Weight and not part.is_transposed for part in weight):
            raise RuntimeError(f"{layer.name}: only some parts of the weight are in FP8, or it is transposed")
        self._parts: list[StoredWeight] = [part.stored for part in weight]
        self._name, self._casts, group = layer.name, self._parts[0].form.casts, layer.layout.group
        for part in self._parts:
            if part.must_share and group is not None and part.has_values and not dry_runs.has_fake_tensors():
                part.share_scales(group)
        self._versions = [part.version for part in self._parts]
        first = self._parts[0]
        # Of the experts, if each has a Parameter of its own.
        self._groups = None
        if has_experts and len(first.form.shape) == 2:
            self._groups = Groups.equal(len(weight), first.form.shape[0], first.device)

    def fits(self, slot: Slot, columnwise: bool) -> bool:
        """Whether `slot` is still the recipe's, and not one of the debugger or of high precision."""
        return _is_stored_as(slot, self._casts[columnwise])

    def _joined(self, copies: list[Any], axis: int) -> QuantizedMatrix:
        return copies[0] if self._groups is None else kernels.join(copies, self._groups, axis)

    def rowwise(self) -> QuantizedMatrix:
        return self._joined([part.copies.rowwise for part in self._parts], 0)

    def columnwise(self) -> QuantizedMatrix | None:
        """None if it has to be cast from the decoded values."""
        copies = [part.copies.columnwise for part in self._parts]
        if all(copies):
            return self._joined(copies, 1)
        return transposed(self.rowwise()) if self._parts[0].form.is_symmetric else None

    def decoded(self) -> Tensor:
        values = [part.decode(part.dtype).flatten(0, -2) for part in self._parts]
        return values[0] if len(values) == 1 else torch.cat(values)

    def check_unchanged(self) -> None:
        if self._versions != [part.version for part in self._parts]:
            raise changed_in_place(self._name)


def changed_in_place(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: the weight was changed in place between the forward and the backward pass")
