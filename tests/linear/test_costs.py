"""Launches, saved bytes and host synchronization."""

import pytest
import torch

import distfp8
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, MMParams
from probes import Trace, launches, saved_tensors


def forward_and_backward(layer, recipe, x, dy, flag=None):
    with distfp8.autocast(recipe=recipe):
        y = layer(x, is_first_microbatch=flag)
    torch.autograd.grad(y, (x, layer.weight), dy, allow_unused=True)


def operands(tokens=32, device="cpu"):
    x, dy = (torch.randn(tokens, width, device=device).bfloat16() for width in (64, 48))
    return x.requires_grad_(), dy


@pytest.mark.parametrize(
    ("recipe", "flag", "expected"),
    [
        (DelayedScaling(), None, 6),
        (DelayedScaling(), False, 5),
        (DelayedScaling(warm_start=True), None, 6),
        (Float8CurrentScaling(), None, 9),
        (Float8CurrentScaling(), False, 7),
    ],
)
@pytest.mark.parametrize("tokens", [32, 17])
def test_launches(triton_backend, recipe, flag, expected, tokens):
    layer, (x, dy) = distfp8.Linear(64, 48, bias=False, params_dtype=torch.bfloat16), operands(tokens)
    forward_and_backward(layer, recipe, x, dy, True)
    with launches() as trace:
        forward_and_backward(layer, recipe, x, dy, flag)
    assert len([name for name in trace.work if name != "_update_kernel"]) == expected, trace.work


@pytest.mark.parametrize("count", [1, 20])
def test_one_launch_updates_all_layers(triton_backend, count):
    model = torch.nn.Sequential(*(distfp8.Linear(16, 16) for _ in range(count)))
    with launches() as trace:
        with distfp8.autocast():
            y = model(torch.ones(16, 16))
        assert trace.work.count("_update_kernel") == 1
        y.sum().backward()
    assert trace.work.count("_update_kernel") == 2


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (DelayedScaling(), [True, False, False]),
        (Float8CurrentScaling(), [True, False, False]),
        (
            Float8CurrentScaling(fp8_gemm_fprop=MMParams(), fp8_gemm_wgrad=MMParams(False)),
            [False, False, True],
        ),
    ],
)
def test_fast_accumulation(triton_backend, recipe, expected):
    forward_and_backward(distfp8.Linear(64, 48, params_dtype=torch.bfloat16), recipe, *operands())
    assert torch._scaled_mm.fast_accum == expected


@pytest.mark.parametrize("recipe", [DelayedScaling(), Float8CurrentScaling()])
@pytest.mark.parametrize("frozen", [False, True])
def test_saves_one_byte_an_element(device, recipe, frozen):
    layer = distfp8.Linear(64, 48, params_dtype=torch.bfloat16, device=device).requires_grad_(not frozen)
    x = operands(device=device)[0]
    with saved_tensors() as saved, distfp8.autocast(recipe=recipe):
        layer(x)
    # A frozen layer saves its own weight, and no copy.
    assert not frozen or saved[0].data_ptr() == layer.weight.data_ptr()
    expected = [layer.weight.nbytes] if frozen else [x.numel(), 4, layer.weight.numel(), 4]
    assert [tensor.untyped_storage().nbytes() for tensor in saved] == expected


@pytest.mark.parametrize("recipe", [DelayedScaling(warm_start=True), Float8CurrentScaling()])
def test_no_host_synchronization(device, recipe):
    layer, (x, dy) = distfp8.Linear(64, 48, params_dtype=torch.bfloat16, device=device), operands(32, device)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Trace() as trace:
            for flag in (True, False, None):
                forward_and_backward(layer, recipe, x, dy, flag)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert trace.work and not {"_local_scalar_dense", "nonzero", "equal"} & set(trace.work)


@pytest.mark.parametrize("flag", [True, None], ids=["overwrite", "add"])
def test_main_grad_costs_no_launch(triton_backend, flag):
    layer = distfp8.Linear(64, 48, bias=False, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    layer.weight.main_grad, (x, dy) = torch.zeros(48, 64), operands()
    forward_and_backward(layer, DelayedScaling(), x, dy, flag)
    with launches() as trace:
        forward_and_backward(layer, DelayedScaling(), x, dy, flag)
    assert len([name for name in trace.work if name != "_update_kernel"]) == 6, trace.work
