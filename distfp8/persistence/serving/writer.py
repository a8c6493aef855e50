"""Casts a stream of weights and writes them, with config.json, as a folder for servers."""

import importlib.util
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distfp8.persistence.errors import first_few
from distfp8.persistence.serving.formats import FORMATS, FP8_FORMATS, Fp8Format, misreading
from distfp8.persistence.serving.report import ExportReport
from distfp8.persistence.serving.shards import SHARD_BYTES, Shards
from distfp8.persistence.serving.staging import Staging
from distfp8.quantization.plan import E4M3
from distfp8.quantization.quantizers import shared_quantizer
from distfp8.recipe import Recipe
from distfp8_kernels import PLAIN_RULE, ScaleRule


def require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"this needs {package}: install distfp8[huggingface]", name=package)


def _relative_error(stored: Tensor, weight: Tensor) -> float:
    """`stored` is an fp32 copy, which this overwrites."""
    size = torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
    return float(torch.linalg.vector_norm(stored.sub_(weight)) / size) if size else 0.0


def _host_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The caller may use its memory again, and safetensors refuses tensors that share some."""
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class FolderWriter:
    """Call `add` for each tensor, then `commit`, and `discard` whatever happens."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        format: str,
        config: dict[str, Any],
        max_shard_bytes: int = SHARD_BYTES,
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        require("safetensors")
        self._format = FP8_FORMATS.get(format)
        # A copy, and an early error for what JSON cannot hold.
        self._config = json.loads(json.dumps(config))
        self._staging = Staging(folder)
        self._shards = Shards(self._staging.path, max_shard_bytes)
        self.report = ExportReport(self._staging.target, format)
        # The modules with a matrix in high precision, which loaders must be told not to take for FP8.
        self.kept: list[str] = []
        self._misread: dict[str, list[tuple[int, ...]]] = defaultdict(list)

    @property
    def staging_path(self) -> Path:
        return self._staging.path

    def warn(self, note: str) -> None:
        """For what a user who never reads the report must still know."""
        self.report.notes.append(note)
        warnings.warn(note, stacklevel=2)

    def add(self, key: str, tensor: Tensor, fp8: bool, rule: ScaleRule = PLAIN_RULE) -> None:
        tensor = tensor.detach()
        if self._format is None:
            self._add_bf16(key, tensor)
        elif fp8:
            self._add_fp8(key, tensor, self._format, rule)
        else:
            self._shards.add({key: _host_copy(tensor)})
            if key.endswith(".weight") and tensor.ndim == 2:
                self.kept.append(key.removesuffix(".weight"))

    def _add_bf16(self, key: str, tensor: Tensor) -> None:
        stored = _host_copy(tensor, torch.bfloat16 if tensor.is_floating_point() else None)
        if tensor.is_floating_point() and tensor.ndim > 1:
            self.report.errors[key] = _relative_error(stored.to(tensor.device, torch.float32), tensor)
        self._shards.add({key: stored})

    def _add_fp8(self, key: str, weight: Tensor, format: Fp8Format, rule: ScaleRule) -> None:
        if weight.ndim != 2 or not key.endswith("weight"):
            raise ValueError(f"{key} of shape {tuple(weight.shape)} is not the weight of a linear layer")
        if not weight.isfinite().all():
            raise ValueError(f"{key} has values that are not finite")
        matrix = shared_quantizer(E4M3, format.block, rule).cast(weight.contiguous(), True, False)[0]
        assert matrix is not None
        self.report.errors[key] = _relative_error(matrix.dequantize(), weight)
        if how := misreading(weight.shape, format.block):
            self._misread[how].append(tuple(weight.shape))
        scales = _host_copy(matrix.scale_inv, torch.float32)
        self._shards.add({key: matrix.data.cpu(), key + format.scale_suffix: scales})

    def _final_config(self) -> dict[str, Any]:
        config = {key: value for key, value in self._config.items() if key != "quantization_config"}
        if self._format is None:
            return config | dict.fromkeys({"dtype"} | config.keys() & {"torch_dtype"}, "bfloat16")
        if not self.report.errors:
            self.warn("No weight is stored in FP8, so config.json has no quantization_config.")
            return config
        # A tied head has no key, and the list replaces the loaders' own, which would have named it.
        head = [] if "lm_head.weight" in self.report.errors else ["lm_head"]
        kept = list(dict.fromkeys(self.kept + head))
        return config | {"quantization_config": self._format.quantization_config(kept)}

    def commit(self, add_files: Callable[[Path], None] | None = None) -> ExportReport:
        config = self._final_config()
        for how, shapes in self._misread.items():
            sizes = first_few([f"{rows}x{cols}" for rows, cols in dict.fromkeys(shapes)])
            self.warn(
                f"transformers {how} weights of {sizes} ({len(shapes)} in all) when it decodes them, because "
                'their last block is short. The format "compressed-tensors" works at any size.'
            )
        if add_files is not None:
            add_files(self._staging.path)
        self._shards.close()
        # Last, so that not even what a killed process leaves in the staging folder loads.
        (self._staging.path / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        self._staging.commit()
        return self.report

    def discard(self) -> None:
        self._staging.discard()


def write_folder(
    tensors: Iterable[tuple[str, Tensor, bool]],
    folder: str | os.PathLike[str],
    format: str,
    config: dict[str, Any],
    add_files: Callable[[Path], None] | None = None,
    *,
    recipe: Recipe | None = None,
) -> ExportReport:
    """`tensors` yields (Hugging Face's key, the whole tensor, whether to store it in FP8).

    `config` is the content of config.json. `add_files` writes into the folder before it gets its name,
    which must be new or that of an empty folder. Where the training `recipe` has the format's blocks, the
    scales follow its rule. Otherwise they are amax / 448.
    """
    writer, fp8_format = FolderWriter(folder, format, config), FP8_FORMATS.get(format)
    try:
        for key, tensor, fp8 in tensors:
            name = key.removesuffix(".weight")
            rule = fp8_format.rule_of(recipe.plan(name)) if fp8 and recipe and fp8_format else None
            writer.add(key, tensor, fp8, rule or PLAIN_RULE)
            del tensor  # Before the stream makes the next.
        return writer.commit(add_files)
    finally:
        writer.discard()
