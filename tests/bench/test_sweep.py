"""The sweep of tile sizes: that it varies what it says, and whom it lets win."""

import pytest
import torch

import probes
from distfp8.bench import expert_trials, sweep, trials
from distfp8.bench.trials import TOY, Trial
from distfp8_kernels.gpu.runtime import tuning_file
from distfp8_kernels.gpu.runtime.tuning import ALWAYS, DEFAULTS, tunings

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("triton_backend")]
CPU = torch.device("cpu")


def every_trial():
    for job in ("gemm", "block gemm"):
        for routes in (False, True):
            yield trials.gemm_trial(job, "cpu", TOY, 16, routes)
    yield from trials.trials("cpu", TOY)
    for job in expert_trials.BLOCKS:
        yield expert_trials.tile_trial(job, "cpu", TOY)
        yield from (trial_at(16) for trial_at in expert_trials.route_trials(job, "cpu", TOY))


def test_each_trial_reads_its_tuning(monkeypatch):
    with probes.launches():
        for trial in every_trial():
            with monkeypatch.context() as patch, pytest.raises(KeyError, match=trial.tuning):
                patch.delitem(tunings(CPU), trial.tuning)
                trial.run()


@pytest.mark.parametrize("capability", [(8, 9), (9, 0)], ids=str)
def test_a_file_can_hold_any_winner(capability, tmp_path):
    with probes.gemms_of(capability), probes.launches():
        winners = [{trial.tuning: candidate} for trial in every_trial() for candidate in trial.candidates]
        winners.append(tunings(CPU))
    for winner in winners:
        (tmp_path / "file").write_text(tuning_file.encode(winner, CPU))
        assert tuning_file.read(str(tmp_path / "file"), CPU, DEFAULTS).tunings == DEFAULTS | winner


def test_only_a_faster_candidate_with_the_same_result_wins(monkeypatch):
    name, table, sizes = "norm backward programs", tunings(CPU), TOY._replace(most_candidates=None)
    present, times = table[name], [1.0, 0.1, 0.5, 0.6, float("nan")]
    monkeypatch.setattr(sweep, "race", lambda runs, *_: dict(zip(runs, times, strict=True)))
    trial = Trial(name, (1, 2, 3, 4), lambda: torch.tensor(table[name] == 1))
    outcome = sweep.judge(trial, "cpu", sizes)
    assert [row["same result"] for row in outcome.rows] == [True, False, True, True, False]
    assert (outcome.winner, outcome.verdict) == (2, "2.00 times as fast")
    assert sweep.judge(trial._replace(run=list), "cpu", sizes).winner == present
    times[2:4] = 0.99, 2.0
    assert sweep.judge(trial, "cpu", sizes).winner == present == table[name]


@pytest.mark.parametrize(("ours", "limit"), [([1, 1, 3, 1], 32), ([3, 1, 1, 1], 0), ([1, 1, 1, 1], 64)])
def test_our_gemm_accumulates_as_far_as_it_was_seen_to_win(monkeypatch, ours, limit):
    times = iter(ours)
    monkeypatch.setattr(sweep, "race", lambda runs, *_: dict(zip(runs, (2, next(times)), strict=True)))
    outcome = sweep.accumulation_limit("gemm", "cpu", TOY._replace(lengths=(16, 32, 48, 64)))
    assert all(row["same result"] for row in outcome.rows)
    assert (outcome.tuning, outcome.winner) == ("gemm accumulates up to", limit)


@pytest.mark.parametrize(
    ("theirs", "limit"), [([1, 3, 1], 2 * 8 * 16 * 16), ([1, 1, 1], 0), ([1, 1, 2], ALWAYS)]
)
def test_another_grouped_route_takes_over_where_it_keeps_winning(monkeypatch, theirs, limit):
    times = iter(theirs)
    monkeypatch.setattr(sweep, "race", lambda runs, *_: dict(zip(runs, (2, next(times)), strict=True)))
    sizes = TOY._replace(expert_tokens=(4, 8, 16))
    *_, wgrad = expert_trials.route_trials("grouped gemm", "cpu", sizes)
    outcome = sweep.route_limit(wgrad, "cpu", sizes)
    assert all(row["same result"] for row in outcome.rows)
    assert (outcome.tuning, outcome.winner) == ("grouped gemm wgrad beats a loop up to", limit)
