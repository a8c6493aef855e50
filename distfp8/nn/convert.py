"""FP8 for a model that was built from `nn.Linear`, and from the experts of Hugging Face's transformers."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.linear.state import LinearState, update_converted
from distfp8.nn.converted import ConvertedLinear, converted_class, weight_obstacle
from distfp8.nn.coverage import is_hugging_face_experts, unreached_weights
from distfp8.nn.module import Fp8Module
from distfp8.parallel.layout import Layout, checked_group
from distfp8.recipe import Float8CurrentScaling, Recipe
from distfp8.scaling.scope import ConvertedScope

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, Fp8Module):
        return None
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention never calls them"
    if type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        return "they have a forward of their own"
    return weight_obstacle(module, "weight")


def _judge(module: nn.Module, path: str, filter_fn: Filter | None) -> tuple[bool, str | None]:
    """Whether the module is to be converted, and why it cannot be."""
    if is_hugging_face_experts(module):
        from distfp8.huggingface import choice

        return choice.judge(module, path, filter_fn)
    if isinstance(module, nn.Linear | Fp8Module) and (filter_fn is None or filter_fn(module, path)):
        return True, _obstacle(module)
    return False, None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def convert(
    model: M,
    recipe: Recipe | None = None,
    filter_fn: Filter | None = None,
    fp8_all_gather: bool = False,
) -> M:
    """Makes every linear layer for which `filter_fn(module, path)` holds run in FP8, with no `autocast`.

    So do the experts of a Hugging Face model, if it holds for both of their projections.
    Modules and Parameters stay the same objects. The default recipe is current scaling; one with delayed
    scales needs `update_scales` once a step. With `fp8_all_gather`, call `fully_shard` afterwards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}")
    scope = ConvertedScope(Float8CurrentScaling() if recipe is None else recipe)
    chosen: dict[str, nn.Module] = {}
    left_out = defaultdict(list)
    for path, module in model.named_modules():
        path = ".".join(part for part in path.split(".") if part not in _compat.WRAPPED_CHILDREN)
        is_wanted, reason = _judge(module, path, filter_fn)
        if is_wanted and reason:
            left_out[reason].append(path)
        elif is_wanted:
            chosen[path] = module
    for path, module in chosen.items() if fp8_all_gather else ():
        if _compat.is_under_fsdp(module):
            raise ValueError(f"{path or 'the model'} is sharded already: convert comes before fully_shard")
        if isinstance(module, Fp8Module):
            module._check_fsdp()
    for reason, paths in left_out.items():
        warnings.warn(f"convert leaves out {_listed(paths)}, because {reason}", stacklevel=2)
    share, unreached = unreached_weights(model)
    if unreached:
        warnings.warn(
            f"convert leaves out {share:.0%} of the matrix weights, which belong to no nn.Linear and stay in "
            f"high precision: {_listed(unreached)}",
            stacklevel=2,
        )
    if not chosen and not left_out:
        warnings.warn("convert found no linear layer to convert", stacklevel=2)

    layers = {path: _converted(module, path, scope) for path, module in chosen.items()}
    _leave_fast_paths(model)
    if fp8_all_gather:
        _gather_in_fp8(model, layers)
    return model


def _converted(module: nn.Module, path: str, scope: ConvertedScope) -> Fp8Module:
    if isinstance(module, nn.Linear) and not isinstance(module, Fp8Module):
        state = LinearState(None, module.in_features, module.out_features, Layout(None, False, None))
        original: type = type(module)
        module.__class__ = converted_class(original)
        assert isinstance(module, ConvertedLinear)
        module._own(state)
        for hook in _compat.forward_hooks(module).values():
            module._follow(hook)
    elif not isinstance(module, Fp8Module):
        from distfp8.huggingface import experts

        experts.take_over(module)
    assert isinstance(module, Fp8Module)
    if path and not module._is_named():
        module.name = path
    for state in module._linear_states:
        state.own_scope = scope
    return module


def _leave_fast_paths(model: nn.Module) -> None:
    """In evaluation, torch's encoders hand their weights to one fused kernel and call no linear layer."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, Fp8Module) for part in module.modules()):
            # Each serves only to choose that path.
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # type: ignore[assignment]


def _gather_in_fp8(model: nn.Module, layers: dict[str, Fp8Module]) -> None:
    owners = Counter(id(parameter) for module in model.modules() for parameter in module._parameters.values())
    tied, experts = [], []
    for path, layer in layers.items():
        for state in layer._linear_states:
            if state.identity.experts is not None:
                experts.append(path)
            elif owners[id(state.parameter())] > 1:
                tied.append(path)
            else:
                layer._gather_in_fp8(state)
    if experts:
        listed = _listed(list(dict.fromkeys(experts)))
        warnings.warn(
            f"fp8_all_gather leaves out {listed}: experts are gathered in high precision", stacklevel=3
        )
    if tied:
        warnings.warn(
            f"fp8_all_gather leaves out {_listed(tied)}: a tied weight is gathered in high precision, "
            "because another module reads it too",
            stacklevel=3,
        )


def update_scales(model: nn.Module, amax_reduction_group: ProcessGroup | None = None) -> None:
    """Renews the delayed scales of a converted model. Call it once a step, after the last backward pass.

    Layers that one `convert` call made are updated together. Other recipes have nothing to update.
    The ranks of `amax_reduction_group` all call it, and end up with the same scales.
    """
    states = [
        state
        for module in model.modules()
        if isinstance(module, Fp8Module)
        for state in module._linear_states
    ]
    group = checked_group(amax_reduction_group, "amax_reduction_group")
    if torch.compiler.is_dynamo_compiling():
        from distfp8.linear import compiled

        compiled.update_scales(states, group)
    else:
        update_converted(states, group)
