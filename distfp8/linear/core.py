"""A linear layer's three GEMMs and the collectives around them. Nothing here outlives its call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.linear import operands, pipelined
from distfp8.linear.call import Call
from distfp8.linear.gemm import multiply
from distfp8.linear.operands import Needs, Weight
from distfp8.linear.weights import main_grad
from distfp8.memory import selective_checkpoint
from distfp8.parallel import collectives
from distfp8.quantization.plan import Gemm
from distfp8.scaling.requests import Copies
from distfp8_kernels import Operand, Source


class Saved(NamedTuple):
    """The columnwise copies, for wgrad and for dgrad."""

    activation: Operand | None
    weight: Operand | None


@dataclass(slots=True)
class WgradWork:
    """All that `wgrad` needs, so that it can run at any time after `dgrad`."""

    call: Call
    gradient: Operand
    # Under sequence parallelism a column layer has only its own tokens, until `gathered` is waited for.
    activation: Operand
    weight: Weight
    gathered: Callable[[], Operand] | None = None


def forward(call: Call, x: Source, weight: Weight, bias: Tensor | None, needs: Needs) -> tuple[Tensor, Saved]:
    """Cast, gather, fprop, reduce."""
    x_copies, weight_copies = operands.cast_inputs(call, x, weight, needs)
    left, right = x_copies.rowwise, weight_copies.rowwise
    assert left is not None and right is not None
    if selective_checkpoint.is_hidden():
        sizes = (
            call.layout.output_rows(x.shape[0]),
            x.shape[1],
            right.shape[0] // call.scales.identity.matrices,
        )
        product = functools.partial(fprop, call, left, right, bias)
        y = selective_checkpoint.seen_as_mm(product, sizes, call.dtype, x.device)
    else:
        y = fprop(call, left, right, bias)
    y = operands.finish(call, "output", y, call.plan.fprop.result)
    return y, Saved(x_copies.columnwise, weight_copies.columnwise if needs.input else None)


def fprop(call: Call, x: Operand, weight: Operand, bias: Tensor | None) -> Tensor:
    gemm, dtype = call.plan.fprop, call.dtype
    if call.layout.partial == "output":
        y = _multiply_and_sum(call, gemm, x, weight, is_hidden=False)()
        return y if bias is None else y.add_(bias)
    bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype)
    if call.layout.gathered is None:
        return multiply(gemm, x, weight, dtype, dtype, bias, None, False, call.groups, "fprop")
    return _gather_and_multiply(call, gemm, x, weight, dtype, bias)[0]


def backward(
    call: Call,
    gradient: Copies,
    saved: Saved,
    weight: Weight,
    needs: Needs,
    x_dtype: torch.dtype,
    defers: bool,
    input_again: Source | None = None,
) -> tuple[Tensor | None, Tensor | WgradWork | None]:
    """The gradients of the input and the weight, or if it `defers`, the work that is left for the second.

    `input_again` is cast if `saved` lacks the activation.
    """
    x, right = saved.activation if needs.weight else None, saved.weight
    if needs.weight and x is None and input_again is not None:
        x = operands.cast_again(call, "activation", input_again)
    if needs.input and (right is None or call.transposes_weight or call.saves_weight):
        right = operands.weight_again(call, weight, right)
    is_now = x is not None and not defers and call.wgrad_queue is None
    # dgrad hides this gather, and wgrad hides dgrad's sum.
    gathered = (
        _start_gather(call, x, True)
        if x is not None and is_now and call.layout.gathered == "activation"
        else None
    )
    dx, dy = dgrad(call, gradient, right, x_dtype, is_hidden=is_now)
    result: Tensor | WgradWork | None = None
    if x is not None and dy is not None:
        result = work = WgradWork(call, dy, x, weight, gathered)
        if is_now:
            result = wgrad(work)
        elif call.wgrad_queue is not None:
            result = None
            call.wgrad_queue.put(later(work), weight)
    if callable(dx):
        dx = dx()
    return None if dx is None else operands.finish(call, "dgrad", dx, call.plan.dgrad.result), result


def dgrad(
    call: Call, gradient: Copies, weight: Operand | None, dtype: torch.dtype, is_hidden: bool
) -> tuple[Tensor | Callable[[], Tensor] | None, Operand | None]:
    """The input's gradient or the function that waits for it, and the output's as `wgrad` takes it."""
    (rowwise, columnwise), gemm = gradient, call.plan.dgrad
    dx = whole = None
    if call.layout.gathered != "gradient":
        if rowwise is None or weight is None:
            return None, columnwise
        if call.layout.partial == "dgrad":
            # A partial sum travels in the output's type, which under torch.autocast is the smaller.
            return _multiply_and_sum(call, gemm, rowwise, weight, is_hidden), columnwise
        return multiply(
            gemm, rowwise, weight, call.dtype, dtype, None, None, False, call.groups, "dgrad"
        ), columnwise
    if rowwise is not None and weight is not None:
        # Copies with the same bytes are gathered once.
        other = None if columnwise is rowwise else columnwise
        dx, whole = _gather_and_multiply(call, gemm, rowwise, weight, dtype, other=other)
    if columnwise is None:
        return dx, None
    whole = whole or _start_gather(call, columnwise)
    return dx, operands.from_gathered(whole(), call.plan.wgrad.left, columnwise=True)


def wgrad(work: WgradWork) -> Tensor | None:
    """The weight's gradient. If that goes into `main_grad`, what autograd gets in its place."""
    call, dy, x, weight = work.call, work.gradient, work.activation, work.weight
    gemm = call.plan.wgrad
    if call.layout.gathered == "activation":
        x = operands.from_gathered((work.gathered or _start_gather(call, x))(), gemm.right, columnwise=True)
    targets = main_grad.checked(weight, call.name) if call.fuses_wgrad else weight
    dtype, adds = targets[0].dtype, call.fuses_wgrad and not main_grad.take_overwrite(weight[0])
    if call.fuses_wgrad and gemm.result is None and "wgrad" not in (call.watchers or ()):
        out = targets[0] if call.groups is None else main_grad.of_experts(targets)
        multiply(gemm, dy, x, call.dtype, dtype, None, out, adds, call.groups, "wgrad")
        return main_grad.autograd_result(weight)
    result = multiply(gemm, dy, x, call.dtype, dtype, None, None, False, call.groups, "wgrad")
    result = operands.finish(call, "wgrad", result, gemm.result)
    if not call.fuses_wgrad:
        return result if weight[0].dim() == 2 else result.view(weight[0].shape)
    for target, part in zip(targets, result.chunk(len(targets)), strict=True):
        (target.add_ if adds else target.copy_)(part.view(target.shape))
    return main_grad.autograd_result(weight)


def later(work: WgradWork) -> Callable[[], Tensor | None]:
    """`wgrad`, with autograd's check of saved tensors: an operand may be the user's own memory."""
    tensors = operands.flatten((work.gradient, work.activation))[0]
    versions = [tensor._version for tensor in tensors]

    def compute() -> Tensor | None:
        if versions != [tensor._version for tensor in tensors]:
            raise RuntimeError(
                f"{work.call.name}: the input or the output's gradient was changed in place before wgrad ran"
            )
        return wgrad(work)

    return compute


def _start_gather(call: Call, shard: Operand, async_op: bool = False) -> Callable[[], Operand]:
    assert call.layout.group is not None
    return collectives.all_gather_operand(shard, call.layout.group, async_op, call.runs)


def _gather_and_multiply(
    call: Call,
    gemm: Gemm,
    shard: Operand,
    right: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    other: Operand | None = None,
) -> tuple[Tensor, Callable[[], Operand]]:
    """The product for all ranks' tokens, and a function that returns the gathered shard.

    If an `other` shard is given, it is gathered behind the GEMM, and the function returns that one.
    """
    whole = None if pipelined.can_gather(call, gemm, shard) else _start_gather(call, shard)()
    other_whole = None if other is None else _start_gather(call, other, async_op=True)
    if whole is None:
        product, gathered = pipelined.gather_and_multiply(call, gemm, shard, right, dtype, bias)
        return product, other_whole or gathered
    left = operands.from_gathered(whole, gemm.left, columnwise=False)
    return multiply(gemm, left, right, call.dtype, dtype, bias), other_whole or (lambda: whole)


def _multiply_and_sum(
    call: Call, gemm: Gemm, left: Operand, right: Operand, is_hidden: bool
) -> Callable[[], Tensor]:
    """Starts the sum of the ranks' products, and returns the function that waits for it.

    `is_hidden` says that another GEMM comes first, so that pipelining would gain nothing.
    """
    layout, group = call.layout, call.layout.group
    assert group is not None
    scatters = layout.sequence_parallel and left.shape[0] > 0
    in_fp8 = scatters and call.communication.fp8_reduce_scatter and gemm.fp8
    if scatters and not is_hidden and pipelined.can_sum(call, left):
        total = pipelined.multiply_and_sum(call, gemm, left, right, in_fp8)
        return lambda: total
    product = multiply(gemm, left, right, call.dtype, call.dtype)
    if in_fp8:
        return collectives.reduce_scatter_in_fp8(product, group, is_hidden, call.runs)
    if layout.sequence_parallel:
        return collectives.reduce_scatter(product, group, is_hidden, call.runs).wait
    return collectives.all_reduce(product, group, is_hidden).wait
