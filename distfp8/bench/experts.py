"""An expert MLP under each recipe, casts and scale updates included, beside torch's bf16 `grouped_mm`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distfp8_kernels as kernels
from distfp8.bench.linears import Effort
from distfp8.bench.passes import both_passes, input_and_gradient
from distfp8.bench.tables import Row
from distfp8.bench.timing import race
from distfp8.linear.fusion import fused
from distfp8.linear.steps import ACTIVATIONS, Activation
from distfp8.nn.grouped_linear import GroupedLinear
from distfp8.quantization.plan import Cast, Gemm
from distfp8.recipe import Recipe


class Shape(NamedTuple):
    """What one rank has."""

    experts: int
    tokens: int
    hidden: int
    width: int


# 4,096 tokens a rank, each sent to 8 experts, over 32 and over 8 expert-parallel ranks.
SHAPES = {"DeepSeek-V3": Shape(8, 32768, 7168, 2048), "Qwen3-30B-A3B": Shape(16, 32768, 2048, 768)}
TOY_SHAPES = {"toy": Shape(2, 32, 32, 16)}


class ExpertMLP(nn.Module):
    """SwiGLU experts, fused as the Megatron and Hugging Face layers run them."""

    def __init__(self, shape: Shape, device: str, activation: Activation = ACTIVATIONS["swiglu"]) -> None:
        super().__init__()
        options: dict[str, Any] = {
            "params_dtype": torch.bfloat16,
            "device": device,
            "single_grouped_weight": True,
        }
        self.fc1 = GroupedLinear(shape.experts, shape.hidden, 2 * shape.width, bias=False, **options)
        self.fc2 = GroupedLinear(shape.experts, shape.width, shape.hidden, bias=False, **options)
        self.activation = activation

    def forward(self, x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        first, second = (layer._grouped_step(counts, False, None) for layer in (self.fc1, self.fc2))
        return fused(x, None, first, self.activation, second, probs=probs)


class PlainExpertMLP(nn.Module):
    """The same function of the same weights, in plain PyTorch."""

    def __init__(self, like: ExpertMLP) -> None:
        super().__init__()
        self.fc1, self.fc2 = (layer.get_parameter("weight") for layer in (like.fc1, like.fc2))

    def forward(self, x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x, self.fc1.mT, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up * probs[:, None], self.fc2.mT, offs=ends)


def routed(shape: Shape, device: str) -> tuple[Tensor, Tensor]:
    """Uneven counts, and each token's probability. torch's wgrad needs whole runs of 16 tokens."""
    choices = torch.randint(shape.experts, (shape.tokens // 16,), generator=torch.Generator().manual_seed(0))
    probs = torch.rand(shape.tokens, dtype=torch.bfloat16, device=device, requires_grad=True)
    return 16 * choices.bincount(minlength=shape.experts).to(device), probs


def _bare_fprop(gemm: Gemm, x: Tensor, counts: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    def cast(slot: object, matrix: Tensor, groups: kernels.Groups) -> Any:
        assert isinstance(slot, Cast)
        return slot.quantizer.cast(matrix.detach(), True, False, groups=groups)[0]

    left = cast(gemm.left, x, kernels.Groups(counts, len(x), x.device))
    right = cast(gemm.right, weight.flatten(0, 1), kernels.Groups.equal(*weight.shape[:2], x.device))
    return lambda: kernels.gemm(left, right, x.dtype, fast_accum=gemm.fast_accum)


def measure(
    shapes: Mapping[str, Shape], recipes: Mapping[str, Recipe], device: str, effort: Effort
) -> Iterator[Row]:
    for model, shape in shapes.items():
        x, dy = input_and_gradient((shape.tokens,), (shape.hidden, shape.hidden), device)
        counts, probs = routed(shape, device)
        for name, recipe in recipes.items():
            mlp = ExpertMLP(shape, device)
            runs = {
                "bf16": both_passes(PlainExpertMLP(mlp), x, dy, counts, probs),
                "FP8": both_passes(mlp, x, dy, counts, probs, recipe=recipe),
                "fprop": _bare_fprop(recipe.plan().fprop, x, counts, mlp.fc1.get_parameter("weight")),
            }
            named = {f"{model}, {name}: {key}": run for key, run in runs.items()}
            bf16, fp8, fprop = race(named, device, effort.calls, effort.rounds).values()
            yield {
                "model": model,
                "recipe": name,
                "bf16 ms": bf16 * 1e3,
                "FP8 ms": fp8 * 1e3,
                "speed-up": bf16 / fp8,
                "fprop TFLOP/s": 4 * shape.tokens * shape.hidden * shape.width / fprop / 1e12,
            }
