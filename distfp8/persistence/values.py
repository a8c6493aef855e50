"""Tensors as bytes, and plain data as JSON. Neither needs pickle."""

import base64
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distfp8.persistence.errors import CheckpointError

# In place of a dtype: JSON text in a uint8 tensor.
JSON = "json"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this torch has no dtype {name!r}")
    return dtype


def on_host(tensor: Tensor) -> Tensor:
    """A plain, dense copy, whatever the device, the strides and the subclass."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a dense CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def tensor_of(content: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise CheckpointError(f"{len(content)} bytes do not make a {dtype_name(dtype)} tensor of {shape}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    bytes_of(tensor)[:] = content
    return tensor


def _encode(value: Any, where: str) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        items = [_encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if kind is list else {"tuple": items}
    if kind in (dict, OrderedDict, Counter):
        pairs = [[_encode(key, where), _encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
        return {"counter" if kind is Counter else "dict": pairs}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is Tensor:
        content = base64.b64encode(bytes_of(on_host(value))).decode()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), content]}
    raise CheckpointError(
        f"{where} is a {kind.__name__}, which is not plain data: use None, numbers, strings, bytes, "
        "tensors, and lists, tuples and dicts of them"
    )


_DECODERS: dict[str, Any] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "dtype": dtype_of,
    "tensor": lambda parts: tensor_of(base64.b64decode(parts[2]), dtype_of(parts[0]), parts[1]),
}


def _decode(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _DECODERS[tag](content)


def to_json(value: Any, where: str) -> Tensor:
    """The JSON text as a uint8 tensor. `where` names the value in messages."""
    text = json.dumps(_encode(value, where), separators=(",", ":")).encode()
    return tensor_of(text, torch.uint8, [len(text)])


def from_json(text: Tensor) -> Any:
    return json.loads(bytes(bytes_of(text)), object_hook=_decode)
