"""`distfp8.GroupedLinear`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.linear.function import linear
from distfp8.linear.state import Counts
from distfp8.linear.steps import LinearStep
from distfp8.nn.tagged import parallel_tags
from distfp8.nn.tensor_parallel import (
    PARTITION_DIM,
    GemmShape,
    InitMethod,
    TensorParallelModule,
    default_init,
)
from distfp8.parallel.distributed_tensors import is_dtensor, spread_like
from distfp8.parallel.layout import Experts, Layout, checked_group


class _HeldGroup:
    """A copy of the layer shares the group, and a pickle leaves it out. Neither could take it."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, object]) -> "_HeldGroup":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _HeldGroup, ()


class GroupedLinear(TensorParallelModule):
    """`num_gemms` linear layers, the experts, each of which takes its own run of the input's rows.

    Each rank of `ep_group` holds `num_gemms` other experts. `parallel_mode` splits each expert's weight over
    `tp_group`, but the layer sends no tokens: the caller gathers them and sums the partial results.
    """

    # In pickles of earlier releases.
    _ep = _HeldGroup()

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        ep_group: ProcessGroup | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        delay_wgrad_compute: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        **te_options: Any,
    ) -> None:
        te_arguments.check(self, te_options)
        if not isinstance(num_gemms, int) or num_gemms < 1:
            raise ValueError(f"num_gemms must be a positive integer, not {num_gemms!r}")
        group = checked_group(ep_group, "ep_group")
        experts = Experts(num_gemms) if group is None else Experts(num_gemms, group.rank(), group.size())
        super().__init__(
            [GemmShape(in_features, {"": out_features}, parallel_mode, experts=experts)],
            sequence_parallel=sequence_parallel,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        if bias and not return_bias and parallel_mode == "row" and self.tp_size > 1:
            raise ValueError(
                f"{self.name}: each rank would add the bias to its partial sum. Use return_bias."
            )
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.parallel_mode, self.return_bias = parallel_mode, return_bias
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self.init_method, self._experts = init_method or default_init, experts
        self._ep = _HeldGroup(group)

        shape, options = self._shard_shape(self._gemms[0], ""), {"dtype": params_dtype, "device": device}
        self._weight_names = [self._add_parameters("weight", single_grouped_weight, shape, options)]
        self._bias_names = [
            self._add_parameters("bias", single_grouped_bias, shape[:1] if bias else None, options)
        ]
        self._linear_state.weight_name = self._weight_names[0][0]
        self._own(self._linear_state)
        self.reset_parameters()
        self._follow_model_init()

    @property
    def ep_group(self) -> ProcessGroup | None:
        if self._ep.group is None and self._experts.ep_size > 1:
            raise AttributeError("a layer that was unpickled has no ep_group")
        return self._ep.group

    def _add_parameters(self, kind: str, is_single: bool, shape: list[int] | None, options: Any) -> list[str]:
        names = [kind] if is_single else self._names_by_expert(kind)
        for name in names:
            stacked = [self.num_gemms] if is_single else []
            self.register_parameter(name, shape and nn.Parameter(torch.empty(stacked + shape, **options)))  # type: ignore[arg-type]
        return names

    def _names_by_expert(self, kind: str) -> list[str]:
        return [f"{kind}{index}" for index in range(self.num_gemms)]

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        **te_options: Any,
    ) -> Any:
        """`inp` has the experts' rows one after another, and `m_splits` says how many each has.

        Returns the output, or with `return_bias` (the output without the biases, a list of them).
        """
        if te_options:
            te_arguments.check(self, te_options)
        output = linear(inp, self._grouped_step(m_splits, not self.return_bias, is_first_microbatch))
        if not self.return_bias:
            return output
        biases = self._returned_bias()
        return output, [None] * self.num_gemms if biases is None else list(biases.unbind())

    def _grouped_step(self, counts: Counts, with_bias: bool, is_first_microbatch: bool | None) -> LinearStep:
        if counts is None:
            raise TypeError(f"{self.name}: m_splits must have each expert's number of rows")
        return self._step(0, with_bias, is_first_microbatch)._replace(counts=counts)

    def _bias(self, index: int) -> Tensor | None:
        first = getattr(self, self._bias_names[0][0])
        if first is None or self.single_grouped_bias:
            return first
        return torch.stack([getattr(self, name) for name in self._bias_names[0]])

    def _layouts(self, group: ProcessGroup | None) -> list[Layout]:
        return [Layout(self._gemms[0].mode, False, group, communicates=False)]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights of all ranks' experts and keeps its own, so that no layout changes them."""
        self._tag_parameters()
        self._linear_state.reset_scales()
        weights = self._linear_state.parameters()
        if weights[0].is_meta:
            return
        drawn = self._initial_experts(weights[0])
        for weight, values in zip(
            weights, [torch.stack(drawn)] if self.single_grouped_weight else drawn, strict=True
        ):
            weight.copy_(spread_like(values, weight) if is_dtensor(weight) else values)
        for name in self._bias_names[0]:
            if (bias := getattr(self, name)) is not None:
                bias.zero_()

    def _initial_experts(self, like: Tensor) -> list[Tensor]:
        total, own = self.num_gemms * self._experts.ep_size, self._experts.indices
        drawn = (self._initial_values(self._gemms[0], self.init_method, like)[0] for _ in range(total))
        return [weight for index, weight in enumerate(drawn) if index in own]

    def _tag_parameters(self) -> None:
        gemm = self._gemms[0]
        for name, parameter in self._parameters.items():
            if parameter is not None:
                dim = -1 if name.startswith("bias") and gemm.mode == "row" else PARTITION_DIM[gemm.mode]
                is_stacked = name in ("weight", "bias")
                tags = parallel_tags(dim + 1 if is_stacked and dim >= 0 else dim, sequence_parallel=False)
                # Without `allreduce`, Megatron's DDP sums a gradient over the ranks with the same experts.
                tags |= {"partition_stride": len(gemm.sections) or 1, "allreduce": self._experts.ep_size == 1}
                vars(parameter).update(tags | vars(parameter))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Takes one tensor for all experts or one for each, whichever the layer has itself."""
        for kind, is_single in (("weight", self.single_grouped_weight), ("bias", self.single_grouped_bias)):
            keys = [prefix + name for name in self._names_by_expert(kind)]
            if is_single and prefix + kind not in state_dict and all(key in state_dict for key in keys):
                state_dict[prefix + kind] = torch.stack([state_dict.pop(key) for key in keys])
            elif not is_single and len(state_dict.get(prefix + kind, ())) == len(keys):
                state_dict.update(zip(keys, state_dict.pop(prefix + kind), strict=True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        ranks = self._experts.ep_size
        return f"num_gemms={self.num_gemms}, {super().extra_repr()}" + f", ep_size={ranks}" * (ranks > 1)
