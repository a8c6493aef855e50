"""`Float8Weight`: a Parameter that exists only in FP8, and looks like the one that it was cast from."""

import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distfp8 import _compat
from distfp8.parallel.distributed_tensors import plain_local
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Uses
from distfp8.quantization.sharded_weight import Float8Shard
from distfp8.quantization.stored import Copies, Form, StoredWeight
from distfp8.quantization.tensor import Dequantize
from distfp8.quantization.weight_writes import OVERWRITES, WOULD_ROUND, refuse_merge

aten = torch.ops.aten
_PARTS = ("_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv")
# These read only the shape, the dtype and the device.
_BLANKS = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided),
}
# What FSDP2 does to a whole weight.
_SHARDING = {aten.split.Tensor, aten.new_zeros.default}
_ALONE = Layout(None, False, None)

_NO_DTENSOR = (
    "a weight that exists only in FP8 cannot become a DTensor. Use the tensor parallelism of distfp8's own "
    "layers, or keep it in high precision."
)
_ROUNDED_MASTER = (
    "the master of an FP8 weight starts from its rounded values, because the weight was frozen or built "
    "under torch.no_grad(). Load its high-precision values while it is trainable."
)


class Float8Weight(_compat.WrapperTensor):
    """Reports a high-precision dtype, and gets an ordinary gradient.

    Torch operations see its high-precision values while it keeps them, and else the decoded ones.
    """

    stored: StoredWeight
    # Its last two axes are those of `stored` the other way round, as in GPT-2's `Conv1D`.
    is_transposed: bool

    def __new__(cls, stored: StoredWeight, is_transposed: bool = False, **options: Any) -> "Float8Weight":
        if not isinstance(stored, StoredWeight):
            raise TypeError(
                "a weight that exists only in FP8 cannot be rebuilt from a tensor, as offloading does. Move "
                "it with Module.to, or write it with copy_."
            )
        *experts, rows, cols = stored.form.shape
        strides = [rows * cols] * len(experts) + ([1, cols] if is_transposed else [cols, 1])
        shape = (*experts, cols, rows) if is_transposed else stored.form.shape
        self = _compat.new_wrapper(cls, shape, strides=strides, dtype=stored.dtype, device=stored.device)
        self.stored, self.is_transposed = stored, is_transposed
        return self

    @property
    def uses(self) -> Uses:
        """How its two copies are cast. A delayed cast has become a current one."""
        return self.stored.form.uses

    @property
    def copies(self) -> Copies:
        """An optimizer writes into these. A move to another device or dtype replaces them."""
        return self.stored.copies

    @property
    def tp_layout(self) -> Layout:
        """That of its layer. `layout` is torch's own, which savers and the compiler read."""
        return _ALONE if self.stored.layer is None else self.stored.layer.layout

    @property
    def writes(self) -> int:
        """How often anyone but the optimizer has changed it."""
        return self.stored.writes

    def take_master(self) -> Tensor:
        """Its high-precision values, which it then forgets, or else the decoded ones. On its device."""
        if self.stored.was_rounded:
            warnings.warn(_ROUNDED_MASTER, stacklevel=1)
        values = self._best_values()
        self.stored.forget_values()
        return values

    def get_high_precision_init_val(self) -> Tensor | None:
        """A copy of the values that it keeps on the host for the optimizer, if it does."""
        values = self.stored.host_values
        return self._oriented(values.clone()) if values is not None and self.stored.is_kept else None

    def clear_high_precision_init_val(self) -> None:
        self.stored.forget_values()

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the forward GEMM sees. Gradients pass straight through."""
        return Dequantize.apply(self, dtype or self.dtype)

    def _oriented(self, values: Tensor) -> Tensor:
        return values.mT if self.is_transposed else values

    def _decode(self, dtype: torch.dtype) -> Tensor:
        return self._oriented(self.stored.decode(dtype)).detach()

    def _best_values(self) -> Tensor:
        return self._oriented(self.stored.values())

    def _alias(self, is_transposed: bool) -> "Float8Weight":
        # A view shares the version counter, which an inference tensor cannot.
        with torch.inference_mode(self.is_inference()):
            return Float8Weight(self.stored, is_transposed)

    def _write(self, source: Tensor) -> None:
        if not self.stored.is_kept:
            refuse_merge()
        if isinstance(self, nn.Parameter):
            self.stored.requires_grad = self.requires_grad
        if (
            isinstance(source, Float8Weight)
            and source.is_transposed == self.is_transposed
            and self.stored.can_take_bytes_of(source.stored)
        ):
            self.stored.take_bytes_of(source.stored)
            return
        values = torch.empty(self.stored.form.shape, dtype=self.dtype, device=self.device)
        self._oriented(values).copy_(source)
        self.stored.write(values)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Float8Weight):
            raise RuntimeError(WOULD_ROUND.format("an assignment to .data"))
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.stored, self.is_transposed = other.stored, other.is_transposed

    def tolist(self) -> list[Any]:
        return self._best_values().tolist()

    def storage(self) -> Any:
        """safetensors asks for it when it finds no address."""
        raise RuntimeError(
            "a weight that exists only in FP8 has no plain memory to save. Use torch.save, save_pretrained "
            "or distfp8.save_checkpoint, or pass safe_serialization=False."
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        own = {name: value for name, value in vars(self).items() if name != "stored"}
        return restored_weight, (self.stored.state(), own, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Float8Weight":
        """As of a Parameter: without its gradient and the attributes that others have given it."""
        own = {
            name: vars(self)[name] for name in ("is_transposed", _compat.IS_PARAMETER) if name in vars(self)
        }
        return restored_weight(copy.deepcopy(self.stored.state(), memo), own, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        form = self.stored.form
        return f"Float8Weight(shape={tuple(self.shape)}, dtype={self.dtype}, recipe={form.recipe})"

    _rowwise_data = property(lambda self: self.stored.parts[0])
    _rowwise_scale_inv = property(lambda self: self.stored.parts[1])
    _columnwise_data = property(lambda self: self.stored.parts[2])
    _columnwise_scale_inv = property(lambda self: self.stored.parts[3])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Form, torch.dtype, bool]]:
        return list(_PARTS[: len(self.stored.parts)]), (self.stored.form, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], metadata: Any, size: Any, _: Any) -> "Float8Weight":
        form, dtype, is_transposed = metadata
        return Float8Weight(
            StoredWeight(form, dtype, [inner[name] for name in _PARTS[: len(inner)]]), is_transposed
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.namespace == "distfp8":
            # A compiled layer finds the weight on its module.
            blank = lambda weight: weight._rowwise_data.new_empty(0, dtype=weight.dtype)  # noqa: E731
            return func(*_compat.tree_map_only(cls, blank, args), **kwargs)
        if func.namespace == "c10d":
            raise RuntimeError(
                f"{func} cannot take a weight that exists only in FP8. Send a clone, and copy_ it back."
            )
        if written := [each for each in _compat.written_by(func, args, kwargs) if isinstance(each, cls)]:
            return _run_in_place(func, args, kwargs, written)
        weight = args[0] if args and isinstance(args[0], cls) else None
        if weight is not None and func in _SHARDING and _compat.running_frames(*_compat.FSDP_SHARDING):
            return func(weight._as_shard(), *args[1:], **kwargs)
        if weight is not None and (result := weight._without_values(func, args, kwargs)) is not None:
            return result
        if _compat.running_frames("distribute_tensor"):
            raise RuntimeError(_NO_DTENSOR)
        return _on_values(func, args, kwargs)

    def _as_shard(self) -> Float8Shard:
        if self.stored.stays_frozen:
            self.requires_grad = False
        if self.requires_grad or self.stored.form.split_axis is not None:
            raise RuntimeError(
                "FSDP2 cannot shard a weight that exists only in FP8, unless it is frozen and whole. Keep it "
                "in high precision, and pass fp8_all_gather=True."
            )
        return Float8Shard.of_whole(self.stored, Float8Weight)

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that has no need to decode."""
        if func in (aten.detach.default, aten.alias.default):
            return self._alias(self.is_transposed)
        if func is aten.as_strided.default and (tuple(args[1]), tuple(args[2])) == (
            self.shape,
            self.stride(),
        ):
            return self._alias(self.is_transposed)
        if func is aten.t.default or (
            func is aten.transpose.int and {dim % self.ndim - self.ndim for dim in args[1:]} == {-1, -2}
        ):
            return self._alias(not self.is_transposed)
        if func is _compat.TO_AND_PIN_MEMORY[0] and kwargs.get("dtype") in (None, self.dtype):
            device = torch.device(kwargs.get("device") or self.device)
            moved = self.stored.moved(device, self.dtype)
            moved.stays_frozen = not self.requires_grad and bool(_compat.running_frames(_compat.FSDP_MOVING))
            return Float8Weight(moved, self.is_transposed)
        if func.overloadpacket in _BLANKS:
            like = self._rowwise_data.new_empty((), dtype=self.dtype).expand(self.shape)
            return func(like, *args[1:], **kwargs)
        return None


class _ViewOfValues(_compat.WrapperTensor):
    """A view of a decoded weight. A plain one would swallow writes, and this one refuses them."""

    plain_values: Tensor

    def __new__(cls, values: Tensor) -> "_ViewOfValues":
        geometry: Any = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = _compat.new_wrapper(cls, values.shape, dtype=values.dtype, device=values.device, **geometry)
        self.plain_values = values
        return self

    def _best_values(self) -> Tensor:
        return self.plain_values

    def tolist(self) -> Any:
        return self.plain_values.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain_values.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain_values)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain_values"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "_ViewOfValues":
        return _ViewOfValues(inner["plain_values"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = _compat.written_by(func, args, kwargs or {})
        if any(isinstance(each, cls) for each in written):
            raise RuntimeError(
                f"{func} cannot change a part of a weight that exists only in FP8. Use copy_ on all of it."
            )
        if any(isinstance(each, Float8Weight) for each in written):
            return NotImplemented
        return _on_values(func, args, kwargs or {})


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kinds = Float8Weight, _ViewOfValues
    plain_args, plain_kwargs = _compat.tree_map_only(kinds, lambda each: each._best_values(), (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if not func.is_view:
        return result
    with torch.inference_mode(args[0].is_inference()):
        return _compat.tree_map_only(Tensor, _ViewOfValues, result)


def _run_in_place(func: Any, args: Any, kwargs: dict[str, Any], written: list[Float8Weight]) -> Any:
    """Arithmetic is exact while the high-precision values are kept, which is enough for initialization."""
    if func is aten.copy_.default:
        args[0]._write(args[1])
        return args[0]
    if func.overloadpacket not in OVERWRITES and not all(w.stored.is_kept or w.is_meta for w in written):
        raise RuntimeError(WOULD_ROUND.format(func))
    values = {id(weight): weight._best_values() for weight in written}
    plain_args, plain_kwargs = _compat.tree_map_only(
        Float8Weight,
        lambda weight: values[id(weight)] if id(weight) in values else weight._best_values(),
        (args, kwargs),
    )
    result = func(*plain_args, **plain_kwargs)
    for weight in written:
        weight._write(values[id(weight)])
    return written[0] if isinstance(result, Tensor) else result


def as_parameter(weight: Float8Weight, requires_grad: bool) -> nn.Parameter:
    _watch_optimizers()
    return nn.Parameter(weight, requires_grad)


def restored_weight(state: dict[str, Any], attributes: dict[str, Any], requires_grad: bool) -> Float8Weight:
    """Pickles name this function."""
    _watch_optimizers()
    weight = Float8Weight(StoredWeight.from_state(state), attributes.get("is_transposed", False))
    vars(weight).update(attributes)
    weight.requires_grad = requires_grad
    return weight


torch.serialization.add_safe_globals([restored_weight])


def _trained_by(optimizer: Optimizer) -> Iterator[Any]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            is_in_fp8 = type(weight) is not nn.Parameter and isinstance(
                plain_local(weight), Float8Weight | Float8Shard
            )
            if is_in_fp8 and (weight.requires_grad or weight.grad is not None):
                yield weight


def _before_step(optimizer: Optimizer, *_: object) -> None:
    for weight in _trained_by(optimizer):
        if not getattr(optimizer, "writes_fp8_weights", False):
            raise RuntimeError(
                f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot train a weight that exists "
                "only in FP8, because its updates would be rounded away. Use distfp8.optim.AdamW, or freeze "
                "the weight."
            )
        if not isinstance(weight, Float8Weight) or weight.is_transposed:
            raise RuntimeError(
                "a weight that exists only in FP8 cannot be trained if FSDP2 shards it, or if it is stored "
                "transposed, as a Conv1D's is. Freeze it, or convert a new model without frozen_weights."
            )


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for weight in _trained_by(optimizer):
        if optimizer.state.get(weight) and (weight.grad is not None or hasattr(weight, "main_grad")):
            weight.stored.note_step()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_compat.disable_dynamo(_before_step))
    register_optimizer_step_post_hook(_compat.disable_dynamo(_after_step))
