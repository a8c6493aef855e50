"""Clipping by the norm of a model that is split over ranks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.nn.tensor_parallel import TensorParallelModule
from distfp8.optim.gradients import local_gradient
from distfp8.parallel.collectives import all_reduce, all_reduce_max
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.parallel.layout import checked_group, ranks_of

# The groups over which a parameter is split. All other ranks have the same gradient.
_Split = tuple[ProcessGroup, ...]
# By the name of the attribute or argument: the group of the nearest module that has one, or the caller's.
_Known = dict[str, Any]


def _groups_of(module: Any, given: _Known) -> _Known:
    """None says that nothing is split, unless the marks are the user's or the caller knows better."""
    groups = {name: getattr(module, name) for name in ("tp_group", "ep_group") if hasattr(module, name)}
    if isinstance(module, TensorParallelModule):
        silent = {"ep_group"} if any(gemm.mode for gemm in module._gemms) else {"ep_group", "tp_group"}
    else:
        silent = set(given)
    return {name: group for name, group in groups.items() if group is not None or name not in silent}


def _in_modules(module: Any, outer: _Known, given: _Known) -> Iterator[tuple[Tensor, _Known]]:
    # After an evaluation, FSDP2 may have left gathered Parameters in the place of those with gradients.
    if _compat.is_under_fsdp(module) and hasattr(module, "reshard"):
        module.reshard()
    # It also drops the marks that our layers gave them.
    if hasattr(module, "_tag_parameters"):
        module._tag_parameters()
    known = outer | _groups_of(module, given)
    for parameter in module.parameters(recurse=False):
        yield parameter, known
    for child in module.children():
        yield from _in_modules(child, known, given)


def _split_of(parameter: Any, known: _Known) -> list[ProcessGroup]:
    groups = []
    marks = {
        "tp_group": getattr(parameter, "tensor_model_parallel", False),
        "ep_group": not getattr(parameter, "allreduce", True),
    }
    for name in (name for name, is_split in marks.items() if is_split):
        if name not in known and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"clip_grad_norm_ cannot tell the {name} over which a parameter of shape "
                f"{tuple(parameter.shape)} is split: pass the model, or {name}"
            )
        groups.append(checked_group(known.get(name), name))
    if is_dtensor(parameter):
        axes = (axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate())
        groups += [checked_group(parameter.device_mesh.get_group(axis), "device_mesh") for axis in axes]
    return [group for group in groups if group is not None]


def _splits(known: dict[Tensor, _Known]) -> dict[Tensor, _Split]:
    """The first group of some ranks stands for all groups of those ranks, or a shard could count twice."""
    splits = {parameter: _split_of(parameter, each) for parameter, each in known.items()}
    groups = dict.fromkeys(group for split in splits.values() for group in split)
    by_ranks: dict[frozenset[int], ProcessGroup] = {}
    first = {group: by_ranks.setdefault(frozenset(ranks_of(group)), group) for group in groups}
    return {parameter: tuple(dict.fromkeys(first[g] for g in split)) for parameter, split in splits.items()}


def _by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """torch has one launch for many tensors only if they are alike."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(kinds.values())


def local_share(gradients: list[Tensor], order: float, device: torch.device) -> Tensor:
    """The norm to the power of `order`, which adds up over ranks. Or the maximum, with inf for NaN."""
    norms = [torch.zeros(1, dtype=torch.float32, device=device)]
    for alike in _by_kind(gradients):
        dtype = torch.promote_types(alike[0].dtype, torch.float32)
        norms.append(torch.stack(_compat.foreach_norm(alike, order, dtype=dtype)).to(device))
    flat = torch.cat(norms).double()
    return flat.nan_to_num(math.inf, math.inf).max() if order == math.inf else flat.pow(order).sum()


def _total_norm(
    gradients: dict[_Split, list[Tensor]], order: float, device: torch.device, pp_group: ProcessGroup | None
) -> Tensor:
    reduce = all_reduce_max if order == math.inf else all_reduce
    shares = {split: local_share(each, order, device) for split, each in gradients.items()}
    for group in dict.fromkeys(group for split in shares for group in split):
        splits = [split for split in shares if group in split]
        message = torch.stack([shares[split] for split in splits])
        reduce(message, group)
        shares.update(zip(splits, message.unbind(), strict=True))
    flat = torch.stack(list(shares.values()))
    total = flat.max() if order == math.inf else flat.sum()
    if pp_group is not None:
        reduce(total, pp_group)
    return (total if order == math.inf else total.pow(1 / order)).float()


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    tp_group: ProcessGroup | None = None,
    ep_group: ProcessGroup | None = None,
    pp_group: ProcessGroup | None = None,
) -> Tensor:
    """As torch's, for the whole model's `grad` or `main_grad`. Returns the norm, the same on all ranks.

    All ranks call it, after the gradients have been reduced. Given the model, it finds the groups of our
    layers, of Megatron's and of DTensors. `pp_group` has one rank of each pipeline stage.
    """
    max_norm, order = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and order > 0):
        raise ValueError(f"max_norm must not be negative and norm_type above 0, not {max_norm} and {order}")
    pairs = (("tp_group", tp_group), ("ep_group", ep_group))
    given: _Known = {name: group for name, group in pairs if group is not None}
    if isinstance(parameters, nn.Module):
        found = list(_in_modules(parameters, given, given))
    else:
        found = [(each, given) for each in ([parameters] if isinstance(parameters, Tensor) else parameters)]
    if not found:
        raise ValueError("clip_grad_norm_ got no parameters: was their generator used up?")
    # A tied weight goes by the module that knows the most.
    known = dict(sorted(found, key=lambda pair: len(pair[1])))
    counted: dict[_Split, list[Tensor]] = {}
    scaled = []
    for parameter, split in _splits(known).items():
        # Also without a gradient, since another rank may have one.
        share = counted.setdefault(split, [])
        if (gradient := local_gradient(parameter)) is not None and gradient.numel():
            scaled.append(gradient)
            # Megatron marks the last stage's copy of a tied embedding.
            share += [] if pp_group is not None and getattr(parameter, "shared", False) else [gradient]
    first: Any = found[0][0]
    # FSDP2 may keep its shards on the host.
    is_offloaded = is_dtensor(first) and first.device.type != first.device_mesh.device_type
    device = torch.device(first.device_mesh.device_type) if is_offloaded else first.device
    norm = _total_norm(counted, order, device, checked_group(pp_group, "pp_group"))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the norm of the gradients is {norm.item()}, so they cannot be clipped")
    factor = (max_norm / (norm + 1e-6)).clamp_max(1.0)
    for alike in _by_kind(scaled) if max_norm < math.inf else ():
        _compat.foreach_mul_(alike, factor.to(alike[0].device))
    return norm
