"""Logs with very many steps or layers. The limits are lowered, so that small logs go beyond them."""

import math
import random
import tracemalloc

import pytest

from distfp8.debug.report import command, timeline
from report_logs import healthy, record, run_report, write_log


def lower_limits(monkeypatch):
    monkeypatch.setattr(command, "MAX_SERIES", 240)
    monkeypatch.setattr(timeline, "MAX_CELLS", 4000)
    monkeypatch.setattr(timeline, "MAX_COLUMNS", 64)


SHAPES = {
    "steps": lambda index: (index, "fc"),
    "layers": lambda index: (1, f"experts.{index}.fc"),
    "both": lambda index: (index, f"Layer_{index}"),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_memory_does_not_grow_with_the_records(tmp_path, monkeypatch, capsys, shape):
    lower_limits(monkeypatch)
    peaks = []
    for count in (600, 600, 2400):
        write_log(tmp_path, (record(*shape(index), "weight", "underflows%", 9.0) for index in range(count)))
        tracemalloc.start()
        assert run_report(tmp_path, "--html", "--suggest", tmp_path / "fix.yaml") == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Keeping as little as 60 bytes of each record would show.
    assert peaks[2] - peaks[1] < 100_000


def test_summarizing_on_disk_changes_no_verdict_and_no_row(tmp_path, monkeypatch, capsys):
    draw, layers = random.Random(0), [f"blocks.{index}.fc\udc80" for index in range(60)]
    faults = [
        lambda: {"underflows%": draw.uniform(0, 20)},
        lambda: {"overflows%": draw.uniform(0, 1)},
        lambda: {"mse": draw.uniform(0, 0.1)},
        lambda: {"cur_amax": (99.0, (0, 4.0), (1, draw.uniform(40, 99)))},
        lambda: {"mean": math.nan},
    ]
    changes = {
        (draw.randrange(1, 4), draw.choice(layers), draw.choice(["activation", "gradient"])): fault()
        for fault in faults * 30
    }
    write_log(tmp_path, healthy(layers, range(1, 4), changes))
    outputs = []
    for _ in range(2):
        assert run_report(tmp_path, "--top", 2) == 0
        lines = capsys.readouterr().out.strip().splitlines()
        outputs.append(
            [
                line.split(" more flagged")[0].rstrip("0123456789") if "more" in line else line
                for line in lines
            ]
        )
        lower_limits(monkeypatch)
    complete, (heading, *shortened, note) = outputs
    assert heading.startswith("the 20 worst of 180 tensors") and "only the worst are kept" in note
    assert shortened[:-1] == complete[1:]


def test_a_late_flood_of_layers_merges_the_columns(monkeypatch):
    lower_limits(monkeypatch)
    line = timeline.Timeline()
    for step in range(63):
        line.start_step(step)
        line.add(("early", "weight", "max"), step)
    for index in range(400):
        line.add((str(index), "weight", "max"), 1)
    assert line.spans == [(step, min(step + 1, 62)) for step in range(0, 63, 2)]
    assert line.cells(("early", "weight", "max")).tolist() == [last for _, last in line.spans]


def test_one_tensor_with_endless_statistics_is_refused(tmp_path, monkeypatch, capsys):
    lower_limits(monkeypatch)
    write_log(tmp_path, (record(step, "fc", "loss", f"at {step}", 1.0) for step in range(300)))
    assert run_report(tmp_path) == 1 and "the loss of fc has more than 120" in capsys.readouterr().err


@pytest.mark.parametrize("line", [b"\0" * 2**21, b"[" * 100_000 + b"}\n"], ids=["long", "deep"])
def test_a_monstrous_line_is_named(tmp_path, capsys, line):
    (tmp_path / "stats.jsonl").write_bytes(line)
    assert run_report(tmp_path) == 1 and "stats.jsonl:1: not a statistics" in capsys.readouterr().err
