"""Threads that train separate models, in an order that the test fixes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch

import distfp8
from distfp8.recipe import DelayedScaling


def training(layer, seed):
    """Stops wherever another thread's scale update or optimizer step could do harm."""
    optimizer, generator = torch.optim.SGD(layer.parameters(), lr=0.01), torch.Generator().manual_seed(seed)
    for _ in range(3):
        for first in (True, False):
            with distfp8.autocast(recipe=DelayedScaling(amax_history_len=2)):
                hidden = layer(torch.randn(8, 16, generator=generator), first)
                yield hidden
                loss = layer(30 * hidden, False).square().mean()
            loss.backward()
            yield loss
        optimizer.step()
        optimizer.zero_grad()
        yield layer.weight.clone()


def test_equal_recipes_do_not_mix_two_threads():
    layers = [distfp8.Linear(16, 16) for _ in range(2)]
    alone = [list(training(copy.deepcopy(layer), seed)) for seed, layer in enumerate(layers)]
    runs, together = [training(layer, seed) for seed, layer in enumerate(layers)], [[], []]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        # The second thread is three stops behind.
        for turn in [0] * 3 + [0, 1] * 12 + [1] * 3:
            together[turn].append((first, second)[turn].submit(next, runs[turn]).result())
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
