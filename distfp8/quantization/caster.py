"""Fills a plan's slots: finds each scale, and makes each copy of a tensor once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_reduce_max
from distfp8.quantization.delayed import LayerScales, Row
from distfp8.quantization.plan import Cast, Reach, Slot, Transform, Uses
from distfp8.quantization.scale_bank import SLOT_OF
from distfp8_kernels import Fp8Matrix

# What a GEMM takes, contraction axis last.
Operand = Tensor | Fp8Matrix
# The scale with which a forward pass cast each tensor.
ScaleMemo = dict[tuple[str, Cast], Tensor]


def transpose(operand: Operand) -> Operand:
    return operand.t() if isinstance(operand, Tensor) else kernels.transpose(operand)


class Copies(NamedTuple):
    """A tensor's operands for its two GEMMs; None where a GEMM will not run.

    `columnwise` is transposed, except for the gathered tensor, which is transposed after the gather.
    """

    rowwise: Operand | None
    columnwise: Operand | None


class Request(NamedTuple):
    name: str
    tensor: Tensor
    uses: Uses
    rowwise: bool
    columnwise: bool

    def slots(self) -> list[Slot]:
        """The distinct slots to fill."""
        first, second = self.uses
        if self.rowwise and self.columnwise:
            return [first] if first == second else [first, second]
        return [first] if self.rowwise else [second] if self.columnwise else []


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

    def prepare(self, *requests: Request) -> list[Copies]:
        wanted = [(request, request.slots()) for request in requests]
        measured = self._measure(wanted)
        prepared = []
        for request, slots in wanted:
            if len(slots) == 2:
                rowwise = self._fill(request, slots[0], measured, True, False).rowwise
                prepared.append(
                    Copies(rowwise, self._fill(request, slots[1], measured, False, True).columnwise)
                )
            elif slots:
                prepared.append(self._fill(request, slots[0], measured, request.rowwise, request.columnwise))
            else:
                prepared.append(Copies(None, None))
        return prepared

    def rounded(self, name: str, result: Tensor, slot: Slot) -> Tensor:
        """A GEMM's result after its slot, in high precision again."""
        if slot is None:
            return result
        copy = self._replace(dtype=result.dtype).prepare(Request(name, result, Uses(slot, None), True, False))
        operand = copy[0].rowwise
        assert operand is not None
        return operand if isinstance(operand, Tensor) else operand.dequantize(result.dtype)

    def _measure(self, wanted: list[tuple[Request, list[Slot]]]) -> dict[tuple[str, Cast], Tensor]:
        """The amax for each cast that takes its scale from the tensor. They share their collectives."""
        batches: dict[tuple[ProcessGroup, ...], list[tuple[Request, Cast]]] = {}
        for request, slots in wanted:
            for cast in slots:
                if isinstance(cast, Cast) and self._is_measured(request.name, cast):
                    batches.setdefault(self._groups(request.name, cast), []).append((request, cast))
        measured: dict[tuple[str, Cast], Tensor] = {}
        for groups, batch in batches.items():
            if not groups:
                measured |= {(request.name, cast): kernels.amax(request.tensor) for request, cast in batch}
                continue
            parts = batch[0][0].tensor.new_empty((len(batch), kernels.AMAX_PARTS), dtype=torch.float32)
            for position, (request, cast) in enumerate(batch):
                measured[request.name, cast] = kernels.amax(request.tensor, out=parts[position])
            for group in groups:
                all_reduce_max(parts, group)
        return measured

    def _is_measured(self, name: str, cast: Cast) -> bool:
        if self.memo and (name, cast) in self.memo:
            return False
        return cast.source == "current" or (cast.warm_start and name not in self.scales.scaled)

    def _groups(self, name: str, cast: Cast) -> tuple[ProcessGroup, ...]:
        layout = self.scales.identity.layout
        # Evaluation stays out of the amax group, whose ranks may have different numbers of batches.
        wide = self.amax_group if cast.reach == Reach.GROUP and self.records else None
        spans_tp = name == layout.gathered or (cast.reach >= Reach.TP and name in layout.split_axes)
        narrow = layout.group if spans_tp and not layout.lies_within(wide) else None
        return tuple(group for group in (narrow, wide) if group is not None)

    def _fill(
        self,
        request: Request,
        slot: Slot,
        measured: dict[tuple[str, Cast], Tensor],
        rowwise: bool,
        columnwise: bool,
    ) -> Copies:
        name, tensor = request.name, request.tensor
        transposed = columnwise and name != self.scales.identity.layout.gathered
        plain: Operand | None
        other: Operand | None
        if isinstance(slot, Cast):
            amax = measured.get((name, slot)) if measured else None
            plain, other = self._cast(name, tensor, slot, amax, rowwise or not transposed, transposed)
        else:
            plain = tensor.to(self.dtype) if slot is None else self._transform(name, tensor, slot)
            other = transpose(plain) if transposed else None
        return Copies(plain if rowwise else None, other if transposed else plain if columnwise else None)

    def _transform(self, name: str, tensor: Tensor, transform: Transform) -> Operand:
        made: list[Fp8Matrix] = []

        def default_cast(matrix: Tensor) -> Fp8Matrix:
            copy = self.prepare(Request(name, matrix, Uses(transform.default, None), True, False))[0].rowwise
            assert isinstance(copy, Fp8Matrix)
            made.append(copy)
            return copy

        operand = transform.function(tensor, None if transform.default is None else default_cast)
        if isinstance(operand, Tensor):
            return operand.to(self.dtype)
        # Only our own scales are known to be the same on all ranks.
        if name == self.scales.identity.layout.gathered and not any(operand is copy for copy in made):
            return operand.dequantize(self.dtype)
        return operand

    def _cast(
        self, name: str, tensor: Tensor, cast: Cast, amax: Tensor | None, rowwise: bool, columnwise: bool
    ) -> tuple[Fp8Matrix | None, Fp8Matrix | None]:
        scale = record_amax = record_scale = None
        if cast.source == "delayed":
            direction, slot = SLOT_OF[name]
            assert self.row is not None
            state = self.row.slots[direction]
            scale = state.scale_of[slot] if amax is None else None
            if self.records:
                record_amax = state.amax_of[slot]
                layout = self.scales.identity.layout
                # An empty tensor does not end a warm start, unless only this TP rank's part may be empty.
                if tensor.numel() or (layout.sequence_parallel and layout.mode is None):
                    self.scales.recorded.add(name)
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
