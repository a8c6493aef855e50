"""Norm, linear, activation, linear: any of them in that order, with nothing between them written out twice.

A norm or an activation hands the next GEMM a producer, which its cast evaluates. So does the activation's
gradient in backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.linear import core, operands
from distfp8.linear.call import Call
from distfp8.linear.core import Saved
from distfp8.linear.operands import Needs
from distfp8.linear.steps import Activation, Norm
from distfp8.quantization.plan import E4M3
from distfp8.quantization.quantizers import MXFP8Quantizer
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import Activated, ActivationGradient, Normalized, Operand, QuantizedMatrix, Source

_NOTHING_SAVED = Saved(None, None)
_FOR_ACTIVATION_INPUT = MXFP8Quantizer(E4M3)


class ChainTensors(NamedTuple):
    """A chain's tensors, None where it has no such step. Or for each its dtype, its need or its gradient."""

    x: Any
    # The norm adds it to `x`.
    branch: Any = None
    # The router's probability for each row, by which the activation multiplies it.
    probs: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    first_bias: Any = None
    second_bias: Any = None
    second_weight: Any = None
    # It may be several Parameters, so it comes last. All have one gradient.
    first_weight: Any = ()

    def flat(self) -> list[Any]:
        return [*self[:-1], *self.first_weight]

    def with_fp8_input(self, operand: object) -> "ChainTensors":
        """With the bytes that `x` was decoded from, if there are any."""
        if not isinstance(operand, QuantizedMatrix):
            return self
        return self._replace(x=Float8Tensor(self.x.shape, self.x.dtype, operand))

    @classmethod
    def from_flat(cls, values: Sequence[Any]) -> "ChainTensors":
        return cls(*values[:FIRST_WEIGHT], values[FIRST_WEIGHT:])  # type: ignore[call-arg]


FIRST_WEIGHT, SECOND_WEIGHT = map(ChainTensors._fields.index, ("first_weight", "second_weight"))


class ChainSaved(NamedTuple):
    """What backward needs besides the chain's own tensors."""

    mean: Any
    rstd: Any
    first_input: Operand | None
    first_weight: Operand | None
    activation_input: Operand | None
    second_input: Operand | None
    second_weight: Operand | None


class Chain(NamedTuple):
    norm: Norm | None
    first: Call | None
    activation: Activation | None
    second: Call | None
    # Of every result.
    dtype: torch.dtype

    def for_backward(self) -> "Chain":
        norm, first, activation, second, dtype = self
        return Chain(
            norm, first and first.for_backward(), activation, second and second.for_backward(), dtype
        )


def _layer_needs(needs: ChainTensors) -> tuple[Needs, Needs]:
    before = needs.x or needs.branch or needs.norm_weight or needs.norm_bias
    first = Needs(before, any(needs.first_weight), needs.first_bias)
    return first, Needs(any(first) or needs.probs, needs.second_weight, needs.second_bias)


def _normalized(chain: Chain, tensors: ChainTensors, x: Tensor, **more: Any) -> Normalized:
    assert chain.norm is not None
    return Normalized(x, tensors.norm_weight, tensors.norm_bias, *chain.norm, chain.dtype, **more)


def forward(
    chain: Chain, tensors: ChainTensors, needs: ChainTensors | None
) -> tuple[Tensor, Tensor, ChainSaved]:
    """The result, the input with its branch added, and what to save. `needs` is None if there is no graph."""
    _, first, activation, second, _ = chain
    stream, terms = tensors.x, ()
    if tensors.branch is not None:
        stream, terms = stream.new_empty(stream.shape), (stream, tensors.branch)  # type: ignore[assignment]
    norm = None if chain.norm is None else _normalized(chain, tensors, stream, terms=terms)
    first_needs, second_needs = (None, None) if needs is None else _layer_needs(needs)
    first_saved = second_saved = _NOTHING_SAVED
    activation_input: Operand | None = None
    x: Source = stream if norm is None else norm
    if first is not None:
        wanted = first_needs or operands.needs_without_graph(first)
        if norm is not None and wanted.weight and first.can_cast_again("activation"):
            # Backward has the norm's input anyway, and makes this copy from it.
            wanted = wanted._replace(weight=False)
            first.saved_scales = {} if first.saved_scales is None else first.saved_scales
        x, first_saved = core.forward(first, x, tensors.first_weight, tensors.first_bias, wanted)
    if activation is not None:
        hidden = kernels.materialize(x)
        x = Activated(hidden, activation.function, activation.gated, tensors.probs)
        if second_needs and second_needs.input and activation.saves_fp8:
            activation_input = _FOR_ACTIVATION_INPUT.cast(hidden, True, False)[0]
        elif second_needs and second_needs.input and hidden is not stream:
            activation_input = hidden
    if second is not None:
        wanted = second_needs or operands.needs_without_graph(second)
        if isinstance(activation_input, Tensor) and second.plan.fprop.fp8 and second.plan.wgrad.right is None:
            # Only wgrad would need the activation's output in high precision, so backward computes it.
            wanted = wanted._replace(weight=wanted.weight and not second.can_cast_again("activation"))
        x, second_saved = core.forward(second, x, [tensors.second_weight], tensors.second_bias, wanted)
    y = kernels.materialize(x)
    statistics = (None, None) if norm is None else (norm.mean, norm.rstd)
    return y, stream, ChainSaved(*statistics, *first_saved, activation_input, *second_saved)


def keeps_input(norm: Norm | None, has_first: bool, activation: Activation | None) -> bool:
    """Whether backward reads `x`."""
    return norm is not None or (not has_first and activation is not None and not activation.saves_fp8)


def backward(
    chain: Chain,
    tensors: ChainTensors,
    dtypes: ChainTensors,
    saved: list[Any],
    dy: Tensor,
    needs: ChainTensors,
    residual: Tensor | None = None,
    defers: bool = False,
) -> ChainTensors:
    """The gradients of `tensors`, of which it reads the weights, the norm's and what `keeps_input` says.

    The norm adds `residual` to the input's gradient. `saved` has the fields of a `ChainSaved`. It is
    emptied, and each is dropped after its last use, because the peak of a layer's memory lies in here.
    """
    _, first, activation, second, dtype = chain
    first_needs, second_needs = _layer_needs(needs)
    found: dict[str, Any] = {"x": None, "first_weight": None}
    mean, rstd, first_input, first_weight, hidden, second_input, second_weight = saved
    saved.clear()
    gradient: Any = dy
    hidden = tensors.x if hidden is None else hidden
    if second is not None:
        assert activation is not None
        copies, found["second_bias"] = operands.cast_gradient(second, dy, second_needs, dtypes.second_bias)
        again = Activated(hidden, *activation[:2], tensors.probs) if isinstance(hidden, Tensor) else None
        x_dtype = dtypes.x if chain.norm is None and first is None else dtype
        gradient, found["second_weight"] = core.backward(
            second,
            copies,
            Saved(second_input, second_weight),
            [tensors.second_weight],
            second_needs,
            x_dtype,
            defers,
            again,
        )
        del copies, second_input, second_weight, again
    if gradient is None:
        return ChainTensors(**found)
    if activation is not None:
        sums_columns = first_needs.bias and first is not None and first.groups is None
        gradient = ActivationGradient(gradient, hidden, *activation[:2], sums_columns, probs=tensors.probs)
        # The cast can store the values on its way, for a wgrad in high precision or the experts' biases.
        gradient.keeps_value = first is not None and (
            (first_needs.weight and first.plan.wgrad.left is None) or (first_needs.bias and not sums_columns)
        )
    norm = None if chain.norm is None else _normalized(chain, tensors, tensors.x, mean=mean, rstd=rstd)
    if first is not None:
        copies, found["first_bias"] = operands.cast_gradient(first, gradient, first_needs, dtypes.first_bias)
        if needs.probs:
            found["probs"] = kernels.probs_gradient(gradient)
        del gradient, hidden
        x_dtype = dtypes.x if norm is None else dtype
        gradient, found["first_weight"] = core.backward(
            first,
            copies,
            Saved(first_input, first_weight),
            tensors.first_weight,
            first_needs,
            x_dtype,
            defers,
            norm,
        )
        del copies
    if gradient is not None:
        found["x"] = kernels.materialize(gradient)
    if gradient is not None and norm is not None:
        found["x"], found["norm_weight"], found["norm_bias"] = kernels.norm_backward(
            found["x"], norm, needs.norm_weight or needs.norm_bias, residual
        )
    return ChainTensors(branch=found["x"] if needs.branch else None, **found)
