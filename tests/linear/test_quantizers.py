import pytest
import torch

import oracle
from distfp8 import Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor, Linear, RecipeState
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from oracle import E4M3, E5M2


@pytest.mark.parametrize("shape", [(3, 5, 7), (9,), (), (0, 4)])
@pytest.mark.parametrize("rowwise", [True, False])
def test_given_scale(device, shape, rowwise):
    scale, amax = torch.tensor([20.0], device=device), torch.zeros(1, device=device)
    x = torch.randn(shape, device=device).bfloat16()
    result = Float8Quantizer(scale, amax, E5M2, rowwise=rowwise)(x)
    scale.fill_(1)
    assert isinstance(result, Float8Tensor) and (result.shape, result.dtype) == (x.shape, x.dtype)
    assert torch.equal(result.fp8_data.view(torch.uint8).cpu(), oracle.encode(x, 20, E5M2))
    assert amax.item() == oracle.amax(x) and result.scale_inv.item() == pytest.approx(0.05)
    oracle.assert_close(result.dequantize(dtype=torch.float32), oracle.round_trip(x, 20, E5M2), 1e-7)


def test_current_scale_options():
    x = torch.tensor([[3.0, -1.0]])
    assert Float8CurrentScalingQuantizer(E4M3, "cpu")(x).fp8_data.float().max() == 448
    assert Float8CurrentScalingQuantizer(E4M3, "cpu", force_pow_2_scales=True)(x).scale_inv == 1 / 128
    assert Float8CurrentScalingQuantizer(E4M3, "cpu", amax_epsilon=7)(x).scale_inv == 1 / 64


def test_writing_in_place():
    quantizer, x = Float8CurrentScalingQuantizer(E4M3, "cpu"), torch.randn(5, 6)
    target = quantizer.make_empty((5, 6), dtype=torch.float32, device="cpu")
    for size, write in enumerate(
        [
            lambda x: quantizer.update_quantized(x, target),
            lambda x: quantizer.quantize(x, out=target),
            target.quantize_,
            target.copy_,
        ],
        start=1,
    ):
        assert write(x * size) is target
        oracle.assert_close(target.dequantize(), oracle.Current(E4M3)(x * size))
    values = target.dequantize()
    for rowwise in (False, True):
        target.update_usage(rowwise_usage=rowwise, columnwise_usage=not rowwise)
        assert torch.equal(target.dequantize(), values)
    with pytest.raises(ValueError, match="shape"):
        target.quantize_(x.t())
    with pytest.raises(RuntimeError, match="in place"):
        target.mul_(2)


def test_acts_as_its_values_and_passes_gradients_through():
    x = torch.randn(4, 16, requires_grad=True)
    quantized, layer = Float8CurrentScalingQuantizer(E4M3, "cpu")(x), Linear(16, 8)
    assert torch.equal(quantized * 2, quantized.dequantize() * 2)
    assert torch.equal(quantized.detach().clone().fp8_data.float(), quantized.fp8_data.float())
    layer(quantized).sum().backward()
    oracle.assert_close(x.grad, layer.weight.sum(0).expand(4, 16))
    assert "float8_e4m3fn" in repr(quantized)


def test_writing_through_a_view_is_not_lost():
    quantized = Float8CurrentScalingQuantizer(E4M3, "cpu")(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match="in place"):
        quantized[0] = 0
    assert torch.equal(quantized.t()[1:].reshape(-1), torch.ones(12))


def test_recipe_state():
    state = RecipeState.create(DelayedScaling(amax_history_len=5), mode="backward", num_quantizers=2)
    quantizers = state.make_quantizers()
    state.scale[1] = 4
    assert quantizers[1](torch.tensor([3.0])).fp8_data.float() == 12 and quantizers[1].dtype == E5M2
    assert state.amax_history.shape == (5, 2) and state.amax_history[0].tolist() == [0, 3]
    (current,) = RecipeState.create(
        Float8CurrentScaling(use_power_2_scales=True), mode="forward"
    ).make_quantizers()
    assert isinstance(current, Float8CurrentScalingQuantizer) and not isinstance(current, Float8Quantizer)
    assert current.force_pow_2_scales and current.dtype == E4M3


def test_bad_arguments():
    with pytest.raises(ValueError, match="fp8_dtype"):
        Float8CurrentScalingQuantizer(torch.float16, "cpu")
    with pytest.raises(ValueError, match="scale must be"):
        Float8Quantizer(torch.ones(2), torch.zeros(1), E4M3)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    quantized = Float8CurrentScalingQuantizer(E4M3, "cpu")(torch.ones(4))
    loss = (quantized * torch.ones(4, requires_grad=True)).sum()
    quantized.quantize_(torch.zeros(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
