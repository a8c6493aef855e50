"""State that differs between ranks: scales, generators, buffers and stages."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
from checkpointing import build, manifest, same, snapshot, train, whole_weights
from distfp8 import CheckpointError, load_checkpoint, save_checkpoint
from distfp8.recipe import DelayedScaling


def draws():
    return torch.rand(2).tolist(), random.random(), np.random.rand()


def seed_all(seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def check_same_layout(path, tp, wrapper, recipe, shared):
    # Data-parallel ranks see different sizes, so without a group their scales differ.
    options = (recipe, dist.group.WORLD if shared else None, 3.0 ** (dist.get_rank() // tp))
    model, optimizer = build(tp, wrapper, whole_weights())
    seed_all(dist.get_rank())
    train(model, optimizer, range(3), *options)
    save_checkpoint(path, model, optimizer, extra={"position": dist.get_rank()})
    expected = train(model, optimizer, range(3, 6), *options), draws()
    final = snapshot(model, optimizer)
    # The model that has moved on, and then one that has never run.
    for fresh in (False, True):
        model, optimizer = build(tp, wrapper) if fresh else (model, optimizer)
        assert load_checkpoint(path, model, optimizer) == {"position": dist.get_rank()}
        assert (train(model, optimizer, range(3, 6), *options), draws()) == expected
        same(snapshot(model, optimizer), final)
    return set(manifest(path)["by_rank"])


@pytest.mark.parametrize(
    ("wrapper", "scales"),
    [("ddp", "shared"), ("fsdp", "shared"), ("ddp", "no group"), ("fsdp", "not reduced")],
)
def test_the_same_layout_resumes_bit_for_bit(wrapper, scales, ranks, tmp_path):
    recipe = DelayedScaling(amax_history_len=4, reduce_amax=scales != "not reduced", warm_start=True)
    by_rank = ranks(4).run(check_same_layout, tmp_path, 2, wrapper, recipe, scales != "no group")[0]
    assert ("scales/fc1" in by_rank) == (scales != "shared")


def save_scales_of_own(path):
    """Rank 1's input is 100 times rank 0's, and only rank 1 runs the second layer."""
    model = nn.ModuleList(distfp8.Linear(4, 4) for _ in range(2))
    with distfp8.autocast(recipe=DelayedScaling(amax_history_len=2)):
        for layer in model[: dist.get_rank() + 1]:
            layer(torch.full((2, 4), 0.5 * 100 ** dist.get_rank() / (100 if layer is model[1] else 1)))
    save_checkpoint(path, model)


def loaded_scales(path):
    model = nn.ModuleList(distfp8.Linear(4, 4) for _ in range(2))
    load_checkpoint(path, model)
    states = [layer.fp8_meta["scaling_fwd"] for layer in model]
    return [(state.scale[0].item(), state.amax_history[:, 0].max().item()) for state in states]


@pytest.mark.parametrize("size", [1, 4])
def test_another_layout_gets_the_scale_that_suits_every_rank(size, ranks, tmp_path):
    ranks(2).run(save_scales_of_own, tmp_path)
    expected = [(np.float32(448 / 50), 50), (448 / 0.5, 0.5)]
    assert ranks(size).run(loaded_scales, tmp_path) == [expected] * size


def check_stages(path):
    def stage():
        return nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(3, 3)})

    model, other = stage(), stage()
    save_checkpoint(path, model)
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))
    return snapshot(model)


def test_ranks_may_hold_different_layers(ranks, tmp_path):
    first, second = ranks(2).run(check_stages, tmp_path)
    model = nn.ModuleDict({f"stage{rank}": nn.Linear(3, 3) for rank in range(2)})
    load_checkpoint(tmp_path, model)
    same(snapshot(model), first | second)


def save_unmarked_shards(path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    # The same values in another order, which a mere sum would not tell apart.
    model.weight.data = torch.arange(4.0).roll(dist.get_rank()).view(2, 2)
    with pytest.warns(UserWarning, match="only in this layout: .* copies of weight hold different"):
        save_checkpoint(path, model)
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))


def test_unequal_replicas_are_all_kept_and_refused_in_another_layout(ranks, tmp_path):
    ranks(2).run(save_unmarked_shards, tmp_path)
    with pytest.raises(CheckpointError, match="model/weight was saved rank by rank"):
        load_checkpoint(tmp_path, nn.Linear(2, 2))


def save_statistics_of_own(path):
    model, other = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    model(torch.randn(4, 2) + dist.get_rank())
    save_checkpoint(path, model, extra=dist.get_rank())
    load_checkpoint(path, other)
    same(snapshot(other), snapshot(model))
    return snapshot(model)


def test_unequal_buffers_are_kept_and_another_layout_is_told(ranks, tmp_path):
    first, _ = ranks(2).run(save_statistics_of_own, tmp_path)
    model = nn.BatchNorm1d(2)
    with pytest.warns(UserWarning, match="differed in model/running_mean.* extra"):
        assert load_checkpoint(tmp_path, model) == 0
    same(snapshot(model), first)


def with_adafactor(tp):
    model, _ = build(tp, weights=whole_weights())
    return model, torch.optim.Adafactor(model.parameters())


def check_factored_state(path, tp):
    model, optimizer = with_adafactor(tp)
    train(model, optimizer, range(2))
    save_checkpoint(path, model, optimizer)
    load_checkpoint(path, *(other := with_adafactor(tp)))
    same(snapshot(*other), snapshot(model, optimizer))


def refuse_factored_state(path, tp, message):
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(path, *with_adafactor(tp))


@pytest.mark.parametrize(("tp", "other", "message"), [(2, 1, "rank by rank"), (1, 2, "cannot be split")])
def test_optimizer_state_of_another_shape_stays_in_its_layout(tp, other, message, ranks, tmp_path):
    ranks(tp).run(check_factored_state, tmp_path, tp)
    ranks(other).run(refuse_factored_state, tmp_path, other, message)


def save_generators(path, by_rank):
    model = nn.Linear(1, 1)
    seed_all(5 + by_rank * dist.get_rank())
    save_checkpoint(path, model)
    return draws()


def load_generators(path, by_rank):
    model, seed = nn.Linear(1, 1), 9 + by_rank * dist.get_rank()
    seed_all(seed)
    untouched = draws()
    seed_all(seed)
    load_checkpoint(path, model)
    return draws(), untouched


@pytest.mark.parametrize(("saved_by_rank", "seeded_by_rank"), [(False, False), (True, False), (False, True)])
def test_another_layout_restores_only_generators_that_ranks_share(
    saved_by_rank, seeded_by_rank, ranks, tmp_path
):
    saved = ranks(2).run(save_generators, tmp_path, saved_by_rank)[0]
    for drawn, untouched in ranks(4).run(load_generators, tmp_path, seeded_by_rank):
        assert drawn == (untouched if saved_by_rank or seeded_by_rank else saved)
