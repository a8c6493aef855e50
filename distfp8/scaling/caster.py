"""Runs a plan's quantizers for one pass of a layer: finds their scales, and makes each copy once."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.capture import is_capturing, refuse_capture
from distfp8.checks.amax_group import check_in_step
from distfp8.parallel.collectives import all_reduce_max, all_reduce_max_each
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Cast, Reach, Slot, Uses
from distfp8.quantization.quantizers import (
    Amax,
    Fp8Copies,
    shared_quantizer,
)
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling import transforms
from distfp8.scaling.delayed.scale_bank import PASSES
from distfp8.scaling.delayed.state import LayerScales, Row
from distfp8.scaling.dry_runs import has_fake_tensors
from distfp8.scaling.requests import Copies, Request, transpose, values_of
from distfp8_kernels import FP8_MAX, PER_TENSOR, Groups, Operand, QuantizedMatrix, reference

# The scale with which a pass made each (tensor, cast). An expert that is cast alone has its own, by index.
SavedScales = dict[tuple[str, Cast] | int, Any]
_Measured = dict[tuple[str, Cast], Amax]

_WITHOUT_TOKENS = ("weight", "wgrad")
_NOT_WHOLE_BLOCKS = (
    "a tensor-parallel shard is not made of whole blocks of {}. If it is gathered, it travels in high "
    "precision and is cast afterwards. Else blocks start anew on each rank, so rounding depends on the "
    "TP size."
)


@functools.cache
def _static_scale(value: float, device: torch.device) -> Tensor:
    """Filled on the stream on which the layers run, and for that stream alone."""
    refuse_capture("the first use of a static scale")
    with torch.inference_mode(False):
        return torch.full((1,), value, dtype=torch.float32, device=device)


@dataclass(slots=True)
class Caster:
    scales: LayerScales
    layout: Layout
    # The delayed state that the forward pass found. The layer may have moved on since.
    row: Row | None
    amax_group: ProcessGroup | None
    # Of operands in high precision.
    dtype: torch.dtype
    # False in evaluation and in recomputation, which leave no trace.
    records: bool
    # Where a tensor is cast twice, the first pass fills this and the second reads it.
    saved_scales: SavedScales | None = None
    # A gathered shard is this many runs of tokens, which are not neighbours in the whole tensor.
    runs: int = 1
    # On the device, 1 if delayed casts take their scales from the tensors after all.
    measures: Tensor | None = None
    # In a layer of experts, each one's tokens.
    groups: Groups | None = None

    def quantize(self, *requests: Request) -> list[Copies]:
        """The requests share the collectives that reduce their amax."""
        for request in requests:
            if type(request.tensor) is Float8Tensor:
                return self._quantize_the_rest(requests)
        measured = None
        if self.amax_group is not None or self.layout.group is not None:
            measured = self._measure([part for request in requests for part in request.by_slot()])
        results = []
        for request in requests:
            first, second = request.uses
            is_one_cast = first is second and type(first) is Cast and request.rowwise
            parts = (request,) if is_one_cast else request.by_slot()
            if len(parts) == 2:
                rowwise, columnwise = self._copies(parts[0], measured), self._copies(parts[1], measured)
                results.append(Copies(rowwise.rowwise, columnwise.columnwise))
            else:
                results.append(self._copies(request, measured) if parts else Copies(None, None))
        return results

    def rounded(self, name: str, result: Tensor, slot: Slot) -> Tensor:
        """A GEMM's result after its slot, in high precision again."""
        request = Request(name, result, Uses(slot, None), True, False)
        operand: Operand | None = replace(self, dtype=result.dtype).quantize(request)[0].rowwise
        assert operand is not None
        return operand if isinstance(operand, Tensor) else operand.dequantize(result.dtype)

    def record(self, name: str, amax: Tensor) -> None:
        """Notes the amax parts of a tensor that was cast elsewhere, with its delayed scale."""
        if self.records and self.row is not None:
            self.row.scale_and_amax(name)[1].clamp_(min=amax.amax())
            self.scales.recorded.add(name)

    def _groups_of(self, request: Request) -> Groups | None:
        """Each expert's rows of a tensor."""
        if self.groups is None or request.name not in _WITHOUT_TOKENS:
            return self.groups
        count = len(self.groups)
        return Groups.equal(count, request.tensor.shape[0] // count, request.tensor.device)

    def _quantize_the_rest(self, requests: tuple[Request, ...]) -> list[Copies]:
        """Takes the copies that a `Float8Tensor` has, and casts its values for the others."""
        held = [Copies(self._held(request, False), self._held(request, True)) for request in requests]
        rest = []
        for (name, tensor, uses, rowwise, columnwise), copies in zip(requests, held, strict=True):
            rowwise, columnwise = rowwise and not copies.rowwise, columnwise and not copies.columnwise
            if isinstance(tensor, Float8Tensor):
                tensor = values_of(tensor) if rowwise or columnwise else tensor.fp8_data
            rest.append(Request(name, tensor, uses, rowwise, columnwise))
        return [
            Copies(ours.rowwise or made.rowwise, ours.columnwise or made.columnwise)
            for ours, made in zip(held, self.quantize(*rest), strict=True)
        ]

    def _held(self, request: Request, columnwise: bool) -> QuantizedMatrix | None:
        """A wanted copy that the tensor has in the format and the blocks of its slot."""
        tensor, cast = request.tensor, request.uses[columnwise]
        is_wanted = request.columnwise if columnwise else request.rowwise
        if not (is_wanted and isinstance(tensor, Float8Tensor) and isinstance(cast, Cast)):
            return None
        copy = tensor._operand(columnwise)
        if copy is None or not cast.could_make(copy, columnwise):
            return None
        if self.groups is not None:
            # Any other block may lie across two experts.
            fits = copy.block.rows == 1 and not columnwise
            return replace(copy, groups=self._groups_of(request)) if fits else None
        if request.name == self.layout.gathered:
            # Scales that span the ranks' tokens would have to be equal on all, and nothing says they are.
            return None if copy.block.rows is None or self._cuts_blocks(request, cast, columnwise) else copy
        return (tensor._columnwise or kernels.transpose(copy)) if columnwise else copy

    def _measure(self, requests: list[Request]) -> _Measured:
        """The amax for each cast whose scales span ranks."""
        batches: dict[tuple[ProcessGroup, ...], list[tuple[Request, Cast]]] = {}
        measured: _Measured = {}
        spanning: list[Tensor] = []
        for request in requests:
            name, cast = request.name, request.slot
            if not isinstance(cast, Cast):
                continue
            if cast.block == PER_TENSOR:
                if self._is_measured(name, cast) and (groups := self._process_groups(name, cast)):
                    batches.setdefault(groups, []).append((request, cast))
            elif (columnwise := self._spanning_copy(request, cast)) is not None:
                measured[name, cast] = cast.quantizer.measure(
                    request.tensor, request.rowwise, request.columnwise, None, self._groups_of(request)
                )
                grid = measured[name, cast][columnwise]
                assert grid is not None
                spanning.append(grid)
        if spanning:
            assert self.layout.group is not None
            all_reduce_max_each(spanning, self.layout.group)
        for groups, batch in batches.items():
            first = batch[0][0]
            width = kernels.AMAX_PARTS if self.groups is None else len(self.groups)
            parts = first.tensor.new_empty((len(batch), width), dtype=torch.float32)
            for position, (request, cast) in enumerate(batch):
                measured[request.name, cast] = cast.quantizer.measure(
                    request.tensor, True, True, parts[position], self._groups_of(request)
                )
            for group in groups:
                if group is self.amax_group and self.records:
                    is_backward = first.name not in ("activation", "weight", "output")
                    check_in_step(PASSES[is_backward], group, parts.device)
                self._reduce(parts, group)
        return measured

    def _reduce(self, amax: Tensor, group: ProcessGroup) -> None:
        experts = self.scales.identity.experts
        if experts is None or experts.ep_size == 1 or group is self.layout.group:
            all_reduce_max(amax, group)
            return
        # Ranks that hold other experts fill other rows.
        message = amax.new_zeros(experts.ep_size, *amax.shape)
        message[experts.ep_rank] = amax
        all_reduce_max(message, group)
        amax.copy_(message[experts.ep_rank])

    def _spanning_copy(self, request: Request, cast: Cast) -> bool | None:
        """Which copy has scales that span the TP ranks: True for the columnwise one, None for neither."""
        if request.name == self.layout.gathered or cast.reach >= Reach.TP:
            for columnwise, wanted in ((False, request.rowwise), (True, request.columnwise)):
                if wanted and cast.reduces(columnwise, self.layout.split_axes.get(request.name)):
                    return columnwise
        return None

    def _is_measured(self, name: str, cast: Cast) -> bool:
        if self.saved_scales and (name, cast) in self.saved_scales:
            return False
        if cast.source == "delayed" and self.measures is not None:
            return True
        return cast.source == "current" or (cast.warm_start and not self.scales.has_scale(name))

    def _process_groups(self, name: str, cast: Cast) -> tuple[ProcessGroup, ...]:
        layout = self.layout
        # Evaluation stays out of the amax group, whose ranks may have different numbers of batches.
        wide = self.amax_group if cast.reach == Reach.GROUP and self.records else None
        spans_tp = name == layout.gathered or (cast.reach >= Reach.TP and name in layout.split_axes)
        narrow = layout.group if spans_tp and not layout.lies_within(wide) else None
        return tuple(group for group in (narrow, wide) if group is not None)

    def _copies(self, request: Request, measured: _Measured | None) -> Copies:
        name, tensor, uses, rowwise, columnwise = request
        slot, transposed = uses[not rowwise], name != self.layout.gathered
        if isinstance(slot, Cast):
            amax = measured.get((name, slot)) if measured else None
            if slot.block != PER_TENSOR and name in self.layout.split_axes:
                return self._cast_shard(request, slot, amax)
            return Copies(*self._cast(request, slot, amax, transposed))
        if slot is None:
            values = kernels.materialize(tensor).to(self.dtype)
            first, second = Copies(values if rowwise else None, values if columnwise else None)
        elif (groups := self._groups_of(request)) is not None:
            return self._transform_each_expert(request, groups)
        else:
            first, second = transforms.run(
                request, slot, self._cast_for_user, self.row, self.dtype, not transposed
            )
        return Copies(first, transpose(second) if second is not None and transposed else second)

    def _cuts_blocks(self, request: Request, cast: Cast, columnwise: bool) -> bool:
        """Whether this rank's part of a copy ends inside a block of fixed size."""
        axis = self.layout.split_axes.get(request.name)
        extent = None if axis is None else cast.block_over_tensor(columnwise)[axis]
        if axis is None or extent is None:
            return False
        runs = self.scales.identity.matrices if request.name in _WITHOUT_TOKENS else self.runs
        if not request.tensor.shape[axis] // (runs if axis == 0 else 1) % extent:
            return False
        self.scales.identity.notify(_NOT_WHOLE_BLOCKS.format(extent))
        return True

    def _cast_shard(self, request: Request, cast: Cast, amax: Amax | None) -> Copies:
        """A copy whose blocks would span the gathered shards stays in high precision until they have met."""
        name, tensor, _, rowwise, columnwise = request
        gathered = name == self.layout.gathered
        late_rows = rowwise and self._cuts_blocks(request, cast, False) and gathered
        late_columns = columnwise and self._cuts_blocks(request, cast, True) and gathered
        # The gradient's copies are gathered together, so one gather in high precision serves both.
        late_rows |= late_columns and rowwise and name == "gradient"
        rowwise, columnwise = rowwise and not late_rows, columnwise and not late_columns
        first = second = None
        if rowwise or columnwise:
            groups = self._groups_of(request)
            first, second = cast.quantizer.cast(
                tensor, rowwise, columnwise, not gathered, amax, groups=groups
            )
        late = kernels.materialize(tensor) if late_rows or late_columns else None
        return Copies(late if late_rows else first, late if late_columns else second)

    def _cast(self, request: Request, cast: Cast, amax: Amax | None, transposed: bool) -> Fp8Copies:
        name, tensor, _, rowwise, columnwise = request
        scale = record_amax = record_scale = None
        groups = None if self.groups is None else self._groups_of(request)
        if cast.source == "delayed":
            assert self.row is not None
            scale, newest = self.row.scale_and_amax(name)
            if cast.warm_start or self.measures is not None:
                scale = self._unless_measured(scale, request, cast, amax)
            amax = amax if scale is None else None
            record_amax = newest if self.records else None
            # An empty tensor does not end a warm start, unless only this rank's part may be empty.
            if self.records and (
                tensor.numel() or groups or (self.layout.sequence_parallel and self.layout.mode is None)
            ):
                self.scales.recorded.add(name)
        elif cast.source == "static" and has_fake_tensors():
            scale = torch.full((1,), cast.static_scale, dtype=torch.float32, device=tensor.device)
        elif cast.source == "static":
            scale = _static_scale(cast.static_scale, tensor.device)
        if groups is not None and scale is not None:
            scale = scale.expand(len(groups))
        if self.saved_scales is not None and cast.block == PER_TENSOR:
            if (name, cast) in self.saved_scales:
                scale = self.saved_scales[name, cast]
            else:
                count = 1 if groups is None else len(groups)
                record_scale = self.saved_scales[name, cast] = tensor.new_empty(count, dtype=torch.float32)
        return shared_quantizer(cast.dtype, cast.block, cast.rule).cast(
            tensor, rowwise, columnwise, transposed, amax, scale, record_amax, record_scale, groups
        )

    def _unless_measured(
        self, scale: Tensor, request: Request, cast: Cast, amax: Amax | None
    ) -> Tensor | None:
        """The delayed `scale`, one that the device chooses, or None in a warm start."""
        name = request.name
        if not cast.warm_start or self.scales.has_scale(name):
            if self.measures is None:
                return scale
            measures = self.measures > 0
        elif self.scales.identity.experts or (is_capturing() and name in self.scales.updated):
            # Only the device knows which experts have had no token, or when a replay sees more than zeros.
            measures = scale == 1 if self.measures is None else (scale == 1) | (self.measures > 0)
        else:
            refuse_capture("a warm start")
            return None
        groups = self._groups_of(request)
        parts, _ = amax or cast.quantizer.measure(request.tensor, True, False, None, groups)
        assert parts is not None
        measured = reference.scale_from_amax(
            parts.view(len(scale), -1).amax(1), FP8_MAX[cast.dtype], cast.rule
        )
        return torch.where(measures, measured, scale)

    def _transform_each_expert(self, request: Request, groups: Groups) -> Copies:
        """The user's code gets one expert's rows at a time, so the host has to know the counts."""
        found, counts = [], groups.read_counts()
        for index, rows in enumerate(kernels.materialize(request.tensor)[: sum(counts)].split(counts)):
            saved = None if self.saved_scales is None else self.saved_scales.setdefault(index, {})
            alone = replace(self, row=self.row and self.row.of_expert(index), saved_scales=saved, groups=None)
            found.append(alone._copies(request._replace(tensor=rows), None))
        return transforms.joined(found, groups, self.dtype)

    def _cast_for_user(self, request: Request, cast: Cast) -> tuple[QuantizedMatrix, bool]:
        """A `transforms.CastOne`."""
        amax = self._measure([request]).get((request.name, cast))
        copy = self._cast(request, cast, amax, False)[request.columnwise]
        assert copy is not None
        return copy, not self._cuts_blocks(request, cast, request.columnwise)
