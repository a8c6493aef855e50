"""Holds the GPU benchmarks' rows against the project's targets."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from harness.timing import Row, cell

# Those that Hopper runs natively.
RECIPES = ("delayed", "current", "rowwise", "rowwise, bf16 wgrad", "blockwise")
BREAK_EVEN = ("delayed", "current", "blockwise", "rowwise")
ROOFLINE_TARGET, LAYER_TARGET, BANDWIDTH_TARGET = 0.95, 1.4, 0.85
EXPERT_TARGETS = {"against bf16 grouped_mm": ("speed-up", 1.4), "fprop, TFLOP/s": ("fprop TFLOP/s", 1200)}
SIZE = "tokens = in = out"


def _known(value: Any) -> bool:
    return value is not None and not math.isnan(value)


def _at_least(target: str, value: Any, goal: float, note: str = "", complete: bool = True) -> Row:
    """With rows missing, the worst of the others can miss a target but not meet it."""
    target = f"{target}: {goal:.2f}"
    if not _known(value):
        return {"target": target, "measured": "not measured", "met": "-"}
    met = "no" if value < goal else "yes" if complete else "incomplete"
    return {"target": target, "measured": f"{value:.3f}{note}", "met": met}


def _worst(target: str, rows: Sequence[Row], key: str, goal: float, labels: list[str], complete: bool) -> Row:
    known = [row for row in rows if _known(row[key])]
    if not known:
        return _at_least(target, None, goal)
    worst, good = min(known, key=lambda row: row[key]), sum(row[key] >= goal for row in known)
    note = f" at worst ({', '.join(worst[label] for label in labels)}); {good} of {len(rows)} reach it"
    return _at_least(target, worst[key], goal, note, complete and len(known) == len(rows))


def break_even(rows: Sequence[Row], name: str) -> str:
    """The smallest size from which FP8 is at least as fast at every size that was tried."""
    if not rows or not all(_known(row[name]) for row in rows):
        return "not measured"
    slower = max((row[SIZE] for row in rows if row[name] < 1), default=0)
    faster = [row[SIZE] for row in rows if row[SIZE] > slower]
    return str(min(faster)) if faster else f"not up to {slower}"


def _facts(layers: dict[str, Row], sizes: Sequence[Row]) -> Iterator[tuple[str, str]]:
    names = ["delayed", "PyTorch bf16", "PyTorch bf16, compiled", "torchao tensorwise, compiled"]
    peaks = {name: layers.get(name, {}).get("peak MiB") for name in names}
    yield (
        "A layer's peak memory, MiB",
        "; ".join(
            f"{name}: {cell(peak) if _known(peak) else 'not measured'}" for name, peak in peaks.items()
        ),
    )
    for mode in ("eager", "CUDA graph"):
        rows = [row for row in sizes if row["mode"] == mode]
        yield (
            f"Breaks even at, {mode}",
            "; ".join(f"{name}: {break_even(rows, name)}" for name in BREAK_EVEN),
        )


def summary(benchmarks: dict[str, Row], has_torchao: bool) -> list[Row]:
    def rows(name: str) -> list[Row]:
        return benchmarks.get(name, {}).get("rows", [])

    def complete(name: str) -> bool:
        return not benchmarks.get(name, {}).get("problem")

    together = {
        (row["recipe"], row["main_grad"]): row for row in rows("linears") if row["layer"] == "together"
    }
    table = []
    for name, main_grad in itertools.product(RECIPES, (False, True)):
        row = together.get((name, main_grad), {})
        target = f"The four linears against their roofline, {name}{', main_grad' * main_grad}"
        note = f" ({cell(row.get('speed-up'))} times bf16's speed)"
        table.append(_at_least(target, row.get("of roofline"), ROOFLINE_TARGET, note))
    layers = {row["layer"]: row for row in rows("whole_layer")}
    for name in ("delayed", "delayed, main_grad"):
        speedup = layers.get(name, {}).get("speed-up")
        table.append(_at_least(f"A layer against compiled bf16, {name}", speedup, LAYER_TARGET))
    kernels = [
        row
        for row in rows("casts")
        if "of a copy" in row and re.search("cast|amax|transpose|Norm|GLU|GELU", row["kernel"])
    ]
    target, labels = "Cast, norm and activation kernels against a copy", ["kernel", "bf16 input"]
    table.append(_worst(target, kernels, "of a copy", BANDWIDTH_TARGET, labels, complete("casts")))
    in_blocks = [row for row in rows("experts") if row["recipe"] == "blockwise"]
    for name, (key, goal) in EXPERT_TARGETS.items():
        table.append(
            _worst(f"Experts in blocks, {name}", in_blocks, key, goal, ["model"], complete("experts"))
        )
    for casts, what in ((False, "update"), (True, "step with its FP8 weights")):
        ours = [row for row in rows("optimizer") if row["ours"] and row["casts weights"] == casts]
        target = f"AdamW's {what} against torch's fused AdamW"
        table.append(_worst(target, ours, "speed-up", 1, ["optimizer"], complete("optimizer")))
    target, labels = "Against compiled torchao, at every shape", ["recipe", "tokens x in x out"]
    table.append(
        _worst(target, rows("against_torchao"), "over torchao", 1, labels, complete("against_torchao"))
    )
    if not has_torchao:
        table[-1]["measured"] = "not measured: torchao is not importable"
    return table + [{"target": a, "measured": b, "met": ""} for a, b in _facts(layers, rows("break_even"))]
