"""The command's options, errors and outputs."""

import base64
import hashlib
import io
import json
import math
import sys
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml

from report_logs import healthy, record, run_report, write_log

AWKWARD = [
    "[bold]x[/red]",
    "\x1b[2Jwiped\nline\u2028\u202e",
    "</script><img src=x>$style<!--",
    'a: "b" # c',
    "3e-4",
    "é😀\ud800",
]
BAD = {"underflows%": 50.0}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.scripts, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.data = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        else:
            self.text += data

    def cells(self, stat, tensor):
        (found,) = (m for m in self.data["maps"] if (m["stat"], m["tensor"]) == (stat, tensor))
        planes = np.frombuffer(zlib.decompress(base64.b64decode(found["cells"])), np.uint8)
        high, middle, low = planes.reshape(3, -1).astype(np.uint32)
        return (high << 24 | middle << 16 | low << 8).view(np.float32).reshape(len(found["layers"]), -1)


@pytest.fixture
def log(tmp_path):
    changes = {(2, "a", "weight"): BAD, (4, "b", "gradient"): {"underflows%": 70.0}}
    return write_log(tmp_path, healthy(changes=changes))


@pytest.fixture
def awkward_log(tmp_path):
    records = list(healthy(AWKWARD, changes={(None, name, "weight"): BAD for name in AWKWARD}))
    records += [record(5, "x", name, name, 1.0) for name in AWKWARD]
    return write_log(tmp_path, records)


def rows(text, title):
    block = next(block for block in text.split("\n\n") if block.startswith(title))
    return [line.split() for line in block.splitlines()[2:]]


def test_tables_are_ranked_and_cut(log, capsys):
    assert run_report(log, "--top", 2) == 0
    assert rows(capsys.readouterr().out, "Underflow") == [
        ["b", "gradient", "70", "4", "14", "1/5"],
        ["a", "weight", "50", "2", "10", "1/5"],
    ]
    run_report(log / "stats.jsonl", "--top", 1)
    assert "(1 more flagged)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("steps", "heading", "earliest"),
    [("3:", "(3 to 5)", "b gradient"), (":2", "(1 to 2)", "a weight"), ("4", "(4 to 4)", "b gradient")],
)
def test_a_range_of_steps(log, capsys, steps, heading, earliest):
    run_report(log, "--steps", steps)
    out = capsys.readouterr().out
    assert heading in out and f"1 tensor over a limit. The earliest is {earliest}" in out


@pytest.mark.parametrize("words", [["--top", "0"], ["--steps", "5:2"], ["--steps", "x"]])
def test_bad_values_are_usage_errors(log, words):
    with pytest.raises(SystemExit, match="2"):
        run_report(log, *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "absent"),
        (["folder"], "stats.jsonl"),
        (["runs"], "give one of the runs in it, such as runs/a"),
        (["empty"], "no records"),
        (["damaged"], "damaged:1"),
        ([".", "--steps", "90:"], "no records at those steps"),
        ([".", "--html", "stats.jsonl"], "overwrite the log"),
        ([".", "--html", "--suggest", "report.html"], "overwrite the page"),
        ([".", "--suggest", "folder"], "is a folder"),
        ([".", "--html", "empty/page.html"], "empty"),
        ([".", "--suggest", "--top", "3"], "--top"),
    ],
)
def test_errors_take_one_line(log, capsys, monkeypatch, words, message):
    monkeypatch.chdir(log)
    (log / "folder").mkdir()
    (log / "runs/a").mkdir(parents=True)
    (log / "runs/a/stats.jsonl").touch()
    (log / "empty").touch()
    (log / "damaged").write_text("{}\n{}\n")
    assert run_report(*words) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


def test_a_log_without_fp8_statistics_shows_what_it_has(tmp_path, capsys):
    changes = {(3, "b", "weight"): {"min": -7.0}}
    run_report(write_log(tmp_path, healthy(stats={"min": -1.0}, changes=changes)), "--html")
    out = capsys.readouterr().out
    assert "LogFp8TensorStats" in out and rows(out, "Largest min")[0][:4] == ["b", "weight", "-7", "3"]
    assert Page(tmp_path / "report.html").cells("min", "weight")[1, 2] == -7


def test_bare_suggest_prints_only_what_a_file_would_hold(log, capsys):
    run_report(log, "--suggest", log / "new" / "fix.yaml")
    assert "Underflow" in capsys.readouterr().out
    run_report(log, "--suggest", "--html")
    assert capsys.readouterr().out == (log / "new" / "fix.yaml").read_text()
    assert (log / "report.html").exists()


def test_the_page_holds_the_values(tmp_path):
    values = [0.0, -3.14159, 2.5e-20, math.nan]
    records = [record(step, "a", "output", "mean", value) for step, value in enumerate(values)]
    run_report(write_log(tmp_path, [*records, record(9, "b", "output", "mean", 1.0)]), "--html")
    page = Page(tmp_path / "report.html")
    expected = [[*values[:3], math.inf, math.nan], [math.nan] * 4 + [1]]
    np.testing.assert_allclose(page.cells("mean", "output"), expected, rtol=3e-4)
    assert page.data["spans"] == [[step, step] for step in (0, 1, 2, 3, 9)]


def test_the_page_is_self_contained_and_names_stay_text(awkward_log):
    run_report(awkward_log, "--html", "--top", 9)
    page = Page(awkward_log / "report.html")
    assert len(page.scripts) == 2
    assert not any(tag in ("img", "link") or {"src", "href"} & set(attrs) for tag, attrs in page.tags)
    assert AWKWARD[2] in page.data["layers"] and AWKWARD[2] in page.text
    (policy,) = (attrs["content"] for _, attrs in page.tags if "http-equiv" in attrs)
    digest = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    assert "default-src 'none'" in policy and digest in policy


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text_in_the_terminal(awkward_log, monkeypatch, encoding):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert run_report(awkward_log, "--top", 9) == 0
    out = sys.stdout.buffer.getvalue().decode()
    assert AWKWARD[0] in out and r"\x1b[2Jwiped\nline\u2028\u202e" in out and "\x1b[2J" not in out


def test_names_stay_text_in_the_config(awkward_log, capsys):
    run_report(awkward_log, "--suggest")
    config = yaml.safe_load(capsys.readouterr().out)
    fixed = [section["layers"]["exact_layer_names"] for name, section in config.items() if "fix" in name]
    assert fixed == [[name] for name in AWKWARD]
