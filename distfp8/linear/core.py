"""The forward and the backward pass of a linear layer: three GEMMs that follow a plan, and collectives."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.linear import collective_gemms, operands
from distfp8.linear.call import Call
from distfp8.linear.state import LinearState
from distfp8.linear.weights import main_grad
from distfp8.memory import selective_checkpoint
from distfp8.quantization.plan import Cast, Slot
from distfp8.scaling.caster import Caster, Copies, Operand, Request
from distfp8_kernels import Source

# The rows of one weight, which may be several Parameters.
Weight = Sequence[Tensor]

_NO_GATHER = (
    "fp8_all_gather has no effect on a layer whose weight FSDP2 does not gather for it. Call fully_shard "
    "afterwards, and do not replace the weight."
)


class Needs(NamedTuple):
    """The gradients that backward will be asked for."""

    input: bool
    weight: bool
    bias: bool = False


class Saved(NamedTuple):
    """The columnwise copies, for wgrad and for dgrad."""

    activation: Operand | None
    weight: Operand | None


def needs_without_graph(call: Call) -> Needs:
    """Nothing, unless a reentrant checkpoint will need a scale that only the columnwise cast finds."""

    def has_own_scale(name: str) -> bool:
        rowwise, columnwise = call.plan.uses[name]
        return call.training and columnwise is not None and rowwise != columnwise

    return Needs(has_own_scale("weight"), has_own_scale("activation"))


def _caster(state: LinearState, call: Call, records: bool, with_memo: bool) -> Caster:
    memo = call.memo if with_memo else None
    return Caster(
        state.scales, call.row, call.amax_group, call.dtype, records, memo, call.runs, call.measures
    )


def _joined(weight: Weight) -> Tensor:
    return getattr(weight[0], "plain_shard", weight[0]) if len(weight) == 1 else torch.cat(list(weight))


def _forward_operands(
    state: LinearState, call: Call, caster: Caster, x: Source, weight: Weight, needs: Needs
) -> tuple[Copies, Copies, Tensor | None]:
    """The operands of the activation and of the weight, and the weight's values if they were needed."""
    uses, caches = call.plan.uses["weight"], call.is_first_microbatch is not None
    request = Request("activation", x, call.plan.uses["activation"], True, needs.weight)
    source = call.source = getattr(weight[0], "weight_source", None)
    if source is None and state.fp8_all_gather:
        state.identity.notify(_NO_GATHER)
    elif source is not None and source is not state.source:
        raise RuntimeError(f"{state.identity.name}: layers that share a weight cannot use fp8_all_gather")
    if call.is_first_microbatch is False and not call.is_replay:
        call.weight = state.weight_cache.get(weight, uses, call.training)
    values = None
    if call.weight is not None:
        if "weight" in call.watchers and not call.is_replay:
            values = _joined(weight) if source is None else source.whole()
        return caster.prepare(request)[0], call.weight, values
    if source is None:
        values = _joined(weight)
    else:
        supplied = source.operand(call, caster, False)
        if supplied is not None:
            return caster.prepare(request)[0], Copies(supplied, None), values
        values = source.whole()
        if (caches or not call.recasts_weight) and not all(isinstance(slot, Cast) for slot in uses):
            values = values.clone()  # An operand that is kept must not be a view of FSDP2's buffer.
    # A later microbatch may need the transposed copy even if this one does not.
    both = (needs.input and not call.recasts_weight) or (caches and call.training)
    x_copies, copies = caster.prepare(request, Request("weight", values, uses, True, both))
    if caches and not call.is_replay:
        state.weight_cache.put(weight, uses, call.training, copies)
        call.weight = copies
    return x_copies, copies, values


def _fprop(state: LinearState, call: Call, left: Operand, right: Operand, bias: Tensor | None) -> Tensor:
    layout, fprop, dtype = state.identity.layout, call.plan.fprop, call.dtype
    if layout.partial == "output":
        y = collective_gemms.multiply_and_sum(state, call, fprop, left, right, is_hidden=False)()
        return y if bias is None else y.add_(bias)
    bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype)
    if layout.gathered is None:
        return operands.multiply(fprop, left, right, dtype, dtype, bias)
    return collective_gemms.gather_and_multiply(state, call, fprop, left, right, dtype, bias)[0]


def forward(
    state: LinearState, call: Call, x: Source, weight: Weight, bias: Tensor | None, needs: Needs
) -> tuple[Tensor, Saved]:
    """Cast, gather, fprop, reduce."""
    caster = _caster(state, call, call.training and not call.is_replay, with_memo=True)
    x_copies, weight_copies, values = _forward_operands(state, call, caster, x, weight, needs)
    watchers = {} if call.is_replay else call.watchers
    if "activation" in watchers:
        watchers["activation"](kernels.materialize(x), x_copies)
    if "weight" in watchers and values is not None:
        watchers["weight"](values, weight_copies)

    left, right = x_copies.rowwise, weight_copies.rowwise
    assert left is not None and right is not None
    if selective_checkpoint.is_hidden():
        rows, cols = state.identity.layout.output_rows(x.shape[0]), sum(len(part) for part in weight)
        product = functools.partial(_fprop, state, call, left, right, bias)
        y = selective_checkpoint.seen_as_mm(product, (rows, x.shape[1], cols), call.dtype, x.device)
    else:
        y = _fprop(state, call, left, right, bias)
    y = caster.rounded("output", y, call.plan.fprop.result)
    if "output" in watchers:
        watchers["output"](y, None)
    return y, Saved(x_copies.columnwise, weight_copies.columnwise if needs.input else None)


def _cast_again(state: LinearState, call: Call, name: str, tensor: Source) -> Operand | None:
    """The columnwise copy that forward did not keep, under forward's scale."""
    caster = _caster(state, call, records=False, with_memo=True)
    return caster.prepare(Request(name, tensor, call.plan.uses[name], False, True))[0].columnwise


def _weight_again(state: LinearState, call: Call, weight: Weight) -> Operand | None:
    if call.source is None:
        return _cast_again(state, call, "weight", _joined(weight))
    supplied = call.source.operand(call, _caster(state, call, records=False, with_memo=True), True)
    return _cast_again(state, call, "weight", call.source.whole()) if supplied is None else supplied


def _rounded(state: LinearState, call: Call, name: str, gradient: Tensor, slot: Slot) -> Tensor:
    if slot is None:
        return gradient
    return _caster(state, call, records=True, with_memo=False).rounded(name, gradient, slot)


def _weight_gradient(
    state: LinearState, call: Call, dy: Operand, x: Operand, weight: Tensor
) -> Tensor | None:
    gemm, watcher = call.plan.wgrad, call.watchers.get("wgrad")
    target = main_grad.checked(weight, state.identity.name) if call.fuses_wgrad else weight
    overwrites = call.fuses_wgrad and main_grad.take_overwrite(weight)
    if call.fuses_wgrad and watcher is None and gemm.result is None:
        operands.multiply(gemm, dy, x, call.dtype, target.dtype, out=target, accumulate=not overwrites)
        return main_grad.autograd_result(weight)
    wgrad = _rounded(
        state, call, "wgrad", operands.multiply(gemm, dy, x, call.dtype, target.dtype), gemm.result
    )
    if watcher is not None:
        watcher(wgrad, None)
    if not call.fuses_wgrad:
        return wgrad
    if overwrites:
        target.copy_(wgrad)
    else:
        target.add_(wgrad)
    return main_grad.autograd_result(weight)


def _gathered_dgrad(
    state: LinearState, call: Call, shards: Copies, weight: Operand | None, dtype: torch.dtype
) -> tuple[Tensor | None, Operand | None]:
    """A sequence-parallel row layer's dgrad, and the gathered gradient as wgrad takes it."""
    (first, second), plan = shards, call.plan
    if first is None or weight is None:
        dgrad = None
        whole = None if second is None else operands.start_gather(second, state.identity.layout, call.runs)
    else:
        # Copies with the same bytes are gathered once.
        other = None if second is first else second
        dgrad, whole = collective_gemms.gather_and_multiply(
            state, call, plan.dgrad, first, weight, dtype, other=other
        )
    if second is None or whole is None:
        return dgrad, None
    return dgrad, operands.from_gathered(whole(), plan.wgrad.left, columnwise=True)


def cast_gradient(
    state: LinearState, call: Call, dy: Source, needs: Needs, bias_dtype: torch.dtype | None
) -> tuple[Copies, Tensor | None]:
    """All that reads `dy`: its copies for `backward`, and the gradient of the bias."""
    if call.plan.is_delayed:
        state.await_gradient_update(call)
    request = Request("gradient", dy, call.plan.uses["gradient"], needs.input, needs.weight)
    (copies,) = _caster(state, call, records=True, with_memo=False).prepare(request)
    if "gradient" in call.watchers:
        call.watchers["gradient"](kernels.materialize(dy), copies)
    return copies, kernels.column_sums(dy, bias_dtype) if needs.bias else None


def backward(
    state: LinearState,
    call: Call,
    copies: Copies,
    saved: Saved,
    weight: Weight,
    needs: Needs,
    x_dtype: torch.dtype,
    input_again: Source | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of input and weight. dgrad and wgrad each hide a collective.

    `input_again` is cast if `saved` lacks the activation.
    """
    layout, plan, watchers = state.identity.layout, call.plan, call.watchers
    x = saved.activation if needs.weight else None
    if needs.weight and x is None and input_again is not None:
        x = _cast_again(state, call, "activation", input_again)
    right = _weight_again(state, call, weight) if needs.input and saved.weight is None else saved.weight
    regather = None
    if x is not None and layout.gathered == "activation":
        regather = operands.start_gather(x, layout, call.runs, async_op=True)

    dx = wgrad = summed = None
    left, dy_columns = copies
    if layout.gathered == "gradient":
        dx, dy_columns = _gathered_dgrad(state, call, copies, right, x_dtype)
    elif left is not None and right is not None:
        if layout.partial == "dgrad":
            # A partial sum travels in the output's type, which under torch.autocast is the smaller.
            summed = collective_gemms.multiply_and_sum(state, call, plan.dgrad, left, right, x is not None)
        else:
            dx = operands.multiply(plan.dgrad, left, right, call.dtype, x_dtype)
    if regather is not None:
        x = operands.from_gathered(regather(), plan.wgrad.right, columnwise=True)
    if x is not None and dy_columns is not None:
        wgrad = _weight_gradient(state, call, dy_columns, x, weight[0])
    if summed is not None:
        dx = summed()
    if dx is not None:
        dx = _rounded(state, call, "dgrad", dx, plan.dgrad.result)
        if "dgrad" in watchers:
            watchers["dgrad"](dx, None)
    return dx, wgrad
