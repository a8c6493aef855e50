"""Summarizes a log that has too many tensors for memory, and keeps those that the report could name.

The records are sorted by tensor on disk, so each tensor is still judged by all of its steps.
"""

import contextlib
import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from distfp8.debug.expert_names import layer_of
from distfp8.debug.output.reader import Record
from distfp8.debug.report.findings import MEASURES, Findings
from distfp8.debug.report.summary import FullLog, Summary, TensorLog, TooManySeries


def summarize_on_disk(records: Iterable[Record], max_series: int) -> Summary:
    # Python can be built without it, and only these logs need it.
    import sqlite3

    try:
        # With no name, the database is a temporary file that outlives no process.
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE log (layer, tensor, record)")
            database.executemany("INSERT INTO log VALUES (?, ?, ?)", map(_row, records))
            return _summarize(database, max_series)
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot sort the log in a temporary file: {error}; TMPDIR says where") from None


def _row(record: Record) -> tuple[str, str, str]:
    # SQLite refuses the lone surrogates that a name may hold.
    return ascii(layer_of(record)), ascii(record["tensor"]), json.dumps(record)


def _summarize(database: Any, max_series: int) -> Summary:
    rows = database.execute("SELECT layer, tensor, rowid, record FROM log ORDER BY layer, tensor, rowid")
    kept: list[tuple[int, TensorLog]] = []
    tensors = flagged = series = 0
    for _, group in itertools.groupby(rows, key=operator.itemgetter(0, 1)):
        first = next(group)
        log = _judged((json.loads(row[3]) for row in itertools.chain([first], group)), max_series // 2)
        kept.append((first[2], log))
        tensors, series = tensors + 1, series + log.size
        flagged += any(one.steps_over for one in log.series.values())
        if series > max_series:
            kept = _worst(kept, max_series // 2)
            series = sum(log.size for _, log in kept)
    chosen = [(ascii(log.layer), ascii(log.tensor)) for _, log in _worst(kept, max_series // 2)]
    del kept
    database.execute("CREATE TABLE chosen (layer, tensor, PRIMARY KEY (layer, tensor))")
    database.executemany("INSERT INTO chosen VALUES (?, ?)", chosen)
    rows = database.execute("SELECT record FROM log WHERE (layer, tensor) IN chosen ORDER BY rowid")
    summary = Summary(json.loads(row[0]) for row in rows)
    summary.whole = FullLog(tensors, flagged)
    return summary


def _judged(records: Iterator[Record], max_series: int) -> TensorLog:
    first = next(records)
    try:
        (log,) = Summary(itertools.chain([first], records), max_series).tensors.values()
    except TooManySeries:
        raise ValueError(
            f"the {first['tensor']} of {first['layer']} has more than {max_series:,} statistics of different "
            "names; choose fewer with --steps"
        ) from None
    return log


def _rankings(findings: Findings) -> list[list[TensorLog]]:
    """Each order in which the report lists tensors."""
    casts = [findings.violations, sorted(findings.violations, key=lambda cast: -cast.series.steps_over)]
    casts += [findings.worst(measure) for measure in (*MEASURES, "mse")]
    return [
        [log for log, _ in findings.non_finite],
        *([cast.log for cast in ranking] for ranking in casts),
        [log for log, *_ in findings.spikes],
        [log for log, _ in findings.balances],
        [apart.log for apart in findings.apart],
        *(findings.largest().values() if not findings.judged else ()),
        findings.logs,
    ]


def _worst(kept: list[tuple[int, TensorLog]], room: int) -> list[tuple[int, TensorLog]]:
    """The first of every ranking, then the second, while there is room. Each has its place in the log."""
    summary = Summary(())
    summary.tensors = {(log.layer, log.tensor): log for _, log in sorted(kept, key=operator.itemgetter(0))}
    chosen: set[int] = set()
    rankings = _rankings(Findings(summary))
    places = ((place, log) for ranking in rankings for place, log in enumerate(ranking))
    for _, log in sorted(places, key=operator.itemgetter(0)):
        if id(log) not in chosen and log.size <= room:
            chosen.add(id(log))
            room -= log.size
    return [pair for pair in kept if id(pair[1]) in chosen]
