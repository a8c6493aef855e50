"""Dead and overloaded experts, and one row for a layer however many experts it has."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from distfp8 import debug
from distfp8.debug.report import command
from report_logs import HEALTHY, record, run_report, write_log

SAMPLE = Path(__file__).with_name("stats_with_experts.jsonl")


def of_expert(step, layer, expert, *rest):
    return record(step, f"{layer}.expert_{expert}", *rest) | {"expert": expert}


def moe(tokens, layers=("moe",), steps=range(1, 4), changes=None, stats=HEALTHY, tensor="activation"):
    """`tokens` gives the counts of a step and a layer. `changes` is by (step or None for all, expert)."""
    changes = changes or {}
    for step in steps:
        for layer in layers:
            for expert, count in enumerate(tokens(step, layer)):
                yield of_expert(step, layer, expert, "tokens", "count", count)
                values = stats | changes.get((None, expert), {}) | changes.get((step, expert), {})
                for stat, value in values.items() if count else ():
                    yield of_expert(
                        step, layer, expert, tensor, stat, *(value if type(value) is tuple else (value,))
                    )


def even(step, layer):
    return [50] * 8


@pytest.fixture
def report(tmp_path, capsys):
    def run(records, *words):
        assert run_report(write_log(tmp_path, records), *words) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


def test_the_stored_sample(report, tmp_path):
    records = debug.read_log(SAMPLE)
    counts = [
        (r["layer"], r["expert"], r["value"]) for r in records if (r["step"], r["tensor"]) == (0, "tokens")
    ]
    assert counts == [
        (f"moe.fc1.expert_{index}", index, count) for index, count in enumerate([10, 0, 80, 10])
    ]
    assert len({(r["step"], r["layer"], r["tensor"], r["stat"]) for r in records}) == len(records)
    text = report(records, "--suggest", tmp_path / "fix.yaml")
    assert text.startswith("2 layers,") and "moe.fc1 4 50 expert 1 expert 2 expert 2 (3.2x)" in text
    assert "1 dead expert and 1 overloaded, in 1 layer" in text and "moe.fc1 activation of expert 3" in text
    config = yaml.safe_load((tmp_path / "fix.yaml").read_text())
    selected = {name: section["layers"]["exact_layer_names"] for name, section in config.items()}
    assert selected["fix_1"] == ["moe.fc1"] and set().union(*selected.values()) == {"router", "moe.fc1"}


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ([60, 7, 7, 6], "No expert is dead or overloaded."),
        ([61, 7, 7, 5], "0 dead experts and 1 overloaded"),
        ([27, 27, 25, 1], "No expert is dead or overloaded."),
        ([27, 27, 26, 0], "1 dead expert and 0 overloaded"),
        ([79, 0, 0, 0], "Experts are not judged"),
        ([0, 0, 0, 0], "Experts are not judged"),
    ],
)
def test_the_thresholds(report, counts, verdict):
    assert verdict in report(moe(lambda *_: counts, steps=[1]))


def test_only_the_last_ten_steps_are_judged(report):
    records = list(
        moe(lambda step, _: [50 * (step > 3), 50 * (step <= 20), 50 * (step <= 21), 50], steps=range(1, 31))
    )
    assert "dead, with no tokens: expert 1\n" in report(records)
    assert "dead, with no tokens: expert 0\n" in report(records, "--steps", ":3")


def test_a_step_counts_once_with_its_worst_expert(report):
    bad = {(1, 2): 6.0, (1, 5): 40.0, (1, 6): 7.0, (3, 0): 19.0, (3, 2): 8.0, (2, 1): 1.0}
    text = report(moe(even, changes={key: {"underflows%": value} for key, value in bad.items()}))
    assert (
        "1 tensor over a limit" in text and "moe activation of experts 5, 0, 2 and 1 more 40 1 20 2/3" in text
    )


def test_an_expert_is_not_judged_by_another_s_size_or_scale(report):
    small = {"mse": 7e-10, "std": 1e-3, "cur_amax": 4e-3}
    assert "No FP8 cast is over a limit" in report(moe(even, changes={(None, 3): small}))
    text = report(
        moe(
            even,
            changes={
                (None, 3): small | {"mse": 1e-8, "scale_inv_max": 1e-5},
                (None, 2): {"scale_inv_max": 0.01},
            },
        )
    )
    assert "error% of expert 3 above 6.25" in text and "spike" not in text


def test_a_spike_a_nan_and_replicas_name_their_expert(report):
    changes = {(1, 4): {"cur_amax": 4e4}, (2, 4): {"underflows%": 60.0, "scale_inv_max": 90.0}}
    changes |= {(3, 1): {"mean": math.nan}, (3, 6): {"mean": math.nan}}
    text = report(moe(even, changes=changes))
    assert "A spike at step 1 set the delayed scale of moe activation of expert 4," in text
    assert "First NaN or inf: moe activation of expert 1, at step 3" in text
    replicas = {
        "replicas": {"stat": "max", "lowest": {"rank": 0, "value": 1}, "highest": {"rank": 2, "value": 2}}
    }
    text = report(of_expert(1, "moe", expert, "weight", "max", 2.0) | replicas for expert in (5, 6))
    assert "moe weight of expert 5 2 max 2 1 (rank 0) 1 1/1" in text


@pytest.mark.parametrize("scale", [{}, {"scale_inv_max": 1.0}])
def test_an_expert_s_late_first_cast_is_start_up(report, scale):
    records = moe(
        lambda step, _: [50, 50 * (step > 1)], steps=range(4), changes={(2, 1): {"underflows%": 90.0} | scale}
    )
    assert "No FP8 cast is over a limit" in report(records)


@pytest.mark.parametrize("tensor", ["wgrad", "weight"])
def test_a_rank_without_an_expert_s_tokens_does_not_stand_apart(report, tensor):
    text = report(moe(even, changes={(2, 3): {"cur_amax": (4.0, (0, 0.0), (1, 4.0))}}, tensor=tensor))
    assert ("Ranks that stand apart: none" in text) == (tensor == "wgrad")


def many(step, layer):
    counts = [30] * 256
    if layer == "blocks.7.moe":
        counts[100:140], counts[9], counts[200] = [0] * 40, 150, 300
    return counts


def test_256_experts_in_dozens_of_layers(report, tmp_path, monkeypatch):
    # One series for each expert would not fit.
    monkeypatch.setattr(command, "MAX_SERIES", 100)
    layers = [f"blocks.{index}.moe" for index in range(24)]
    text = report(moe(many, layers, [1], stats={"underflows%": 0.1}), "--html")
    assert (
        text.startswith("24 layers")
        and len(text.splitlines()) < 30
        and max(map(len, text.splitlines())) < 120
    )
    assert "blocks.7.moe 256 26.8 experts 100, 101, 102 and 37 more experts 200, 9 expert 200 (11.2x)" in text
    page = (tmp_path / "report.html").read_text()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    assert len(page) < 120_000 and data["layers"] == layers
    assert data["experts"][7]["loads"][99:101] == [pytest.approx(30 / (6870 / 256), rel=1e-3), 0]


def test_a_log_that_is_sorted_on_disk_keeps_its_dead_experts(report, monkeypatch):
    monkeypatch.setattr(command, "MAX_SERIES", 40)
    text = report(moe(lambda _, layer: [50, 50 * (layer != "m17")], [f"m{index}" for index in range(20)]))
    assert (
        "worst of 40 tensors" in text
        and "1 dead expert and 0 overloaded, in 1 layer. The worst is m17" in text
    )


@pytest.mark.parametrize("expert", ["3", None, 1.5, [3]])
def test_an_index_that_is_no_integer_is_a_damaged_line(tmp_path, capsys, expert):
    write_log(tmp_path, [of_expert(1, "moe", expert, "tokens", "count", 5.0)])
    assert run_report(tmp_path) == 1 and "stats.jsonl:1: not a statistics" in capsys.readouterr().err
