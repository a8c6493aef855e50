"""`autocast`: which recipe the layers inside it follow."""

import contextlib
import warnings
from typing import Any

import torch
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8._compat import never_compile_alone
from distfp8.memory.selective_checkpoint import unseen
from distfp8.parallel.layout import checked_group
from distfp8.recipe import Recipe
from distfp8.scaling.delayed.scale_bank import FORWARD
from distfp8.scaling.delayed.updates import PendingUpdate
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.scope import block_scope, this_thread


class _Autocast(contextlib.ContextDecorator):
    def __init__(self, enabled: bool, recipe: Recipe | None, group: ProcessGroup | None) -> None:
        self.enabled, self.recipe, self.group = enabled, recipe, group

    @never_compile_alone
    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            from distfp8.scaling.traced_autocast import enter

            enter(self.enabled, self.recipe, self.group)
            return
        outer = this_thread.scope
        this_thread.scope = block_scope(
            self.enabled, self.recipe, self.group, outer.update or PendingUpdate(FORWARD)
        )
        this_thread.open.append((self, outer, this_thread.layers_run))

    @never_compile_alone
    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            from distfp8.scaling.traced_autocast import leave

            leave()
            return
        if not this_thread.open or this_thread.open[-1][0] is not self:
            raise RuntimeError(
                "this autocast is not the innermost open one. Under torch.compile, enter it with a `with`."
            )
        scope, (_, outer, layers_before) = this_thread.scope, this_thread.open.pop()
        this_thread.scope = outer
        if error_type is not None:
            return
        if self.enabled and not LayerIdentity.any_was_built:
            warnings.warn(
                "autocast changes only distfp8's layers, and this process has none. For a model made of "
                "nn.Linear, call distfp8.convert(model).",
                stacklevel=2,
            )
        if this_thread.layers_run == layers_before and torch.is_grad_enabled() and scope.reduces_over_group:
            warnings.warn(
                "this rank ran no layer in an autocast with an amax_reduction_group. Ranks that did will "
                "wait for it: give it an input with zero rows instead.",
                stacklevel=2,
            )
        if outer.update is None and scope.update is not None:
            unseen(scope.update)


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: ProcessGroup | None = None,
) -> _Autocast:
    """Runs the distfp8 layers inside in FP8. Wrap the forward pass; backward follows it by itself.

    Amax is reduced over each layer's `tp_group`, and over `amax_reduction_group` if that is given.
    Blocks nest, and leaving the outermost one updates the forward scales of delayed scaling.
    """
    if calibrating is not False:
        raise ValueError("calibrating is not supported; pass the recipe by keyword: autocast(recipe=...)")
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, not {enabled!r}; pass a recipe as recipe=...")
    return _Autocast(enabled, recipe, checked_group(amax_reduction_group, "amax_reduction_group"))


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: ProcessGroup | None = None,
) -> _Autocast:
    """`autocast` under Transformer Engine's older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def is_fp8_available(return_reason: bool = False) -> Any:
    """Whether the current GPU has FP8 tensor cores; with `return_reason`, (that, why not)."""
    supported, reason = kernels.fp8_support()
    return (supported, reason) if return_reason else supported


def is_fp8_block_scaling_available(return_reason: bool = False) -> Any:
    """As `is_fp8_available`, for an FP8 GEMM under `Float8BlockScaling`."""
    supported, reason = kernels.block_scaling_support()
    return (supported, reason) if return_reason else supported


def is_mxfp8_available(return_reason: bool = False) -> Any:
    """As `is_fp8_available`, for native MXFP8. Without it, `MXFP8BlockScaling` is emulated."""
    supported, reason = kernels.mxfp8_support()
    return (supported, reason) if return_reason else supported
