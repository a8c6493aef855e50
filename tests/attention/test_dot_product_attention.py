"""`DotProductAttention` in every format, under every mask, on each route, and over ranks."""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

import attention_oracle
import oracle
from attention_oracle import Batch, cumulative
from distfp8 import DotProductAttention
from distfp8.attention import chunked, varlen
from distfp8.attention.dropout import Dropout
from probes import Trace, saved_tensors
from ranks import grid

ROWS = Batch((16, 16, 16), (16, 16, 16))
SHORT_ROWS = Batch((0, 11, 1), (16, 16, 16))
# name: (the format, the batch)
INPUTS = {
    "sbhd": ("sbhd", ROWS),
    "bshd": ("bshd", ROWS),
    "sbhd with lengths": ("sbhd", SHORT_ROWS),
    "bshd with lengths": ("bshd", SHORT_ROWS),
    "thd": ("thd", Batch((8, 0, 24, 8), (8, 0, 24, 8), behind=4)),
    "thd padded": ("thd", Batch((1, 0, 19, 0, 8), (8, 0, 24, 8, 8))),
}
MASKS = [
    ("no_mask", None),
    ("causal", None),
    ("causal_bottom_right", None),
    ("causal", (3, 0)),
    ("no_mask", (2, 5)),
    ("no_mask", (-1, 2)),
    ("causal_bottom_right", (0, 0)),
]
PADDING_TYPES = {
    "no_mask": "padding",
    "causal": "padding_causal",
    "causal_bottom_right": "padding_causal_bottom_right",
}
ROUTES = ["one call", "chunks", "flash"]


@contextlib.contextmanager
def on_route(route):
    with contextlib.ExitStack() as stack:
        if route == "chunks":
            stack.enter_context(mock.patch.object(chunked, "QUERIES_A_CHUNK", 5))
        if route == "flash":
            stack.enter_context(mock.patch.object(varlen, "has_kernel", lambda _: True))
            stack.enter_context(
                mock.patch("distfp8._compat.flash_attention", attention_oracle.flash_attention)
            )
        yield


def in_format(tokens, qkv_format, batch):
    if qkv_format == "thd":
        return tokens
    rows = tokens.unflatten(0, (len(batch.slots), -1))
    return rows if qkv_format == "bshd" else rows.transpose(0, 1)


def lengths_of(qkv_format, batch, kind, device="cpu"):
    found = {}
    if qkv_format == "thd" or batch.lengths != batch.slots:
        found[f"cu_seqlens_{kind}"] = cumulative(batch.lengths).to(device)
    if qkv_format == "thd" and batch.lengths != batch.slots:
        found |= {
            f"cu_seqlens_{kind}_padded": cumulative(batch.slots).to(device),
            f"max_seqlen_{kind}": max(batch.lengths),
        }
    return found


def check(
    qkv_format,
    queries,
    mask_type,
    window,
    keys=None,
    sizes=(8, 8),
    groups=2,
    tp=None,
    cp=None,
    how="all_gather",
    **more,
):
    device, dtype, wrap = (
        more.pop("device", "cpu"),
        more.pop("dtype", torch.float32),
        more.pop("wrap", lambda f: f),
    )
    options = {
        "attention_type": "self" if keys is None else "cross",
        "tp_group": tp,
        "cp_group": cp,
        "cp_comm_type": how,
    }
    keys = keys or queries
    shapes = (queries.tokens, 4, sizes[0]), (keys.tokens, groups, sizes[0]), (keys.tokens, groups, sizes[1])
    wholes = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    gradient = torch.randn(queries.tokens, 4, sizes[1]).to(dtype)
    lengths = lengths_of(qkv_format, queries, "q", device) | lengths_of(qkv_format, keys, "kv", device)
    mask_type = PADDING_TYPES[mask_type] if lengths else mask_type
    context = attention_oracle.attention(*wholes, queries, keys, mask_type, window, more.get("softmax_scale"))
    expected = context, *torch.autograd.grad(context, wholes, gradient.double())

    def ours(whole, batch):
        tokens = whole.detach()[batch.tokens_of(*((0, 1) if cp is None else (cp.rank(), cp.size())))]
        return in_format(tokens if tp is None else tokens.chunk(tp.size(), 1)[tp.rank()], qkv_format, batch)

    batches = queries, queries, keys, keys
    heads = [
        ours(whole, batch).to(device, dtype).requires_grad_()
        for whole, batch in zip(wholes, batches[1:], strict=True)
    ]
    module = DotProductAttention(4, sizes, groups, 0.0, qkv_format, mask_type, window, **options, **more)
    context = wrap(module)(*heads, **lengths).unflatten(-1, (-1, sizes[1]))
    found = context, *torch.autograd.grad(context, heads, ours(gradient, queries).to(device))
    for actual, whole, batch in zip(found, expected, batches, strict=True):
        limit = 1e-5 if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(actual.double().cpu(), ours(whole, batch), rtol=limit, atol=limit)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", INPUTS)
def test_every_format_and_mask(name, route):
    with on_route(route):
        for mask in MASKS:
            check(*INPUTS[name], *mask)


@pytest.mark.parametrize("route", ROUTES)
def test_other_sizes(route):
    with on_route(route):
        for name in ("sbhd", "thd padded"):
            check(*INPUTS[name], "causal", None, sizes=(12, 6), groups=4)
            check(*INPUTS[name], "causal", (2, 0), sizes=(6, 16), groups=1, softmax_scale=0.7)


TINY = [Batch((1, 0, 1), (2, 2, 2)), Batch((0, 0), (2, 2))]


@pytest.mark.parametrize("route", ["one call", "flash"])
def test_no_sequence_is_longer_than_one(route):
    with on_route(route):
        for batch in TINY:
            check("thd", batch, "no_mask", None)


OTHER_KEYS = [
    ("bshd", ROWS, Batch((24,) * 3, (24,) * 3)),
    ("sbhd", ROWS, Batch((8,) * 3, (8,) * 3)),
    ("sbhd", SHORT_ROWS, Batch((3, 0, 8), (8,) * 3)),
    ("thd", Batch((1, 9, 0), (8, 16, 8)), Batch((5, 2, 3), (8, 8, 8), behind=4)),
]


@pytest.mark.parametrize("route", ROUTES)
def test_fewer_or_more_keys_than_queries(route):
    with on_route(route):
        for qkv_format, queries, keys in OTHER_KEYS:
            for mask in MASKS:
                check(qkv_format, queries, *mask, keys=keys)


def test_the_defaults_of_the_keys_lengths():
    heads, module = torch.randn(3, 8, 2, 8), DotProductAttention(2, 8, qkv_format="thd")
    lengths = {"cu_seqlens_q": cumulative([2, 3]), "cu_seqlens_q_padded": cumulative([4, 4])}
    assert torch.equal(module(*heads, cu_seqlens_kv=cumulative([2, 3]), **lengths), module(*heads, **lengths))

    module = DotProductAttention(2, 8, attn_mask_type="padding", attention_type="cross")
    rows = heads[:, :, None]
    oracle.assert_close(
        module(*rows, cu_seqlens_q=cumulative([3]))[:3], module(*rows, attn_mask_type="no_mask")[:3]
    )
    with pytest.raises(ValueError, match="need cu_seqlens_kv"):
        module(*heads, qkv_format="thd", **lengths)


def _dropout_with_a_tracker(tp, cp):
    # Like Megatron's on a GPU, it leaves the CPU's generator alone.
    tracker = mock.Mock(fork=contextlib.nullcontext)
    groups = {"tp_group": tp, "cp_group": cp, "cp_comm_type": "a2a"}
    module = DotProductAttention(4, 8, attention_dropout=0.5, get_rng_state_tracker=lambda: tracker, **groups)
    results = [None, None]
    torch.manual_seed(0)
    dist.all_gather_object(results, module(*[torch.ones(8, 1, 2, 8)] * 3), tp)
    assert not torch.equal(*results)


def _in_parallel(tp_size, how):
    tp, cp = grid(tp_size)
    for name in INPUTS:
        for index, mask in enumerate(MASKS):
            for route in (ROUTES[index % 2], "flash"):
                with on_route(route):
                    check(*INPUTS[name], *mask, tp=tp, cp=cp, how=how)
    for route in ("one call", "flash"):
        with on_route(route):
            check(*INPUTS["thd padded"], "causal", None, sizes=(12, 6), tp=tp, cp=cp, how=how)
            for qkv_format, queries, keys in OTHER_KEYS:
                check(qkv_format, queries, "causal_bottom_right", (4, 0), keys=keys, tp=tp, cp=cp, how=how)
    if tp_size > 1:
        _dropout_with_a_tracker(tp, cp)


@pytest.mark.parametrize("how", ["all_gather", "a2a"])
@pytest.mark.parametrize(("tp", "cp"), [(1, 2), (1, 4), (2, 2)])
def test_context_parallelism(ranks, tp, cp, how):
    ranks(tp * cp).run(_in_parallel, tp, how)


def _on_two_ranks():
    cp, rank = grid(1)[1], dist.get_rank()
    with pytest.warns(match="'p2p' is served by 'all_gather'"):
        check(*INPUTS["sbhd"], "causal", None, cp=cp, how="p2p")
    for how, collectives in (("all_gather", 1), ("a2a", 4)):
        module, heads = DotProductAttention(2, 8, cp_group=cp, cp_comm_type=how), torch.randn(16, 1, 2, 8)
        own, hidden = Batch((16,), (16,)).tokens_of(rank, 2), torch.rand(1, 1, 16, 16).triu(1).mT > 0.5
        found = module(*[heads[own]] * 3, hidden[:, :, own])
        oracle.assert_close(found, DotProductAttention(2, 8)(heads, heads, heads, hidden)[own])
        with Trace() as trace:
            module(*[heads[own]] * 3)
        assert sum(name.startswith("all_") for name in trace.work) == collectives
    check(*INPUTS["thd padded"], "causal", (3, 0), cp=cp, how="a2a", wrap=compiled)

    module = DotProductAttention(
        2, 8, attention_dropout=0.5, attn_mask_type="no_mask", cp_group=cp, cp_comm_type="a2a"
    )
    results = [None, None]
    dist.all_gather_object(results, module(*[torch.ones(8, 1, 2, 8)] * 3))
    assert not torch.equal(*results[0].chunk(2, -1)) and not torch.equal(*results)

    module = DotProductAttention(2, 8, cp_group=cp, cp_comm_type="all_gather")
    with pytest.raises(ValueError, match="a multiple of 4, not 6"):
        module(*[torch.ones(3, 1, 2, 8)] * 3)
    with pytest.raises(ValueError, match="padded to a multiple of 4"):
        module(*[torch.ones(4, 2, 8)] * 3, qkv_format="thd", cu_seqlens_q=cumulative([2, 6]))
    with pytest.raises(ValueError, match="cannot tell where they end"):
        query, key, hidden = torch.ones(4, 1, 2, 8), torch.ones(2, 1, 2, 8), torch.zeros(1, 1, 4, 4).bool()
        module(query, key, key, hidden, attn_mask_type="padding_causal_bottom_right")
    with pytest.raises(RuntimeError, match=r"context-parallel ranks.*differ"):
        module(*[torch.ones(10 + 2 * rank, 1, 2, 8)] * 3)
    with pytest.raises(ValueError, match="cannot split a rank's 3 heads"):
        DotProductAttention(3, 8, cp_group=cp, cp_comm_type="a2a")
    with pytest.raises(ValueError, match="cp_global_ranks"):
        module.set_context_parallel_group(cp, [1, 0], None, "a2a")


def test_masks_dropout_and_mistakes_on_two_ranks(ranks):
    ranks(2).run(_on_two_ranks)


compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


def test_compiled():
    with mock.patch.object(chunked, "QUERIES_A_CHUNK", 32):
        check(*INPUTS["thd padded"], "causal", (3, 0), wrap=compiled)


@pytest.mark.parametrize("route", ["one call", "flash"])
def test_no_view_is_searched(route):
    """Inductor in torch 2.11 would search the start of its base, on a GPU only."""
    with on_route(route), mock.patch("torch.searchsorted", wraps=torch.searchsorted) as search:
        check(*INPUTS["thd padded"], "causal", None)
    assert {call.args[0]._is_view() for call in search.call_args_list} == {False}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_compiled_on_a_gpu(dtype):
    inductor = functools.partial(torch.compile, fullgraph=True)
    check(*INPUTS["thd padded"], "causal", (3, 0), sizes=(64, 64), device="cuda", dtype=dtype, wrap=inductor)


@pytest.mark.parametrize("window", [None, (-1, 0), (3, 0)])
def test_lengths_up_to_twice_as_long_share_a_graph(window):
    graphs, module = [], DotProductAttention(1, 8)
    function = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    with mock.patch.object(chunked, "QUERIES_A_CHUNK", 5):
        for tokens in (11, 19):
            heads = [torch.randn(tokens, 1, 1, 8) for _ in range(3)]
            oracle.assert_close(function(*heads, window_size=window), module(*heads, window_size=window))
    assert len(graphs) == 1


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
def test_a_query_that_sees_no_key_gets_zeros_from_any_kernel(mask_type):
    def softmax_attention(query, key, value, visible, *_, **__):
        return (query @ key.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ value

    heads, module = torch.randn(3, 6, 2, 2, 8), DotProductAttention(2, 8, attn_mask_type=mask_type)
    left_padding = (torch.arange(6) < torch.tensor([[2], [6]])).view(2, 1, 1, 6)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", softmax_attention):
        context = module(*heads.requires_grad_(), left_padding)
    alone = module(*heads[:, 2:, :1], cu_seqlens_q=cumulative([4]))
    oracle.assert_close(context[2:, :1], alone)
    assert not context[:, 1].any() and torch.autograd.grad(context.sum(), heads)[0].isfinite().all()


@pytest.mark.parametrize(
    ("mask_type", "window"), [("padding_causal_bottom_right", None), ("padding", (1, 1))]
)
def test_the_diagonal_ends_where_a_pair_of_masks_does(mask_type, window):
    batches, heads = (Batch((2, 6, 0), (6,) * 3), Batch((5, 3, 1), (6,) * 3)), torch.randn(3, 18, 2, 8)
    pair = [(torch.arange(6) >= torch.tensor(each.lengths)[:, None])[:, None, None] for each in batches]
    module = DotProductAttention(2, 8, 2, 0.0, "bshd", mask_type, window, attention_type="cross")
    expected = attention_oracle.attention(*heads.double(), *batches, mask_type, window)
    oracle.assert_close(module(*heads.unflatten(1, (3, 6)), pair), expected.view(3, 6, 16).float())


def test_masks_as_tensors():
    heads, module = torch.randn(3, 6, 2, 2, 8), DotProductAttention(2, 8)
    padding = (torch.arange(6) >= torch.tensor([[6], [4]])).view(2, 1, 1, 6)
    by_lengths = module(*heads, cu_seqlens_q=cumulative([6, 4]), attn_mask_type="padding")
    oracle.assert_close(module(*heads, (padding, padding), attn_mask_type="padding"), by_lengths)
    with pytest.warns(match="2-D attention_mask is ignored"):
        assert torch.equal(module(*heads, torch.ones(6, 6).triu(1)), module(*heads))


@pytest.mark.parametrize("recomputes", [False, True])
def test_backward_sees_the_dropout_mask_of_forward(recomputes):
    module, (query, key, value) = (
        DotProductAttention(2, 8, attention_dropout=0.5),
        torch.randn(3, 12, 1, 2, 8),
    )
    with on_route("chunks"):
        context = module(query, key, value.requires_grad_(), checkpoint_core_attention=recomputes)
        # The result is linear in the values.
        oracle.assert_close((torch.autograd.grad(context.sum(), value)[0] * value).sum(), context.sum(), 1e-4)
    assert not torch.equal(context, module.eval()(query, key, value))


@pytest.mark.parametrize("kind", ["causal", "window", "packed", "dropout", "another value size"])
def test_memory_is_linear_in_the_tokens(kind):
    def kept(tokens):
        sizes, window = (
            (16, 8) if kind == "another value size" else (8, 8),
            (64, 0) if kind == "window" else None,
        )
        module = DotProductAttention(
            2, sizes, 1, 0.1 * (kind == "dropout"), "thd" if kind == "packed" else "sbhd", window_size=window
        )
        heads = [
            torch.randn(tokens, 1, *shape, requires_grad=True)
            for shape in ((2, sizes[0]), (1, sizes[0]), (1, sizes[1]))
        ]
        lengths = {"cu_seqlens_q": cumulative([tokens - 100, 100])} if kind == "packed" else {}
        with saved_tensors() as saved:
            module(*(each[:, 0] if lengths else each for each in heads), **lengths)
        return sum({id(each.untyped_storage()): each.untyped_storage().nbytes() for each in saved}.values())

    assert 0 < kept(2048) <= 2 * kept(1024)


@pytest.mark.parametrize("name", ["sbhd", "bshd with lengths", "thd", "thd padded"])
def test_a_gpu_takes_the_calls_and_is_never_waited_for(name):
    """Fake and meta tensors have no values to wait for, and torch checks the operators' arguments."""
    qkv_format, batch = INPUTS[name]
    module = DotProductAttention(4, (20, 8), 2, 0.1, qkv_format, window_size=(3, 0))

    def inputs(device):
        shapes = (batch.tokens, 4, 20), (batch.tokens, 2, 20), (batch.tokens, 2, 8)
        heads = [
            in_format(torch.empty(shape, dtype=torch.bfloat16, device=device), qkv_format, batch)
            for shape in shapes
        ]
        lengths = {k: torch.empty(len(batch.slots) + 1, dtype=torch.int32, device=device) for k in names}
        return heads, lengths

    names = [key for key in lengths_of(qkv_format, batch, "q") if key.startswith("cu_")]
    heads, lengths = inputs("meta")
    if qkv_format == "thd":
        lengths["max_seqlen_q"] = lengths["cu_seqlens_q"].diff().max()
    with mock.patch.object(varlen, "has_kernel", lambda _: True), Trace() as trace:
        context = module(*(each.requires_grad_() for each in heads), **lengths)
        gradients = torch.autograd.grad(context.sum(), heads)
    assert [each.shape for each in gradients] == [each.shape for each in heads]
    assert [work for work in trace.work if "attention" in work] == [
        "_flash_attention_forward",
        "_flash_attention_backward",
    ]
    assert ("_assert_async" in trace.work) == bool(lengths)
    with FakeTensorMode():
        assert varlen.has_kernel(torch.empty(1, dtype=torch.bfloat16, device="cuda:0"))


@pytest.mark.parametrize(
    ("capability", "channels", "dropout", "takes"),
    [
        ((7, 5), 64, 0, False),
        ((8, 9), 192, 0.1, True),
        ((8, 9), 224, 0, False),
        ((8, 9), 256, 0, True),
        ((12, 0), 256, 0.1, False),
        ((9, 0), 256, 0.1, True),
        ((9, 0), 264, 0, False),
        ((9, 0), 64, 1, False),
    ],
)
def test_the_limits_of_flash_attention(capability, channels, dropout, takes):
    with on_route("flash"), mock.patch.object(varlen, "_capability", lambda _: capability):
        assert varlen.takes(torch.empty(channels), Dropout(dropout, None)) == takes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", INPUTS)
def test_on_a_gpu(name, dtype):
    for mask in MASKS:
        check(*INPUTS[name], *mask, sizes=(64, 64), device="cuda", dtype=dtype)
    check(*INPUTS[name], "causal", None, sizes=(192, 128), device="cuda", dtype=dtype)
    for qkv_format, queries, keys in OTHER_KEYS:
        check(qkv_format, queries, "causal_bottom_right", None, keys=keys, device="cuda", dtype=dtype)
    for batch in TINY:
        check("thd", batch, "no_mask", None, device="cuda", dtype=dtype)


def _on_each_transport(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for how in ("all_gather", "a2a"):
        for name in ("sbhd", "thd padded"):
            check(
                *INPUTS[name],
                "causal",
                None,
                sizes=(64, 64),
                cp=dist.group.WORLD,
                how=how,
                device=device,
                dtype=dtype,
            )


def test_context_parallelism_on_each_transport(on_each_transport):
    on_each_transport(2, _on_each_transport)


TOKENS = [torch.ones(8, 2, 8)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need cu_seqlens_q"),
        ({"cu_seqlens_q": [0, 8]}, "torch.int32, not list"),
        ({"cu_seqlens_q": torch.tensor([0, 8])}, "torch.int32, not torch.int64"),
        ({"cu_seqlens_q": cumulative([8])[None]}, r"shape \[sequences \+ 1\], not \[1, 2\]"),
        ({"cu_seqlens_q": cumulative([8]).to("meta")}, "is on meta"),
        ({"cu_seqlens_q": cumulative([5, -2, 5])}, "never fall"),
        ({"cu_seqlens_q": cumulative([4]) + 1}, "start at 0"),
        ({"cu_seqlens_q": cumulative([9])}, "more tokens than there are"),
        ({"cu_seqlens_q": cumulative([8]), "max_seqlen_q": 4}, "longer than max_seqlen_q"),
        (
            {"cu_seqlens_q": cumulative([5, 3]), "cu_seqlens_q_padded": cumulative([4, 4])},
            "longer than its place",
        ),
        ({"cu_seqlens_q": cumulative([8]), "cu_seqlens_q_padded": cumulative([4, 4])}, r"shape \[2\]"),
        ({"cu_seqlens_q": cumulative([8]), "cu_seqlens_kv": cumulative([4, 4])}, "the same shape"),
        ({"qkv_format": "sbhd"}, "must be in the format sbhd"),
        ({"qkv_format": "t3hd"}, "qkv_format must be"),
        ({"attn_mask_type": "sliding"}, "must be one of"),
        ({"window_size": (-2, 0)}, "window_size must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")(*TOKENS, **options)


def test_no_tokens():
    heads = torch.ones(0, 2, 8, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        context = DotProductAttention(2, 8, qkv_format="thd")(
            heads, heads, heads, cu_seqlens_q=cumulative([0])
        )
    assert context.shape == (0, 16) and torch.autograd.grad(context.sum(), heads)[0].shape == heads.shape
