import copy

import pytest
import torch
from torch import nn

import distfp8
import oracle
from distfp8.recipe import Float8CurrentScaling, Float8RowwiseScaling
from layers import uneven

float8 = pytest.importorskip("torchao.float8")
PEERS = {
    "tensorwise": Float8CurrentScaling(),
    "rowwise": Float8RowwiseScaling(),
    "rowwise_with_gw_hp": Float8RowwiseScaling(high_precision_wgrad=True),
}


@pytest.mark.parametrize("shape", [(48, 64), (3, 32, 64)])
@pytest.mark.parametrize("name", PEERS)
def test_agrees_with_torchao(name, shape):
    model = nn.Sequential(nn.Linear(64, 96))
    config = float8.Float8LinearConfig.from_recipe_name(name)
    object.__setattr__(config, "emulate", True)
    theirs = float8.convert_to_float8_training(copy.deepcopy(model), config=config)
    x, dy, results = uneven(*shape), uneven(*shape[:-1], 96), []
    for layers in (distfp8.convert(model, PEERS[name]), theirs):
        given = x.clone().requires_grad_()
        y = layers(given)
        results.append((y, *torch.autograd.grad(y, (given, *layers.parameters()), dy)))
    for ours, expected in zip(*results, strict=True):
        oracle.assert_close(ours, expected)
