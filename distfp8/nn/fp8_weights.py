"""Puts `Float8Weight`s in the place of a module's weights, and keeps them there through moves and loads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.linear.state import LinearState
from distfp8.quantization.plan import Cast, Slot
from distfp8.quantization.stored import Form, StoredWeight
from distfp8.quantization.weight import Float8Weight, as_parameter
from distfp8.recipe import Recipe
from distfp8_kernels import HIGH_PRECISION_DTYPES


def weight_slots(state: LinearState, recipe: Recipe) -> tuple[Slot, Slot]:
    """With a delayed scale taken from the weight itself."""
    layer = state.identity
    return layer.own_plan(recipe, layer.name).measuring.uses["weight"]


def obstacle(state: LinearState, recipe: Recipe) -> str | None:
    """Why the layer's weight cannot exist only in FP8."""
    parts = state.parameters()
    if len(parts) > 1 and state.identity.experts is None:
        return (
            "the weight is several Parameters, which would need one scale. Pass fuse_qkv_params=True, or no "
            "parameters_split"
        )
    if parts[0].dtype not in HIGH_PRECISION_DTYPES:
        return f"the weight is {parts[0].dtype}"
    if not all(isinstance(slot, Cast) for slot in weight_slots(state, recipe)):
        return "the recipe casts the weight with code of its own, or leaves it in high precision for a GEMM"
    return None


def fp8_parameter(
    weight: Tensor,
    state: LinearState,
    recipe: Recipe,
    split_axis: int | None,
    preserve: bool | None = None,
    for_training: bool = True,
    is_transposed: bool = False,
) -> nn.Parameter:
    """With the values and the attributes of `weight`."""
    values = weight.detach().mT if is_transposed else weight.detach()
    casts: Any = tuple(weight_slots(state, recipe))
    form = Form(tuple(values.shape), casts, type(recipe).__name__, split_axis)
    stored = StoredWeight.of_values(form, values.contiguous(), preserve, for_training, weight.requires_grad)
    stored.layer = state.identity
    return _in_place_of(weight, Float8Weight(stored, is_transposed))


def _in_place_of(old: Tensor, new: Float8Weight) -> nn.Parameter:
    parameter = as_parameter(new, old.requires_grad)
    vars(parameter).update(vars(old) | vars(parameter))
    return parameter


def of_module(module: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in module._parameters.items() if isinstance(weight, Float8Weight)}


def moved(weight: Any, function: Callable[[Tensor], Tensor]) -> nn.Parameter:
    """What `Module._apply` makes of a Parameter: the same object, unless one side is the meta device."""
    target = function(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if (target.device, target.dtype) == (weight.device, weight.dtype):
        return weight
    if target.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"a weight that exists only in FP8 cannot become {target.dtype}")
    new = Float8Weight(weight.stored.moved(target.device, target.dtype), weight.is_transposed)
    if new.is_meta != weight.is_meta:
        return _in_place_of(weight, new)
    gradient, weight.grad = weight.grad, None
    weight.data = new
    weight.grad = None if gradient is None else function(gradient)
    return weight


def assigned(weight: Any, source: Any) -> Any:
    """What `load_state_dict(assign=True)` puts in the place of `weight`. It reports a misfit itself."""
    if not isinstance(source, Tensor) or source.shape != weight.shape:
        return source
    if source.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"a weight that exists only in FP8 cannot become {source.dtype}")
    weight.stored.requires_grad = weight.requires_grad
    blank = weight.stored.moved(torch.device("meta"), source.dtype).moved(source.device, source.dtype)
    with torch.no_grad():
        return Float8Weight(blank, weight.is_transposed).copy_(source)
