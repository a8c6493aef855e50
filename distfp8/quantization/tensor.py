"""`Float8Tensor`: FP8 bytes and their scales, which look like the tensor that they came from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8 import _compat
from distfp8.compile.compiler_state import call_whole
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix

# Casts a 2-D tensor: (tensor, rowwise, columnwise) -> the two copies.
CastFunction = Callable[[Tensor, bool, bool], tuple[QuantizedMatrix | None, QuantizedMatrix | None]]
# The blocks of the rowwise and of the columnwise copy, as plain tuples, and the dtype that a tensor reports.
_Metadata = tuple[Any, Any, torch.dtype]
_COPIES = ("_rowwise", "_columnwise")


def as_matrix(tensor: Tensor) -> Tensor:
    """[tokens, features]. Unlike reshape(-1, n), this works with no elements."""
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.reshape(1, tensor.numel())


def _matrix_of(data: Tensor | None, scale_inv: Tensor | None, block: Any) -> QuantizedMatrix | None:
    return None if data is None or scale_inv is None else QuantizedMatrix(data, scale_inv, Block(*block))


class Quantize(torch.autograd.Function):
    """Gradients pass straight through."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, cast: CastFunction, dtype: torch.dtype, rowwise: bool, columnwise: bool
    ) -> "Float8Tensor":
        return Float8Tensor(tensor.shape, dtype, *cast(as_matrix(tensor), rowwise, columnwise), cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None, None


class _AsMatrix(torch.autograd.Function):
    """Unlike torch's views, this keeps both copies, whatever their blocks."""

    @staticmethod
    def forward(ctx: Any, tensor: "Float8Tensor") -> "Float8Tensor":
        ctx.shape = tensor.shape
        shape = tensor.shape[:-1].numel(), tensor.shape[-1]
        return Float8Tensor(shape, tensor.dtype, tensor._rowwise, tensor._columnwise)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.reshape(ctx.shape)


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: "Float8Tensor", dtype: torch.dtype) -> Tensor:
        return tensor._decode(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Float8Tensor(_compat.WrapperTensor):
    """Reports the original shape and dtype. Torch operations on it see the dequantized values.

    It holds a rowwise copy, a transposed (columnwise) one, or both. Quantizers make it.
    """

    _rowwise_data: Tensor | None
    _rowwise_scale_inv: Tensor | None
    _columnwise_data: Tensor | None
    _columnwise_scale_inv: Tensor | None
    _blocks: tuple[Any, Any]
    _recast: CastFunction | None
    _refuses_writes: bool

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        rowwise: QuantizedMatrix | None,
        columnwise: QuantizedMatrix | None = None,
        recast: CastFunction | None = None,
    ) -> "Float8Tensor":
        held = rowwise or columnwise
        if held is None:
            raise ValueError("a Float8Tensor needs a rowwise or a columnwise copy")
        self = _compat.new_wrapper(cls, shape, dtype=dtype, device=held.data.device)
        self._hold(rowwise, columnwise)
        self._recast, self._refuses_writes = recast, False
        return self

    def _hold(self, rowwise: QuantizedMatrix | None, columnwise: QuantizedMatrix | None) -> None:
        for name, copy in zip(_COPIES, (rowwise, columnwise), strict=True):
            setattr(self, name + "_data", copy and copy.data)
            setattr(self, name + "_scale_inv", copy and copy.scale_inv)
        self._blocks = rowwise and tuple(rowwise.block), columnwise and tuple(columnwise.block)

    @property
    def _rowwise(self) -> QuantizedMatrix | None:
        return _matrix_of(self._rowwise_data, self._rowwise_scale_inv, self._blocks[0])

    @property
    def _columnwise(self) -> QuantizedMatrix | None:
        return _matrix_of(self._columnwise_data, self._columnwise_scale_inv, self._blocks[1])

    def __tensor_flatten__(self) -> tuple[list[str], _Metadata]:
        held = [name for name, block in zip(_COPIES, self._blocks, strict=True) if block is not None]
        return [name + part for name in held for part in ("_data", "_scale_inv")], (*self._blocks, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], metadata: _Metadata, size: Any, _: Any
    ) -> "Float8Tensor":
        rowwise, columnwise = (
            _matrix_of(inner.get(name + "_data"), inner.get(name + "_scale_inv"), block)
            for name, block in zip(_COPIES, metadata, strict=False)
        )
        return Float8Tensor(size, metadata[2], rowwise, columnwise)

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tells the compiler that the gradient is a plain tensor, which it then asks for its parts."""
        gradient = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        vars(gradient)["__tensor_flatten__"] = lambda: ([], None)
        return gradient

    def _matrix(self) -> QuantizedMatrix:
        """The rowwise copy, or the columnwise one seen the same way round."""
        if self._rowwise is not None:
            return self._rowwise
        assert self._columnwise is not None
        return self._columnwise.untransposed(self.shape[:-1].numel())

    def _decode(self, dtype: torch.dtype) -> Tensor:
        return self._matrix().dequantize(dtype).reshape(self.shape).contiguous().detach()

    @property
    def fp8_data(self) -> Tensor:
        """The FP8 values, in this tensor's shape."""
        return self._matrix().data.reshape(self.shape)

    @property
    def scale_inv(self) -> Tensor:
        """What `fp8_data` is multiplied by: one fp32 or E8M0 value for each block."""
        return self._matrix().scale_inv

    @property
    def block_shape(self) -> Block:
        """(rows, cols) that share a scale, with None for a whole axis."""
        return self._matrix().block

    @property
    def _data(self) -> Tensor:
        return self.fp8_data.view(torch.uint8)

    @property
    def _fp8_dtype(self) -> torch.dtype:
        return self._matrix().data.dtype

    _scale_inv = scale_inv

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values in high precision. Gradients pass straight through."""
        return call_whole(self, "_dequantize", dtype or self.dtype)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        return Dequantize.apply(self, dtype)

    def _as_matrix(self) -> "Float8Tensor":
        return _AsMatrix.apply(self)

    def _operand(self, columnwise: bool) -> QuantizedMatrix | None:
        """The copy for one of its GEMMs, laid out like the tensor. None if it has only the other."""
        copy = self._matrix()
        if copy.block.rows == copy.block.cols:
            return copy
        if columnwise and self._columnwise is not None:
            return self._columnwise.untransposed(self.shape[:-1].numel())
        contracted = copy.block.rows if columnwise else copy.block.cols
        return None if contracted == 1 else copy

    def quantize_(self, source: Tensor) -> "Float8Tensor":
        """Replaces the contents by `source`, cast with the quantizer that made this tensor."""
        return self._write(self._recast, source)

    def _viewing(self, data: Tensor) -> "Float8Tensor":
        view = Float8Tensor(data.shape, self.dtype, QuantizedMatrix(as_matrix(data), self.scale_inv))
        view._refuses_writes = True
        return view

    def _write(self, cast: CastFunction | None, source: Tensor) -> "Float8Tensor":
        if self._refuses_writes:
            raise RuntimeError("a view of a Float8Tensor cannot be changed in place")
        if cast is None:
            raise RuntimeError("this Float8Tensor does not know its quantizer: use its update_quantized")
        if source.shape != self.shape:
            raise ValueError(f"cannot write shape {tuple(source.shape)} into shape {tuple(self.shape)}")
        ours = (self._rowwise, self._columnwise)
        made = cast(as_matrix(plain(source).detach()), *map(bool, ours))
        for old, new in zip(ours, made, strict=True):
            if old is not None and new is not None:
                old.copy_(new)
        if ours[0] is not None and made[1] is None:
            self._hold(ours[0], None)  # A layer's quantizer makes one copy, and the other would be stale.
        torch.autograd.graph.increment_version(self)
        return self

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Makes or drops a copy. None leaves it as it is."""
        rowwise = bool(self._rowwise) if rowwise_usage is None else rowwise_usage
        columnwise = bool(self._columnwise) if columnwise_usage is None else columnwise_usage
        if not (rowwise or columnwise):
            raise ValueError("a Float8Tensor needs a rowwise or a columnwise copy")
        matrix = self._matrix()
        lacks = (rowwise and not self._rowwise) or (columnwise and not self._columnwise)
        if lacks and matrix.block != matrix.block.transposed():
            raise ValueError("with these blocks, one copy cannot be made from the other: quantize again")
        self._hold(
            dataclasses.replace(matrix, data=matrix.data.contiguous()) if rowwise else None,
            (self._columnwise or kernels.transpose(matrix)) if columnwise else None,
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Float8Tensor({self._decode(self.dtype)}, {self._fp8_dtype}, scale_inv={self.scale_inv})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            source = args[0]
            copies = (source._rowwise, source._columnwise)
            if func is aten.clone.default:
                copies = copies[0] and copies[0].clone(), copies[1] and copies[1].clone()
            result = cls(source.shape, source.dtype, *copies, source._recast)
            result._refuses_writes = source._refuses_writes and func is not aten.clone.default
            return result
        if func.is_view and func is not aten.view.dtype and args[0].block_shape == PER_TENSOR:
            # A decoded copy would swallow writes. These views refuse them.
            views = func(args[0].fp8_data.contiguous(), *args[1:], **kwargs)
            return _compat.tree_map_only(Tensor, args[0]._viewing, views)
        if func is aten.copy_.default and isinstance(args[0], cls):
            return args[0].quantize_(args[1].expand(args[0].shape))
        if any(isinstance(tensor, cls) for tensor in _compat.written_by(func, args, kwargs)):
            raise RuntimeError(f"{func} cannot change a Float8Tensor in place; use quantize_ or copy_")
        args, kwargs = _compat.tree_map_only(cls, lambda tensor: tensor._decode(tensor.dtype), (args, kwargs))
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, Float8Tensor) else tensor


def as_input(tensor: Tensor) -> Tensor:
    """`as_matrix` for a GEMM, which may use the bytes of a `Float8Tensor`."""
    if isinstance(tensor, Float8Tensor) and tensor.dim() != 2:
        return call_whole(tensor, "_as_matrix")
    return as_matrix(tensor)
