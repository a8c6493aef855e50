"""Training steps on two ranks, under TP with SP and under FSDP2: plain PyTorch in bf16, and ours.

communication.py calls `measure` on loopback, and starts this module on each side of a slow link.
"""

import contextlib
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel

import distfp8
from baselines.plain_llama import PlainLayer, Shape, our_layer, rope
from distfp8.bench.linears import RECIPES
from distributed.two_ranks import TIMEOUT
from distributed.wire import Wire, transmitted
from harness.timing import Row, race

Step = Callable[[], None]

LINK, RATES = "veth-bench", {"1 Gbit/s": "1gbit", "100 Mbit/s": "100mbit"}
# The layer's shape, and the sequences and their length for both ranks together.
SIZES = {"full": (Shape(512, 1792, 8, 2), 4, 256), "toy": (Shape(128, 256, 2, 2), 2, 64)}
TP_OPTIONS = {
    "delayed": {},
    "delayed, pipelined": {"pipelined": True},
    "delayed, FP8 reduce-scatter": {"fp8_reduce_scatter": True},
    "delayed, both": {"pipelined": True, "fp8_reduce_scatter": True},
}


def bf16_matmul_cost() -> float:
    """Its time against that of fp32."""
    x = torch.randn(512, 512)
    half = x.bfloat16()
    seconds = race({"bf16": lambda: half @ half, "fp32": lambda: x @ x}, "cpu", 1, 5)
    return seconds["bf16"] / seconds["fp32"]


def _multiply_bf16_in_fp32() -> torch.library.Library:
    """Lasts as long as the result. Our reference multiplies in fp32 too."""

    def mm(a: Tensor, b: Tensor) -> Tensor:
        dtype = torch.promote_types(a.dtype, torch.float32)
        return torch.mm(a.to(dtype), b.to(dtype), out=a.new_empty(0, dtype=dtype)).to(a.dtype)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", mm, "CPU")
    return library


def _step(model: nn.Module, forward: Callable[[Tensor], Tensor], shape: tuple[int, ...], *then: Step) -> Step:
    x, dy = torch.randn(2, *shape, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        forward(x.detach().requires_grad_()).backward(dy)
        for finish in (*then, optimizer.step, optimizer.zero_grad):
            finish()

    return step


def _dtensor_tp(mesh: DeviceMesh, shape: Shape, batch: int, length: int) -> Step:
    """As in torchtitan, one gather after each norm serves all the linears that follow."""
    model, cos_and_sin = PlainLayer(shape).bfloat16(), rope(shape, length)[1]
    gather = {"output_layouts": Shard(1), "desired_output_layouts": Replicate(), "use_local_output": False}
    plans: list[dict[str, Any]] = [
        {name: parallel.SequenceParallel() for name in ("norm", "mlp.norm")},
        {name: parallel.PrepareModuleOutput(**gather) for name in ("norm", "mlp.norm")},
        {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "mlp.gate", "mlp.up")},
        {name: parallel.RowwiseParallel(output_layouts=Shard(1)) for name in ("proj", "mlp.down")},
    ]
    for plan in plans:
        parallel.parallelize_module(model, mesh, plan)
    return _step(model, lambda x: model(x, *cos_and_sin), (batch, length // 2, shape.hidden))


def _our_tp(mesh: DeviceMesh, shape: Shape, batch: int, length: int, options: Row | None) -> Step:
    """With `options` None, FP8 is off."""
    sharding = {"tp_group": mesh.get_group(), "set_parallel_mode": True, "sequence_parallel": True}
    model = our_layer(shape, fuse_qkv_params=True, params_dtype=torch.bfloat16, **sharding)
    if options:
        distfp8.set_tp_communication(model, **options)
    angles = rope(shape, length)[0]

    def forward(x: Tensor) -> Tensor:
        with distfp8.autocast(options is not None, recipe=RECIPES["delayed"]):
            return model(x, rotary_pos_emb=angles)

    local = (length // 2, batch, shape.hidden)
    return _step(model, forward, local, lambda: distfp8.reduce_sequence_parallel_grads(model))


def _fsdp(mesh: DeviceMesh, shape: Shape, batch: int, length: int, recipe_name: str | None) -> Step:
    model, cos_and_sin = PlainLayer(shape), rope(shape, length)[1]
    if recipe_name:
        distfp8.convert(model, RECIPES[recipe_name], fp8_all_gather=True)
    # From torch 2.15, gradients are summed in fp32 unless `reduce_dtype` is given.
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    # Like any layer but a model's root, it is gathered again for backward.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    return _step(model, lambda x: model(x, *cos_and_sin), (batch // 2, length, shape.hidden))


def contenders(size: str) -> dict[str, Step]:
    """Each layout's baseline comes first."""
    sizes = (init_device_mesh("cpu", (2,)), *SIZES[size])
    return {
        "TP: PyTorch DTensor, bf16": _dtensor_tp(*sizes),
        "TP: distfp8, bf16": _our_tp(*sizes, None),
        **{f"TP: {name}": _our_tp(*sizes, options) for name, options in TP_OPTIONS.items()},
        "FSDP2: PyTorch, bf16": _fsdp(*sizes, None),
        **{f"FSDP2: {name}, FP8 gather": _fsdp(*sizes, name) for name in ("current", "rowwise")},
    }


def _bytes(step: Step, interface: str) -> Row:
    def counter() -> int:
        dist.barrier()
        value = transmitted(interface)
        dist.barrier()
        return value

    before = counter()
    with Wire() as wire:
        step()
    # On loopback, both ranks send through one interface.
    seen = (counter() - before) / (2 if interface == "lo" else 1)
    # gloo runs a reduce-scatter as an all-reduce, which sends twice as much.
    return {"counted": wire.bytes(), "gloo": wire.bytes() + wire.bytes("reduce-scatter"), "interface": seen}


def measure(size: str, interface: str) -> Row:
    """On each rank: each contender's bytes, and its seconds a step at each rate."""
    cost = torch.tensor(bf16_matmul_cost())
    dist.broadcast(cost, 0)
    with contextlib.ExitStack() as cleanup:
        if cost > 1:
            cleanup.callback(_multiply_bf16_in_fp32()._destroy)
        steps, seconds = contenders(size), {}
        for step in steps.values():
            step()
        found = {name: _bytes(step, interface) for name, step in steps.items()}
        for name, rate in (RATES if interface == LINK else {"loopback": None}).items():
            if rate:
                limit = f"tc qdisc replace dev {LINK} root tbf rate {rate} burst 64kb limit 8mb"
                subprocess.run(limit.split(), check=True)
            rounds = 1 if size == "toy" else 3 if rate == "100mbit" else 5
            seconds[name] = race(steps, "cpu", 1, rounds)
    return {"bf16 matmul": cost.item(), "bytes": found, "seconds": seconds}


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    torch.manual_seed(0)
    result = measure(sys.argv[1], LINK)
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
