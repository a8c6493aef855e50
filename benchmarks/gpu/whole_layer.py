"""A TransformerLayer's forward and backward pass, eager, beside compiled plain PyTorch and torchao."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from baselines.contenders import compiled, has_torchao, in_torchao
from baselines.plain_llama import LLAMA_3_8B, PlainLayer, Shape, our_layer, rope
from distfp8.bench.linears import native_recipes
from distfp8.bench.passes import Pass, both_passes, input_and_gradient, with_main_grad
from distfp8.recipe import Recipe
from harness.timing import Row, peak_megabytes, race

BASELINE, BATCH, LENGTH = "PyTorch bf16, compiled", 2, 8192


def _contenders(
    shape: Shape, batch: int, length: int, device: str, toy: bool
) -> dict[str, Callable[[], Pass]]:
    """How to build each, the most important first."""
    x, dy = input_and_gradient((batch, length), (shape.hidden, shape.hidden), device)
    # Each layer gets its own default layout. Ours has the sequence first.
    our_x, our_dy = (tensor.detach().transpose(0, 1).contiguous() for tensor in (x, dy))
    our_x.requires_grad_()
    angles, cos_and_sin = rope(shape, length, device)

    def theirs(compiles: bool, in_fp8: bool = False) -> Pass:
        with torch.device(device):
            layer = PlainLayer(shape).bfloat16()
        layer = in_torchao(layer, "current", device) if in_fp8 else layer
        return both_passes(compiled(layer, toy) if compiles else layer, x, dy, *cos_and_sin)

    def ours(recipe: Recipe | None, **options: bool) -> Pass:
        layer = our_layer(shape, fuse_qkv_params=True, params_dtype=x.dtype, device=device, **options)
        if options.get("fuse_wgrad_accumulation"):
            with_main_grad(layer)
        return both_passes(layer, our_x, our_dy, recipe=recipe, rotary_pos_emb=angles)

    recipes, builders = native_recipes(device), {BASELINE: partial(theirs, True)}
    for name in ["delayed"] if toy else recipes:
        builders[name] = partial(ours, recipes[name])
        builders[f"{name}, main_grad"] = partial(ours, recipes[name], fuse_wgrad_accumulation=True)
    builders["PyTorch bf16"] = partial(theirs, False)
    if not toy:
        builders["delayed, cache_quantized_input"] = partial(
            ours, recipes["delayed"], cache_quantized_input=True
        )
        builders["distfp8 in bf16"] = partial(ours, None)
    if has_torchao():
        builders["torchao tensorwise, compiled"] = partial(theirs, True, in_fp8=True)
    return dict(builders)


def measure(device: str, toy: bool) -> Iterator[Row]:
    """Each contender races the baseline alone, so its row comes at once."""
    shape, batch, length = (Shape(32, 32, 2, 1), 1, 16) if toy else (LLAMA_3_8B, BATCH, LENGTH)
    builders = _contenders(shape, batch, length, device, toy)
    baseline, baseline_peak = builders[BASELINE](), math.nan
    for name, build in builders.items():
        run = baseline if name == BASELINE else build()
        seconds = race({BASELINE: baseline, name: run}, device, *((1, 1) if toy else (3, 5)))
        peak = math.nan if math.isnan(seconds[name]) else peak_megabytes(run, device)
        baseline_peak = peak if name == BASELINE else baseline_peak
        yield {
            "layer": name,
            "tokens": f"{batch} x {length}",
            "ms": seconds[name] * 1e3,
            "speed-up": seconds[BASELINE] / seconds[name],
            "peak MiB": peak,
            "peak / baseline": peak / baseline_peak,
        }
