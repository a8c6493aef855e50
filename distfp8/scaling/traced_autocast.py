"""An `autocast` inside a compiled graph. Importing this module imports the compiler.

The graph does not open a block when it runs, since an error in it would leave that open. Its layers are
told the block's settings, and an operator at its end updates the scales.
"""

import dataclasses
import threading
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8 import recipe as recipes
from distfp8.compile.effects import effect
from distfp8.scaling.delayed.scale_bank import FORWARD
from distfp8.scaling.delayed.updates import PendingUpdate
from distfp8.scaling.scope import Scope, block_scope, this_thread

OUTSIDE = -1
# Graphs hold indices into this: (enabled, recipe, the group's name).
_settings: list[tuple[bool, recipes.Recipe | None, Any]] = []


class _Running(threading.local):
    def __init__(self) -> None:
        # Made by a block's first layer, because it notes whether a CUDA graph is being captured.
        self.update: PendingUpdate | None = None
        self.scopes: dict[tuple[int, PendingUpdate], Scope] = {}


_running = _Running()


def _open_blocks() -> list[int]:
    # On the context of this one attempt at tracing, so that a failed one leaves nothing behind.
    return vars(_compat.tracing_context()).setdefault("_distfp8_blocks", [])


@torch.compiler.assume_constant_result
def _push(enabled: bool, group: str | None, kind: Any, *values: Any) -> int:
    recipe = None
    if kind is not None:
        pairs = zip(dataclasses.fields(kind), values, strict=True)
        recipe = kind(**{f.name: recipes.MMParams(v) if f.type is recipes.MMParams else v for f, v in pairs})
    if (enabled, recipe, group) not in _settings:
        _settings.append((enabled, recipe, group))
    _open_blocks().append(_settings.index((enabled, recipe, group)))
    return len(_open_blocks())


@torch.compiler.assume_constant_result
def _pop() -> int:
    """How many blocks were open."""
    count = len(_open_blocks())
    del _open_blocks()[-1:]
    return count


@torch.compiler.assume_constant_result
def innermost() -> int:
    return _open_blocks()[-1] if _open_blocks() else OUTSIDE


def enter(enabled: bool, recipe: recipes.Recipe | None, group: ProcessGroup | None) -> None:
    name = None if group is None else group.group_name
    if recipe is None or not enabled:
        _push(enabled, name, None)
        return
    if not isinstance(recipe, recipes.Recipe):
        raise TypeError("recipe must be an instance of a class in distfp8.recipe")
    # Reading each field makes the graph depend on its value.
    values = [getattr(recipe, field) for field in _field_names(type(recipe))]
    plain = [
        value.use_split_accumulator if isinstance(value, recipes.MMParams) else value for value in values
    ]
    _push(enabled, name, type(recipe), *plain)


@torch.compiler.assume_constant_result
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def leave() -> None:
    count = _pop()
    if not count:
        raise RuntimeError("an autocast that began outside a compiled graph cannot end inside it")
    if count == 1:
        # Without a tensor, the dispatcher would pass the operator to a checkpoint undecomposed.
        _end_block(torch.empty(0, device="cpu"))


def scope_of(index: int) -> Scope | None:
    """While a graph runs: the scope for what `innermost` said."""
    if index == OUTSIDE:
        return None
    update = this_thread.scope.update or _running.update
    if update is None:
        update = _running.update = PendingUpdate(FORWARD)
    if (index, update) not in _running.scopes:
        enabled, recipe, group = _settings[index]
        _running.scopes[index, update] = block_scope(enabled, recipe, _compat.group_named(group), update)
    return _running.scopes[index, update]


def _update(unused: Tensor) -> None:
    update, _running.update, _running.scopes = _running.update, None, {}
    if update is not None:
        update()


_end_block = effect("end_autocast", _update, lambda _: None)
