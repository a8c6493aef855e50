"""Forward and backward passes to time: ours under each recipe, plain PyTorch's and torchao's."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import distfp8
from distfp8 import recipe

Pass = Callable[[], object]

RECIPES = {
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "rowwise": recipe.Float8RowwiseScaling(),
    "rowwise, bf16 wgrad": recipe.Float8RowwiseScaling(high_precision_wgrad=True),
    "blockwise": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
# Our recipes that torchao has too, and its names for them.
IN_TORCHAO = {"current": "tensorwise", "rowwise": "rowwise", "rowwise, bf16 wgrad": "rowwise_with_gw_hp"}
# (in, out) of Llama-3-8B's linears.
LLAMA_LINEARS = {"qkv": (4096, 6144), "proj": (4096, 4096), "fc1": (4096, 28672), "fc2": (14336, 4096)}


def has_torchao() -> bool:
    try:
        importlib.import_module("torchao.float8")
    except Exception as error:  # A release for another torch can fail in any way.
        print(f"torchao is not importable: {error!r}", file=sys.stderr)
        return False
    return True


def input_and_gradient(tokens: tuple[int, ...], features: tuple[int, int], device: str) -> list[Tensor]:
    x, dy = (torch.randn(*tokens, width, dtype=torch.bfloat16, device=device) for width in features)
    return [x.requires_grad_(), dy]


def both_passes(
    module: nn.Module, x: Tensor, dy: Tensor, *args: Any, recipe_name: str | None = None, **kwargs: Any
) -> Pass:
    """Gives the gradients of the input and of all parameters, and accumulates nothing."""
    leaves = [x, *module.parameters()]

    def run() -> object:
        with distfp8.autocast(recipe=RECIPES[recipe_name]) if recipe_name else contextlib.nullcontext():
            y = module(x, *args, **kwargs)
        return torch.autograd.grad(y, leaves, dy)

    return run


def plain_linear(x: Tensor, dy: Tensor) -> nn.Linear:
    return nn.Linear(x.shape[-1], dy.shape[-1], bias=False, dtype=x.dtype, device=x.device)


def our_linear_passes(x: Tensor, dy: Tensor, recipe_name: str, **kwargs: Any) -> Pass:
    layer = distfp8.Linear(x.shape[-1], dy.shape[-1], bias=False, params_dtype=x.dtype, device=x.device)
    return both_passes(layer, x, dy, recipe_name=recipe_name, **kwargs)


def compiled(module: nn.Module, toy: bool) -> Any:
    """With `fullgraph`, dynamo raises where it would otherwise fall back to eager mode and flatter us."""
    return torch.compile(module, fullgraph=True, dynamic=False, backend="eager" if toy else "inductor")


def in_torchao(module: nn.Module, recipe_name: str, device: str) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(IN_TORCHAO[recipe_name])
    return convert_to_float8_training(module, config=dataclasses.replace(config, emulate=device != "cuda"))
