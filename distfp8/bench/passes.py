"""Forward and backward passes to time."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import distfp8
from distfp8.linear.state import named_linear_states
from distfp8.recipe import Recipe

Pass = Callable[[], object]


def input_and_gradient(tokens: tuple[int, ...], features: tuple[int, int], device: str) -> list[Tensor]:
    x, dy = (torch.randn(*tokens, width, dtype=torch.bfloat16, device=device) for width in features)
    return [x.requires_grad_(), dy]


def both_passes(
    module: nn.Module, x: Tensor, dy: Tensor, *args: Any, recipe: Recipe | None = None, **kwargs: Any
) -> Pass:
    """Gives the gradients of the inputs and of all parameters. Only a `main_grad` accumulates."""
    leaves = [x, *module.parameters(), *(arg for arg in args if getattr(arg, "requires_grad", False))]

    def run() -> object:
        with contextlib.nullcontext() if recipe is None else distfp8.autocast(recipe=recipe):
            y = module(x, *args, **kwargs)
        return torch.autograd.grad(y, leaves, dy, allow_unused=True)

    return run


def with_main_grad(module: nn.Module) -> nn.Module:
    """For a module that was built with `fuse_wgrad_accumulation`."""
    for _, state in named_linear_states(module):
        vars(state.parameter())["main_grad"] = torch.zeros_like(state.parameter(), dtype=torch.float32)
    return module


def plain_linear(x: Tensor, dy: Tensor) -> nn.Linear:
    return nn.Linear(x.shape[-1], dy.shape[-1], bias=False, dtype=x.dtype, device=x.device)


def our_linear(x: Tensor, dy: Tensor, main_grad: bool = False) -> nn.Module:
    options: dict[str, Any] = {"bias": False, "params_dtype": x.dtype, "device": x.device}
    layer = distfp8.Linear(x.shape[-1], dy.shape[-1], fuse_wgrad_accumulation=main_grad, **options)
    return with_main_grad(layer) if main_grad else layer
