"""What lies behind a `Float8Weight`, and is shared by its aliases: FP8 copies, and values on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.capture import refuse_capture
from distfp8.parallel.collectives import all_reduce_max, all_reduce_max_each
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Cast, Reach, Uses
from distfp8_kernels import Block, Groups, QuantizedMatrix, ScaleRule
from distfp8_kernels.groups import alignment

# Of `StoredWeight.state`. See docs/formats.md.
FORMAT_VERSION = 1
_FLAGS = ("preserve", "for_training", "requires_grad", "is_kept", "was_rounded", "must_share", "is_unshared")


class Layer(Protocol):
    layout: Layout


class Copies(NamedTuple):
    """As the GEMMs take them: `columnwise` is transposed, and None if backward makes it."""

    rowwise: QuantizedMatrix
    columnwise: QuantizedMatrix | None


class Form(NamedTuple):
    """How a weight is stored."""

    # [out, in], or [experts, out, in].
    shape: tuple[int, ...]
    # For the rowwise and the columnwise copy. Neither is delayed.
    casts: tuple[Cast, Cast]
    # The name of the recipe's class.
    recipe: str
    # Along which tensor-parallel ranks split each matrix.
    split_axis: int | None = None

    @property
    def uses(self) -> Uses:
        return Uses(*self.casts)

    @property
    def is_symmetric(self) -> bool:
        """Whether the columnwise copy is the transpose of the rowwise one."""
        return self.casts[0] == self.casts[1] and self.casts[0].is_symmetric

    def groups(self, device: torch.device) -> Groups | None:
        return None if len(self.shape) == 2 else Groups.equal(self.shape[0], self.shape[1], device)

    def spans_ranks(self, columnwise: bool) -> bool:
        cast = self.casts[columnwise]
        return cast.may_span_tp and cast.reduces(columnwise, self.split_axis)

    def copies_of(self, parts: Sequence[Tensor]) -> Copies:
        """From the bytes and the scales of each copy."""
        copies = []
        for axis, (data, scales) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
            groups = self.groups(data.device)
            copies.append(
                QuantizedMatrix(data, scales, self.casts[axis].block, groups, axis if groups else 0)
            )
        return Copies(copies[0], copies[1] if len(copies) > 1 else None)

    def cast(self, values: Tensor, both: bool, group: ProcessGroup | None = None) -> Copies:
        """Scales that span ranks are reduced over `group`, if there is one."""
        matrix, groups = values.flatten(0, -2), self.groups(values.device)
        launches = [(True, both)] if self.casts[0] == self.casts[1] else [(True, False), (False, True)]
        made: list[Any] = [None, None]
        for wanted in launches[: 1 + both]:
            cast, amax, scale = self.casts[not wanted[0]], None, None
            axes = [axis for axis in (0, 1) if wanted[axis]]
            if cast.source == "static":
                scale = matrix.new_full((len(groups or [0]),), cast.static_scale, dtype=torch.float32)
            elif group is not None and (spanning := [at for at in axes if self.spans_ranks(bool(at))]):
                amax = cast.quantizer.measure(matrix, *wanted, None, groups)
                all_reduce_max_each([grid for at in spanning if (grid := amax[at]) is not None], group)
            copies = cast.quantizer.cast(matrix, *wanted, amax=amax, scale=scale, groups=groups)
            for axis in axes:
                made[axis] = copies[axis]
        return Copies(*made)


def transposed(copy: QuantizedMatrix) -> QuantizedMatrix:
    """The columnwise copy of a weight with square blocks, from the bytes of its rowwise one."""
    groups = copy.groups
    if groups is None:
        return kernels.transpose(copy)
    if groups.size is None or groups.size % alignment(copy.block):
        return kernels.join([kernels.transpose(expert) for expert in copy.split()], groups, 1)
    dense = kernels.transpose(QuantizedMatrix(copy.data, copy.scale_inv, copy.block))
    return QuantizedMatrix(dense.data, dense.scale_inv, copy.block, groups, 1)


def parts_of(copies: Copies) -> list[Tensor]:
    parts: list[Tensor] = []
    for copy in filter(None, copies):
        # Inductor refuses E8M0.
        parts += (
            copy.data,
            copy.scale_inv.view(torch.uint8) if copy.scale_inv.itemsize == 1 else copy.scale_inv,
        )
    return parts


class StoredWeight:
    """Writes go into the memory that the copies have.

    A scale that spans tensor-parallel ranks is at first each rank's own, so that no write waits for another
    rank. The layer's next forward pass calls `share_scales`.
    """

    def __init__(self, form: Form, dtype: torch.dtype, parts: Sequence[Tensor]) -> None:
        self.form, self.dtype = form, dtype
        self.parts, self.copies = list(parts), form.copies_of(parts)
        self.layer: Layer | None = None
        # Whether written values are kept for the optimizer. If None, they are if the next two both hold.
        self.preserve: bool | None = None
        self.for_training = self.requires_grad = True
        # The high-precision values, for as long as `is_kept` or `is_unshared`.
        self.host_values: Tensor | None = None
        self.is_kept = False
        # The last values were not kept, because the weight was not meant to train.
        self.was_rounded = False
        # All ranks have written since they last shared the scales, and this one has changed its values.
        self.must_share = self.is_unshared = False
        # FSDP2 has moved it to its device, which makes every tensor subclass need a gradient.
        self.stays_frozen = False
        # Changes by anyone but the optimizer, and all changes.
        self.writes = self.version = 0

    @classmethod
    def of_values(
        cls, form: Form, values: Tensor, preserve: bool | None, for_training: bool, requires_grad: bool
    ) -> "StoredWeight":
        both = for_training and requires_grad and not form.is_symmetric
        self = cls(form, values.dtype, parts_of(form.cast(values, both)))
        self.preserve, self.for_training, self.requires_grad = preserve, for_training, requires_grad
        self._keep(values)
        return self

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def has_values(self) -> bool:
        return not self.parts[0].is_meta

    @property
    def spans_ranks(self) -> bool:
        form = self.form
        return form.spans_ranks(False) or (self.copies.columnwise is not None and form.spans_ranks(True))

    def decode(self, dtype: torch.dtype) -> Tensor:
        copy = self.copies.rowwise
        if copy.block.rows == 1:
            copy = QuantizedMatrix(copy.data, copy.scale_inv, copy.block)  # No block lies in two experts.
        # A tracer can follow only torch's own operators.
        is_plain = copy.groups is None and type(copy.data) is Tensor and not copy.data.is_meta
        values = kernels.dequantize(copy, dtype) if is_plain else copy.dequantize(dtype)
        return values.view(self.form.shape)

    def values(self) -> Tensor:
        """The most precise that there are, in new memory."""
        if self.host_values is None:
            return self.decode(self.dtype)
        return self.host_values.to(self.device, copy=True)

    def write(self, values: Tensor) -> None:
        """Writing the values that it has changes nothing, so DDP's broadcast rounds nothing anew."""
        self.must_share = self.spans_ranks
        if type(values) is Tensor and not values.is_meta and torch.equal(values, self.values()):
            return
        self._fill(self.form.cast(values, self.copies.columnwise is not None))
        self._keep(values)
        self.writes += 1

    def can_take_bytes_of(self, other: "StoredWeight") -> bool:
        ours, theirs = ((each.form.shape, each.form.casts, each.dtype) for each in (self, other))
        return ours == theirs and len(other.parts) >= len(self.parts)

    def take_bytes_of(self, other: "StoredWeight") -> None:
        if other is self:
            return
        self._fill(other.copies)
        self.must_share = self.spans_ranks
        self.is_unshared = self.must_share and (other.is_unshared or not other.spans_ranks)
        self.is_kept, self.was_rounded = other.host_values is not None and self._keeps, other.was_rounded
        # Nobody changes these in place.
        self.host_values = other.host_values if self.is_kept or self.is_unshared else None
        self.writes += 1

    @property
    def _keeps(self) -> bool:
        return self.for_training and self.requires_grad if self.preserve is None else self.preserve

    def _keep(self, values: Tensor) -> None:
        has_values = not values.is_meta
        self.is_kept = self._keeps and has_values
        self.was_rounded = not self._keeps and self.preserve is None
        self.must_share = self.is_unshared = self.spans_ranks and has_values
        self.host_values = None
        if self.is_kept or self.is_unshared:
            self.host_values = values.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _fill(self, copies: Copies) -> None:
        for ours, theirs in zip(self.parts, parts_of(copies), strict=False):
            ours.copy_(theirs)
        self.version += 1

    def forget_values(self) -> None:
        self.is_kept = self.was_rounded = False
        if not self.is_unshared:
            self.host_values = None

    def note_step(self) -> None:
        """The optimizer has written the copies."""
        self.must_share = self.is_unshared = False
        self.forget_values()
        self.version += 1

    def share_scales(self, group: ProcessGroup) -> None:
        """Collective. Casts again with the whole weight's scales, if any rank has changed its part."""
        refuse_capture("the first forward pass after a write to an FP8 weight")
        changed = torch.full((1,), float(self.is_unshared), dtype=torch.float32, device=self.device)
        all_reduce_max(changed, group)
        if changed.item():
            self._fill(self.form.cast(self.values(), self.copies.columnwise is not None, group))
        self.must_share = self.is_unshared = False
        if not self.is_kept:
            self.host_values = None

    def moved(self, device: torch.device, dtype: torch.dtype) -> "StoredWeight":
        """A copy. One that comes from the meta device holds zeros."""
        if not self.has_values:
            zeros = torch.zeros(self.form.shape, dtype=dtype, device=device)
            parts = parts_of(self.form.cast(zeros, self.copies.columnwise is not None))
        else:
            # With the strides that the GEMMs want.
            parts = [
                part.new_empty_strided(part.shape, part.stride(), device=device).copy_(part)
                for part in self.parts
            ]
        other = StoredWeight(self.form, dtype, parts)
        other._take_attributes(self)
        if device.type == "meta":
            other.host_values, other.is_kept, other.must_share, other.is_unshared = None, False, False, False
        elif other.host_values is not None and dtype != self.dtype:
            # As an ordinary weight would be: rounded to the new type first.
            values = other.host_values.to(device, dtype)
            other._fill(self.form.cast(values, self.copies.columnwise is not None))
            other._keep(values)
        return other

    def go_back_to(self, earlier: "StoredWeight") -> None:
        """As if nothing had been written since `earlier` was copied, so an optimizer keeps its master."""
        self._fill(earlier.copies)
        self._take_attributes(earlier)

    def _take_attributes(self, other: "StoredWeight") -> None:
        for name in (*_FLAGS, "layer", "host_values", "writes"):
            setattr(self, name, getattr(other, name))

    def drop_what_training_needs(self) -> None:
        self.requires_grad = False
        if self.is_kept and self.preserve is None:
            self.forget_values()
            self.was_rounded = True
        self.parts, self.copies = self.parts[:2], Copies(self.copies.rowwise, None)

    def state(self) -> dict[str, Any]:
        """Plain data and tensors."""
        form = self.form
        casts = [
            [
                cast.dtype,
                cast.source,
                list(cast.block),
                list(cast.rule[:4]),
                int(cast.reach),
                cast.static_scale,
            ]
            for cast in form.casts
        ]
        return {name: getattr(self, name) for name in _FLAGS} | {
            "version": FORMAT_VERSION,
            "shape": list(form.shape),
            "dtype": self.dtype,
            "casts": casts,
            "recipe": form.recipe,
            "split_axis": form.split_axis,
            # The pickle of an FP8 tensor does not load.
            "parts": [part.view(torch.uint8) if part.itemsize == 1 else part for part in self.parts],
            "values": self.host_values,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "StoredWeight":
        if state.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"an FP8 weight was stored in version {state.get('version')!r}, and this distfp8 reads "
                f"version {FORMAT_VERSION}"
            )
        first, second = (
            Cast(dtype, source, Block(*block), ScaleRule(*rule), Reach(reach), static_scale=scale)
            for dtype, source, block, rule, reach, scale in state["casts"]
        )
        form = Form(tuple(state["shape"]), (first, second), state["recipe"], state["split_axis"])
        parts = list(state["parts"])
        parts[::2] = [data.view(cast.dtype) for data, cast in zip(parts[::2], form.casts, strict=False)]
        self = cls(form, state["dtype"], parts)
        for name in _FLAGS:
            setattr(self, name, state[name])
        # `map_location` may have moved them.
        self.host_values = None if state["values"] is None else state["values"].cpu()
        return self
