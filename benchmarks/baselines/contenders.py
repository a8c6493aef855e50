"""The peers that the GPU benchmarks time: compiled PyTorch, and torchao."""

import dataclasses
import importlib
import sys
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.bench.linears import RECIPES
from distfp8.bench.passes import Pass, both_passes, our_linear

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


def our_linear_passes(x: Tensor, dy: Tensor, recipe_name: str) -> Pass:
    return both_passes(our_linear(x, dy), x, dy, recipe=RECIPES[recipe_name])


def compiled(module: nn.Module, toy: bool) -> Any:
    """With `fullgraph`, dynamo raises where it would otherwise fall back to eager mode and flatter us."""
    return torch.compile(module, fullgraph=True, dynamic=False, backend="eager" if toy else "inductor")


def in_torchao(module: nn.Module, recipe_name: str, device: str) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(IN_TORCHAO[recipe_name])
    return convert_to_float8_training(module, config=dataclasses.replace(config, emulate=device != "cuda"))
