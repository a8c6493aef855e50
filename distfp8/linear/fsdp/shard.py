"""A weight before the gather: a high-precision tensor that has the two methods FSDP2 looks for."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from distfp8 import _compat
from distfp8._compat import LOCAL_TENSOR, tree_map_only
from distfp8.linear.fsdp import writes
from distfp8.linear.fsdp.gather import WeightGather
from distfp8.linear.fsdp.payload import Shard
from distfp8.memory.selective_checkpoint import unseen
from distfp8.parallel.distributed_tensors import plain_local

aten = torch.ops.aten
# What `.to()`, DTensor and FSDP2 do on the way from a weight to a shard. Views keep the class too.
_KEEP_CLASS = {
    *_compat.TO_AND_PIN_MEMORY,
    aten.clone.default,
    aten.constant_pad_nd.default,
    aten.empty_like.default,
    aten.new_zeros.default,
}
_PARTIAL_RESHARDING = "fp8_all_gather needs reshard_after_forward to be True or False, not {}"


class ShardableWeight(_compat.WrapperTensor):
    """Computes as `plain_shard` does, and has its address. `weight_name` is its attribute on the module."""

    plain_shard: Tensor
    weight_name: str

    def __new__(
        cls, plain: Tensor, weight_name: str = "weight", requires_grad: bool | None = None
    ) -> "ShardableWeight":
        """With `requires_grad` it is a Parameter: tools rebuild one by calling its class as Parameter's."""
        if requires_grad is not None:
            return nn.Parameter(cls(_plain(plain).detach(), weight_name), requires_grad)  # type: ignore[return-value]
        self = _compat.new_wrapper(
            cls,
            plain.shape,
            strides=plain.stride(),
            storage_offset=plain.storage_offset(),
            dtype=plain.dtype,
            device=plain.device,
        )
        self.plain_shard, self.weight_name = plain, weight_name
        return self

    # Tools tell parameters apart by it, and a wrapper's is 0. The compiler needs its own storage.
    def data_ptr(self) -> int:
        return self.plain_shard.data_ptr()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return ShardableWeight(self.plain_shard.data, self.weight_name)

    @data.setter
    def data(self, values: Tensor) -> None:
        plain = _plain(values).data
        Tensor.data.__set__(self, ShardableWeight(plain, self.weight_name))  # type: ignore[attr-defined]
        self.plain_shard = plain

    # torch's own two know a wrapper by that 0.
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restored, (vars(self), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardableWeight":
        return _restored(copy.deepcopy(vars(self), memo), self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardableWeight({self.plain_shard})"

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["plain_shard"], self.weight_name

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], name: str, size: Any, stride: Any
    ) -> "ShardableWeight":
        return ShardableWeight(inner["plain_shard"], name)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: weight.plain_shard, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if written := _compat.written_by(func, args, kwargs or {}):
            for weight in written:
                if isinstance(weight, cls):
                    writes.note(weight.plain_shard)
            return written[0] if isinstance(result, Tensor) else result
        if (func.is_view or func in _KEEP_CLASS) and isinstance(args[0], cls):
            return tree_map_only(Tensor, lambda tensor: cls(tensor, args[0].weight_name), result)
        return result

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: nn.Module, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        dtype = mp_policy.param_dtype or self.dtype
        for state in getattr(module, "_linear_states", ()):
            if state.weight_name == self.weight_name and state.fp8_all_gather:
                if state.source is None:
                    # FSDP2 would cut the new shard from the gathered bytes.
                    if (ranks := _compat.ranks_after_forward(module)) not in (None, mesh.size()):
                        raise ValueError(_PARTIAL_RESHARDING.format(ranks))
                    state.source = WeightGather(state, mesh.get_group(), outer_size)
                return unseen(state.source.send, self.plain_shard, dtype), state.source
        # The weight was tied to another module, which FSDP2 met first.
        shard = Shard(self.plain_shard.to(dtype), outer_size, mesh.get_local_rank(), mesh.size())
        return (shard.padded(shard.values),), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], gather: Any, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        if gather is not None:
            unseen(gather.receive, outputs)
        if out is not None:
            return None
        return outputs[0] if gather is None else gather.placeholder(param_dtype), ()


def _plain(tensor: Tensor) -> Tensor:
    return tensor.plain_shard if isinstance(tensor, ShardableWeight) else tensor


def _restored(attributes: dict[str, Any], requires_grad: bool) -> ShardableWeight:
    """Pickles name this function."""
    weight = ShardableWeight(attributes["plain_shard"])
    vars(weight).update(attributes)
    weight.requires_grad = requires_grad
    return weight


def wrap_in_place(parameter: Any, weight_name: str) -> None:
    """Gives a Parameter the hooks, and keeps it the same object."""
    local = getattr(parameter, LOCAL_TENSOR, parameter)
    if isinstance(local, ShardableWeight) or hasattr(local, "weight_source"):
        return
    wrapped = ShardableWeight(local.detach(), weight_name)
    if local is not parameter:
        setattr(parameter, LOCAL_TENSOR, wrapped)
        return
    replacement = nn.Parameter(wrapped, parameter.requires_grad)
    vars(replacement).update(vars(parameter))
    replacement.grad, parameter.grad = parameter.grad, None
    torch.utils.swap_tensors(parameter, replacement)


def unwrapped(parameter: Any) -> Tensor:
    """The same memory and version counter as a plain tensor, or as a DTensor of one."""
    if isinstance(parameter, ShardableWeight):
        return parameter.plain_shard.detach()
    result = parameter.detach()
    if hasattr(parameter, LOCAL_TENSOR):
        setattr(result, LOCAL_TENSOR, plain_local(parameter).detach())
    return result
