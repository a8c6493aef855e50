"""The two kernels between a layer's GEMMs."""

import pytest
import torch

import oracle
from distfp8.attention.dropout import add_dropped
from distfp8.attention.heads import split_heads
from distfp8_kernels.dropout import dropout, philox
from distfp8_kernels.rotary import Packing

GROUPS = 2


def _by_definition(packed, packing, angles):
    """One head and one channel at a time."""
    per_group, channels, interleaved, batch_first = packing
    kinds = ("q" * per_group + "kv") * GROUPS
    kinds = kinds if interleaved else sorted(kinds, key="qkv".index)
    found = {"q": [], "k": [], "v": []}
    for kind, head in zip(kinds, packed.split(channels, -1), strict=True):
        old, turns = head.unbind(-1), angles.get(kind)
        new, half = list(old), 0 if turns is None else turns.shape[3] // 2
        for i in range(2 * half):
            angle = turns[: packed.shape[batch_first], 0, 0, i].double()
            angle = angle if batch_first else angle[:, None]
            new[i] = old[i] * angle.cos() + (-old[i + half] if i < half else old[i - half]) * angle.sin()
        found[kind].append(torch.stack(new, -1))
    return [torch.stack(heads, 2) for heads in found.values()]


@pytest.mark.parametrize(
    ("packing", "turning", "dtype"),
    [
        (Packing(2, 128, False, False), [128], torch.float32),
        (Packing(3, 20, True, True), [12], torch.float32),
        (Packing(1, 16, True, False), [16, 6], torch.float32),
        (Packing(2, 16, True, False), [], torch.float16),
        (Packing(2, 16, False, True), [16], torch.bfloat16),
    ],
)
def test_heads_and_their_gradients(device, packing, turning, dtype):
    packed = torch.randn(7, 3, GROUPS * (packing.queries_per_group + 2) * packing.channels).to(dtype)
    # Up to a million radians, with unequal halves and gaps between the elements.
    sizes = torch.logspace(-2, 6, 9).view(9, 1, 1, 1)
    angles = [(torch.randn(9, 1, 1, 2 * count) * sizes).flip(0).to(device)[..., ::2] for count in turning]
    ours, theirs = packed.to(device).requires_grad_(), packed.detach().double().requires_grad_()
    found = split_heads(ours, packing, tuple(angles) if len(angles) == 2 else next(iter(angles), None))
    wanted = _by_definition(theirs, packing, {"q": angles[0].cpu(), "k": angles[-1].cpu()} if angles else {})
    orders = (2, 0, 1, 3), (0, 1, 3, 2), (0, 1, 2, 3)
    gradients = [
        torch.empty_permuted(part.shape, order, dtype=dtype).normal_()
        for part, order in zip(wanted, orders, strict=True)
    ]
    torch.autograd.backward(found, [gradient.to(device) for gradient in gradients])
    torch.autograd.backward(wanted, [gradient.double() for gradient in gradients])
    for a, b in zip((*found, ours.grad), (*wanted, theirs.grad), strict=True):
        assert a.is_contiguous() and a.dtype == dtype
        torch.testing.assert_close(a.cpu().double(), b, atol=2e-6, rtol=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("shape", [(0, 2, 32), (2, 0, 32)])
def test_no_tokens(device, shape):
    packed = torch.empty(shape, device=device, requires_grad=True)
    query = split_heads(packed, Packing(2, 8, True, False), torch.ones(2, 1, 1, 8, device=device))[0]
    add_dropped(query, query, 0.5, []).sum().backward()
    assert query.shape == (*shape[:2], 2, 8) and packed.grad.shape == shape


def test_philox_gives_the_published_words():
    # Random123's known answer for a zero key and counter.
    assert philox(torch.tensor(0), torch.tensor(0)).tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]


def test_every_back_end_and_every_split_draws_the_same_mask(device):
    seed, x = torch.tensor(2**61 + 12345), torch.ones(2, 2500, device=device)
    for part in (0, 2**23):
        kept = philox(seed, torch.arange(1250) + part * 1250).view(2, 2500) >= 2**30
        assert torch.equal(dropout(x, 0.25, seed.to(device), part).cpu() != 0, kept)
    halves = [dropout(x[part], 0.25, seed.to(device), part) for part in range(2)]
    assert torch.equal(torch.stack(halves), dropout(x, 0.25, seed.to(device), 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_with_a_residual(device, dtype):
    x = (torch.rand(67, 75, device=device) + 1).to(dtype).t().requires_grad_()
    residual, dy = torch.randn(75, 67, device=device, requires_grad=True), torch.randn(75, 67, device=device)
    y = add_dropped(residual, x, 0.2, [])
    y.backward(dy)
    kept = y != residual
    assert 0.78 < kept.float().mean() < 0.82 and torch.equal(residual.grad, dy)
    oracle.assert_close(y, residual + x * kept * 1.25)
    assert torch.equal(x.grad, (dy * kept * 1.25).to(dtype))
    assert not torch.equal(y, add_dropped(residual, x, 0.2, []))
    assert not add_dropped(residual, x * torch.inf, 0.2, []).isfinite().any()


def test_learned_angles_get_a_gradient():
    packed, angles = torch.randn(3, 2, 24).double(), torch.randn(3, 1, 1, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda a: split_heads(packed, Packing(1, 4, True, False), a)[:2], angles)
