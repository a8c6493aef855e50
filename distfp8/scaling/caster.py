"""Fills a plan's slots: finds each scale, and makes each copy of a tensor once."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.capture import is_capturing, refuse_capture
from distfp8.checks.amax_group import check_in_step
from distfp8.parallel.collectives import all_reduce_max, all_reduce_max_each
from distfp8.quantization.plan import Cast, Reach, Slot, Transform, Uses
from distfp8.scaling.delayed.scale_bank import PASSES, SLOT_OF
from distfp8.scaling.delayed.state import LayerScales, Row
from distfp8.scaling.dry_runs import has_fake_tensors
from distfp8_kernels import FP8_MAX, PER_TENSOR, QuantizedMatrix, Source, reference

# What a GEMM takes, contraction axis last.
Operand = Tensor | QuantizedMatrix
# The scale with which a forward pass cast each tensor.
ScaleMemo = dict[tuple[str, Cast], Tensor]
# Parts of one amax, or the amax of each block of the rowwise and the columnwise copy.
_Amax = Tensor | tuple[Tensor | None, Tensor | None]
_NOTHING_MEASURED: dict[tuple[str, Cast], _Amax] = {}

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


def _measured_where(condition: Tensor, delayed: Tensor, x: Source, cast: Cast, amax: Tensor | None) -> Tensor:
    largest = (kernels.amax(x) if amax is None else amax).amax(0, keepdim=True)
    return torch.where(condition, reference.scale_from_amax(largest, FP8_MAX[cast.dtype], cast.rule), delayed)


def transpose(operand: Operand) -> Operand:
    return operand.t() if isinstance(operand, Tensor) else kernels.transpose(operand)


class Copies(NamedTuple):
    """A tensor's operands for its two GEMMs; None where a GEMM will not run.

    `columnwise` is transposed, except for the gathered tensor, which is transposed after the gather. That
    tensor stays in high precision until then if its blocks would span ranks.
    """

    rowwise: Operand | None
    columnwise: Operand | None


class Request(NamedTuple):
    name: str
    tensor: Source
    uses: Uses
    rowwise: bool
    columnwise: bool

    def fills(self) -> list["Fill"]:
        """One for each distinct slot."""
        name, tensor, (first, second), rowwise, columnwise = self
        if rowwise and columnwise and _differ(first, second):
            return [Fill(name, tensor, first, True, False), Fill(name, tensor, second, False, True)]
        return [Fill(name, tensor, first if rowwise else second, rowwise, columnwise)] * (
            rowwise or columnwise
        )


def _differ(first: Slot, second: Slot) -> bool:
    """Whether a tensor's two slots need a fill each."""
    if type(first) is Transform and first.default is not None and not first.default.is_symmetric:
        return True
    return first is not second and first != second


class Fill(NamedTuple):
    """The copies of a tensor that one launch makes."""

    name: str
    tensor: Source
    slot: Slot
    rowwise: bool
    columnwise: bool


class Caster(NamedTuple):
    """Casts for one pass of one layer."""

    scales: LayerScales
    # The delayed state that the forward pass found. The layer may have moved on since.
    row: Row | None
    amax_group: ProcessGroup | None
    dtype: torch.dtype
    # False in evaluation and in recomputation, which leave no trace.
    records: bool
    # Given in a checkpointed region: the first forward fills it, and the recomputation reads it.
    memo: ScaleMemo | None = None
    # A gathered shard is this many runs of tokens, which are not neighbours in the whole tensor.
    runs: int = 1
    # On the device, 1 if delayed casts take their scales from the tensors after all.
    measures: Tensor | None = None

    def prepare(self, *requests: Request) -> list[Copies]:
        measured = _NOTHING_MEASURED
        if self.amax_group is not None or self.scales.identity.layout.group is not None:
            measured = self._measure([fill for request in requests for fill in request.fills()])
        prepared = []
        for name, tensor, (first, second), rowwise, columnwise in requests:
            if rowwise and columnwise and _differ(first, second):
                row = self._fill(name, tensor, first, True, False, measured).rowwise
                copies = Copies(row, self._fill(name, tensor, second, False, True, measured).columnwise)
            elif rowwise or columnwise:
                copies = self._fill(name, tensor, first if rowwise else second, rowwise, columnwise, measured)
            else:
                copies = Copies(None, None)
            prepared.append(copies)
        return prepared

    def rounded(self, name: str, result: Tensor, slot: Slot) -> Tensor:
        """A GEMM's result after its slot, in high precision again."""
        if slot is None:
            return result
        copy = self._replace(dtype=result.dtype).prepare(Request(name, result, Uses(slot, None), True, False))
        operand = copy[0].rowwise
        assert operand is not None
        return operand if isinstance(operand, Tensor) else operand.dequantize(result.dtype)

    def record(self, name: str, amax: Tensor) -> None:
        """Notes the amax parts of a tensor that was cast elsewhere, with its delayed scale."""
        if self.records and self.row is not None:
            direction, slot = SLOT_OF[name]
            self.row.slots[direction].amax_of[slot].clamp_(min=amax.amax())
            self.scales.recorded.add(name)

    def _measure(self, fills: list[Fill]) -> dict[tuple[str, Cast], _Amax]:
        """The amax for each cast whose scale spans ranks. They share their collectives."""
        batches: dict[tuple[ProcessGroup, ...], list[tuple[Fill, Cast]]] = {}
        measured: dict[tuple[str, Cast], _Amax] = {}
        spanning: list[Tensor] = []
        for fill in fills:
            name, tensor, cast = fill[:3]
            if not isinstance(cast, Cast):
                continue
            if cast.block != PER_TENSOR:
                if (columnwise := self._spanning_copy(fill, cast)) is not None:
                    pair = kernels.block_amax(
                        tensor, cast.block, rowwise=fill.rowwise, columnwise=fill.columnwise
                    )
                    measured[name, cast] = pair
                    spanning += [amax for amax in pair[columnwise:][:1] if amax is not None]
            elif self._is_measured(name, cast) and (groups := self._groups(name, cast)):
                batches.setdefault(groups, []).append((fill, cast))
        if spanning:
            assert self.scales.identity.layout.group is not None
            all_reduce_max_each(spanning, self.scales.identity.layout.group)
        for groups, batch in batches.items():
            parts = batch[0][0].tensor.new_empty((len(batch), kernels.AMAX_PARTS), dtype=torch.float32)
            for position, (fill, cast) in enumerate(batch):
                measured[fill.name, cast] = kernels.amax(fill.tensor, out=parts[position])
            for group in groups:
                if group is self.amax_group and self.records:
                    is_backward = batch[0][0].name not in ("activation", "weight", "output")
                    check_in_step(PASSES[is_backward], group, parts.device)
                all_reduce_max(parts, group)
        return measured

    def _spanning_copy(self, fill: Fill, cast: Cast) -> bool | None:
        """Which copy has scales that span the TP ranks: True for the columnwise one, None for neither."""
        layout = self.scales.identity.layout
        if fill.name == layout.gathered or cast.reach >= Reach.TP:
            for columnwise, wanted in ((False, fill.rowwise), (True, fill.columnwise)):
                if wanted and cast.reduces(columnwise, layout.split_axes.get(fill.name)):
                    return columnwise
        return None

    def _is_measured(self, name: str, cast: Cast) -> bool:
        if self.memo and (name, cast) in self.memo:
            return False
        if cast.source == "delayed" and self.measures is not None:
            return True
        return cast.source == "current" or (cast.warm_start and not self.scales.has_scale(name))

    def _groups(self, name: str, cast: Cast) -> tuple[ProcessGroup, ...]:
        layout = self.scales.identity.layout
        # Evaluation stays out of the amax group, whose ranks may have different numbers of batches.
        wide = self.amax_group if cast.reach == Reach.GROUP and self.records else None
        spans_tp = name == layout.gathered or (cast.reach >= Reach.TP and name in layout.split_axes)
        narrow = layout.group if spans_tp and not layout.lies_within(wide) else None
        return tuple(group for group in (narrow, wide) if group is not None)

    def _fill(
        self,
        name: str,
        tensor: Source,
        slot: Slot,
        rowwise: bool,
        columnwise: bool,
        measured: dict[tuple[str, Cast], _Amax],
    ) -> Copies:
        transposed = columnwise and name != self.scales.identity.layout.gathered
        plain: Operand | None
        other: Operand | None
        if isinstance(slot, Cast):
            amax = measured.get((name, slot)) if measured else None
            if slot.block != PER_TENSOR:
                assert not isinstance(amax, Tensor)
                return self._cast_blocks(Fill(name, tensor, slot, rowwise, columnwise), slot, amax)
            assert not isinstance(amax, tuple)
            plain, other = self._cast(name, tensor, slot, amax, rowwise or not transposed, transposed)
        else:
            if slot is None:
                plain = kernels.materialize(tensor).to(self.dtype)
            else:
                plain = self._transform(Fill(name, tensor, slot, rowwise, columnwise), slot)
            other = transpose(plain) if transposed else None
        return Copies(plain if rowwise else None, other if transposed else plain if columnwise else None)

    def _cuts_blocks(self, fill: Fill, cast: Cast, columnwise: bool) -> bool:
        """Whether this rank's part of a copy ends inside a block of fixed size."""
        layer = self.scales.identity
        axis = layer.layout.split_axes.get(fill.name)
        extent = None if axis is None else cast.block_over_tensor(columnwise)[axis]
        if axis is None or extent is None:
            return False
        by_tokens = axis == 0 and fill.name not in ("weight", "wgrad")
        if not fill.tensor.shape[axis] // (self.runs if by_tokens else 1) % extent:
            return False
        layer.notify(_NOT_WHOLE_BLOCKS.format(extent))
        return True

    def _cast_blocks(
        self, fill: Fill, cast: Cast, amax: tuple[Tensor | None, Tensor | None] | None
    ) -> Copies:
        gathered = fill.name == self.scales.identity.layout.gathered
        late_rows = fill.rowwise and self._cuts_blocks(fill, cast, False) and gathered
        late_columns = fill.columnwise and self._cuts_blocks(fill, cast, True) and gathered
        # The gradient's copies are gathered together, so one gather in high precision serves both.
        late_rows |= late_columns and fill.rowwise and fill.name == "gradient"
        rowwise, columnwise = fill.rowwise and not late_rows, fill.columnwise and not late_columns
        first = second = None
        if rowwise or columnwise:
            shares = gathered and rowwise and columnwise and cast.is_symmetric
            first, second = kernels.cast_blocks(
                fill.tensor,
                cast.dtype,
                cast.block,
                rule=cast.rule,
                rowwise=rowwise,
                columnwise=columnwise and not shares,
                transposed=not gathered,
                amax=amax,
            )
            second = first if shares else second
        late = kernels.materialize(fill.tensor) if late_rows or late_columns else None
        return Copies(late if late_rows else first, late if late_columns else second)

    def _transform(self, fill: Fill, transform: Transform) -> Operand:
        """The user's operand, laid out like the tensor."""
        name, default, columnwise = fill.name, transform.default, not fill.rowwise
        gathered = name == self.scales.identity.layout.gathered
        gatherable: list[QuantizedMatrix] = []

        def default_cast(matrix: Tensor) -> QuantizedMatrix:
            assert default is not None
            single = Fill(name, matrix, default, not columnwise, columnwise)
            amax = self._measure([single]).get((name, default))
            if default.block == PER_TENSOR:
                assert not isinstance(amax, tuple)
                copy = self._cast(name, matrix, default, amax, True, False)[0]
            else:
                assert not isinstance(amax, Tensor)
                options = {"rowwise": not columnwise, "columnwise": columnwise, "transposed": False}
                copies = kernels.cast_blocks(
                    matrix, default.dtype, default.block, rule=default.rule, amax=amax, **options
                )
                copy = copies[columnwise]
            assert copy is not None
            if not self._cuts_blocks(single, default, columnwise):
                gatherable.append(copy)
            return copy

        operand = transform.function(
            kernels.materialize(fill.tensor), None if default is None else default_cast
        )
        if isinstance(operand, Tensor):
            return operand.to(self.dtype)
        # Only our own scales are known to fit those of the other ranks.
        foreign = gathered and not any(operand is copy for copy in gatherable)
        # No FP8 GEMM takes a scale for each step of its sum.
        if foreign or (fill.columnwise and operand.block.rows == 1):
            return operand.dequantize(self.dtype)
        return operand

    def _cast(
        self, name: str, tensor: Source, cast: Cast, amax: Tensor | None, rowwise: bool, columnwise: bool
    ) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
        """Without a scale or the `amax` of all ranks, the kernel measures the tensor."""
        scale = record_amax = record_scale = None
        if cast.source == "delayed":
            direction, slot = SLOT_OF[name]
            assert self.row is not None
            state = self.row.slots[direction]
            if not cast.warm_start or self.scales.has_scale(name):
                scale = state.scale_of[slot]
                if self.measures is not None:
                    scale, amax = _measured_where(self.measures > 0, scale, tensor, cast, amax), None
            elif is_capturing() and name in self.scales.updated:
                # It has been all zeros so far, and a replay must tell by itself when that has ended.
                delayed = state.scale_of[slot]
                scale, amax = _measured_where(delayed == 1, delayed, tensor, cast, amax), None
            else:
                refuse_capture("a warm start")
            if self.records:
                record_amax = state.amax_of[slot]
                layout = self.scales.identity.layout
                # An empty tensor does not end a warm start, unless only this TP rank's part may be empty.
                if tensor.numel() or (layout.sequence_parallel and layout.mode is None):
                    self.scales.recorded.add(name)
        elif cast.source == "static" and has_fake_tensors():
            scale = torch.full((1,), cast.static_scale, dtype=torch.float32, device=tensor.device)
        elif cast.source == "static":
            scale = _static_scale(cast.static_scale, tensor.device)
        if self.memo is not None:
            if (name, cast) in self.memo:
                scale = self.memo[name, cast]
            else:
                record_scale = self.memo[name, cast] = tensor.new_empty(1, dtype=torch.float32)
        return kernels.cast(
            tensor,
            cast.dtype,
            scale=scale,
            amax=amax,
            rule=cast.rule,
            rowwise=rowwise,
            columnwise=columnwise,
            record_amax=record_amax,
            record_scale=record_scale,
        )
