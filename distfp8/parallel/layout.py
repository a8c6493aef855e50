"""How the six tensors of a linear layer are spread over its tensor-parallel group."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

_Splits = dict[str | None, dict[str, int | None]]
_SPLIT_BY_FEATURES: _Splits = {
    None: {},
    "column": {"weight": 0, "wgrad": 0, "output": 1, "gradient": 1},
    "row": {"weight": 1, "wgrad": 1, "activation": 1, "dgrad": 1},
}
_SPLIT_BY_TOKENS: _Splits = {
    # This wgrad is a partial sum until `reduce_sequence_parallel_grads`.
    None: {"activation": 0, "output": 0, "gradient": 0, "dgrad": 0, "wgrad": None},
    "column": {"activation": 0, "dgrad": 0},
    "row": {"output": 0, "gradient": 0},
}
_GATHERED = {None: None, "column": "activation", "row": "gradient"}
_PARTIAL = {None: None, "column": "dgrad", "row": "output"}


def checked_group(group: object, argument: str) -> ProcessGroup | None:
    """`group`, or None if there is nobody in it to talk to."""
    if group is None:
        return None
    if isinstance(group, ProcessGroup):
        return group if group.size() > 1 else None
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of its {argument}")
    raise TypeError(f"{argument} must be a ProcessGroup (of a mesh: get_group()), not {type(group).__name__}")


def ranks_of(group: ProcessGroup | None) -> tuple[int, ...]:
    """Compare groups by this. A DTensor may come back from an operation with an equal mesh's groups."""
    return () if group is None else tuple(dist.get_process_group_ranks(group))


class Layout:
    """Immutable. With one rank, every mode is the plain layer.

    Unless it `communicates`, its caller gathers the tokens and sums the partial results.
    """

    def __init__(
        self,
        mode: str | None,
        sequence_parallel: bool,
        group: ProcessGroup | None,
        sequence_dim: int = 0,
        communicates: bool = True,
    ) -> None:
        self.group, self.sequence_dim = group, sequence_dim
        self.size = 1 if group is None else group.size()
        self.rank = 0 if group is None else group.rank()
        self.mode = None if group is None else mode
        self.sequence_parallel = sequence_parallel and group is not None and communicates
        by_tokens = _SPLIT_BY_TOKENS[self.mode] if self.sequence_parallel else {}
        # Ranks hold different parts of these matrices, split along this axis, and replicas of the others.
        self.split_axes = _SPLIT_BY_FEATURES[self.mode] | by_tokens
        # The operand that is all-gathered before its GEMMs, and the result that is summed after its own.
        self.gathered = _GATHERED[self.mode] if self.sequence_parallel else None
        self.partial = _PARTIAL[self.mode]
        if self.partial is not None and not communicates:
            self.split_axes[self.partial], self.partial = None, None
        # Whether a forward pass read it from a DTensor weight.
        self.inferred = False
        self._within: dict[ProcessGroup, bool] = {}

    @property
    def returns_partial_sum(self) -> bool:
        return self.mode == "row" and self.partial is None

    def __deepcopy__(self, memo: dict[int, object]) -> "Layout":
        return self

    def lies_within(self, other: ProcessGroup | None) -> bool:
        """Whether a reduction over `other` already takes in all tensor-parallel ranks."""
        if self.group is None or other is None:
            return self.group is None
        if other not in self._within:
            self._within[other] = set(ranks_of(self.group)) <= set(ranks_of(other))
        return self._within[other]

    def sends_tokens(self, training: bool) -> bool:
        """Whether the size of some collective follows the number of tokens."""
        return self.gathered is not None or self.partial == "output" or (training and self.mode is not None)

    def runs(self, shape: Sequence[int]) -> int:
        """In how many separate runs of tokens a rank holds its share of an input of `shape`."""
        return max(math.prod(shape[: self.sequence_dim]), 1) if self.sequence_parallel else 1

    def output_rows(self, rows: int) -> int:
        if self.gathered is None:
            return rows
        return rows * self.size if self.gathered == "activation" else rows // self.size

    def output_shape(self, shape: Sequence[int], features: int) -> list[int]:
        result = [*shape[:-1], features]
        if self.gathered == "activation":
            result[self.sequence_dim] *= self.size
        elif self.gathered == "gradient":
            result[self.sequence_dim] //= self.size
        return result


class Experts(NamedTuple):
    """The `local` experts that a rank holds. Each of `ep_size` expert-parallel ranks holds as many."""

    local: int
    ep_rank: int = 0
    ep_size: int = 1

    @property
    def indices(self) -> range:
        """Among the experts of all ranks."""
        return range(self.ep_rank * self.local, (self.ep_rank + 1) * self.local)
