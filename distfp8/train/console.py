"""Output that cannot end a run: its file may be on a full disk, or its reader gone."""

import contextlib
import sys
from typing import TextIO


def _write(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    with contextlib.suppress(OSError):
        # One write, so that the lines of several ranks do not interleave.
        stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


def say(line: str) -> None:
    _write(sys.stdout, line)


def complain(line: str) -> None:
    _write(sys.stderr, f"distfp8 train: {line}")
