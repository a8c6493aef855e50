"""What a model holds on this rank, under names that no wrapper changes."""

import string
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from distfp8 import _compat
from distfp8.linear.state import named_linear_states
from distfp8.nn.grouped_linear import GroupedLinear
from distfp8.nn.module import Fp8Module
from distfp8.nn.norms import WithoutScales
from distfp8.parallel.layout import checked_group
from distfp8.persistence.errors import CheckpointError, world
from distfp8.persistence.placement import Placement, local_part, placement_of


class LocalTensor(NamedTuple):
    """A tensor of the state dict, at `key`. `owner` is the Parameter or the buffer behind it."""

    key: str
    local: Tensor
    placement: Placement
    owner: Tensor
    # The name without the index of an expert, which all expert-parallel ranks have in common.
    common_name: str


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return next((name for name in _compat.WRAPPED_CHILDREN if name in module._modules), None)


def _follow(model: nn.Module, key: str) -> tuple[str, list[nn.Module], str]:
    """(`key` without wrappers, the modules on its way, what is left of it at the last one)."""
    modules, kept, rest = [model], [], key.split(".") if key else []
    while True:
        children = modules[-1]._modules
        if wrapped := _wrapped_child(modules[-1]):
            # Some wrappers leave themselves out of the state dict's keys.
            rest, child = rest[1:] if rest[:1] == [wrapped] else rest, children[wrapped]
        elif rest and (child := children.get(rest[0])) is not None:
            kept.append(rest.pop(0))
        else:
            return ".".join(kept + rest), modules, ".".join(rest)
        assert child is not None
        modules.append(child)


def unwrapped_name(model: nn.Module, key: str) -> str:
    return _follow(model, key)[0]


def unwrapped_top(model: nn.Module) -> nn.Module:
    return _follow(model, "")[1][-1]


def _tp_group(name: str, paths: list[list[nn.Module]]) -> ProcessGroup | None:
    """That of the nearest module that has the attribute. A tied weight has several paths."""
    holders = [
        (distance, module)
        for modules in paths
        for distance, module in enumerate(reversed(modules))
        if hasattr(module, "tp_group")
    ]
    if not holders:
        if world()[1] == 1:
            return None
        raise CheckpointError(f"{name} is marked tensor_model_parallel, but its module has no tp_group")
    module = min(holders, key=lambda holder: holder[0])[1]
    group = checked_group(module.tp_group, f"the tp_group of {name}")
    if group is None and getattr(module, "tp_size", 1) > 1:
        raise CheckpointError(f"{name} is a shard with no group: call set_tensor_parallel_group first")
    return group


def _is_scaling_state(module: nn.Module, value: Any) -> bool:
    is_bytes = isinstance(value, Tensor) and value.dtype == torch.uint8
    return is_bytes and isinstance(module, Fp8Module | WithoutScales)


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"model must be an nn.Module, not {type(model).__name__}")
        self.model = model
        # First, because this makes FSDP2 put its shards back in place of gathered parameters.
        self.state = model.state_dict()
        for module in model.modules():
            if hasattr(module, "_tag_parameters"):
                module._tag_parameters()  # type: ignore[operator]
        self.linear_states = {_follow(model, key)[0]: linear for key, linear in named_linear_states(model)}
        self.tensors: dict[str, LocalTensor] = {}
        # The keys of extra state, and of whatever else is not a tensor of a fixed shape.
        self.values: dict[str, str] = {}
        owners: dict[str, tuple[str, Tensor]] = {}
        paths: dict[Tensor, list[list[nn.Module]]] = {}
        for key, value in self.state.items():
            name, modules, leaf = _follow(model, key)
            if isinstance(value, DTensor) or (isinstance(value, Tensor) and leaf != "_extra_state"):
                found = modules[-1]._parameters.get(leaf, _compat.buffers(modules[-1]).get(leaf))
                owners[name] = key, value if found is None else found
                paths.setdefault(owners[name][1], []).append(modules)
            elif not _is_scaling_state(modules[-1], value):
                self.values[name] = key
        for name, (key, owner) in owners.items():
            if owner.is_meta:
                raise CheckpointError(f"{name} is on the meta device: call to_empty first")
            group = _tp_group(name, paths[owner]) if getattr(owner, "tensor_model_parallel", False) else None
            module, common_name, stacked = paths[owner][0][-1], name, None
            if isinstance(module, GroupedLinear) and isinstance(owner, nn.Parameter):
                common_name = name.rstrip(string.digits)
                if index := name.removeprefix(common_name):
                    name = f"{common_name}{module._experts.indices[int(index)]}"
                else:
                    stacked = module._experts
            placement = placement_of(name, self.state[key], owner, group, stacked)
            self.tensors[name] = LocalTensor(key, local_part(self.state[key]), placement, owner, common_name)

    def layout(self) -> dict[str, Any]:
        """Equal in two runs if this rank has the same part to play in both."""
        shards = {
            name: held.placement.ranges for name, held in self.tensors.items() if held.placement.is_split
        }
        # A model that has not run yet lacks the inferred ones, which say no more than the shards do.
        layouts = [
            linear.identity.layout
            for linear in self.linear_states.values()
            if not linear.identity.layout.inferred
        ]
        groups = {(layout.group, layout.sequence_parallel) for layout in layouts if layout.group is not None}
        experts = {linear.identity.experts for linear in self.linear_states.values()}
        places = sorted(list(each) for each in experts if each is not None and each.ep_size > 1)
        return ({"experts": places} if places else {}) | {
            "shards": shards,
            "tp_groups": sorted((dist.get_process_group_ranks(group), split) for group, split in groups),
        }
