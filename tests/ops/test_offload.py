"""Activation offload. On a CPU the copies are as real as on a GPU."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8 import offload_activations, ops
from distfp8.memory import offload
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import uneven
from op_checks import differentiate, mlp, same, under
from probes import saved_tensors
from recipes import MAIN


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def copies(monkeypatch):
    """Lists this test's host copies that are alive, in the order of saving."""
    made, make = [], offload._HostCopy.__init__

    def noting(self, *args):
        make(self, *args)
        made.append(weakref.ref(self))

    monkeypatch.setattr(offload._HostCopy, "__init__", noting)
    return lambda: [reference() for reference in made if reference() is not None]


class Keep(torch.autograd.Function):
    """Saves any tensors, which `grad_fn.saved_tensors` then shows."""

    @staticmethod
    def forward(ctx, anchor, *tensors):
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def keep(*tensors):
    return Keep.apply(torch.ones(1, requires_grad=True), *tensors)


def deep(**options):
    return ops.Sequential(
        *mlp(**options), ops.L2Normalization(), ops.Dropout(0.1), nn.Tanh(), *mlp(**options), ops.GELU()
    )


def steps(run, model, recipe, place="cpu"):
    torch.manual_seed(2)
    found = []
    for size in (1, 2):
        found += differentiate(run, [uneven(4, 8, 32).to(place) * size], model.parameters(), under(recipe))
    return found + list(model.state_dict().values())


@pytest.mark.parametrize("name", [*MAIN, "high precision"])
def test_gradients_keep_their_bits(name, place):
    model, recipe = deep(device=place), MAIN[name][0] if name in MAIN else None
    twin = copy.deepcopy(model)
    same(steps(offload_activations()(model), model, recipe, place), steps(twin, twin, recipe, place))


def test_memory_is_freed_after_forward_and_after_backward(place, copies, monkeypatch):
    model, x, storages = mlp(device=place), uneven(32, 32).to(place), []
    mark = offload._Offloader.mark

    def noting(self, tensor):
        storages.extend([weakref.ref(tensor.untyped_storage())] * (tensor.numel() > 1))
        mark(self, tensor)

    monkeypatch.setattr(offload._Offloader, "mark", noting)
    with offload_activations(), distfp8.autocast(recipe=Float8CurrentScaling()):
        assert ops.is_cpu_offload_enabled()
        y = model(x * 2)
        assert storages and not any(storage() for storage in storages)
    assert not ops.is_cpu_offload_enabled()
    # The inputs of the norm and of the activation, and in FP8 that of the second layer.
    assert [len(held.host) for held in copies()] == [32 * 32 * 4, 32 * 96 * 4, 32 * 48]
    y.sum().backward()
    assert not copies()


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.t(),
    "sliced": lambda x: x[11::2, 3:9],
    "broadcast": lambda x: x[20].expand(4, -1),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_types_survive(layout, dtype, place):
    x = LAYOUTS[layout](torch.randn(30, 30, device=place).relu().to(dtype))
    with offload_activations():
        ops.mark_activation_offload(x, None)
        y = keep(x)
    for _ in range(2):
        (back,) = y.grad_fn.saved_tensors
        assert (back.dtype, back.stride(), back.device) == (dtype, x.stride(), x.device)
        assert torch.equal(back.float(), x.float())
        assert (back.untyped_storage() is x.untyped_storage()) == (layout == "empty")


def test_a_tensor_that_is_saved_twice_is_copied_once(copies):
    x = torch.randn(4, 6)
    with offload_activations():
        ops.mark_activation_offload(x)
        first = keep(x)
        with offload_activations():
            second = keep(x.t())
    assert len(copies()) == 1
    (a,), (b,) = first.grad_fn.saved_tensors, second.grad_fn.saved_tensors
    assert a.data_ptr() == b.data_ptr() and torch.equal(b, x.t()) and copies()[0].fetched is None


def test_parameters_and_unmarked_tensors_stay(copies):
    weight, other = nn.Parameter(torch.randn(2, 4, 4)), torch.randn(4)
    with offload_activations():
        ops.mark_activation_offload(weight, weight[0])
        results = keep(weight, weight[0], other), ops.GELU()(weight), ops.L2Normalization()(weight)
    assert [len(held.host) for held in copies()] == [2 * 4 * 4]  # The reciprocal norm.
    assert results[0].grad_fn.saved_tensors[2].data_ptr() == other.data_ptr()


def test_what_cannot_move_is_mentioned():
    quantizer = distfp8.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, "cpu")
    x = quantizer(torch.randn(4, 4))
    with offload_activations(), pytest.warns(UserWarning, match="not offloaded"):
        ops.mark_activation_offload(x)
        y = keep(x)
    assert torch.equal(y.grad_fn.saved_tensors[0], x)


@pytest.mark.parametrize("marked", [False, True])
def test_a_change_in_place_is_noticed(marked):
    x = torch.randn(4, 4)
    with offload_activations():
        ops.mark_activation_offload(x if marked else None)
        before = keep(x)
        x[0].add_(1)
        after = keep(x)
    assert torch.equal(after.grad_fn.saved_tensors[0], x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        _ = before.grad_fn.saved_tensors


def test_backward_fetches_ahead_and_a_retained_graph_stays_on_the_host(copies):
    x = y = torch.randn(4, 4, requires_grad=True)
    seen = []
    for _ in range(7):
        with offload_activations():
            y = ops.SiLU()(y)
        y.grad_fn.register_prehook(lambda _: seen.append([held.fetched is not None for held in copies()]))
    first = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert seen[:2] == [[False] * 7, [False] * 2 + [True] * 4 + [False]]
    assert not any(held.fetched for held in copies())
    same(torch.autograd.grad(y.sum(), x), first)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_it_nests_with_a_checkpoint(inside, reentrant, copies):
    model = deep()
    twin, head, tail = copy.deepcopy(model), model[:7], model[7:]

    def run(x):
        with contextlib.nullcontext() if inside else offload_activations():
            x = x * 1
            ops.mark_activation_offload(x)
            x = checkpoint(offload_activations()(head) if inside else head, x, use_reentrant=reentrant)
            # The checkpoint keeps its input and nothing else.
            assert len(copies()) == (not inside)
            return tail(x)

    same(steps(run, model, DelayedScaling()), steps(twin, twin, DelayedScaling()))


def test_an_error_closes_the_context():
    with saved_tensors() as saved:
        with pytest.raises(ZeroDivisionError), offload_activations():
            _ = 1 / 0
        keep(torch.ones(2))
    assert len(saved) == 1 and not ops.is_cpu_offload_enabled()


def test_compiled_layers_say_once_that_they_offload_nothing(copies):
    torch._dynamo.reset()
    model = ops.Sequential(*mlp(), ops.L2Normalization(), ops.Linear(32, 32))
    run, x = torch.compile(model, backend="aot_eager", fullgraph=True), uneven(4, 32)
    with pytest.warns(UserWarning, match="offload nothing") as said:
        found = differentiate(run, [x], model.parameters(), offload_activations)
    assert sum("offload" in str(warning.message) for warning in said) == 1
    same(found, differentiate(model, [x], model.parameters()))


def test_a_compiled_function_that_enters_the_context_runs_it_eagerly(copies):
    torch._dynamo.reset()

    @torch.compile(backend="eager")
    def run(x):
        with offload_activations():
            return x.sin().cos()

    x = torch.randn(4)
    same(differentiate(run, [x]), differentiate(lambda x: x.sin().cos(), [x]))


@pytest.mark.gpu
def test_the_host_never_waits_and_device_memory_goes(copies):
    model, x = mlp(device="cuda"), uneven(1 << 16, 32).cuda()

    def held_after_forward(around):
        before = torch.cuda.memory_allocated()
        with around(), distfp8.autocast():
            loss = model(x * 2).sum()
        held = torch.cuda.memory_allocated() - before
        assert all(held.host.is_pinned() for held in copies())
        loss.backward()
        return held

    held_after_forward(offload_activations)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert held_after_forward(offload_activations) < held_after_forward(contextlib.nullcontext) / 10
    finally:
        torch.cuda.set_sync_debug_mode("default")
