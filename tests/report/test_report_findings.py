"""What the report concludes from logs whose content is known."""

import gc
import math
import tracemalloc

import numpy as np
import pytest

from distfp8.debug.report import tables, timeline
from distfp8.debug.report.findings import Findings
from distfp8.debug.report.summary import Summary
from report_logs import healthy, record


def analyse(records):
    return Findings(Summary(records))


def violations(records):
    return [(cast.log.layer, cast.log.tensor, cast.stat.name) for cast in analyse(records).violations]


def test_a_healthy_log_has_no_findings():
    findings = analyse(healthy())
    assert (findings.violations, findings.apart, findings.non_finite) == ([], [], [])
    assert tables.verdict(findings) == ["No FP8 cast is over a limit."]


@pytest.mark.parametrize(
    ("tensor", "stat", "under", "over", "reported"),
    [
        ("activation", "underflows%", 5.0, 5.1, "underflows%"),
        ("weight", "overflows%", 0.1, 0.11, "overflows%"),
        ("weight", "mse", 0.06**2, 0.065**2, "error%"),
        ("gradient", "mse", 0.12**2, 0.13**2, "error%"),
    ],
)
def test_one_step_over_a_limit_is_an_offence(tensor, stat, under, over, reported):
    assert violations(healthy(changes={(3, "b", tensor): {stat: under}})) == []
    assert violations(healthy(changes={(3, "b", tensor): {stat: over}})) == [("b", tensor, reported)]


def test_error_is_ranked_relative_to_the_tensor():
    changes = {
        (None, "a", "activation"): {"mse": 400.0, "std": 1000.0},
        (None, "b", "activation"): {"mse": 1e-14, "std": 3e-7, "mean": 4e-7},
    }
    worst = analyse(healthy(changes=changes)).worst("error%")[0]
    assert (worst.log.layer, worst.series.peak_basis) == ("b", "rms")
    assert worst.series.peak == pytest.approx(20)


@pytest.mark.parametrize("basis", ["std", "cur_amax"])
def test_error_says_what_it_is_relative_to(basis):
    findings = analyse(healthy(stats={"mse": 1.0, basis: 50.0}))
    assert tables.tables(findings, 1)[0].rows[0].cells[2] == f"2% of {basis}"


def test_mse_alone_is_shown_but_not_judged():
    findings = analyse(healthy(stats={"mse": 1e9}))
    assert not findings.violations and not findings.judged
    assert tables.tables(findings, 1)[0].title.startswith("Absolute mse")
    assert "mean and std" in tables.notes(findings)[0]


def test_ties_go_to_what_a_step_computes_first():
    bad = {"underflows%": 50.0}
    changes = {(3, layer, tensor): bad for layer in "ab" for tensor in ("activation", "gradient")}
    changes[2, "b", "weight"] = {"underflows%": 6.0}
    assert [found[:2] for found in violations(healthy(changes=changes))] == [
        ("b", "weight"),
        ("a", "activation"),
        ("b", "activation"),
        ("b", "gradient"),
        ("a", "gradient"),
    ]


@pytest.mark.parametrize(
    ("steps", "scales", "expected"),
    [
        ([0, 1, 2], None, 2),
        ([10, 11, 12], None, 3),
        ([0, 1, 2], [0.5, 0.5, 0.5], 3),
        ([10, 11, 12], [1, 0.5, 1], 2),
        ([0, 1, 2], [1, 1, 0.5], 1),
        (range(10), [1] * 10, 7),
    ],
    ids=["step 0", "later start", "warm start", "resumed on scale 1", "two steps", "scale stays 1"],
)
def test_start_up_is_not_a_culprit(steps, scales, expected):
    records = []
    for index, step in enumerate(steps):
        records.append(record(step, "a", "gradient", "underflows%", 90.0))
        if scales:
            records.append(record(step, "a", "gradient", "scale_inv_max", scales[index]))
    assert analyse(records).violations[0].series.steps_over == expected


def test_a_what_if_is_not_blamed_on_the_real_cast():
    what_if = {"fp8_current_scaling_underflows%": 50.0}
    assert violations(healthy(changes={(None, "a", "weight"): what_if})) == []
    assert tables.tables(analyse(healthy(stats=what_if)), 1)[0].rows[0].cells[1].endswith("current_scaling")


@pytest.mark.parametrize(
    ("stat", "value", "lowest", "highest", "rank"),
    [
        ("cur_amax", 400.0, (2, 4.0), (5, 400.0), 5),
        ("cur_amax", 36.0, (2, 4.0), (5, 36.0), None),
        ("min", -400.0, (3, -400.0), (1, -4.0), 3),
        ("max", 1.0, (0, -0.01), (1, 1.0), None),
        ("mean", 0.1, (0, 1e-9), (1, 0.2), None),
        ("l2_norm", 64.0, (0, 1.9), (7, 2.1), None),
        ("l2_norm", 64.0, (6, 0.0), (7, 2.1), 6),
        ("overflows%", 1.0, (0, 0.0), (4, 8.0), 4),
        ("overflows%", 0.001, (0, 0.0), (4, 0.01), None),
    ],
)
def test_ranks_that_stand_apart(stat, value, lowest, highest, rank):
    findings = analyse([record(1, "a", "activation", stat, value, lowest, highest)])
    assert [apart.gap.rank for apart in findings.apart] == ([] if rank is None else [rank])


def test_the_source_of_an_outlier_is_named_and_not_its_victim():
    stats = {"underflows%": (40.0, (1, 2.0), (0, 78.0)), "cur_amax": (1e6, (0, 4.0), (1, 1e6))}
    (apart,) = analyse(healthy(changes={(2, "a", "activation"): stats})).apart
    assert (apart.gap.rank, apart.stat, apart.gap.step) == (1, "cur_amax", 2)


def test_a_difference_in_overflows_alone_is_not_enough_when_sizes_agree():
    changes = {(2, "a", "activation"): {"overflows%": (0.2, (0, 0.0), (1, 0.4))}}
    assert analyse(healthy(changes=changes)).apart == []


def test_an_early_blip_does_not_hide_a_lasting_fault():
    changes = {(step, "b", "weight"): {"underflows%": 60.0} for step in (3, 4, 5)}
    changes[1, "a", "gradient"] = {"overflows%": 0.2}
    lines = tables.verdict(analyse(healthy(changes=changes)))
    assert lines[0].endswith("earliest is a gradient:") and lines[2] == "Most often over is b weight:"


def test_the_first_non_finite_value_is_named():
    changes = {
        (2, "a", "weight"): {"dynamic_range": -math.inf},
        (3, "b", "activation"): {"mean": math.nan, "nan_count": (2.0, (0, 0.0), (6, 2.0))},
        (3, "a", "gradient"): {"mse": math.nan},
        (4, "a", "activation"): {"cur_amax": math.inf},
    }
    findings = analyse(healthy(changes=changes))
    assert tables.verdict(findings)[0] == "First NaN or inf: b activation, at step 3, on rank 6."
    assert len(findings.non_finite) == 3


def test_layers_are_in_model_order():
    logged = ["embed", "h.10.qkv", "h.10.fc1", "h.2.qkv", "h.2.fc1", "classifier"]
    expected = ["embed", "h.2.qkv", "h.2.fc1", "h.10.qkv", "h.10.fc1", "classifier"]
    assert Summary(healthy(layers=logged)).layers == expected


@pytest.mark.parametrize(
    ("stat", "spike"), [("mse", 9.0), ("min", -9.0), ("scale_inv_min", 0.25), ("std", math.nan)]
)
@pytest.mark.parametrize("at", [0, 1023, 1024, 4097, 4999])
def test_merged_columns_keep_a_spike_at_its_step(stat, spike, at):
    records = (record(3 * i + 3, "a", "weight", stat, spike if i == at else 2.0) for i in range(5000))
    line = Summary(records).timeline
    cells = line.cells(("a", "weight", stat))
    (column,) = np.flatnonzero(cells != 2)
    first, last = line.spans[column]
    assert len(cells) <= timeline.MAX_COLUMNS and first <= 3 * at + 3 <= last < first + 3 * 8
    assert cells[column] == (math.inf if math.isnan(spike) else spike)


def test_memory_does_not_grow_with_the_steps(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_CELLS", 2000)

    def peak(steps):
        gc.collect()
        tracemalloc.start()
        Summary(healthy(steps=range(steps)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < 1.5 * peak(100)
