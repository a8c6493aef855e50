"""The fused function under `torch.export`: evaluation in torch's own operators, with fixed scales."""

import warnings
from typing import Any

import torch
from torch import Tensor

from distfp8 import _compat
from distfp8.linear import chain, hooks
from distfp8.linear.call import Call
from distfp8.linear.chain import Chain, ChainTensors
from distfp8.linear.state import LinearState
from distfp8.linear.steps import Activation, LinearStep, Norm
from distfp8.quantization.plan import Cast, Plan
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling.delayed.state import LayerScales
from distfp8.scaling.scope import this_thread

_NO_GRADIENTS = (
    "an exported program is for inference: no gradient flows through its distfp8 layers. Export under "
    "torch.no_grad() to say so."
)
_EMULATED = "an exported program emulates FP8 in torch's own operators, which is slow on a GPU"


def _with_present_scales(plan: Plan, scales: LayerScales) -> Plan:
    def fixed(name: str, cast: Cast) -> Cast:
        if cast.source != "delayed" or (cast.warm_start and not scales.has_scale(name)):
            return cast.measuring
        scale = 1.0 if scales.home is None else scales.home.scale_and_amax(name)[0].tolist()[0]
        return Cast(cast.dtype, "static", static_scale=scale)

    with _compat.without_dispatch_modes():
        return plan.measuring if scales.weight.change(is_split=False) else plan.with_casts(fixed)


def exported_call(state: LinearState, dtype: torch.dtype) -> Call:
    name = state.identity.name
    if state.identity.layout.group is not None or state.source is not None:
        raise RuntimeError(f"{name} is sharded, which an exported program cannot be. Export a whole copy.")
    if isinstance(state.scales.weight.parameter(), Float8Weight):
        raise RuntimeError(
            f"{name} has a weight that exists only in FP8, which an exported program cannot hold. Load its "
            "state_dict into an ordinary layer, and export that."
        )
    if state.identity.experts is not None:
        raise RuntimeError(f"{name} has experts, whose token counts an exported program cannot follow")
    if hooks.installed is not None and state.is_watched:
        raise RuntimeError(f"{name} cannot be exported with the debugger. Call debug.end_debug() first.")
    this_thread.layers_run += 1
    plan = _with_present_scales(
        this_thread.scope.for_layer(state.own_scope).plan(state.identity), state.scales
    )
    return Call(plan, state.scales, state.identity.layout, state.communication, dtype)


def for_inference(tensors: list[Any]) -> list[Any]:
    """Without gradients: those of the traced casts would be zero."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        warnings.warn(_NO_GRADIENTS, stacklevel=1)
    if tensors[0].is_cuda:
        warnings.warn(_EMULATED, stacklevel=1)
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def exported_chain(
    tensors: ChainTensors,
    norm: Norm | None,
    steps: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    dtype: torch.dtype,
    fp8_input: object,
) -> Tensor:
    tensors = ChainTensors.from_flat(for_inference(tensors.flat())).with_fp8_input(fp8_input)
    first, second = (step and exported_call(step.state, dtype) for step in steps)
    return chain.forward(Chain(norm, first, activation, second, dtype), tensors, None)[0]
