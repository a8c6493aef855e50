"""What each recipe's casts and GEMMs run on."""

import torch

from distfp8 import recipe
from distfp8.quantization.plan import GEMM_TENSORS, Cast, Gemm, Plan
from distfp8_kernels import PER_ROW, PER_TENSOR, Block, QuantizedMatrix

RECIPES = (
    recipe.DelayedScaling,
    recipe.Float8CurrentScaling,
    recipe.Float8RowwiseScaling,
    recipe.Float8BlockScaling,
    recipe.MXFP8BlockScaling,
)
PLANS = {kind.__name__: kind().plan() for kind in RECIPES}
REFERENCE = "PyTorch reference"
# A size that every block divides.
WHOLE_BLOCKS = 128


def casts_of(gemm: Gemm) -> tuple[Cast, Cast]:
    assert isinstance(gemm.left, Cast) and isinstance(gemm.right, Cast)
    return gemm.left, gemm.right


def _blank_operand(cast: Cast, device: torch.device) -> QuantizedMatrix:
    shape, scale_dtype = (
        (WHOLE_BLOCKS, WHOLE_BLOCKS),
        torch.float8_e8m0fnu if cast.rule.e8m0 else torch.float32,
    )
    scale_inv = torch.empty(cast.block.grid(*shape), dtype=scale_dtype, device=device)
    return QuantizedMatrix(torch.empty(shape, dtype=cast.dtype, device=device), scale_inv, cast.block)


def _gemm_route(gemm: Gemm, device: torch.device) -> str:
    from distfp8_kernels.gpu.gemms import cublas

    a, b = (_blank_operand(cast, device) for cast in casts_of(gemm))
    if cublas.route(a, b, torch.bfloat16) is not None:
        return "cuBLAS"
    return "emulated in bf16" if a.is_mx() else "Triton"


def _cast_kernels(plan: Plan) -> str:
    def name(block: Block, source: str) -> str:
        if block == PER_TENSOR:
            return "amax, then cast" if source == "current" else "cast with amax"
        return "row and column cast" if block == PER_ROW else f"{block.rows}x{block.cols} cast"

    return "Triton " + ", ".join(dict.fromkeys(name(cast.block, cast.source) for cast in plan.casts))


def routes(device: torch.device, on_triton: bool) -> list[list[str]]:
    """A table, with its heading first."""
    rows = [["Recipe", "Casts", *GEMM_TENSORS]]
    for name, plan in PLANS.items():
        if on_triton:
            gemms = (_gemm_route(getattr(plan, gemm), device) for gemm in GEMM_TENSORS)
            rows.append([name, _cast_kernels(plan), *gemms])
        else:
            rows.append([name, *[REFERENCE] * (1 + len(GEMM_TENSORS))])
    return rows
