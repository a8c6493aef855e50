"""Text files as tokens: the bytes of their UTF-8 form with LF line ends, however they were saved."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from distfp8.config_files import ConfigError

# For each way in which the tokens differ from a file's bytes, the files that it applies to.
Notes = dict[str, list[str]]

_BLOCK_CHARACTERS = 2**17


def _utf8_blocks(path: str, notes: Notes) -> Iterator[bytes]:
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        # Bytes that are not UTF-8 pass through. In UTF-16 or UTF-32 they would mean nothing among the rest.
        errors = "surrogateescape" if "utf-8" in encoding else "replace"
        with open(path, encoding=encoding, errors=errors) as file:
            while text := file.read(_BLOCK_CHARACTERS):
                yield text.encode("utf-8", "surrogateescape")
            line_ends = file.newlines
    except OSError as error:
        raise ConfigError(f"data.path: cannot read {path}: {error.strerror}") from None
    if encoding != "utf-8":
        note = "the BOM is left out" if encoding == "utf-8-sig" else f"decoded from {encoding.upper()}"
        notes.setdefault(note, []).append(path)
    if line_ends not in (None, "\n"):
        notes.setdefault("line ends are read as LF", []).append(path)


def is_plain_utf8(path: str) -> bool:
    """Whether the file's bytes are already its tokens, so that it needs no copy."""
    with open(path, "rb") as raw:
        return all(block == raw.read(len(block)) for block in _utf8_blocks(path, {})) and not raw.read(1)


def map_copy(blocks: Iterable[bytes], dtype: type[np.integer]) -> np.ndarray:
    """The blocks in a row, mapped from a file. That has no name, so even a kill leaves nothing."""
    # /tmp is often held in memory.
    folder = os.environ.get("TMPDIR") or "/var/tmp"
    folder = folder if os.access(folder, os.W_OK) else tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as copy:
            copy.writelines(blocks)
            copy.flush()
            return np.memmap(copy, dtype, mode="r") if copy.tell() else np.empty(0, dtype)
    except OSError as error:
        raise ConfigError(
            f"data.path: cannot write a converted copy of the text to {folder}: {error.strerror}; set TMPDIR "
            "to a folder with room"
        ) from None


def map_text(paths: Sequence[str]) -> tuple[np.ndarray, Notes]:
    notes: Notes = {}
    return map_copy((block for path in paths for block in _utf8_blocks(path, notes)), np.uint8), notes
