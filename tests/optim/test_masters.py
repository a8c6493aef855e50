"""Weights that exist only in FP8. The oracle is an ordinary model, which must train to the same bits."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
from distfp8.optim import AdamW
from distfp8.recipe import DelayedScaling, Float8RowwiseScaling
from probes import Trace
from recipes import MAIN

RECIPES = {name: recipe for name, (recipe, _) in MAIN.items() if name not in ("delayed", "mixed")} | {
    "rowwise": Float8RowwiseScaling(use_power_2_scales=False)
}


class Model(nn.Module):
    def __init__(self, dtype, group):
        super().__init__()
        shared = {"params_dtype": dtype, "tp_group": group}
        self.mlp = distfp8.LayerNormMLP(48, 256, set_parallel_mode=group is not None, **shared)
        self.experts = distfp8.GroupedLinear(2, 48, 40, params_dtype=dtype)
        self.stacked = distfp8.GroupedLinear(2, 40, 48, params_dtype=dtype, single_grouped_weight=True)

    def forward(self, x):
        return self.stacked(self.experts(self.mlp(x), [7, 13]), [12, 8])


def build(recipe, only_fp8, dtype=torch.bfloat16, group=None, seed=0, **options):
    torch.manual_seed(seed)
    with distfp8.quantized_model_init(only_fp8, recipe):
        model = Model(dtype, group)
    return model, AdamW(model.parameters(), 3e-4, **options)


def train(model, optimizer, recipe, steps):
    outputs = []
    for step in steps:
        x = torch.randn(20, 48, generator=torch.Generator().manual_seed(step))
        with distfp8.autocast(recipe=recipe):
            y = model(x.to(model.mlp.fc1_weight.dtype))
        (y.float() - x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(y.detach())
    return outputs


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def compare(name, dtype=torch.bfloat16, group=None, **options):
    recipe = RECIPES[name]
    (model, optimizer), (plain, other) = (
        build(recipe, only, dtype, group, **options) for only in (True, False)
    )
    assert_same(train(model, optimizer, recipe, range(4)), train(plain, other, recipe, range(4)))
    weight = model.mlp.fc1_weight
    assert_same(optimizer.state[weight]["master"].to(dtype), plain.mlp.fc1_weight.detach())
    assert weight.get_high_precision_init_val() is None
    return model, optimizer


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_as_an_ordinary_model_does(name):
    compare(name)


@pytest.mark.parametrize(
    ("dtype", "master_weights"), [(torch.float32, True), (torch.float16, True), (torch.bfloat16, False)]
)
def test_with_other_masters(dtype, master_weights):
    compare("current", dtype, master_weights=master_weights, moments="fp8")


def _under_tp(name):
    _, optimizer = compare(name, group=dist.group.WORLD)
    with Trace() as trace:
        optimizer.step()
    return len(trace.collectives)


@pytest.mark.parametrize("name", ["current", "rowwise"])
def test_scales_that_span_ranks_take_one_reduction(ranks, name):
    assert ranks(2).run(_under_tp, name) == [1, 1]


@pytest.mark.parametrize("order", ["model first", "optimizer first", "checkpoint"])
def test_a_resume_is_exact(order, tmp_path):
    recipe, file = DelayedScaling(warm_start=True), io.BytesIO()
    saved, resumed = (build(recipe, True, seed=seed, moments="fp8") for seed in (0, 1))
    train(*saved, recipe, range(2))
    if order == "checkpoint":
        distfp8.save_checkpoint(tmp_path / "saved", *saved)
        distfp8.load_checkpoint(tmp_path / "saved", *resumed)
    else:
        torch.save([each.state_dict() for each in saved], file)
        file.seek(0)
        for each, state in list(zip(resumed, torch.load(file), strict=True))[
            :: 1 if "model" in order else -1
        ]:
            each.load_state_dict(state)
    assert_same(train(*resumed, recipe, range(2, 5)), train(*saved, recipe, range(2, 5)))


def test_new_values_become_the_master():
    recipe = RECIPES["current"]
    model, optimizer = build(recipe, True)
    train(model, optimizer, recipe, range(1))
    weight = model.mlp.fc1_weight
    nearby = copy.deepcopy(optimizer.state[weight]["master"]) * 1.02
    optimizer.param_groups[0]["lr"] = 0
    for values in (nearby, torch.zeros_like(nearby)):
        with torch.no_grad():
            weight.copy_(values)
        train(model, optimizer, recipe, range(1))
        assert_same(optimizer.state[weight]["master"], values)
        assert not optimizer.state[weight]["remainder"].any()


def test_an_ordinary_model_is_told_that_it_has_no_place_for_the_masters():
    recipe = RECIPES["current"]
    model, optimizer = build(recipe, True)
    train(model, optimizer, recipe, range(1))
    with pytest.warns(UserWarning, match="masters of FP8"):
        build(recipe, False)[1].load_state_dict(optimizer.state_dict())


def test_a_weight_may_be_frozen_into_fp8_in_mid_run():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    optimizer = AdamW(model.parameters())
    for _ in range(2):
        before = model[0].weight.detach().clone()
        model(torch.ones(4, 32)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert not torch.equal(model[0].weight, before)
        model[1].requires_grad_(False)
        distfp8.convert(model, frozen_weights="fp8")
