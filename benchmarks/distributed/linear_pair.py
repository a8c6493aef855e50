"""A column and a row Linear under SP: the bytes that they send, and the reduce-scatter's error."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

import distfp8
from distfp8.bench.linears import RECIPES
from distributed.wire import Wire
from harness.timing import Row

TOKENS, HIDDEN, FFN = 512, 1024, 512


def _linear(mode: str, dtype: torch.dtype, fp8_reduce_scatter: bool) -> distfp8.Linear:
    """Its values are the same in every call, and exact in bf16."""
    torch.manual_seed(0)
    features = (HIDDEN, FFN) if mode == "column" else (FFN, HIDDEN)
    sharding = {"parallel_mode": mode, "tp_group": dist.group.WORLD, "sequence_parallel": True}
    layer = distfp8.Linear(*features, bias=False, params_dtype=torch.bfloat16, **sharding).to(dtype)
    distfp8.set_tp_communication(layer, fp8_reduce_scatter=fp8_reduce_scatter)
    return layer


def _pair_bytes(recipe_name: str | None, fp8_reduce_scatter: bool) -> float:
    pair = torch.nn.Sequential(
        *(_linear(mode, torch.bfloat16, fp8_reduce_scatter) for mode in ("column", "row"))
    )
    x, dy = torch.randn(2, TOKENS // 2, HIDDEN, dtype=torch.bfloat16)
    # The second step counts: in the first, the ranks also compare their settings.
    for _ in range(2):
        with Wire() as wire:
            with distfp8.autocast(recipe_name is not None, recipe=RECIPES.get(recipe_name)):
                y = pair(x.requires_grad_())
            y.backward(dy)
    return wire.bytes()


def pair_bytes() -> list[Row]:
    """On each rank."""
    warnings.filterwarnings("ignore", "MXFP8")
    # Three all-gathers and two reduce-scatters, in each of which a rank sends half of a bf16 activation.
    megatron = 5 * TOKENS // 2 * HIDDEN * 2
    return [
        {"recipe": "FP8 off", "default": _pair_bytes(None, False) / megatron, "FP8 reduce-scatter": None}
    ] + [
        {
            "recipe": name,
            "default": _pair_bytes(name, False) / megatron,
            "FP8 reduce-scatter": _pair_bytes(name, True) / megatron,
        }
        for name in RECIPES
    ]


def _summed(mode: str, dtype: torch.dtype, fp8: bool = True, fp8_reduce_scatter: bool = False) -> Tensor:
    """The result that this layer reduce-scatters: a row layer's output, or a column layer's dgrad."""
    layer = _linear(mode, dtype, fp8_reduce_scatter)
    torch.manual_seed(1 + dist.get_rank())
    by_tokens, by_features = torch.randn(TOKENS // 2, HIDDEN), torch.randn(TOKENS, FFN // 2)
    order = (by_tokens, by_features) if mode == "column" else (by_features, by_tokens)
    x, dy = (tensor.bfloat16().to(dtype) for tensor in order)
    with distfp8.autocast(fp8, recipe=RECIPES["current"]):
        y = layer(x.requires_grad_())
    y.backward(dy)
    return (x.grad if mode == "column" else y.detach()).double()


def _percent(found: Tensor, exact: Tensor) -> float:
    return 100 * ((found - exact).norm() / exact.norm()).item()


def reduce_scatter_errors() -> list[Row]:
    """On each rank. In fp32 the layer has the same FP8 operands, and its sum is exact to seven digits."""
    rows = []
    for name, mode in (("row layer's output", "row"), ("column layer's dgrad", "column")):
        exact_sum, without_fp8 = _summed(mode, torch.float32), _summed(mode, torch.float32, fp8=False)
        for wire in ("bf16", "FP8"):
            found = _summed(mode, torch.bfloat16, fp8_reduce_scatter=wire == "FP8")
            errors = {
                "against the exact sum (%)": _percent(found, exact_sum),
                "against the layer in fp32 (%)": _percent(found, without_fp8),
            }
            rows.append({"tensor": name, "on the wire": wire, **errors})
    return rows
