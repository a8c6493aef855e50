"""How much of a model's GEMM work runs in FP8, and what is left out."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from distfp8 import _compat
from distfp8.linear.state import LinearState
from distfp8.nn.layer_kinds import features, is_conv1d, is_hugging_face_experts, is_layer, named_modules
from distfp8.nn.module import Fp8Module

_LARGE_SHARE = 0.25
_REASON = "_distfp8_left_out"
_NO_LAYER = "they belong to no linear layer"
_NOT_SEEN = "convert has not seen them"
_RECIPE = "their recipe keeps some of their GEMMs in high precision"
# What models, routers and their configs call the number of experts that a token visits.
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_router_topk", "moe_topk", "top_k_experts")


class LeftOut(NamedTuple):
    """Layers that differ only in their numbers, which `name` has `*` for."""

    name: str
    layers: int
    share: float
    reason: str


@dataclass(frozen=True, repr=False)
class Coverage:
    share: float
    # The largest first.
    left_out: tuple[LeftOut, ...]
    # The part of `share` that is in FP8 only inside `autocast`.
    needs_autocast: float

    def __float__(self) -> float:
        return self.share

    def __repr__(self) -> str:
        lines = [f"{_percent(self.share)} of the GEMM work runs in FP8."]
        if self.needs_autocast:
            lines[0] += f" That includes {_percent(self.needs_autocast)} that needs distfp8.autocast."
        if self.left_out:
            rows = [("Left out", "Layers", "Work", "Why")]
            rows += [(row.name, str(row.layers), _percent(row.share), row.reason) for row in self.left_out]
            width = max(len(row[0]) for row in rows)
            lines += [
                "",
                *(f"{name:{width}}  {count:>6}  {work:>7}  {why}" for name, count, work, why in rows),
            ]
        return "\n".join(lines)


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing 0%."""
    return "<0.01%" if 0 < share < 5e-5 else ">99.99%" if 1 - 5e-5 < share < 1 else f"{share:.2%}"


class _Work(NamedTuple):
    name: str
    # Multiplications for one token.
    amount: float
    # Why they are not in FP8.
    reason: str | None
    needs_autocast: bool = False


def coverage(model: nn.Module, top_k: int | None = None) -> Coverage:
    """The share of a token's products with weights that run in FP8. It prints as a table of the rest.

    It reads only shapes, so the model may be sharded or on the meta device. `top_k` is the number of experts
    that a token visits, for a model that does not tell.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"coverage takes an nn.Module, not {type(model).__name__}")
    if top_k is not None and not (type(top_k) is int and top_k > 0):
        raise ValueError(f"top_k must be a positive integer, not {top_k!r}")
    found = [work for work in _all_work(model, top_k) if work.amount]
    total = sum(work.amount for work in found)
    if not total:
        raise ValueError(f"{type(model).__name__} has no weights that a GEMM reads")
    amounts: dict[tuple[str, str], list[float]] = {}
    for work in found:
        if work.reason is not None:
            amounts.setdefault((_pattern(work.name), work.reason), []).append(work.amount)
    rows = [LeftOut(name, len(each), sum(each) / total, reason) for (name, reason), each in amounts.items()]
    return Coverage(
        sum(work.amount for work in found if work.reason is None) / total,
        tuple(sorted(rows, key=lambda row: -row.share)),
        sum(work.amount for work in found if work.needs_autocast) / total,
    )


def note_left_out(module: nn.Module, reason: str | None) -> None:
    """Only `convert` knows what the user's filter said."""
    if isinstance(module, Fp8Module):
        vars(module).pop(_REASON, None)
    else:
        vars(module)[_REASON] = reason


def _all_work(model: nn.Module, top_k: int | None) -> Iterator[_Work]:
    modules = dict(named_modules(model))
    # The share of the tokens that reach each module.
    reach: dict[str, float] = {}
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        reach[path] = reach[parent] if path else 1.0
        if name == "parametrizations" or (name == "original_module" and _has_peft_copy(modules[parent])):
            reach[path] = 0.0
        elif experts := _count_experts(name, module):
            reach[path] *= min((top_k or _top_k(path, modules)) / experts, 1.0)
        for work in _own_work(path or type(module).__name__, module):
            yield work._replace(amount=work.amount * reach[path])


def _has_peft_copy(module: nn.Module) -> bool:
    return bool(getattr(module, "modules_to_save", None))


def _own_work(path: str, module: nn.Module) -> Iterator[_Work]:
    if isinstance(module, Fp8Module):
        yield from _fp8_work(path, module)
    elif is_layer(module):
        sizes = features(module)
        amount = (
            sizes[0] * sizes[1] if sizes else sum(weight.numel() for weight in _matrices(module).values())
        )
        yield _Work(path, amount, vars(module).get(_REASON, _NOT_SEEN))
    elif not _is_embedding(module):
        for name, weight in _matrices(module).items():
            yield _Work(f"{path}.{name} ({type(module).__name__})", weight.numel(), _NO_LAYER)


def _fp8_work(path: str, module: Fp8Module) -> Iterator[_Work]:
    states = module._linear_states
    total = sum(map(_size, states))
    reason = module._reason_for_high_precision()
    if reason and not _compat.is_split_only_by_fsdp(module):
        yield _Work(path, total, reason)
        return
    rest = sum(_size(state) * _gemms_in_high_precision(state) for state in states) / 3
    yield _Work(path, total - rest, None, states[0].own_scope is None)
    yield _Work(path, rest, _RECIPE)


def _size(state: LinearState) -> int:
    layer = state.identity
    experts = 1 if layer.experts is None else layer.experts.local * layer.experts.ep_size
    return experts * layer.in_features * layer.out_features


def _gemms_in_high_precision(state: LinearState) -> int:
    if state.own_scope is None:
        return 0
    plan = state.own_scope.plan(state.identity)
    return sum(not (gemm.fp8 and gemm.left and gemm.right) for gemm in (plan.fprop, plan.dgrad, plan.wgrad))


def _count_experts(name: str, module: nn.Module) -> int:
    """On all ranks. 0 if the module holds none."""
    if isinstance(module, Fp8Module):
        experts = module._linear_state.identity.experts
        return 0 if experts is None else experts.local * experts.ep_size
    if is_hugging_face_experts(module):
        stacked = [len(weight) for weight in _matrices(module).values() if weight.dim() == 3]
        return stacked[0] if stacked else getattr(module, "num_experts", 0)
    return len(module) if name == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict) else 0


def _top_k(path: str, modules: dict[str, nn.Module]) -> int:
    """From the experts' block or router, or else from the nearest config."""
    parts = path.split(".")
    around = [modules[".".join(parts[:end])] for end in range(len(parts), -1, -1)]
    # Not a config's `top_k`, which is for sampling.
    places = [(each, ("top_k", *_TOP_K)) for each in (around[1], *around[1].children())]
    for owner, names in (*places, *((getattr(each, "config", None), _TOP_K) for each in around)):
        for name in names:
            if type(value := getattr(owner, name, None)) is int and value > 0:
                return value
    raise ValueError(
        f"coverage cannot tell how many experts of {path or 'the model'} a token visits: pass top_k"
    )


def _pattern(path: str) -> str:
    """The last part stays, as it does in an `nn.Sequential`."""
    return re.sub(r"\b\d+(?=\.)", "*", path)


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    own = ((name, p) for name, p in module.named_parameters(recurse=False) if not name.endswith("bias"))
    return {name: p for name, p in own if not nn.parameter.is_lazy(p) and p.dim() >= 2}


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or "Embedding" in type(module).__name__


def unreached_weights(model: nn.Module, takes_conv1d: bool) -> tuple[float, list[str]]:
    """Those that belong to no layer: their share and their names, the largest first, if the share is large.

    Embeddings are looked up, not multiplied, and do not count. Nor does a head that is tied to one.
    """
    total, unreached = 0, Counter[str]()
    lookups = (module for module in model.modules() if _is_embedding(module))
    tables = {id(parameter) for module in lookups for parameter in module.parameters(recurse=False)}
    for path, module in model.named_modules():
        is_reached = isinstance(module, Fp8Module) or (
            takes_conv1d if is_conv1d(module) else is_layer(module)
        )
        for name, weight in _matrices(module).items():
            if id(weight) in tables:
                continue
            total += weight.numel()
            if not is_reached:
                place = _pattern(f"{path}.{name}".lstrip("."))
                unreached[f"{place} ({type(module).__name__})"] += weight.numel()
    share = unreached.total() / max(total, 1)
    return share, [name for name, _ in unreached.most_common() if share > _LARGE_SHARE]
