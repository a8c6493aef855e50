"""How a training step's time, memory, Python calls and collectives grow from 8 to 80 layers, on two ranks.

The layers are tiny, so that the host's work shows. Each depth has processes of its own.
"""

import cProfile
import gc
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

import distfp8
from baselines.plain_llama import Shape, our_layer, rope
from distfp8 import debug
from distributed.two_ranks import on_two_ranks
from distributed.wire import Wire
from harness.timing import Row, machine, table

DEPTHS, SHAPE, LENGTH = (8, 24, 80), Shape(32, 64, 2, 2), 16
RECIPE = distfp8.recipe.DelayedScaling()
LAYOUTS = ("TP=2 with SP", "FSDP2 with the FP8 gather")
_LOGGED = {"enabled": True, "tensors": ["activation", "weight", "gradient"]}
STATISTICS = {
    "enabled": True,
    "layers": {"layer_types": ["all"]},
    "transformer_engine": {
        "LogTensorStats": {**_LOGGED, "stats": ["min", "max", "std"]},
        "LogFp8TensorStats": {**_LOGGED, "stats": ["underflows%", "mse"]},
    },
}


class Census(Wire):
    """Also finds the peak of the memory that the operations under it allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.bytes_now = self.peak = 0

    def _freed(self, key: int) -> None:
        self.bytes_now -= self.live.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if DTensor in types or func.is_view or func._schema.is_mutable or "c10d" in func.namespace:
            return result
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.bytes_now += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage))
        self.peak = max(self.peak, self.bytes_now)
        return result


class Stack(torch.nn.Module):
    def __init__(self, depth: int, **options: Any) -> None:
        super().__init__()
        layers = (our_layer(SHAPE, name=f"layers.{n}", fuse_qkv_params=True, **options) for n in range(depth))
        self.layers, self.angles = torch.nn.ModuleList(layers), rope(SHAPE, LENGTH)[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles)
        return x


def training_step(layout: str, depth: int) -> Callable[[], None]:
    world, is_tp = dist.group.WORLD, layout == LAYOUTS[0]
    if is_tp:
        model = Stack(depth, tp_group=world, set_parallel_mode=True, sequence_parallel=True)
    else:
        model = Stack(depth, fp8_all_gather=True)
        for module in (*model.layers, model):
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(LENGTH // 2 if is_tp else LENGTH, 2, SHAPE.hidden)

    def step() -> None:
        with distfp8.autocast(recipe=RECIPE, amax_reduction_group=world):
            y = model(x)
        y.square().sum().backward()
        if is_tp:
            distfp8.reduce_sequence_parallel_grads(model, world)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _costs(step: Callable[[], None], rounds: int, census: Wire) -> tuple[float, int]:
    gc.collect()  # Or the finalizers of earlier models might be counted.
    step()
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    with cProfile.Profile() as profile:
        step()
    with census:
        step()
    # pstats keeps only one of the functions that share a name and a line, as all named tuples' do.
    return min(seconds), sum(entry.callcount for entry in profile.getstats())


def costs(layout: str, depth: int, rounds: int) -> Row:
    """On each rank: of a plain step, and under TP also of one that logs statistics of all layers."""
    step, plain, logged = training_step(layout, depth), Census(), Wire()
    seconds, calls = _costs(step, rounds, plain)
    row = {"layout": layout, "layers": depth, "ms": seconds * 1e3, "calls": calls, "KiB": plain.peak / 1024}
    row["delayed-scaling collectives"] = sum(each.is_max for each in plain.sent)
    if layout != LAYOUTS[0]:
        return row

    def logged_step() -> None:
        step()
        debug.step()

    with tempfile.TemporaryDirectory() as folder:
        debug.initialize({"growth": STATISTICS}, log_dir=folder)
        try:
            seconds, calls = _costs(logged_step, 1 + rounds // 3, logged)
        finally:
            debug.end_debug()
    added = len(logged.sent) - len(plain.sent)
    return row | {"logging ms": seconds * 1e3, "logging calls": calls, "statistics collectives": added}


def _with_growth(row: Row, first: Row) -> Row:
    def shown(key: str) -> str:
        growth = row[key] / row["layers"] / (first[key] / first["layers"])
        return f"{row[key]:,.0f} ({growth:.2f})"

    return row | {key: shown(key) for key in row if key.split()[-1] in ("ms", "calls", "KiB")}


def main() -> None:
    rows = []
    for layout in LAYOUTS:
        found = [on_two_ranks(costs, layout, depth, 4) for depth in DEPTHS]
        rows += [_with_growth(row, found[0]) for row in found]
    note = (
        f"A step of SGD under delayed scaling on two ranks: hidden size {SHAPE.hidden}, {2 * LENGTH} tokens. "
        "Time is the best of a few steps, calls are Python's, and KiB is the peak of the tensors that a step "
        f"makes. In brackets is the cost for each layer against that at {DEPTHS[0]} layers: 1 is linear."
    )
    print(table([machine("cpu")]), note, table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
