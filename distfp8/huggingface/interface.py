"""Reads a module of experts by what transformers' `use_experts_implementation` says about it."""

import inspect
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from distfp8 import _compat
from distfp8.linear.steps import Activation
from distfp8.nn.converted import OWN_FORWARD

try:
    from transformers.integrations import moe
except ImportError:
    moe = None

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)
# transformers' activations that our casts evaluate themselves.
_PRODUCERS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "relu2": "srelu"}
_FUNCTIONS = {ACT2CLS[name]: function for name, function in _PRODUCERS.items()}


class Projection(NamedTuple):
    # [experts, out, in], however it is stored.
    weight: Tensor
    bias: Tensor | None


def _dispatches(forward: Any) -> bool:
    """Whether it is the one that the decorator wrote, which any implementation of experts may replace."""
    if moe is None or not inspect.isfunction(forward):
        return False
    names = inspect.getclosurevars(forward)
    return any(value is moe.ALL_EXPERTS_FUNCTIONS for value in (names.nonlocals | names.globals).values())  # type: ignore[operator]


def obstacle(module: nn.Module) -> str | None:
    """Why the interface does not tell what the module computes."""
    if not any(_dispatches(vars(base).get("forward")) for base in type(module).__mro__):
        return f"transformers {transformers.__version__} does not run them through its interface for experts"
    if not _dispatches(type(module).forward):
        return OWN_FORWARD
    if not all(hasattr(module, name) for name in weight_names(module)):
        return f"they have no {' and '.join(weight_names(module))}"
    return None


# Early releases of the interface lack `has_gate` and `has_post_expert_norm`.
def has_gate(module: nn.Module) -> bool:
    return getattr(module, "has_gate", True)


def has_post_expert_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if has_gate(module) else "up_proj", "down_proj"


def projection(module: nn.Module, name: str) -> Projection:
    weight = getattr(module, name)
    bias = getattr(module, name + "_bias") if module.has_bias else None
    return Projection(weight.transpose(1, 2) if module.is_transposed else weight, bias)


def as_producer(module: Any) -> Activation | None:
    """What lies between the two projections, if a cast can evaluate it and no hook would miss its call."""
    if has_gate(module) and (
        type(module)._apply_gate is not _DEFAULT_GATE or "_apply_gate" in module.__dict__
    ):
        return None
    function = _FUNCTIONS.get(type(module.act_fn))
    if function is None or _compat.forward_hooks(module.act_fn):
        return None
    return Activation(function, has_gate(module))
