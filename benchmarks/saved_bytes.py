"""Bytes saved for backward for each token, in a Llama-shaped layer, beside plain PyTorch and torchao.

    python benchmarks/saved_bytes.py

It counts the memory behind autograd's saved tensors at two batch sizes, so that weights drop out.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import distfp8
from baselines.contenders import has_torchao, in_torchao
from baselines.plain_llama import PlainLayer, Shape, our_layer, rope
from distfp8.bench.linears import RECIPES
from harness.timing import Row, machine, table

# Llama-3-8B at a quarter of its width, with its heads of 128 channels and its other proportions.
SHAPE, LENGTH = Shape(1024, 3584, 8, 2), 128


class _LeanNorm(torch.autograd.Function):
    """Saves what torch's fused GPU kernel does. On a CPU, torch would also keep two fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rstd = (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, dy * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx.to(x.dtype), (dy * unit).flatten(0, -2).sum(0).to(weight.dtype)


class LeanNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _LeanNorm.apply(x, self.weight)


def saved_by(run: Callable[..., object], *inputs: Tensor) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if hasattr(tensor, "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:
                note(getattr(tensor, name))
        else:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run(*inputs)
    return sum(storage.nbytes() for storage in storages.values())


def _bytes_per_token(*runs: Callable[[Tensor], object]) -> tuple[float, ...]:
    few, many = (torch.randn(batch, LENGTH, SHAPE.hidden).bfloat16().requires_grad_() for batch in (2, 3))
    return tuple((saved_by(run, many) - saved_by(run, few)) / LENGTH for run in runs)


def plain(compiled: bool = False, torchao: bool = False) -> tuple[float, ...]:
    """Of a whole layer, and of an MLP with its norm."""
    layer: Any = PlainLayer(SHAPE, LeanNorm).bfloat16()
    layer = in_torchao(layer, "current", "cpu") if torchao else layer
    mlp, cos_and_sin = layer.mlp, rope(SHAPE, LENGTH)[1]
    if compiled:
        # Inductor's choice of what to save, without its code generation.
        options: dict[str, Any] = {"backend": "aot_eager_decomp_partition", "dynamic": False}
        layer, mlp = torch.compile(layer, **options), torch.compile(mlp, **options)
    return _bytes_per_token(lambda x: layer(x, *cos_and_sin), mlp)


def ours(recipe_name: str, cache_quantized_input: bool) -> tuple[float, ...]:
    layer = our_layer(SHAPE, attn_input_format="bshd", cache_quantized_input=cache_quantized_input).bfloat16()
    angles = rope(SHAPE, LENGTH)[0]
    with distfp8.autocast(recipe=RECIPES[recipe_name]):
        return _bytes_per_token(lambda x: layer(x, rotary_pos_emb=angles), layer.layernorm_mlp)


def contenders() -> Iterator[tuple[str, tuple[float, ...]]]:
    yield "PyTorch bf16", plain()
    yield "PyTorch bf16, compiled", plain(compiled=True)
    if has_torchao():
        yield "torchao tensorwise", plain(torchao=True)
        yield "torchao tensorwise, compiled", plain(compiled=True, torchao=True)
    for name in RECIPES:
        yield f"distfp8 {name}", ours(name, False)
    for name in ("delayed", "blockwise"):
        yield f"distfp8 {name}, `cache_quantized_input`", ours(name, True)


def measure() -> list[Row]:
    found = dict(contenders())
    base = found["PyTorch bf16"]
    return [
        {"": name, "Layer": layer, "Layer / bf16": layer / base[0], "MLP": mlp, "MLP / bf16": mlp / base[1]}
        for name, (layer, mlp) in found.items()
    ]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "MXFP8")
    print(table([machine("cpu")]), table(measure()), sep="\n\n")
