"""The FP8 shards that the optimizer's step casts, all at once, for the next step's gathers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Self

from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.linear.call import Call
from distfp8.linear.fsdp.batch import ShardBatch, ShardCasts
from distfp8.linear.state import LinearState
from distfp8.linear.weights.precompute import Precompute, owner_of, scales_version, weight_scale
from distfp8.scaling.delayed.state import Row


class PrecomputedShard:
    """One gather's. `casts` gives what that has cached, and the other two tell it of a new cast or none."""

    def __init__(
        self,
        state: LinearState,
        group: ProcessGroup,
        casts: Callable[[], ShardCasts | None],
        note_casts: Callable[[], None],
        forget_casts: Callable[[], None],
    ) -> None:
        self.scales, self.group = state.scales, group
        self._casts, self._note_casts, self._forget_casts = casts, note_casts, forget_casts
        self.owner: Precompute | None = None
        self.parameter, self.idle_steps, self.has_one_copy = 0, 0, False
        self._is_delayed = False
        # From a step's cast until its first use in training, with the version of the delayed scale.
        self._is_unused, self._version = False, object()

    def clear(self) -> None:
        self._is_unused = False
        self._forget_casts()
        if self.owner is not None:
            self.owner.remove(self)

    def before_gather(self, sharded: Tensor) -> None:
        owner = owner_of(sharded) if sharded.requires_grad else None
        if owner is not None and owner.is_outdated:
            owner.refresh()
        if owner is not self.owner or (self._is_unused and self._version != scales_version(self.row())):
            self.clear()
        self.owner, self.parameter = owner, id(sharded)
        self.has_one_copy = owner is not None and owner.keeps_one_copy[self.parameter]

    def is_first_microbatch(self, call: Call) -> bool | None:
        """The call's flag, as the optimizer's casts change it."""
        if self._is_unused:
            return False
        return bool(call.is_first_microbatch) if self.owner and call.training else call.is_first_microbatch

    def note_training(self, delayed_amax: Tensor | None) -> None:
        if self._is_unused and delayed_amax is not None:
            self.scales.record_weight(delayed_amax)
        self._is_unused, self._is_delayed, self.idle_steps = False, delayed_amax is not None, 0
        if self.owner is not None:
            self.owner.add(self)

    def is_made_from(self, parameter: Tensor) -> bool:
        return True  # It reads the shard anew.

    def row(self) -> Row | None:
        return self.scales.home if self._is_delayed else None

    def memory(self) -> object:
        casts = self._casts()
        return casts and (casts.shard.values.data_ptr(), casts.dtype, casts.measurement, casts.payloads)

    def batch_key(self) -> Hashable | None:
        casts = self._casts()
        if casts is None:
            return None
        if any(copy.cast.warm_start for copy in casts.measurement.amax) and not self.scales.has_scale(
            "weight"
        ):
            return None
        return self.group, casts.layout.group, casts.shard.values.device

    @classmethod
    def batch(cls, members: Sequence[Self]) -> Callable[[], None]:
        shards = [casts._replace(scale=weight_scale(m.row())) for m in members if (casts := m._casts())]
        batch = ShardBatch(shards, members[0].group)

        def run() -> None:
            batch.run()
            for member in members:
                member._is_unused, member._version = True, scales_version(member.row())
                member._note_casts()

        return run
