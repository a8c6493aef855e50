"""Reductions through a store survive restarts, and name the ranks that never come."""

import datetime
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from distfp8.checks.store import MissingRanks, store_all_reduce

RANKS = [0, 1, 2]


def _store(seconds):
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=seconds))
    return store


def _gather(store, rank, value):
    return store_all_reduce(value, list, "debug.initialize", RANKS, store, rank)


def _on_all_ranks(function):
    with ThreadPoolExecutor(len(RANKS)) as pool:
        return list(pool.map(function, RANKS))


@pytest.mark.parametrize("late", RANKS)
@pytest.mark.parametrize("dead", [[0], [1, 2], RANKS], ids=str)
def test_restarted_ranks_do_not_hear_the_dead_ones(dead, late):
    """torchrun gives restarted ranks the store that the dead ones wrote to."""
    store = _store(0)
    for rank in dead:
        with pytest.raises(MissingRanks):
            _gather(store, rank, "dead")
    store.set_timeout(datetime.timedelta(seconds=60))

    def restart(rank):
        time.sleep(0.02 * (rank == late))
        return _gather(store, rank, rank)

    assert _on_all_ranks(restart) == [RANKS] * 3


def test_a_reduction_does_not_mix_with_the_next():
    store = _store(60)
    results = _on_all_ranks(lambda rank: [_gather(store, rank, number) for number in range(50)])
    assert results == [[[number] * 3 for number in range(50)]] * 3


@pytest.mark.parametrize(("rank", "missing"), [(0, [1, 2]), (1, [0, 2])])
def test_a_rank_that_never_comes_is_named(monkeypatch, capsys, rank, missing):
    monkeypatch.setattr("distfp8.checks.store.START_UP_PATIENCE", 0.01)
    absence = f"ranks {missing} have not come to debug.initialize"
    with pytest.raises(MissingRanks, match=re.escape(absence)):
        _gather(_store(0.02), rank, None)
    assert absence in capsys.readouterr().err


def test_a_first_rank_that_never_comes_back_is_named():
    store = _store(60)
    _on_all_ranks(lambda rank: _gather(store, rank, None))
    store.set_timeout(datetime.timedelta(seconds=0.01))
    with pytest.raises(MissingRanks, match=re.escape("ranks [0] have not come")):
        _gather(store, 1, None)
