"""The run's folder and who may write to it."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from distfp8.config_files import ConfigError
from distfp8.debug.output.messages import FILE_NAME
from distfp8.debug.output.reader import LOG_NAME
from distfp8.train.config.arguments import as_yaml
from distfp8.train.config.schema import Config
from distfp8.train.console import complain
from distfp8.train.run.metrics import METRICS

RESOLVED_CONFIG = "resolved_config.yaml"
_STATISTICS = (LOG_NAME, f"nvdlfw_inspect_statistics_logs/{FILE_NAME}")


def check_out_dir(folder: str) -> None:
    if "://" in folder:
        raise ConfigError(f"out_dir must be a folder in a mounted file system, not the URL {folder}")
    path = Path(folder).absolute()
    nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to out_dir {folder}: {nearest} is not a writable folder")


def _fresh_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    folder, attempts = Path("runs", stamp), itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = Path("runs", f"{stamp}-{next(attempts)}")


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
        complain(f"cannot lock {folder} against a second run: {error.strerror}")
    return folder


def _record_config(folder: Path, config: Config) -> None:
    """A kill meanwhile leaves the old file. Without out_dir, it can be handed back to repeat the run."""
    settings = dataclasses.asdict(dataclasses.replace(config, out_dir=None))
    temporary = folder / f"{RESOLVED_CONFIG}.tmp"
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(as_yaml(settings))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(folder / RESOLVED_CONFIG)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def _start_new(folder: Path, config: Config) -> None:
    try:
        # Where locks do not reach other machines, this decides between two runs that start at once.
        (folder / METRICS).touch(exist_ok=False)
    except FileExistsError:
        raise ConfigError(f"out_dir {folder} is in use by a run that has just started") from None
    try:
        _record_config(folder, config)
    except OSError:
        (folder / METRICS).unlink()
        raise


def start_logs(folder: Path, config: Config, step: int, is_new: bool) -> None:
    """A new run needs a folder that it can write to. One that goes on makes do."""
    if is_new:
        with _writing():
            _start_new(folder, config)
        return
    try:
        # From step 0 the debugger would keep the first attempt's statistics as another run's.
        for name in _STATISTICS if step == 0 else ():
            (folder / name).unlink(missing_ok=True)
        _record_config(folder, config)
    except OSError as error:
        complain(f"cannot update {error.filename or folder / RESOLVED_CONFIG}: {error.strerror}")


def sync_logs(folder: Path) -> None:
    """Before a checkpoint: a crash of the machine must not lose steps that will never be run again."""
    for name in (METRICS, *_STATISTICS):
        with contextlib.suppress(OSError), open(folder / name, "rb+") as file:
            os.fsync(file.fileno())
