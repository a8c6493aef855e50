"""Reads blocks of a model's safetensors files, and decodes the weights that are stored in FP8."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.config_files import ConfigError
from distfp8.persistence.errors import first_few
from distfp8.train.config.schema import ModelConfig
from distfp8.train.pretrained.architecture import stored_config
from distfp8.train.pretrained.hub import model_file, one_line_errors, read_json, require
from distfp8.train.pretrained.names import parameter_parts

_PLAIN = ("F64", "F32", "F16", "BF16")
# Both multiply: the fine-grained format's, and compressed-tensors'.
_SCALES = ("_scale_inv", "_scale")
# A server's scales for activations and its cache, and a table that older files hold.
_NOT_WEIGHTS = (
    ".input_scale",
    ".activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".rotary_emb.inv_freq",
)


class _Stored(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


def _declared_blocks(source: str) -> list[Any]:
    """The shapes that a scale may cover, besides a row and the whole weight."""
    quantization = stored_config(source).get("quantization_config") or {}
    method = quantization.get("quant_method")
    if method in (None, "fp8"):
        return [quantization.get("weight_block_size", (128, 128))]
    form = quantization.get("format") if method == "compressed-tensors" else method
    form = "transformed" if quantization.get("transform_config") else form
    if form not in ("float-quantized", "naive-quantized"):
        raise ConfigError(
            f"model.init_from: {source} has {form} weights; the trainer takes plain ones, and FP8 in the "
            "fine-grained or compressed-tensors format"
        )
    groups = quantization["config_groups"].values()
    return [(group.get("weights") or {}).get("block_structure") for group in groups]


def _files(source: str) -> list[Path]:
    if single := model_file(source, "model.safetensors"):
        return [single]
    index = read_json(source, "model.safetensors.index.json")
    if index is None:
        raise ConfigError(f"model.init_from: {source} has no model.safetensors, and no index of such files")
    paths = []
    for name in sorted(set(index["weight_map"].values())):
        if (path := model_file(source, name)) is None:
            raise ConfigError(f"model.init_from: {source} lacks {name}, which its index lists")
        paths.append(path)
    return paths


class StoredWeights:
    """Checks the files' headers against `model`, and reads no weight until it is asked to."""

    def __init__(self, source: str, model: ModelConfig) -> None:
        self.source, self._open = source, require("safetensors").safe_open
        self.tensors: dict[str, _Stored] = {}
        # For each weight in FP8: the key of its scales, and the block that one of them covers.
        self._scales: dict[str, tuple[str, tuple[int, int]]] = {}
        with one_line_errors(f"model.init_from: cannot read the config or the index of {source}"):
            self._blocks, files = list(filter(None, _declared_blocks(source))), _files(source)
        for path in files:
            with one_line_errors(f"model.init_from: cannot read {path}"), self._open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    part = file.get_slice(key)
                    self.tensors[key] = _Stored(path, part.get_dtype(), tuple(part.get_shape()))
        self._check(model)

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"model.init_from: {self.source} {problem}")

    def _check(self, model: ModelConfig) -> None:
        shapes = {
            k: shape for parts in parameter_parts(model).values() for k, shape in parts.shapes().items()
        }
        if "lm_head.weight" in self.tensors:  # Some files hold a tied head all the same.
            shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
        if missing := [key for key in shapes if key not in self.tensors]:
            raise self._refusal(f"lacks {first_few(missing)}")
        for key, shape in shapes.items():
            stored = self.tensors[key]
            if stored.shape != shape:
                raise self._refusal(f"has {key} of shape {stored.shape}, but its config gives {shape}")
            if stored.dtype == "F8_E4M3" and len(shape) == 2:
                self._scales[key] = self._find_scales(key, *shape)
            elif stored.dtype not in _PLAIN:
                raise self._refusal(f"has {key} in {stored.dtype}, which the trainer cannot decode")
        used = {*shapes, *(key for key, _ in self._scales.values())}
        if extra := [key for key in self.tensors if key not in used and not key.endswith(_NOT_WEIGHTS)]:
            raise self._refusal(f"has {first_few(extra)}, which its config has no place for")

    def _find_scales(self, key: str, rows: int, columns: int) -> tuple[str, tuple[int, int]]:
        name = next((key + suffix for suffix in _SCALES if key + suffix in self.tensors), None)
        if name is None or self.tensors[name].dtype not in (*_PLAIN, "F8_E8M0"):
            raise self._refusal(f"has {key} in FP8, but no floating-point scales for it")
        grid = (*self.tensors[name].shape, 1, 1)[:2]
        for height, width in (*self._blocks, (1, columns), (rows, columns)):
            if grid == (-(-rows // height), -(-columns // width)):
                return name, (height, width)
        raise self._refusal(f"has {name} of shape {grid}, which does not fit a weight of {rows}x{columns}")

    def read(self, key: str, rows: slice, *columns: slice) -> Tensor:
        """In fp32. The file is mapped anew, so that the pages that were read do not pile up."""
        with self._open(self.tensors[key].file, "pt") as file:
            values = file.get_slice(key)[rows, *columns].float()
        if key not in self._scales:
            return values
        name, (height, width) = self._scales[key]
        with self._open(self.tensors[name].file, "pt") as file:
            scales = file.get_tensor(name).float()
        scales = scales if scales.dim() == 2 else scales.view(-1, 1)
        down = torch.arange(rows.start, rows.stop) // height
        across = torch.arange(columns[0].start, columns[0].stop) // width
        return values.mul_(scales[down][:, across])
