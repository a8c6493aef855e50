"""Writes tensors to files that `torch.load(weights_only=True)` reads."""

import glob
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distfp8.debug.rules import Dump
from distfp8.debug.sighting import Sighting
from distfp8_kernels import Fp8Matrix

_UNSAFE = re.compile(r'[\s/\\:*?"<>|.\x00-\x1f]')


def _own_copy(tensor: Tensor) -> Tensor:
    # torch.save would write the whole storage of a view.
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _plain(copy: Fp8Matrix, shape: torch.Size) -> dict[str, Any]:
    data, scale_inv, block = copy
    return {
        "data": _own_copy(data).view(shape),
        "scale_inv": _own_copy(scale_inv),
        "block_shape": tuple(block),
    }


def _content(seen: Sighting, dump: Dump) -> dict[str, Any]:
    content: dict[str, Any] = {}
    if dump.high_precision:
        content["high_precision"] = _own_copy(seen.tensor)
    first, second = seen.copy(columnwise=False), seen.columnwise
    if dump.quantized and isinstance(first, Fp8Matrix):
        content["quantized"] = _plain(first, seen.tensor.shape)
    if dump.quantized and isinstance(second, Fp8Matrix) and second is not first:
        content["quantized_columnwise"] = _plain(second, seen.tensor.shape)
    return content


class DumpWriter:
    """Writes one step's dumps."""

    def __init__(self) -> None:
        self._written: Counter[Path] = Counter()

    def write(self, folder: Path, seen: Sighting, dump: Dump) -> None:
        content = _content(seen, dump)
        if not content:
            return
        stem = _UNSAFE.sub("_", f"{seen.layer}_{seen.name}")
        path = folder / f"iter_{seen.step:06d}" / f"{stem}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        # The plain name is the last microbatch's. Earlier ones are numbered from 0.
        if earlier := self._written[path]:
            path.replace(path.with_name(f"{stem}.{earlier - 1}.pt"))
        else:
            for of_another_run in path.parent.glob(f"{glob.escape(stem)}.*.pt"):
                of_another_run.unlink()
        self._written[path] += 1
        torch.save(content, path)
