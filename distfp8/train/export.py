"""`distfp8 export`: a run's checkpoint as a folder for transformers and vLLM, one tensor at a time."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from distfp8 import CheckpointError
from distfp8.config_files import ConfigError
from distfp8.persistence.manifest import Manifest, read_manifest
from distfp8.persistence.model_state import MODEL
from distfp8.persistence.placement import block
from distfp8.persistence.serving import ExportReport, write_folder
from distfp8.train.config.fp8 import build_recipe
from distfp8.train.pretrained.hub import one_line_errors, require
from distfp8.train.pretrained.names import Parts, parameter_parts
from distfp8.train.pretrained.run_files import config_of_run
from distfp8.train.saved_runs import SavedRun, find_run


def _whole(manifest: Manifest, name: str) -> Tensor:
    """From the shards of whichever ranks saved it."""
    entry = manifest.entries.get(MODEL + name)
    if entry is None:
        raise CheckpointError(f"it lacks {name}, or its ranks held different values for it")
    whole = torch.empty(entry.shape, dtype=entry.torch_dtype)
    for chunk in entry.chunks:
        block(whole, chunk.offsets, chunk.sizes).copy_(manifest.read_chunk(MODEL + name, chunk))
    return whole


def _unfused(whole: Tensor, parts: Parts) -> Iterator[tuple[str, Tensor]]:
    pieces = defaultdict(list)
    for rows, piece in zip(parts.rows, whole.split([rows.length for rows in parts.rows]), strict=True):
        pieces[rows.key].append(piece)
    for key, own in pieces.items():
        yield key, own[0] if len(own) == 1 else torch.cat(own)


def _tensors(run: SavedRun, format: str) -> Iterator[tuple[str, Tensor, bool]]:
    manifest = read_manifest(run.checkpoint)
    for name, parts in parameter_parts(run.config.model).items():
        is_linear = name.startswith("layers.") and bool(parts.columns)
        for key, tensor in _unfused(_whole(manifest, name), parts):
            # The writer rounds what it reports on. In an FP8 format it stores the rest as it comes.
            yield key, tensor if is_linear or format == "bf16" else tensor.bfloat16(), is_linear


def _save_byte_tokenizer(folder: Path) -> None:
    """Each byte is the token of its own value."""
    tokenizers, transformers = require("tokenizers"), require("transformers")
    letters = require("transformers.convert_slow_tokenizer").bytes_to_unicode()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letters[byte]: byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with one_line_errors(f"cannot write the tokenizer to {folder}"):
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _add_files(run: SavedRun, folder: Path) -> None:
    if run.files:
        shutil.copytree(run.files, folder, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)
    if run.reads_bytes:
        _save_byte_tokenizer(folder)


def export_run(path: str, folder: str, format: str) -> ExportReport:
    """`path` is a run's folder, for its newest checkpoint, or one of its checkpoints."""
    if (run := find_run(path)) is None:
        raise ConfigError(
            f"{path} holds no checkpoint of distfp8 train, which saves if checkpoint.every is set"
        )
    for package in ("safetensors", *(["transformers"] if run.reads_bytes else [])):
        require(package)
    config, recipe = config_of_run(run), build_recipe(run.config.fp8)
    try:
        add_files = functools.partial(_add_files, run)
        report = write_folder(_tensors(run, format), folder, format, config, add_files, recipe=recipe)
    except (CheckpointError, OSError, ValueError, require("safetensors").SafetensorError) as error:
        raise ConfigError(f"cannot export {run.checkpoint}: {error}") from None
    report.notes.append(f"The weights are those of {run.checkpoint}.")
    if not (run.reads_bytes or run.config.data.tokenizer):
        report.notes.append("There is no tokenizer: the run read token files, and had no data.tokenizer.")
    return report
