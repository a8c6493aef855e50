"""`quantized_model_init`: layers that are built inside it hold their weights only in FP8."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from distfp8.recipe import DelayedScaling, Recipe, checked_recipe


class ModelInit(NamedTuple):
    recipe: Recipe
    preserve: bool | None


class _ThreadState(threading.local):
    settings: ModelInit | None = None


_this_thread = _ThreadState()


def current() -> ModelInit | None:
    """The settings of the innermost block, if that is enabled."""
    return _this_thread.settings


@contextlib.contextmanager
def _block(settings: ModelInit | None) -> Iterator[None]:
    outer, _this_thread.settings = _this_thread.settings, settings
    try:
        yield
    finally:
        _this_thread.settings = outer


def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    """The distfp8 layers that are built inside hold their GEMM weights only in FP8, cast for `recipe`.

    Run them under `autocast` with that recipe, and train them with `distfp8.optim.AdamW`. Until that takes
    them for its masters, the high-precision values of each write stay on the host: always with
    `preserve_high_precision_init_val`, never with False, and by default unless the weight is frozen or was
    built under `torch.no_grad()`.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}; pass a recipe as recipe=...")
    if not isinstance(preserve_high_precision_init_val, bool | None):
        raise TypeError(
            "preserve_high_precision_init_val must be True, False or None, not "
            f"{preserve_high_precision_init_val!r}"
        )
    recipe = DelayedScaling() if recipe is None else checked_recipe(recipe)
    return _block(ModelInit(recipe, preserve_high_precision_init_val) if enabled else None)


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    """`quantized_model_init` under Transformer Engine's older name."""
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
