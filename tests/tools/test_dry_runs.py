"""Passes that a tool runs only for their shapes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import distfp8
from distfp8.recipe import DelayedScaling, MixedScaling
from tool_models import assert_same, mlp, state_of, train_step


def _pipeline(warm_start, fused):
    rank, loss = dist.get_rank(), nn.MSELoss()
    layers = [distfp8.Linear(32, 32, fuse_wgrad_accumulation=fused) for _ in range(4)]
    whole = distfp8.convert(nn.Sequential(*layers), DelayedScaling(warm_start=warm_start))
    ours = copy.deepcopy(whole[2 * rank : 2 * rank + 2])
    for layer in (*whole, *ours):
        layer.weight.main_grad = torch.zeros(32, 32)
    schedule = ScheduleGPipe(PipelineStage(ours, rank, 2, torch.device("cpu")), 2, loss, scale_grads=False)
    for x, target in torch.randn(3, 2, 8, 32):
        schedule.step(target=target) if rank else schedule.step(x)
        for part, wanted in zip(x.chunk(2), target.chunk(2), strict=True):
            loss(whole(part), wanted).backward()
        for model in (ours, whole):
            distfp8.update_scales(model)
        for layer, expected in zip(ours, whole[2 * rank :], strict=False):
            assert_same(layer.state_dict(), expected.state_dict())
            assert_same(
                *(getattr(each.weight, "main_grad" if fused else "grad") for each in (layer, expected))
            )


@pytest.mark.parametrize(("warm_start", "fused"), [(False, False), (True, False), (True, True)])
def test_a_stage_without_input_args_has_the_unsplit_gradients(ranks, warm_start, fused):
    ranks(2).run(_pipeline, warm_start, fused)


@pytest.mark.parametrize("steps", [0, 1])
def test_fake_tensors_leave_no_trace(steps):
    model = distfp8.convert(mlp(), MixedScaling("delayed", 123.0 + steps, "delayed", warm_start=True))
    for _ in range(steps):
        train_step(model)
    twin, before = copy.deepcopy(model), state_of(model)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.randn(4, 64, requires_grad=True)
        assert torch.autograd.grad(model(x).sum(), x)[0].shape == x.shape
    assert_same(model.state_dict(), before)
    for each in (model, twin):
        torch.manual_seed(1)
        train_step(each)
    assert_same(model.state_dict(), twin.state_dict())


def test_meta_tensors_leave_no_trace():
    model = distfp8.convert(mlp(), DelayedScaling())
    train_step(model)
    before, on_meta = state_of(model), {name: p.to("meta") for name, p in model.named_parameters()}
    assert torch.func.functional_call(model, on_meta, torch.empty(4, 64, device="meta")).shape == (4, 64)
    assert_same(model.state_dict(), before)
