"""Compiled layers run the passes of eager mode, so results must have the same bits."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
from distfp8 import Float8BlockQuantizer, Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor, debug
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import Sharding, scales, uneven
from oracle import E4M3
from ranks import grid
from recipes import EVERY, MAIN

BACKENDS = ["eager", "aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def compiled(function, backend, fullgraph=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph), counter


def same(ours, theirs):
    assert len(ours) == len(theirs)
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert a.dtype == b.dtype and torch.equal(a, b), position


def steps(run, model, batches, flags=(None,), around=contextlib.nullcontext):
    """Outputs, gradients and state of a few optimizer steps."""
    results, optimizer = [], torch.optim.SGD(model.parameters(), lr=1e-3)
    for batch in batches:
        for flag in flags:
            x = batch.clone().requires_grad_()
            with around():
                y = run(x, flag)
            y.backward(y.detach())
            results += [y.detach(), x.grad]
        distfp8.update_scales(model)
        optimizer.step()
        optimizer.zero_grad()
    return results + list(model.state_dict().values())


class Pair(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, flag=None):
        return self.second(self.first(x, flag).relu(), flag)


def our_pair():
    return Pair(distfp8.Linear(16, 32, name="first"), distfp8.Linear(32, 16, name="second"))


def batches(*shape):
    return [size * uneven(*shape) for size in (1, 3, 2)]


@pytest.mark.parametrize(
    ("backend", "dtype", "recipes"),
    [
        ("eager", torch.bfloat16, MAIN),
        ("aot_eager", torch.float32, EVERY),
        ("inductor", torch.bfloat16, MAIN),
    ],
    ids=BACKENDS,
)
def test_every_recipe_shares_one_graph(place, backend, dtype, recipes):
    run, counter = compiled(lambda model, x: model(x), backend)
    data = [x.to(place, dtype) for x in batches(2, 5, 16)]
    for recipe, _ in recipes.values():
        eager = distfp8.convert(Pair(nn.Linear(16, 32), nn.Linear(32, 16)).to(place, dtype), recipe)
        model = copy.deepcopy(eager)
        same(steps(lambda x, _, model=model: run(model, x), model, data), steps(eager, eager, data))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("backend", "inside"), [("eager", True), ("aot_eager", False), ("inductor", True)])
def test_autocast_and_weight_cache(backend, inside):
    eager, data, flags = our_pair(), batches(5, 16), (True, False, False)
    model = copy.deepcopy(eager)

    def with_autocast(x, flag):
        with distfp8.autocast(recipe=recipe):
            return model(x, flag)

    run, counter = compiled(with_autocast if inside else model, backend)
    for count, recipe in enumerate((DelayedScaling(warm_start=True), Float8CurrentScaling()), start=1):
        block = distfp8.autocast(recipe=recipe)
        ours = steps(run, model, data, flags, contextlib.nullcontext if inside else lambda block=block: block)
        same(ours, steps(eager, eager, data, flags, lambda block=block: block))
        assert counter.frame_count == (2 * count if inside else 2)


@pytest.mark.parametrize("breaks", [False, True])
def test_nested_blocks_and_graph_breaks(breaks):
    def forward(model, x):
        with distfp8.autocast(recipe=DelayedScaling(margin=1)):
            x = model.first(x)
            if breaks:
                torch._dynamo.graph_break()
            with distfp8.autocast(enabled=False):
                x = model.second(x)
            return model.first(x)

    eager, data, run = our_pair(), batches(5, 16), compiled(forward, "aot_eager", not breaks)[0]
    model = copy.deepcopy(eager)
    same(steps(lambda x, _: run(model, x), model, data), steps(lambda x, _: forward(eager, x), eager, data))


@pytest.mark.parametrize(
    ("backend", "where"),
    [
        *((backend, "inside") for backend in BACKENDS),
        ("inductor", "outside"),
        ("aot_eager", "outside, reentrant"),
    ],
)
def test_recompute(backend, where):
    eager, data = our_pair(), batches(5, 16)
    model = copy.deepcopy(eager)
    inner = model if where == "inside" else compiled(model, backend)[0]

    def run(x, flag):
        return checkpoint(inner, x, flag, use_reentrant="reentrant" in where)

    run = compiled(run, backend)[0] if where == "inside" else run
    same(steps(run, model, data, around=distfp8.autocast), steps(eager, eager, data, around=distfp8.autocast))


@pytest.mark.parametrize("order", ["autocast first", "checkpoint first"])
def test_autocast_and_checkpoint_in_one_graph(order):
    eager, data = our_pair(), batches(5, 16)
    model = copy.deepcopy(eager)

    def autocast_first(x, _):
        with distfp8.autocast():
            return checkpoint(model, x, use_reentrant=False)

    def checkpoint_first(x, _):
        return checkpoint(with_autocast, x, use_reentrant=False)

    def with_autocast(x):
        with distfp8.autocast():
            return model(x)

    run = compiled(autocast_first if order == "autocast first" else checkpoint_first, "inductor")[0]
    same(steps(run, model, data), steps(eager, eager, data, around=distfp8.autocast))


@pytest.mark.parametrize("recomputes", [False, True])
def test_saved_bytes_live_as_long_as_they_are_needed(monkeypatch, recomputes):
    made, cast = [], distfp8.scaling.caster.kernels.cast

    def noting(*args, **kwargs):
        copies = cast(*args, **kwargs)
        made.extend(weakref.ref(matrix.data) for matrix in copies if matrix is not None)
        return copies

    monkeypatch.setattr("distfp8_kernels.cast", noting)
    model = distfp8.convert(our_pair())
    run = compiled(
        lambda x: checkpoint(model, x, use_reentrant=False) if recomputes else model(x), "inductor"
    )[0]
    y = run(torch.randn(5, 16, requires_grad=True))
    assert sum(held() is not None for held in made) == (0 if recomputes else 4)
    y.sum().backward()
    assert not any(held() is not None for held in made)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_no_trace(mode):
    model, x = our_pair(), uneven(5, 16)
    run = compiled(model, "aot_eager")[0]
    steps(run, model, [x], around=distfp8.autocast)
    before = scales(model.first)
    with mode(), distfp8.autocast():
        assert torch.equal(run(1000 * x), model(1000 * x))
    assert torch.equal(scales(model.first), before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_weight_gradients(backend):
    eager = distfp8.convert(distfp8.Linear(16, 8, bias=False, fuse_wgrad_accumulation=True))
    model, data = copy.deepcopy(eager), batches(5, 16)
    for layer, run in ((eager, eager), (model, compiled(model, backend)[0])):
        layer.weight.main_grad = torch.full((8, 16), torch.nan)
        for index, x in enumerate(data):
            run(x, not index).sum().backward()
    assert torch.equal(model.weight.main_grad, eager.weight.main_grad) and model.weight.grad is None


def test_token_counts_may_vary():
    model = distfp8.convert(our_pair(), MAIN["blockwise"][0])
    run, counter = compiled(model, "aot_eager")
    for tokens in (5, 9, 130, 17):
        x = uneven(tokens, 2, 16).requires_grad_()
        same(
            *(torch.autograd.grad(each(x).square().sum(), (x, *model.parameters())) for each in (run, model))
        )
    assert counter.frame_count == 2


def _parallel(name, sp, backend):
    torch._dynamo.reset()
    column, row = (Sharding(mode, sp, grid(2)[0]) for mode in ("column", "row"))
    weight, data = uneven(64, 64) / 9, [column.input(x) for x in batches(64, 2, 64)]
    eager, model = (Pair(column.layer(weight, weight[0]), row.layer(weight, weight[1])) for _ in range(2))
    (run, counter), block = compiled(model, backend), distfp8.autocast(recipe=MAIN[name][0])
    same(
        steps(run, model, data, (True, False), lambda: block),
        steps(eager, eager, data, (True, False), lambda: block),
    )
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("name", "sp", "backend"),
    [("delayed", True, "inductor"), ("rowwise", False, "aot_eager"), ("mxfp8", True, "eager")],
)
def test_tensor_parallel(ranks, name, sp, backend):
    ranks(2).run(_parallel, name, sp, backend)


def test_debugging_needs_no_recompilation(tmp_path):
    features = {
        "LogTensorStats": {"enabled": True, "tensors": ["activation", "wgrad"], "stats": ["std"], "freq": 2},
        "DisableFP8GEMM": {"enabled": True, "gemms": ["wgrad", "dgrad"]},
    }
    config = {"all": {"enabled": True, "layers": {"layer_types": ["second"]}, "transformer_engine": features}}
    eager, data, results = distfp8.convert(our_pair()), batches(5, 16), []
    model = copy.deepcopy(eager)
    run, counter = compiled(model, "inductor")
    run(data[0].clone().requires_grad_(), None)
    for name, each, layers in (("eager", eager, eager), ("compiled", run, model)):
        debug.initialize(config, log_dir=tmp_path / name)
        results.append([])
        for x in data:
            results[-1] += steps(each, layers, [x])
            debug.step()
        debug.end_debug()
    same(*results)
    logs = [list(debug.read_log(tmp_path / name)) for name in ("eager", "compiled")]
    assert logs[0] == logs[1] and len(logs[0]) == 4 and counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_update_scales_is_one_frame(backend):
    eager = distfp8.convert(our_pair(), DelayedScaling())
    model, (update, counter) = copy.deepcopy(eager), compiled(distfp8.update_scales, backend)
    for x in batches(5, 16):
        for each, function in ((eager, distfp8.update_scales), (model, update)):
            each(x).sum().backward()
            function(each)
    assert torch.equal(scales(model.second), scales(eager.second)) and counter.frame_count == 1
    assert model.second.fp8_meta["scaling_bwd"].scale[0] == 57344


@pytest.mark.gpu
def test_update_scales_in_a_cuda_graph():
    eager = distfp8.convert(our_pair().cuda(), DelayedScaling())
    model, graph = copy.deepcopy(eager), torch.cuda.CUDAGraph()
    for index, x in enumerate(batches(5, 16)):
        for each in (eager, model):
            each(x.cuda()).sum().backward()
        distfp8.update_scales(eager)
        if index:
            graph.replay()
        else:
            distfp8.update_scales(model)
            with torch.cuda.graph(graph):
                distfp8.update_scales(model)
    assert torch.equal(scales(model.first), scales(eager.first))


def _same_cast(ours, theirs):
    assert isinstance(ours, Float8Tensor) and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    same(*([t.fp8_data.view(torch.uint8), t.scale_inv.float()] for t in (ours, theirs)))


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("aot_eager", torch.float32), ("inductor", torch.bfloat16), ("inductor", torch.float16)],
    ids=str,
)
def test_casts_give_the_same_bytes(place, backend, dtype):
    quantizers = [Float8CurrentScalingQuantizer(E4M3, force_pow_2_scales=flag) for flag in (False, True)]
    quantizers += [Float8BlockQuantizer(E4M3), distfp8.MXFP8Quantizer(E4M3, rowwise=False)]
    x = uneven(3, 7, 40).to(place, dtype)
    results = compiled(lambda x: [quantizer(x) for quantizer in quantizers], backend)[0](x)
    for ours, quantizer in zip(results, quantizers, strict=True):
        _same_cast(ours, quantizer(x))


@pytest.mark.interpreter
def test_a_delayed_cast_records_its_amax_in_the_same_kernel(triton_backend, monkeypatch):
    quantizer, x = Float8Quantizer(torch.tensor([3.0]), torch.zeros(1), E4M3), uneven(5, 16)
    run = compiled(lambda x: quantizer(x), "inductor")[0]
    assert torch.equal(run(x).fp8_data.view(torch.uint8), oracle.encode(x, 3, E4M3))
    assert quantizer.amax.item() == oracle.amax(x)
    launched = []
    monkeypatch.setattr(
        "triton.runtime.interpreter.InterpretedFunction.run", lambda kernel, *_, **__: launched.append(kernel)
    )
    run(x)
    assert len(launched) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float8_tensor_enters_leaves_and_crosses_a_break(backend):
    quantizer, layer = Float8CurrentScalingQuantizer(E4M3), distfp8.convert(nn.Linear(16, 8))

    def leaves(x):
        return quantizer(2 * x)

    def enters(quantized):
        return layer(quantized) + quantized.dequantize()[:, :8] + (quantized * 2)[:, 8:]

    def crosses(x):
        quantized = leaves(x)
        torch._dynamo.graph_break()
        return enters(quantized)

    x = uneven(5, 16).requires_grad_()
    _same_cast(compiled(leaves, backend)[0](x), leaves(x))
    run, counter = compiled(crosses, backend, fullgraph=False)
    expected = enters(leaves(x))
    for y in (run(x), compiled(enters, backend)[0](leaves(x)), enters(compiled(leaves, backend)[0](x))):
        oracle.assert_close(y, expected)
        oracle.assert_close(
            *(torch.autograd.grad(each.sum(), x, retain_graph=each is expected)[0] for each in (y, expected))
        )
    assert counter.frame_count == 2


def _joint_graph(function, *args):
    """Forward and backward, as inductor would get them."""
    graphs = []

    def stop(graph, *_, **__):
        graphs.append(graph)
        raise InterruptedError

    torch._dynamo.reset()
    with pytest.raises(Exception, match="InterruptedError"):
        torch.compile(function, backend=aot_autograd(fw_compiler=None, partition_fn=stop), fullgraph=True)(
            *args
        )
    return graphs[0].graph


def _host_side_of_a_graph():
    options = {"tp_group": grid(2)[0], "set_parallel_mode": True, "device": "meta"}
    layer = distfp8.TransformerLayer(32, 32, 4, fuse_qkv_params=True, fuse_wgrad_accumulation=True, **options)
    rounding = distfp8.ops.Sequential(distfp8.ops.Quantize(backward=True))

    def model(x):
        with distfp8.autocast():
            return rounding(layer(x))

    on_host, bytes_on_device = set(), set()
    for node in _joint_graph(model, torch.empty(8, 2, 32, device="meta", requires_grad=True)).nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and not value.is_cpu:
            bytes_on_device.add(node.name)
        if isinstance(value, torch.Tensor) and value.is_cpu and value.numel():
            on_host.add(str(node.target))
    return {name for name in on_host if name.startswith("aten.")}, bytes_on_device


def test_a_gpu_graph_has_its_handles_on_the_host_and_computes_nothing_there(ranks):
    """A CUDA graph would copy a handle on the device, and a CPU kernel would need a C++ compiler."""
    assert ranks(2).run(_host_side_of_a_graph) == [(set(), set())] * 2


@pytest.mark.gpu
def test_reduce_overhead_gives_the_results_of_eager_mode():
    eager = distfp8.convert(Pair(nn.Linear(16, 32), nn.Linear(32, 16)).cuda(), DelayedScaling())
    model = copy.deepcopy(eager)
    run = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    # A warm-up, a recording and replays. Each overwrites the results of the one before.
    for batch in 2 * batches(5, 16):
        torch.compiler.cudagraph_mark_step_begin()
        same(steps(run, model, [batch.cuda()]), steps(eager, eager, [batch.cuda()]))
