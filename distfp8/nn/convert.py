"""FP8 for a model that was built from `nn.Linear`, and from the layers of Hugging Face's transformers."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.linear.state import LinearState, update_converted
from distfp8.nn import frozen
from distfp8.nn.converted import OWN_FORWARD, ConvertedLinear, converted_class, weight_obstacle
from distfp8.nn.coverage import note_left_out, unreached_weights
from distfp8.nn.layer_kinds import is_conv1d, is_hugging_face_experts, is_layer, named_modules, thin_layers
from distfp8.nn.module import Fp8Module
from distfp8.parallel.layout import Layout, checked_group
from distfp8.quantization.weight import Float8Weight
from distfp8.recipe import Float8CurrentScaling, Recipe
from distfp8.scaling.scope import ConvertedScope

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]

_FILTERED = "filter_fn returned False"
_THIN = "they are too thin to gain (skip_thin)"


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, Fp8Module):
        return None
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention never calls them"
    if type(module).forward is not nn.Linear.forward:
        return OWN_FORWARD
    if "forward" in vars(module):
        from distfp8.huggingface import wrappers

        if reason := wrappers.obstacle(module):
            return reason
    return weight_obstacle(module, "weight")


def _judge(module: nn.Module, path: str, filter_fn: Filter | None) -> tuple[bool, str | None]:
    """Whether the layer is to be converted, and why it cannot be."""
    if is_hugging_face_experts(module) or is_conv1d(module):
        from distfp8.huggingface import choice

        return choice.judge(module, path, filter_fn)
    if filter_fn is None or filter_fn(module, path):
        return True, _obstacle(module)
    return False, None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def convert(
    model: M,
    recipe: Recipe | None = None,
    filter_fn: Filter | None = None,
    fp8_all_gather: bool = False,
    skip_thin: bool | None = None,
    frozen_weights: Literal["fp8"] | None = None,
) -> M:
    """Makes every linear layer for which `filter_fn(module, path)` holds run in FP8, with no `autocast`.

    So do Hugging Face's `Conv1D` layers, and its experts if the filter holds for both of their projections.
    Modules and Parameters stay the same objects. The default recipe is current scaling; one with delayed
    scales needs `update_scales` once a step. `skip_thin` leaves out adapters and other layers that are too
    thin to gain; by default they are converted, with a warning. With `frozen_weights="fp8"`, the weights of
    converted layers that need no gradient exist only in FP8 afterwards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}")
    if not isinstance(skip_thin, bool | None):
        raise TypeError(f"skip_thin must be True, False or None, not {skip_thin!r}")
    if frozen_weights not in (None, "fp8"):
        raise ValueError(f"frozen_weights must be 'fp8' or None, not {frozen_weights!r}")
    recipe = Float8CurrentScaling() if recipe is None else recipe
    scope = ConvertedScope(recipe)
    layers = {path: module for path, module in named_modules(model) if is_layer(module)}
    thin, reasons = thin_layers(model), {}
    for path, module in layers.items():
        is_wanted, reason = _judge(module, path, filter_fn)
        reasons[path] = _FILTERED if not is_wanted else _THIN if skip_thin and module in thin else reason
    chosen = {path: module for path, module in layers.items() if reasons[path] is None}
    if fp8_all_gather:
        _check_gather(chosen)
    frozen.check(chosen, recipe, frozen_weights)
    _warn_of_left_out(model, layers, reasons)
    if skip_thin is None and (paths := [path for path, module in chosen.items() if module in thin]):
        warnings.warn(
            f"convert takes layers that are too thin to gain from FP8: {_listed(paths)}. Pass skip_thin=True "
            "to leave them out, or False to keep them.",
            stacklevel=2,
        )

    converted = {path: _converted(module, path, scope) for path, module in chosen.items()}
    for path, module in layers.items():
        note_left_out(module, reasons[path])
    _leave_fast_paths(model)
    if frozen_weights is not None:
        _freeze_in_fp8(model, converted, recipe)
    if fp8_all_gather:
        _gather_in_fp8(model, converted)
    return model


def _freeze_in_fp8(model: nn.Module, layers: dict[str, Fp8Module], recipe: Recipe) -> None:
    outcomes = frozen.keep_in_fp8(model, layers, recipe)
    if not outcomes:
        warnings.warn(
            "frozen_weights found no frozen weight in a converted layer: call requires_grad_(False) first",
            stacklevel=3,
        )
    for reason, paths in outcomes.items():
        if reason is not None:
            warnings.warn(f"frozen_weights leaves out {_listed(paths)}, because {reason}", stacklevel=3)
    if None in outcomes and "transformers" in sys.modules:
        from distfp8.huggingface.frozen import save_decoded

        save_decoded(model)


def _check_gather(chosen: dict[str, nn.Module]) -> None:
    for path, module in chosen.items():
        if _compat.fsdp_has_gathered(module):
            raise ValueError(
                f"{path or 'the model'} is sharded already, and has run: convert with fp8_all_gather comes "
                "before fully_shard, or at least before the first forward pass"
            )
        if isinstance(module, Fp8Module):
            module._check_fsdp()


def _warn_of_left_out(model: nn.Module, layers: dict[str, nn.Module], reasons: dict[str, str | None]) -> None:
    """Of what the user did not ask to leave out."""
    wanted = defaultdict(list)
    for path, reason in reasons.items():
        if reason not in (_FILTERED, _THIN):
            wanted[reason].append(path)
    for reason, paths in wanted.items():
        if reason is not None:
            warnings.warn(f"convert leaves out {_listed(paths)}, because {reason}", stacklevel=3)
    # A filter that tests for `nn.Linear` refuses every Conv1D, whether or not it means to.
    takes_conv1d = any(is_conv1d(layers[path]) for paths in wanted.values() for path in paths)
    share, unreached = unreached_weights(model, takes_conv1d)
    if unreached:
        warnings.warn(
            f"convert leaves out {share:.0%} of the matrix weights, which belong to no nn.Linear and stay in "
            f"high precision: {_listed(unreached)}",
            stacklevel=3,
        )
    if not wanted:
        warnings.warn("convert found no linear layer to convert", stacklevel=3)


def _converted(module: nn.Module, path: str, scope: ConvertedScope) -> Fp8Module:
    if not isinstance(module, Fp8Module):
        _take_over(module)
    assert isinstance(module, Fp8Module)
    if path and not module._is_named():
        module.name = path
    for state in module._linear_states:
        state.own_scope = scope
    return module


def _take_over(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        state = LinearState(None, module.in_features, module.out_features, Layout(None, False, None))
        original: type = type(module)
        module.__class__ = converted_class(original)
        assert isinstance(module, ConvertedLinear)
        module._own(state)
        for hook in _compat.forward_hooks(module).values():
            module._follow(hook)
    elif is_conv1d(module):
        from distfp8.huggingface import conv1d

        conv1d.take_over(module)
    else:
        from distfp8.huggingface import experts

        experts.take_over(module)
    if "forward" in vars(module):
        from distfp8.huggingface import wrappers

        wrappers.redirect(module)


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
    tied, experts, transposed = [], [], []
    for path, layer in layers.items():
        for state in layer._linear_states:
            if isinstance(state.parameter(), Float8Weight):
                continue  # FSDP2 gathers its bytes anyway.
            if state.identity.experts is not None:
                experts.append(path)
            elif is_conv1d(layer):
                transposed.append(path)
            elif owners[id(state.parameter())] > 1:
                tied.append(path)
            else:
                layer._gather_in_fp8(state)
    if experts:
        listed = _listed(list(dict.fromkeys(experts)))
        warnings.warn(
            f"fp8_all_gather leaves out {listed}: experts are gathered in high precision", stacklevel=3
        )
    if transposed:
        warnings.warn(
            f"fp8_all_gather leaves out {_listed(transposed)}: a Conv1D stores its weight transposed, so it "
            "is gathered in high precision",
            stacklevel=3,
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
