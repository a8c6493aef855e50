"""The oracle is torch's cross-entropy of the whole logits, in float64."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from distfp8 import parallel_cross_entropy
from probes import Trace, launches, saved_tensors

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check(logits, target, group=None, loss=parallel_cross_entropy, smoothing=0.0, mean=False, ignored=-100):
    def own(whole):
        return whole if group is None else whole.chunk(group.size(), -1)[group.rank()]

    whole, shard = logits.double().requires_grad_(), own(logits).detach().requires_grad_()
    options = {"label_smoothing": smoothing, "ignore_index": ignored, "reduction": "mean" if mean else "none"}
    expected = F.cross_entropy(whole.view(-1, whole.shape[-1]), target.flatten().long(), **options)
    expected = expected if mean else expected.view(logits.shape[:-1])
    found, upstream = loss(shard, target, smoothing, mean, group, ignored), torch.rand(expected.shape)
    upstream = upstream.to(logits.device)
    expected.backward(upstream.double())
    found.backward(upstream)
    torch.testing.assert_close(found, expected.detach().float())
    torch.testing.assert_close(shard.grad, own(whole.grad).to(logits.dtype))
    assert torch.equal(shard, own(logits))


def batch(*shape, dtype=FP32, device="cpu", size=3):
    """Some targets are ignored, and some are the first and the last class."""
    target = torch.randint(shape[-1], shape[:-1])
    target.view(-1)[:3] = torch.tensor([shape[-1] - 1, -100, 0])[: target.numel()]
    return (torch.randn(shape) * size).to(device, dtype), target.to(device)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((7, 5, 256), BF16, {}),
        ((3, 4096 * 2 + 77), FP32, {"smoothing": 0.1}),
        ((2, 3, 2, 131), FP16, {"mean": True, "smoothing": 1.0}),
        ((5, 1), FP32, {"mean": True}),
        ((9,), FP32, {}),
        ((0, 3, 16), BF16, {}),
    ],
    ids=str,
)
def test_matches_torch(device, shape, dtype, options):
    check(*batch(*shape, dtype=dtype, device=device), **options)


def test_any_layout_of_logits_and_targets(device):
    logits, target = batch(6, 40, device=device)
    check(logits.t().contiguous().t(), target.int())
    check(logits.repeat_interleave(2, 1)[:, ::2], target.repeat_interleave(2)[::2])
    check(logits.view(2, 3, 40), target)


def test_a_class_can_be_the_ignored_one(device):
    logits, target = batch(6, 4, device=device)
    check(logits, target.clamp_min(0), ignored=0, mean=True)


def test_masked_classes_and_ignored_rows_that_are_not_finite(device):
    logits, target = batch(4, 5000, device=device)
    logits[:, 1:4990], target[3] = -math.inf, 4995
    check(logits, target)
    logits[1], logits[2, 7] = math.nan, math.nan
    loss = parallel_cross_entropy(logits.requires_grad_(), target)
    loss.sum().backward()
    assert loss.isnan().tolist() == [False, False, True, False] == logits.grad.isnan().any(1).tolist()
    assert loss[1] == 0 and not logits.grad[1].any()


def test_the_mean_of_no_tokens_is_zero(device):
    logits = torch.randn(3, 8, device=device, requires_grad=True)
    loss = parallel_cross_entropy(logits, torch.full((3,), -100, device=device), reduce_loss=True)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def _split(backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFP8_BACKEND", backend)
        # Logits this large overflow a naive exp, and the targets fall on both edges of every shard.
        for dtype in (FP32, BF16):
            logits = batch(12, 2, 12, dtype=dtype, size=100)[0]
            check(logits, torch.arange(24).view(12, 2) % 12, dist.group.WORLD)
        logits, target = batch(9, 160)
        check(logits, target, dist.group.WORLD, smoothing=0.2, mean=True)
        logits[:, 40:80] = -math.inf
        with Trace() as trace:
            check(logits, target.clamp_max(39), dist.group.WORLD)
    assert len(trace.collectives) == 1


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.interpreter)])
def test_a_vocabulary_that_is_split_over_ranks(ranks, backend, request):
    if backend == "triton":
        request.getfixturevalue("triton_backend")
    ranks(4).run(_split, backend)


def _compiled():
    torch._dynamo.reset()
    loss = torch.compile(parallel_cross_entropy, backend="aot_eager", fullgraph=True)
    check(*batch(4, 3, 16), dist.group.WORLD, loss, smoothing=0.1, mean=True)
    check(*batch(4, 3, 16), None, loss)


def test_compiled(ranks):
    ranks(2).run(_compiled)


def _ranks_that_differ():
    group, rank = dist.new_group(), dist.get_rank()

    def loss(tokens, classes, target=0):
        parallel_cross_entropy(
            torch.ones(tokens, classes), torch.full((tokens,), target), dist_process_group=group
        )

    for call, message in (
        (lambda: loss(4, 8 + rank), r"differ in input shape \(.*4, 8.*4, 9"),
        (lambda: (loss(4, 8), loss(5 + rank, 8)), r"differ in input shape \(.*5, 8.*6, 8"),
        (lambda: loss(4, 8 + rank), "differ in target, or in their share of classes"),
        (lambda: loss(4, 8, rank), "differ in target"),
        (lambda: loss(4, 8, 16), r"a target is neither from 0 to 15 nor ignore_idx \(-100\)"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.destroy_process_group(group)


def test_every_rank_hears_of_a_mismatch(ranks):
    ranks(2).run(_ranks_that_differ)


@pytest.mark.parametrize(
    ("logits", "target", "options", "message"),
    [
        (torch.ones(2, 3, 4), torch.zeros(3, 2).long(), {}, r"target of shape \(2, 3\), not \(3, 2\)"),
        (torch.ones(2, 4), torch.zeros(2), {}, "class indices"),
        (torch.ones(2, 4).double(), torch.zeros(2).long(), {}, "not torch.float64"),
        (torch.ones(2, 0), torch.zeros(2).long(), {}, "last dimension of classes"),
        (torch.ones(2, 4), torch.zeros(2).long(), {"label_smoothing": 1.5}, "from 0 to 1"),
        (torch.ones(2, 4), torch.zeros(2).long(), {"dist_process_group": 2}, "must be a ProcessGroup"),
        (torch.ones(2, 4), torch.tensor([0, -1]), {}, "neither from 0 to 3"),
    ],
)
def test_bad_arguments(logits, target, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        parallel_cross_entropy(logits, target, **options)


@pytest.mark.interpreter
def test_six_bytes_a_logit(triton_backend):
    """Two kernels touch the logits, and nothing of their size is saved but they themselves."""
    logits, target = batch(4, 512, dtype=BF16)
    logits.requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile, launches() as trace, saved_tensors() as saved:
        loss = parallel_cross_entropy(logits, target)
        torch.autograd.grad(loss, logits, torch.ones(4))
    kernels = [name for name in trace.work if name.endswith("_kernel")]
    assert kernels == ["_row_statistics_kernel", "_logits_gradient_kernel"]
    on_logits = {
        event.name.removeprefix("aten::") for event in profile.events() if [4, 512] in event.input_shapes
    }
    assert not on_logits & set(trace.work)
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 4] == [logits.data_ptr()]
