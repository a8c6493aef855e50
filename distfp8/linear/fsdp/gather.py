"""Decides what FSDP2 gathers of one weight, and hands it to the layer.

FSDP2 gathers before the layer runs, so what it will ask for is a prediction. If that is wrong, the layer gets
the weight by a gather of its own, and the next prediction is better. The numbers never depend on it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8 import _compat
from distfp8.checks.compare import check_same, ranks_by_value
from distfp8.compile.compiler_state import handle_to
from distfp8.linear.call import Call
from distfp8.linear.fsdp import writes
from distfp8.linear.fsdp.batch import ShardCasts
from distfp8.linear.fsdp.measurement import Copy, Measurement
from distfp8.linear.fsdp.payload import Payload, Shard
from distfp8.linear.fsdp.placeholder import GatheredWeight
from distfp8.linear.fsdp.precomputed import PrecomputedShard
from distfp8.linear.fsdp.scaling import WeightScaling
from distfp8.linear.state import LinearState
from distfp8.memory import autograd_state
from distfp8.parallel.collectives import all_gather, gather_objects
from distfp8.parallel.distributed_tensors import plain_local
from distfp8.parallel.group_state import group_state
from distfp8.quantization.plan import Cast, Uses
from distfp8.scaling import optimizer_steps
from distfp8.scaling.caster import Caster, Operand
from distfp8.scaling.scope import this_thread
from distfp8_kernels import QuantizedMatrix

_IN_HIGH_PRECISION = "fp8_all_gather saves no bytes for a weight that {}, so it is gathered in high precision"
_ONE_RANK = "is sharded over one rank"
_OTHER_AXIS = "is not sharded along dimension 0"
_NOT_FP8 = "its layer needs in high precision, or whose gather comes outside its layer's autocast"
_NEW_SCALE = "stays gathered while its delayed scale changes"
_TWO_COPIES = "is needed in two FP8 copies after one gather (reshard_after_forward=False, or recompute)"


class _Prediction(NamedTuple):
    backward: bool
    uses: Uses


class WeightGather:
    def __init__(self, state: LinearState, group: ProcessGroup, shape: torch.Size) -> None:
        self.state, self.group, self.shape = state, group, shape
        self.scales = state.scales
        self._scaling = WeightScaling(state, group, self._shard, self._stamp)
        group_state(group).gathered_weights += 1
        # The same on all ranks, which gather their weights in one order.
        self._number = group_state(group).gathered_weights
        self._sharded: Any = None
        self._dtype, self._device = torch.float32, torch.device("cpu")
        self._loads, self._last_stamp = 0, object()
        # What layers asked for beyond the prediction: copies, or the reason why they needed more than FP8.
        self._misses: dict[_Prediction, list[Copy | str]] = {}
        # Of the last gather in a forward pass, which a gather in backward repeats.
        self._forward: tuple[Uses, Measurement | None] = (Uses(None, None), None)
        # Since a first microbatch: its scales, and the shard's bytes under them.
        self._cached: Measurement | None = None
        self._payloads: dict[tuple[Copy, ...], Payload] = {}
        self._precomputed = PrecomputedShard(state, group, self._casts, self._note_casts, self._forget_casts)
        # FSDP2's outputs. Their number is fixed by the first gather.
        self._buffers: list[Tensor | None] = []
        # The gather at hand.
        self._prediction = _Prediction(False, Uses(None, None))
        self._measurement: Measurement | None = None
        self._payload: Payload | None = None
        self._matrices: dict[Copy, QuantizedMatrix] = {}
        self._plain: Tensor | None = None
        self._reason = ""

    def clear(self, until_next_pass: bool = False) -> None:
        if until_next_pass and self._precomputed.owner is not None:
            self._precomputed.owner.postpone()
        else:
            self._loads += 1
            self._precomputed.clear()

    def _casts(self) -> ShardCasts | None:
        if self._cached is None or not self._payloads or self._is_offloaded():
            return None
        shard = Shard(plain_local(self._sharded).detach(), self.shape, self.group.rank(), self.group.size())
        return ShardCasts(shard, self._dtype, self._scaling.layout, self._cached, [*self._payloads.values()])

    def _note_casts(self) -> None:
        self._last_stamp = self._stamp()

    def _forget_casts(self) -> None:
        self._cached, self._payloads = None, {}

    def _is_offloaded(self) -> bool:
        return plain_local(self._sharded).device != self._device

    def _stamp(self) -> object:
        # The versions show writes through a `state_dict`, whose tensors are plain.
        local = plain_local(self._sharded)
        versions = [tensor._version for tensor in (self._sharded, local) if not tensor.is_inference()]
        return optimizer_steps.sharded_count(), self._loads, writes.last(local), versions, self._dtype

    def _shard(self, values: Tensor | None = None) -> Shard:
        values = (plain_local(self._sharded) if values is None else values).detach()
        values = values.to(self._device, non_blocking=True).to(self._dtype)
        return Shard(values, self.shape, self.group.rank(), self.group.size())

    def send(self, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        self._sharded, self._dtype, self._device = self.state.parameter(), dtype, values.device
        self._precomputed.before_gather(self._sharded)
        if (stamp := self._stamp()) != self._last_stamp:
            self._last_stamp = stamp
            self._precomputed.clear()
            self.state.weight_cache.clear()
        backward = autograd_state.in_backward()
        scope = this_thread.scope.for_layer(self.state.own_scope)
        uses = self._forward[0] if backward else scope.plan(self.state.identity).uses["weight"]
        if not self._buffers and self.group.size() > 1:
            settings = {
                "recipe": scope.describe(self.state.identity),
                "weight": f"{tuple(self.shape)} of {dtype}",
            }
            check_same(settings, f"{self.state.identity.name}: the FSDP ranks", self.group, values.device)
        self._prediction = _Prediction(backward, uses)
        copies, self._reason = self._choose(values)
        self._measurement = self._payload = None
        if copies:
            self._measurement = self._forward[1] if backward else self._measure(uses, values)
        if not backward:
            self._forward = uses, self._measurement
        if self._measurement is None:
            shard = self._shard(values)
            return self._fitted(shard.padded(shard.values), None, room_for_scales=self._reason == _NOT_FP8)
        is_kept = self._measurement is self._cached and not (
            copies[0].columnwise and self._precomputed.has_one_copy
        )
        cached = self._payloads if is_kept else {}
        payload = cached.get(copies) or Payload(self._shard(values), copies, self._measurement)
        self._payload = cached[copies] = payload
        return self._fitted(payload.data, payload.scales, room_for_scales=False)

    def _choose(self, values: Tensor) -> tuple[tuple[Copy, ...], str]:
        """The copies to gather, or why there are none."""
        backward, uses = self._prediction
        slot, misses = uses[backward], self._misses.get(self._prediction, [])
        reasons = [miss for miss in misses if isinstance(miss, str)]
        if self.group.size() == 1:
            return (), _ONE_RANK
        if values.shape[1] != self.shape[1]:
            return (), _OTHER_AXIS
        if reasons or not isinstance(slot, Cast):
            return (), reasons[0] if reasons else _NOT_FP8
        copies = (Copy.of(slot, backward), *(miss for miss in misses if isinstance(miss, Copy)))
        return (copies, "") if len(copies) < self._dtype.itemsize else ((), _TWO_COPIES)

    def _measure(self, uses: Uses, values: Tensor) -> Measurement:
        # A scale that covers part of one rank's rows travels with them. All others are agreed on first.
        shard, has_room = Shard(values, self.shape, 0, self.group.size()), len(self._buffers) != 1
        shared = tuple(
            copy
            for copy in _copies(uses)
            if copy.cast.source != "static" and not (has_room and shard.has_whole_blocks(copy.cast.block))
        )
        if self._cached is not None and uses == self._forward[0]:
            return self._cached
        self._precomputed.clear()
        return self._scaling.current(shared, values, self._is_offloaded())

    def _fitted(self, data: Tensor, scales: Tensor | None, room_for_scales: bool) -> tuple[Tensor, ...]:
        """The inputs of the gather. FSDP2 sizes its outputs once, so later changes are ours to make."""
        ranks = self.group.size()
        if not self._buffers:
            two = scales is not None or (room_for_scales and not self.shape[0] % ranks)
            self._buffers = [None] * (1 + two)
        inputs: tuple[Tensor, ...] = (data,)
        if len(self._buffers) == 2:
            inputs = data, data.new_zeros(16, dtype=torch.uint8) if scales is None else scales
        for tensor, buffer in zip(inputs, self._buffers, strict=True):
            if buffer is not None and (buffer.dtype, len(buffer)) != (tensor.dtype, ranks * tensor.numel()):
                with torch.inference_mode(False):
                    buffer.data = torch.empty(
                        ranks * tensor.numel(), dtype=tensor.dtype, device=tensor.device
                    )
                # FSDP2 allocates it on the stream that will use it.
                buffer.untyped_storage().resize_(0)
        return inputs

    def receive(self, outputs: tuple[Tensor, ...]) -> None:
        self._buffers = [
            _compat.base_of_view(output) if known is None else known
            for output, known in zip(outputs, self._buffers, strict=True)
        ]
        if self._payload is None:
            self._matrices, self._plain = {}, outputs[0].view(-1)[: self.shape.numel()].view(self.shape)
        else:
            self._matrices, self._plain = self._payload.operands(outputs), None

    def placeholder(self, dtype: torch.dtype) -> Tensor:
        return GatheredWeight(handle_to(self, self._device, dtype), self.shape)

    def whole(self) -> Tensor:
        if self._plain is not None:
            return self._plain
        self._check_same_layer()
        shard = self._shard()
        return all_gather(shard.padded(shard.values), self.group).wait()[: self.shape[0]]

    def _check_same_layer(self) -> None:
        """Shards of different weights would make a whole that looks sound. This waits for the device."""
        numbers, names = zip(
            *gather_objects((self._number, self.state.identity.name), self.group, self._device), strict=True
        )
        if len(set(numbers)) > 1:
            found = ranks_by_value(dist.get_process_group_ranks(self.group), list(names))
            raise RuntimeError(f"with fp8_all_gather, all ranks must run the same layers, unlike {found}")

    def operand(self, call: Call, caster: Caster, columnwise: bool) -> Operand | None:
        payload, self._payload = self._payload, None
        slot, measurement = call.plan.uses["weight"][columnwise], self._measurement
        if measurement is None:
            if call.training and self._reason:
                self.state.identity.notify(_IN_HIGH_PRECISION.format(self._reason))
            return None
        if "weight" in (call.watchers or ()) or self._scaling.layout is not self.state.identity.layout:
            return None
        copy = Copy.of(slot, columnwise) if isinstance(slot, Cast) and call.recasts_weight else None
        if copy is None or copy not in self._matrices:
            self._note_miss(
                call, copy if copy is not None and copy in _copies(self._prediction.uses) else _NOT_FP8
            )
            return None
        is_original = not (columnwise or call.is_replay)
        if copy.cast.source == "delayed" and not self._has_scale_of(call, is_original):
            return None
        if is_original:
            self._note_use(call, caster, copy, measurement, payload)
        return kernels.transpose(self._matrices[copy]) if columnwise else self._matrices[copy]

    def _has_scale_of(self, call: Call, is_original: bool) -> bool:
        measurement = self._measurement
        assert measurement is not None
        if not is_original:
            fits, will_recur = measurement is call.supplied_under, call.supplied_under is not None
        else:
            is_first = self._precomputed.is_first_microbatch(call)
            reused = is_first is False and measurement is self._cached
            fits, will_recur = reused or measurement.epoch is call.epoch, measurement is not self._cached
            if not fits and is_first and call.training:
                self._precomputed.clear()
        if not fits and will_recur:
            self._note_miss(call, _NEW_SCALE)
        return fits

    def _note_use(
        self, call: Call, caster: Caster, copy: Copy, measurement: Measurement, payload: Payload | None
    ) -> None:
        """Leaves the traces that casting the whole weight here would."""
        call.supplied_under = measurement
        if copy in measurement.scale and call.saved_scales is not None:
            call.saved_scales["weight", copy.cast] = measurement.scale[copy]
        is_first = self._precomputed.is_first_microbatch(call)
        if copy.cast.source == "delayed" and not (is_first is False and measurement is self._cached):
            caster.record("weight", measurement.amax[copy])
        if is_first is not None and call.training:
            if measurement is not self._cached:
                self._cached = measurement
                self._payloads = {} if payload is None else {tuple(self._matrices): payload}
            self._precomputed.note_training(measurement.amax[copy] if copy.cast.source == "delayed" else None)

    def _note_miss(self, call: Call, miss: Copy | str) -> None:
        misses = self._misses.setdefault(self._prediction, [])
        if call.training and miss not in misses:
            misses.append(miss)


def _copies(uses: Uses) -> tuple[Copy, ...]:
    copies = (
        Copy.of(slot, bool(columnwise)) for columnwise, slot in enumerate(uses) if isinstance(slot, Cast)
    )
    return tuple(dict.fromkeys(copies))
