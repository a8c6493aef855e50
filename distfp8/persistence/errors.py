"""One rank's failure becomes the same error on all, so that none is left waiting."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint that cannot be saved or loaded. The message is one line, and names path and cause."""


def world() -> tuple[int, int]:
    """(rank, size), also with no process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather(value: T) -> list[T]:
    values: list[Any] = [value] * world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def first_few(names: Sequence[object]) -> str:
    """For messages: the start of a list that may be long."""
    return ", ".join(map(str, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, CheckpointError | OSError) else f"{type(error).__name__}: {text}"


def _shared(causes: Mapping[int, str]) -> CheckpointError:
    first = causes[min(causes)]
    ranks = sorted(rank for rank, cause in causes.items() if cause == first)
    return CheckpointError(first if len(ranks) == world()[1] else f"{first} (on rank {first_few(ranks)})")


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """Around work that takes no collective: if it raises on one rank, it raises on all."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    causes = gather(None if failure is None else _cause(failure))
    if failed := {rank: cause for rank, cause in enumerate(causes) if cause is not None}:
        raise _shared(failed) from failure


@contextlib.contextmanager
def sharing_dcp_errors() -> Iterator[None]:
    """Around `dcp.save` and `dcp.load`, which share their ranks' failures but raise a BaseException."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        failures = {rank: failure for rank, (failure, _) in error.failures.items()}
        for failure in failures.values():
            if not isinstance(failure, Exception):
                raise failure from None
        raise _shared({rank: _cause(failure) for rank, failure in failures.items()}) from error


@contextlib.contextmanager
def checked_folder(verb: str, path: str | os.PathLike[str]) -> Iterator[Path]:
    """Checks that the ranks mean the same folder, and names it in every error."""
    try:
        with sharing_errors():
            if not os.fspath(path) or "://" in os.fspath(path):
                raise CheckpointError("the path must be that of a folder in a mounted file system")
            folder = Path(os.path.abspath(path))
        folders = gather(folder)
        for rank, theirs in enumerate(folders):
            if theirs != folders[0]:
                raise CheckpointError(f"rank 0 was given {folders[0]}, but rank {rank} was given {theirs}")
        yield folder
    except CheckpointError as error:
        raise CheckpointError(f"cannot {verb} checkpoint {path}: {error}") from error.__cause__
