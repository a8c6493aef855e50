"""The time and memory of `distfp8 report --html` on synthetic logs of a million records."""

import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.processes import environment
from harness.timing import Row, table

TENSORS = ("activation", "weight", "gradient")
TYPICAL = {"underflows%": 0.01, "mse": 0.0007, "std": 1.0, "cur_amax": 4.0}
# (layers, logged steps). The second has nearly as many series as the report holds in memory.
LOGS = ((320, 261), (4166, 21))


def write_log(folder: Path, layers: int, steps: int) -> int:
    """Returns the number of records."""
    noise, keys = random.Random(0), list(itertools.product(range(layers), TENSORS, TYPICAL))
    with (folder / "stats.jsonl").open("w") as file:
        for step, (layer, tensor, stat) in itertools.product(range(steps), keys):
            value = TYPICAL[stat] * noise.uniform(0.8, 1.2)
            record = {"step": step, "layer": f"layers.{layer // 4}.linear{layer % 4}", "tensor": tensor}
            record |= {"stat": stat, "value": value, "lowest": {"rank": 0, "value": 0.9 * value}}
            file.write(json.dumps(record | {"highest": {"rank": 1, "value": 1.1 * value}}) + "\n")
    return steps * len(keys)


def _report(*arguments: str) -> resource.struct_rusage:
    # A child's peak memory starts at its parent's, which is why this process imports no torch.
    command = [sys.executable, "-m", "distfp8", "report", *arguments]
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return usage


def _row(layers: int, steps: int, idle: resource.struct_rusage) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        records, usage = write_log(Path(folder), layers, steps), _report(folder, "--html")
        page = (Path(folder) / "report.html").stat().st_size
    return {
        "Series": records // steps,
        "Logged steps": steps,
        "Records": records,
        "CPU time, s": usage.ru_utime + usage.ru_stime,
        "Memory beyond start-up, MB": (usage.ru_maxrss - idle.ru_maxrss) * 1024 / 1e6,
        "Page, MB": page / 1e6,
    }


if __name__ == "__main__":
    start_up = _report("--help")
    print(f"Each layer has {len(TENSORS)} tensors with {len(TYPICAL)} statistics: a series each.\n")
    print(table([_row(*log, start_up) for log in LOGS]))
