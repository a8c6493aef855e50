"""cuDNN's attention, which torch prefers on an H100, is kept from the shapes that it gets wrong."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from distfp8.attention.dot_product import plain_attention


class OnCuda(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    ("length", "masked", "allowed"), [(192, True, False), (192, False, True), (128, True, True)]
)
def test_when_cudnn_is_allowed(length, masked, allowed):
    heads = torch.ones(1, 1, length, 8).as_subclass(OnCuda)
    visible = torch.ones(length, length, dtype=torch.bool) if masked else None
    is_allowed = torch.backends.cuda.cudnn_sdp_enabled
    with mock.patch.object(F, "scaled_dot_product_attention", lambda *_, **__: is_allowed()):
        assert plain_attention(heads, heads, heads, visible, False, 0.0) is allowed
    assert is_allowed()


@pytest.mark.gpu
def test_very_low_scores_under_a_mask_have_finite_gradients():
    query, key, value = torch.randn(3, 1, 2, 192, 64, device="cuda", dtype=torch.bfloat16) / 10
    query[..., 0], key[..., 0] = 8, -125
    visible = torch.ones(192, 192, dtype=torch.bool, device="cuda").tril()
    heads = [part.clone().requires_grad_() for part in (query, key, value)]
    context = plain_attention(*heads, visible, False, 0.0)
    gradients = torch.autograd.grad(context, heads, torch.randn_like(context))
    assert all(gradient.isfinite().all() for gradient in gradients)
