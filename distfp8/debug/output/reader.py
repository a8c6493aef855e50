"""Reads `stats.jsonl`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LOG_NAME = "stats.jsonl"
_MAX_LINE_BYTES = 2**20

Record = dict[str, Any]


def parse_record(line: bytes) -> Record | None:
    """The record on a line, with floats for all values; None if the line holds none."""
    try:
        record = json.loads(line)
        compared = [record, record["replicas"]] if "replicas" in record else [record]
        ends = [each[end] for each in compared for end in ("lowest", "highest")]
        for holder in (record, *ends):
            holder["value"] = float(holder["value"])
        numbers = (record["step"], record.get("expert", 0), *(end["rank"] for end in ends))
        names = (record["layer"], record["tensor"], *(each["stat"] for each in compared))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return record if all(type(n) is int for n in numbers) and all(type(n) is str for n in names) else None


def iter_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Streams the records of a log, given its folder or its file."""
    file = Path(path) / LOG_NAME if Path(path).is_dir() else Path(path)
    with file.open("rb") as lines:
        for number, line in enumerate(iter(lambda: lines.readline(_MAX_LINE_BYTES), b""), 1):
            if len(line) == _MAX_LINE_BYTES:
                raise ValueError(f"{file}:{number}: not a statistics record")
            record = parse_record(line)
            if record is not None:
                yield record
            # A last line with no end was being written when the run stopped.
            elif line.strip() and line.endswith(b"\n") and (line.rstrip().endswith(b"}") or lines.read(1)):
                raise ValueError(f"{file}:{number}: not a statistics record")


def read_log(path: str | os.PathLike[str]) -> list[Record]:
    """The records of a log as dicts, given its folder or its file. A torn last line is left out."""
    return list(iter_records(path))
