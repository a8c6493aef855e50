"""An optimizer's state by parameter name, split as the parameters are."""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distfp8.optim import AdamW
from distfp8.persistence.errors import CheckpointError, first_few
from distfp8.persistence.inventory import Inventory, LocalTensor
from distfp8.persistence.items import Item
from distfp8.persistence.placement import Placement, local_part
from distfp8.persistence.reading import Source
from distfp8.persistence.values import JSON

SETTINGS, STATE = "optimizer/settings", "optimizer/state/"
# They choose a kernel, which is a matter of the machine and not of the run.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable")


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate's wrapper is an optimizer too."""
    return getattr(optimizer, "optimizer", optimizer)


def _group_names(optimizer: Optimizer, inventory: Inventory) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    # A tied weight goes by the first of its names in the alphabet.
    names = {inventory.tensors[name].owner: name for name in sorted(inventory.tensors, reverse=True)}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter not in names:
                raise CheckpointError(
                    f"group {index} of the optimizer has a parameter of shape {tuple(parameter.shape)} that "
                    "is not the model's; build the optimizer after sharding the model"
                )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def _common(names: list[str], inventory: Inventory) -> list[str]:
    return list(dict.fromkeys(inventory.tensors[name].common_name for name in names))


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else not isinstance(value, list | tuple | dict)


def _item(name: str, value: Any, held: LocalTensor) -> Item:
    placements = [getattr(tensor, "placements", None) for tensor in (value, held.owner)]
    if isinstance(value, Tensor) and value.shape == held.owner.shape and placements[0] == placements[1]:
        return Item.of_tensor(local_part(value), held.placement)
    if isinstance(value, DTensor):
        raise CheckpointError(f"{name} is a DTensor that is not shaped and split as its parameter is")
    item = Item.of_tensor(value.detach()) if isinstance(value, Tensor) else Item.of_value(value, name)
    return item._replace(per_rank=held.placement.is_split and not _is_scalar(value))


def optimizer_items(optimizer: Optimizer, inventory: Inventory) -> dict[str, Item]:
    names, inner = _group_names(optimizer, inventory), _unwrapped(optimizer)
    packed = dict(inner._state_dict(on_host=True) if isinstance(inner, AdamW) else optimizer.state_dict())
    state, groups, items = dict(packed.pop("state")), [], {}
    for group, members in zip(packed.pop("param_groups"), names, strict=True):
        groups.append(
            {key: group[key] for key in group if key not in _NOT_SAVED}
            | {"params": _common(members, inventory)}
        )
        for index, member in zip(group["params"], members, strict=True):
            for key, value in state.pop(index, {}).items():
                if not isinstance(key, str) or "/" in key:
                    raise CheckpointError(f"the optimizer's state of {member} has the odd key {key!r}")
                name = f"{STATE}{member}/{key}"
                items[name] = _item(name, value, inventory.tensors[member])
    # What is left belongs to no parameter.
    settings = {"class": type(optimizer).__name__, "param_groups": groups, "other": packed | {"state": state}}
    return items | {SETTINGS: Item.of_value(settings, "optimizer")}


def _check_groups(saved: list[dict[str, Any]], names: list[list[str]]) -> None:
    if len(saved) != len(names):
        raise CheckpointError(f"its optimizer has {len(saved)} parameter groups, and this one {len(names)}")
    for index, (group, members) in enumerate(zip(saved, names, strict=True)):
        if different := sorted(set(group["params"]) ^ set(members)):
            raise CheckpointError(
                f"only one of the two optimizers has {first_few(different)} in group {index}"
            )


def _as_saved(loaded: Any, saved: Any) -> Any:
    """`load_state_dict` garbles strings, and older releases cast every tensor to its parameter's dtype."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict) and saved.keys() == loaded.keys():
        return type(saved)({key: _as_saved(loaded[key], value) for key, value in saved.items()})
    if isinstance(saved, list | tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str) else loaded


class StagedOptimizer:
    """Checks the saved optimizer against `optimizer` and asks `source` for its tensors."""

    def __init__(self, source: Source, optimizer: Optimizer, inventory: Inventory) -> None:
        self.optimizer, self.names = optimizer, _group_names(optimizer, inventory)
        if source.find(SETTINGS) is None:
            raise CheckpointError("it was saved without an optimizer")
        self.settings = source.value(SETTINGS)
        if self.settings["class"] != type(optimizer).__name__:
            raise CheckpointError(
                f"its optimizer is {self.settings['class']}, not {type(optimizer).__name__}"
            )
        _check_groups(self.settings["param_groups"], [_common(names, inventory) for names in self.names])
        self.state: dict[str, dict[str, Any]] = defaultdict(dict)
        # Pairs of a tensor of the new state and the host tensor to fill it from.
        self.copies: list[tuple[Tensor, Tensor]] = []
        members = {member for group in self.names for member in group}
        for path in source.names(STATE):
            member, _, key = path.rpartition("/")
            if member in members and (stored := source.find(STATE + path)) is not None:
                self.state[member][key] = self._stage(source, STATE + path, stored, inventory.tensors[member])
        self._previous = optimizer.state, optimizer.param_groups
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def _stage(self, source: Source, name: str, stored: str, held: LocalTensor) -> Any:
        entry, placement = source.manifest.entries[stored], source.placed(name, stored, held.placement)
        key = name.rpartition("/")[2]
        # The step of a scalar parameter has its shape by chance, and may belong on the host.
        if entry.dtype != JSON and entry.shape == placement.shape and (entry.shape or key != "step"):
            target = self.optimizer.state.get(held.owner, {}).get(key)
            # Old and new state might not fit on the device together.
            fits = isinstance(target, Tensor) and target.shape == held.owner.shape
            if not fits or target.dtype != entry.torch_dtype:
                target = torch.zeros_like(held.owner, dtype=entry.torch_dtype)
            self.copies.append((local_part(target), source.request(stored, placement)))
            return target
        if entry.dtype == JSON:
            value = source.manifest.read_whole(stored)
        else:
            value = source.request(stored, Placement.whole(entry.shape))
        if stored == name and held.placement.is_split and not _is_scalar(value):
            raise CheckpointError(f"{name} is not shaped as its parameter is, so it cannot be split")
        return value

    def install(self) -> None:
        """After `copies` are made."""
        members = [member for group in self.names for member in group]
        index_of = {member: index for index, member in enumerate(members)}
        groups = [
            ours | saved | {"params": [index_of[member] for member in names]}
            for ours, saved, names in zip(
                self.optimizer.param_groups, self.settings["param_groups"], self.names, strict=True
            )
        ]
        other = self.settings["other"]
        state = other["state"] | {index_of[member]: values for member, values in self.state.items()}
        with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
            self.optimizer.load_state_dict(other | {"state": state, "param_groups": groups})
        for before, group in zip(self._previous[1], self.optimizer.param_groups, strict=True):
            # A scheduler or a CUDA graph may hold a setting that is a tensor, such as `lr`.
            for key, held in before.items():
                if isinstance(held, Tensor) and torch.as_tensor(group[key]).numel() == held.numel():
                    self._overwritten.append((held, held.clone()))
                    group[key] = held.copy_(torch.as_tensor(group[key], dtype=held.dtype).view(held.shape))
        if isinstance(_unwrapped(self.optimizer), AdamW):
            return  # It stores the state as its own settings say.
        parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        for member, parameter in zip(members, parameters, strict=True):
            for key, saved in self.state.get(member, {}).items():
                if key != "step" and key in (loaded := self.optimizer.state[parameter]):
                    loaded[key] = _as_saved(loaded[key], saved)

    def undo(self) -> None:
        self.optimizer.state, self.optimizer.param_groups = self._previous
        for held, value in reversed(self._overwritten):
            held.copy_(value)
