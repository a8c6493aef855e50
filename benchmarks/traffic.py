"""Bytes that the kernels of one Llama-3-8B layer read and write, beside the fewest that its recipe needs.

    python benchmarks/traffic.py [--steps RECIPE]

The GPU back end runs on meta tensors, with an H100's routes, or a B200's for MXFP8. Each Triton launch and
each torch operation counts each of its tensors once, and twice if it adds into it. So what a kernel reads
again, such as a GEMM's tiles, is not counted. Attention is cuDNN's kernel, which torch prefers on those GPUs.
`baselines/least_traffic.py` derives the minimum.
"""

import argparse
import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.tools.tensor_descriptor import TensorDescriptor

from baselines import least_traffic
from baselines.least_traffic import Shape
from harness.timing import Row, table

LLAMA = Shape()
# They write their first argument without reading it.
_OVERWRITING = ("copy_", "zero_", "fill_")


def _bytes(*values: Any) -> int:
    leaves = (leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in tree_leaves(values))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values()
    return sum(
        t.itemsize * math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride)
        for t in tensors
    )


class Traffic(TorchDispatchMode):
    """`kernels` has the name and the bytes of each."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.split(".")[0]
        # Not every form with `out` has a meta kernel.
        result = kwargs["out"] if "out" in kwargs else func(*args, **kwargs)
        if not (func.is_view or "empty" in name or name in ("_unsafe_view", "resize_")):
            updates = name.endswith("_") and name not in _OVERWRITING
            updates |= name == "addmm" and result is args[0]
            inputs = () if name.startswith("new_") or name.endswith("_like") else (args, kwargs)
            self.kernels.append((name, _bytes(inputs, result) + updates * _bytes(args[:1])))
        return result

    def launch(self, kernel: Any, programs: int, args: tuple[Any, ...], fixed: Any) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False))
        again = _bytes(named["out_ptr"]) if fixed.values.get("ACCUMULATE") else 0
        self.kernels.append((kernel.fn.__name__, _bytes(args) + again))


def _cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: None, dropout: float, causal: bool, **options: Any
) -> Tensor:
    assert mask is None and query.stride(3) == key.stride(3) == value.stride(3) == 1
    attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attention(query, key, value, None, True, dropout, causal)[0]


@contextlib.contextmanager
def on_a_gpu(capability: tuple[int, int], traffic: Traffic) -> Iterator[None]:
    """Meta tensors take that GPU's code path, and `traffic` gets the launches."""
    from distfp8_kernels import backend, devices, gpu

    patches = [
        mock.patch.object(module, "launch", traffic.launch)
        for name, module in list(sys.modules.items())
        if name.startswith("distfp8_kernels.gpu.") and hasattr(module, "launch")
    ]
    patches += [
        mock.patch.object(backend, "_backend", lambda *_: gpu),
        mock.patch.object(devices, "platform", lambda _: devices.Platform(capability, (13, 0))),
        mock.patch.object(Tensor, "is_cuda", True),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _cudnn_attention),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


@functools.cache
def recipes() -> dict[str, Any]:
    from distfp8 import recipe

    return {
        "delayed": recipe.DelayedScaling(),
        "current": recipe.Float8CurrentScaling(),
        "mixed": recipe.MixedScaling(activation="current", weight="delayed", gradient="delayed"),
        "rowwise": recipe.Float8RowwiseScaling(),
        "rowwise, bf16 wgrad": recipe.Float8RowwiseScaling(high_precision_wgrad=True),
        "blockwise": recipe.Float8BlockScaling(),
        "mxfp8": recipe.MXFP8BlockScaling(),
    }


def observed(name: str, later_microbatch: bool, shape: Shape = LLAMA) -> list[tuple[str, int]]:
    """The kernels of the second forward and backward pass."""
    import distfp8

    options: dict[str, Any] = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    options |= dict.fromkeys(("fuse_qkv_params", "fuse_wgrad_accumulation"), later_microbatch)
    place: dict[str, Any] = {"dtype": torch.bfloat16, "device": "meta"}
    layer = distfp8.TransformerLayer(*shape[:4], 1e-5, 0.0, 0.0, device="meta", **options).to(**place)
    angles = distfp8.RotaryPositionEmbedding(shape.hidden // shape.heads).to("meta")(shape.length)
    x, dy = (torch.empty(shape.length, shape.batch, shape.hidden, **place) for _ in range(2))
    for parameter in layer.parameters():
        parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
    traffic = Traffic()
    with on_a_gpu((10, 0) if name == "mxfp8" else (9, 0), traffic):
        for is_first in (True, False):
            traffic.kernels.clear()
            layer.zero_grad()
            with traffic:
                with distfp8.autocast(recipe=recipes()[name]):
                    flag = is_first if later_microbatch else None
                    y = layer(x.detach().requires_grad_(), is_first_microbatch=flag, rotary_pos_emb=angles)
                y.backward(dy)
    return traffic.kernels


def measure(shape: Shape = LLAMA) -> list[Row]:
    rows = []
    for name in recipes():
        for later, title in ((False, "whole step"), (True, "later microbatch, into main_grad")):
            kernels = observed(name, later, shape)
            moved = sum(size for _, size in kernels)
            least = sum(size for _, size in least_traffic.steps(least_traffic.NEEDS[name], shape, later))
            sizes = {"GB": f"{moved / 1e9:.2f}", "Fewest GB": f"{least / 1e9:.2f}", "Ratio": moved / least}
            rows.append({"Recipe": name, "Pass": title, "Kernels": len(kernels), **sizes})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", choices=least_traffic.NEEDS, help="list one recipe's kernels and needs")
    name = parser.parse_args().steps
    if name is None:
        print(table(measure()))
        return
    needed = least_traffic.steps(least_traffic.NEEDS[name], LLAMA, False)
    for title, steps in (("Kernel", observed(name, False)), ("Needed", needed)):
        print(table([{title: step, "MB": size / 1e6} for step, size in steps]), end="\n\n")


if __name__ == "__main__":
    main()
