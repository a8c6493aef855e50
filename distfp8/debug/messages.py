"""The message log. Rank 0 writes it; the others' messages reach it on the next logged step."""

import datetime
import logging
import os
import sys
from pathlib import Path

import torch.distributed as dist

FILE_NAME = "nvdlfw_inspect_globalrank-0.log"

Message = tuple[int, str]


def global_rank() -> int:
    """Also before the process group exists."""
    return (
        dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))
    )


def timestamp() -> str:
    return datetime.datetime.now().isoformat(" ", "milliseconds").replace(".", ",")


def one_line(text: str) -> str:
    """A name or a message cannot start a line of its own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Messages:
    def __init__(self, log_dir: Path) -> None:
        self._path = log_dir / "nvdlfw_inspect_logs" / FILE_NAME
        self._logged: set[object] = set()
        self._written: set[str] = set()
        self.unsent: list[Message] = []

    def log(self, level: int, text: str, layer: str | None, key: object) -> None:
        """Once for each `key` and layer."""
        if (key, layer) in self._logged:
            return
        self._logged.add((key, layer))
        text = text if layer is None else f"LAYER={layer}: {text}"
        if global_rank() == 0:
            self.write(level, text)
            return
        self.unsent.append((level, text))
        if level >= logging.WARNING:
            self._show(f"rank {global_rank()}: {text}")

    def write(self, level: int, text: str, show: bool = True) -> None:
        self._written.add(text)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{timestamp()} - {logging.getLevelName(level)} - {one_line(text)}\n")
        if show and level >= logging.WARNING:
            self._show(text)

    def take_unsent(self) -> list[Message]:
        unsent, self.unsent = self.unsent, []
        return unsent

    def receive(self, rank: int, messages: list[Message]) -> None:
        for level, text in messages if global_rank() == 0 else ():
            if text not in self._written:
                self._written.add(text)
                self.write(level, f"{text} (rank {rank})", show=False)

    def close(self) -> None:
        for level, text in self.take_unsent():
            if level < logging.WARNING:
                self._show(f"rank {global_rank()}: {text}")

    def _show(self, text: str) -> None:
        print(f"distfp8: {one_line(text)}", file=sys.stderr, flush=True)
