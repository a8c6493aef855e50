"""Checkpointing changes no bit of any output, gradient or scale."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import scales

reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
WRAPPERS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "reentrant twice": lambda function, x: reentrant(lambda x: reentrant(function, x), x),
    "non-reentrant twice": lambda function, x: non_reentrant(lambda x: non_reentrant(function, x), x),
    "non-reentrant in reentrant": lambda function, x: reentrant(lambda x: non_reentrant(function, x), x),
    "reentrant in non-reentrant": lambda function, x: non_reentrant(lambda x: reentrant(function, x), x),
}
RECIPES = {
    "delayed": DelayedScaling(),
    "warm": DelayedScaling(warm_start=True),
    "current": Float8CurrentScaling(),
}
# The order of backward passes over three microbatches in flight.
ORDERS = {"oldest first": [[0], [1], [2]], "mixed": [[1], [2], [0]], "together": [[0, 1, 2]]}


def run(wrapper, recipe, order, microbatched, device="cpu"):
    torch.manual_seed(0)
    shared, other = (distfp8.Linear(16, 16, fuse_wgrad_accumulation=True, device=device) for _ in range(2))
    for layer in (shared, other):
        layer.weight.main_grad = torch.zeros_like(layer.weight)

    def block(flag, x):
        x = shared(other(shared(x, flag).tanh() * 9, flag), None if flag is None else False)
        with distfp8.autocast(enabled=False):
            return other(x) * 50

    seen = []
    for _ in range(2):
        inputs = [(torch.randn(16, 16, device=device) * size).requires_grad_() for size in (1, 20, 0.1)]
        outputs = []
        for index, x in enumerate(inputs):
            with distfp8.autocast(recipe=recipe):
                x = wrapper(functools.partial(block, index == 0 if microbatched else None), x)
                outputs.append(wrapper(functools.partial(block, False if microbatched else None), x))
        for indices in order:
            sum(outputs[index].square().sum() for index in indices).backward()
        seen += [
            *outputs,
            *(x.grad for x in inputs),
            *(layer.weight.main_grad.clone() for layer in (shared, other)),
        ]
        seen += [scales(shared), scales(other)] if recipe.delayed() else []
    return seen


def direct(function, x):
    return function(x)


@pytest.mark.parametrize(
    ("recipe", "order", "microbatched"),
    [
        ("delayed", "oldest first", False),
        ("delayed", "mixed", True),
        ("delayed", "together", True),
        ("warm", "oldest first", True),
        ("warm", "mixed", False),
        ("warm", "together", False),
        ("current", "mixed", True),
        ("current", "together", False),
    ],
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_bit_identical(wrapper, recipe, order, microbatched):
    settings = RECIPES[recipe], ORDERS[order], microbatched
    assert all(map(torch.equal, run(WRAPPERS[wrapper], *settings), run(direct, *settings)))


def test_on_each_back_end(device):
    settings = DelayedScaling(amax_history_len=4, warm_start=True), ORDERS["mixed"], True, device
    expected = run(direct, *settings)
    for wrapper in (reentrant, non_reentrant):
        assert all(map(torch.equal, run(wrapper, *settings), expected))


@pytest.mark.parametrize("wrapper", [reentrant, non_reentrant])
def test_autocast_and_other_hooks_inside_the_checkpoint_and_a_kept_graph(wrapper):
    def run(wrapper):
        torch.manual_seed(0)
        layer, x = distfp8.Linear(16, 16), torch.randn(4, 16, requires_grad=True)

        def block(x):
            with distfp8.autocast(), torch.autograd.graph.save_on_cpu():
                x = layer(x)
            return x.sin()

        loss = wrapper(block, wrapper(block, x)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad, scales(layer)

    assert all(map(torch.equal, run(wrapper), run(direct)))


@pytest.mark.parametrize("wrapper", [reentrant, non_reentrant])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_in_evaluation_is_evaluation(wrapper, mode):
    layer, x = distfp8.Linear(16, 16), torch.randn(4, 16, requires_grad=True)
    with distfp8.autocast():
        layer(x)
    before = scales(layer)
    with distfp8.autocast(), mode():
        wrapper(layer, x.detach().mul(1000).requires_grad_(mode is torch.no_grad))
    assert torch.equal(scales(layer), before)


@pytest.mark.parametrize("wrapper", [reentrant, non_reentrant])
def test_what_is_kept_for_a_recomputation_dies_with_the_graph(wrapper):
    layer = distfp8.Linear(16, 16)
    with distfp8.autocast():
        y = wrapper(lambda x: layer(x, True), torch.randn(4, 16, requires_grad=True))
    cached = weakref.ref(layer._linear_state.weight_cache._entries[True][1].rowwise.data)
    layer._linear_state.weight_cache.clear()
    gc.disable()
    try:
        assert cached() is not None
        del y
        assert cached() is None
    finally:
        gc.enable()


def test_an_unknown_kind_of_recomputation_is_refused():
    layer, x = distfp8.Linear(16, 16, name="fc"), torch.randn(4, 16)
    with distfp8.autocast():
        y = layer(x)
    y.register_hook(lambda _: layer(x))
    with pytest.raises(RuntimeError, match="fc runs inside a backward pass"):
        y.sum().backward()
