"""metrics.jsonl: whole lines, each step once, and no reason to stop training."""

import collections
import json
import math
from pathlib import Path
from typing import BinaryIO

from distfp8.train.console import complain

METRICS = "metrics.jsonl"
_BACKLOG = 10_000

Record = dict[str, float]


def _length_before(file: BinaryIO, step: int) -> int:
    """The bytes up to the last whole record of an earlier step. A kill can tear the line after it."""
    length = position = 0
    for line in file:
        position += len(line)
        try:
            if line.endswith(b"\n") and json.loads(line)["step"] < step:
                length = position
        except (ValueError, LookupError, TypeError):
            continue
    return length


class MetricsLog:
    """Records wait in memory while the file cannot be written."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / METRICS
        self._backlog: collections.deque[bytes] = collections.deque(maxlen=_BACKLOG)
        self._cut_from: int | None = first_step
        self._has_warned = False

    def _write_backlog(self) -> None:
        if self._cut_from is not None:
            # In place, which needs no room on the disk.
            with open(self._path, "ab+") as old:
                if self._path.is_file():
                    old.seek(0)
                    old.truncate(_length_before(old, self._cut_from))
            self._cut_from = None
        with open(self._path, "ab", buffering=0) as file:
            while self._backlog:
                written = file.write(self._backlog[0])
                if written < len(self._backlog[0]):
                    file.truncate(file.tell() - written)
                    raise OSError(0, "there is no room")
                self._backlog.popleft()

    def add(self, record: Record) -> None:
        # JSON has no NaN or infinity, so they become strings, as in stats.jsonl.
        strict = {key: value if math.isfinite(value) else str(value) for key, value in record.items()}
        self._backlog.append(json.dumps(strict, allow_nan=False).encode() + b"\n")
        try:
            self._write_backlog()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                complain(
                    f"cannot write {self._path}: {error.strerror}; training goes on, and the newest "
                    f"{_BACKLOG:,} records are written once that is possible"
                )
