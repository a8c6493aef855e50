"""`distfp8.Linear`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.functional.linear import linear
from distfp8.functional.site import LinearSite
from distfp8.nn.module import Fp8Module
from distfp8.parallel.distributed_tensors import is_dtensor, spread_like
from distfp8.parallel.layout import Layout, checked_group
from distfp8.quantization import stored_scales

_PARTITION_DIM = {None: -1, "column": 0, "row": 1}


def _default_init(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


class Linear(Fp8Module):
    """y = x @ weight.T + bias: in FP8 inside `autocast`, and in high precision outside it.

    Sizes are those of the whole layer. `parallel_mode` "column" splits the output features over
    `tp_group` and "row" the input features; `sequence_parallel` splits dimension 0 of the other side.
    With `fp8_all_gather`, FSDP2 gathers the weight in FP8.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        fp8_all_gather: bool = False,
    ) -> None:
        super().__init__()
        if parallel_mode not in _PARTITION_DIM:
            raise ValueError(f"parallel_mode must be None, 'column' or 'row', not {parallel_mode!r}")
        if rng_tracker_name is not None and get_rng_state_tracker is None:
            raise ValueError("rng_tracker_name needs get_rng_state_tracker")
        if not isinstance(tp_size, int) or tp_size < 1:
            raise ValueError(f"tp_size must be a positive integer, not {tp_size!r}")
        group = checked_group(tp_group, "tp_group")
        self.in_features, self.out_features = in_features, out_features
        self.parallel_mode, self.return_bias = parallel_mode, return_bias
        self.tp_size = group.size() if group is not None and tp_size == 1 else tp_size
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.init_method = init_method or _default_init
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._own(LinearSite(name, in_features, out_features, Layout(None, False, None)))
        self._initialized_shard: int | None = None
        if tp_group is not None:
            self.set_tensor_parallel_group(tp_group)

        shape = [out_features, in_features]
        if parallel_mode is not None:
            dim = _PARTITION_DIM[parallel_mode]
            if shape[dim] % self.tp_size:
                raise ValueError(
                    f"{self.name}: {('out_features', 'in_features')[dim]} ({shape[dim]}) must be divisible "
                    f"by the tensor-parallel size ({self.tp_size})"
                )
            shape[dim] //= self.tp_size
        self.weight = nn.Parameter(torch.empty(shape, dtype=params_dtype, device=device))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.reset_parameters()
        if fp8_all_gather:
            self._gather_in_fp8(self._site)

    @property
    def tp_group(self) -> ProcessGroup | None:
        return self._site.identity.layout.group

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """Gives the group to a layer that was built with `tp_size` alone."""
        layout = Layout(self.parallel_mode, self.sequence_parallel, checked_group(tp_group, "tp_group"))
        if layout.size != self.tp_size:
            raise ValueError(f"{self.name}: tp_size is {self.tp_size}, but tp_group has {layout.size} ranks")
        if self.parallel_mode is not None and self._initialized_shard not in (None, layout.rank):
            warnings.warn(
                "this layer was initialized as another rank's shard, because its tp_group is not made of "
                "neighbouring ranks: call reset_parameters(), or load weights",
                stacklevel=2,
            )
        self._site.identity.layout = layout

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the whole weight and keeps this rank's slice, so that the TP size changes nothing."""
        self._tag_parameters()
        self._site.scales.reset()
        self._site.forget_weight()
        if self.weight.is_meta:
            return
        split = self.parallel_mode is not None and self.tp_size > 1
        sharded = is_dtensor(self.weight)
        whole: Tensor = self.weight
        if split or sharded:
            whole = torch.empty(self.out_features, self.in_features, dtype=whole.dtype, device=whole.device)
        with self._initialization_rng():
            self.init_method(whole)
        if split:
            self._initialized_shard = self._shard()
            whole = whole.chunk(self.tp_size, _PARTITION_DIM[self.parallel_mode])[self._shard()]
        if split or sharded:
            self.weight.copy_(spread_like(whole, self.weight) if sharded else whole)
        if self.bias is not None:
            self.bias.zero_()

    def _shard(self) -> int:
        if self.tp_group is not None:
            return self.tp_group.rank()
        # The group comes later. Megatron makes it of neighbouring ranks.
        return dist.get_rank() % self.tp_size if dist.is_initialized() else 0

    def _initialization_rng(self) -> contextlib.AbstractContextManager[Any]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        tracker = self.get_rng_state_tracker()
        return tracker.fork() if self.rng_tracker_name is None else tracker.fork(self.rng_tracker_name)

    def _tag_parameters(self) -> None:
        """Sets Megatron's attributes, which torch drops when it replaces a Parameter. The user's stay."""
        dims = {
            "weight": _PARTITION_DIM[self.parallel_mode],
            "bias": 0 if self.parallel_mode == "column" else -1,
        }
        for name, dim in dims.items():
            parameter = self._parameters.get(name)
            if parameter is not None:
                tags = {"tensor_model_parallel": dim >= 0, "partition_dim": dim, "partition_stride": 1}
                # A parameter that is not split has seen only this rank's tokens.
                tags["sequence_parallel"] = self.sequence_parallel and dim < 0
                vars(parameter).update(tags | vars(parameter))

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """`is_first_microbatch`: None casts the weight, True casts and caches it, False reuses the cache.

        Returns the output, or with `return_bias` (the output without the bias, the bias or None).
        """
        site = self._site
        if site.identity.layout.size != self.tp_size:
            raise RuntimeError(f"{self.name}: call set_tensor_parallel_group before the first forward pass")
        bias = None if self.return_bias else self.bias
        output = linear(site, inp, self.weight, bias, is_first_microbatch, self.fuse_wgrad_accumulation)
        return (output, self.bias) if self.return_bias else output

    def get_extra_state(self) -> Tensor:
        return stored_scales.encode(self._site.scales)

    def set_extra_state(self, state: Any) -> None:
        stored_scales.decode(self._site.scales, state)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # A high-precision checkpoint has no scales, and loads strictly all the same.
        state_dict.setdefault(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        if self.parallel_mode is not None:
            text += f", parallel_mode={self.parallel_mode!r}, tp_size={self.tp_size}"
        return text + (", sequence_parallel=True" if self.sequence_parallel else "")
