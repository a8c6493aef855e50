"""Runs the commands of docs/walkthrough.md, as they are written there."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

from distfp8 import cli

ROOT = Path(__file__).parents[2]


def run(command, folder):
    program, *words = shlex.split(command)
    if program == "distfp8":
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
            assert cli.main(words) == 0
        return output.getvalue()
    assert program == "torchrun"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *words],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def errors(output):
    return [float(number) for number in re.findall(r"([\d.]+)% away", output)]


def test_the_walkthrough(tmp_path, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs" / "walkthrough.md").read_text()
    commands = re.findall(r"^\$ (.*)", page.replace("\\\n", ""), re.MULTILINE)
    before, report, after, report_after = (run(command, tmp_path) for command in commands)

    assert "1 tensor over a limit. The earliest is blocks.3.fc2 activation:" in report
    assert "first at step 12" in report and "rank 1 stands apart: cur_amax 1e+06" in report
    assert (tmp_path / "runs" / "before" / "report.html").exists()
    shown = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert yaml.safe_load((tmp_path / "runs" / "fix.yaml").read_text())["fix_1"] == shown["fix_1"]

    undisturbed, _, harmed = errors(before)
    assert harmed > 5 * undisturbed and errors(after)[-1] < 1.2 * undisturbed
    assert "No FP8 cast is over a limit." in report_after
