"""Writes tensors to files that `torch.load(weights_only=True)` reads."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distfp8.debug.rules import Dump
from distfp8.debug.sighting import Fp8Copy, Sighting

_UNSAFE = re.compile(r'[\s/\\:*?"<>|.\x00-\x1f]')


def _own_copy(tensor: Tensor) -> Tensor:
    # torch.save would write the whole storage of a view.
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _plain(copy: Fp8Copy, shape: torch.Size) -> dict[str, Any]:
    data, scale_inv, block = copy.matrix
    return {
        "data": _own_copy(data).view(shape),
        "scale_inv": _own_copy(scale_inv),
        "block_shape": tuple(block),
    }


def write_dump(folder: Path, seen: Sighting, dump: Dump) -> None:
    content: dict[str, Any] = {}
    if dump.high_precision:
        content["high_precision"] = _own_copy(seen.tensor)
    first = seen.rowwise or seen.columnwise
    if dump.quantized and first is not None:
        content["quantized"] = _plain(first, seen.tensor.shape)
        if seen.columnwise is not None and seen.columnwise.matrix is not first.matrix:
            content["quantized_columnwise"] = _plain(seen.columnwise, seen.tensor.shape)
    if not content:
        return
    stem = _UNSAFE.sub("_", f"{seen.layer}_{seen.name}")
    path = folder / f"iter_{seen.step:06d}" / f"{stem}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        # The plain name is the last microbatch's. Earlier ones are numbered from 0.
        numbered = (path.with_name(f"{stem}.{index}.pt") for index in itertools.count())
        path.rename(next(free for free in numbered if not free.exists()))
    torch.save(content, path)
