"""Which experts `convert` takes: those that the user's filter wants, and that can be converted."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from distfp8.huggingface import interface
from distfp8.huggingface.experts import ConvertedExperts
from distfp8.nn.converted import weight_obstacle
from distfp8.parallel.distributed_tensors import is_dtensor


def judge(
    module: nn.Module, path: str, filter_fn: Callable[[nn.Module, str], bool] | None
) -> tuple[bool, str | None]:
    """Whether the experts are to be converted, and why they cannot be."""
    reason = None if isinstance(module, ConvertedExperts) else _obstacle(module)
    try:
        return filter_fn is None or _passes(module, path, filter_fn), reason
    except Exception as error:
        # A filter may count on seeing only linear layers, as by looking each path up in a table of them.
        return True, reason or f"filter_fn raised {type(error).__name__} for them"


def _obstacle(module: nn.Module) -> str | None:
    if reason := interface.obstacle(module):
        return reason
    for name in interface.weight_names(module):
        if reason := weight_obstacle(module, name):
            return reason
        if is_dtensor(getattr(module, name)):
            return "their weights are DTensors: they are split over ranks already"
    return None


def _passes(module: nn.Module, path: str, filter_fn: Callable[[nn.Module, str], bool]) -> bool:
    names = interface.weight_names(module)
    if not all(hasattr(module, name) for name in (*names, "has_bias", "is_transposed")):
        return filter_fn(module, path)
    for name in names:
        with _like_a_linear_layer(module, name):
            if not filter_fn(module, path):
                return False
    return True


@contextlib.contextmanager
def _like_a_linear_layer(module: nn.Module, name: str) -> Iterator[None]:
    """Lends the module the attributes of an `nn.Linear`: those of the first expert's projection `name`."""
    weight, bias = (None if each is None else _first(each) for each in interface.projection(module, name))
    assert weight is not None
    lent = {"weight": weight, "bias": bias, "out_features": weight.shape[0], "in_features": weight.shape[1]}
    lent = {key: value for key, value in lent.items() if not hasattr(module, key)}
    vars(module).update(lent)
    try:
        yield
    finally:
        for key in lent:
            del vars(module)[key]


def _first(stacked: Tensor) -> Tensor:
    if is_dtensor(stacked):
        # Its values would take a collective.
        first = torch.zeros((), dtype=stacked.dtype, device=stacked.device).expand(stacked.shape[1:])
    else:
        first = stacked.detach()[0]
    return first.requires_grad_(stacked.requires_grad)
