"""The files of a model, which is a folder or a name on the Hugging Face Hub."""

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distfp8.config_files import ConfigError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def require(package: str) -> Any:
    """Imports a package of the `huggingface` extra, which most runs do without."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ConfigError(f"cannot import {package} ({error}): install distfp8[huggingface]") from None


@contextlib.contextmanager
def one_line_errors(problem: str) -> Iterator[None]:
    """Around a call to Hugging Face's packages, whose errors for a bad file have no common class."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{problem}: {' '.join(str(error).split())}") from None


def model_file(source: str, name: str) -> Path | None:
    """Downloads it if need be. None if the model has no such file."""
    if os.path.isdir(source):
        return path if os.path.isfile(path := Path(source, name)) else None
    if os.path.exists(source):
        raise ConfigError(f"{source} is a file; give the folder that holds it")
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    with one_line_errors(f"{source} is not a folder, and cannot be fetched as a model's name"):
        try:
            return Path(hub.hf_hub_download(source, name))
        except errors.EntryNotFoundError as error:
            # Offline, a file that is not in the cache may as well not exist. Every model has a config.
            if isinstance(error, errors.LocalEntryNotFoundError) and name == "config.json":
                raise
            return None


def read_json(source: str, name: str) -> dict[str, Any] | None:
    if (path := model_file(source, name)) is None:
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def has_tokenizer(source: str) -> bool:
    """Without a vocabulary, transformers would make up an empty tokenizer."""
    return any(model_file(source, name) for name in _VOCABULARIES)
