"""The message log. Rank 0 writes it; the others' messages reach it on the next logged step."""

import contextlib
import datetime
import logging
import sys
from collections import OrderedDict
from pathlib import Path

from distfp8.config_files import printable
from distfp8.debug import world
from distfp8.debug.output.write_guard import WriteGuard

FILE_NAME = "nvdlfw_inspect_globalrank-0.log"
MAX_REMEMBERED, MAX_UNSENT = 2**15, 2**10

Message = tuple[int, str]


def timestamp() -> str:
    return datetime.datetime.now().isoformat(" ", "milliseconds").replace(".", ",")


def _append(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


class _Recent:
    """The keys that came last. A caller may bring a new one at every step."""

    def __init__(self) -> None:
        self._keys: OrderedDict[object, None] = OrderedDict()

    def add(self, key: object) -> bool:
        """Whether it is new."""
        is_new = key not in self._keys
        self._keys[key] = None
        self._keys.move_to_end(key)
        if len(self._keys) > MAX_REMEMBERED:
            self._keys.popitem(last=False)
        return is_new


class Messages:
    def __init__(self, log_dir: Path, guard: WriteGuard) -> None:
        self._path = log_dir / "nvdlfw_inspect_logs" / FILE_NAME
        self._guard, self._logged, self._written = guard, _Recent(), _Recent()
        self.unsent: list[Message] = []

    def log(self, level: int, text: str, layer: str | None = None, key: object = None) -> None:
        """Once for each layer and `key`, or else for each layer and text."""
        if not self._logged.add((key or text, layer)):
            return
        text = text if layer is None else f"LAYER={layer}: {text}"
        if world.global_rank() == 0:
            self.write(level, text)
            return
        if len(self.unsent) == MAX_UNSENT:
            self.show_unsent()
        self.unsent.append((level, text))
        if level >= logging.WARNING:
            self._show(f"rank {world.global_rank()}: {text}")

    def write(self, level: int, text: str, show: bool = True) -> None:
        self._written.add(text)
        line = f"{timestamp()} - {logging.getLevelName(level)} - {printable(text)}\n"
        self._guard.write(self._path, lambda: _append(self._path, line))
        if show and level >= logging.WARNING:
            self._show(text)

    def take_unsent(self) -> list[Message]:
        unsent, self.unsent = self.unsent, []
        return unsent

    def receive(self, rank: int, messages: list[Message]) -> None:
        for level, text in messages if world.global_rank() == 0 else ():
            if self._written.add(text):
                self.write(level, f"{text} (rank {rank})", show=False)

    def show_unsent(self) -> None:
        """Warnings have been shown already."""
        for level, text in self.take_unsent():
            if level < logging.WARNING:
                self._show(f"rank {world.global_rank()}: {text}")

    def _show(self, text: str) -> None:
        # It may go to the same full disk.
        with contextlib.suppress(OSError):
            print(f"distfp8: {printable(text)}", file=sys.stderr, flush=True)
