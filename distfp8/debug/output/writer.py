"""Writes the statistics log: `stats.jsonl`, and the same records as Transformer Engine's text."""

import functools
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from distfp8.config_files import printable
from distfp8.debug import world
from distfp8.debug.expert_names import layer_of
from distfp8.debug.output.messages import FILE_NAME, Messages, timestamp
from distfp8.debug.output.reader import LOG_NAME, Record, parse_record
from distfp8.debug.output.write_guard import WriteGuard

# Takes (name, value, step).
ScalarSink = Callable[[str, float, int], object]

_SEPARATOR = " \t\t\t\t "
_ITERATION = re.compile(rb"\t iteration=(\d+) \t")


def _scalar_name(record: Record) -> str:
    return printable(f"{record['layer']}_{record['tensor']}_{record['stat']}")


def _feed(sink: ScalarSink, records: list[Record]) -> None:
    for record in records:
        sink(_scalar_name(record), record["value"], record["step"])


def _strict(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _json_line(record: Record) -> str:
    if not math.isfinite(record["value"] + record["lowest"]["value"] + record["highest"]["value"]):
        ends = {end: {**record[end], "value": _strict(record[end]["value"])} for end in ("lowest", "highest")}
        record = {**record, "value": _strict(record["value"]), **ends}
    return json.dumps(record) + "\n"


def _plain_decimal(value: float) -> str:
    """Seven significant digits or more, and no exponent, which readers of this form would cut off."""
    if not math.isfinite(value):
        return str(value)
    return f"{value:.{max(4, 6 - math.floor(math.log10(abs(value) or 1)))}f}"


def _json_step(line: bytes) -> int | None:
    record = parse_record(line)
    return None if record is None else record["step"]


def _text_step(line: bytes) -> int | None:
    found = _ITERATION.search(line)
    return int(found[1]) if found and line.endswith(b"\n") else None


def _keep_before(path: Path, step: int, step_of: Callable[[bytes], int | None]) -> None:
    """Drops the steps that will be run again, and a torn line. A kill meanwhile leaves the old file."""
    kept = path.with_name(path.name + ".tmp")
    try:
        with path.open("rb") as old, kept.open("wb") as new:
            for line in old:
                found = step_of(line)
                if found is not None and found < step:
                    new.write(line.rstrip(b"\r\n") + b"\n")
        kept.replace(path)
    finally:
        kept.unlink(missing_ok=True)


class LogWriter:
    """Rank 0 writes the files. Each rank feeds its own `sinks`."""

    def __init__(
        self,
        log_dir: Path,
        with_text: bool,
        sinks: dict[str, ScalarSink],
        stats: list[str],
        guard: WriteGuard,
    ) -> None:
        """A tensor's records come in the order of `stats`."""
        self._log_dir, self._sinks, self._guard = log_dir, sinks, guard
        self._stat_order = {stat: position for position, stat in enumerate(dict.fromkeys(stats))}
        self._json = log_dir / LOG_NAME
        self._text = log_dir / "nvdlfw_inspect_statistics_logs" / FILE_NAME if with_text else None
        self._files = {self._json: _json_step} | ({self._text: _text_step} if self._text else {})
        if world.global_rank() == 0:
            guard.write(log_dir, self._create)

    def _create(self) -> None:
        for path in self._files:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def start_at(self, step: int, messages: Messages) -> None:
        """Continues the log at `step`. From step 0, an earlier log is renamed."""
        moved = []
        for path, step_of in self._files.items():
            if not path.exists() or not path.stat().st_size:
                continue
            if step > 0:
                _keep_before(path, step, step_of)
            else:
                numbered = (path.with_name(f"{path.name}.{index}") for index in itertools.count(1))
                moved.append(path.rename(next(free for free in numbered if not free.exists())))
        self._create()
        for path in moved:
            messages.write(logging.WARNING, f"A new run starts at step 0; the old log is now {path}")

    def write(self, records: Iterable[Record]) -> None:
        if not self._guard.ok or (world.global_rank() != 0 and not self._sinks):
            return
        layers: dict[str, int] = {}
        tensors: dict[tuple[str, str], int] = {}
        ordered = sorted(
            records,
            key=lambda record: (
                record["step"],
                layers.setdefault(layer := layer_of(record), len(layers)),
                record.get("expert", -1),
                tensors.setdefault((layer, record["tensor"]), len(tensors)),
                self._stat_order.get(record["stat"], len(self._stat_order)),
            ),
        )
        if world.global_rank() == 0:
            self._guard.write(self._log_dir, lambda: self._append(ordered))
        for name, sink in self._sinks.items():
            # Each library has its own errors for a full disk or a lost connection.
            self._guard.write(name, functools.partial(_feed, sink, ordered), Exception)

    def _append(self, records: list[Record]) -> None:
        with self._json.open("a", encoding="utf-8") as file:
            file.write("".join(map(_json_line, records)))
        if self._text is not None:
            start = f"{timestamp()} - INFO - "
            with self._text.open("a", encoding="utf-8") as file:
                file.writelines(
                    f"{start}{_scalar_name(record)}{_SEPARATOR}iteration={record['step']:06d}"
                    f"{_SEPARATOR}value={_plain_decimal(record['value'])}\n"
                    for record in records
                )
