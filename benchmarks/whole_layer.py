"""A TransformerLayer's forward and backward pass, eager, beside compiled plain PyTorch and torchao."""

import math
from collections.abc import Iterator

import torch

from contenders import RECIPES, Pass, both_passes, compiled, has_torchao, in_torchao, input_and_gradient
from plain_llama import LLAMA_3_8B, PlainLayer, Shape, our_layer, rope
from timing import Row, peak_megabytes, race

BASELINE, BATCH, LENGTH = "PyTorch bf16, compiled", 2, 8192


def measure(device: str, toy: bool) -> Iterator[Row]:
    shape, batch, length = (Shape(32, 32, 2, 1), 1, 16) if toy else (LLAMA_3_8B, BATCH, LENGTH)
    x, dy = input_and_gradient((batch, length), (shape.hidden, shape.hidden), device)
    # Each layer gets its own default layout. Ours has the sequence first.
    our_x, our_dy = (tensor.detach().transpose(0, 1).contiguous() for tensor in (x, dy))
    our_x.requires_grad_()
    angles, cos_and_sin = rope(shape, length, device)

    def plain() -> PlainLayer:
        with torch.device(device):
            return PlainLayer(shape).bfloat16()

    def ours(name: str | None, **options: bool) -> Pass:
        layer = our_layer(shape, fuse_qkv_params=True, params_dtype=x.dtype, device=device, **options)
        return both_passes(layer, our_x, our_dy, recipe_name=name, rotary_pos_emb=angles)

    passes = {
        BASELINE: both_passes(compiled(plain(), toy), x, dy, *cos_and_sin),
        "PyTorch bf16": both_passes(plain(), x, dy, *cos_and_sin),
        **{name: ours(name) for name in (["delayed"] if toy else RECIPES)},
    }
    if not toy:
        passes["delayed, cache_quantized_input"] = ours("delayed", cache_quantized_input=True)
        passes["distfp8 in bf16"] = ours(None)
    if has_torchao():
        theirs = compiled(in_torchao(plain(), "current", device), toy)
        passes["torchao tensorwise, compiled"] = both_passes(theirs, x, dy, *cos_and_sin)
    seconds = race(passes, device, *((1, 1) if toy else (4, 5)))
    peaks = {
        name: math.nan if math.isnan(seconds[name]) else peak_megabytes(run, device)
        for name, run in passes.items()
    }
    for name in passes:
        yield {
            "layer": name,
            "tokens": f"{batch} x {length}",
            "ms": seconds[name] * 1e3,
            "speed-up": seconds[BASELINE] / seconds[name],
            "peak MiB": peaks[name],
            "peak / baseline": peaks[name] / peaks[BASELINE],
        }
