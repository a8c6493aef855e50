"""Norm, linear, activation, linear: any of them in that order, with nothing between them written out twice.

A norm or an activation hands the next GEMM a producer, which its cast evaluates. So does the activation's
gradient in backward.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.linear import core
from distfp8.linear.call import Call
from distfp8.linear.core import Needs, Saved
from distfp8.linear.state import LinearState
from distfp8.quantization.plan import E4M3
from distfp8.scaling.caster import Operand
from distfp8_kernels import Activated, ActivationGradient, Normalized, Source

# Positions in the list of a chain's tensors. The first weight may be several Parameters, so it comes last.
X, GAIN, SHIFT, FIRST_BIAS, SECOND_BIAS, SECOND_WEIGHT, FIRST_WEIGHT = range(7)
_NOTHING_SAVED = Saved(None, None)


class Norm(NamedTuple):
    eps: float
    rms: bool
    zero_centered: bool


class Activation(NamedTuple):
    """One of `distfp8_kernels.producers.FUNCTIONS`. With `saves_fp8`, backward sees its input rounded."""

    function: str
    gated: bool
    saves_fp8: bool = False


class Layer(NamedTuple):
    state: LinearState
    call: Call


class Kept(NamedTuple):
    """What backward needs besides the chain's own tensors."""

    mean: Any = None
    rstd: Any = None
    first_input: Operand | None = None
    first_weight: Operand | None = None
    activation_input: Operand | None = None
    second_input: Operand | None = None
    second_weight: Operand | None = None


class Chain(NamedTuple):
    norm: Norm | None
    first: Layer | None
    activation: Activation | None
    second: Layer | None
    # Of every result.
    dtype: torch.dtype

    def for_backward(self) -> "Chain":
        """Without cached weights, which a graph would keep alive after its backward pass."""
        norm, first, activation, second, dtype = self
        if (first is None or first.call.weight is None) and (second is None or second.call.weight is None):
            return self
        first = first and Layer(first.state, first.call.for_backward())
        return Chain(
            norm, first, activation, second and Layer(second.state, second.call.for_backward()), dtype
        )


@functools.cache
def _layer_needs(needs: tuple[bool, ...]) -> tuple[Needs, Needs]:
    first = Needs(any(needs[:FIRST_BIAS]), any(needs[FIRST_WEIGHT:]), needs[FIRST_BIAS])
    return first, Needs(any(first), needs[SECOND_WEIGHT], needs[SECOND_BIAS])


def _normalized(
    chain: Chain, tensors: Sequence[Any], mean: Any = None, rstd: Any = None, terms: tuple[Tensor, ...] = ()
) -> Normalized:
    assert chain.norm is not None
    return Normalized(*tensors[:FIRST_BIAS], *chain.norm, chain.dtype, mean, rstd, terms)  # type: ignore[call-arg]


def forward(
    chain: Chain, tensors: Sequence[Any], needs: Sequence[bool] | None, terms: tuple[Tensor, ...] = ()
) -> tuple[Tensor, Kept]:
    """`needs` says which of `tensors` will want a gradient, and is None if no graph is recorded.

    With two `terms`, the norm fills `tensors[X]` with their sum.
    """
    _, first, activation, second, _ = chain
    x: Source = tensors[X]
    norm = None if chain.norm is None else _normalized(chain, tensors, terms=terms)
    first_needs, second_needs = _layer_needs(tuple(needs)) if needs else (None, None)
    first_saved = second_saved = _NOTHING_SAVED
    activation_input: Operand | None = None
    x = x if norm is None else norm
    if first is not None:
        wanted = first_needs or core.needs_without_graph(first.call)
        if norm is not None and wanted.weight and first.call.can_cast_again("activation"):
            # Backward has the norm's input anyway, and makes this copy from it.
            wanted = wanted._replace(weight=False)
            first.call.memo = {} if first.call.memo is None else first.call.memo
        x, first_saved = core.forward(*first, x, tensors[FIRST_WEIGHT:], tensors[FIRST_BIAS], wanted)
    if activation is not None:
        hidden = kernels.materialize(x)
        x = Activated(hidden, activation.function, activation.gated)
        if second_needs and second_needs.input and activation.saves_fp8:
            activation_input = kernels.cast_blocks(hidden, E4M3, kernels.BLOCK_1X32, rule=kernels.MX_RULE)[0]
        elif second_needs and second_needs.input and hidden is not tensors[X]:
            activation_input = hidden
    if second is not None:
        wanted, plan = second_needs or core.needs_without_graph(second.call), second.call.plan
        if isinstance(activation_input, Tensor) and plan.fprop.fp8 and plan.wgrad.right is None:
            # Only wgrad would need the activation's output in high precision, so backward computes it.
            wanted = wanted._replace(weight=wanted.weight and not second.call.can_cast_again("activation"))
        x, second_saved = core.forward(*second, x, [tensors[SECOND_WEIGHT]], tensors[SECOND_BIAS], wanted)
    y = kernels.materialize(x)
    statistics = (None, None) if norm is None else (norm.mean, norm.rstd)
    return y, Kept(*statistics, *first_saved, activation_input, *second_saved)


def keeps_input(norm: Norm | None, has_first: bool, activation: Activation | None) -> bool:
    """Whether backward reads `tensors[X]`."""
    return norm is not None or (not has_first and activation is not None and not activation.saves_fp8)


def backward(
    chain: Chain,
    tensors: Sequence[Any],
    dtypes: Sequence[Any],
    kept: list[Any],
    dy: Tensor,
    needs: Sequence[bool],
    residual: Tensor | None = None,
) -> list[Tensor | None]:
    """The gradients of `tensors`, but one for all parts of the first weight.

    Of `tensors` it reads the weights, the norm's parameters and what `keeps_input` says.
    The norm adds `residual` to the input's gradient. `kept` has the fields of a `Kept`. It is emptied, and
    each is dropped after its last use, because the peak of a layer's memory lies in here.
    """
    _, first, activation, second, dtype = chain
    first_needs, second_needs = _layer_needs(tuple(needs))
    found: list[Any] = [None] * (FIRST_WEIGHT + 1)
    mean, rstd, first_input, first_weight, hidden, second_input, second_weight = kept
    kept.clear()
    gradient: Any = dy
    hidden = tensors[X] if hidden is None else hidden
    if second is not None:
        assert activation is not None
        copies, found[SECOND_BIAS] = core.cast_gradient(*second, dy, second_needs, dtypes[SECOND_BIAS])
        saved, weight = Saved(second_input, second_weight), [tensors[SECOND_WEIGHT]]
        again = Activated(hidden, *activation[:2]) if isinstance(hidden, Tensor) else None
        x_dtype = dtypes[X] if chain.norm is None and first is None else dtype
        gradient, found[SECOND_WEIGHT] = core.backward(
            *second, copies, saved, weight, second_needs, x_dtype, again
        )
        del copies, saved, second_input, second_weight, again
    if gradient is None:
        return found
    if activation is not None:
        gradient = ActivationGradient(
            gradient, hidden, activation.function, activation.gated, first_needs.bias
        )
        # A wgrad in high precision needs the values, which dgrad's cast can store on its way.
        gradient.keeps_value = first is not None and first_needs.weight and first.call.plan.wgrad.left is None
    norm = None if chain.norm is None else _normalized(chain, tensors, mean, rstd)
    if first is not None:
        copies, found[FIRST_BIAS] = core.cast_gradient(*first, gradient, first_needs, dtypes[FIRST_BIAS])
        del gradient, hidden
        saved, x_dtype = Saved(first_input, first_weight), dtypes[X] if norm is None else dtype
        gradient, found[FIRST_WEIGHT] = core.backward(
            *first, copies, saved, tensors[FIRST_WEIGHT:], first_needs, x_dtype, norm
        )
        del copies
    if gradient is not None:
        found[X] = kernels.materialize(gradient)
        if norm is not None:
            found[:FIRST_BIAS] = kernels.norm_backward(found[X], norm, needs[GAIN] or needs[SHIFT], residual)
    return found


def split_like(wgrad: Tensor | None, parts: Sequence[Any]) -> Sequence[Tensor | None]:
    if wgrad is None or len(parts) == 1:
        return [wgrad] * len(parts)
    return wgrad.split([part.shape[0] for part in parts])
