"""`distfp8 tune`, with a row for each candidate."""

from collections.abc import Iterator
from itertools import islice

from distfp8.bench.sweep import sweep
from harness.timing import Row


def measure(device: str, toy: bool) -> Iterator[Row]:
    # `distfp8 tune --toy` tries the rest.
    for outcome in islice(sweep(device, toy), 2 if toy else None):
        for row in outcome.rows:
            winner = f"{outcome.winner} ({outcome.verdict})" if row is outcome.rows[0] else ""
            yield {"tuning": outcome.tuning, **row, "candidate": str(row["candidate"]), "winner": winner}
