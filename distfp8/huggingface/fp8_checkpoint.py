"""Reads checkpoints in the serving formats.

transformers' own decoding misreads blocks that a size cuts short, so the weights are decoded here.
"""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from distfp8.persistence.errors import CheckpointError, first_few
from distfp8.persistence.serving.formats import FP8_FORMATS
from distfp8.persistence.serving.writer import require
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling, Float8RowwiseScaling, Recipe
from distfp8_kernels import BLOCK_128X128, HIGH_PRECISION_DTYPES, PER_ROW, PER_TENSOR, Block, QuantizedMatrix

# From whether the scales are powers of two.
_RECIPES: dict[Block, Callable[[bool], Recipe]] = {
    BLOCK_128X128: lambda powers: Float8BlockScaling(use_f32_scales=not powers),
    PER_ROW: lambda powers: Float8RowwiseScaling(use_power_2_scales=powers),
    PER_TENSOR: lambda powers: Float8CurrentScaling(use_power_2_scales=powers),
}
# Calibrated for serving. Training measures its own.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".q_scale")
# These would apply to none of the files, which are not read by `from_pretrained`.
_HUB_OPTIONS = {
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "variant",
}


def _compressed_block(quantization: dict[str, Any]) -> Block | None:
    blocks: set[Block | None] = set()
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        square = Block(*weights.get("block_structure") or (0, 0))
        is_fp8 = (weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True)) == (
            "float",
            8,
            True,
        )
        by_strategy = {"tensor": PER_TENSOR, "channel": PER_ROW, "block": square}
        blocks.add(by_strategy.get(weights.get("strategy", "")) if is_fp8 else None)
    return blocks.pop() if len(blocks) == 1 and not quantization.get("transform_config") else None


class _Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        if (config := self.file("config.json")) is None:
            raise CheckpointError("it has no config.json")
        quantization = json.loads(config.read_bytes()).get("quantization_config") or {}
        block: Block | None
        if (method := quantization.get("quant_method")) == "fp8":
            format, block = "fine-grained", Block(*quantization.get("weight_block_size") or PER_TENSOR)
        elif method == "compressed-tensors":
            format, block = method, _compressed_block(quantization)
        else:
            raise CheckpointError(f"it is in neither FP8 format: its quant_method is {method}")
        if block is None or block not in _RECIPES:
            raise CheckpointError(
                "its weights must all be plain FP8, with a scale for each tensor, row or 128x128 block"
            )
        self.block, self._suffix = block, FP8_FORMATS[format].scale_suffix
        index = self.file("model.safetensors.index.json")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else None
        self._files: dict[str, Path] = {}
        self.fp8_keys: set[str] = set()
        for file_name in names or ["model.safetensors"]:
            if (path := self.file(file_name)) is None:
                raise CheckpointError(f"it lacks {file_name}")
            with safe_open(path, "pt") as file:
                keys = file.keys()
                self._files |= dict.fromkeys(keys, path)
                self.fp8_keys |= {key for key in keys if file.get_slice(key).get_dtype() == "F8_E4M3"}
        if not self.fp8_keys:
            raise CheckpointError("it has no weight in E4M3")
        if unscaled := sorted(key for key in self.fp8_keys if key + self._suffix not in self._files):
            raise CheckpointError(f"it lacks the scales of {first_few(unscaled)}")

    def file(self, file_name: str) -> Path | None:
        path = cached_file(self.name, file_name, _raise_exceptions_for_missing_entries=False)
        return None if path is None else Path(path)

    def _read(self, key: str) -> Tensor:
        # One opening each, so that the pages that were read leave memory again.
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

    def scales(self, key: str) -> Tensor:
        scales = self._read(key + self._suffix)
        return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()

    def _decoded(self, key: str, dtype: torch.dtype) -> Tensor:
        data, scales = self._read(key), self.scales(key)
        # Some models keep all their experts in one tensor.
        matrices = data.view(-1, *data.shape[-2:])
        grid = self.block.grid(*data.shape[-2:])
        if scales.numel() != len(matrices) * grid[0] * grid[1] or (
            min(grid) > 1 and scales.shape[-2:] != grid
        ):
            raise CheckpointError(f"its {key} is {tuple(data.shape)}, but has {tuple(scales.shape)} scales")
        decoded = torch.empty_like(matrices, dtype=dtype)
        for out, matrix, scale in zip(decoded, matrices, scales.view(-1, *grid), strict=True):
            out.copy_(QuantizedMatrix(matrix, scale, self.block).dequantize())
        return decoded.view(data.shape)

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        scales = {key + self._suffix for key in self.fp8_keys}
        return {
            key: self._decoded(key, dtype) if key in self.fp8_keys else self._read(key)
            for key in self._files
            if key not in scales and not key.endswith(_ACTIVATION_SCALES)
        }


@contextlib.contextmanager
def _opened(name: str) -> Iterator[_Checkpoint]:
    try:
        yield _Checkpoint(name)
    except (CheckpointError, OSError, SafetensorError, json.JSONDecodeError) as error:
        raise CheckpointError(f"cannot import checkpoint {name}: {' '.join(str(error).split())}") from error


def find_recipe(name: str) -> Recipe:
    powers, others = [], []
    with _opened(name) as checkpoint:
        for key in sorted(checkpoint.fp8_keys):
            scales = checkpoint.scales(key)
            if not (torch.frexp(scales).mantissa == 0.5).all():
                others.append(key)
            elif len(scales.unique()) > 1:  # One alone may be a power of two by chance.
                powers.append(key)
    if powers and others:
        warnings.warn(
            f"no recipe matches all of {name}: {first_few(powers)} will be rounded again, because their "
            "scales are powers of two and the others are not",
            stacklevel=3,
        )
    return _RECIPES[checkpoint.block](not others)


def load_model(name: str, dtype: torch.dtype, options: dict[str, Any]) -> nn.Module:
    if dtype not in HIGH_PRECISION_DTYPES:
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
    if refused := sorted(_HUB_OPTIONS & options.keys()):
        raise TypeError(f"import_fp8 takes no {first_few(refused)}: download the model, and give its folder")
    with _opened(name) as checkpoint:
        has_adapter = checkpoint.file("adapter_config.json") is not None
        if has_adapter:
            require("peft")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        del config.quantization_config
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        if architecture is None:
            raise CheckpointError(f"transformers does not have its architecture, {config.architectures}")
        model, found = architecture.from_pretrained(
            None,
            config=config,
            state_dict=checkpoint.state_dict(dtype),
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
        if found["missing_keys"]:
            raise CheckpointError(f"it lacks {first_few(sorted(found['missing_keys']))}")
        model.name_or_path = model.config.name_or_path = name
        if model.can_generate() and checkpoint.file("generation_config.json") is not None:
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        if has_adapter:
            model.load_adapter(name, is_trainable=True)
    return model
