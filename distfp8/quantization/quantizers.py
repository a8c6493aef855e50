"""Quantizers: the one place that turns a tensor into FP8, for users, layers, FSDP2 and the debugger."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_reduce_max
from distfp8.parallel.layout import checked_group
from distfp8.quantization.tensor import Float8Tensor, Quantize, as_matrix, plain
from distfp8_kernels import PER_TENSOR, PLAIN_RULE, Block, Groups, QuantizedMatrix, ScaleRule, Source

# For the rowwise and the columnwise copy: a grid with each block's amax, or the parts of one for both.
Amax = tuple[Tensor | None, Tensor | None]
Fp8Copies = tuple[QuantizedMatrix | None, QuantizedMatrix | None]


class LayerCast(NamedTuple):
    """How a layer casts one copy, with its own scales and reductions."""

    block: Block
    function: Callable[[Tensor], QuantizedMatrix]


class Quantizer:
    """Makes `Float8Tensor`s with a scale for each block of `block_shape`. Gradients pass straight through.

    A subclass may override `quantize`, and return a `Float8Tensor` or a plain tensor.
    """

    block_shape, rule, with_amax_reduction = PER_TENSOR, PLAIN_RULE, False
    _layer_cast: LayerCast | None = None

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        block_shape: tuple[int | None, int | None] = (None, None),
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        if fp8_dtype not in kernels.FP8_MAX:
            raise ValueError(f"fp8_dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {fp8_dtype!r}")
        if len(block_shape) != 2 or any(
            side not in (None, 1, 2, 4, 8, 16, 32, 64, 128) for side in block_shape
        ):
            raise ValueError(
                f"block_shape must have two sides that divide 128 or are None, not {block_shape}"
            )
        if not 0 <= amax_epsilon < float("inf"):
            raise ValueError(f"amax_epsilon must be finite and not negative, not {amax_epsilon}")
        self.dtype, self.block_shape = fp8_dtype, Block(*block_shape)
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "quantize_impl") and cls.quantize is Quantizer.quantize:
            raise TypeError(f"{cls.__name__}: distfp8 never calls quantize_impl; override quantize")

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():  # In pickles of the first release, some are properties now.
            setattr(self, name, value)

    @property
    def force_pow_2_scales(self) -> bool:
        return self.rule.power_of_two

    @force_pow_2_scales.setter
    def force_pow_2_scales(self, value: bool) -> None:
        self.rule = self.rule._replace(power_of_two=value)

    @property
    def amax_epsilon(self) -> float:
        return self.rule.epsilon

    @amax_epsilon.setter
    def amax_epsilon(self, value: float) -> None:
        self.rule = self.rule._replace(epsilon=float(value))

    def measure(
        self,
        matrix: Source,
        rowwise: bool,
        columnwise: bool,
        out: Tensor | None = None,
        groups: Groups | None = None,
    ) -> Amax:
        """The amax, for ranks to reduce before they `cast`. `out` takes the parts of a whole tensor's.

        With `groups` of rows, no block crosses one, and each counts as a tensor of its own.
        """
        if groups is not None:
            amax = kernels.group_amax(
                matrix, groups, self.block_shape, rowwise=rowwise, columnwise=columnwise
            )
            return amax if out is None else (out.copy_(amax[not rowwise]), out)  # type: ignore[arg-type]
        if self.block_shape != PER_TENSOR:
            return kernels.block_amax(matrix, self.block_shape, rowwise=rowwise, columnwise=columnwise)
        parts = kernels.amax(matrix, out)
        return parts, parts

    def cast(
        self,
        matrix: Source,
        rowwise: bool,
        columnwise: bool,
        transposed: bool = True,
        amax: Amax | None = None,
        scale: Tensor | None = None,
        record_amax: Tensor | None = None,
        record_scale: Tensor | None = None,
        groups: Groups | None = None,
    ) -> Fp8Copies:
        """The copies that are asked for. Without an `amax` or a `scale`, `matrix` is measured on the way.

        Unless `transposed`, the columnwise copy is laid out like `matrix`, so that it can be gathered.
        `scale` and the two records are for one scale a tensor, or one for each of `groups`.
        """
        block = self.block_shape
        if groups is not None:
            return kernels.cast_groups(
                matrix,
                groups,
                self.dtype,
                block,
                rule=self.rule,
                rowwise=rowwise,
                columnwise=columnwise,
                amax=amax,
                scale=scale,
                record_amax=record_amax,
                record_scale=record_scale,
            )
        if columnwise and not transposed and self.rule.stochastic and block == PER_TENSOR:
            # The kernel rounds only a transposed copy in that way.
            first, second = self.cast(matrix, rowwise, True, True, amax, scale, record_amax, record_scale)
            assert second is not None
            data = kernels.transpose(second).data[: matrix.shape[0], : matrix.shape[1]]
            return first, QuantizedMatrix(data.contiguous(), second.scale_inv)
        if columnwise and not transposed and block.rows == block.cols and not self.rule.stochastic:
            copy = self.cast(
                matrix,
                True,
                False,
                True,
                amax and (amax[not rowwise], None),
                scale,
                record_amax,
                record_scale,
            )[0]
            return copy if rowwise else None, copy
        if block != PER_TENSOR:
            return kernels.cast_blocks(
                matrix,
                self.dtype,
                block,
                rule=self.rule,
                rowwise=rowwise,
                columnwise=columnwise,
                transposed=transposed,
                amax=amax,
            )
        return kernels.cast(
            matrix,
            self.dtype,
            scale=scale,
            amax=amax and amax[0],
            rule=self.rule,
            rowwise=rowwise,
            columnwise=columnwise,
            record_amax=record_amax,
            record_scale=record_scale,
        )

    def cast_alone(
        self,
        matrix: Tensor,
        rowwise: bool,
        columnwise: bool,
        scale: Tensor | None,
        amax: Tensor | None,
        group: ProcessGroup | None,
    ) -> Fp8Copies:
        """Outside a layer. With `scale`, the amax is folded into `amax`. Else it is reduced over `group`."""
        if scale is not None and amax is not None:
            return self.cast(
                matrix, rowwise, columnwise, scale=scale.detach().view(1), record_amax=amax.detach().view(1)
            )
        if group is None:
            return self.cast(matrix, rowwise, columnwise)
        parts = kernels.amax(matrix)
        all_reduce_max(parts, group)
        return self.cast(matrix, rowwise, columnwise, amax=(parts, parts))

    @contextlib.contextmanager
    def in_layer(self, cast: LayerCast) -> Iterator[None]:
        """While a layer hands this quantizer to a user's code, its casts are the layer's."""
        self._layer_cast = cast
        try:
            yield
        finally:
            self._layer_cast = None

    def _state(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """The scale to use, and where the amax goes."""
        return None, None

    def _group(self) -> ProcessGroup | None:
        return None

    def _cast(self, matrix: Tensor, rowwise: bool, columnwise: bool) -> Fp8Copies:
        """Pickles of a `Float8Tensor` name this method."""
        if self._layer_cast is not None:
            return self._layer_cast.function(matrix), None
        return self.cast_alone(matrix, rowwise, columnwise, *self._state(matrix.device), self._group())

    def __call__(self, tensor: Tensor) -> Float8Tensor:
        return self.quantize(tensor)

    def quantize(
        self, tensor: Tensor, *, out: Float8Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Float8Tensor:
        """`dtype` is the high-precision type that the result reports; by default that of `tensor`."""
        if out is None:
            return self._new(plain(tensor), dtype or tensor.dtype)
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out has {out.dtype}")
        return self.update_quantized(tensor, out)

    def _new(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        usage = self.rowwise_usage, self.columnwise_usage
        if not torch.compiler.is_dynamo_compiling():
            return Quantize.apply(tensor, self._cast, dtype, *usage)
        from distfp8.quantization import traced_casts

        block, rule, group = self.block_shape, self.rule, self._group()
        extents, name = (block.rows or 0, block.cols or 0), None if group is None else group.group_name
        options = (float(rule.margin), rule.epsilon, rule.power_of_two, rule.e8m0)
        return traced_casts.quantize(
            tensor, *self._state(tensor.device), dtype, usage, self.dtype, extents, options, name
        )

    def update_quantized(self, src: Tensor, dst: Float8Tensor) -> Float8Tensor:
        """Casts `src` into the memory of `dst`, scale included."""
        return dst._write(self._cast, src)

    def make_empty(
        self, shape: Sequence[int], *, dtype: torch.dtype = torch.float32, device: Any = None
    ) -> Float8Tensor:
        """A tensor of zeros to write into."""
        zeros = as_matrix(torch.zeros(tuple(shape), device=device))
        if self._layer_cast is None:
            copies = self.cast(zeros, self.rowwise_usage, self.columnwise_usage)
        else:
            copies = shared_quantizer(self.dtype, self._layer_cast.block, self.rule).cast(zeros, True, False)
        return Float8Tensor(shape, dtype, *copies, self._cast)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Chooses the copies that later casts make. None leaves a choice as it is."""
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise


class Float8Quantizer(Quantizer):
    """Casts with `scale` and folds the input's amax into `amax`. Both are held by reference."""

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(fp8_dtype, rowwise=rowwise, columnwise=columnwise)
        for name, value in (("scale", scale), ("amax", amax)):
            if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.numel() != 1:
                raise ValueError(f"{name} must be a float32 tensor with one element")
        self.scale, self.amax = scale, amax

    def _state(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        if not device == self.scale.device == self.amax.device:
            raise ValueError(f"the tensor is on {device}, but the quantizer on {self.scale.device}")
        return self.scale, self.amax


class Float8CurrentScalingQuantizer(Quantizer):
    """Takes the scale from the tensor itself. It keeps no state, so it follows the tensor's device.

    `with_amax_reduction` shares the scale over `amax_reduction_group`, or over all ranks if that is None.
    """

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        device: Any = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: ProcessGroup | None = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        super().__init__(
            fp8_dtype,
            rowwise=rowwise,
            columnwise=columnwise,
            force_pow_2_scales=force_pow_2_scales,
            amax_epsilon=amax_epsilon,
        )
        if amax_reduction_group is not None and not with_amax_reduction:
            raise ValueError("amax_reduction_group needs with_amax_reduction=True")
        self.device = device
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group

    def _group(self) -> ProcessGroup | None:
        if not self.with_amax_reduction:
            return None
        group = dist.group.WORLD if self.amax_reduction_group is None else self.amax_reduction_group
        return checked_group(group, "amax_reduction_group")


class Float8BlockQuantizer(Quantizer):
    """One scale for 1x128 values (`block_scaling_dim` 1) or for 128x128 (2)."""

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(
            fp8_dtype,
            rowwise=rowwise,
            columnwise=columnwise,
            force_pow_2_scales=force_pow_2_scales,
            amax_epsilon=amax_epsilon,
        )
        self.block_scaling_dim = block_scaling_dim

    @property
    def block_scaling_dim(self) -> int:
        return 1 if self.block_shape.rows == 1 else 2

    @block_scaling_dim.setter
    def block_scaling_dim(self, value: int) -> None:
        if value not in (1, 2):
            raise ValueError(f"block_scaling_dim must be 1 or 2, not {value!r}")
        self.block_shape = kernels.BLOCK_1X128 if value == 1 else kernels.BLOCK_128X128


class MXFP8Quantizer(Quantizer):
    """One E8M0 scale for 32 values."""

    block_shape, rule = kernels.BLOCK_1X32, kernels.MX_RULE

    def __init__(self, fp8_dtype: torch.dtype, *, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(fp8_dtype, rowwise=rowwise, columnwise=columnwise, block_shape=kernels.BLOCK_1X32)


def new_quantizer(dtype: torch.dtype, block: Block, rule: ScaleRule) -> Quantizer:
    """Of the class that users know these blocks by."""
    quantizer: Quantizer
    if block == PER_TENSOR:
        quantizer = Float8CurrentScalingQuantizer(dtype)
    elif block in (kernels.BLOCK_1X128, kernels.BLOCK_128X128):
        quantizer = Float8BlockQuantizer(dtype, block_scaling_dim=1 + (block.rows == block.cols))
    elif block == kernels.BLOCK_1X32 and rule.e8m0:
        quantizer = MXFP8Quantizer(dtype)
    else:
        quantizer = Quantizer(dtype, block_shape=block)
    quantizer.rule = rule
    return quantizer


# For the library's own casts. Users never see these, so nobody changes them.
shared_quantizer = functools.cache(new_quantizer)
