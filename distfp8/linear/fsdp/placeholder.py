"""A weight after the gather: what autograd and FSDP2 hold, while its layer gets the bytes elsewhere."""

from typing import Any

import torch
from torch import Tensor

from distfp8 import _compat
from distfp8.compile.compiler_state import object_of

aten = torch.ops.aten
_ALIASES = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.as_strided.default, aten.view.default}
_BLANKS = {aten.zeros_like.default, aten.empty_like.default}


class GatheredWeight(_compat.WrapperTensor):
    """Has a weight's shape and dtype, and no values: whoever else read them would get rounded ones."""

    handle: Tensor

    def __new__(cls, handle: Tensor, shape: Any) -> "GatheredWeight":
        self = _compat.new_wrapper(cls, shape, dtype=handle.dtype, device=handle.device)
        self.handle = handle
        return self

    @property
    def weight_source(self) -> Any:
        return object_of(self.handle)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["handle"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, size: Any, stride: Any) -> "GatheredWeight":
        return GatheredWeight(inner["handle"], size)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if func in _ALIASES or (func in _RESHAPES and tuple(args[1]) == tuple(weight.shape)):
            return cls(weight.handle, weight.shape)
        if func in _BLANKS:
            return func(weight.handle.expand(weight.shape), *args[1:], **kwargs).contiguous()
        if func.namespace == "distfp8":
            return func(*_compat.tree_map_only(cls, lambda gathered: gathered.handle, args), **kwargs)
        raise RuntimeError(
            f"{func} cannot read a weight that was gathered in FP8: only its own layer can. Read it while it "
            "is sharded (call reshard() first), or leave this layer out of fp8_all_gather."
        )
