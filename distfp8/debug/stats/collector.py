"""Measures this rank's tensors during a step. Nothing here waits for the device."""

import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.config_files import printable
from distfp8.debug.expert_names import COUNT, TOKENS
from distfp8.debug.observed_tensor import LayerPass, ObservedTensor, Recast
from distfp8.debug.stats.block_range import block_range
from distfp8.debug.stats.shard_cast import ShardCast, share_amax
from distfp8.debug.stats.stat_names import COLUMNS, Source, Stat
from distfp8.debug.stats.what_if import described_copy
from distfp8.quantization.tensor import as_matrix
from distfp8_kernels import statistics_buffer

_POOL_ROWS = 1024
# A what-if cast whose scales span ranks needs the amax of all shards. Copies wait, up to this many bytes,
# to share one collective.
_WAITING_BYTES = 2**28
# All ranks must reach that limit together, so a part whose size may differ between them counts as this.
_NOMINAL_BYTES = 2**23
_NO_COPY = "FP8 statistics leave out the tensors that stay in high precision, and copies that no GEMM needs"


class Turn(NamedTuple):
    """When a tensor was watched. Ranks agree on it, whichever of their experts have tokens."""

    microbatch: int = 0
    position: int = 0


class Measurement(NamedTuple):
    """One accumulator, and what to log from it."""

    layer: str
    tensor: str
    source: Source
    step: int
    expert: int | None
    row: int
    # A bit for each of `COLUMNS` that is wanted.
    columns: int
    # Its ranks hold equal parts of a tensor that is sharded, and else replicas.
    tp_group: ProcessGroup | None
    sharded: bool
    in_evaluation: bool
    turn: Turn


# A matrix, a cast of it that needs the other ranks' amax, and the accumulator for the result.
_Waiting = tuple[Tensor, ShardCast, Tensor]


class Collector:
    def __init__(self) -> None:
        self.measurements: list[Measurement] = []
        self._pools: list[Tensor] = []
        self._free: dict[torch.device, list[int]] = {}
        self._waiting: dict[ProcessGroup, list[_Waiting]] = {}
        self._waiting_bytes: Counter[ProcessGroup] = Counter()
        self._turn = Turn()
        self._turns_taken: Counter[tuple[str, str]] = Counter()

    def _new_accumulator(self, device: torch.device) -> tuple[int, Tensor]:
        if not self._free.get(device):
            first = len(self._pools) * _POOL_ROWS
            with torch.inference_mode(False):
                self._pools.append(statistics_buffer.blank(_POOL_ROWS, device))
            self._free[device] = list(reversed(range(first, first + _POOL_ROWS)))
        row = self._free[device].pop()
        return row, self._pools[row // _POOL_ROWS][row % _POOL_ROWS]

    def begin_turn(self, observed: ObservedTensor) -> None:
        """Once for a layer's tensor, however many experts it has."""
        key = observed.layer, observed.name
        self._turn = Turn(self._turns_taken[key], self._turn.position + 1)
        self._turns_taken[key] += 1

    def count_tokens(self, this_pass: LayerPass, counts: dict[int, int], device: torch.device) -> None:
        """TP ranks have the same tokens, and so count as replicas."""
        layer, columns = this_pass.layer, 1 << COLUMNS.index(COUNT)
        for expert, count in counts.items():
            row, accumulator = self._new_accumulator(device)
            accumulator[statistics_buffer.COUNT].fill_(count)
            place = (layer.name, TOKENS, Source(TOKENS), this_pass.step, expert)
            self.measurements.append(
                Measurement(
                    *place, row, columns, layer.layout.group, False, not this_pass.training, self._turn
                )
            )

    def observe(self, observed: ObservedTensor, stats: list[Stat]) -> None:
        matrix = as_matrix(observed.tensor)
        if stats and matrix.dtype not in kernels.HIGH_PRECISION_DTYPES:
            matrix = matrix.float()
        wanted: dict[Source, int] = {}
        for source, column in stats:
            wanted[source] = wanted.get(source, 0) | 1 << COLUMNS.index(column)
        # Names that differ only in their prefix or suffix often mean the same bytes.
        fp8_rows: dict[object, int] = {}
        spanning: list[tuple[ShardCast, Tensor]] = []
        for source, columns in wanted.items():
            if source.kind == "fp8":
                # Also when empty: the other ranks wait for its amax in a what-if cast.
                row = self._observe_fp8(observed, matrix, source, fp8_rows, spanning)
            else:
                row = self._observe_values(observed, matrix, source) if matrix.numel() else None
            if row is not None and matrix.numel():
                place = (observed.layer, observed.name, source, observed.step, observed.expert)
                layout = (observed.tp_group, observed.sharded)
                self.measurements.append(
                    Measurement(*place, row, columns, *layout, observed.in_evaluation, self._turn)
                )
        if spanning:
            self._wait(observed, matrix.clone(), spanning)

    def _observe_values(self, observed: ObservedTensor, matrix: Tensor, source: Source) -> int:
        row, counts = self._new_accumulator(matrix.device)
        if not source.blocks:
            kernels.statistics(matrix, counts)
            return row
        axis = observed.split_axis
        if axis is not None and any(observed.run_length(matrix) % shape[axis] for shape in source.blocks):
            warnings.warn(
                f"{printable(observed.layer)}: a rank's part of the {observed.name} is not made of "
                f"whole blocks of {max(source.blocks[0])}, so its blockwise range depends on the "
                "tensor-parallel size",
                stacklevel=2,
            )
        counts[statistics_buffer.COUNT].fill_(matrix.numel())
        counts[statistics_buffer.BLOCK_RANGE] = block_range(matrix, source.blocks)
        return row

    def _observe_fp8(
        self,
        observed: ObservedTensor,
        matrix: Tensor,
        source: Source,
        rows: dict[object, int],
        spanning: list[tuple[ShardCast, Tensor]],
    ) -> int | None:
        """Adds to `spanning` a cast that needs the other ranks' amax."""
        copy = described_copy(observed, source)
        if copy is None:
            warnings.warn(_NO_COPY, stacklevel=2)
            return None
        key = copy if isinstance(copy, Recast) else id(copy)
        if key not in rows:
            rows[key], counts = self._new_accumulator(matrix.device)
            if not isinstance(copy, Recast):
                kernels.fp8_statistics(matrix, copy, counts)
            elif (cast := ShardCast(observed, matrix, copy)).group is None:
                kernels.fp8_statistics(matrix, cast.finish(matrix), counts)
            else:
                spanning.append((cast, counts))
        return rows[key]

    def _wait(self, observed: ObservedTensor, matrix: Tensor, casts: list[tuple[ShardCast, Tensor]]) -> None:
        group = observed.tp_group
        assert group is not None
        self._waiting.setdefault(group, []).extend((matrix, cast, counts) for cast, counts in casts)
        self._waiting_bytes[group] += matrix.nbytes if observed.has_equal_parts() else _NOMINAL_BYTES
        if self._waiting_bytes[group] >= _WAITING_BYTES:
            self._measure_waiting(group)

    def _measure_waiting(self, group: ProcessGroup) -> None:
        waiting = self._waiting.pop(group)
        del self._waiting_bytes[group]
        share_amax([cast for _, cast, _ in waiting], group)
        for matrix, cast, counts in waiting:
            kernels.fp8_statistics(matrix, cast.finish(matrix), counts)

    def end_step(self) -> None:
        self._turns_taken.clear()

    def drop_evaluation(self) -> None:
        self.measurements = [each for each in self.measurements if not each.in_evaluation]
        self._turns_taken.clear()

    @property
    def device(self) -> torch.device:
        return self._pools[0].device if self._pools else torch.device("cpu")

    def accumulators(self, device: torch.device) -> Tensor:
        """All accumulators, by row. Collective over the TP groups for which a what-if cast waits."""
        for group in list(self._waiting):
            self._measure_waiting(group)
        return torch.cat([pool.to(device) for pool in self._pools] or [statistics_buffer.blank(0, device)])
