"""The tokens in `data.path` or `data.val_path`. Files stay on the disk, and are read as they are sliced."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config
from distfp8.train.data.documents import in_blocks, read_documents
from distfp8.train.data.joined import JoinedTokens
from distfp8.train.data.text import Notes, is_plain_utf8, map_copy, map_text
from distfp8.train.data.tokenizer import encode
from distfp8.train.saved_runs import find_run, resumed_run

Tokens = np.ndarray | JoinedTokens

# Read as text, these would train without complaint on bytes that mean nothing.
_RAW_SUFFIXES = (".bin", ".dat", ".u16", ".u32")
_PACKED_SUFFIXES = (
    ".7z .arrow .bz2 .docx .gz .h5 .idx .npz .parquet .pdf .pkl .pt .safetensors .tar .xz .zip .zst"
)


def _builtin_text() -> str:
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text into the validation part.
    parts = (part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    paragraphs = dict.fromkeys(filter(None, parts))
    return "\n\n".join(paragraphs)


def _format_of(key: str, path: str, chosen: str) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ConfigError(f"{key}: {path} is a folder or a pipe, and each rank needs to read a file")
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


@contextlib.contextmanager
def _naming_errors(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {error.filename or path}: {error.strerror}") from None


def _check_reads_bytes(config: Config) -> None:
    """A model that knows a tokenizer's ids would train without complaint on bytes, and be ruined."""
    if (source := config.model.init_from) is None or resumed_run(config):
        return
    if not ((run := find_run(source)) and run.reads_bytes):
        raise ConfigError(f"model.init_from={source} needs a data.tokenizer to read text, or token files")


def _text_tokens(paths: Sequence[str], config: Config, tokenizer: Any) -> tuple[np.ndarray, Notes]:
    field = config.data.text_field
    # Without a token for the end of a text, a blank line parts the records.
    record_end = "\n\n" if tokenizer is None or tokenizer.eos_token_id is None else ""
    documents = read_documents(paths, field, record_end) if paths else iter([in_blocks(_builtin_text())])
    if tokenizer is not None:
        return map_copy(encode(tokenizer, documents), np.uint32), {}
    _check_reads_bytes(config)
    blocks = (text.encode() for document in documents for text in document)
    if not paths:
        return np.frombuffer(b"".join(blocks), np.uint8), {}
    if field is not None:
        return map_copy(blocks, np.uint8), {}
    if len(paths) == 1 and is_plain_utf8(paths[0]):
        return _map_raw(paths[0], "uint8"), {}
    return map_text(paths)


def load_tokens(key: str, paths: Sequence[str], config: Config, tokenizer: Any) -> tuple[Tokens, Notes]:
    """No `paths` stands for the built-in text."""
    data = config.data
    if not paths and data.format not in ("auto", "text"):
        raise ConfigError(f"data.format={data.format} needs a data.path")
    if not paths and data.text_field is not None:
        raise ConfigError("data.text_field needs a data.path")

    def map_file(path: str) -> np.ndarray:
        with _naming_errors(key, path):
            return _map_npy(path) if formats[path] == "npy" else _map_raw(path, formats[path])

    with _naming_errors(key, "".join(paths[:1])):
        formats = {path: _format_of(key, path, data.format) for path in paths}
        if set(formats.values()) <= {"text"}:
            return _text_tokens(paths, config, tokenizer)
    if "text" in formats.values():
        raise ConfigError(f"{key} takes text files or token files, but not both")
    if data.text_field is not None:
        raise ConfigError(f"data.text_field has no effect on the token file {paths[0]}; leave it out")
    return map_file(paths[0]) if len(paths) == 1 else JoinedTokens(paths, map_file), {}
