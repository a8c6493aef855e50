"""The folder of a checkpoint, and the file that says what is in it."""

import json
import math
import os
import re
import shutil
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.persistence.errors import CheckpointError
from distfp8.persistence.values import JSON, bytes_of, dtype_of, from_json

MANIFEST = "manifest.jsonl"
_FORMAT, _VERSION = "distfp8 checkpoint", 1
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


class Chunk(NamedTuple):
    """A block of a tensor, at byte `start` of the file that `rank` wrote."""

    offsets: list[int]
    sizes: list[int]
    rank: int
    start: int
    crc32: int


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.uint8 if self.dtype == JSON else dtype_of(self.dtype)


def new_data_folder(folder: Path) -> Path:
    return folder / f"data-{uuid.uuid4().hex[:16]}"


def data_file(data: Path, rank: int) -> Path:
    return data / f"rank-{rank}.bin"


def of_rank(rank: int, name: str) -> str:
    """The entry that holds one rank's own version of `name`."""
    return f"ranks/{rank}/{name}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass
class Manifest:
    data: Path
    file_sizes: list[int]
    entries: dict[str, Entry]
    # For a name that ranks disagreed on: whose version each rank had, or None if it had none.
    by_rank: dict[str, list[int | None]]

    def commit(self) -> None:
        """The one rename in here is the moment at which the new checkpoint replaces the old."""
        entries = {
            name: entry._asdict() | {"chunks": [chunk._asdict() for chunk in entry.chunks]}
            for name, entry in self.entries.items()
        }
        fields = {"data": self.data.name, "file_sizes": self.file_sizes, "by_rank": self.by_rank}
        body = json.dumps(fields | {"entries": entries}, separators=(",", ":")).encode() + b"\n"
        header = json.dumps({"format": _FORMAT, "version": _VERSION, "crc32": zlib.crc32(body)})
        with open(self.data / MANIFEST, "wb") as file:
            file.write(header.encode() + b"\n" + body)
            file.flush()
            os.fsync(file.fileno())
        for folder in (self.data, *self.data.parents[:2]):
            if os.access(folder, os.R_OK):
                _sync(folder)
        os.replace(self.data / MANIFEST, self.data.parent / MANIFEST)

    def remove_older_data(self) -> None:
        """That of the checkpoint before, and of saves that were killed."""
        _sync(self.data.parent)
        for other in self.data.parent.iterdir():
            if other != self.data and _DATA_FOLDER.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

    def _file_name(self, rank: int) -> Path:
        return data_file(Path(self.data.name), rank)

    def check_file(self, rank: int) -> None:
        try:
            size = data_file(self.data, rank).stat().st_size
        except FileNotFoundError:
            raise CheckpointError(f"it is damaged: {self._file_name(rank)} is missing") from None
        if size != self.file_sizes[rank]:
            raise CheckpointError(
                f"it is damaged: {self._file_name(rank)} has {size} bytes, not {self.file_sizes[rank]}"
            )

    def read_chunk(self, name: str, chunk: Chunk) -> Tensor:
        tensor = torch.empty(chunk.sizes, dtype=self.entries[name].torch_dtype, device="cpu")
        content = bytes_of(tensor)
        with open(data_file(self.data, chunk.rank), "rb") as file:
            file.seek(chunk.start)
            size = file.readinto(content)
        if size != len(content) or zlib.crc32(content) != chunk.crc32:
            raise CheckpointError(
                f"it is damaged: {name} in {self._file_name(chunk.rank)} does not match its checksum"
            )
        return tensor

    def read_whole(self, name: str) -> Any:
        """An entry that is never split: plain data, or a layer's scales."""
        (chunk,) = self.entries[name].chunks
        self.check_file(chunk.rank)
        tensor = self.read_chunk(name, chunk)
        return from_json(tensor) if self.entries[name].dtype == JSON else tensor

    def versions(self, name: str) -> list[str]:
        """The entries that hold `name`: none, the one of all ranks, or several, the lowest rank's first."""
        if name in self.by_rank:
            return [of_rank(rank, name) for rank in dict.fromkeys(self.by_rank[name]) if rank is not None]
        return [name] if name in self.entries else []


def _is_sound(entry: Entry, file_sizes: list[int]) -> bool:
    for chunk in entry.chunks:
        sides = zip(chunk.offsets, chunk.sizes, entry.shape, strict=True)
        if not all(0 <= offset < offset + size <= whole for offset, size, whole in sides):
            return False
        end = chunk.start + math.prod(chunk.sizes) * entry.torch_dtype.itemsize
        if chunk.rank not in range(len(file_sizes)) or not 0 <= chunk.start < end <= file_sizes[chunk.rank]:
            return False
    return sum(math.prod(chunk.sizes) for chunk in entry.chunks) == math.prod(entry.shape)


def _parse(folder: Path, content: bytes) -> Manifest:
    first, _, body = content.partition(b"\n")
    header = json.loads(first)
    if header["format"] != _FORMAT or header["version"] < 1:
        raise ValueError("its header is wrong")
    if header["version"] > _VERSION:
        raise CheckpointError(
            f"it has format version {header['version']}, and this distfp8 reads up to {_VERSION}: "
            "upgrade distfp8"
        )
    if zlib.crc32(body) != header["crc32"]:
        raise ValueError("it does not match its checksum")
    fields = json.loads(body)
    if not _DATA_FOLDER.fullmatch(fields["data"]):
        raise ValueError("it names no data folder")
    entries = {
        name: Entry(entry["dtype"], tuple(entry["shape"]), [Chunk(**chunk) for chunk in entry["chunks"]])
        for name, entry in fields["entries"].items()
    }
    for name, entry in entries.items():
        if not _is_sound(entry, fields["file_sizes"]):
            raise ValueError(f"the chunks of {name} do not make up the tensor")
    return Manifest(folder / fields["data"], fields["file_sizes"], entries, fields["by_rank"])


def is_complete(folder: Path) -> bool:
    """Whether a save to `folder` has ever finished."""
    return (folder / MANIFEST).exists()


def is_unfinished(folder: Path) -> bool:
    """Whether it holds nothing but what a save that was killed leaves."""
    return folder.is_dir() and all(_DATA_FOLDER.fullmatch(entry.name) for entry in folder.iterdir())


def remove(folder: Path) -> None:
    """The manifest goes first, so that a kill leaves nothing that looks like a checkpoint."""
    if folder.is_symlink():
        folder.unlink()  # What it points to may be another run's.
        return
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder)


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise CheckpointError("it is a file, not a folder" if folder.exists() else "there is no such folder")
    try:
        return _parse(folder, (folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise CheckpointError(
            f"{MANIFEST} is missing: this is not a distfp8 checkpoint, or its first save did not finish"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"it is damaged: {MANIFEST} cannot be read ({error})") from None
