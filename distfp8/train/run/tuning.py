"""The tuning file of a run: checked before a rank starts, and kept in the run's folder."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from distfp8.config_files import ConfigError
from distfp8.train.console import complain
from distfp8_kernels import backend, environment, reference

if TYPE_CHECKING:
    from distfp8_kernels.gpu.runtime.tuning_file import TuningFile

RESOLVED_TUNING = "resolved_tuning.json"


def checked_tuning(device: torch.device) -> "TuningFile | None":
    if not environment.tuning_variable():
        return None
    from distfp8_kernels.gpu.runtime import tuning, tuning_file

    try:
        return tuning.loaded_file(device)
    except tuning_file.TuningError as error:
        raise ConfigError(str(error)) from None


def tuning_in_use(device: torch.device) -> "TuningFile | None":
    return None if backend.backend_for(torch.empty(0, device=device)) is reference else checked_tuning(device)


def _replace(copy: Path, content: bytes | None, step: int) -> None:
    before = copy.read_bytes() if copy.exists() else None
    if before == content:
        return
    if step:
        complain(f"DISTFP8_TUNING differs from that before step {step}, so sums may run in another order")
    # If one is there, the steps that ran since were lost, and it is still the one that led here.
    earlier = copy.with_stem(f"{copy.stem}_before_step_{step}")
    if before is not None and not earlier.exists():
        earlier.write_bytes(before)
    if content is None:
        copy.unlink()
    else:
        copy.write_bytes(content)


def record_tuning(folder: Path, device: torch.device, step: int) -> None:
    """A file that earlier steps ran with stays beside it."""
    file = tuning_in_use(device)
    try:
        _replace(folder / RESOLVED_TUNING, None if file is None else file.content, step)
    except OSError as error:
        complain(f"cannot write {folder / RESOLVED_TUNING}: {error.strerror}")
