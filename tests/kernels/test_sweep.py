"""The sweep of tile sizes: that it varies what it says, and whom it lets win."""

from pathlib import Path

import pytest
import torch

import probes

CPU = torch.device("cpu")


@pytest.fixture
def sweep(triton_backend, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import sweep

    return sweep


def test_each_trial_reads_its_tuning(sweep, monkeypatch):
    with probes.launches():
        gemms = [
            sweep.gemm_trial(job, "cpu", sweep.TOY, 16, routes)
            for job in ("gemm", "block gemm")
            for routes in (False, True)
        ]
        for trial in [*gemms, *sweep.trials("cpu", sweep.TOY)]:
            with monkeypatch.context() as patch, pytest.raises(KeyError, match=trial.tuning):
                patch.delitem(sweep.tunings(CPU), trial.tuning)
                trial.run()


def test_only_a_faster_candidate_with_the_same_result_wins(sweep, monkeypatch):
    name, table = "norm backward programs", sweep.tunings(CPU)
    present, times = table[name], [1.0, 0.1, 0.5, 0.6, float("nan")]
    monkeypatch.setattr(sweep, "race", lambda runs, *_: dict(zip(runs, times, strict=True)))
    trial = sweep.Trial(name, (1, 2, 3, 4), lambda: torch.tensor(table[name] == 1))
    rows = sweep.judge(trial, "cpu", sweep.TOY)
    assert [row["same result"] for row in rows] == [True, False, True, True, False]
    assert [row["adopt"] for row in rows if row["winner"]] == [f'"{name}": 2,']
    times[2:4] = 0.99, 2.0
    assert [row["candidate"] for row in sweep.judge(trial, "cpu", sweep.TOY) if row["winner"]] == [present]
    assert table[name] == present


def test_our_gemm_accumulates_up_to_where_cublas_first_wins(sweep, monkeypatch):
    times = iter([(1, 2), (1, 2), (2, 1), (1, 2)])
    monkeypatch.setattr(sweep, "race", lambda runs, *_: dict(zip(runs, next(times), strict=True)))
    rows = sweep._routes("gemm", "cpu", sweep.TOY, [16, 32, 48, 64])
    assert all(row["same result"] for row in rows)
    assert [row["adopt"] for row in rows if row["adopt"]] == ['"gemm accumulates up to": 32,']
