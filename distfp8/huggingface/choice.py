"""Which experts and `Conv1D` layers `convert` takes: those that the filter wants, and that it can."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from distfp8 import _compat
from distfp8.huggingface import conv1d, interface, wrappers
from distfp8.nn.converted import ConvertedModule, weight_obstacle
from distfp8.nn.layer_kinds import is_conv1d
from distfp8.parallel.distributed_tensors import is_dtensor


def judge(
    module: nn.Module, path: str, filter_fn: Callable[[nn.Module, str], bool] | None
) -> tuple[bool, str | None]:
    """Whether the module is to be converted, and why it cannot be."""
    reason = None if isinstance(module, ConvertedModule) else _obstacle(module)
    try:
        return filter_fn is None or _passes(module, path, filter_fn), reason
    except Exception as error:
        # A filter may count on seeing only linear layers, as by looking each path up in a table of them.
        return True, reason or f"filter_fn raised {type(error).__name__} for them"


def _obstacle(module: nn.Module) -> str | None:
    kind = conv1d if is_conv1d(module) else interface
    if reason := kind.obstacle(module):
        return reason
    for name in kind.weight_names(module):
        if reason := weight_obstacle(module, name):
            return reason
        if is_dtensor(getattr(module, name)) and not _compat.is_split_only_by_fsdp(module):
            return "their weights are DTensors: they are split over ranks already"
    return wrappers.obstacle(module)


def _passes(module: nn.Module, path: str, filter_fn: Callable[[nn.Module, str], bool]) -> bool:
    for attributes in _as_linear_layers(module):
        with _lent(module, attributes):
            if not filter_fn(module, path):
                return False
    return True


def _as_linear_layers(module: nn.Module) -> Iterator[dict[str, object]]:
    """The attributes of an `nn.Linear`, for each of its GEMMs. Experts show those of their first."""
    if is_conv1d(module):
        weight = module.weight
        assert isinstance(weight, Tensor)
        yield _of_weight(weight.detach().t().requires_grad_(weight.requires_grad))
        return
    names = interface.weight_names(module)
    if not all(hasattr(module, name) for name in (*names, "has_bias", "is_transposed")):
        yield {}
        return
    for name in names:
        weight, bias = interface.projection(module, name)
        attributes = _of_weight(_first(weight)) | {"bias": None if bias is None else _first(bias)}
        yield {key: value for key, value in attributes.items() if not hasattr(module, key)}


def _of_weight(weight: Tensor) -> dict[str, object]:
    return {"weight": weight, "out_features": weight.shape[0], "in_features": weight.shape[1]}


@contextlib.contextmanager
def _lent(module: nn.Module, attributes: dict[str, object]) -> Iterator[None]:
    lent = {key: value for key, value in attributes.items() if key not in vars(module)}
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
