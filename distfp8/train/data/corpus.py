"""The corpus, and batches that depend only on the seed and the step."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config
from distfp8.train.data.files import Tokens, load_tokens
from distfp8.train.data.tokenizer import load_tokenizer

# Scanning a whole corpus could take hours. Ids past this point are checked as batches read them.
_SCANNED_AT_START = 2**26
_SCANNED_AT_ONCE = 2**20
_STRETCH = 2**14


def _name_of(paths: Sequence[str]) -> str:
    return f"{len(paths)} files" if len(paths) > 1 else paths[0] if paths else "the built-in text"


def fingerprint_of(tokens: Tokens) -> list[int]:
    """The number of tokens, and a checksum of them all or, in a large corpus, of 1,024 stretches."""
    checksum, gap = 0, max(_STRETCH, len(tokens) // 1024)
    for start in range(0, len(tokens), gap):
        checksum = zlib.crc32(tokens[start : start + _STRETCH].astype("<i8").tobytes(), checksum)
    return [len(tokens), checksum]


class Corpus:
    """Training windows from the front of the tokens, and validation windows from their end or `val_path`.

    A batch is int64 `[sequences, seq_len + 1]`: one data-parallel rank's rows of the global batch.
    """

    def __init__(self, config: Config) -> None:
        self.config, data = config, config.data
        self.tokenizer = load_tokenizer(config)
        self._check_vocabulary()
        self.name, self.val_name = _name_of(data.path), _name_of(data.val_path or data.path)
        self.tokens, self.notes = load_tokens("data.path", data.path, config, self.tokenizer)
        self.train_size = len(self.tokens) - int(len(self.tokens) * data.val_fraction)
        self.val_tokens, self._val_start = self.tokens, self.train_size
        if data.val_path:
            self.val_tokens, notes = load_tokens("data.val_path", data.val_path, config, self.tokenizer)
            self.train_size, self._val_start = len(self.tokens), 0
            self.notes |= {note: self.notes.get(note, []) + paths for note, paths in notes.items()}
            self._scan(self.val_tokens, self.val_name)
        self._require_windows()
        self._scan(self.tokens, self.name)
        self._windows = (self.train_size - 1) // config.train.seq_len
        self._epoch, self._order = -1, np.empty(0, np.int64)

    @functools.cached_property
    def fingerprint(self) -> list[int]:
        return fingerprint_of(self.tokens)

    def _check_vocabulary(self) -> None:
        model, size = self.config.model, 0 if self.tokenizer is None else len(self.tokenizer)
        # A pretrained model's size is given, and some have no rows for added tokens that they never see.
        if model.init_from is None and size > model.vocab_size:
            raise ConfigError(f"data.tokenizer has {size} tokens: set model.vocab_size={size} or more")

    def _require_windows(self) -> None:
        seq_len = self.config.train.seq_len
        parts = [("training", self.train_size, self.tokens, self.name, "")]
        if self.config.eval.every:
            way_out = "" if self.config.data.val_path else "; raise data.val_fraction or set eval.every=0"
            held_out = len(self.val_tokens) - self._val_start
            parts.append(("validation", held_out, self.val_tokens, self.val_name, way_out))
        for part, size, tokens, name, way_out in parts:
            if size <= seq_len:
                raise ConfigError(
                    f"the corpus is too short: {size} of the {len(tokens)} tokens in {name} are for "
                    f"{part}, and train.seq_len={seq_len} needs {seq_len + 1}{way_out}"
                )

    def _scan(self, tokens: Tokens, name: str) -> None:
        if tokens.dtype != np.uint8 or self.config.model.vocab_size < 256:
            end = min(len(tokens), _SCANNED_AT_START)
            for start in range(0, end, _SCANNED_AT_ONCE):
                self._check_ids(tokens[start : min(start + _SCANNED_AT_ONCE, end)], start, name)

    def _check_ids(self, tokens: np.ndarray, start: int, name: str) -> None:
        vocab_size = self.config.model.vocab_size
        for index in (int(tokens.argmax()), int(tokens.argmin())):
            if not 0 <= int(tokens[index]) < vocab_size:
                raise ConfigError(
                    f"token id {tokens[index]} at position {start + index} of {name} is outside the "
                    f"vocabulary (model.vocab_size={vocab_size})"
                )

    def _rows(self, batch: int, dp_rank: int, dp_size: int) -> range:
        share = self.config.train.global_batch_size // dp_size
        first = (batch * dp_size + dp_rank) * share
        return range(first, first + share)

    def _read(self, tokens: Tokens, name: str, starts: list[int]) -> np.ndarray:
        windows = [np.asarray(tokens[start : start + self.config.train.seq_len + 1]) for start in starts]
        for window, start in zip(windows, starts, strict=True):
            self._check_ids(window, start, name)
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
        starts = [self._shuffled_window(row) * self.config.train.seq_len for row in rows]
        return self._read(self.tokens, self.name, starts)

    def val_batch(self, index: int, dp_rank: int = 0, dp_size: int = 1) -> np.ndarray:
        """The windows of all `eval.batches` batches are spread evenly over the held-out tokens."""
        gaps = max(1, self.config.eval.batches * self.config.train.global_batch_size - 1)
        room = len(self.val_tokens) - self._val_start - self.config.train.seq_len - 1
        starts = [self._val_start + row * room // gaps for row in self._rows(index, dp_rank, dp_size)]
        return self._read(self.val_tokens, self.val_name, starts)
