"""The file that `distfp8 tune` writes and `DISTFP8_TUNING` names."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from distfp8_kernels.gpu.runtime.tile_shapes import GemmTile, Tile

FORMAT, VERSION = "distfp8 tuning", 1


class TuningError(ValueError):
    """A tuning file that cannot be used. The message is one line."""


class TuningFile(NamedTuple):
    path: Path
    content: bytes
    tunings: dict[str, Any]


def gpu_name(device: torch.device) -> str:
    """A CPU runs the kernels only under the interpreter."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


def encode(tunings: Mapping[str, Any], device: torch.device) -> str:
    values = {name: value if isinstance(value, int) else value._asdict() for name, value in tunings.items()}
    header = {"format": FORMAT, "version": VERSION, "gpu": gpu_name(device)}
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    return json.dumps(header | versions | {"tunings": values}, indent=1) + "\n"


def _powers_of_two(least: int, most: int) -> list[int]:
    return [2**exponent for exponent in range(least.bit_length() - 1, most.bit_length())]


def _allowed(default: Tile | GemmTile) -> dict[str, Container[Any]]:
    """The values of each field with which the kernels are right."""
    if isinstance(default, GemmTile):
        sides = _powers_of_two(64, 256)
        return {"rows": sides, "cols": sides, "warps": (4, 8), "stages": range(2, 9), "tma": (False, True)}
    # Tiles of whole rows count by their area. Any other must cover the padding of a transposed copy.
    least_rows, least_cols = (1, 128) if default.rows == 1 else (16, 64)
    return {
        "rows": _powers_of_two(least_rows, 256),
        "cols": _powers_of_two(least_cols, 2**15),
        "warps": _powers_of_two(1, 32),
        "registers": (None, *range(32, 256)),
    }


def _decoded(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, int):
        # A launch needs some programs, but a limit may be 0.
        least = 0 if name.endswith("up to") else 8
        if type(value) is not int or value < least:
            raise TuningError(f"{name!r} must be a whole number from {least} up")
        return value
    allowed = _allowed(default)
    if not isinstance(value, dict) or value.keys() != allowed.keys():
        raise TuningError(f"{name!r} must have the fields {', '.join(allowed)}")
    for field, given in value.items():
        is_typed = type(given) in ((bool,) if field == "tma" else (int, type(None)))
        if not (is_typed and given in allowed[field]):
            raise TuningError(f"{name!r} cannot have {field} = {given!r:.40}")
    return type(default)(**value)


def _tunings(content: bytes, device: torch.device, defaults: Mapping[str, Any]) -> dict[str, Any]:
    try:
        file = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TuningError(f"it is not JSON ({error})") from None
    if (
        not isinstance(file, dict)
        or file.get("format") != FORMAT
        or not isinstance(file.get("tunings"), dict)
    ):
        raise TuningError("it is not a tuning file")
    if file.get("version") != VERSION:
        raise TuningError(f"it has version {file.get('version')!r:.40}, and this distfp8 reads {VERSION}")
    if file.get("gpu") != gpu_name(device):
        raise TuningError(f"it is for {file.get('gpu')!r:.80}, not for {gpu_name(device)!r}")
    if unknown := file["tunings"].keys() - defaults.keys():
        raise TuningError(f"this distfp8 has no tuning {min(unknown)!r:.80}")
    return {name: _decoded(name, value, defaults[name]) for name, value in file["tunings"].items()}


def read(path: str, device: torch.device, defaults: Mapping[str, Any]) -> TuningFile:
    """Its tunings are `defaults` with the file's in their places."""
    try:
        content = Path(path).read_bytes()
        return TuningFile(Path(path).absolute(), content, {**defaults, **_tunings(content, device, defaults)})
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
    except TuningError as error:
        problem = str(error)
    raise TuningError(f"DISTFP8_TUNING={path}: {problem}. Write one with `distfp8 tune --out FILE`.")
