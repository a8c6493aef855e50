"""A pass raises and its model is dropped, as in a search for the batch size. The next model still trains."""

import gc

import pytest
import torch
import torch.distributed as dist

import distfp8
import oracle
from distfp8.recipe import DelayedScaling
from layers import Sharding, step, uneven

# No other test keeps this recipe's table alive.
RECIPE = DelayedScaling(amax_history_len=37)


def _abandon(layer, where, group):
    x = torch.ones(4, 16, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        with distfp8.autocast(recipe=RECIPE, amax_reduction_group=group):
            y = layer(x)
            if where == "forward":
                raise ZeroDivisionError
        y.sum().backward()


def _train_after_abandoning(where, has_amax_group):
    sharding = Sharding("column", True, dist.group.WORLD)
    group = dist.group.WORLD if has_amax_group else None
    weight, expected = uneven(32, 16), oracle.Linear(oracle.Delayed, length=37)
    gc.collect()
    gc.disable()
    try:
        _abandon(sharding.layer(weight), where, group)
        if dist.get_rank() == 0:
            gc.collect()
        layer = sharding.layer(weight)
        for size in (1, 5, 2):
            x, dy = size * uneven(8, 16), size * uneven(8, 32)
            y, dx, dw = step(layer, sharding.input(x), sharding.output(dy), RECIPE, group)
            wanted = expected.step(x, weight, None, dy)
            oracle.assert_close(y, sharding.output(wanted[0]))
            oracle.assert_close(dx, sharding.input(wanted[1]))
            oracle.assert_close(dw, sharding.weight(wanted[2]))
    finally:
        gc.enable()


@pytest.mark.parametrize("has_amax_group", [False, True], ids=["tp", "amax group"])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_it_does_not_matter_when_each_rank_collects_the_garbage(ranks, where, has_amax_group):
    ranks(2).run(_train_after_abandoning, where, has_amax_group, timeout=60)
