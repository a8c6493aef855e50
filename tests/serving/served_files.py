"""A decoder of the serving formats, from their descriptions. It uses neither distfp8 nor safetensors."""

import json
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np


def _e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)
    return math.nan if byte & 127 == 127 else -size if byte & 128 else size


E4M3 = np.array([_e4m3(byte) for byte in range(256)], np.float32)
TYPES = {"F32": "<f4", "BF16": "<u2", "F8_E4M3": "u1", "I64": "<i8"}


class Weight(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    # The scale of each element.
    spread: np.ndarray

    @property
    def values(self):
        return E4M3[self.codes] * self.spread


def read_file(path):
    content = Path(path).read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header, tensors = json.loads(content[8 : 8 + length]), {}
    header.pop("__metadata__", None)
    for key, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        array = np.frombuffer(content[start:end], TYPES[entry["dtype"]]).reshape(entry["shape"])
        tensors[key] = (array.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else array
    return tensors


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def read_folder(folder):
    """The FP8 weights, and the other tensors."""
    folder, tensors = Path(folder), {}
    if (index := folder / "model.safetensors.index.json").exists():
        weight_map = json.loads(index.read_text())["weight_map"]
        files = {name: read_file(folder / name) for name in set(weight_map.values())}
        assert sum(map(len, files.values())) == len(weight_map)
        tensors = {key: files[name][key] for key, name in weight_map.items()}
    else:
        tensors = read_file(folder / "model.safetensors")
    weights = {}
    for key in [key for key, array in tensors.items() if array.dtype == np.uint8]:
        codes, quantization = tensors.pop(key), config_of(folder)["quantization_config"]
        rows, columns = codes.shape
        if quantization["quant_method"] == "fp8":
            scales, (height, width) = tensors.pop(key + "_scale_inv"), quantization["weight_block_size"]
        else:
            assert quantization["config_groups"]["group_0"]["weights"]["strategy"] == "channel"
            scales, height, width = tensors.pop(key + "_scale"), 1, columns
        assert scales.dtype == np.float32
        assert scales.shape == (math.ceil(rows / height), math.ceil(columns / width))
        weights[key] = Weight(
            codes, scales, scales[np.ix_(np.arange(rows) // height, np.arange(columns) // width)]
        )
    return weights, tensors


def assert_is_cast_of(weight, original, height, width, power_of_two=False):
    """Each scale is its block's, and each code is a nearest one."""
    for (row, column), stored in np.ndenumerate(weight.scales):
        block = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        scale = np.float32(448) / np.abs(original[block]).max()
        scale = np.float32(2.0 ** math.floor(math.log2(scale))) if power_of_two else scale
        assert stored == np.float32(1) / scale
        wanted, sizes = original[block] * scale, E4M3[:127]
        above = np.searchsorted(sizes, np.abs(wanted)).clip(1, 126)
        nearest = np.minimum(*(np.abs(sizes[at] - np.abs(wanted)) for at in (above - 1, above)))
        assert np.array_equal(np.abs(E4M3[weight.codes[block]] - wanted), nearest)
