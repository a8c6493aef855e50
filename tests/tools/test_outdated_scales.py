"""A delayed scale must not outlive the tensor that it described."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import distfp8
import oracle
from distfp8.recipe import DelayedScaling
from layers import scales
from probes import Trace
from tool_models import assert_same, mlp, state_of, train_step

WARM = DelayedScaling(warm_start=True)
# Of three layers in a row. Outdated scales give more than 0.5.
USUAL_ERROR = 0.1


def weights_of(model):
    return {key: value for key, value in state_of(model).items() if not key.endswith("_extra_state")}


@torch.no_grad()
def assert_evaluates_well(model):
    plain, x = mlp(), torch.randn(64, 64)
    plain.load_state_dict(weights_of(model))
    oracle.assert_close(model(x), plain(x), USUAL_ERROR)


@pytest.fixture(scope="module")
def trained():
    """A model, and an average of it that was made at step 1."""
    torch.manual_seed(0)
    model = distfp8.convert(mlp(), WARM)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    train_step(model, optimizer)
    average = AveragedModel(model)
    for _ in range(100):
        train_step(model, optimizer)
        average.update_parameters(model)
    return model, average.module


def _reloaded(model):
    other = distfp8.convert(mlp(), WARM)
    other.load_state_dict(model.state_dict())
    return other


def test_an_average_evaluates_well(trained):
    assert_evaluates_well(trained[1])
    assert_evaluates_well(trained[1].float())


def _short_average(fp8_all_gather=False):
    model = distfp8.convert(mlp(), WARM, fp8_all_gather=fp8_all_gather)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    train_step(model, optimizer)
    average = copy.deepcopy(model)
    train_step(model, optimizer)
    # As averages are mostly written, with no trace in the versions.
    for parameter in average.parameters():
        parameter.data.mul_(4)
    return average


@pytest.mark.filterwarnings("ignore:fp8_all_gather has no effect")
@pytest.mark.parametrize("fp8_all_gather", [False, True])
def test_a_hand_written_average_needs_no_wait_for_the_device(fp8_all_gather):
    average = _short_average(fp8_all_gather)
    with torch.no_grad(), Trace() as trace:
        y = average(x := torch.randn(8, 64))
    assert "_local_scalar_dense" not in trace.work
    assert_evaluates_well(average)
    with torch.no_grad():
        assert torch.equal(torch.export.export(average, (x,)).module()(x), y)


def test_an_average_with_a_lone_cast_is_told_the_cure():
    model, x = distfp8.ops.Sequential(distfp8.ops.Linear(64, 64), distfp8.ops.Quantize()), torch.randn(8, 64)
    run = distfp8.autocast(recipe=WARM)(lambda each: each(x) + 0)
    run(model)
    average = copy.deepcopy(model)
    torch.optim.SGD(model.parameters()).step()
    with torch.no_grad():
        average[0].weight.mul_(8)
        with pytest.warns(UserWarning, match="Quantize.*reset_scales"):
            run(average)
        distfp8.reset_scales(average)
        oracle.assert_close(run(average), average(x), USUAL_ERROR)


def test_a_teacher_keeps_its_scales_while_others_train(device):
    model, x = distfp8.convert(nn.Linear(16, 16, device=device), WARM), torch.randn(16, 16, device=device)
    model(x).sum().backward()
    distfp8.update_scales(model)
    teacher, expected = copy.deepcopy(model), model(3 * x)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    with torch.no_grad():
        teacher.weight.add_(0)  # As DDP's broadcast does.
        assert torch.equal(teacher(3 * x), expected)
    assert torch.equal(teacher(3 * x), expected)


def test_weights_that_are_tied_load_exactly():
    def build():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        model[1].weight = model[0].weight
        return distfp8.convert(model, WARM)

    model, loaded, x = build(), build(), 3 * torch.randn(8, 64)
    train_step(model)
    loaded.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _reloaded])
def test_so_does_a_copy_of_an_average(duplicate):
    assert_evaluates_well(duplicate(_short_average()))


def test_an_average_that_goes_on_to_train_starts_anew():
    average, new, x = _short_average(), distfp8.convert(mlp(), WARM), torch.randn(8, 64)
    new.load_state_dict(dict(average.named_parameters()))
    assert torch.equal(average(x), new(x))


def _load(model, weights):
    model.load_state_dict(weights)


def _update(model, weights):
    model.load_state_dict(model.state_dict() | weights)


def _assign(model, weights):
    model.load_state_dict(weights, assign=True)


@torch.no_grad()
def _copy(model, weights):
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])


def _set_data(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]


def _replace(model, weights):
    for index in (0, 2, 4):
        model[index].weight = nn.Parameter(weights[f"{index}.weight"])


@pytest.mark.parametrize("write", [_load, _update, _assign, _copy, _set_data, _replace])
def test_weights_that_arrive_after_a_dry_step(trained, write):
    model, x = distfp8.convert(mlp(), WARM), torch.randn(8, 64)
    train_step(model)
    write(model, weights_of(trained[0]))
    assert_evaluates_well(model)
    with torch.no_grad():
        assert torch.equal(_reloaded(model)(x), model(x))


def test_weights_that_are_called_functionally(trained):
    model, plain, x = distfp8.convert(mlp(), WARM), mlp(), torch.randn(8, 64)
    train_step(model)
    with torch.no_grad():
        results = (torch.func.functional_call(each, weights_of(trained[0]), x) for each in (model, plain))
        oracle.assert_close(*results, USUAL_ERROR)


def test_loaded_weights_train_as_in_a_new_model(trained):
    used, new = (distfp8.convert(mlp(), WARM) for _ in range(2))
    train_step(used)
    for model in (used, new):
        model.load_state_dict(weights_of(trained[0]))
        torch.manual_seed(1)
        train_step(model)
    assert_same(used.state_dict(), new.state_dict())


def test_a_load_keeps_the_scales_of_the_weights_that_it_leaves():
    model = distfp8.convert(mlp(), WARM)
    train_step(model)
    model.load_state_dict({"2.weight": torch.ones(128, 128), "0.bias": torch.ones(128)}, strict=False)
    train_step(model)
    entries = [layer.fp8_meta["scaling_fwd"].amax_history[:, 0].count_nonzero() for layer in model[::2]]
    assert entries == [2, 1, 2]


def test_without_a_warm_start_evaluation_measures_too(trained):
    model = distfp8.convert(mlp(), DelayedScaling())
    train_step(model)
    model.load_state_dict(weights_of(trained[0]))
    assert_evaluates_well(model)
    with pytest.warns(UserWarning, match="other weights.*warm_start=True"):
        train_step(model)


@pytest.mark.parametrize(("write", "bits"), [(_copy, 0b01111), (_load, 0b10000)])
def test_the_stored_state_tells_of_the_change(write, bits):
    model = distfp8.convert(mlp(), WARM)
    train_step(model)
    write(model, weights_of(mlp()))
    assert model.state_dict()["0._extra_state"][16:20].tolist() == [bits, 0, 0, 0]


def test_evaluation_after_a_step_or_a_move_keeps_the_delayed_scales():
    model, x = distfp8.convert(mlp(), WARM), 3 * torch.randn(8, 64)
    train_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with torch.no_grad():
        results = [each(x) for each in (model, _reloaded(model), model.double().float())]
    assert all(torch.equal(result, model(x)) for result in results)


def _average_under_tp():
    options = {"tp_group": dist.group.WORLD, "sequence_parallel": True, "bias": False}
    layer, x = distfp8.Linear(64, 64, parallel_mode="column", **options), torch.randn(2, 8, 64)
    distfp8.convert(layer, WARM)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    layer(x[dist.get_rank()]).sum().backward()
    distfp8.update_scales(layer)
    average = copy.deepcopy(layer)
    optimizer.step()
    with torch.no_grad():
        average.weight.data.mul_(8 if dist.get_rank() else 1)
        oracle.assert_close(average(5 * x[dist.get_rank()]), 5 * x.flatten(0, 1) @ average.weight.T, 0.05)
        if dist.get_rank() == 0:
            layer.weight[0] = 0  # One rank's edit must not lead it into a collective of its own.
        oracle.assert_close(layer(x[dist.get_rank()]), x.flatten(0, 1) @ layer.weight.T, 0.05)


def test_an_average_under_tensor_parallelism(ranks):
    ranks(2).run(_average_under_tp)


def test_zeros_do_not_use_up_a_warm_start(device):
    layers = [nn.Linear(16, 16, bias=False, device=device) for _ in range(5)]
    nn.init.zeros_(layers[-1].weight)
    plain, x = nn.Sequential(*layers), torch.randn(16, 16, device=device)
    model = distfp8.convert(copy.deepcopy(plain), WARM)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            (each(x) - x).square().mean().backward()
            distfp8.update_scales(each)
            optimizer.step()
    oracle.assert_close(model[0].weight.grad, plain[0].weight.grad, 0.3)


def test_reset_scales_cures_a_spike():
    model = distfp8.convert(mlp(), WARM)
    for size in (1.0, 1e6, 1.0, 1.0):
        train_step(model, size=size)
    with pytest.raises(AssertionError, match="relative error"):
        assert_evaluates_well(model)
    distfp8.reset_scales(model)
    train_step(model)
    assert_evaluates_well(model)
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        distfp8.reset_scales(model.parameters())


def _shared_scales(compiled):
    rank, batches = dist.get_rank(), torch.randn(2, 8, 64) * torch.tensor([1, 5]).view(2, 1, 1)
    alone = distfp8.convert(nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)]), DelayedScaling())
    model, update = copy.deepcopy(alone), distfp8.update_scales
    if compiled:
        update = torch.compile(update, backend="aot_eager", fullgraph=True)
    # Which layers each rank runs.
    for layers in ([[0], []], [[0, 1], [0]], [[0], [1]]):
        for other in range(2):
            for index in layers[other]:
                for each in (alone, model)[: 1 + (other == rank)]:
                    each[index](batches[other]).square().sum().backward()
        distfp8.update_scales(alone)
        update(model, dist.group.WORLD)
        assert torch.equal(scales(model[0]), scales(alone[0]))
    assert torch.equal(scales(model[1]), scales(alone[1]))


@pytest.mark.parametrize("compiled", [False, True])
def test_update_scales_over_a_group_equals_one_rank_with_all_batches(ranks, compiled):
    ranks(2).run(_shared_scales, compiled)


def _steps(count, optimizer, run):
    for _ in range(count):
        run(torch.randn(4, 64))
        optimizer.step()


@pytest.mark.parametrize("detaches", [True, False])
def test_a_gan_is_not_reminded(detaches):
    generator, critic = (distfp8.convert(mlp(), WARM) for _ in range(2))
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.0) for model in (generator, critic)}

    def train(model, x):
        fake = generator(x)
        critic(fake.detach() if detaches and model is critic else fake).mean().backward()
        distfp8.update_scales(model)

    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            _steps(5, optimizers[critic], lambda x: train(critic, x))
            _steps(1, optimizers[generator], lambda x: train(generator, x))


def test_a_teacher_is_not_reminded_but_a_frozen_base_is():
    frozen, head = distfp8.convert(mlp(), WARM).requires_grad_(False), nn.Linear(64, 64)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.0)
    with warnings.catch_warnings(action="error"):
        _steps(6, optimizer, lambda x: (head(x) - frozen(x)).sum().backward())
    with pytest.warns(UserWarning, match="update_scales"):
        _steps(4, optimizer, lambda x: frozen(head(x)).sum().backward())


def test_a_model_with_master_weights_is_reminded_in_the_end():
    layer = distfp8.convert(nn.Linear(64, 16), WARM)
    optimizer = torch.optim.SGD([layer.weight.detach().clone()], lr=0.0)
    with pytest.warns(UserWarning, match="100 optimizer steps.*update_scales"):
        _steps(101, optimizer, lambda x: layer(x).sum().backward())
