"""Takes the CPU figures of the docs, and writes results.md, results.json and log.txt.

Each part is a script that prints Markdown, and also runs by itself. Timed parts have the machine alone.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from harness import processes
from harness.timing import ROOT, Row, machine, table

FOLDER = Path(__file__).parent
PARTS = {
    "host_cost": "Host cost",
    "traffic": "Memory traffic",
    "saved_bytes": "Bytes saved for backward",
    "state_bytes": "Bytes of training state",
    "peak_memory": "Peak memory",
    "expert_costs": "Experts",
    "growth": "Growth with depth",
    "communication": "Communication",
    "debugger": "The debugger",
    "report_cost": "The report",
    "trainer_time": "The trainer",
}
# These only count, so they share the machine.
UNTIMED = ("traffic", "saved_bytes", "state_bytes", "peak_memory")
PART_SECONDS = 3600
_TABLE = re.compile(r"^(?:\|.*\|\n?)+", re.MULTILINE)


def _value(cell: str) -> float | str:
    return float(cell.replace(",", "")) if re.fullmatch(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]\d+)?", cell) else cell


def rows_of(markdown: str) -> list[Row]:
    header, _, *lines = ([cell.strip() for cell in line[1:-1].split("|")] for line in markdown.splitlines())
    return [dict(zip(header, map(_value, line), strict=True)) for line in lines]


def _run(name: str, scratch: Path) -> Row:
    print(f"Running {name}", flush=True)
    command, output = [sys.executable, str(FOLDER / f"{name}.py")], scratch / f"{name}.md"
    started = time.monotonic()
    settings = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "DISTFP8_BACKEND": ""}
    problem = processes.run(command, output, PART_SECONDS, scratch / f"{name}.log", **settings)
    # The machine is described once, at the top.
    text = _TABLE.sub(lambda found: found[0] * (not found[0].startswith("| CPU | cores")), output.read_text())
    return {
        "seconds": round(time.monotonic() - started),
        "problem": problem,
        "markdown": text.strip(),
        "tables": [rows_of(found) for found in _TABLE.findall(text)],
    }


def _write(results: Row, scratch: Path, out: Path) -> str:
    parts = {name: results["parts"][name] for name in PARTS if name in results["parts"]}
    blocks = ["# distfp8 on a CPU", table([results["machine"] | {"minutes": results["seconds"] / 60}])]
    for name, part in parts.items():
        failure = part["problem"] and f"**Failed: {part['problem']}.** See log.txt."
        blocks += [
            f"## {PARTS[name]}",
            f"`benchmarks/{name}.py`, {part['seconds']} s.",
            part["markdown"],
            failure,
        ]
    text = "\n\n".join(filter(None, blocks)) + "\n"
    (out / "results.md").write_text(text)
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    logs = (f"===== {name}\n{(scratch / f'{name}.log').read_text()}" for name in parts)
    (out / "log.txt").write_text("\n".join(logs))
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "bench", help="default: runs/bench")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS)
    )
    options, started = parser.parse_args(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    names = [name for name in PARTS if name in options.only]
    turns = [[name for name in names if name in UNTIMED], *([name] for name in names if name not in UNTIMED)]
    results: Row = {"machine": machine("cpu"), "parts": {}}
    with tempfile.TemporaryDirectory() as folder:
        for turn in filter(None, turns):
            found = processes.side_by_side(lambda name: _run(name, Path(folder)), turn, len(turn))
            results["parts"] |= zip(turn, found, strict=True)
            results["seconds"] = round(time.monotonic() - started)
            text = _write(results, Path(folder), options.out)
    print(f"\n{text}\nWrote {options.out / 'results.md'}")
    return int(any(part["problem"] for part in results["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
