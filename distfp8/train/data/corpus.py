"""The corpus, and batches that depend only on the seed and the step."""

import functools
import os
import stat
import zlib
from pathlib import Path

import numpy as np

from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config, DataConfig
from distfp8.train.data.text import Notes, is_plain_utf8, map_text

# Scanning a whole corpus could take hours. Ids past this point are checked as batches read them.
_SCANNED_AT_START = 2**26
_STRETCH = 2**14
# Read as text, these would train without complaint on bytes that mean nothing.
_RAW_SUFFIXES = (".bin", ".dat", ".u16", ".u32")
_PACKED_SUFFIXES = (
    ".7z .arrow .bz2 .docx .gz .h5 .idx .npz .parquet .pdf .pkl .pt .safetensors .tar .xz .zip .zst"
)


def _builtin_text() -> np.ndarray:
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text into the validation part.
    parts = (part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    paragraphs = dict.fromkeys(filter(None, parts))
    return np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8)


def _format_of(path: str, chosen: str) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ConfigError(f"data.path: {path} is a folder or a pipe, and each rank needs to read a file")
    with open(path, "rb") as file:
        is_npy = file.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)
    if is_npy and chosen not in ("auto", "npy"):
        raise ConfigError(f"{path} is a .npy array, whose header data.format={chosen} would read as tokens")
    if chosen != "auto":
        return chosen
    suffix = Path(path).suffix.lower()
    if is_npy or suffix == ".npy":
        return "npy"
    if suffix in _RAW_SUFFIXES:
        raise ConfigError(
            f"{path} does not say what it holds: set data.format to uint8, uint16, uint32 or text"
        )
    if suffix in _PACKED_SUFFIXES.split():
        raise ConfigError(f"{path} is not plain text: unpack it, or save its token ids as a .npy array")
    return "text"


def _map_npy(path: str) -> np.ndarray:
    try:
        tokens = np.lib.format.open_memmap(path, mode="r")
    except ValueError:
        raise ConfigError(f"{path} is not a complete .npy array of numbers") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ConfigError(f"{path} must hold a 1-D array of integers, not {tokens.dtype} {tokens.shape}")
    return tokens


def _map_raw(path: str, file_format: str) -> np.ndarray:
    dtype = np.dtype({"uint8": "u1", "uint16": "<u2", "uint32": "<u4"}[file_format])
    size = os.path.getsize(path)
    if size % dtype.itemsize:
        raise ConfigError(f"{path} has {size} bytes, which is not a whole number of {file_format} tokens")
    return np.memmap(path, dtype, mode="r") if size else np.empty(0, dtype)


def load_tokens(data: DataConfig) -> tuple[np.ndarray, Notes]:
    """Files stay on the disk, and are read as they are sliced."""
    if not data.path:
        if data.format not in ("auto", "text"):
            raise ConfigError(f"data.format={data.format} needs a data.path")
        return _builtin_text(), {}
    try:
        formats = [_format_of(path, data.format) for path in data.path]
        if set(formats) == {"text"}:
            if len(data.path) == 1 and is_plain_utf8(data.path[0]):
                return _map_raw(data.path[0], "uint8"), {}
            return map_text(data.path)
        if len(data.path) > 1:
            raise ConfigError("data.path takes several text files, but only one token file")
        return _map_npy(data.path[0]) if formats[0] == "npy" else _map_raw(data.path[0], formats[0]), {}
    except OSError as error:
        raise ConfigError(
            f"data.path: cannot read {error.filename or data.path[0]}: {error.strerror}"
        ) from None


class Corpus:
    """Training windows from the front of the tokens, and validation windows from the held-out end.

    A batch is int64 `[sequences, seq_len + 1]`: one data-parallel rank's rows of the global batch.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        paths = config.data.path
        self.name = f"{len(paths)} files" if len(paths) > 1 else paths[0] if paths else "the built-in text"
        self.tokens, self.notes = load_tokens(config.data)
        self.train_size = len(self.tokens) - int(len(self.tokens) * config.data.val_fraction)
        self._require_a_window("training", self.train_size)
        if config.eval.every:
            self._require_a_window("validation", len(self.tokens) - self.train_size)
        if self.tokens.dtype != np.uint8 or config.model.vocab_size < 256:
            self._check_ids(self.tokens[:_SCANNED_AT_START], 0)
        self._windows = (self.train_size - 1) // config.train.seq_len
        self._epoch, self._order = -1, np.empty(0, np.int64)

    @functools.cached_property
    def fingerprint(self) -> list[int]:
        """The number of tokens, and a checksum of them all or, in a large corpus, of 1,024 stretches."""
        checksum, gap = 0, max(_STRETCH, len(self.tokens) // 1024)
        for start in range(0, len(self.tokens), gap):
            checksum = zlib.crc32(self.tokens[start : start + _STRETCH].astype("<i8").tobytes(), checksum)
        return [len(self.tokens), checksum]

    def _require_a_window(self, part: str, size: int) -> None:
        seq_len = self.config.train.seq_len
        if size <= seq_len:
            way_out = "; raise data.val_fraction or set eval.every=0" if part == "validation" else ""
            raise ConfigError(
                f"the corpus is too short: {size} of the {len(self.tokens)} tokens in {self.name} are for "
                f"{part}, and train.seq_len={seq_len} needs {seq_len + 1}{way_out}"
            )

    def _check_ids(self, tokens: np.ndarray, start: int) -> None:
        vocab_size = self.config.model.vocab_size
        for index in (int(tokens.argmax()), int(tokens.argmin())):
            if not 0 <= int(tokens[index]) < vocab_size:
                raise ConfigError(
                    f"token id {tokens[index]} at position {start + index} of {self.name} is outside the "
                    f"vocabulary (model.vocab_size={vocab_size})"
                )

    def _rows(self, batch: int, dp_rank: int, dp_size: int) -> range:
        share = self.config.train.global_batch_size // dp_size
        first = (batch * dp_size + dp_rank) * share
        return range(first, first + share)

    def _read(self, starts: list[int]) -> np.ndarray:
        windows = [np.asarray(self.tokens[start : start + self.config.train.seq_len + 1]) for start in starts]
        for window, start in zip(windows, starts, strict=True):
            self._check_ids(window, start)
        return np.stack(windows).astype(np.int64)

    def _shuffled_window(self, sample: int) -> int:
        epoch, index = divmod(sample, self._windows)
        if epoch != self._epoch:
            generator = np.random.default_rng([self.config.train.seed, epoch])
            self._epoch, self._order = epoch, generator.permutation(self._windows)
        return int(self._order[index])

    def train_batch(self, step: int, dp_rank: int = 0, dp_size: int = 1) -> np.ndarray:
        """Each epoch visits every window once, in its own order."""
        rows = self._rows(step, dp_rank, dp_size)
        return self._read([self._shuffled_window(row) * self.config.train.seq_len for row in rows])

    def val_batch(self, index: int, dp_rank: int = 0, dp_size: int = 1) -> np.ndarray:
        """The windows of all `eval.batches` batches are spread evenly over the held-out tokens."""
        gaps = max(1, self.config.eval.batches * self.config.train.global_batch_size - 1)
        room = len(self.tokens) - self.train_size - self.config.train.seq_len - 1
        return self._read(
            [self.train_size + row * room // gaps for row in self._rows(index, dp_rank, dp_size)]
        )
