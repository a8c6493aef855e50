"""What a checkpoint keeps, in one process with no process group."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import distfp8
from checkpointing import build, same, snapshot, stored, train, whole_weights
from distfp8 import load_checkpoint, save_checkpoint
from distfp8.recipe import DelayedScaling, Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
SAMPLE = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("history", [1, 16, 2000])
def test_resuming_is_bit_identical(history, tmp_path):
    recipe, path = DelayedScaling(amax_history_len=history, warm_start=True), tmp_path / "é dir/step 3"
    model, optimizer = build()
    train(model, optimizer, range(3), recipe)
    save_checkpoint(str(path), model, optimizer)
    expected = train(model, optimizer, range(3, 6), recipe)
    other = build()
    assert load_checkpoint(path, *other) is None
    assert train(*other, range(3, 6), recipe) == expected
    same(snapshot(*other), snapshot(model, optimizer))


@pytest.mark.gpu
def test_a_gpu_run_resumes_with_its_generator(tmp_path):
    def run(model, optimizer):
        optimizer.zero_grad()
        with distfp8.autocast():
            model(torch.randn(32, 32, device="cuda")).square().mean().backward()
        optimizer.step()

    layers = [distfp8.Linear(32, 32, device="cuda") for _ in range(2)]
    first, second = ((layer, torch.optim.AdamW(layer.parameters(), fused=True)) for layer in layers)
    run(*first)
    save_checkpoint(tmp_path, *first)
    run(*first)
    load_checkpoint(tmp_path, *second)
    run(*second)
    same(snapshot(*second), snapshot(*first))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "Adam", "NAdam", "ASGD", "RMSprop", "Adagrad", "Adafactor"])
def test_optimizers_go_on_as_they_were(name, dtype, tmp_path):
    def new(lr):
        model = nn.Linear(3, 2, dtype=dtype)
        model.temperature = nn.Parameter(torch.tensor(1.0, dtype=dtype))
        return model, getattr(torch.optim, name)(model.parameters(), lr=lr)

    def step(model, optimizer):
        optimizer.zero_grad()
        (model(torch.ones(3, dtype=dtype)) * model.temperature).square().sum().backward()
        optimizer.step()

    first, second = new(0.1), new(0.5)
    step(*first)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    step(*first)
    step(*second)
    same(snapshot(*second), snapshot(*first))


def test_optimizer_state_of_any_form_keeps_its_dtype_beside_bf16_weights(tmp_path):
    models = [nn.Linear(3, 2, dtype=torch.bfloat16) for _ in range(2)]
    first, second = (torch.optim.SGD(model.parameters()) for model in models)
    tensors = {
        "moment": torch.randn(2, 3),
        "codes": torch.full((2, 3), 257),
        "factors": [torch.randn(2, 2), (torch.randn(3, dtype=torch.float64), None)],
        "nested": {"root": torch.randn(3, 3)},
    }
    first.state[models[0].weight] = tensors | {"phase": "warm-up"}
    save_checkpoint(tmp_path, models[0], first)
    load_checkpoint(tmp_path, models[1], second)
    loaded = second.state[models[1].weight]
    assert loaded.pop("phase") == "warm-up"
    same(loaded, tensors)


def test_an_optimizer_that_has_not_stepped_and_layers_that_never_ran(tmp_path):
    model, optimizer = build()
    save_checkpoint(tmp_path, model, optimizer)
    assert not optimizer.state
    expected = train(model, optimizer, range(2), DelayedScaling())
    load_checkpoint(tmp_path, model, optimizer)
    assert not optimizer.state
    assert train(model, optimizer, range(2), DelayedScaling()) == expected


def test_parameters_are_matched_by_name_and_the_kernel_choice_stays(tmp_path):
    model, optimizer = build()
    train(model, optimizer, range(1))
    save_checkpoint(tmp_path, model, optimizer)
    other, _ = build()
    backwards = torch.optim.AdamW(reversed(list(other.parameters())), fused=True)
    load_checkpoint(tmp_path, other, backwards)
    assert backwards.param_groups[0]["fused"] and backwards.param_groups[0]["lr"] == 0.01
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        same(backwards.state[ours], optimizer.state[theirs])


def test_wrappers_do_not_change_the_names(tmp_path):
    def wrapped():
        model, _ = build()
        model.fc1, model.fc2 = torch.compile(model.fc1), checkpoint_wrapper(model.fc2)
        return torch.compile(model), torch.optim.AdamW(model.parameters())

    model, optimizer = build()
    train(model, optimizer, range(2), DelayedScaling())
    save_checkpoint(tmp_path / "plain", model, optimizer)
    load_checkpoint(tmp_path / "plain", *(middle := wrapped()))
    save_checkpoint(tmp_path / "wrapped", *middle)
    load_checkpoint(tmp_path / "wrapped", *(last := build()))
    same(snapshot(*last), snapshot(model, optimizer))


def test_loading_refreshes_the_weight_cache_and_keeps_the_parameters(tmp_path):
    (model, _), (other, _), x = build(), build(), torch.randn(4, 6)
    save_checkpoint(tmp_path, model)
    weight = other.fc1.weight
    with distfp8.autocast(recipe=Float8CurrentScaling()):
        other(x, True)
        load_checkpoint(tmp_path, other)
        same(other(x, False), model(x))
    assert other.fc1.weight is weight


def test_high_precision_and_fp8_models_read_each_other(tmp_path):
    plain, fp8 = nn.Linear(4, 4), distfp8.Linear(4, 4)
    with distfp8.autocast():
        fp8(torch.randn(2, 4))
    save_checkpoint(tmp_path / "plain", plain)
    save_checkpoint(tmp_path / "fp8", fp8)
    weights = plain.weight.clone(), fp8.weight.clone()
    load_checkpoint(tmp_path / "plain", fp8)
    load_checkpoint(tmp_path / "fp8", plain)
    same((fp8.weight, plain.weight), weights)
    assert fp8.fp8_meta["scaling_fwd"].scale.tolist() == [1, 1, 1]


def test_converted_layers_keep_their_scales(tmp_path):
    def converted():
        return distfp8.convert(nn.Sequential(nn.Linear(16, 16)), recipe=DelayedScaling())

    model, other, x = converted(), converted(), torch.randn(16, 16) * 1e-3
    model(x).sum().backward()
    distfp8.update_scales(model)
    save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, other)
    same(other(x), model(x))
    same(snapshot(other), snapshot(model))


class Odds(nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight, self.notes = self.embedding.weight, notes
        self.register_buffer("mask", torch.rand(3, 4).T > 0.5)
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("phases", torch.randn(2, dtype=torch.complex64))
        self.register_buffer("halves", torch.randn(9).bfloat16()[1::2])

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@pytest.mark.parametrize(
    "notes", [{"seen": [1, 2]}, torch.arange(7, dtype=torch.uint8)], ids=["dict", "tensor"]
)
def test_ties_buffers_and_extra_state(notes, tmp_path):
    model, other = Odds(notes), Odds(torch.zeros(1))
    save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, other)
    same(other.state_dict(), model.state_dict())
    assert other.head.weight is other.embedding.weight


def test_extra_comes_back_with_its_types(tmp_path):
    model, optimizer = build()
    extra = {
        "numbers": [2**80, 0.1, -0.0, math.inf, True, None],
        (1, "é"): {"dict": b"\xff", 3: (), "dtype": torch.bfloat16},
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 5]).state_dict(),
    }
    save_checkpoint(tmp_path, model, extra=(extra, np.float32(0.5), math.nan, torch.eye(2).bfloat16()))
    loaded, number, nan, tensor = load_checkpoint(tmp_path, model)
    assert repr(loaded) == repr(extra) and number == 0.5 and math.isnan(nan)
    same(tensor, torch.eye(2).bfloat16())


def test_the_manual_is_enough_to_read_a_checkpoint(tmp_path):
    model, optimizer = build(weights=whole_weights())
    save_checkpoint(tmp_path, model, optimizer)
    entries = stored(tmp_path)
    same({name: entries[f"model/{name}"] for name in whole_weights()}, whole_weights())
    assert entries["optimizer/settings"]["param_groups"][0]["betas"] == (0.9, 0.999)


def test_a_checkpoint_of_format_1_still_loads():
    """Two TP ranks saved it after one step. Never write it anew: it stands for the files that users have."""
    layer = distfp8.Linear(2, 4, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    assert load_checkpoint(SAMPLE, layer, optimizer) == {"step": 1, "position": (0, 64)}
    # The weight began as 0 to 7. The input was [1, 2] and the output's gradient 1.
    gradient = torch.tensor([1.0, 2.0]).expand(4, 2)
    same(layer.weight.detach(), torch.arange(8.0).view(4, 2) - 0.5 * gradient)
    same(optimizer.state[layer.weight]["momentum_buffer"], gradient)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.9)
    assert layer.fp8_meta["scaling_fwd"].scale.tolist() == [448 / 2, 448 / 7, 1]
    assert layer.fp8_meta["scaling_bwd"].scale.tolist() == [57344, 1]


def test_torchs_norms_and_ours_read_each_other(tmp_path):
    for saved, loaded in itertools.permutations([torch.nn.LayerNorm(4), distfp8.LayerNorm(4)]):
        torch.nn.init.normal_(saved.weight)
        distfp8.save_checkpoint(tmp_path / "norm", saved)
        distfp8.load_checkpoint(tmp_path / "norm", loaded)
        assert torch.equal(loaded.weight, saved.weight)


def test_a_learning_rate_that_is_a_tensor_stays_that_tensor(tmp_path):
    model, rate = torch.nn.Linear(2, 2), torch.tensor(0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    distfp8.save_checkpoint(tmp_path / "saved", model, optimizer)
    rate.fill_(0.25)
    distfp8.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.5


def test_removing_a_link_leaves_the_checkpoint_behind_it(tmp_path):
    model = torch.nn.Linear(2, 2)
    distfp8.save_checkpoint(tmp_path / "saved", model, extra={"step": 1})
    (tmp_path / "link").symlink_to(tmp_path / "saved")
    distfp8.persistence.manifest.remove(tmp_path / "link")
    assert (
        distfp8.load_checkpoint(tmp_path / "saved", model) == {"step": 1} and not (tmp_path / "link").exists()
    )
