"""Bytes saved for backward for each token, in a Llama-shaped layer, beside plain PyTorch and torchao.

    python benchmarks/saved_bytes.py

It counts the memory behind autograd's saved tensors at two batch sizes, so that weights drop out.
"""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timing import Row, machine, table, use_this_checkout

# Llama-3-8B at a quarter of its width, with its heads of 128 channels and its other proportions.
HIDDEN, FFN, HEADS, KV_HEADS, LENGTH = 1024, 3584, 8, 2, 128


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


class PlainMLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(HIDDEN))
        self.gate, self.up = (nn.Linear(HIDDEN, FFN, bias=False) for _ in range(2))
        self.down = nn.Linear(FFN, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _LeanNorm.apply(x, self.gain)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PlainLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain, self.mlp = nn.Parameter(torch.ones(HIDDEN)), PlainMLP()
        widths = (HIDDEN, *[HIDDEN // HEADS * KV_HEADS] * 2)
        self.qkv = nn.ModuleList(nn.Linear(HIDDEN, width, bias=False) for width in widths)
        self.proj = nn.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, x: Tensor, rotary_pos_emb: Tensor) -> Tensor:
        normed, angles = _LeanNorm.apply(x, self.gain), rotary_pos_emb[:, 0]
        q, k, v = (layer(normed).unflatten(-1, (-1, HIDDEN // HEADS)) for layer in self.qkv)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (t * cos + torch.cat((-t.chunk(2, -1)[1], t.chunk(2, -1)[0]), -1) * sin for t in (q, k))
        heads = (t.transpose(1, 2) for t in (q, k, v))
        context = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.proj(context.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def _saved(run: Callable[[Tensor], object], batch: int) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if hasattr(tensor, "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:
                note(getattr(tensor, name))
        else:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run(torch.randn(batch, LENGTH, HIDDEN, dtype=torch.bfloat16, requires_grad=True))
    return sum(storage.nbytes() for storage in storages.values())


def bytes_per_token(
    layer: nn.Module, mlp: nn.Module, context: Callable[[], Any] = contextlib.nullcontext
) -> tuple[float, float]:
    """Of a whole layer, and of an MLP with its norm."""
    import distfp8

    angles = distfp8.RotaryPositionEmbedding(HIDDEN // HEADS)(LENGTH)
    layer.bfloat16(), mlp.bfloat16()
    with context():
        of_layer, of_mlp = (
            (_saved(run, 3) - _saved(run, 2)) / LENGTH
            for run in (lambda x: layer(x, rotary_pos_emb=angles), mlp)
        )
    return of_layer, of_mlp


def ours(recipe: Any, cache_quantized_input: bool) -> tuple[float, float]:
    import distfp8

    options: dict[str, Any] = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    options |= {"attn_input_format": "bshd", "cache_quantized_input": cache_quantized_input}
    layer = distfp8.TransformerLayer(HIDDEN, FFN, HEADS, KV_HEADS, 1e-5, 0.0, 0.0, **options)
    return bytes_per_token(
        layer, layer.layernorm_mlp, lambda: distfp8.autocast(recipe is not None, recipe=recipe)
    )


def _compiled(module: nn.Module) -> Any:
    # Inductor's choice of what to save, without its code generation.
    return torch.compile(module, backend="aot_eager_decomp_partition", dynamic=False)


def contenders() -> Iterator[tuple[str, tuple[float, float]]]:
    from distfp8 import recipe

    plain = PlainLayer()
    yield "PyTorch bf16", bytes_per_token(plain, plain.mlp)
    yield "PyTorch bf16, compiled", bytes_per_token(_compiled(plain), _compiled(plain.mlp))
    if importlib.util.find_spec("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        theirs = convert_to_float8_training(PlainLayer(), config=Float8LinearConfig(emulate=True))
        yield "torchao tensorwise", bytes_per_token(theirs, theirs.mlp)
        yield "torchao tensorwise, compiled", bytes_per_token(_compiled(theirs), _compiled(theirs.mlp))
    recipes = {
        "delayed or current": recipe.DelayedScaling(),
        "rowwise": recipe.Float8RowwiseScaling(),
        "rowwise, bf16 wgrad": recipe.Float8RowwiseScaling(high_precision_wgrad=True),
        "blockwise": recipe.Float8BlockScaling(),
        "mxfp8": recipe.MXFP8BlockScaling(),
    }
    for name, each in recipes.items():
        yield f"distfp8 {name}", ours(each, False)
    for name in ("delayed or current", "blockwise"):
        yield f"distfp8 {name}, cache_quantized_input", ours(recipes[name], True)


def measure() -> list[Row]:
    found = dict(contenders())
    plain = found["PyTorch bf16"]
    return [
        {"": name, "Layer": layer, "Layer / bf16": layer / plain[0], "MLP": mlp, "MLP / bf16": mlp / plain[1]}
        for name, (layer, mlp) in found.items()
    ]


if __name__ == "__main__":
    use_this_checkout()
    warnings.filterwarnings("ignore", "MXFP8")
    print(table([machine("cpu")]), table(measure()), sep="\n\n")
