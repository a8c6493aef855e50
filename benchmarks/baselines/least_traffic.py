"""The fewest bytes that a recipe makes a Llama layer's forward and backward pass read and write.

This follows from the definitions alone, and imports nothing of distfp8. It assumes that:

- GEMMs and attention are kernels of their own, as in cuBLAS and cuDNN. Each reads its operands once and
  writes its result once in bf16. Only wgrad has an epilogue, which adds to an fp32 `main_grad`.
- All that lies between two of them is one pass: residual, norm, activation, rotation and both FP8 copies.
- A scale that needs a whole tensor or a whole column takes a second pass. A row fits on the chip.
- Each GEMM wants its contracted axis last, as on an H100, so an operand of two GEMMs is written twice.
- Nothing stays in the cache between kernels. Gains, angles, statistics and the scales of rows are free.
"""

from collections.abc import Iterator
from typing import NamedTuple

BF16, FP32 = 2, 4


class Shape(NamedTuple):
    """Llama-3-8B's."""

    hidden: int = 4096
    ffn: int = 14336
    heads: int = 32
    kv_heads: int = 8
    length: int = 8192
    batch: int = 2


class Scaling(NamedTuple):
    """What a recipe asks of one kind of tensor."""

    passes: int
    # Bytes an element, with its share of the scales.
    size: float = 1.0


KNOWN, MEASURED = Scaling(1), Scaling(2)
RUNS_OF_128, RUNS_OF_32 = Scaling(1, 1 + FP32 / 128), Scaling(1, 1 + 1 / 32)


class Needs(NamedTuple):
    activation: Scaling
    weight: Scaling
    gradient: Scaling
    fp8_wgrad: bool = True


NEEDS = {
    "delayed": Needs(KNOWN, KNOWN, KNOWN),
    "current": Needs(MEASURED, MEASURED, MEASURED),
    "mixed": Needs(MEASURED, KNOWN, KNOWN),
    "rowwise": Needs(MEASURED, MEASURED, MEASURED),
    # Only the weight has a scale that a row does not give.
    "rowwise, bf16 wgrad": Needs(KNOWN, MEASURED, KNOWN, fp8_wgrad=False),
    "blockwise": Needs(RUNS_OF_128, Scaling(1, 1 + FP32 / 128**2), RUNS_OF_128),
    "mxfp8": Needs(RUNS_OF_32, RUNS_OF_32, RUNS_OF_32),
}


def steps(needs: Needs, shape: Shape, later_microbatch: bool) -> Iterator[tuple[str, float]]:
    """Each step with its bytes. A later microbatch has the weights in FP8, and adds to `main_grad`."""
    tokens, keys = shape.length * shape.batch, shape.hidden // shape.heads * shape.kv_heads
    # Elements.
    x, ffn, k = tokens * shape.hidden, tokens * shape.ffn, tokens * keys
    qkv = x + 2 * k

    def cast(scaling: Scaling, elements: int, made_from: int, is_stored: bool = False) -> float:
        """`made_from` bf16 elements are read for it, or with `is_stored` it is in memory itself."""
        total: float = BF16 * made_from
        if not needs.fp8_wgrad:
            return total + elements * (scaling.size + (0 if is_stored else BF16))
        if scaling.passes == 2:
            # The cheaper of computing it again, and of storing it and reading it back.
            total += BF16 * (elements if is_stored else min(made_from, 2 * elements))
        return total + 2 * elements * scaling.size

    activation, weight, gradient, fp8_wgrad = needs
    yield "norm and cast", cast(activation, x, x)
    yield "rotate queries and keys", BF16 * 2 * (x + k)
    yield "attention", BF16 * (qkv + x)
    yield "cast attention's output", cast(activation, x, x, is_stored=True)
    # Reads both terms and stores their sum, which a second pass would read.
    yield "residual, norm and cast", BF16 * 2 * x + cast(activation, x, x)
    yield "SwiGLU and cast", cast(activation, ffn, 2 * ffn)
    yield "residual", BF16 * 3 * x
    yield "cast the output's gradient", cast(gradient, x, x, is_stored=True)
    yield "SwiGLU backward and cast", cast(gradient, 2 * ffn, 3 * ffn)
    # Reads the gradients of the norm and of the residual, and the norm's input. Stores one gradient.
    yield "norm backward, residual and cast", BF16 * x + cast(gradient, x, 3 * x, is_stored=True)
    yield "attention backward", BF16 * (2 * qkv + 2 * x)
    yield "rotate back and cast", cast(gradient, qkv, qkv)
    yield "norm backward and residual", BF16 * 4 * x
    for name, inputs, outputs in (("qkv", x, qkv), ("proj", x, x), ("fc1", x, 2 * ffn), ("fc2", ffn, x)):
        weights = inputs * outputs // tokens**2
        if not later_microbatch:
            yield f"{name}: cast the weight", weights * (BF16 * weight.passes + 2 * weight.size)
        yield f"{name}: fprop", inputs * activation.size + weights * weight.size + outputs * BF16
        yield f"{name}: dgrad", outputs * gradient.size + weights * weight.size + inputs * BF16
        read = inputs * activation.size + outputs * gradient.size if fp8_wgrad else (inputs + outputs) * BF16
        yield f"{name}: wgrad", read + weights * (2 * FP32 if later_microbatch else BF16)
