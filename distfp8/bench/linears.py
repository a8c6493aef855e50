"""Linear layers under each recipe, casts and scale updates included, beside bf16 and their roofline."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

import distfp8_kernels as kernels
from distfp8 import recipe
from distfp8.bench.passes import both_passes, input_and_gradient, our_linear, plain_linear
from distfp8.bench.roofline import Shape, bare_gemms, least_bytes
from distfp8.bench.tables import Row
from distfp8.bench.timing import race
from distfp8.quantization.plan import GEMM_TENSORS
from distfp8.recipe import Recipe

# From the coarsest scales to the finest.
RECIPES: dict[str, Recipe] = {
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "rowwise": recipe.Float8RowwiseScaling(),
    "rowwise, bf16 wgrad": recipe.Float8RowwiseScaling(high_precision_wgrad=True),
    "blockwise": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
TOGETHER = "together"
TOY_SHAPES = {"toy": Shape(16, 32, 48)}


class Effort(NamedTuple):
    calls: int = 5
    rounds: int = 5
    # Well beyond any L2 cache.
    copied_bytes: int = 2**28


TOY_EFFORT = Effort(1, 1, 2**10)


def native_recipes(device: str) -> dict[str, Recipe]:
    """Emulated MXFP8 has nothing to gain."""
    has_mxfp8 = kernels.mxfp8_support(torch.device(device))[0]
    return {name: each for name, each in RECIPES.items() if has_mxfp8 or not each.mxfp8()}


def _seconds(name: str, chosen: Recipe, shape: Shape, device: str, effort: Effort) -> dict[bool, Row]:
    """Without and with `main_grad`. All that a row compares is timed in one race."""
    x, dy = input_and_gradient(shape[:1], shape[1:], device)
    plain, plan = plain_linear(x, dy), chosen.plan()
    source, target = torch.empty(2, effort.copied_bytes, dtype=torch.uint8, device=device)
    runs = {
        "bf16": both_passes(plain, x, dy),
        "FP8": both_passes(our_linear(x, dy), x, dy, recipe=chosen),
        # `nn.Linear` has no such thing, so this is our layer with FP8 off.
        "bf16 into main_grad": both_passes(our_linear(x, dy, main_grad=True), x, dy),
        "FP8 into main_grad": both_passes(our_linear(x, dy, main_grad=True), x, dy, recipe=chosen),
        **bare_gemms(plan, x, plain.weight, dy),
        "copy": lambda: target.copy_(source),
    }
    raced = race({f"{name}: {key}": run for key, run in runs.items()}, device, effort.calls, effort.rounds)
    timed, found = dict(zip(runs, raced.values(), strict=True)), {}
    for main_grad, suffix in ((False, ""), (True, " into main_grad")):
        moved = least_bytes(plan, shape, main_grad)
        found[main_grad] = {
            **{key: timed[key + suffix] for key in ("bf16", "FP8")},
            **{key: timed[key] for key in ("fprop", "dgrad")},
            "wgrad": timed["fp32 wgrad" if main_grad else "wgrad"],
            "casts": moved * timed["copy"] / (2 * effort.copied_bytes),
            "bytes": moved,
            "flops": shape.flops,
        }
    return found


def _figures(seconds: Mapping[str, float]) -> Row:
    least = seconds["casts"] + sum(seconds[gemm] for gemm in GEMM_TENSORS)
    return {
        "bf16 ms": seconds["bf16"] * 1e3,
        "FP8 ms": seconds["FP8"] * 1e3,
        "speed-up": seconds["bf16"] / seconds["FP8"],
        "roofline": seconds["bf16"] / least,
        "of roofline": least / seconds["FP8"],
        **{f"{gemm} TFLOP/s": seconds["flops"] / seconds[gemm] / 1e12 for gemm in GEMM_TENSORS},
        "copy GB/s": seconds["bytes"] / seconds["casts"] / 1e9,
    }


def measure(
    shapes: Mapping[str, Shape], recipes: Mapping[str, Recipe], device: str, effort: Effort
) -> Iterator[Row]:
    """For each recipe, without and with `main_grad`: a row for each layer, and then one for them TOGETHER."""
    for name, chosen in recipes.items():
        totals: dict[bool, Row] = {key: collections.defaultdict(float) for key in (False, True)}
        for layer, shape in shapes.items():
            for main_grad, seconds in _seconds(name, chosen, shape, device, effort).items():
                yield {"recipe": name, "layer": layer, "main_grad": main_grad, **_figures(seconds)}
                for key, value in seconds.items():
                    totals[main_grad][key] += value
        for main_grad, seconds in totals.items():
            yield {"recipe": name, "layer": TOGETHER, "main_grad": main_grad, **_figures(seconds)}
