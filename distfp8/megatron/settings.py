"""What a `TransformerConfig` asks of an FP8 layer."""

import functools
import logging
import pkgutil
import warnings
import weakref
from typing import Any

from megatron.core import parallel_state

from distfp8 import recipe
from distfp8.nn import model_init
from distfp8.parallel.layout import checked_group
from distfp8.scaling.scope import SelfUpdatingScope

# Each with the values that ask for nothing. Not every version of megatron-core has them all.
_UNSUPPORTED = {
    "fp4": (None,),
    "use_kitchen": (False,),
    "tp_comm_overlap": (False,),
    "symmetric_ar_type": (None,),
    "gtp_weight_remat_size": (None, 0, 1),
}
_UNSUPPORTED_IN_FP8 = {
    "fp8_param": (False,),
    "fp8_dot_product_attention": (False,),
    "fp8_multi_head_attention": (False,),
    "fp8_output_proj": (False,),
    "fp8_interval": (1,),
    "quant_recipe": (None,),
    "cuda_graph_impl": ("none",),
}
_FORMATS = {"e4m3": recipe.Format.E4M3, "hybrid": recipe.Format.HYBRID}
_STATELESS = {
    "tensorwise": recipe.Float8CurrentScaling,
    "blockwise": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
}
_DELAYED_DEFAULTS = {"fp8_margin": 0, "fp8_amax_history_len": 1, "fp8_amax_compute_algo": "most_recent"}

_scopes: "weakref.WeakValueDictionary[object, SelfUpdatingScope]" = weakref.WeakValueDictionary()


def check_supported(config: Any) -> None:
    if model_init.current() is not None:
        raise ValueError(
            "Megatron's layers cannot be built inside quantized_model_init: as with config.fp8_param, its "
            "DDP and its optimizers know only Transformer Engine's FP8 weights"
        )
    options = _UNSUPPORTED | (_UNSUPPORTED_IN_FP8 if getattr(config, "fp8", None) else {})
    for option, harmless in options.items():
        if (value := getattr(config, option, harmless[0])) not in harmless:
            raise ValueError(f"distfp8 does not support config.{option}={value!r}")


@functools.cache
def report_slower_path(text: str) -> None:
    """Once, and in the log: the config is valid and the results are right."""
    logging.getLogger("distfp8.megatron").warning(text)


def refuse_if_set(arguments: dict[str, Any], known: tuple[str, ...]) -> None:
    """For arguments of Megatron's constructors that we take only as None or False."""
    for name, value in arguments.items():
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None and value is not False:
            raise ValueError(f"distfp8 does not support {name}")


def _imported(factory: str) -> Any:
    try:
        return pkgutil.resolve_name(factory)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"config.fp8_quantizer_factory={factory!r} cannot be imported: {error}") from error


def recipe_of(config: Any) -> recipe.Recipe:
    name = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    if config.fp8 not in _FORMATS:
        raise ValueError(f"config.fp8 must be None, 'e4m3' or 'hybrid', not {config.fp8!r}")
    factory = getattr(config, "fp8_quantizer_factory", None)
    if (name == "custom") != bool(factory):
        raise ValueError("config.fp8_quantizer_factory and fp8_recipe='custom' need each other")
    if name == "delayed":
        history = (config.fp8_amax_history_len, config.fp8_amax_compute_algo)
        return recipe.DelayedScaling(config.fp8_margin, _FORMATS[config.fp8], *history)
    if name not in _STATELESS and not factory:
        raise ValueError(
            f"config.fp8_recipe must be one of delayed, custom, {', '.join(_STATELESS)}, not {name!r}"
        )
    if idle := [
        option for option, default in _DELAYED_DEFAULTS.items() if getattr(config, option) != default
    ]:
        warnings.warn(f"config.{', '.join(idle)}: no effect with fp8_recipe={name!r}", stacklevel=1)
    if factory:
        return recipe.CustomRecipe(_imported(factory), _FORMATS[config.fp8])
    return _STATELESS[name](fp8_format=_FORMATS[config.fp8])


def _stays_in_bf16(config: Any, layer_index: int | None) -> bool:
    if layer_index is None or not config.first_last_layers_bf16:
        return False
    last = config.num_layers - config.num_layers_at_end_in_bf16
    return not config.num_layers_at_start_in_bf16 <= layer_index < last


def scope_of(config: Any, layer_index: int | None) -> SelfUpdatingScope | None:
    """None in high precision. Layers with equal settings share a scope, and so one update of their scales."""
    if not getattr(config, "fp8", None):
        return None
    chosen, group = recipe_of(config), None
    if _stays_in_bf16(config, layer_index):
        return None
    # Under any other recipe the group would cost collectives in every layer.
    if chosen.delayed() and parallel_state.model_parallel_is_initialized():
        ranks = parallel_state.get_amax_reduction_group(True, config.tp_only_amax_red)
        group = checked_group(ranks, "amax reduction group")
    key = (chosen, group, bool(config.fp8_wgrad))
    scope = _scopes.get(key)
    # A model that was dropped in mid-pass must leave no trace: some ranks have already collected its scope.
    if scope is None or scope.is_in_mid_pass:
        scope = _scopes[key] = SelfUpdatingScope(*key)
    return scope
