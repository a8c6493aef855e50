"""The base of our own layers: parameters that are split over a TP group, and how they start."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.nn import fp8_weights, model_init
from distfp8.nn.module import Fp8Module
from distfp8.nn.tagged import parallel_tags
from distfp8.parallel.distributed_tensors import is_dtensor, spread_like
from distfp8.parallel.layout import Experts, Layout, checked_group
from distfp8.scaling.identity import next_default_name

InitMethod = Callable[[Tensor], Any]
ParametersSplit = Sequence[str] | Mapping[str, int] | None
_COMMUNICATION = ("parallel_mode", "sequence_parallel", "explicit_expert_comm")
PARTITION_DIM = {None: -1, "column": 0, "row": 1}


def default_init(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


def skip_init(weight: Tensor) -> None:
    """Draws no random numbers."""


def initialize(weight: Tensor, init_method: InitMethod) -> None:
    """`init_method` fills the weight, or returns new values for it, as `torch.zeros_like` does."""
    values = init_method(weight)
    is_weight = isinstance(values, Tensor) and values.shape == weight.shape
    if is_weight and values.untyped_storage() is not weight.untyped_storage():
        weight.copy_(values)


class GemmShape(NamedTuple):
    """One GEMM of a module. Its weight is the rows of the Parameters `<prefix>weight`, one after another."""

    in_features: int
    # For each prefix, its rows in the whole layer.
    parts: dict[str, int]
    mode: str | None
    # If given, the whole weight has runs of this many rows, such as a gate, and a rank has a part of each.
    sections: tuple[int, ...] = ()
    # If given, each of them has a weight of this shape.
    experts: Experts | None = None

    @property
    def out_features(self) -> int:
        return sum(self.parts.values())


def split_parts(out_features: int, split: ParametersSplit) -> dict[str, int]:
    if split is None:
        return {"": out_features}
    if isinstance(split, str) or not split:
        raise ValueError(
            f"parameters_split must be several names, or a dict of names and sizes, not {split!r}"
        )
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, out_features // len(split))
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if sum(parts.values()) != out_features or min(parts.values()) <= 0:
        raise ValueError(f"parameters_split {split!r} does not divide the {out_features} output features")
    return parts


class TensorParallelModule(Fp8Module):
    """A subclass sets what `reset_parameters` reads, and then calls `_create_parameters`."""

    init_method: InitMethod

    def __init__(
        self,
        gemms: Sequence[GemmShape],
        *,
        sequence_parallel: bool,
        fuse_wgrad_accumulation: bool,
        tp_group: ProcessGroup | None,
        tp_size: int,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None,
        name: str | None,
        delay_wgrad_compute: bool,
    ) -> None:
        super().__init__()
        if rng_tracker_name is not None and get_rng_state_tracker is None:
            raise ValueError("rng_tracker_name needs get_rng_state_tracker")
        if not isinstance(tp_size, int) or tp_size < 1:
            raise ValueError(f"tp_size must be a positive integer, not {tp_size!r}")
        for gemm in gemms:
            if gemm.mode not in PARTITION_DIM:
                raise ValueError(f"parallel_mode must be None, 'column' or 'row', not {gemm.mode!r}")
            if fuse_wgrad_accumulation and len(gemm.parts) > 1:
                raise ValueError(
                    "fuse_wgrad_accumulation needs the weight to be one Parameter: leave out "
                    "parameters_split, or pass fuse_qkv_params=True"
                )
        group = checked_group(tp_group, "tp_group")
        self.tp_size = group.size() if group is not None and tp_size == 1 else tp_size
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._gemms, default = tuple(gemms), None if name else next_default_name()
        self._weight_names = [[prefix + "weight" for prefix in gemm.parts] for gemm in gemms]
        self._bias_names = [[prefix + "bias" for prefix in gemm.parts] for gemm in gemms]
        alone = Layout(None, False, None)
        self._own(
            *(
                LinearState(
                    name or default, gemm.in_features, gemm.out_features, alone, names[0], gemm.experts
                )
                for gemm, names in zip(gemms, self._weight_names, strict=True)
            )
        )
        self._rename(name, default)
        self._initialized_shard: int | None = None
        if tp_group is not None:
            self.set_tensor_parallel_group(tp_group)

    def _create_parameters(
        self, bias: bool, dtype: torch.dtype | None, device: Any, fp8_all_gather: bool
    ) -> None:
        for gemm in self._gemms:
            for prefix in gemm.parts:
                shape = self._shard_shape(gemm, prefix)
                weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
                self.register_parameter(prefix + "weight", weight)
                self.register_parameter(
                    prefix + "bias", nn.Parameter(weight.new_empty(shape[0])) if bias else None
                )
        self.reset_parameters()
        self._follow_model_init()
        for state in self._linear_states if fp8_all_gather else ():
            self._gather_in_fp8(state)

    def _follow_model_init(self) -> None:
        """Inside `quantized_model_init`, replaces the weights that have just been drawn."""
        if (settings := model_init.current()) is None:
            return
        for state, names in zip(self._linear_states, self._weight_names, strict=True):
            if fp8_weights.weight_slots(state, settings.recipe) == (None, None):
                continue  # The recipe keeps this weight in high precision.
            if reason := fp8_weights.obstacle(state, settings.recipe):
                raise ValueError(f"{self.name}: quantized_model_init cannot apply, because {reason}")
            options = self._split_axis(state), settings.preserve, torch.is_grad_enabled()
            for name in names:
                setattr(
                    self,
                    name,
                    fp8_weights.fp8_parameter(getattr(self, name), state, settings.recipe, *options),
                )

    def _split_axis(self, state: LinearState) -> int | None:
        mode = self._gemms[self._linear_states.index(state)].mode
        return None if mode is None or self.tp_size == 1 else PARTITION_DIM[mode]

    def _shard_shape(self, gemm: GemmShape, prefix: str) -> list[int]:
        shape, dim = [gemm.parts[prefix], gemm.in_features], PARTITION_DIM[gemm.mode]
        if gemm.mode is not None:
            for size in gemm.sections or (shape[dim],):
                if size % self.tp_size:
                    raise ValueError(
                        f"{self.name}: {prefix}{('out_features', 'in_features')[dim]} ({size}) must be "
                        f"divisible by the tensor-parallel size ({self.tp_size})"
                    )
            shape[dim] //= self.tp_size
        return shape

    def _gather_in_fp8(self, state: LinearState) -> None:
        if len(self._gemms[self._linear_states.index(state)].parts) == 1:
            super()._gather_in_fp8(state)
        else:
            warnings.warn(
                "fp8_all_gather leaves out a weight that is several Parameters. Pass fuse_qkv_params=True, "
                "or no parameters_split.",
                stacklevel=1,
            )

    @property
    def tp_group(self) -> ProcessGroup | None:
        return self._linear_state.identity.layout.group

    def _layouts(self, group: ProcessGroup | None) -> list[Layout]:
        # Megatron's two ways to say that it runs a layer's collectives itself.
        is_explicit = getattr(self, "explicit_expert_comm", False) or (
            getattr(self, "parallel_mode", self._gemms[0].mode) != self._gemms[0].mode
        )
        return [Layout(gemm.mode, self.sequence_parallel, group, 0, not is_explicit) for gemm in self._gemms]

    def __setattr__(self, name: str, value: Any) -> None:
        """Frameworks change how a layer communicates after they have built it."""
        is_change = name in _COMMUNICATION and vars(self).get(name, value) != value
        if is_change:
            self._check_change(name, value)
        super().__setattr__(name, value)
        if is_change:
            for state, layout in zip(self._linear_states, self._layouts(self.tp_group), strict=True):
                state.identity.layout = layout
            for parameter in self.parameters():
                vars(parameter).pop(name, None)
            self._tag_parameters()

    def _check_change(self, name: str, value: Any) -> None:
        if name == "parallel_mode" and value not in (None, self._gemms[0].mode):
            raise ValueError(f"{self.name}: a layer that is built cannot become {value!r}-parallel")
        if name != "sequence_parallel" and self.tp_size > 1 and hasattr(self, "layer_norm_weight"):
            raise ValueError(f"{self.name}: {name}={value!r} would leave the norm's gradients unsummed")

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """Gives the group to a layer that was built with `tp_size` alone."""
        group = checked_group(tp_group, "tp_group")
        layouts = self._layouts(group)
        if layouts[0].size != self.tp_size:
            raise ValueError(
                f"{self.name}: tp_size is {self.tp_size}, but tp_group has {layouts[0].size} ranks"
            )
        if self._initialized_shard not in (None, layouts[0].rank):
            warnings.warn(
                "this layer was initialized as another rank's shard, because its tp_group is not made of "
                "neighbouring ranks: call reset_parameters(), or load weights",
                stacklevel=2,
            )
        for state, layout in zip(self._linear_states, layouts, strict=True):
            state.identity.layout = layout

    def _init_methods(self) -> Sequence[InitMethod]:
        """One for each GEMM."""
        return [self.init_method]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each whole weight and keeps this rank's slice, so that the TP size changes nothing."""
        self._tag_parameters()
        for gemm, state, init_method in zip(
            self._gemms, self._linear_states, self._init_methods(), strict=True
        ):
            state.reset_scales()
            like = state.parameter()
            if like.is_meta:
                continue
            for prefix, shard in zip(gemm.parts, self._initial_values(gemm, init_method, like), strict=True):
                weight, bias = getattr(self, prefix + "weight"), getattr(self, prefix + "bias")
                weight.copy_(spread_like(shard, weight) if is_dtensor(weight) else shard)
                if bias is not None:
                    bias.zero_()

    def _initial_values(self, gemm: GemmShape, init_method: InitMethod, like: Tensor) -> list[Tensor]:
        """This rank's first values for each part of a weight."""
        whole = torch.empty(gemm.out_features, gemm.in_features, dtype=like.dtype, device=like.device)
        with self._initialization_rng():
            initialize(whole, init_method)
        return [self._shard_of(part, gemm) for part in whole.split(list(gemm.parts.values()))]

    def _shard_of(self, whole: Tensor, gemm: GemmShape) -> Tensor:
        if gemm.mode is None or self.tp_size == 1:
            return whole
        # If the group comes later, Megatron makes it of neighbouring ranks.
        guess = dist.get_rank() % self.tp_size if dist.is_initialized() else 0
        rank = self._initialized_shard = guess if self.tp_group is None else self.tp_group.rank()
        dim = PARTITION_DIM[gemm.mode]
        sections = whole.split(list(gemm.sections)) if gemm.sections else [whole]
        return torch.cat([section.chunk(self.tp_size, dim)[rank] for section in sections])

    def _initialization_rng(self) -> contextlib.AbstractContextManager[Any]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        tracker = self.get_rng_state_tracker()
        return tracker.fork() if self.rng_tracker_name is None else tracker.fork(self.rng_tracker_name)

    def _tag_parameters(self) -> None:
        """Sets Megatron's attributes, which torch drops when it replaces a Parameter. The user's stay."""
        splits: dict[str, dict[str, Any]] = {}
        for gemm in self._gemms:
            tags = parallel_tags(PARTITION_DIM[gemm.mode], sequence_parallel=False)
            if len(set(gemm.sections)) == 1:
                tags["partition_stride"] = len(gemm.sections)
            elif gemm.sections:
                tags["partition_sizes"] = [size // self.tp_size for size in gemm.sections]
            kinds = {None: (), "row": ("weight",), "column": ("weight", "bias")}[gemm.mode]
            splits |= {prefix + kind: tags for prefix in gemm.parts for kind in kinds}
        # A parameter that is not split has seen only this rank's tokens.
        replicated = parallel_tags(-1, self.sequence_parallel)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                vars(parameter).update(splits.get(name, replicated) | vars(parameter))

    def _reinitialize(self, init_method: InitMethod | None, sections: tuple[int, ...] = ()) -> None:
        """Finishes a layer of one GEMM that was built with `skip_init`, and gives its rows `sections`."""
        if any(size % self.tp_size for size in sections):
            raise ValueError(f"{self.name}: {sections} rows cannot each be split over {self.tp_size} ranks")
        self._gemms = (self._gemms[0]._replace(sections=sections),)
        self.init_method = init_method or default_init
        for parameter in self.parameters():
            vars(parameter).pop("partition_stride", None)
        self.reset_parameters()

    def _bias(self, index: int) -> Tensor | None:
        parts = [getattr(self, name) for name in self._bias_names[index]]
        return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts)

    def _returned_bias(self) -> Tensor | None:
        bias = self._bias(len(self._linear_states) - 1)
        # FSDP2 frees a gathered parameter when this module returns.
        return bias.clone() if bias is not None and _compat.is_under_fsdp(self) else bias

    def _step(self, index: int, with_bias: bool, is_first_microbatch: bool | None) -> LinearStep:
        state = self._linear_states[index]
        if state.identity.layout.size != self.tp_size:
            raise RuntimeError(f"{self.name}: call set_tensor_parallel_group before the first forward pass")
        weight = [getattr(self, name) for name in self._weight_names[index]]
        bias = self._bias(index) if with_bias else None
        return LinearStep(
            state, weight, bias, is_first_microbatch, self.fuse_wgrad_accumulation, self.delay_wgrad_compute
        )

    def extra_repr(self) -> str:
        gemms = [
            f"in_features={gemm.in_features}, out_features={gemm.out_features}"
            + ("" if gemm.mode is None else f", parallel_mode={gemm.mode!r}")
            for gemm in self._gemms
        ]
        shapes = gemms[0] if len(gemms) == 1 else "fc1=({}), fc2=({})".format(*gemms)
        text = f"{shapes}, bias={getattr(self, self._bias_names[0][0]) is not None}"
        text += f", tp_size={self.tp_size}" if self.tp_size > 1 else ""
        return text + (", sequence_parallel=True" if self.sequence_parallel else "")
