"""The recipes' option `stochastic_wgrad`."""

import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distfp8
from distfp8 import recipe as recipes
from layers import Sharding, step

NEAREST = {
    "delayed": recipes.DelayedScaling(),
    "current": recipes.Float8CurrentScaling(use_power_2_scales=True),
    "mixed": recipes.MixedScaling(4.0, "current", "delayed"),
    "rowwise": recipes.Float8RowwiseScaling(),
    "blockwise": recipes.Float8BlockScaling(),
    "square blocks": recipes.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "mxfp8": recipes.MXFP8BlockScaling(),
}
# Under a power-of-two scale, rounding to nearest moves each of these by 3.8% or more.
X, DY = 1.3, 1.17


def stochastic(name):
    return dataclasses.replace(NEAREST[name], stochastic_wgrad=True)


def check_bias_is_gone(nearest, found, tokens):
    """Each is (output, dgrad, wgrad)."""
    assert torch.equal(found[0], nearest[0]) and torch.equal(found[1], nearest[1])
    assert (nearest[2] / (tokens * X * DY) - 1).abs().min() > 0.02
    errors = found[2] / (tokens * X * DY) - 1
    # No product has a relative spread above 0.11. A column's errors are shared by a line of the result.
    assert errors.abs().max() < 5 * 0.11 / tokens**0.5
    assert errors.mean().abs() < 4 * 0.11 / (tokens * min(errors.shape[-2:])) ** 0.5


@pytest.mark.parametrize("name", NEAREST)
def test_wgrad_loses_its_bias_and_the_other_gemms_keep_their_bits(name):
    layer, x, dy = distfp8.Linear(48, 32, bias=False), torch.full((500, 48), X), torch.full((500, 32), DY)
    nearest = step(copy.deepcopy(layer), x, dy, NEAREST[name])
    check_bias_is_gone(nearest, step(layer, x, dy, stochastic(name)), 500)


@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_experts(name):
    layer = distfp8.GroupedLinear(2, 48, 32, bias=False, single_grouped_weight=True)
    x, dy = torch.full((1000, 48), X), torch.full((1000, 32), DY)
    nearest = step(copy.deepcopy(layer), x, dy, NEAREST[name], m_splits=[500, 500])
    check_bias_is_gone(nearest, step(layer, x, dy, stochastic(name), m_splits=[500, 500]), 500)


def _sharded():
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    # With 200 tokens a rank, blocks of 128 are cast after the gather.
    cases = [(name, 512) for name in ("delayed", "current", "rowwise", "square blocks")] + [
        ("blockwise", 400)
    ]
    for mode, sp in (("column", True), ("row", True), ("column", False), ("row", False)):
        for name, tokens in cases:
            sharding = Sharding(mode, sp, dist.group.WORLD)
            layer = sharding.layer(weight, torch.zeros(256))
            x = sharding.input(torch.full((tokens, 256), X))
            dy = sharding.output(torch.full((tokens, 256), DY))
            nearest = step(sharding.layer(weight, torch.zeros(256)), x, dy, NEAREST[name])
            check_bias_is_gone(nearest, step(layer, x, dy, stochastic(name)), tokens)


def _quietly_sharded():
    with pytest.warns(UserWarning, match="whole blocks"):
        _sharded()


def test_tensor_and_sequence_parallelism(ranks):
    ranks(2).run(_quietly_sharded)


def train(model, optimizer, recipe, batches, run=lambda model, x: model(x)):
    for x in batches:
        with distfp8.autocast(recipe=recipe):
            run(model, x.clone().requires_grad_()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def fresh():
    torch.manual_seed(0)
    model = distfp8.TransformerLayer(32, 64, 2, attention_dropout=0.0)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_recompute_and_resume_are_bit_exact_beside_dropout(name, tmp_path):
    recipe, batches = stochastic(name), torch.randn(3, 16, 2, 32)
    expected = train(*fresh(), recipe, batches)
    assert not torch.equal(train(*fresh(), NEAREST[name], batches), expected)
    for reentrant in (False, True):

        def recomputed(model, x, reentrant=reentrant):
            return distfp8.checkpoint(model, x, use_reentrant=reentrant)

        assert torch.equal(train(*fresh(), recipe, batches, recomputed), expected)
    first = fresh()
    train(*first, recipe, batches[:2])
    distfp8.save_checkpoint(tmp_path / "saved", *first)
    second = fresh()
    distfp8.load_checkpoint(tmp_path / "saved", *second)
    assert torch.equal(train(*second, recipe, batches[2:]), expected)


def test_refusals():
    with pytest.raises(ValueError, match="stochastic_wgrad must be False, because high_precision_wgrad"):
        recipes.Float8RowwiseScaling(True, stochastic_wgrad=True)
    for recipe in NEAREST.values():
        with pytest.raises(ValueError, match="stochastic_wgrad must be True or False"):
            dataclasses.replace(recipe, stochastic_wgrad="yes")
    with pytest.raises(ValueError, match="RecipeState cannot have stochastic_wgrad"):
        distfp8.RecipeState(stochastic("current"), mode="forward")


def test_pickles_from_before_the_option_load_with_it_off():
    stored = Path(__file__).with_name("recipes_without_stochastic_wgrad.pickle").read_bytes()
    assert b"stochastic" not in stored
    loaded, quantizer = pickle.loads(stored)
    assert len(loaded) == 6 and quantizer.rule == distfp8.MXFP8Quantizer.rule
    for recipe in loaded:
        assert recipe == type(recipe)() and recipe.plan() == type(recipe)(stochastic_wgrad=False).plan()
