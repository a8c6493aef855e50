"""Failures that are the user's to fix get one line and an exit status, and no traceback."""

import sys
from collections.abc import Callable

from distfp8.config_files import ConfigError


class RunFailed(RuntimeError):
    """A run that started and cannot go on. The message is one line."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def exit_status(action: Callable[[], object]) -> int:
    try:
        action()
    except (ConfigError, RunFailed) as error:
        # One write, so that the lines of several ranks do not interleave.
        sys.stderr.write(f"distfp8 train: {error}\n")
        return error.status if isinstance(error, RunFailed) else 2
    return 0
