"""The fused function under `torch.export`: evaluation in torch's own operators, with fixed scales."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from distfp8.linear import chain, hooks
from distfp8.linear.call import Call
from distfp8.linear.chain import Activation, Chain, Layer, Norm
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.quantization.plan import Cast, Plan
from distfp8.scaling.context import enter_layer
from distfp8.scaling.delayed.scale_bank import SLOT_OF
from distfp8.scaling.delayed.state import LayerScales

_NO_GRADIENTS = (
    "an exported program is for inference: no gradient flows through its distfp8 layers. Export under "
    "torch.no_grad() to say so."
)
_EMULATED = "an exported program emulates FP8 in torch's own operators, which is slow on a GPU"


def _with_present_scales(plan: Plan, scales: LayerScales) -> Plan:
    def fixed(name: str, cast: Cast) -> Cast:
        if cast.source != "delayed" or (cast.warm_start and not scales.has_scale(name)):
            return cast.measuring
        direction, slot = SLOT_OF[name]
        scale = 1.0 if scales.home is None else scales.home.slots[direction].scale.tolist()[slot]
        return Cast(cast.dtype, "static", static_scale=scale)

    with _disable_current_modes():
        return plan.measuring if scales.weight.change(is_split=False) else plan.with_casts(fixed)


def exported_call(state: LinearState, dtype: torch.dtype) -> Call:
    name = state.identity.name
    if state.identity.layout.group is not None or state.source is not None:
        raise RuntimeError(f"{name} is sharded, which an exported program cannot be. Export a whole copy.")
    if hooks.installed is not None and state.is_watched:
        raise RuntimeError(f"{name} cannot be exported with the debugger. Call debug.end_debug() first.")
    plan = _with_present_scales(enter_layer().for_layer(state.own_scope).plan, state.scales)
    return Call(plan, None, dtype, training=False, fuses_wgrad=False, runs=1, watchers={})


def for_inference(tensors: list[Any]) -> list[Any]:
    """Without gradients: those of the traced casts would be zero."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        warnings.warn(_NO_GRADIENTS, stacklevel=1)
    if tensors[0].is_cuda:
        warnings.warn(_EMULATED, stacklevel=1)
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def exported_chain(
    tensors: list[Any],
    norm: Norm | None,
    layers: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    dtype: torch.dtype,
) -> Tensor:
    tensors = for_inference(tensors)
    first, second = (step and Layer(step.state, exported_call(step.state, dtype)) for step in layers)
    return chain.forward(Chain(norm, first, activation, second, dtype), tensors, None)[0]
