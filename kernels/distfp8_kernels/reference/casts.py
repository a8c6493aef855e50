"""Amax, scales, casts and transposes."""

import math

import torch
from torch import Tensor

from distfp8_kernels.formats import FP8_MAX, FP32_MAX, PER_ROW, Block, ScaleRule, aligned
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.reference.stochastic_rounding import round_stochastically

_EXPONENT_BITS = 0x7F800000
# These go with tensors on any device.
_LIMITS = {limit: torch.tensor(limit, dtype=torch.float32, device="cpu") for limit in FP8_MAX.values()}
_LINES = PER_ROW, PER_ROW.transposed()


def _in_fp32(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.float()


def _finite_sizes(x: Tensor) -> Tensor:
    return x.abs().nan_to_num_(0.0, 0.0)


def _finite_amax(x: Tensor) -> Tensor:
    """One fp32 element."""
    if not x.numel():
        return x.new_zeros(1, dtype=torch.float32)
    return _in_fp32(_finite_sizes(x).max().view(1))


def _divide(limit: float, denominator: Tensor) -> Tensor:
    # `number / tensor` is a reciprocal and a product, which rounds twice.
    # Fake tensors refuse real ones.
    numerator = _LIMITS[limit] if type(denominator) is Tensor else torch.full_like(denominator, limit)
    return torch.div(numerator, denominator)


def _e8m0_exponent(amax: Tensor, fp8_max: float) -> Tensor:
    bits = (amax * amax.new_full((), fp8_max).reciprocal()).view(torch.int32)
    # Any mantissa bit rounds up. 2**-127 itself is the subnormal with only the first one set.
    return torch.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0)


def scale_from_amax(amax: Tensor, fp8_max: float, rule: ScaleRule) -> Tensor:
    if rule.e8m0:
        return ((254 - _e8m0_exponent(amax, fp8_max)) << 23).view(torch.float32)
    if rule.epsilon:
        amax = amax.clamp_min(rule.epsilon)
    # An amax of 0 gives the scale 1.
    scale = _divide(fp8_max, torch.threshold(amax, 0.0, fp8_max))
    if rule.margin:
        scale = torch.where(amax > 0, scale / torch.full_like(scale, 2.0**rule.margin), 1.0)
    scale.clamp_max_(FP32_MAX)
    if rule.power_of_two:
        scale.view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    return scale


def scale_inv_from_amax(amax: Tensor, fp8_max: float, rule: ScaleRule) -> Tensor:
    if rule.e8m0:
        return _e8m0_exponent(amax, fp8_max).to(torch.uint8).view(torch.float8_e8m0fnu)
    return scale_from_amax(amax, fp8_max, rule).reciprocal()


def _to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype, fits: bool) -> Tensor:
    """`fits` says that the scale came from the amax of `x` itself, so that nothing rounds past the limit."""
    if fits:
        scaled = torch.mul(x, scale).nan_to_num_(math.nan, math.nan, math.nan)
    else:
        limit = FP8_MAX[dtype]
        scaled = _in_fp32(x).nan_to_num(math.nan, math.nan, math.nan).mul_(scale).clamp_(-limit, limit)
    return scaled.to(dtype=dtype).contiguous()


def _to_fp8_stochastically(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scaled = _in_fp32(x).nan_to_num(math.nan, math.nan, math.nan).mul_(scale)
    return round_stochastically(scaled, dtype).to(dtype=dtype).contiguous()


def amax(x: Tensor, out: Tensor) -> None:
    out.copy_(_finite_amax(x))


def cast(
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None,
    amax: Tensor | None,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    record_amax: Tensor | None,
    record_scale: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    fits = scale is None and amax is None and rule.margin >= 0
    if scale is None:
        amax = _finite_amax(x) if amax is None else amax.amax(0, True)
        scale = scale_from_amax(amax, FP8_MAX[dtype], rule)
    if record_amax is not None:
        record_amax.clamp_min_(_finite_amax(x) if amax is None else amax)
    if record_scale is not None:
        record_scale.copy_(scale)
    if rule.stochastic and columnwise:
        first = _to_fp8(x, scale, dtype, fits) if rowwise else None
        return first, transpose(_to_fp8_stochastically(x, scale, dtype)), scale.reciprocal()
    data = _to_fp8(x, scale, dtype, fits)
    return data if rowwise else None, transpose(data) if columnwise else None, scale.reciprocal()


def _amax_of_blocks(sizes: Tensor, block: Block) -> Tensor:
    if block in _LINES and sizes.numel():
        return _in_fp32(sizes.amax(1 if block.rows else 0, True))
    rows, cols = block.grid(*sizes.shape)
    if not sizes.numel():
        return sizes.new_zeros((rows, cols), dtype=torch.float32)
    height, width = block.rows or sizes.shape[0], block.cols or sizes.shape[1]
    if sizes.shape != (rows * height, cols * width):
        missing = 0, cols * width - sizes.shape[1], 0, rows * height - sizes.shape[0]
        sizes = torch.nn.functional.pad(sizes, missing)
    return _in_fp32(sizes.reshape(rows, height, cols, width).amax((1, 3)))


def block_amax(
    x: Tensor, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    sizes = _finite_sizes(x)
    return (
        _amax_of_blocks(sizes, block) if rowwise else None,
        _amax_of_blocks(sizes, block.transposed()) if columnwise else None,
    )


def per_element(scales: Tensor, like: Tensor, block: Block) -> Tensor:
    if block in _LINES and scales.dtype is torch.float32:
        return scales
    return QuantizedMatrix(like, scales, block).element_scale_inv()


def cast_in_blocks(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    amax: Tensor | None,
    stochastic: bool = False,
) -> QuantizedMatrix:
    fits = amax is None and rule.margin >= 0
    amax = _amax_of_blocks(_finite_sizes(x), block) if amax is None else amax
    scale = scale_from_amax(amax, FP8_MAX[dtype], rule)
    scale_inv = scale_inv_from_amax(amax, FP8_MAX[dtype], rule) if rule.e8m0 else scale.reciprocal()
    scale = per_element(scale, x, block)
    data = _to_fp8_stochastically(x, scale, dtype) if stochastic else _to_fp8(x, scale, dtype, fits)
    return QuantizedMatrix(data, scale_inv, block)


def cast_blocks(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    transposed: bool,
    row_amax: Tensor | None,
    column_amax: Tensor | None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    first = cast_in_blocks(x, dtype, block, rule, row_amax) if rowwise else None
    if not columnwise:
        return first, None
    second = first if block == block.transposed() else None
    if second is None or rule.stochastic:
        amax = column_amax if second is None else row_amax
        second = cast_in_blocks(x, dtype, block.transposed(), rule, amax, rule.stochastic)
    if transposed:
        second = QuantizedMatrix(transpose(second.data), second.scale_inv.t(), block)
    return first, second


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    return matrix.dequantize(dtype).contiguous()


def transpose(data: Tensor) -> Tensor:
    rows, cols = data.shape
    if rows % 16 == 0 and rows:
        return torch.t_copy(data)
    result = data.new_zeros((cols, aligned(rows)), dtype=torch.uint8)
    result[:, :rows] = data.view(torch.uint8).t()
    return result.view(data.dtype)


def rolled(history: Tensor) -> Tensor:
    result = history.roll(-1, 0)
    result[0].zero_()
    return result


def update_scales(history: Tensor, scale: Tensor, fp8_max: float, rule: ScaleRule, most_recent: bool) -> None:
    used = history[0] > 0
    amax = history[0] if most_recent else history.amax(0)
    scale.copy_(torch.where(used, scale_from_amax(amax, fp8_max, rule), scale))
    history.copy_(torch.where(used, rolled(history), history))
