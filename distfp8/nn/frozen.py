"""`convert(frozen_weights="fp8")`: the frozen weights of converted layers exist only in FP8."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.linear.state import LinearState
from distfp8.linear.weights.stored import check_recipe
from distfp8.nn import fp8_weights
from distfp8.nn.layer_kinds import derives_from, is_conv1d
from distfp8.nn.module import Fp8Module
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.quantization.weight import Float8Weight
from distfp8.recipe import Recipe

_HELD = "something else refers to them, such as a compiled graph or a pass that waits for backward"


def check(layers: dict[str, nn.Module], recipe: Recipe, frozen_weights: str | None) -> None:
    """Before `convert` changes anything."""
    for path, layer in layers.items():
        frozen = (weight for weight in layer.parameters(recurse=False) if not weight.requires_grad)
        if frozen_weights is not None and any(is_dtensor(weight) and weight.dim() > 1 for weight in frozen):
            raise ValueError(
                f"{path or 'the model'} is sharded already: convert with frozen_weights comes first"
            )
        for state in layer._linear_states if isinstance(layer, Fp8Module) else ():
            if isinstance(weight := state.scales.weight.parameter(), Float8Weight):
                check_recipe(
                    weight, recipe, state.identity.own_plan(recipe, state.identity.name), state.identity
                )


def keep_in_fp8(
    model: nn.Module, layers: dict[str, Fp8Module], recipe: Recipe
) -> dict[str | None, list[str]]:
    """Returns the layers with frozen weights, by the reason for which those stay as they are, if any."""
    owners = Counter(id(parameter) for module in model.modules() for parameter in module._parameters.values())
    outcomes = defaultdict(list)
    for path, layer in layers.items():
        for state in layer._linear_states:
            if not any(part is None or part.requires_grad for part in state.parameters()):
                reason = _obstacle(layer, state, recipe, owners) or _replace(layer, state, recipe)
                outcomes[reason].append(path or "the model")
    return {reason: list(dict.fromkeys(paths)) for reason, paths in outcomes.items()}


def _obstacle(layer: Fp8Module, state: LinearState, recipe: Recipe, owners: Counter[int]) -> str | None:
    if any(owners[id(part)] > 1 for part in state.parameters()):
        return "they are tied, and another module reads them too"
    if getattr(getattr(layer, "_hf_hook", None), "offload", False):
        return "Accelerate offloads them"
    if derives_from(layer, "distfp8.megatron", "Adapter"):
        return "Megatron knows only Transformer Engine's FP8 weights"
    if state.fp8_all_gather:
        return "they have fp8_all_gather"
    return fp8_weights.obstacle(state, recipe)


def _replace(layer: Fp8Module, state: LinearState, recipe: Recipe) -> str | None:
    """Each Parameter stays the same object, so that whoever holds it keeps no high-precision memory alive."""
    is_transposed = is_conv1d(layer) or bool(getattr(layer, "is_transposed", False))
    parts: list[Any] = state.parameters()
    replaced: list[tuple[Tensor, Tensor]] = []
    for part in parts:
        if isinstance(part, Float8Weight):
            part.stored.drop_what_training_needs()
            continue
        new = fp8_weights.fp8_parameter(
            part, state, recipe, layer._split_axis(state), is_transposed=is_transposed
        )
        try:
            torch.utils.swap_tensors(part, new)
        except RuntimeError:
            for pair in replaced:
                torch.utils.swap_tensors(*pair)
            return _HELD
        replaced.append((part, new))
    state.forget_weight()
    return None
