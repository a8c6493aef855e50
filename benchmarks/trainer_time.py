"""The losses and the wall-clock time of `make train` on CPU ranks."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.processes import environment
from harness.timing import ROOT, Row, table

SETTINGS = ("", "fp8.recipe=current", "fp8.recipe=none")


def _row(setting: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        command = [ROOT / "launch/local.sh", "device=cpu", f"out_dir={folder}/run", *setting.split()]
        started = time.perf_counter()
        subprocess.run(command, env=environment(PYTHON=sys.executable), stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - started
        records = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    return {
        "Command": f"`make train ARGS={setting}`" if setting else "`make train`",
        "First loss": records[0]["loss"],
        "Last loss": records[-1]["loss"],
        "Validation loss": records[-1]["val_loss"],
        "Time, with start-up": f"{seconds:.0f} s",
    }


if __name__ == "__main__":
    print("The tiny model at TP=2 with SP, one seed.", table([_row(each) for each in SETTINGS]), sep="\n\n")
