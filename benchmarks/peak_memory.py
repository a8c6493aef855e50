"""The most bytes that are allocated at once in training a stack of Llama-3-8B layers, beside plain bf16.

    python benchmarks/peak_memory.py

As in `traffic.py`, the GPU back end runs on meta tensors. The count takes in weights, their gradients and
FP8 caches, activations and temporaries, and in the second table the optimizer. It leaves out cuBLAS's and
cuDNN's workspaces.
"""

import warnings
import weakref
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness.timing import Row, table
from traffic import Traffic, on_a_gpu, recipes

# The arguments of our AdamW, for bf16 parameters.
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "bf16 moments": {"moments": "bf16"},
    "FP8 moments": {"moments": "fp8"},
    "FP8 moments, one copy": {"moments": "fp8", "fp8_weights": "rowwise"},
    "FP8 moments, one copy, no masters": {
        "moments": "fp8",
        "fp8_weights": "rowwise",
        "master_weights": False,
    },
}


class Allocations(Traffic):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in tree_leaves(result):
            # A subclass that wraps other tensors has no memory of its own.
            if (
                type(tensor) in (Tensor, torch.nn.Parameter)
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True)[0]


class _FusedNorm(torch.autograd.Function):
    """Allocates what torch's GPU kernel does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return torch.empty_like(dy), None, torch.empty_like(ctx.saved_tensors[1]), None


class _MixedPrecisionAdamW:
    """What bf16 mixed precision keeps beside a bf16 weight and its gradient: a master and two moments."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.state = [torch.empty_like(each, dtype=torch.float32) for each in parameters for _ in range(3)]

    def step(self) -> None:
        """A fused step allocates nothing."""

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def peak_bytes(
    name: str | None, tokens: int, layers: int = 1, caches: bool = False, adamw: dict[str, Any] | None = None
) -> int:
    """Of a step of two microbatches under recipe `name`, or in plain PyTorch.

    With `adamw`, the arguments of our optimizer, it is the peak of two whole steps.
    """
    import distfp8
    from baselines.plain_llama import LLAMA_3_8B, PlainLayer, our_layer, rope

    shape, allocations = LLAMA_3_8B, Allocations()
    angles, cos_and_sin = rope(shape, tokens, "meta")
    with (
        on_a_gpu((10, 0) if name == "mxfp8" else (9, 0), allocations),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention),
        mock.patch("torch.nn.functional.rms_norm", _FusedNorm.apply),
        torch.device("meta"),
    ):
        stack = [
            PlainLayer(shape) if name is None else our_layer(shape, fuse_qkv_params=True)
            for _ in range(layers)
        ]
        with allocations:
            for layer in stack:
                layer.bfloat16()
            parameters = [parameter for layer in stack for parameter in layer.parameters()]
            if adamw is not None:
                optimizer = (
                    _MixedPrecisionAdamW(parameters)
                    if name is None
                    else distfp8.optim.AdamW(parameters, **adamw)
                )
            for is_first in (True, False) * (1 if adamw is None else 2):
                size = (1, tokens) if name is None else (tokens, 1)
                y = torch.empty(*size, shape.hidden, dtype=torch.bfloat16, requires_grad=True)
                with distfp8.autocast(name is not None, recipe=recipes().get(name)):
                    options = {"is_first_microbatch": is_first if caches else None, "rotary_pos_emb": angles}
                    for layer in stack:
                        y = layer(y, *cos_and_sin) if name is None else layer(y, **options)
                y.backward(torch.empty_like(y))
                if adamw is not None and not is_first:
                    optimizer.step()
                    optimizer.zero_grad()
    return allocations.peak


def measure() -> list[Row]:
    rows = []
    for layers, tokens in ((1, 16384), (8, 16384), (8, 8192), (8, 4096)):
        plain = peak_bytes(None, tokens, layers)
        row: Row = {"Layers": layers, "Tokens": tokens, "bf16 GB": plain / 1e9}
        for name in ("delayed", "blockwise"):
            for caches in (False, True):
                row[name + ", cached" * caches] = peak_bytes(name, tokens, layers, caches) / plain
        rows.append(row)
    return rows


def measure_with_optimizer() -> list[Row]:
    plain, rows = peak_bytes(None, 4096, 8, adamw={}), []
    for setting, options in SETTINGS.items():
        row: Row = {"8 layers, 4,096 tokens": setting, "bf16 mixed precision GB": plain / 1e9}
        rows.append(
            row
            | {
                name: peak_bytes(name, 4096, 8, adamw=options) / plain
                for name in ("delayed", "blockwise", "mxfp8")
            }
        )
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(table(measure()), table(measure_with_optimizer()), sep="\n\n")
