"""What hides behind a GEMM, pipelined chunks, and the reduce-scatter in FP8, on real ranks."""

import copy
import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import block_oracle
import distfp8
import distfp8_kernels
import oracle
from distfp8.parallel import overlap
from distfp8.parallel.group_state import group_state
from distfp8_kernels.partial_exchange import pack_partial, packed_width, sum_partials
from layers import Sharding, step, tolerance, uneven
from probes import Trace
from ranks import grid
from recipes import EVERY, MAIN, VARIANTS


def _sum_over_the_wire(partials, rank):
    """The rank's own rows stay exact, and the others' are rounded to E4M3 in runs of 128."""
    rounded = [
        p.double().cpu()
        if i == rank
        else block_oracle.round_trip(p, (1, 128), oracle.E4M3, power_of_two=True)
        for i, p in enumerate(partials)
    ]
    return sum(rounded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (33, 200), (4, 256)])
def test_packed_partial_sums(device, dtype, rows, cols):
    partials = [(uneven(cols, rows).T * size).to(device, dtype) for size in (1e-3, 1, 40)]
    partials[2][-1] = 0
    packed = torch.full((3 * rows, packed_width(cols)), 255, dtype=torch.uint8, device=device)
    for source in (0, 2):
        pack_partial(partials[source], packed.chunk(3)[source])
    first, last = (
        block_oracle.round_trip(partials[i], (1, 128), oracle.E4M3, power_of_two=True) for i in (0, 2)
    )
    expected = (first.float() + partials[1].float().cpu() + last.float()).to(dtype)
    assert torch.equal(sum_partials(packed, partials[1], 1, 3).cpu(), expected)


def test_an_overflow_in_a_partial_sum_reaches_the_result(device):
    partial, packed = torch.ones(2, 16, device=device), torch.empty(4, 32, dtype=torch.uint8, device=device)
    partial[0, 3] = torch.inf
    pack_partial(partial, packed[2:])
    total = sum_partials(packed, torch.ones_like(partial), 0, 2)
    assert total[0, 3].isnan() and total.nan_to_num(2.0).eq(2).all()


def _layer(tp, mode, weight, bias=None, **options):
    sharding = Sharding(mode, True, grid(tp)[0])
    layer = sharding.layer(weight, bias)
    distfp8.set_tp_communication(layer, **options)
    return sharding, layer


def _pipelined(tp, name, device="cpu", size=128, **options):
    recipe, make_oracle = EVERY.get(name, (None, None))
    weight, bias = uneven(size * tp, size * tp).to(device) / 50, torch.randn(size * tp).to(device)
    x, dy = (uneven(size // 2 * tp, 2, size * tp).to(device) for _ in range(2))
    if recipe is None:
        expected = x @ weight.T + bias, dy @ weight, dy.flatten(0, 1).T @ x.flatten(0, 1)
    else:
        expected = make_oracle().step(x, weight, bias, dy)
    for mode in ("column", "row"):
        sharding, layer = _layer(tp, mode, weight, bias, pipelined=True, **options)
        with Trace() as trace:
            sharding.check(copy.deepcopy(layer), x, dy, recipe, expected, tolerance(device))
        shifts = sum("alltoall" in call.name for call in trace.collectives)
        assert options or shifts == (tp - 1) * (1 if mode == "column" else 2)


@pytest.mark.parametrize(
    ("tp", "name"), [(2, name) for name in [*MAIN, *VARIANTS, "none"]] + [(4, "current"), (4, "blockwise")]
)
def test_pipelining_changes_only_the_order_of_sums(ranks, tp, name):
    ranks(tp).run(_pipelined, tp, name)


def _in_fp8(tp, pipelined, device="cpu", **options):
    recipe = EVERY["current"][0]
    weight, x, dy = (uneven(*shape).to(device) for shape in ((160, 160), (8 * tp, 160), (8 * tp, 160)))
    a, b, gradient = (
        block_oracle.round_trip(m, (None, None), dtype)
        for m, dtype in ((x, oracle.E4M3), (weight, oracle.E4M3), (dy, oracle.E5M2))
    )
    for mode, left, right, position in (("row", a, b, 0), ("column", gradient, b.T, 1)):
        sharding, layer = _layer(tp, mode, weight, fp8_reduce_scatter=True, pipelined=pipelined, **options)
        rank = sharding.group.rank()
        partials = [p @ q.T for p, q in zip(left.chunk(tp, 1), right.chunk(tp, 1), strict=True)]
        expected = _sum_over_the_wire([partial.chunk(tp)[rank].float() for partial in partials], rank)
        found = step(layer, sharding.input(x), sharding.output(dy), recipe)[position].cpu()
        # A partial sum at the edge between two FP8 values may round either way.
        differs = (found - expected).abs() > 5 * tolerance(device) * expected.abs().max()
        assert differs.float().mean() < (0.002 if device == "cpu" else 0.02)
        exact = sum(partials).chunk(tp)[rank]
        assert 0.005 < (found - exact).norm() / exact.norm() < 0.03
        outside = step(layer, sharding.input(x), sharding.output(dy), None)[position]
        oracle.assert_close(outside, (x @ weight.T, dy @ weight)[position].chunk(tp)[rank])


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("tp", [2, 4])
def test_reduce_scatter_in_fp8(ranks, tp, pipelined):
    ranks(4).run(_in_fp8, tp, pipelined)


def _on_the_triton_kernels(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFP8_BACKEND", "triton")
        _pipelined(2, "delayed", device, size=16, symmetric_memory=False)
        _pipelined(2, "rowwise", device, size=16, symmetric_memory=False)
        _in_fp8(2, True, device, symmetric_memory=False)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_both_options_on_the_triton_kernels(ranks, device, request):
    if device == "cpu":
        request.getfixturevalue("triton_backend")
    ranks(2).run(_on_the_triton_kernels, device)


def _batch_first(name, options, tokens):
    """Each rank has a part of every sequence, so its tokens are not one run."""
    mesh, recipe = DeviceMesh.from_group(dist.group.WORLD, "cpu"), EVERY[name][0]
    plain = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Linear(256, 128))
    x, dy = (uneven(2, tokens, 128).chunk(2, 1)[dist.get_rank()] for _ in range(2))
    results = []
    for settings in (options | {"pipelined": False}, options | {"pipelined": True}):
        model = distfp8.convert(copy.deepcopy(plain), recipe)
        styles = (
            distfp8.ColwiseParallel(input_layouts=Shard(1)),
            distfp8.RowwiseParallel(output_layouts=Shard(1)),
        )
        torch.distributed.tensor.parallel.parallelize_module(
            model, mesh, dict(zip("01", styles, strict=True))
        )
        distfp8.set_tp_communication(model, **settings)
        given = x.clone().requires_grad_()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = model(given)
            y.backward(dy)
        results.append([y, given.grad, *(parameter.grad.to_local() for parameter in model.parameters())])
    for expected, found in zip(*results, strict=True):
        oracle.assert_close(found, expected)
    return any("not pipelined" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("name", "tokens", "declines"),
    [
        ("current", 6, False),
        ("blockwise, tiled activation", 256, False),
        ("blockwise, tiled activation", 6, True),
    ],
)
def test_pipelining_sequences_of_a_batch(ranks, name, tokens, declines, fp8):
    assert ranks(2).run(_batch_first, name, {"fp8_reduce_scatter": fp8}, tokens) == [declines] * 2


def _no_tokens():
    for mode in ("column", "row"):
        _, layer = _layer(2, mode, torch.randn(16, 16), pipelined=True, fp8_reduce_scatter=True)
        rows, cols = layer.weight.shape
        y, dx, wgrad = step(layer, torch.empty(0, cols), torch.empty(0, rows), EVERY["current"][0])
        assert (y.shape, dx.shape) == ((0, rows), (0, cols)) and not wgrad.any()


def test_no_tokens(ranks):
    ranks(2).run(_no_tokens)


def _events(mode, name, options):
    """The order of GEMMs, and of the starts and ends of the collectives that carry operands."""
    events = []

    class Watched:
        def __init__(self, work):
            self.work = work

        def wait(self):
            events.append("wait")
            self.work.wait()

    def watching(function):
        def call(*args, async_op=False, **kwargs):
            work = function(*args, async_op=async_op, **kwargs)
            if args[0].numel() < 4096:  # Scales.
                return work
            events.append("start" if async_op else "blocks")
            return work and Watched(work)

        return call

    sharding, layer = _layer(2, mode, torch.randn(256, 256), **options)
    x, gemm = torch.randn(256, 256), distfp8_kernels.gemm
    with pytest.MonkeyPatch.context() as patch:
        for function in ("all_gather", "reduce_scatter", "all_to_all"):
            for spelling in (f"{function}_single", f"{function}_tensor", f"{function}_into_tensor"):
                if hasattr(dist, spelling):
                    patch.setattr(dist, spelling, watching(getattr(dist, spelling)))
        patch.setattr("distfp8_kernels.gemm", lambda *a, **k: events.append("gemm") or gemm(*a, **k))
        step(layer, sharding.input(x), sharding.output(x), EVERY[name][0])
    return " ".join(events)


HIDDEN_BACKWARD = "start gemm start wait gemm wait"


@pytest.mark.parametrize(
    ("mode", "name", "options", "expected"),
    [
        ("column", "delayed", {}, f"blocks gemm {HIDDEN_BACKWARD}"),
        ("column", "delayed", {"fp8_reduce_scatter": True}, f"blocks gemm {HIDDEN_BACKWARD}"),
        ("column", "delayed", {"pipelined": True}, f"start gemm wait gemm {HIDDEN_BACKWARD}"),
        ("row", "delayed", {}, "gemm blocks blocks gemm gemm"),
        ("row", "blockwise", {}, "gemm blocks blocks start gemm wait gemm"),
        ("row", "delayed", {"pipelined": True}, "gemm start gemm wait start gemm wait gemm gemm"),
    ],
)
def test_collectives_run_behind_gemms(ranks, mode, name, options, expected):
    assert ranks(2).run(_events, mode, name, options) == [expected] * 2


def _through_symmetric_memory():
    """torch's two pipelines need GPUs. These fakes keep their signatures, checks and order of calls."""
    from torch.distributed import _symmetric_memory

    group, calls = dist.group.WORLD, []
    rank, other = group.rank(), 1 - group.rank()

    def gather(shard, shard_consumer, ag_out, group_name, ag_out_needed=True):
        assert shard.is_contiguous() and ag_out.is_contiguous() and group_name == grid(2)[0].group_name
        dist.all_gather(list(ag_out.chunk(2)), shard)
        shard_consumer(shard, rank)
        shard_consumer(ag_out.chunk(2)[other], other)
        calls.append("gather")

    def exchange(chunk_producer, output, group_name, out_chunk_dim=0):
        outgoing = torch.zeros_like(output)
        chunk_producer(other, outgoing.chunk(2)[other])
        dist.all_to_all_single(output, outgoing)
        chunk_producer(rank, output.chunk(2)[rank])
        calls.append("exchange")

    fakes = {"_pipelined_all_gather_and_consume": gather, "_pipelined_produce_and_all2all": exchange}
    for name, function in fakes.items():
        real = inspect.signature(getattr(_symmetric_memory, name))
        assert list(real.parameters) == list(inspect.signature(function).parameters)
    with pytest.raises(RuntimeError, match="symmetric_memory=True does not apply here: it needs CUDA"):
        _pipelined(2, "delayed", size=16, symmetric_memory=True)
    with (
        mock.patch.multiple(_symmetric_memory, **fakes),
        mock.patch.dict(group_state(grid(2)[0]).obstacles, {torch.device("cpu"): ""}),
    ):
        _pipelined(2, "rowwise", size=16, symmetric_memory=True)
        _in_fp8(2, True)
    return set(calls)


def test_the_calls_into_symmetric_memory(ranks):
    assert ranks(2).run(_through_symmetric_memory) == [{"gather", "exchange"}] * 2


@pytest.mark.parametrize(("links", "obstacle"), [(18, ""), (0, "the GPUs are not all joined by NVLink")])
def test_where_symmetric_memory_applies(monkeypatch, links, obstacle):
    """The group is as `init_process_group()` makes it, with the back end left to torch."""
    group, matrix = mock.Mock(dist.ProcessGroup), [[0, 0, links], [0, 0, 0], [links, 0, 0]]
    monkeypatch.setitem(dist.distributed_c10d._world.pg_map, group, ("undefined", None))
    monkeypatch.setitem(dist.distributed_c10d._world.pg_backend_config, group, "cuda:nccl")
    monkeypatch.setattr(overlap, "gather_objects", lambda ours, *_: [ours, (ours[0], 2, matrix[2])])
    detect = mock.Mock(return_value=mock.Mock(matrix=matrix))
    monkeypatch.setattr(torch._C._distributed_c10d, "_detect_dma_connectivity", detect)
    assert overlap._obstacle(group, torch.device("cuda", 0)) == obstacle
    detect.side_effect = RuntimeError("no NVML")
    monkeypatch.setattr(dist, "get_rank", lambda: 3)
    assert "NVLinks of rank 3 (no NVML)" in overlap._obstacle(group, torch.device("cuda", 0))


def test_options_that_cannot_apply():
    layer = distfp8.Linear(16, 16)
    with pytest.warns(UserWarning, match="no sequence-parallel column or row layer"):
        distfp8.set_tp_communication(layer, pipelined=True)
    with pytest.raises(TypeError, match="pipelined must be True or False, not 4"):
        distfp8.set_tp_communication(layer, pipelined=4)
    with pytest.raises(ValueError, match="needs pipelined=True"):
        distfp8.set_tp_communication(layer, symmetric_memory=True)
    with pytest.raises(ValueError, match="has no distfp8 layers"):
        distfp8.set_tp_communication(torch.nn.Linear(16, 16), pipelined=True)
