"""Writes tensors to files that `torch.load(weights_only=True)` reads."""

import glob
import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distfp8.config_files import printable
from distfp8.debug import world
from distfp8.debug.observed_tensor import ObservedTensor
from distfp8_kernels import QuantizedMatrix

# What can be dumped of a tensor, by its key in the config.
DUMP_FORMS = HIGH_PRECISION, QUANTIZED = "high_precision_tensor", "quantized_tensor"
_UNSAFE = re.compile(r'[\s/\\:*?"<>|.]')
_MAX_STEM_BYTES = 200


def _own_copy(tensor: Tensor) -> Tensor:
    # torch.save would write the whole storage of a view.
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _plain(copy: QuantizedMatrix, shape: torch.Size) -> dict[str, Any]:
    return {
        "data": _own_copy(copy.data).view(shape),
        "scale_inv": _own_copy(copy.scale_inv),
        "block_shape": tuple(copy.block),
    }


def _content(observed: ObservedTensor, forms: set[str]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    if HIGH_PRECISION in forms:
        content["high_precision"] = _own_copy(observed.tensor)
    first, second = observed.copy(columnwise=False), observed.columnwise
    if QUANTIZED in forms and isinstance(first, QuantizedMatrix):
        content["quantized"] = _plain(first, observed.tensor.shape)
    if QUANTIZED in forms and isinstance(second, QuantizedMatrix) and second is not first:
        content["quantized_columnwise"] = _plain(second, observed.tensor.shape)
    return content


def _save(content: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        # Half a file is of no use, and the next checkpoint needs the room.
        path.unlink(missing_ok=True)
        # torch's writer covers a failed write with an error of its own.
        raise next((e for e in (error, error.__context__) if isinstance(e, OSError)), error) from None


class DumpWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._written: Counter[Path] = Counter()
        self._owners: dict[str, tuple[str, str]] = {}

    def end_step(self) -> None:
        self._written.clear()

    def _stem(self, observed: ObservedTensor) -> str:
        """A file name that stays in its folder, and that no other tensor has."""
        owner = observed.logged_name, observed.name
        stem = _UNSAFE.sub("_", printable("_".join(owner)))
        # Some file systems ignore case.
        if len(stem.encode()) <= _MAX_STEM_BYTES and self._owners.setdefault(stem.lower(), owner) == owner:
            return stem
        digest = hashlib.sha256(ascii(owner).encode()).hexdigest()[:12]
        return f"{stem.encode()[:_MAX_STEM_BYTES].decode(errors='ignore')}-{digest}"

    def write(self, observed: ObservedTensor, forms: set[str]) -> None:
        content = _content(observed, forms)
        if not content:
            return
        stem = self._stem(observed)
        path = self.folder / f"rank_{world.global_rank()}" / f"iter_{observed.step:06d}" / f"{stem}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        # The plain name is the last microbatch's. Earlier ones are numbered from 0.
        if earlier := self._written[path]:
            path.replace(path.with_name(f"{stem}.{earlier - 1}.pt"))
        else:
            for of_another_run in path.parent.glob(f"{glob.escape(stem)}.*.pt"):
                of_another_run.unlink()
        self._written[path] += 1
        _save(content, path)
