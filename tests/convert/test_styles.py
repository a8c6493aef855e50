import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel

import distfp8
import oracle
from layers import uneven
from probes import Trace
from recipes import EVERY


def _pair(name, ours, dim, backend=None):
    styles, tokens = distfp8 if ours else parallel, Replicate() if dim is None else Shard(dim)
    mesh, shape = init_device_mesh("cpu", (2,)), (256, 2, 128) if dim == 0 else (2, 256, 128)
    whole = distfp8.convert(
        nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)), EVERY[name][0]
    )
    plan = {
        "0": styles.ColwiseParallel(input_layouts=tokens),
        "2": styles.RowwiseParallel(output_layouts=tokens),
    }
    model = parallel.parallelize_module(copy.deepcopy(whole), mesh, plan)
    run = model if backend is None else torch.compile(model, backend=backend, fullgraph=True)

    def part(tensor):
        return tensor if dim is None else tensor.chunk(2, dim)[mesh.get_local_rank()]

    for size in (1, 2):
        x, dy = (size * uneven(*shape)).requires_grad_(), uneven(*shape)
        local, expected = part(x).detach().requires_grad_(), whole(x)
        expected.backward(dy)
        trace = Trace()
        with torch.enable_grad() if backend else trace:
            y = run(local)
            y.backward(part(dy))
        for each in (whole, model):
            distfp8.update_scales(each)
        oracle.assert_close(y, part(expected))
        oracle.assert_close(local.grad, part(x.grad))
    for sharded, plain in zip(model.parameters(), whole.parameters(), strict=True):
        assert sharded.grad.placements == sharded.placements
        oracle.assert_close(sharded.grad.full_tensor(), plain.grad)
    return {call.dtype for call in trace.gathers() if call.numel == x.numel()}


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize(
    "name", ["delayed", "current", "rowwise, hybrid, any scale", "blockwise, tiled activation", "mxfp8"]
)
def test_our_styles_gather_bytes(ranks, name, dim):
    assert ranks(2).run(_pair, name, True, dim)[0] == (set() if dim is None else {torch.uint8})


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("name", ["delayed", "rowwise"])
def test_torchs_styles(ranks, name, dim):
    ranks(2).run(_pair, name, False, dim)


@pytest.mark.parametrize("ours", [True, False])
def test_compiled(ranks, ours):
    ranks(2).run(_pair, "delayed", ours, 1, "aot_eager")


def _resumed(folder):
    def build():
        layer = distfp8.convert(nn.Linear(4, 4))
        return parallel.parallelize_module(layer, init_device_mesh("cpu", (2,)), parallel.ColwiseParallel())

    saved, loaded = build(), build()
    saved(torch.ones(2, 4))
    torch.manual_seed(torch.distributed.get_rank())
    distfp8.save_checkpoint(folder, saved)
    expected = torch.rand(3)
    distfp8.load_checkpoint(folder, loaded)
    assert torch.equal(torch.rand(3), expected)


def test_a_model_that_has_not_run_resumes_in_the_same_layout(ranks, tmp_path):
    ranks(2).run(_resumed, tmp_path / "saved")


def _mistakes():
    mesh, style = init_device_mesh("cpu", (2,)), distfp8.RowwiseParallel(output_layouts=Shard(1))
    with pytest.raises(TypeError, match="convert the model first"):
        parallel.parallelize_module(nn.Linear(4, 4), mesh, style)
    layer = parallel.parallelize_module(distfp8.convert(nn.Linear(4, 4)), mesh, style)
    with pytest.raises(ValueError, match="cannot be split evenly"):
        layer(torch.randn(2, 3, 2))


def test_mistakes(ranks):
    ranks(2).run(_mistakes)
