"""Results as rows, and as text."""

import contextlib
import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"model name\s*: (.*)", text)
    return (found[1] if found else platform.machine()) + " with AVX-512 BF16" * ("avx512_bf16" in text)


def machine(device: str) -> Row:
    row: Row = {"GPU": torch.cuda.get_device_name()} if device == "cuda" else {}
    row |= {"CPU": _processor(), "cores": os.cpu_count(), "python": platform.python_version()}
    row["torch"] = torch.__version__
    for package in ("triton", "torchao"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            row[package] = importlib.metadata.version(package)
    return row


def cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".removesuffix(".")
    return f"{value:,}" if type(value) is int and value >= 10**4 else str(value)


def table(rows: Sequence[Row]) -> str:
    """Markdown, with a column for each key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
