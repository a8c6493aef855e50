"""A small case for each kernel. Most shapes end inside a tile, and span more than one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import distfp8_kernels as kernels
from distfp8.doctor.comparison import Check, Inputs
from distfp8.doctor.recipes import PLANS, WHOLE_BLOCKS, casts_of
from distfp8.optim import AdamW
from distfp8.quantization.plan import E4M3, E5M2, Cast, Gemm
from distfp8_kernels import (
    PER_ROW,
    PER_TENSOR,
    Block,
    QuantizedMatrix,
    ScaleRule,
    cross_entropy,
    dropout,
    partial_exchange,
    reference,
    rotary,
    statistics_buffer,
)
from distfp8_kernels.backend import backend_for
from distfp8_kernels.multi_cast import multi_amax, multi_cast
from distfp8_kernels.multi_cast_jobs import CastJob

ROWS, COLS = 70, 144
# The rows of each expert.
COUNTS = 17, 0, 53
FP32, BF16 = torch.float32, torch.bfloat16
# Sums run in another order, and a GPU's exponentials are approximate.
FP32_ERROR = 1e-4
# Tensor cores accumulate in about 14 bits, and a bf16 result may then round the other way.
GEMM_ERROR = 2 * torch.finfo(BF16).eps

_BLOCKS = {
    "row and column": (PER_ROW, ScaleRule(power_of_two=True)),
    "1x128": (kernels.BLOCK_1X128, kernels.PLAIN_RULE),
    "128x128": (kernels.BLOCK_128X128, kernels.PLAIN_RULE),
    "1x32": (kernels.BLOCK_1X32, kernels.MX_RULE),
    "32x32": (kernels.BLOCK_32X32, kernels.MX_RULE),
}


def _delayed_cast(inputs: Inputs) -> object:
    scale, amax = (torch.tensor([value], device=inputs.device) for value in (3.3, 0.0))
    return kernels.cast(
        inputs.extremes(ROWS, COLS), E4M3, scale=scale, columnwise=True, record_amax=amax
    ), amax


def _current_cast(inputs: Inputs) -> object:
    x = inputs.extremes(ROWS, COLS)
    copy = kernels.cast(x, E5M2)[0]
    assert copy is not None
    return kernels.amax(x).max(), copy, kernels.transpose(copy)


def _block_cast(block: Block, rule: ScaleRule, inputs: Inputs) -> object:
    return kernels.cast_blocks(inputs.extremes(ROWS, COLS), E4M3, block, rule=rule, columnwise=True)


def _row_cast(inputs: Inputs) -> object:
    x = inputs.extremes(ROWS, COLS)
    return kernels.cast_blocks(x, E4M3, PER_ROW), kernels.block_amax(x, kernels.BLOCK_1X128, columnwise=True)


def _scale_update(inputs: Inputs) -> object:
    history, scale = inputs.normal(5, 7, dtype=FP32).abs(), inputs.normal(7, dtype=FP32).abs()
    history[0, 2] = 0
    kernels.update_scales(history, scale, 448.0, ScaleRule(margin=1), False)
    return history, scale


def _norm(inputs: Inputs, rms: bool, rows: int, cols: int, dtype: torch.dtype = FP32) -> kernels.Normalized:
    x, weight, bias = (inputs.normal(*shape, dtype=dtype) for shape in ((rows, cols), (cols,), (cols,)))
    return kernels.Normalized(x, weight, None if rms else bias, 1e-5, rms, False, dtype)


def _norm_and_gradients(rms: bool, rows: int, cols: int, inputs: Inputs) -> object:
    norm, dy = _norm(inputs, rms, rows, cols), inputs.normal(rows, cols, dtype=FP32)
    unmeasured = kernels.Normalized(norm.x, norm.weight, norm.bias, norm.eps, rms, False, FP32)
    return kernels.materialize(norm), kernels.norm_backward(dy, unmeasured)


def _activation(function: str, gated: bool, inputs: Inputs) -> object:
    x, dy = inputs.normal(9, 48 * (1 + gated), dtype=FP32), inputs.normal(9, 48, dtype=FP32)
    gradient = kernels.ActivationGradient(dy, x, function, gated, sums_columns=True)
    values = kernels.materialize(kernels.Activated(x, function, gated))
    return values, kernels.materialize(gradient), kernels.column_sums(gradient, FP32)


def _activations(inputs: Inputs) -> object:
    return [_activation(function, function == "silu", inputs) for function in kernels.producers.FUNCTIONS]


def _fused_casts(inputs: Inputs) -> object:
    """How far each is from the cast of the same back end's values: a last bit of those can change a byte."""
    norm, x, dy = _norm(inputs, True, 20, COLS, BF16), inputs.normal(20, 2 * COLS), inputs.normal(20, COLS)
    producers = (
        partial(kernels.Normalized, norm.x, norm.weight, None, norm.eps, True, False, BF16),
        partial(kernels.Activated, x, "silu", True),
        partial(kernels.ActivationGradient, dy, x, "silu", True),
    )
    casts = (partial(kernels.cast, dtype=E4M3), partial(kernels.cast_blocks, dtype=E4M3, block=Block(1, 128)))
    errors = []
    for make in producers:
        values = kernels.materialize(make())
        for cast in casts:
            fused, plain = cast(make())[0], cast(values)[0]
            assert fused is not None and plain is not None
            errors.append(fused.dequantize() - plain.dequantize())
    return errors


def _operand(x: Tensor, cast: Cast, device: torch.device) -> QuantizedMatrix:
    """By the reference, so that a fault in a cast is not blamed on the GEMM."""
    # Rows and runs of columns differ in size, so that a scale in the wrong place shows.
    sizes = (1 + torch.arange(len(x))[:, None] % 3) * (1 + torch.arange(x.shape[1]) // 32 % 3)
    copy = reference.cast_in_blocks(x.cpu() * sizes, cast.dtype, cast.block, cast.rule, None)
    scale_inv = copy.scale_inv.view(1) if cast.block == PER_TENSOR else copy.scale_inv
    return QuantizedMatrix(copy.data.to(device), scale_inv.to(device), cast.block)


def _gemms(gemms: list[Gemm], inputs: Inputs) -> object:
    results = []
    # The second shape is padded for cuBLAS, and ends inside a block.
    for gemm in gemms:
        for rows, depth, cols in ((WHOLE_BLOCKS, 2 * WHOLE_BLOCKS, WHOLE_BLOCKS), (ROWS, COLS, 40)):
            a, b = (
                _operand(inputs.normal(lines, depth, dtype=FP32), cast, inputs.device)
                for lines, cast in zip((rows, cols), casts_of(gemm), strict=True)
            )
            results.append(
                kernels.gemm(a, b, BF16, bias=inputs.normal(cols) * 64, fast_accum=gemm.fast_accum)
            )
    return results


def _accumulating_gemms(inputs: Inputs) -> object:
    results = []
    for name in ("DelayedScaling", "Float8BlockScaling"):
        casts = casts_of(PLANS[name].wgrad)
        a, b = (_operand(inputs.normal(ROWS, COLS, dtype=FP32), cast, inputs.device) for cast in casts)
        results.append(
            kernels.gemm(a, b, FP32, out=inputs.normal(ROWS, ROWS, dtype=FP32) * 64, accumulate=True)
        )
    return results


def _grouped_casts(inputs: Inputs) -> object:
    x, groups = inputs.extremes(sum(COUNTS), COLS), kernels.Groups(COUNTS, sum(COUNTS), inputs.device)
    blocks = PER_TENSOR, kernels.BLOCK_1X128
    return [kernels.cast_groups(x, groups, E4M3, block, columnwise=True) for block in blocks]


def _grouped_gemms(inputs: Inputs) -> object:
    """The casts have a check of their own, which says whose fault a difference is."""
    groups = kernels.Groups(COUNTS, sum(COUNTS), inputs.device)
    experts = kernels.Groups.equal(len(COUNTS), 32, inputs.device)
    x, weight = inputs.normal(groups.rows, 48), inputs.normal(experts.rows, 48)
    results = [kernels.group_column_sums(x, groups, FP32)]
    for block in PER_ROW, kernels.BLOCK_1X128:
        rows, columns = kernels.cast_groups(x, groups, E4M3, block, columnwise=True)
        weights = kernels.cast_groups(weight, experts, E4M3, block)[0]
        assert rows is not None and columns is not None and weights is not None
        results += [kernels.gemm(rows, weights, BF16), kernels.gemm(columns, columns, FP32)]
    return results


def _swizzled_scales(inputs: Inputs) -> object:
    cast = casts_of(PLANS["MXFP8BlockScaling"].fprop)[0]
    operand = _operand(inputs.extremes(130, 160).float(), cast, inputs.device)
    if backend_for(operand.data) is not reference:
        from distfp8_kernels.gpu.gemms.operands import swizzled_scales

        return swizzled_scales(operand).view(torch.uint8)
    # Patches of 128 rows by 4 blocks, in which rows 32 apart are neighbours.
    scales = pad(operand.scale_inv.view(torch.uint8), (0, 3, 0, 126))
    return scales.view(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).flatten()


def _statistics(inputs: Inputs) -> object:
    x, scale = inputs.normal(20, 300), torch.tensor([200.0], device=inputs.device)
    copy, buffers = kernels.cast(x, E4M3, scale=scale)[0], statistics_buffer.blank(2, inputs.device)
    assert copy is not None
    kernels.statistics(x, buffers[0])
    kernels.fp8_statistics(x, copy, buffers[1])
    # Each field is held to its own size.
    return buffers.flatten().split(1)


def _rotary(inputs: Inputs) -> object:
    packing, angles = rotary.Packing(2, 16, True, False), inputs.normal(5, 1, 1, 16, dtype=FP32)
    parts = rotary.unpack(inputs.normal(5, 2, 128, dtype=FP32), packing, angles, angles)
    gradients = [inputs.normal(*part.shape, dtype=FP32) for part in parts]
    return parts, rotary.pack_gradients(gradients, packing, angles, angles)


def _dropout(inputs: Inputs) -> object:
    x, residual = inputs.normal(9, 50, dtype=FP32), inputs.normal(9, 50, dtype=FP32)
    return dropout.dropout(x, 0.25, torch.tensor(2**40 + 7, device=inputs.device), 1, residual)


def _cross_entropy(inputs: Inputs) -> object:
    logits, target = (
        inputs.normal(4, 4200, dtype=FP32),
        torch.tensor([7, 4206, -100, 2], device=inputs.device),
    )
    statistics, dloss = cross_entropy.row_statistics(logits, target, 7, True), inputs.normal(4, dtype=FP32)
    gradient = cross_entropy.logits_gradient(logits, target, 7, statistics[0], dloss, -100, 0.9, 1e-5)
    return *statistics, *gradient


def _partial_sums(inputs: Inputs) -> object:
    packed = torch.zeros(3 * 9, partial_exchange.packed_width(COLS), dtype=torch.uint8, device=inputs.device)
    partial_exchange.pack_partial(inputs.extremes(3 * 9, COLS), packed)
    return partial_exchange.sum_partials(packed, inputs.normal(9, COLS), 1, 3)


def _adamw(inputs: Inputs) -> object:
    forms = (FP32, True, "fp32"), (BF16, True, "bf16"), (BF16, False, "fp8")
    weights = [inputs.normal(1100, dtype=dtype) for dtype, _, _ in forms]
    optimizer = AdamW(
        {"params": [weight], "master_weights": masters, "moments": moments}
        for weight, (_, masters, moments) in zip(weights, forms, strict=True)
    )
    for _ in range(2):
        for weight in weights:
            weight.grad = inputs.normal(1100, dtype=weight.dtype)
        optimizer.step()
    return weights, list(optimizer.state.values())


def _many_casts(inputs: Inputs) -> object:
    jobs = []
    for rows, block in ((ROWS, PER_ROW), (32, PER_ROW), (48, kernels.BLOCK_128X128)):
        x = inputs.extremes(rows, COLS)
        copies = kernels.cast_blocks(torch.zeros_like(x), E4M3, block, columnwise=True)
        amax = (x.new_zeros(each.grid(rows, COLS), dtype=FP32) for each in (block, block.transposed()))
        jobs.append(CastJob(x, kernels.PLAIN_RULE, *copies, *amax if None in block else ()))
    multi_amax([job.measurement for job in jobs if job.has_amax])()
    multi_cast(jobs)()
    return [(job.rowwise, job.columnwise) for job in jobs]


def _gemm_checks() -> Iterator[Check]:
    def kind(gemm: Gemm) -> object:
        return gemm.fast_accum, *((cast.dtype, cast.block) for cast in casts_of(gemm))

    for name, plan in PLANS.items():
        distinct = {kind(gemm): gemm for gemm in (plan.fprop, plan.dgrad, plan.wgrad)}
        yield Check(f"GEMMs of {name}", partial(_gemms, list(distinct.values())), GEMM_ERROR)


CHECKS = [
    Check("cast with amax", _delayed_cast),
    Check("amax, cast and transpose", _current_cast),
    *(Check(f"{name} cast", partial(_block_cast, *form)) for name, form in _BLOCKS.items()),
    Check("row cast and block amax", _row_cast),
    Check("scale update", _scale_update),
    Check("LayerNorm", partial(_norm_and_gradients, False, 20, COLS), FP32_ERROR),
    Check("RMSNorm of wide rows", partial(_norm_and_gradients, True, 3, 8200), FP32_ERROR),
    Check("activations", _activations, FP32_ERROR),
    Check("casts fused with a norm or an activation", _fused_casts),
    *_gemm_checks(),
    Check("accumulating GEMM", _accumulating_gemms, GEMM_ERROR),
    Check("grouped casts", _grouped_casts),
    Check("grouped GEMMs", _grouped_gemms, GEMM_ERROR),
    Check("MXFP8 scales for Blackwell", _swizzled_scales),
    Check("statistics", _statistics, 1e-9),
    Check("rotary positions", _rotary, FP32_ERROR),
    Check("dropout", _dropout, FP32_ERROR),
    Check("cross-entropy", _cross_entropy, FP32_ERROR),
    Check("FP8 partial sums", _partial_sums),
    Check("AdamW", _adamw),
    Check("casts of many weights", _many_casts),
]
