"""`GroupedLinear` with Megatron's constructor, and with the checkpoints of its `SequentialMLP`."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

from distfp8.linear.function import linear
from distfp8.linear.state import Counts
from distfp8.linear.steps import LinearStep
from distfp8.megatron.layers import SPLIT_AXES, Adapter
from distfp8.nn.grouped_linear import GroupedLinear
from distfp8.nn.tensor_parallel import initialize, skip_init
from distfp8.scaling.delayed import stored_scales

# For each axis in front of a tensor's own: (axis, this rank's index, size).
Offsets = tuple[tuple[int, int, int], ...]


class ExpertLinear(Adapter, GroupedLinear):
    """fc1 or fc2 of all local experts. fc1 adds its bias, and fc2 leaves that to its caller."""

    # Megatron's MLP calls a layer with the tokens alone.
    counts: Counts | None = None

    def __init__(
        self, *sizes: int, mode: str, experts: int, groups: Any, config: Any, **options: Any
    ) -> None:
        grouped = {
            "num_gemms": experts,
            "ep_group": groups.ep,
            "single_grouped_weight": True,
            "single_grouped_bias": True,
        }
        for name in ("is_expert", "gather_output", "input_is_parallel"):
            options.pop(name, None)
        super().__init__(mode, *sizes, config=config, base_options=grouped, **options)
        self._replicas = groups.expt_dp
        for parameter in self.parameters():
            # Else the gradient would be summed over ranks that hold other parts of the experts.
            vars(parameter)["allreduce"] = groups.ep.size() == 1 and self.tp_size == groups.tp.size()

    def _initial_experts(self, like: Tensor) -> list[Tensor]:
        if self.init_method is skip_init:
            return list(like)
        if self.config.use_cpu_initialization:
            return super()._initial_experts(like)
        shards = list(torch.empty_like(like))
        with tensor_parallel.get_cuda_rng_tracker().fork(
            tensor_parallel.get_expert_parallel_rng_tracker_name()
        ):
            for shard in shards:
                initialize(shard, self.init_method)
        return shards

    def _step(self, index: int, with_bias: bool, is_first_microbatch: bool | None) -> LinearStep:
        return super()._step(index, with_bias, is_first_microbatch)._replace(counts=self.counts)

    def forward(self, tokens: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        step = self._step(0, self.parallel_mode == "column", self._take_first_microbatch())
        return linear(self._as_input(tokens), step), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """`prefix` ends with `linear_fc1.` or `linear_fc2.`."""
        singleton = (metadata or {}).get("singleton_local_shards", False)
        owner, _, name = prefix.removesuffix(".").rpartition("linear_fc")
        key, state = f"{owner}experts.linear_fc{name}.", self.state_dict(keep_vars=True)
        replica, records = (
            (0, self._group.rank(), self._replicas.rank()),
            state.pop("_extra_state").chunk(self.num_gemms),
        )
        scales = [
            make_sharded_object_for_checkpoint(
                record.clone(), *self._place(key + "_extra_state", index, sharded_offsets, singleton), replica
            )
            for index, record in zip(self._experts.indices, records, strict=True)
        ]
        tensors = {
            prefix + kind: self._factory(key, kind, value, sharded_offsets, singleton)
            for kind, value in state.items()
        }
        return tensors | {prefix + "_extra_state": scales}

    def _place(self, key: str, expert: int, offsets: Offsets, singleton: bool) -> tuple[str, Offsets]:
        """An expert is a part of one stored tensor, or with `singleton` has a key of its own."""
        if singleton:
            return f".{expert}.linear_fc".join(key.rsplit(".linear_fc", 1)), offsets
        return key, (*offsets, (len(offsets), expert, self.num_gemms * self._experts.ep_size))

    def _factory(self, key: str, kind: str, stacked: Tensor, offsets: Offsets, singleton: bool) -> Any:
        """The optimizer calls it too, with its state for `stacked` and under another key."""
        axis, sections = SPLIT_AXES[self.parallel_mode].get(kind), len(self._gemms[0].sections) or 1
        rank, ranks = self._group.rank(), self._group.size()

        def split(key: str, whole: Tensor, replica: Any, flattened_range: None) -> list[ShardedTensor]:
            parts = []
            for expert, values in zip(self._experts.indices, whole.detach(), strict=True):
                name, outer = self._place(key, expert, offsets, singleton)
                # The gate of all TP ranks comes first, and then their linear halves.
                for section, part in enumerate(values.chunk(sections)):
                    is_apart = singleton and sections > 1
                    share = (rank, ranks) if is_apart else (section * ranks + rank, sections * ranks)
                    inner = () if axis is None else ((len(outer) + axis, *share),)
                    suffix = f"_{'wv'[section]}" if is_apart else ""
                    parts.append(
                        ShardedTensor.from_rank_offsets(
                            name + suffix,
                            part,
                            *outer,
                            *inner,
                            replica_id=replica,
                            prepend_axis_num=len(outer),
                        )
                    )
            return parts

        def merge(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).view(stacked.shape)

        replica = (0, rank if axis is None else 0, self._replicas.rank())
        return ShardedTensorFactory(key + kind, stacked, split, merge, replica)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A distributed checkpoint gives a list with each expert's scales."""
        if isinstance(found := state_dict.get(key := prefix + "_extra_state"), list):
            state_dict[key] = torch.cat(found) if all(map(stored_scales.holds_scales, found)) else found[0]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
