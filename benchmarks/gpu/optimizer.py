"""One step of distfp8's AdamW in each setting, beside torch's fused AdamW on fp32 parameters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import distfp8
from baselines.contenders import LLAMA_LINEARS
from distfp8.bench.linears import RECIPES
from distfp8.bench.passes import Pass
from harness.timing import Row, race

BASELINE = "torch, fused, fp32"
BF16 = {"dtype": torch.bfloat16}
# The type of the parameters, and the optimizer's arguments.
SETTINGS: dict[str, dict[str, Any]] = {
    "bf16, fp32 moments": BF16,
    "bf16, FP8 moments": BF16 | {"moments": "fp8"},
    "bf16, FP8 moments, no masters": BF16 | {"moments": "fp8", "master_weights": False},
    "bf16, bf16 moments": BF16 | {"moments": "bf16"},
    "fp32": {},
}


def _step(
    sizes: list[tuple[int, int]],
    device: str,
    kind: Any,
    recipe: str | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Pass:
    """With a `recipe`, the layers train once, so that the step has their weights to cast."""
    layers = nn.ModuleList(
        distfp8.Linear(*size, bias=False, params_dtype=dtype, device=device) for size in sizes
    )
    optimizer = kind(layers.parameters(), 1e-5, **options)
    for parameter in layers.parameters():
        parameter.grad = torch.randn_like(parameter)
    for layer in layers if recipe else ():
        with distfp8.autocast(recipe=RECIPES[recipe]):
            layer(torch.randn(16, layer.in_features, dtype=dtype, device=device))

    def step() -> None:
        # Layers that never train again would lose their copies.
        for layer in layers:
            layer._linear_state.precomputed.idle_steps = 0
        optimizer.step()

    return step


def measure(device: str, toy: bool) -> Iterator[Row]:
    sizes = [(32, 32)] if toy else list(LLAMA_LINEARS.values())
    baseline, count = _step(sizes, device, torch.optim.AdamW, fused=True), sum(a * b for a, b in sizes)
    cases = [(name, recipe) for name in SETTINGS for recipe in (None, "delayed", "current", "blockwise")]
    for setting, recipe in [(BASELINE, None), *(cases[4:6] if toy else cases)]:
        name, is_ours = f"{setting}, {recipe}" if recipe else setting, setting != BASELINE
        run = _step(sizes, device, distfp8.optim.AdamW, recipe, **SETTINGS[setting]) if is_ours else baseline
        seconds = race({BASELINE: baseline, name: run}, device, *((1, 1) if toy else (5, 5)))
        yield {
            "optimizer": name,
            "ours": is_ours,
            "casts weights": recipe is not None,
            "million parameters": count / 1e6,
            "ms": seconds[name] * 1e3,
            "speed-up": seconds[BASELINE] / seconds[name],
        }
