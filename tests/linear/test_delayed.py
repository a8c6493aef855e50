"""The state of delayed scaling: when it moves, and how it is stored."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Format
from layers import scales, step

SHORT = DelayedScaling(amax_history_len=4)


def train(layer, sizes, recipe=SHORT):
    """Steps whose input has the amax `size`, and whose gradient twice that."""
    device = layer.weight.device
    for size in sizes:
        x, dy = torch.linspace(-1, 1, 64).view(4, 16) * size, torch.linspace(-2, 1, 64).view(4, 16) * size
        result = step(layer, x.to(device), dy.to(device), recipe)
    return result


def test_slots_and_history_order(device):
    layer = distfp8.Linear(16, 16, device=device)
    assert layer.fp8_meta == {}
    train(layer, [8, 1, 2, 4])
    meta = layer.fp8_meta
    forward, backward = meta["scaling_fwd"], meta["scaling_bwd"]
    assert (meta["recipe"], meta["fp8_max_fwd"], meta["fp8_max_bwd"]) == (SHORT, 448, 57344)
    assert forward.amax_history[:, 0].tolist() == [0, 1, 2, 4] and forward.amax_history.shape == (4, 3)
    assert forward.amax_history[-1, 1] == layer.weight.abs().max()
    assert backward.amax_history.tolist() == [[0, 0], [2, 0], [4, 0], [8, 0]]
    assert forward.scale[[0, 2]].tolist() == [448 / 8, 1] and backward.scale.tolist() == [57344 / 16, 1]


def test_updates_happen_on_leaving_the_outermost_block_and_when_backward_ends():
    first, second = distfp8.Linear(16, 16), distfp8.Linear(16, 16)
    with distfp8.autocast(recipe=SHORT):
        with distfp8.autocast(recipe=SHORT):
            first(torch.full((1, 16), 4.0))
        hidden = first(torch.full((1, 16), 2.0))
        y = second(hidden)
        assert first.fp8_meta["scaling_fwd"].scale[0] == 1
    assert first.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist() == [0, 0, 0, 4]
    during = []
    hidden.register_hook(lambda _: during.append(second.fp8_meta["scaling_bwd"].scale[0].item()))
    # The first layer's backward never runs.
    torch.autograd.grad(y.sum(), hidden)
    assert during == [1] and second.fp8_meta["scaling_bwd"].scale[0] == 57344


def test_fp8_meta_is_the_real_state():
    layer = distfp8.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_)
    train(layer, [1])
    held = layer.fp8_meta["scaling_fwd"]
    # So many more layers that the buffers have to grow.
    for other in [distfp8.Linear(16, 16) for _ in range(40)]:
        train(other, [1])
    held.scale[0] = 448 * 4
    assert train(layer, [1])[0].max().item() == pytest.approx(0.25)


@pytest.mark.parametrize(("mode", "warm_start"), [(torch.no_grad, False), (torch.inference_mode, True)])
def test_evaluation_leaves_no_trace(device, mode, warm_start):
    recipe, runs = DelayedScaling(warm_start=warm_start), []
    for evaluates in (False, True):
        torch.manual_seed(0)
        layer = distfp8.Linear(16, 16, device=device)
        for size in (1, 2, 3):
            if evaluates:
                with mode(), distfp8.autocast(recipe=recipe):
                    layer(torch.full((4, 16), 1000.0, device=device))
            result = train(layer, [size], recipe)
        runs.append((*result, scales(layer)))
    assert all(map(torch.equal, *runs))


def test_callables(device):
    def halved(amax, scale, fp8_max, recipe):
        assert recipe.margin == 1
        return fp8_max / amax / 2

    recipe = DelayedScaling(1, Format.HYBRID, 4, lambda history: history.mean(0), halved)
    layer, other = distfp8.Linear(16, 16, device=device), distfp8.Linear(16, 16, device=device)
    train(layer, [2, 6], recipe)
    train(other, [100], recipe)
    forward = layer.fp8_meta["scaling_fwd"]
    assert forward.scale[[0, 2]].tolist() == [448 / 2 / 2, 1]
    assert forward.amax_history[:, 0].tolist() == [0, 0, 2, 6]
    assert layer.fp8_meta["scaling_bwd"].scale[0] == 57344 / 4 / 2


def test_a_callable_that_returns_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match="amax_compute_algo must return"):
        train(distfp8.Linear(16, 16), [1], DelayedScaling(amax_compute_algo=lambda history: history))


def test_a_new_recipe_takes_over_the_history():
    layer = distfp8.Linear(16, 16)
    train(layer, [64, 1, 2])
    train(layer, [0.5], DelayedScaling(amax_history_len=3))
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist() == [0, 2, 0.5]
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 448 / 2
    with distfp8.autocast(recipe=DelayedScaling(fp8_format=Format.E4M3)):
        layer(torch.ones(1, 16))
    assert layer.fp8_meta["scaling_bwd"].scale.tolist() == [448 / 4, 1]


def test_scales_move_again_after_a_backward_pass_that_raised():
    layer, x = distfp8.Linear(16, 16), torch.ones(1, 16, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with distfp8.autocast(recipe=SHORT):
        y = layer(x)
    with pytest.raises(ZeroDivisionError) as kept_alive:
        y.sum().backward()
    train(layer, [4])
    assert kept_alive and layer.fp8_meta["scaling_bwd"].scale[0] == 57344 / 8


def test_state_stays_fp32():
    layer = distfp8.Linear(16, 16)
    train(layer, [3])
    before = scales(layer)
    assert torch.equal(scales(layer.bfloat16()), before) and before.dtype == torch.float32


@pytest.mark.parametrize("length", [4, 1024, 1500])
@pytest.mark.parametrize("has_run", [False, True])
def test_resuming_is_bit_identical(length, has_run):
    recipe = DelayedScaling(amax_history_len=length, warm_start=True)
    layer, resumed, file = distfp8.Linear(16, 16), distfp8.Linear(16, 16), io.BytesIO()
    train(layer, [9, 1, 2], recipe)
    if has_run:
        train(resumed, [1000], recipe)
    torch.save(layer.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(scales(resumed), scales(layer))
    assert all(map(torch.equal, train(resumed, [3], recipe), train(layer, [3], recipe)))
    assert torch.equal(scales(resumed), scales(layer))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_layer_that_never_ran(tmp_path):
    layer, fresh = distfp8.Linear(16, 16), distfp8.Linear(16, 16)
    train(layer, [9, 1])
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    state = fresh.state_dict()
    dcp.load(state, checkpoint_id=tmp_path)
    fresh.load_state_dict(state)
    assert list(state) == ["weight", "bias", "_extra_state"] and torch.equal(scales(fresh), scales(layer))


def test_format_1_still_loads():
    layer = distfp8.Linear(16, 16)
    content = (Path(__file__).parent / "extra_state_format_1.bin").read_bytes()
    layer.set_extra_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist() == [0, 0, 8, 2]
    assert layer.fp8_meta["scaling_bwd"].scale.tolist() == [57344 / 16, 1]


def test_foreign_damaged_and_newer_states():
    layer = distfp8.Linear(16, 16, name="fc")
    train(layer, [1])
    state, before = layer.get_extra_state(), scales(layer)
    with pytest.warns(UserWarning, match="did not write"):
        layer.set_extra_state(torch.arange(50, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"fc: .*damaged"):
        layer.set_extra_state(state[:-4])
    state[8] = 2
    with pytest.raises(ValueError, match=r"fc: .*format 2"):
        layer.set_extra_state(state)
    assert torch.equal(scales(layer), before)


def test_an_empty_batch_does_not_end_a_warm_start():
    layer, recipe = distfp8.Linear(16, 16), DelayedScaling(warm_start=True)
    step(layer, torch.ones(0, 16), torch.ones(0, 16), recipe)
    x = torch.randn(4, 16) * 1e4
    oracle.assert_close(
        step(layer, x, x, recipe)[0], oracle.Linear(oracle.Current).step(x, layer.weight, None, x)[0]
    )


def test_backward_uses_the_state_of_its_own_forward():
    layer, x, recipe = distfp8.Linear(16, 16), torch.randn(4, 16), DelayedScaling(fp8_format=Format.E4M3)
    expected = [step(layer, x, x, recipe) for _ in range(2)][1][2]
    with distfp8.autocast(recipe=recipe):
        y = layer(x)
    with distfp8.autocast():
        layer(x)
    assert torch.equal(torch.autograd.grad(y, layer.weight, x)[0], expected)
