"""Sizes that divide by nothing convenient: odd features, few or no tokens, and uneven shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8
from distfp8.recipe import Float8CurrentScaling
from layers import Sharding, scales, step, uneven
from recipes import MAIN

each_recipe = pytest.mark.parametrize("name", MAIN)


@pytest.mark.parametrize(("name", "tokens"), [*((name, 17) for name in MAIN), ("delayed", 1), ("mxfp8", 1)])
def test_unaligned_shapes(name, tokens):
    recipe, expected_layer = MAIN[name]
    weight, bias, x, dy = uneven(896, 712) / 30, torch.randn(896), uneven(tokens, 712), uneven(tokens, 896)
    whole = Sharding(None, False, None)
    whole.check(whole.layer(weight, bias), x, dy, recipe, expected_layer().step(x, weight, bias, dy))


def _empty_rank(name):
    layer, rows = distfp8.Linear(32, 48), 16 * dist.get_rank()
    for _ in range(2):
        y, dx, wgrad = step(layer, uneven(rows, 32), uneven(rows, 48), MAIN[name][0], dist.group.WORLD)
    assert y.shape == (rows, 48) and dx.shape == (rows, 32)
    return wgrad, layer.bias.grad, scales(layer) if name == "delayed" else torch.ones(1)


@each_recipe
def test_a_data_parallel_rank_without_rows(ranks, name):
    empty, full = ranks(2).run(_empty_rank, name)
    assert not empty[0].any() and not empty[1].any()
    assert full[0].isfinite().all() and full[0].any() and torch.equal(empty[2], full[2])


def _three_ranks(recipe):
    mesh, results = DeviceMesh.from_group(dist.group.WORLD, "cpu"), []
    for fp8_all_gather in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1024, 4096))
        fully_shard(distfp8.convert(model, recipe, fp8_all_gather=fp8_all_gather), mesh=mesh)
        torch.manual_seed(1 + dist.get_rank())
        x = uneven(2, 1024).requires_grad_()
        y = model(x)
        y.backward(uneven(2, 4096))
        results.append((y, x.grad, model[0].weight.grad.to_local()))
    return all(map(torch.equal, *results)), len(results[0][2])


def test_a_wide_layer_gathered_in_fp8_from_three_uneven_shards(ranks):
    assert ranks(3).run(_three_ranks, Float8CurrentScaling()) == [(True, 1366), (True, 1366), (True, 1364)]
