"""Seeded draws of shape, dtype, recipe, parallel mode and microbatch pattern, against the oracle.

DISTFP8_TEST_DRAWS=5000 draws more.
"""

import math
import os
import random
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8
from layers import MODES, Sharding, uneven
from ranks import grid
from recipes import MAIN, MIXES, VARIANTS

DRAWS = int(os.environ.get("DISTFP8_TEST_DRAWS", "120"))
# Of a result that is rounded to the dtype once by each rank, and again by each sum.
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
RECIPES = MAIN | VARIANTS | MIXES


class Draw(NamedTuple):
    recipe: str
    dtype: torch.dtype
    tp: int
    mode: str | None
    sequence_parallel: bool
    leading: tuple
    features: tuple
    bias: bool
    fuses_wgrad: bool
    pipelined: bool
    reentrant: bool | None
    strided: bool
    # For each step, the `is_first_microbatch` of each microbatch.
    flags: list


def draw(seed, tp):
    rng = random.Random(seed)
    recipe = rng.choice(sorted(rng.choice([MAIN, MAIN, VARIANTS, MIXES])))
    mode, sequence_parallel = rng.choice(MODES)
    # Blocks start anew on each rank, so the oracle holds for shards of whole blocks.
    whole = 128 if "blockwise" in recipe else 32 if "mxfp8" in recipe else 1

    def size(is_split, choices, gathered=False):
        if not is_split or tp == 1:
            return rng.choice(choices)
        return tp * (rng.choice(choices) if whole == 1 or (gathered and rng.random() < 0.7) else whole)

    tokens = size(sequence_parallel, [0, 1, 3, 16, 17], gathered=mode is not None)
    patterns = [[None], [None, None], [True, False, False], [False, True], [True, None, False], [False]]
    return Draw(
        recipe,
        rng.choice(list(LIMITS)),
        tp,
        mode,
        sequence_parallel,
        (tokens, *rng.choice([(), (), (1,), (2,), (1, 3)])),
        tuple(size(mode == split, [1, 7, 16, 40, 130]) for split in ("row", "column")),
        *(rng.random() < 0.5 for _ in range(3)),
        rng.choice([None, None, True, False]),
        rng.random() < 0.3,
        [rng.choice(patterns) for _ in range(2)],
    )


class CachedWeight:
    """The oracle's weight cache: a cached weight is not cast again, and so records no amax."""

    def __init__(self, scaler):
        self.scaler, self.update, self.flag, self.cached = scaler, scaler.update, None, None

    def __call__(self, weight):
        if self.flag is False and self.cached is not None:
            return self.cached
        rounded = self.scaler(weight)
        self.cached = self.cached if self.flag is None else rounded
        return rounded


def _strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def _check(case):
    recipe, make_oracle = RECIPES[case.recipe]
    group, limit = None if case.tp == 1 else grid(case.tp)[0], LIMITS[case.dtype]
    sharding, expected_layer = Sharding(case.mode, case.sequence_parallel, group), make_oracle()
    cache = None
    if hasattr(expected_layer, "weight"):
        cache = expected_layer.weight = CachedWeight(expected_layer.weight)
    weight = (uneven(*case.features[::-1]) / 8).to(case.dtype)
    bias = torch.randn(len(weight)).to(case.dtype) if case.bias else None
    layer = sharding.layer(weight, bias, fuse_wgrad_accumulation=case.fuses_wgrad)
    distfp8.set_tp_communication(layer, pipelined=case.pipelined)
    parameter = layer.weight
    for flags in case.flags:
        layer.zero_grad()
        if case.fuses_wgrad:
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        wgrad = 0
        for index, flag in enumerate(flags):
            x, dy = (
                (uneven(math.prod(case.leading), width) * (1 + index) / 4)
                .view(*case.leading, width)
                .to(case.dtype)
                for width in case.features
            )
            if cache is not None:
                cache.flag = flag
            expected = expected_layer.step(x, weight, bias, dy)
            wgrad = expected[2] + (0 if flag and case.fuses_wgrad else wgrad)
            given, gradient = (
                _strided(part) if case.strided else part.clone()
                for part in (sharding.input(x), sharding.output(dy))
            )
            given.requires_grad_()
            with distfp8.autocast(recipe=recipe):
                if case.reentrant is None:
                    y = layer(given, flag)
                else:
                    y = checkpoint(layer, given, flag, use_reentrant=case.reentrant)
            y.backward(gradient)
            _assert_part(y, sharding.output, expected[0], limit)
            _assert_part(given.grad, sharding.input, expected[1], limit)
        distfp8.reduce_sequence_parallel_grads(layer)
        _assert_part(
            parameter.main_grad if case.fuses_wgrad else parameter.grad, sharding.weight, wgrad, limit
        )
        weight = (weight * 1.5).to(case.dtype)
        with torch.no_grad():
            parameter.copy_(sharding.weight(weight))
        if cache is not None:
            cache.cached = None


def _assert_part(found, part, whole, limit):
    """Against the size of the whole, as a shard of one element may be all cancellation."""
    assert found.shape == part(whole).shape
    error, size = (found.double() - part(whole)).norm(), whole.norm()
    assert error <= limit * (size + 1), f"error {error:.3g} of {size:.3g}"


def _check_draws(tp, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        case = draw(seed, tp)
        try:
            with warnings.catch_warnings(action="ignore"):
                _check(case)
        except Exception as error:
            error.add_note(f"seed {seed}: {case}")
            raise


def test_one_process():
    _check_draws(1, range(DRAWS))


def test_the_triton_kernels(triton_backend):
    _check_draws(1, range(DRAWS, DRAWS + DRAWS // 20))


@pytest.mark.parametrize(("tp", "share"), [(2, 3), (4, 15)])
def test_tensor_parallel(ranks, tp, share):
    ranks(tp).run(_check_draws, tp, range(DRAWS // share), timeout=180 + DRAWS)
