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
_DAMAGED = "{}: the stored scaling state is damaged"


def _shape(length: int) -> tuple[int, int]:
    return 1 + max(length, _STORED_LENGTH), _COLUMNS


def encode(scales: LayerScales) -> Tensor:
    """One record, or one for each expert."""
    row, count = scales.home, scales.identity.matrices
    length, limits = (0, (0.0, 0.0)) if row is None else (row.length, row.limits)
    values = np.zeros((count, *_shape(length)), "<f4")
    if row is not None:
        if row.table is not None and scales.weight_amax is not None:
            row.table.record_weights()
        parts = [torch.cat([s.scale[None], s.amax_history]).view(-1, count, s.width) for s in row.slots]
        values[:, : 1 + length] = torch.cat(parts, dim=2).transpose(0, 1).cpu().numpy()
    scaled = sum(1 << bit for bit, name in enumerate(SLOT_OF) if scales.has_scale(name))
    scaled |= 0 if row is None else scales.weight.change(scales.is_split)
    header = _HEADER.pack(_MAGIC, _VERSION, length, scaled, *limits)
    content = b"".join(header + record.tobytes() for record in values)
    if scaled:
        scales.weight.note_stored(content)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()


def decode(scales: LayerScales, state: object) -> None:
    """Restores `scales` from what `encode` made. None and an empty tensor change nothing."""
    decode_all([scales], state)


def encode_all(layers: Sequence[LayerScales]) -> Tensor:
    """One record after another, for a module with several GEMMs."""
    return torch.cat([encode(layer) for layer in layers])


def decode_all(layers: Sequence[LayerScales], state: object) -> None:
    if state is None or (isinstance(state, Tensor) and not state.numel()):
        return
    content, name = _content(state), layers[-1].identity.name
    if not content:
        warnings.warn(
            "an _extra_state that distfp8 did not write is left out: scales start anew", stacklevel=2
        )
        return
    records, wanted = _records(content, name), sum(layer.identity.matrices for layer in layers)
    if len(records) != wanted:
        raise ValueError(
            f"{_DAMAGED.format(name)}, or another layer's: {len(records)} records for {wanted} GEMMs"
        )
    for layer in layers:
        count = layer.identity.matrices
        _restore(layer, records[:count])
        del records[:count]


def _records(content: bytes, name: str) -> list[bytes]:
    records, start = [], 0
    while start < len(content):
        if len(content) < start + _HEADER.size or not content.startswith(_MAGIC, start):
            raise ValueError(_DAMAGED.format(name))
        _, version, length, *_ = _HEADER.unpack_from(content, start)
        if version != _VERSION:
            raise ValueError(
                f"{name}: the stored scaling state has format {version}; upgrade distfp8 to read it"
            )
        end = start + _HEADER.size + 4 * _shape(length)[0] * _COLUMNS
        if end > len(content):
            raise ValueError(_DAMAGED.format(name))
        records.append(content[start:end])
        start = end
    return records


def _read(record: bytes, name: str) -> tuple[Row | None, int]:
    """The scales, unless the layer had none, and the header's bits."""
    _, _, length, bits, *limits = _HEADER.unpack_from(record)
    if not length:
        return None, 0
    stored = np.frombuffer(record, "<f4", offset=_HEADER.size).reshape(_shape(length))[: 1 + length]
    if not (np.isfinite(stored).all() and (stored[0] > 0).all() and (stored >= 0).all() and min(limits) > 0):
        raise ValueError(_DAMAGED.format(name))
    row = Row.detached(length, (limits[0], limits[1]), torch.device("cpu"))
    parts = torch.from_numpy(stored.astype(np.float32)).split(list(SLOT_COUNTS), dim=1)
    for slots, part in zip(row.slots, parts, strict=True):
        slots.scale.copy_(part[0])
        slots.amax_history.copy_(part[1:])
    return row, bits


def _restore(scales: LayerScales, records: list[bytes]) -> None:
    rows, bits = zip(*(_read(record, scales.identity.name) for record in records), strict=True)
    if not any(rows):
        scales.reset()
        return
    # After a change of the expert-parallel size, the records may come from several ranks.
    longest = max(filter(None, rows), key=lambda row: row.length)
    whole = Row.detached(longest.length, longest.limits, torch.device("cpu"), len(rows))
    for index, row in enumerate(rows):
        if row is not None:
            whole.of_expert(index).copy_(row)
    names = {name for bit, name in enumerate(SLOT_OF) if all(each >> bit & 1 for each in bits)}
    scales.restore(whole, names, next((c for c in Change if any(each & c for each in bits)), Change.NONE))
    if scales.weight.was_stored_with_other_values(b"".join(records)):
        scales.note_new_weight()


def _content(state: object) -> bytes:
    """Nothing, unless `encode` made it."""
    if not isinstance(state, Tensor) or state.dtype != torch.uint8:
        return b""
    content = state.cpu().numpy().tobytes()
    return content if content.startswith(_MAGIC) else b""


def holds_scales(state: object) -> bool:
    return bool(_content(state))
