"""The grouped casts and GEMMs: the dense ones, a group at a time. These read the counts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8_kernels.formats import PER_TENSOR, Block, ScaleRule
from distfp8_kernels.groups import Groups
from distfp8_kernels.matrix import QuantizedMatrix, join
from distfp8_kernels.reference.casts import block_amax, cast, cast_blocks
from distfp8_kernels.reference.matmul import gemm

Out = Tensor | Sequence[Tensor]


def _split(x: Tensor, lengths: Sequence[int], axis: int = 0) -> Sequence[Tensor]:
    return x.narrow(axis, 0, sum(lengths)).split(list(lengths), axis)


def _grids(grid: Tensor | None, counts: Sequence[int], block: Block) -> Sequence[Tensor | None]:
    if grid is None:
        return [None] * len(counts)
    return _split(grid, [block.grid(count, 0)[0] for count in counts])


def _stacked(grids: Sequence[Tensor], rows: int) -> Tensor:
    grid = torch.cat(list(grids))
    return torch.cat([grid, grid.new_zeros(rows - len(grid), grid.shape[1])])


def group_amax(
    x: Tensor, groups: Groups, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    parts = _split(x, groups.read_counts())
    first, second = zip(*(block_amax(part, block, rowwise, columnwise) for part in parts), strict=True)
    return (
        _stacked(first, groups.blocks(block.rows)) if rowwise else None,
        _stacked(second, groups.blocks(block.cols)) if columnwise else None,
    )


def cast_groups(
    x: Tensor,
    groups: Groups,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    row_amax: Tensor | None,
    column_amax: Tensor | None,
    scale: Tensor | None,
    record_amax: Tensor | None,
    record_scale: Tensor | None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    counts = groups.read_counts()
    given = _grids(row_amax if rowwise or block == PER_TENSOR else None, counts, block)
    other = _grids(column_amax if columnwise else None, counts, block.transposed())
    scales, amax_records, scale_records = (
        _grids(v, counts, block) for v in (scale, record_amax, record_scale)
    )
    copies: list[tuple[QuantizedMatrix | None, ...]] = []
    for i, part in enumerate(_split(x, counts)):
        if block != PER_TENSOR:
            copies.append(
                cast_blocks(part, dtype, block, rule, rowwise, columnwise, True, given[i], other[i])
            )
            continue
        *data, scale_inv = cast(
            part, dtype, scales[i], given[i], rule, rowwise, columnwise, amax_records[i], scale_records[i]
        )
        copies.append(tuple(None if copy is None else QuantizedMatrix(copy, scale_inv) for copy in data))
    first, second = zip(*copies, strict=True)
    return join(first, groups, 0) if rowwise else None, join(second, groups, 1) if columnwise else None


def group_column_sums(x: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32)
    return torch.stack([part.sum(0, dtype=wide) for part in _split(x, groups.read_counts())]).to(dtype)


def _delivered(
    products: Sequence[Tensor],
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    out: Out | None,
    accumulate: bool,
) -> Out:
    if out is None or isinstance(out, Tensor):
        whole = torch.cat(list(products)) if kind == "wgrad" else _stacked(products, groups.rows)
        if out is None:
            return whole.to(dtype)
        return out.add_(whole) if accumulate else out.copy_(whole)
    for target, product in zip(out, products, strict=True):
        (target.add_ if accumulate else target.copy_)(product)
    return out


def grouped_gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Out | None,
    accumulate: bool,
) -> Out:
    products = []
    for i, (left, right) in enumerate(zip(a.split(), b.split(), strict=True)):
        if left.data.numel() and right.data.numel():
            product = gemm(left, right, torch.float32, None, fast_accum, None)
        else:
            # Whatever the scales of an empty group are.
            product = left.data.new_zeros((left.shape[0], right.shape[0]), dtype=torch.float32)
        products.append(product if bias is None else product.add_(bias[i]))
    return _delivered(products, groups, kind, dtype, out, accumulate)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    out: Out | None,
    accumulate: bool,
) -> Out:
    wide = torch.float64 if torch.float64 in (a.dtype, b.dtype, dtype) else torch.float32
    counts, axis = groups.read_counts(), int(kind != "fprop")
    lefts = _split(a, counts, int(kind == "wgrad"))
    rights = _split(b, counts if kind == "wgrad" else [b.shape[axis] // len(groups)] * len(groups), axis)
    products = []
    for i, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        # With `out=`, torch.autocast leaves the product as it is.
        product = left.new_empty((len(left), len(right)), dtype=wide)
        torch.mm(left.detach().to(wide), right.detach().to(wide).t(), out=product)
        products.append(product if bias is None else product.add_(bias[i].detach()))
    return _delivered(products, groups, kind, dtype, out, accumulate)
