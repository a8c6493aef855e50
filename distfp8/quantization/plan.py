"""A plan says how each of the six operands of a layer's three GEMMs is quantized."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from distfp8.quantization.quantizers import Float8Quantizer, Quantizer, shared_quantizer
from distfp8_kernels import PER_TENSOR, PLAIN_RULE, Block, QuantizedMatrix, ScaleRule

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Reach(enum.IntEnum):
    """The ranks over which a cast reduces an amax that it measures itself."""

    GATHER = 0  # TP ranks, and only for an operand that is gathered
    TP = 1
    GROUP = 2  # also the amax_reduction_group


class Cast(NamedTuple):
    """A quantizer, by value, and the source of its scales. Slots with equal casts share one launch.

    `block` describes the operand, whose last axis is the one that the GEMM contracts. `rule` and `reach`
    apply when the scale is measured: always for "current", and for "delayed" in a warm start.
    """

    dtype: torch.dtype
    source: Literal["current", "delayed", "static"]
    block: Block = PER_TENSOR
    rule: ScaleRule = PLAIN_RULE
    reach: Reach = Reach.TP
    warm_start: bool = False
    static_scale: float = 1.0

    @property
    def quantizer(self) -> Quantizer:
        return shared_quantizer(self.dtype, self.block, self.rule)

    @property
    def is_symmetric(self) -> bool:
        """Whether the columnwise copy is the transpose of the rowwise one."""
        return self.block.rows == self.block.cols and not self.rule.stochastic

    @property
    def may_span_tp(self) -> bool:
        return self.source != "static" and self.reach >= Reach.TP and None in self.block

    @property
    def measuring(self) -> "Cast":
        return self._replace(source="current", warm_start=False) if self.source == "delayed" else self

    def block_over_tensor(self, columnwise: bool) -> Block:
        return self.block.transposed() if columnwise else self.block

    def could_make(self, copy: QuantizedMatrix, columnwise: bool) -> bool:
        """Whether `copy`, which is laid out like its tensor, has this cast's formats and blocks."""
        has_e8m0 = copy.scale_inv.dtype == torch.float8_e8m0fnu
        return (copy.dtype, copy.block, has_e8m0) == (
            self.dtype,
            self.block_over_tensor(columnwise),
            self.rule.e8m0,
        )

    def reduces(self, columnwise: bool, split_axis: int | None) -> bool:
        """Whether one block takes in the parts of all ranks, which split the tensor along `split_axis`."""
        return split_axis is not None and self.block_over_tensor(columnwise)[split_axis] is None


class Transform(NamedTuple):
    """A user's code in place of the cast `default`.

    `function` takes the 2-D tensor and a quantizer that casts as `default` would, or None in high
    precision. That is the user's own `quantizer`, if there is one.
    """

    function: Callable[[Tensor, Quantizer | None], Tensor]
    default: Cast | None
    quantizer: Quantizer | None = None


# None keeps the operand in high precision.
Slot = Cast | Transform | None


class Uses(NamedTuple):
    """A tensor's two slots: in the GEMM that contracts its last axis, and in the other."""

    rowwise: Slot
    columnwise: Slot


@dataclass(frozen=True)
class Gemm:
    """left @ right.T. It runs in FP8 if `fp8` and both operands are FP8, and else on their decoded values.

    `result` is applied to the product, once that is complete, and decoded again.
    """

    left: Slot = None
    right: Slot = None
    fp8: bool = False
    fast_accum: bool = False
    result: Slot = None


@dataclass(frozen=True)
class Plan:
    fprop: Gemm = Gemm()  # activation, weight
    dgrad: Gemm = Gemm()  # gradient, weight
    wgrad: Gemm = Gemm()  # gradient, activation
    # The recipe that says how the delayed casts keep their amax histories.
    history: Any = None

    @functools.cached_property
    def uses(self) -> dict[str, Uses]:
        return {
            "activation": Uses(self.fprop.left, self.wgrad.right),
            "weight": Uses(self.fprop.right, self.dgrad.right),
            "gradient": Uses(self.dgrad.left, self.wgrad.left),
        }

    @functools.cached_property
    def casts(self) -> list[Cast]:
        slots = (slot for uses in self.uses.values() for slot in uses)
        casts = (slot.default if isinstance(slot, Transform) else slot for slot in slots)
        return [cast for cast in casts if cast is not None]

    @functools.cached_property
    def is_delayed(self) -> bool:
        return any(cast.source == "delayed" for cast in self.casts)

    @functools.cached_property
    def description(self) -> str:
        """The same on all ranks that cast alike."""

        def described(slot: Slot) -> str:
            if isinstance(slot, Transform):
                return f"{type(slot.quantizer).__name__}({described(slot.default)})"
            return "None" if slot is None else f"{slot.source} {slot.dtype} in {slot.block} by {slot.rule}"

        return ", ".join(f"{name} {described(uses.rowwise)}" for name, uses in self.uses.items())

    def with_casts(self, change: Callable[[str, Cast], Cast]) -> "Plan":
        """`change` gets each operand's cast, with the name of its tensor."""

        def changed(name: str, slot: Slot) -> Slot:
            if isinstance(slot, Transform) and slot.default is not None:
                return slot._replace(default=change(name, slot.default))
            return change(name, slot) if isinstance(slot, Cast) else slot

        gemms = {}
        for name, (left, right, _) in GEMM_TENSORS.items():
            gemm = getattr(self, name)
            gemms[name] = replace(gemm, left=changed(left, gemm.left), right=changed(right, gemm.right))
        return replace(self, **gemms)

    @functools.cached_property
    def measuring(self) -> "Plan":
        """With each delayed scale taken from the tensor itself, as in a warm start."""
        return self.with_casts(lambda _, cast: cast.measuring)


HIGH_PRECISION = Plan()
# The left operand, the right operand and the result of each GEMM.
GEMM_TENSORS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}


def fp8_plan(
    activation: Slot, weight: Slot, gradient: Slot, fast_accum: Sequence[bool], history: Any = None
) -> Plan:
    """Each tensor is cast alike for both its GEMMs. `fast_accum` is for fprop, dgrad and wgrad."""
    pairs = ((activation, weight), (gradient, weight), (gradient, activation))
    fprop, dgrad, wgrad = (
        Gemm(*pair, None not in pair, fast) for pair, fast in zip(pairs, fast_accum, strict=True)
    )
    return Plan(fprop, dgrad, wgrad, history)


def slot_for(quantizer: Quantizer) -> Slot:
    """How a layer runs a user's quantizer."""
    cast = None
    # The layer shares the scales over the ranks, unless the user has taken charge of them.
    if not (isinstance(quantizer, Float8Quantizer) or quantizer.with_amax_reduction):
        reach = Reach.GROUP if quantizer.block_shape == PER_TENSOR else Reach.TP
        cast = Cast(quantizer.dtype, "current", quantizer.block_shape, quantizer.rule, reach)
    kind = type(quantizer)
    if cast is not None and kind.quantize is Quantizer.quantize and kind.__call__ is Quantizer.__call__:
        return cast
    return Transform(_quantize, cast, quantizer)


def _quantize(tensor: Tensor, quantizer: Quantizer | None) -> Tensor:
    assert quantizer is not None
    result = quantizer(tensor)
    if not isinstance(result, Tensor) or result.shape != tensor.shape:
        raise TypeError(
            f"{type(quantizer).__name__}.quantize must return a tensor of shape {tuple(tensor.shape)}"
        )
    return result
