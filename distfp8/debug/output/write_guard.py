"""Keeps a failure to write from ending the training."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable

import torch.distributed as dist

from distfp8.config_files import printable
from distfp8.debug import world

# Tells a process's debug sessions apart in the ranks' store.
_serials = itertools.count()


class WriteGuard:
    """The first failure stops all of this rank's output. The rank still takes part in every collective."""

    def __init__(self) -> None:
        self.ok = True
        self._serial = next(_serials) if world.size() > 1 else "early"

    def write(
        self, target: object, action: Callable[[], object], failures: type[Exception] = OSError
    ) -> None:
        """Runs `action`, unless a write has failed before. `target` is for the warning."""
        try:
            if self.ok:
                action()
        except failures as error:
            self.ok = False
            # Rank 0 has the log, and is often the only one whose output is shown.
            if self._is_first_to_fail() or world.rank() == 0:
                cause = getattr(error, "strerror", None) or repr(error)
                effect = (
                    f"Debug output stops on rank {world.rank()} and any other that fails; training goes on"
                )
                warnings.warn(printable(f"cannot write to {target}: {cause}. {effect}"), stacklevel=1)

    def _is_first_to_fail(self) -> bool:
        """A disk that all ranks share fails them all."""
        if dist.group.WORLD is None or world.size() == 1:
            return True
        # torchrun keeps its store when it restarts the ranks.
        key = f"distfp8/failed writes/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._serial}"
        # A store in a file may be on that disk.
        with contextlib.suppress(RuntimeError):
            return dist.group.WORLD.get_group_store().add(key, 1) == 1
        return True
