"""Keeps a failure to write from ending the training."""

import contextlib
import warnings
from collections.abc import Iterator

from distfp8.config_files import printable


class Fuse:
    """The first failure stops all of this rank's output. The rank still takes part in every collective."""

    def __init__(self) -> None:
        self.intact = True

    @contextlib.contextmanager
    def writing(self, target: object, failures: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except failures as error:
            self.intact = False
            cause = getattr(error, "strerror", None) or repr(error)
            text = f"cannot write to {target}: {cause}. This rank's debug output stops here; training goes on"
            warnings.warn(printable(text), RuntimeWarning, stacklevel=1)
