"""Where a layer is being built. Megatron tells a linear layer neither its path nor its number."""

from typing import Any, NamedTuple

from megatron.core.transformer.attention import Attention
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import nn

from distfp8 import _compat


class Place(NamedTuple):
    """`layer_index` counts the decoder's layers over all pipeline stages, from 0."""

    name: str | None
    layer_index: int | None
    # The submodules that its transformer layer is built from.
    spec: Any = None
    # Its `pg_collection`.
    groups: Any = None


def find_place(buffer_name: str | None) -> Place:
    """`buffer_name` is Megatron's `tp_comm_buffer_name`, which names the attribute: `linear_<name>`."""
    # Those whose constructors are running, innermost first.
    owners = (frame.f_locals.get("self") for frame in _compat.running_frames("__init__"))
    modules: list[Any] = [owner for owner in owners if isinstance(owner, nn.Module)]
    layer = next((module for module in modules if isinstance(module, BaseTransformerLayer)), None)
    mtp = next((module for module in modules if isinstance(module, MultiTokenPredictionLayer)), None)
    part = next((f"{m.attention_type}_attention" for m in modules if isinstance(m, Attention)), "mlp")
    part = next((m.place_in_layer for m in modules if hasattr(type(m), "place_in_layer")), part)
    leaf = buffer_name and f"{part}.linear_{buffer_name}"
    groups = getattr(layer, "pg_collection", None)
    if mtp is not None:
        # Without the attribute of its inner layer, which differs between versions.
        name = f"mtp.layers.{mtp.layer_number - 1}.{'eh_proj' if layer is None else leaf}"
        return Place(name, None, None, groups)
    if layer is None or not hasattr(layer, "layer_number"):
        return Place(None, None)
    index = layer.layer_number - 1
    return Place(
        leaf and f"decoder.layers.{index}.{leaf}", index, getattr(layer, "submodules_config", None), groups
    )
