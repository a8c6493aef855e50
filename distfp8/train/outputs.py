"""The run's folder and its metrics.jsonl."""

import dataclasses
import itertools
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist
import yaml

from distfp8.config_files import ConfigError
from distfp8.train.config import Config

METRICS = "metrics.jsonl"


def _taken(folder: str | Path, name: str) -> ConfigError:
    return ConfigError(f"out_dir {folder} already holds a run's {name}; choose another folder or remove it")


def check_out_dir(folder: str) -> None:
    for name in (METRICS, "stats.jsonl"):
        if os.path.exists(os.path.join(folder, name)):
            raise _taken(folder, name)
    path = Path(folder).absolute()
    nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to out_dir {folder}: {nearest} is not a writable folder")


def _fresh_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _claim(config: Config) -> Path:
    try:
        folder = _fresh_folder() if config.out_dir is None else Path(config.out_dir)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # Exclusive, because two runs started together can both have passed check_out_dir.
            (folder / METRICS).touch(exist_ok=False)
        except FileExistsError:
            raise _taken(folder, METRICS) from None
        # Without out_dir, the file can be handed straight back to repeat the run.
        settings = dataclasses.asdict(dataclasses.replace(config, out_dir=None))
        (folder / "resolved_config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    except OSError as error:
        raise ConfigError(f"out_dir: cannot write {error.filename}: {error.strerror}") from None
    return folder


def claim_out_dir(config: Config) -> Path:
    """Collective. Rank 0 makes the folder; every rank returns it, or raises the same error."""
    outcome: list[Path | ConfigError] = [Path()]
    if dist.get_rank() == 0:
        try:
            outcome[0] = _claim(config)
        except ConfigError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], ConfigError):
        raise outcome[0]
    return outcome[0]


def append_metrics(folder: Path, record: Mapping[str, float]) -> None:
    """JSON has no NaN or infinity, so they become strings, as in stats.jsonl."""
    strict = {key: value if math.isfinite(value) else str(value) for key, value in record.items()}
    with open(folder / METRICS, "a") as file:
        file.write(json.dumps(strict, allow_nan=False) + "\n")
