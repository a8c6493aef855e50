"""Tensors in, tensors out. Each function runs a Triton kernel or its PyTorch reference.

Inputs are 2-D, of any shape and stride. Nothing here waits for the device. The package is private to distfp8.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for, producer_backend
from distfp8_kernels.devices import block_scaling_support, fp8_support, mxfp8_support
from distfp8_kernels.formats import (
    AMAX_PARTS,
    BLOCK_1X32,
    BLOCK_1X128,
    BLOCK_32X32,
    BLOCK_128X128,
    FP8_MAX,
    HIGH_PRECISION_DTYPES,
    MX_RULE,
    PER_ROW,
    PER_TENSOR,
    PLAIN_RULE,
    Block,
    ScaleRule,
    aligned,
)
from distfp8_kernels.grouped import cast_groups, group_amax, group_column_sums, grouped_gemm, grouped_mm
from distfp8_kernels.groups import Groups
from distfp8_kernels.inputs import check_block, materialize, readable
from distfp8_kernels.matrix import MatrixForm, Operand, QuantizedMatrix, join
from distfp8_kernels.producers import (
    Activated,
    ActivationGradient,
    Normalized,
    Producer,
    Source,
    check_operand,
)


def _check_amax(amax: Tensor | None, block: Block, x: Source) -> None:
    grid = block.grid(*x.shape)
    if None in block if amax is None else (amax.shape != grid or amax.dtype != torch.float32):
        raise ValueError(f"the amax of {block} must be a float32 tensor of shape {grid}")


def column_sums(x: Source, dtype: torch.dtype | None) -> Tensor:
    """The sum of the rows of `x`: the gradient of a bias."""
    if isinstance(x, ActivationGradient) and x.sums_columns:
        if x.partial_sums is None:
            materialize(x)
        assert x.partial_sums is not None
        dtype = dtype or x.dtype
        return producer_backend(x, dtype).add_up(x.partial_sums, dtype)
    return materialize(x).sum(0, dtype=dtype)


def probs_gradient(gradient: ActivationGradient) -> Tensor:
    """The gradient of `gradient.probs`. Ask after its cast, which leaves the partial sums."""
    if gradient.probs is None:
        raise ValueError("this activation has no probabilities")
    if gradient.probs_sums is None:
        materialize(gradient)
    assert gradient.probs_sums is not None
    return gradient.probs_sums.sum(1).to(gradient.probs.dtype)


def norm_backward(
    dy: Tensor, norm: Normalized, for_parameters: bool = True, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`, each in its own dtype. `norm` has its statistics.

    `residual` is another gradient of `x`, which is added.
    """
    if residual is not None:
        check_operand("residual", residual, norm.shape, norm.device)
    check_operand("dy", dy, norm.shape, norm.device)
    return producer_backend(norm, dy.dtype).norm_backward(dy, norm, for_parameters, residual)


def amax(x: Source, out: Tensor | None = None) -> Tensor:
    """`AMAX_PARTS` fp32 values whose maximum is the largest finite magnitude in `x`, or 0."""
    x = readable(x)
    if out is None:
        out = x.new_empty(AMAX_PARTS, dtype=torch.float32)
    backend_for(x).amax(x, out)
    return out


def cast(
    x: Source,
    dtype: torch.dtype,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    rule: ScaleRule = PLAIN_RULE,
    rowwise: bool = True,
    columnwise: bool = False,
    record_amax: Tensor | None = None,
    record_scale: Tensor | None = None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    """Reads `x` once and returns its FP8 copy and its transposed FP8 copy, each if asked for.

    The result is round_to_nearest_even(saturate(fp32(x) * scale)), and NaN where `x` is not finite.
    Give `scale`, or the `amax` parts that `rule` makes a scale from, or neither to have `x` measured in a
    read of its own. The amax, given or found, is folded into `record_amax` by maximum, and the scale that
    was used is written to `record_scale`. With `rule.stochastic` the second copy is rounded stochastically.
    """
    x = readable(x)
    if scale is not None and amax is not None:
        raise ValueError("cast takes scale or amax, not both")
    data, transposed, scale_inv = backend_for(x).cast(
        x, dtype, scale, amax, rule, rowwise, columnwise, record_amax, record_scale
    )
    return (
        None if data is None else QuantizedMatrix(data, scale_inv),
        None if transposed is None else QuantizedMatrix(transposed, scale_inv),
    )


def block_amax(
    x: Source, block: Block, *, rowwise: bool = True, columnwise: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """Reads `x` once and returns the largest finite magnitude of each block of `cast_blocks`' two copies.

    They are contiguous fp32 grids over `x`: of `block`, and of `block.transposed()`.
    """
    x = readable(x)
    check_block(block)
    return backend_for(x).block_amax(x, block, rowwise, columnwise)


def cast_blocks(
    x: Source,
    dtype: torch.dtype,
    block: Block,
    *,
    rule: ScaleRule = PLAIN_RULE,
    rowwise: bool = True,
    columnwise: bool = False,
    transposed: bool = True,
    amax: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    """As `cast`, with a scale for each `block` of `x`, and for each `block` of its transpose.

    Without `transposed` the second copy keeps the layout of `x`, for gathering along rows. `amax` is what
    `block_amax` returns. Without it, blocks of a fixed size are measured in the same read, and so are the
    rows of a first copy alone, up to a length.
    """
    x = readable(x)
    check_block(block)
    if amax is None:
        amax = None, None
    else:
        for given, shape, wanted in zip(
            amax, (block, block.transposed()), (rowwise, columnwise), strict=True
        ):
            if wanted:
                _check_amax(given, shape, x)
    return backend_for(x).cast_blocks(x, dtype, block, rule, rowwise, columnwise, transposed, *amax)


def transpose(matrix: QuantizedMatrix) -> QuantizedMatrix:
    if matrix.groups is not None:
        raise ValueError("a grouped copy cannot be transposed: cast_groups makes both copies")
    scale_inv = matrix.scale_inv if matrix.block == PER_TENSOR else matrix.scale_inv.t()
    return QuantizedMatrix(
        backend_for(matrix.data).transpose(matrix.data), scale_inv, matrix.block.transposed()
    )


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """As `matrix.dequantize`, for one without groups: contiguous, and in one launch."""
    if matrix.groups is not None:
        raise ValueError("only its own method can dequantize a grouped copy")
    return backend_for(matrix.data).dequantize(matrix, dtype)


def update_scales(history: Tensor, scale: Tensor, fp8_max: float, rule: ScaleRule, most_recent: bool) -> None:
    """The delayed-scaling update of every column of `history` whose first row is not 0, in place.

    The scale comes from the column's maximum, or with `most_recent` from its first row. Then
    [now, h1, h2, h3] becomes [0, h2, h3, now].
    """
    backend_for(history).update_scales(history, scale, fp8_max, rule, most_recent)


_told_of_emulation = False


def _mention_emulation(device: torch.device) -> None:
    global _told_of_emulation
    native, reason = mxfp8_support(device)
    if not native:
        _told_of_emulation = True
        warnings.warn(f"{reason}. MXFP8 is emulated: the same numbers, without the speed.", stacklevel=3)


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    out: Tensor | Sequence[Tensor] | None = None,
    accumulate: bool = False,
) -> Tensor:
    """a @ b.T + bias in `dtype`, written to `out` if that is given. The two may have any blocks.

    With `accumulate` the fp32 result is added to `out`, and only the sum is rounded.
    `grouped_gemm` says what grouped operands give.
    """
    if a.block.cols == 32 and not _told_of_emulation and a.is_mx() and b.is_mx():
        _mention_emulation(a.data.device)
    if a.groups is not None or b.groups is not None:
        return grouped_gemm(a, b, dtype, bias, fast_accum, out, accumulate)
    if not (out is None or isinstance(out, Tensor)):
        raise TypeError("only a grouped wgrad takes a sequence as its out")
    if accumulate and (out is None or out.dtype != dtype):
        raise ValueError(f"gemm needs an out of {dtype} to accumulate into")
    (rows, depth), (cols, other_depth) = a.data.shape, b.data.shape
    if depth != other_depth and aligned(depth) != aligned(other_depth):
        raise ValueError(f"gemm cannot contract {rows, depth} with {cols, other_depth}")
    if out is not None and out.shape != (rows, cols):
        raise ValueError(f"gemm's out is {tuple(out.shape)}, not {rows, cols}")
    if bias is not None and bias.shape != (cols,):
        raise ValueError(f"gemm's bias is {tuple(bias.shape)}, not {(cols,)}")
    return backend_for(a.data).gemm(a, b, dtype, bias, fast_accum, out, accumulate)


def statistics(x: Tensor, buffer: Tensor) -> None:
    """Fills a blank `statistics_buffer` with the sums and extremes of `x`, in one pass."""
    if readable(x).numel():
        backend_for(x).statistics(x, buffer)


def fp8_statistics(x: Tensor, copy: QuantizedMatrix, buffer: Tensor) -> None:
    """Fills a blank `statistics_buffer` with what `copy`, of the same shape, lost of `x`, in one pass."""
    if readable(x).numel():
        backend_for(x).fp8_statistics(x, copy, buffer)
