"""Text files as tokens: the bytes of their UTF-8 form with LF line ends, however they were saved."""

import bisect
import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TextIO

import numpy as np

from distfp8.config_files import ConfigError

_BLOCK_CHARACTERS = 2**17
_CONVERT = "convert it to UTF-8, for example with iconv"


class _Block(NamedTuple):
    path: str
    encoding: str
    # From `tell`, so it includes the decoder's state.
    position: int
    checksum: int


def _open(path: str, encoding: str) -> TextIO:
    # Bytes that are not UTF-8 pass through. In UTF-16 or UTF-32 they would mean nothing among the rest.
    return open(path, encoding=encoding, errors="surrogateescape" if "utf-8" in encoding else "replace")


def _tokens(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _doubt(text: str, tokens: bytes, encoding: str) -> str:
    if "\0" in text:
        return f"NUL characters are kept; if this is UTF-16 with no BOM, {_CONVERT}"
    if "utf-8" not in encoding:
        return "damaged characters are U+FFFD" if "\ufffd" in text else ""
    if not text.isascii() and tokens.decode("utf-8", "replace") != text:
        return f"bytes that are not UTF-8 are kept; if this is a legacy encoding, {_CONVERT}"
    return ""


class Text:
    """The files in a row, sliced like an array. One pass finds their blocks, and a slice decodes its own.

    A converted copy would need room on every machine, and someone to remove it after a kill.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._blocks: list[_Block] = []
        self._starts = [0]
        # For each thing that the user should know, the files that it applies to.
        self.notes: dict[str, list[str]] = {}
        for path in paths:
            for note in self._index(path):
                self.notes.setdefault(note, []).append(path)

    def _index(self, path: str) -> list[str]:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with _open(path, encoding) as file:
            position, doubt = 0, ""
            while text := file.read(_BLOCK_CHARACTERS):
                tokens = _tokens(text)
                self._blocks.append(_Block(path, encoding, position, zlib.crc32(tokens)))
                self._starts.append(self._starts[-1] + len(tokens))
                position, doubt = file.tell(), doubt or _doubt(text, tokens, encoding)
            line_ends = "" if file.newlines in (None, "\n") else "line ends are read as LF"
        decoded = {"utf-8": "", "utf-8-sig": "the BOM is left out"}.get(
            encoding, f"decoded from {encoding.upper()}"
        )
        return [note for note in (decoded, line_ends, doubt) if note]

    def _read(self, index: int) -> np.ndarray:
        block = self._blocks[index]
        try:
            with _open(block.path, block.encoding) as file:
                file.seek(block.position)
                tokens = _tokens(file.read(_BLOCK_CHARACTERS))[
                    : self._starts[index + 1] - self._starts[index]
                ]
        except OSError as error:
            raise ConfigError(f"data.path: cannot read {block.path} any more: {error.strerror}") from None
        except UnicodeError:
            tokens = b""
        if zlib.crc32(tokens) != block.checksum:
            raise ConfigError(f"data.path: {block.path} has changed since the run started")
        return np.frombuffer(tokens, np.uint8)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        parts = [np.empty(0, np.uint8)]
        for index in range(bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            first = self._starts[index]
            parts.append(self._read(index)[max(start - first, 0) : stop - first])
        return np.concatenate(parts)
