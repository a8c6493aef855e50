"""A layer's delayed-scaling state as the `_extra_state` tensor. docs/formats.md describes the format."""

import struct
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distfp8.scaling.delayed.scale_bank import SLOT_COUNTS, SLOT_OF
from distfp8.scaling.delayed.state import LayerScales, Row
from distfp8.scaling.delayed.weight_stamp import Change

_MAGIC, _VERSION = b"distfp8\0", 1
# Magic, version, history length, bits (the tensors that have a scale, and a `Change`), both fp8_max.
_HEADER = struct.Struct("<8sIIIff")
# Histories are padded to this length, so that a layer that never ran has the shape to load into.
_STORED_LENGTH = 1024
_COLUMNS = sum(SLOT_COUNTS)


def _shape(length: int) -> tuple[int, int]:
    return 1 + max(length, _STORED_LENGTH), _COLUMNS


def encode(scales: LayerScales) -> Tensor:
    row = scales.home
    length, limits = (0, (0.0, 0.0)) if row is None else (row.length, row.limits)
    values = np.zeros(_shape(length), "<f4")
    if row is not None:
        parts = [torch.cat([slots.scale[None], slots.amax_history]) for slots in row.slots]
        values[: 1 + length] = torch.cat(parts, dim=1).cpu().numpy()
    scaled = sum(1 << bit for bit, name in enumerate(SLOT_OF) if scales.has_scale(name))
    scaled |= 0 if row is None else scales.weight.change(scales.is_split)
    header = _HEADER.pack(_MAGIC, _VERSION, length, scaled, *limits)
    content = header + values.tobytes()
    if scaled:
        scales.weight.note_stored(content)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()


def decode(scales: LayerScales, state: object) -> None:
    """Restores `scales` from what `encode` made. None and an empty tensor change nothing."""
    if state is None or (isinstance(state, Tensor) and not state.numel()):
        return
    name = scales.identity.name
    content = _content(state)
    if not content:
        warnings.warn(
            "an _extra_state that distfp8 did not write is left out: scales start anew", stacklevel=2
        )
        return
    damaged = ValueError(f"{name}: the stored scaling state is damaged")
    if len(content) < _HEADER.size:
        raise damaged
    _, version, length, scaled, *limits = _HEADER.unpack_from(content)
    if version != _VERSION:
        raise ValueError(f"{name}: the stored scaling state has format {version}; upgrade distfp8 to read it")
    if len(content) != _HEADER.size + 4 * _shape(length)[0] * _COLUMNS:
        raise damaged
    if not length:
        scales.reset()
        return
    stored = np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(_shape(length))[: 1 + length]
    if not (np.isfinite(stored).all() and (stored[0] > 0).all() and (stored >= 0).all() and min(limits) > 0):
        raise damaged
    row = Row.detached(length, (limits[0], limits[1]), torch.device("cpu"))
    parts = torch.from_numpy(stored.astype(np.float32)).split(list(SLOT_COUNTS), dim=1)
    for slots, part in zip(row.slots, parts, strict=True):
        slots.scale.copy_(part[0])
        slots.amax_history.copy_(part[1:])
    names = {name for bit, name in enumerate(SLOT_OF) if scaled >> bit & 1}
    scales.restore(row, names, next((change for change in Change if scaled & change), Change.NONE))
    if scales.weight.was_stored_with_other_values(content):
        scales.note_new_weight()


def _content(state: object) -> bytes:
    """Nothing, unless `encode` made it."""
    if not isinstance(state, Tensor) or state.dtype != torch.uint8:
        return b""
    content = state.cpu().numpy().tobytes()
    return content if content.startswith(_MAGIC) else b""


def holds_scales(state: object) -> bool:
    return bool(_content(state))


def encode_all(layers: Sequence[LayerScales]) -> Tensor:
    """One record after another, for a module with several GEMMs."""
    return torch.cat([encode(layer) for layer in layers])


def decode_all(layers: Sequence[LayerScales], state: object) -> None:
    content = _content(state)
    if not (isinstance(state, Tensor) and content):
        decode(layers[0], state)
        return
    start = 0
    for layer in layers:
        if len(content) < start + _HEADER.size or not content.startswith(_MAGIC, start):
            raise ValueError(f"{layer.identity.name}: the stored scaling state is damaged")
        size = _HEADER.size + 4 * _shape(_HEADER.unpack_from(content, start)[2])[0] * _COLUMNS
        decode(layer, state[start:] if layer is layers[-1] else state[start : start + size])
        start += size
