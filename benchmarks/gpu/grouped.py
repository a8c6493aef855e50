"""The kernels of experts: each route of the grouped GEMMs beside bf16, and the casts beside a device copy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import distfp8_kernels as kernels
from distfp8.bench.expert_trials import KINDS, grouped_operands, uneven_counts
from distfp8.bench.sweep import trying
from distfp8_kernels import Groups
from distfp8_kernels.gpu.gemms.grouped_matmul import grouped_matmul
from gpu.casts import BLOCKS, E4M3
from harness.timing import Row, race

BF16 = torch.bfloat16
# Experts, their average tokens, inputs and outputs.
Shape = tuple[int, int, int, int]
SHAPES = {
    "DeepSeek-V3 fc1": (8, 4096, 7168, 4096),
    "DeepSeek-V3 fc2": (8, 4096, 2048, 7168),
    "Qwen3-30B-A3B fc1": (16, 4096, 2048, 1536),
}
TOY = {"DeepSeek-V3 fc1": (2, 16, 32, 32)}
SCALES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("1x128", "128x128")}


def _under(tuning: str, limit: int, device: str, call: Callable[[], object]) -> object:
    with trying(tuning, limit, device):
        return call()


def _gemms(layer: str, shape: Shape, device: str, calls: int, rounds: int) -> Iterator[Row]:
    experts, tokens, inputs, outputs = shape
    groups = Groups(uneven_counts(experts, tokens), experts * tokens, device)
    x, weight, dy = (
        torch.randn(size, dtype=BF16, device=device)
        for size in ((groups.rows, inputs), (experts * outputs, inputs), (groups.rows, outputs))
    )
    plain = {"fprop": (x, weight, dy), "dgrad": (dy, weight.t(), x), "wgrad": (dy.t(), x.t(), weight)}
    operands = {
        name: grouped_operands((BLOCKS[a][0], BLOCKS[b][0]), groups, inputs, outputs, BLOCKS[a][1])
        for name, (a, b) in SCALES.items()
    }
    for kind in KINDS:
        a, b, like = plain[kind]
        out = torch.empty_like(like)
        work: dict[str, Callable[[], object]] = {
            "bf16": partial(kernels.grouped_mm, a, b, groups, kind, BF16)
        }
        for name, pairs in operands.items():
            work[f"{name}, Triton"] = partial(grouped_matmul, *pairs[kind], groups, kind, None, out)
            limit = f"grouped {'block ' * (name == 'block')}gemm {kind} beats a loop up to"
            loop = partial(kernels.gemm, *pairs[kind], BF16, out=out)
            work[f"{name}, cuBLAS loop"] = partial(_under, limit, 0, device, loop)
        if kind != "wgrad":
            rowwise = partial(kernels.gemm, *operands["row"][kind], BF16)
            work["row, torch"] = partial(_under, "grouped gemm beats torch up to", 0, device, rowwise)
        seconds = race({f"{kind}, {name}": call for name, call in work.items()}, device, calls, rounds)
        for name, time in seconds.items():
            yield {
                "kernel": name,
                "layer": layer,
                "us": time * 1e6,
                "TFLOP/s": 2 * groups.rows * inputs * outputs / time / 1e12,
                "of bf16": seconds[f"{kind}, bf16"] / time,
            }


def _casts(layer: str, shape: Shape, device: str, calls: int, rounds: int) -> Iterator[Row]:
    experts, tokens, _, cols = shape
    groups = Groups(uneven_counts(experts, tokens), experts * tokens, device)
    x, probs = (
        torch.randn(groups.rows, cols, dtype=BF16, device=device),
        torch.rand(groups.rows, device=device),
    )
    dy, target = torch.randn_like(x[:, ::2]), torch.empty_like(x)
    delayed = {
        "scale": torch.ones(experts, device=device),
        "record_amax": torch.zeros(experts, device=device),
    }
    # name: (bytes read and written for each element of `x`, the source)
    sources: dict[str, tuple[int, Callable[[], kernels.Source]]] = {
        "cast": (4, lambda: x),
        "SwiGLU x probability + cast": (3, partial(kernels.Activated, x, "silu", True, probs)),
        "its backward + cast": (5, partial(kernels.ActivationGradient, dy, x, "silu", True, probs=probs)),
    }

    def cast(source: Callable[[], kernels.Source], name: str) -> object:
        (block, rule), options = BLOCKS[name], delayed if name == "tensor" else {}
        return kernels.cast_groups(source(), groups, E4M3, block, rule=rule, columnwise=True, **options)

    work: dict[str, tuple[int, Callable[[], object]]] = {"device copy": (4, partial(target.copy_, x))}
    for title, (traffic, source) in sources.items():
        work |= {f"{title}, {name}": (traffic, partial(cast, source, name)) for name in ("tensor", "1x128")}
    seconds = race({name: call for name, (_, call) in work.items()}, device, calls, rounds)
    speeds = {name: traffic * x.numel() / seconds[name] / 1e9 for name, (traffic, _) in work.items()}
    for name, speed in speeds.items():
        share = speed / speeds["device copy"]
        yield {"kernel": name, "layer": layer, "us": seconds[name] * 1e6, "GB/s": speed, "of a copy": share}


def measure(device: str, toy: bool) -> Iterator[Row]:
    shapes, effort = (TOY, (1, 1)) if toy else (SHAPES, (10, 3))
    for layer, shape in shapes.items():
        yield from _gemms(layer, shape, device, *effort)
    yield from _casts("DeepSeek-V3 fc1", shapes["DeepSeek-V3 fc1"], device, *effort)
