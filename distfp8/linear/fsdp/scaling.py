"""Keeps the measurement of one sharded weight up to date."""

from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from distfp8.capture import refuse_capture
from distfp8.linear.fsdp.measurement import Copy, Measured, Measurement, Piece, bucket_for, sizes_of
from distfp8.linear.fsdp.payload import Shard
from distfp8.linear.state import LinearState
from distfp8.quantization.plan import Cast
from distfp8.scaling import optimizer_steps
from distfp8.scaling.scope import this_thread
from distfp8_kernels import AMAX_PARTS, FP8_MAX, reference


class WeightScaling:
    def __init__(
        self,
        state: LinearState,
        group: ProcessGroup,
        shard: Callable[[torch.Tensor | None], Shard],
        stamp: Callable[[], object],
    ) -> None:
        self.state, self.group, self._shard, self._stamp = state, group, shard, stamp
        self._copies: tuple[Copy, ...] = ()
        self.layout = state.identity.layout
        self._latest: Measurement | None = None

    def _epoch(self) -> object:
        delayed = any(copy.cast.source == "delayed" for copy in self._copies)
        return this_thread.scope.for_layer(self.state.own_scope).epoch if delayed else None

    def current(self, copies: tuple[Copy, ...], values: torch.Tensor, is_offloaded: bool) -> Measurement:
        """Collective if the weight or its delayed scale has changed, for all weights at once.

        An offloaded weight is measured by itself, from the `values` that FSDP2 has just uploaded: a small
        collective costs less than a second upload.
        """
        refuse_capture("fp8_all_gather", "Gather the weights in high precision.")
        if optimizer_steps.captured:
            raise RuntimeError("fp8_all_gather cannot see the replays of an optimizer step in a CUDA graph")
        layout, key = self.state.identity.layout, self.state.identity.serial
        is_new = copies != self._copies or layout is not self.layout
        self._copies, self.layout = copies, layout
        if not copies:
            return Measurement(self._stamp(), None)
        bucket, latest = bucket_for(self.group, layout.group, values.device), self._latest
        is_stale = latest is None or latest.stamp != self._stamp() or latest.epoch is not self._epoch()
        if is_new or latest is None or (is_stale if is_offloaded else not bucket.note_gather(key)):
            bucket.reduce_alone(key, self, self._measure(self._shard(values)), joins=not is_offloaded)
        elif is_stale:
            bucket.measure_all()
        assert self._latest is not None
        return self._latest

    def measure_again(self, sizes: list[tuple[int, bool]]) -> Measured | None:
        measured = self._measure(self._shard(None))
        return measured if sizes == sizes_of(measured) else None

    def _measure(self, shard: Shard) -> Measured:
        pieces = []
        for copy in self._copies:
            values = shard.amax(copy)
            if copy.cast.source == "delayed":
                values = torch.cat([values, self._delayed_scale(copy.cast, values)])
            pieces.append(Piece(copy, values, copy.spans_tp(self.layout)))
        return Measurement(self._stamp(), self._epoch()), pieces

    def _delayed_scale(self, cast: Cast, like: torch.Tensor) -> torch.Tensor:
        """It travels too, since bytes under different scales must never meet. 0 asks for a warm start."""
        scales = self.state.scales
        if cast.warm_start and not scales.has_scale("weight"):
            return like.new_zeros(1)
        if scales.home is None:
            return like.new_ones(1)
        return scales.home.scale_and_amax("weight")[0].to(like.device)

    def accept(self, measurement: Measurement) -> None:
        for copy, values in measurement.amax.items():
            cast = copy.cast
            if cast.source == "delayed":
                amax, scale = values.split([AMAX_PARTS, 1])
                if cast.warm_start and not self.state.scales.has_scale("weight"):
                    first = reference.scale_from_amax(
                        amax.amax(0, keepdim=True), FP8_MAX[cast.dtype], cast.rule
                    )
                    scale = torch.where(scale > 0, scale, first)
                measurement.amax[copy], measurement.scale[copy] = amax, scale
        self._latest = measurement
