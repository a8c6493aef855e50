"""The run's folder and its metrics.jsonl."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import yaml

from distfp8.config_files import ConfigError
from distfp8.debug.reader import LOG_NAME
from distfp8.train.config import Config

METRICS, RESOLVED_CONFIG = "metrics.jsonl", "resolved_config.yaml"


def check_out_dir(folder: str) -> None:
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


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"out_dir: cannot write {error.filename or 'there'}: {error.strerror}") from None


def claim_out_dir(config: Config, cleanup: contextlib.ExitStack) -> Path:
    """Makes the folder, and locks it until `cleanup` ends or the process does."""
    with _writing():
        folder = _fresh_folder() if config.out_dir is None else Path(config.out_dir)
        folder.mkdir(parents=True, exist_ok=True)
        lock = cleanup.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"out_dir {folder} is in use by a run that is still going") from None
    except OSError as error:
        # Some cluster file systems have no locks, which is no reason not to train.
        warnings.warn(f"cannot lock {folder} against a second run: {error.strerror}", stacklevel=1)
    return folder


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    """A kill meanwhile leaves the old file."""
    temporary = path.with_name(path.name + ".tmp")
    with open(temporary, "wb") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def _metrics_before(path: Path, step: int) -> Iterator[bytes]:
    with open(path, "rb") as lines:
        for line in lines:
            # A kill can tear the last line.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] < step:
                    yield line.rstrip() + b"\n"


def start_logs(folder: Path, config: Config, step: int) -> None:
    """Records the config, and drops the metrics of the steps that will be run again."""
    # Without out_dir, the file can be handed straight back to repeat the run.
    settings = dataclasses.asdict(dataclasses.replace(config, out_dir=None))
    with _writing():
        _replace(folder / RESOLVED_CONFIG, [yaml.safe_dump(settings, sort_keys=False).encode()])
        (folder / METRICS).touch()
        _replace(folder / METRICS, _metrics_before(folder / METRICS, step))


def sync_logs(folder: Path) -> None:
    """Before a checkpoint: a crash of the machine must not lose steps that will never be run again."""
    for name in (METRICS, LOG_NAME):
        with contextlib.suppress(OSError), open(folder / name, "rb+") as file:
            os.fsync(file.fileno())


def append_metrics(folder: Path, record: Mapping[str, float]) -> None:
    """JSON has no NaN or infinity, so they become strings, as in stats.jsonl."""
    strict = {key: value if math.isfinite(value) else str(value) for key, value in record.items()}
    with open(folder / METRICS, "a") as file:
        file.write(json.dumps(strict, allow_nan=False) + "\n")
