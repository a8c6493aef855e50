"""Makes the operands of a layer's GEMMs: by a cast, from the cache or from FSDP2. Watchers see them here."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import distfp8_kernels as kernels
from distfp8.linear.call import Call, WeightSource
from distfp8.linear.weights.stored import StoredOperands, changed_in_place
from distfp8.quantization.plan import Cast, Slot, Uses
from distfp8.quantization.stored import transposed
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling.caster import Caster
from distfp8.scaling.delayed.updates import await_gradient
from distfp8.scaling.requests import Copies, Request, transpose, values_of
from distfp8_kernels import Operand, QuantizedMatrix, Source

# The rows of one weight, which may be several Parameters. Those of experts may be one [experts, out, in].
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


def needs_without_graph(call: Call) -> Needs:
    """Nothing, unless a reentrant checkpoint will need a scale that only the columnwise cast finds."""

    def has_own_scale(name: str) -> bool:
        rowwise, columnwise = call.plan.uses[name]
        return call.training and columnwise is not None and rowwise != columnwise

    return Needs(has_own_scale("weight"), has_own_scale("activation"))


def _joined(weight: Weight) -> Tensor:
    whole = getattr(weight[0], "plain_shard", weight[0]) if len(weight) == 1 else torch.cat(list(weight))
    return whole if whole.dim() == 2 else whole.flatten(0, 1)


def _source_of(call: Call, weight: Weight) -> WeightSource | None:
    source = getattr(weight[0], "weight_source", None)
    if source is None and call.fp8_all_gather:
        call.scales.identity.notify(_NO_GATHER)
    elif source is not None and source.scales is not call.scales:
        raise RuntimeError(f"{call.name}: layers that share a weight cannot use fp8_all_gather")
    return source


def _weight_at_hand(call: Call, caster: Caster, weight: Weight) -> Copies | None:
    """The weight's operands, if they take no cast."""
    if call.is_replay and call.cached_weight is not None:
        return call.cached_weight
    if call.cache is not None and not (call.is_first_microbatch or call.is_replay):
        cached = call.cache.get(weight, call.plan.uses["weight"], call.training)
        if cached is not None:
            call.cached_weight = cached if call.may_be_replayed else None
            return cached
    supplied = None if call.source is None else call.source.operand(call, caster, False)
    return None if supplied is None else Copies(supplied, None)


def _weight_values(call: Call, weight: Weight) -> Tensor:
    if call.source is None:
        return _joined(weight)
    is_kept = call.cache is not None or not call.recasts_weight
    if is_kept and not all(isinstance(slot, Cast) for slot in call.plan.uses["weight"]):
        return call.source.whole().clone()  # An operand that is kept must not be a view of FSDP2's buffer.
    return call.source.whole()


def _stored_copies(
    stored: StoredOperands, caster: Caster, uses: Uses, for_dgrad: bool, is_watched: bool
) -> Copies:
    """A slot that is not the stored one gets the decoded values. Backward makes what it can by itself."""
    rowwise = stored.rowwise() if stored.fits(uses.rowwise, False) else None
    columnwise, casts_columnwise = None, False
    if for_dgrad and uses.columnwise is not None:
        fits = stored.fits(uses.columnwise, True)
        columnwise = stored.columnwise() if fits and is_watched else None
        casts_columnwise = columnwise is None and (is_watched or not fits)
    if rowwise is not None and not casts_columnwise:
        return Copies(rowwise, columnwise)
    (made,) = caster.quantize(Request("weight", stored.decoded(), uses, rowwise is None, casts_columnwise))
    return Copies(rowwise or made.rowwise, columnwise or made.columnwise)


def cast_inputs(call: Call, x: Source, weight: Weight, needs: Needs) -> tuple[Copies, Copies]:
    """The operands of the activation and of the weight."""
    caster, uses = call.caster(call.training and not call.is_replay, call.saved_scales), call.plan.uses
    watchers = None if call.is_replay else call.watchers
    request = Request("activation", x, uses["activation"], True, needs.weight)
    if call.fp8_all_gather or type(weight[0]) is not nn.Parameter:
        call.source = _source_of(call, weight)
        if type(weight[0]) is Float8Weight:
            call.stored = StoredOperands(weight, call.scales.identity, call.groups is not None)
    weight_copies = _weight_at_hand(call, caster, weight) if call.cache or call.source else None
    if call.stored is not None:
        values = call.stored.decoded() if watchers and "weight" in watchers else None
        (x_copies,) = caster.quantize(request)
        weight_copies = _stored_copies(call.stored, caster, uses["weight"], needs.input, values is not None)
    elif weight_copies is not None:
        values = _weight_values(call, weight) if watchers and "weight" in watchers else None
        (x_copies,) = caster.quantize(request)
    else:
        values = _weight_values(call, weight)
        # A later microbatch may need the transposed copy even if this one does not.
        both = (needs.input and not call.recasts_weight) or (call.cache is not None and call.training)
        x_copies, weight_copies = caster.quantize(
            request, Request("weight", values, uses["weight"], True, both and not call.keeps_one_copy)
        )
        if call.cache is not None and not call.is_replay:
            call.cache.put(weight, uses["weight"], call.training, weight_copies)
            call.cached_weight = weight_copies if call.may_be_replayed else None
    if watchers:
        for name, tensor, copies in (("activation", x, x_copies), ("weight", values, weight_copies)):
            if name in watchers and tensor is not None:
                watchers[name](values_of(tensor), copies)
    if call.transposes_weight:
        weight_copies = Copies(weight_copies.rowwise, weight_copies.rowwise)
    elif call.saves_weight and needs.input:
        weight_copies = Copies(weight_copies.rowwise, weight[0].detach())
    return x_copies, weight_copies


def cast_gradient(
    call: Call, dy: Source, needs: Needs, bias_dtype: torch.dtype | None
) -> tuple[Copies, Tensor | None]:
    """All that reads `dy`: its operands, and the gradient of the bias."""
    records = not call.is_second_pass
    if records and call.plan.is_delayed:
        await_gradient(call.scales, call.row, call.thread)
    request = Request("gradient", dy, call.plan.uses["gradient"], needs.input, needs.weight)
    (copies,) = call.caster(records, call.gradient_scales).quantize(request)
    if call.watchers and "gradient" in call.watchers:
        call.watchers["gradient"](values_of(dy), copies)
    if not needs.bias:
        return copies, None
    if call.groups is None:
        return copies, kernels.column_sums(dy, bias_dtype)
    return copies, kernels.group_column_sums(values_of(dy), call.groups, bias_dtype or dy.dtype)


def cast_again(call: Call, name: str, tensor: Source) -> Operand | None:
    """The columnwise copy that forward did not keep, under forward's scale."""
    request = Request(name, tensor, call.plan.uses[name], False, True)
    return call.caster(False, call.saved_scales).quantize(request)[0].columnwise


def weight_again(call: Call, weight: Weight, saved: Operand | None) -> Operand | None:
    """The operand of dgrad, from what forward has `saved` of it."""
    if call.saves_weight and isinstance(saved, Tensor):
        weight = [saved]
    elif saved is not None:
        return transposed(saved) if call.transposes_weight and isinstance(saved, QuantizedMatrix) else saved
    if (stored := call.stored) is not None:
        stored.check_unchanged()
        copy = stored.columnwise() if stored.fits(call.plan.uses["weight"].columnwise, True) else None
        return copy or cast_again(call, "weight", stored.decoded())
    if any(part._version != version for part, version in call.weight_versions):
        raise changed_in_place(call.name)
    if call.source is None:
        return cast_again(call, "weight", _joined(weight))
    supplied = call.source.operand(call, call.caster(False, call.saved_scales), True)
    return cast_again(call, "weight", call.source.whole()) if supplied is None else supplied


def from_gathered(whole: Operand, slot: Slot, columnwise: bool) -> Operand:
    """An operand of a gathered tensor. One that could not be cast before the gather is cast now."""
    if not (isinstance(slot, Cast) and isinstance(whole, Tensor)):
        return transpose(whole) if columnwise else whole
    copy = slot.quantizer.cast(whole, not columnwise, columnwise)[columnwise]
    assert copy is not None
    return copy


def finish(call: Call, name: str, result: Tensor, slot: Slot) -> Tensor:
    """A GEMM's complete result, after the debugger has changed or seen it."""
    is_output = name == "output"
    if slot is not None:
        records = not is_output or (call.training and not call.is_replay)
        result = call.caster(records, call.saved_scales if is_output else None).rounded(name, result, slot)
    if call.watchers and name in call.watchers and not (is_output and call.is_replay):
        call.watchers[name](result, None)
    return result


def flatten(operands: Iterable[Operand | None]) -> tuple[list[Any], list[Any]]:
    """Plain tensors for `save_for_backward`, so that checkpointing and offloading see them."""
    tensors: list[Any] = []
    forms: list[Any] = []
    for operand in operands:
        if type(operand) is QuantizedMatrix:
            tensors += operand.data, operand.scale_inv
            forms.append(operand.form)
        else:
            tensors.append(operand)
            forms.append(None)
    return tensors, forms


def unflatten(tensors: Sequence[Any], forms: list[Any]) -> list[Operand | None]:
    take = iter(tensors).__next__
    return [take() if form is None else QuantizedMatrix(take(), take(), *form) for form in forms]
