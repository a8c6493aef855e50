"""The arguments of `distfp8 report`, and what it does with them."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from distfp8.config_files import MAX_SIZE, printable
from distfp8.debug.output.reader import LOG_NAME, Record, iter_records
from distfp8.debug.report.findings import Findings
from distfp8.debug.report.large_logs import summarize_on_disk
from distfp8.debug.report.page import render_page
from distfp8.debug.report.suggest import suggested_config
from distfp8.debug.report.summary import Summary, TooManySeries
from distfp8.debug.report.terminal import print_report

_DEFAULT_TOP = 5
# Of about 2 kB each.
MAX_SERIES = 50_000


def at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d*):(\d*)|(\d+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST, FIRST:, :LAST or one step, not {text!r}")
    steps = range(int(match[1] or match[3] or 0), int(match[2] or match[3] or sys.maxsize) + 1)
    if not steps:
        raise argparse.ArgumentTypeError(f"{text} ends before it starts")
    return steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] LOG_DIR [--html [FILE]] [--suggest [FILE]] [--top N] [--steps FIRST:LAST]"
    parser.add_argument(
        "log", type=Path, metavar="LOG_DIR", help="the debugger's log_dir, or its stats.jsonl"
    )
    parser.add_argument(
        "--html",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="write a page of heat maps and curves (default: LOG_DIR/report.html)",
    )
    parser.add_argument(
        "--suggest",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="write a debug config that mends the bad casts (default: print it, and nothing else)",
    )
    parser.add_argument(
        "--top", type=at_least_one, metavar="N", help=f"rows in each table (default: {_DEFAULT_TOP})"
    )
    parser.add_argument(
        "--steps", type=_steps, metavar="FIRST:LAST", help="read only these steps; both ends are included"
    )


def run(args: argparse.Namespace) -> int:
    try:
        _report(args)
    except BrokenPipeError:
        return 1
    except (OSError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"distfp8 report: {printable(named or str(error))}", file=sys.stderr)
        return 1
    return 0


def _report(args: argparse.Namespace) -> None:
    log = args.log / LOG_NAME if args.log.is_dir() else args.log
    if args.log.is_dir() and not log.exists() and (below := list(args.log.glob(f"*/{LOG_NAME}"))):
        newest = max(below, key=lambda path: path.stat().st_mtime).parent
        raise ValueError(f"{args.log} has no {LOG_NAME}; give one of the runs in it, such as {newest}")
    page = log.with_name("report.html") if args.html is True else args.html
    only_yaml = args.suggest is True
    config = None if only_yaml else args.suggest
    if only_yaml and args.top and not page:
        raise ValueError("--top shortens the tables, and --suggest with no FILE prints none")
    _check_outputs(log, [path for path in (page, config) if path])

    summary = _summarize(log, args.steps)
    if not summary.steps:
        raise ValueError(f"{log} has no records" + (" at those steps" if args.steps else ""))
    findings, top = Findings(summary), args.top or _DEFAULT_TOP

    # Files come first, so that a pager that quits early does not lose them.
    if page:
        _write(page, render_page(findings, top, title=log.absolute().parent.name))
    suggestion = suggested_config(findings) if args.suggest else ""
    if len(suggestion) > MAX_SIZE:
        print(
            "The suggestion is too long to load. Keep its first sections: those failed first.",
            file=sys.stderr,
        )
    if config:
        _write(config, suggestion)
    if only_yaml:
        sys.stdout.write(suggestion)
    else:
        print_report(findings, top)
    sys.stdout.flush()
    for path in filter(None, (page, config)):
        print(f"Wrote {printable(str(path))}", file=sys.stderr)


def _summarize(log: Path, steps: range | None) -> Summary:
    def records() -> Iterator[Record]:
        return (record for record in iter_records(log) if steps is None or record["step"] in steps)

    with contextlib.suppress(TooManySeries):
        return Summary(records(), MAX_SERIES)
    if not log.is_file():
        raise ValueError(f"{log} has so many tensors that it must be read twice; give a file, not a pipe")
    return summarize_on_disk(records(), MAX_SERIES)


def _check_outputs(log: Path, outputs: list[Path]) -> None:
    """Refuses before the log is read, which can take a while."""
    taken = {log.resolve(): "the log"}
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"writing {path} would overwrite {taken[path.resolve()]}")
        if path.is_dir():
            raise ValueError(f"{path} is a folder; give a file name")
        taken[path.resolve()] = "the page"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
