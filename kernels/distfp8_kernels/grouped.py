"""The casts and GEMMs of experts: all groups of a matrix at once, each as if it were alone."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for
from distfp8_kernels.formats import PER_TENSOR, PLAIN_RULE, Block, ScaleRule, aligned
from distfp8_kernels.groups import Groups
from distfp8_kernels.inputs import check_block, materialize, readable
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.producers import Source

# By the `group_axis` of each operand.
_KINDS = {(0, 0): "fprop", (0, 1): "dgrad", (1, 1): "wgrad"}
_DESCRIPTION = attrgetter("shape", "dtype", "device")


def _check_rows(rows: int, device: torch.device, groups: Groups) -> None:
    if rows != groups.rows:
        raise ValueError(f"the groups are of {groups.rows} rows, but the matrix has {rows}")
    # A device with no index is the current one.
    if device != groups.device and (device.type != groups.device.type or groups.device.index is not None):
        raise ValueError(f"the groups are on {groups.device}, but the matrix is on {device}")


def _check_fp32(name: str, tensor: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    is_laid_out = tensor is not None and (tensor.is_contiguous() or name in ("scale", "record_amax"))
    if not is_laid_out or _DESCRIPTION(tensor) != (shape, torch.float32, device):
        raise ValueError(f"{name} must be a contiguous float32 tensor of shape {shape} on {device}")


def group_amax(
    x: Source, groups: Groups, block: Block, *, rowwise: bool = True, columnwise: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """As `block_amax`, with the grids of the groups one below the other, and 0 past the last.

    For `PER_TENSOR` both are one vector.
    """
    x = readable(x)
    check_block(block)
    _check_rows(x.shape[0], x.device, groups)
    if block != PER_TENSOR:
        return backend_for(x).group_amax(x, groups, block, rowwise, columnwise)
    amax = backend_for(x).group_amax(x, groups, block, True, False)[0].view(-1)
    return amax, amax


def cast_groups(
    x: Source,
    groups: Groups,
    dtype: torch.dtype,
    block: Block,
    *,
    rule: ScaleRule = PLAIN_RULE,
    rowwise: bool = True,
    columnwise: bool = False,
    amax: tuple[Tensor | None, Tensor | None] | None = None,
    scale: Tensor | None = None,
    record_amax: Tensor | None = None,
    record_scale: Tensor | None = None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    """`cast` or `cast_blocks` of each group. `amax` is what `group_amax` returns.

    The last three go with `PER_TENSOR`, and have an entry for each group, even an empty one, whose own
    amax is 0. `scale` and `record_amax` have any stride.
    """
    x = readable(x)
    check_block(block)
    _check_rows(x.shape[0], x.device, groups)
    if not (rowwise or columnwise):
        raise ValueError("cast_groups must make at least one copy")
    first, second = amax or (None, None)
    vectors = {"scale": scale, "record_amax": record_amax, "record_scale": record_scale}
    if block == PER_TENSOR:
        first = second = second if first is None else first
        if scale is not None and first is not None:
            raise ValueError("cast_groups takes scale or amax, not both")
        for name, vector in (*vectors.items(), ("amax", first)):
            if vector is not None:
                _check_fp32(name, vector, (len(groups),), x.device)
    elif any(vector is not None for vector in vectors.values()):
        raise ValueError(f"scale, record_amax and record_scale are for per-tensor scales, not for {block}")
    elif amax is not None:
        for given, shape, wanted in (first, block, rowwise), (second, block.transposed(), columnwise):
            if wanted and (given is not None or None in block):
                _check_fp32(f"the amax of {shape}", given, groups.grid(shape, x.shape[1]), x.device)
    return backend_for(x).cast_groups(
        x, groups, dtype, block, rule, rowwise, columnwise, first, second, scale, record_amax, record_scale
    )


def group_column_sums(x: Source, groups: Groups, dtype: torch.dtype | None) -> Tensor:
    """The sum of the rows of each group: the gradient of the experts' biases."""
    _check_rows(x.shape[0], x.device, groups)
    dtype = dtype or x.dtype
    backend = reference if torch.float64 in (x.dtype, dtype) else backend_for(x)
    return backend.group_column_sums(materialize(x), groups, dtype)


def _checked_groups(matrix: QuantizedMatrix) -> Groups:
    """A misfit raises, before a kernel reads past the data or the scales."""
    groups, block, (rows, cols) = matrix.groups, matrix.block, matrix.data.shape
    if groups is None:
        raise ValueError("gemm cannot multiply a grouped operand by one without groups")
    check_block(block)
    _check_rows(groups.rows if matrix.group_axis else rows, matrix.data.device, groups)
    if matrix.group_axis and cols != groups.padded_rows(block):
        raise ValueError(f"these groups fill {groups.padded_rows(block)} columns, not {cols}")
    grid = groups.grid(block.transposed(), rows)[::-1] if matrix.group_axis else groups.grid(block, cols)
    shape = (len(groups),) if block == PER_TENSOR else grid
    if matrix.scale_inv.shape != shape:
        raise ValueError(f"the scales of {block} must be {shape}, not {tuple(matrix.scale_inv.shape)}")
    return groups


def _check_result(
    kind: str,
    count: int,
    rows: int,
    cols: int,
    like: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    out: Tensor | Sequence[Tensor] | None,
    accumulate: bool,
) -> None:
    """`rows` is of all groups, or in wgrad of each."""
    if bias is not None and (kind == "wgrad" or bias.shape != (count, cols)):
        expected = "none" if kind == "wgrad" else (count, cols)
        raise ValueError(f"the bias is {tuple(bias.shape)}, but this {kind} takes {expected}")
    if out is None:
        if accumulate:
            raise ValueError(f"{kind} needs an out of {dtype} to accumulate into")
        return
    if isinstance(out, Tensor):
        shape, found = (rows * count if kind == "wgrad" else rows, cols), {_DESCRIPTION(out)}
    elif kind == "wgrad" and len(out) == count:
        shape, found = (rows, cols), set(map(_DESCRIPTION, out))
    else:
        raise ValueError(f"out must be a tensor, or in wgrad one for each of the {count} groups")
    if found != {(shape, dtype, like.device)}:
        raise ValueError(f"{kind}'s out must be {shape} of {dtype} on {like.device}, not {found}")


def grouped_gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | Sequence[Tensor] | None,
    accumulate: bool,
) -> Any:
    """`gemm` of each group. The operands' axes say which of a layer's three it is.

    | kind  | a                | b                    | result                                   |
    | fprop | [M, K]           | [E * N, K]           | [M, N], with a bias [E, N]               |
    | dgrad | [M, N]           | [K, E * padded N]    | [M, K]                                   |
    | wgrad | [N, padded M]    | [K, padded M]        | [E * N, K], or an `out` of E times [N, K] |

    Nobody's rows, and the wgrad of an empty group, are 0. It returns `out` if that is given.
    """
    groups, others = _checked_groups(a), _checked_groups(b)
    kind, (rows, depth), (cols, other_depth) = _KINDS.get((a.group_axis, b.group_axis)), a.shape, b.shape
    if kind == "wgrad":
        fits = groups.matches(others)
    elif kind is None or others.size is None or len(others) != len(groups):
        fits = False
    elif kind == "fprop":
        cols, fits = others.size, aligned(depth) == aligned(other_depth)
    else:
        fits = depth == others.size
    if not (kind and fits):
        raise ValueError(
            f"gemm cannot contract {rows, depth} in {groups} along axis {a.group_axis} "
            f"with {tuple(b.shape)} in {others} along axis {b.group_axis}"
        )
    _check_result(kind, len(groups), rows, cols, a.data, dtype, bias, out, accumulate)
    return backend_for(a.data).grouped_gemm(a, b, groups, kind, dtype, bias, fast_accum, out, accumulate)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    accumulate: bool = False,
) -> Any:
    """As `grouped_gemm`, for unpadded tensors in high precision. Sums are in fp32 or wider."""
    if kind not in _KINDS.values():
        raise ValueError(f"kind must be one of {tuple(_KINDS.values())}, not {kind!r}")
    count, (rows, depth), (cols, other_depth) = len(groups), a.shape, b.shape
    _check_rows(depth if kind == "wgrad" else rows, a.device, groups)
    if other_depth != (depth * count if kind == "dgrad" else depth) or (kind == "fprop" and cols % count):
        raise ValueError(f"{kind} cannot contract {rows, depth} with {cols, other_depth} in {count} groups")
    _check_result(
        kind, count, rows, cols // count if kind == "fprop" else cols, a, dtype, bias, out, accumulate
    )
    wide = torch.float64 in (a.dtype, b.dtype, dtype)
    return (reference if wide else backend_for(a)).grouped_mm(
        a, b, groups, kind, dtype, bias, out, accumulate
    )
