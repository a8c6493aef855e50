"""Activation recompute under Transformer Engine's name."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def _replaying_tracker(function: Callable[..., Any], tracker: Any) -> Callable[..., Any]:
    """Each later call sees the tracker's states of the first, and leaves the tracker as it was."""
    first: list[dict[str, Any]] = []

    def snapshot() -> dict[str, Any]:
        # A state is a tensor, which a fork replaces, or a generator, which it changes.
        states = tracker.get_states().items()
        return {name: s.clone_state() if isinstance(s, torch.Generator) else s for name, s in states}

    def run(*args: Any) -> Any:
        if not first:
            first.append(snapshot())
            return function(*args)
        live = tracker.get_states()
        tracker.set_states(first[0])
        tracker.set_states(snapshot())
        try:
            return function(*args)
        finally:
            tracker.set_states(live)

    return run


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    distribute_saved_activations: bool = False,
    tp_group: Any = None,
    **kwargs: Any,
) -> Any:
    """`torch.utils.checkpoint`, which also replays Megatron's RNG tracker. `kwargs` go to `function`.

    `tp_group` only serves `distribute_saved_activations`, which is refused.
    """
    if distribute_saved_activations:
        raise ValueError("distribute_saved_activations is not supported; sequence parallelism saves as much")
    if kwargs:
        # torch looks only at positional arguments for gradients, and for the device whose RNG it replays.
        function, args = functools.partial(_with_keywords, function, tuple(kwargs)), (*args, *kwargs.values())
    if get_rng_state_tracker is not None:
        function = _replaying_tracker(function, get_rng_state_tracker())
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant)
