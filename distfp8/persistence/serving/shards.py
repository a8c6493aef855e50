"""Safetensors files of bounded size, and their index."""

import json
from pathlib import Path

from torch import Tensor

SHARD_BYTES = 2**29


class Shards:
    """Holds the tensors of one file at a time."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._held: dict[str, Tensor] = {}
        self._held_bytes = self._total_bytes = self._files = 0
        self._file_of: dict[str, int] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go into one file. They must be contiguous, on the CPU, and share no memory with others."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + size > self._limit:
            self._flush()
        for key, tensor in tensors.items():
            if key in self._file_of:
                raise ValueError(f"two tensors have the key {key}")
            self._held[key], self._file_of[key] = tensor, self._files
        self._held_bytes += size
        self._total_bytes += size

    def _flush(self) -> None:
        from safetensors.torch import save_file

        save_file(self._held, self._folder / f"{self._files}.shard", metadata={"format": "pt"})
        self._held, self._held_bytes, self._files = {}, 0, self._files + 1

    def close(self) -> None:
        """The files get their names only now, because each has the number of files in it."""
        if not self._file_of:
            raise ValueError("there are no tensors to write")
        self._flush()
        count = self._files
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        for number, name in enumerate(names if count > 1 else ["model.safetensors"]):
            (self._folder / f"{number}.shard").rename(self._folder / name)
        if count > 1:
            weight_map = {key: names[number] for key, number in self._file_of.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
