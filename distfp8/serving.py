"""Models in the FP8 formats of servers: out and in. See docs/serving.md.

The imports are late because `import distfp8` must work without the extras, and quickly.
"""

import os
import sys
from typing import Any

import torch
from torch import nn

from distfp8.persistence.serving.report import ExportReport
from distfp8.persistence.serving.shards import SHARD_BYTES
from distfp8.persistence.serving.writer import require
from distfp8.recipe import Recipe


def _served(model: nn.Module) -> Any:
    from distfp8.persistence.serving.served_model import ServedModel

    if "transformers" in sys.modules:
        from distfp8.huggingface.served_model import ServedTransformer, transformer_in

        if (transformer := transformer_in(model)) is not None:
            return ServedTransformer(transformer)
    return ServedModel(model)


def export_fp8(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = "fine-grained",
    *,
    tokenizer: Any = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> ExportReport:
    """Writes a folder that transformers and vLLM read, as "fine-grained" or "compressed-tensors".

    All ranks call it, between steps, and rank 0 writes. The folder must be new or empty, and appears whole
    or not at all. A failure raises `CheckpointError` on every rank. Print the result for each weight's
    rounding error.
    """
    from distfp8.persistence.serving.export import export

    return export(lambda: _served(model), folder, format, tokenizer, max_shard_bytes)


def import_fp8(
    name_or_folder: str | os.PathLike[str], dtype: torch.dtype = torch.float32, **options: Any
) -> nn.Module:
    """A plain model of transformers, with the weights of an FP8 checkpoint decoded to `dtype`.

    `options` go to `from_pretrained`. To train on, `convert` it with the `matching_recipe`.
    """
    require("transformers", "safetensors")
    from distfp8.huggingface.fp8_checkpoint import load_model

    return load_model(os.fspath(name_or_folder), dtype, options)


def matching_recipe(name_or_folder: str | os.PathLike[str]) -> Recipe:
    """The recipe with the blocks and the kind of scales of an FP8 checkpoint. It adds no rounding error."""
    require("transformers", "safetensors")
    from distfp8.huggingface.fp8_checkpoint import find_recipe

    return find_recipe(os.fspath(name_or_folder))
