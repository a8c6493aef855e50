"""The bytes that training keeps for each parameter of a converted layer, beside torch's and torchao's AdamW.

    python benchmarks/state_bytes.py

As in `peak_memory.py`, the GPU back end runs on meta tensors. It counts all that is allocated for the linears
of a Llama-3-8B layer after the third backward pass: weights, FP8 copies, scales, gradients and the optimizer.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable

import torch
from torch import nn

import distfp8
from baselines.contenders import LLAMA_LINEARS
from harness.timing import Row, table
from peak_memory import SETTINGS, Allocations
from traffic import on_a_gpu, recipes

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")


def bytes_a_parameter(
    recipe: str | None,
    build: Callable[..., torch.optim.Optimizer],
    dtype: torch.dtype = torch.bfloat16,
    caches: bool = False,
) -> float:
    allocations, flags = Allocations(), {"is_first_microbatch": True} if caches else {}
    with on_a_gpu((10, 0) if recipe == "mxfp8" else (9, 0), allocations), allocations:
        layers = nn.ModuleList(nn.Linear(*size, False, "meta", dtype) for size in LLAMA_LINEARS.values())
        if recipe is not None:
            distfp8.convert(layers, recipes()[recipe])
        optimizer = build(layers.parameters())
        for is_last in (False, False, True):
            optimizer.zero_grad()
            for layer in layers:
                layer(
                    torch.ones(128, layer.in_features, dtype=dtype, device="meta"), **flags
                ).sum().backward()
            distfp8.update_scales(layers)
            if not is_last:
                optimizer.step()
    return sum(allocations.live.values()) / sum(parameter.numel() for parameter in layers.parameters())


def measure() -> list[Row]:
    def row(name: str, count: Callable[[str], float]) -> Row:
        return {"Bytes a parameter": name} | {recipe: count(recipe) for recipe in RECIPES}

    plain = bytes_a_parameter(None, torch.optim.AdamW, torch.float32)
    rows = [
        row("torch's AdamW on fp32", lambda _: plain),
        row(
            "with cached FP8 weights",
            lambda name: bytes_a_parameter(name, torch.optim.AdamW, torch.float32, True),
        ),
    ]
    if importlib.util.find_spec("torchao"):
        from torchao.optim import AdamWFp8

        with torch.compiler.set_stance("force_eager"):
            theirs = bytes_a_parameter(None, functools.partial(AdamWFp8, bf16_stochastic_round=True))
        rows.append(row("torchao's AdamWFp8 on bf16, no FP8 weights", lambda _: theirs))
    for setting, options in SETTINGS.items():
        build = functools.partial(distfp8.optim.AdamW, **options)
        rows.append(row(f"Ours on bf16, {setting}", functools.partial(bytes_a_parameter, build=build)))
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(table(measure()))
