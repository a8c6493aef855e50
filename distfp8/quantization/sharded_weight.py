"""FSDP2's shard of a frozen `Float8Weight`: some rows of its bytes, and all of its scales."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.parallel.collectives import all_reduce_max
from distfp8.quantization.stored import Form, StoredWeight, parts_of
from distfp8.quantization.weight_writes import OVERWRITES, WOULD_ROUND, refuse_merge
from distfp8_kernels import HIGH_PRECISION_DTYPES

aten = torch.ops.aten


@dataclass(eq=False)
class Rows:
    """What the views of one shard share. Rows are slices along the first axis, so they may be experts."""

    form: Form
    dtype: torch.dtype
    # uint8, filled up to the length of the first rank's shard.
    data: Tensor
    scales: Tensor
    # Of the whole weight. None until FSDP2 has filled it, which it does not for a rank without rows.
    first: int | None
    # Makes a `Float8Weight`.
    weight_of: Callable[[StoredWeight], Any]
    # Values on the host that wait for the next gather, because their scales depend on other ranks.
    written: Tensor | None = None
    is_settled: bool = False

    def stored(self, whole: Tensor, dtype: torch.dtype) -> StoredWeight:
        """`whole` has all ranks' bytes."""
        data = whole[: self.form.shape[0]].flatten(0, -2).view(self.form.casts[0].dtype)
        return StoredWeight(self.form, dtype, [data, self.scales])

    def _own(self, whole: Tensor) -> Tensor:
        first = len(whole) if self.first is None else self.first
        return whole[first : first + len(self.data)]

    def _decode(self) -> Tensor:
        whole, values = self.data.new_zeros(self.form.shape), torch.zeros_like(self.data, dtype=self.dtype)
        count = len(self._own(whole))
        self._own(whole).copy_(self.data[:count])
        values[:count] = self._own(self.stored(whole, self.dtype).decode(self.dtype))
        return values

    def values(self) -> Tensor:
        return (
            self._decode()
            if self.written is None
            else self.written.to(self.data.device, self.dtype, copy=True)
        )

    def settle(self, group: ProcessGroup) -> None:
        """Collective. Casts the whole weight again if a rank has new values, or other scales."""
        values, scales = self.values(), self.scales.float().flatten()
        is_new = self.written is not None and not torch.equal(values, self._decode())
        extremes = torch.cat([scales, -scales, scales.new_full((1,), float(is_new))])
        all_reduce_max(extremes, group)
        largest, negated_least, any_is_new = extremes.split([len(scales), len(scales), 1])
        if any_is_new.item() or not torch.equal(largest, -negated_least):
            shards = [torch.empty_like(values) for _ in range(group.size())]
            dist.all_gather(shards, values, group)
            data, scales = parts_of(self.form.cast(torch.cat(shards)[: self.form.shape[0]], False))
            own = self._own(data.view(torch.uint8).view(self.form.shape))
            self.data[: len(own)] = own
            self.scales.copy_(scales)
        self.written, self.is_settled = None, True

    def moved(self, device: torch.device, dtype: torch.dtype) -> "Rows":
        """A copy. One that comes from the meta device holds zeros."""
        data, scales = (
            part.new_empty_strided(part.shape, part.stride(), device=device)
            for part in (self.data, self.scales)
        )
        for new, old in ((data, self.data), (scales, self.scales)):
            new.zero_() if old.is_meta else new.copy_(old)
        return replace(self, dtype=dtype, data=data, scales=scales)


class Float8Shard(_compat.WrapperTensor):
    """Reads as its values. `view_of_bytes` is the same view of `rows.data`."""

    rows: Rows
    view_of_bytes: Tensor

    def __new__(cls, rows: Rows, view: Tensor) -> "Float8Shard":
        geometry: Any = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        self = _compat.new_wrapper(cls, view.shape, dtype=rows.dtype, device=view.device, **geometry)
        self.rows, self.view_of_bytes = rows, view
        return self

    @classmethod
    def of_whole(cls, stored: StoredWeight, weight_of: Callable[[StoredWeight], Any]) -> "Float8Shard":
        data = stored.parts[0].view(torch.uint8).view(stored.form.shape)
        return cls(Rows(stored.form, stored.dtype, data, stored.parts[1], 0, weight_of), data)

    @property
    def _place(self) -> tuple[Any, Any, Any]:
        return self.shape, self.stride(), self.storage_offset()

    def _like_self(self, base: Tensor) -> Tensor:
        return base.as_strided(*self._place)

    def _best_values(self) -> Tensor:
        return self._like_self(self.rows.values())

    def tolist(self) -> Any:
        return self._best_values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._best_values().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._best_values().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Float8Shard(shape={tuple(self.shape)}, dtype={self.dtype}, recipe={self.rows.form.recipe})"

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: nn.Module, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], None]:
        # FSDP2 would cut the new shard from the gathered bytes.
        if (ranks := _compat.ranks_after_forward(module)) not in (None, mesh.size()):
            raise ValueError(f"a weight in FP8 needs reshard_after_forward to be True or False, not {ranks}")
        if not self.rows.is_settled:
            self.rows.settle(mesh.get_group())
        return (self.rows.data,), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], _: None, param_dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        if out is None:
            return self.rows.weight_of(self.rows.stored(outputs[0], param_dtype)), ()
        if (scales := out.stored.parts[1]) is not self.rows.scales:
            scales.copy_(self.rows.scales)  # The shard has been moved.
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(each, cls) for each in _compat.written_by(func, args, kwargs)):
            return args[0]._write(func, args, kwargs)
        if args and isinstance(args[0], cls) and (result := args[0]._in_fp8(func, args, kwargs)) is not None:
            return result
        args, kwargs = _compat.tree_map_only(cls, lambda shard: shard._best_values(), (args, kwargs))
        return func(*args, **kwargs)

    def _in_fp8(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of what FSDP2, DTensor and `Module.to` do to a shard, or None."""
        rows = self.rows
        if func.is_view and func is not aten.view.dtype:
            views = func(self.view_of_bytes, *args[1:], **kwargs)
            with torch.inference_mode(self.is_inference()):
                return _compat.tree_map_only(Tensor, lambda view: Float8Shard(rows, view), views)
        if func is aten.new_zeros.default and _compat.running_frames(*_compat.FSDP_SHARDING):
            if tuple(args[1][1:]) != rows.form.shape[1:]:
                raise ValueError("FSDP2 can shard a weight that exists only in FP8 only along dimension 0")
            blank = replace(rows, data=rows.data.new_zeros(args[1]), scales=rows.scales.clone(), first=None)
            return Float8Shard(blank, blank.data)
        if func in _compat.TO_AND_PIN_MEMORY or (func is aten.empty_like.default and self.is_meta):
            if func is _compat.TO_AND_PIN_MEMORY[1]:
                raise ValueError("a weight that exists only in FP8 needs CPUOffloadPolicy(pin_memory=False)")
            if (dtype := kwargs.get("dtype") or self.dtype) in HIGH_PRECISION_DTYPES:
                moved = rows.moved(torch.device(kwargs.get("device") or self.device), dtype)
                return Float8Shard(moved, self._like_self(moved.data))
        return None

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> "Float8Shard":
        if func.overloadpacket not in OVERWRITES:
            raise RuntimeError(WOULD_ROUND.format(func))
        refuse_merge()
        rows, source = self.rows, args[1] if func is aten.copy_.default else None
        if isinstance(source, Float8Shard) and _compat.running_frames(*_compat.FSDP_SHARDING):
            # Only some ranks fill up a short shard, so this must not count as a write.
            self._fill_from(source)
            return self
        rows.is_settled = False
        is_itself = isinstance(source, Float8Shard) and source.rows is rows and source._place == self._place
        if not (self.is_meta or is_itself):
            values = rows.values()
            func(self._like_self(values), *args[1:], **kwargs)
            rows.written = values.cpu()
        return self

    def _fill_from(self, source: "Float8Shard") -> None:
        if source.rows.first is not None:
            self.rows.first = source.rows.first + source.storage_offset() // source.rows.data.stride(0)
        self.view_of_bytes.copy_(source.view_of_bytes)
        self.rows.written = source.rows.written
