import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import distfp8
import oracle
from layers import uneven
from probes import Trace
from recipes import EVERY


def _pair(name, ours, dim, backend=None, mesh=None):
    styles, tokens = distfp8 if ours else parallel, Replicate() if dim is None else Shard(dim)
    mesh, shape = mesh or init_device_mesh("cpu", (2,)), (256, 2, 128) if dim == 0 else (2, 256, 128)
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


@pytest.mark.parametrize(
    ("name", "dim"),
    [
        *itertools.product(["delayed", "rowwise, hybrid, any scale"], [None, 0, 1]),
        ("current", 0),
        ("blockwise, tiled activation", 1),
        ("mxfp8", 1),
    ],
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


def _on_equal_meshes():
    """DTensor's cache gives the second model's weights the first mesh, which has another group."""
    meshes = [DeviceMesh.from_group(dist.new_group(), "cpu") for _ in range(2)]
    gathered = [_pair("current", True, 1, mesh=mesh) for mesh in meshes]
    _pair("current", True, 1, "aot_eager", meshes[1])
    return gathered


def test_a_second_mesh_of_the_same_ranks_gathers_bytes_too(ranks):
    assert ranks(2).run(_on_equal_meshes)[0] == [{torch.uint8}] * 2


PLACEMENTS = Replicate(), Partial(), Shard(0), Shard(1), Shard(2), Shard(-1), Shard(-2), Shard(-3)


def _through(layer, x, placement):
    if placement.is_partial():
        local = x.detach() * (1 + 2 * layer.weight.device_mesh.get_local_rank()) / 4
    else:
        local = distribute_tensor(x.detach(), layer.weight.device_mesh, [placement]).to_local()
    y = layer(local.requires_grad_())
    assert isinstance(y, DTensor)
    whole = y.full_tensor()
    whole.square().sum().backward()
    gradients = [parameter.grad.full_tensor() for parameter in layer.parameters()]
    return y.placements, [y.to_local(), whole, local.grad, *gradients]


def _every_placement(name, ours, converts_first=True, backend=None, pairs=None):
    """In high precision, against nn.Linear under torch's style. Returns how many pairs that takes."""
    mesh, plain, x, count = init_device_mesh("cpu", (2,)), nn.Linear(8, 12), torch.randn(4, 6, 8), 0
    for given, wanted in pairs or itertools.product(PLACEMENTS, repeat=2):
        options = {"input_layouts": given, "output_layouts": wanted, "use_local_output": False}
        theirs = parallel.parallelize_module(copy.deepcopy(plain), mesh, getattr(parallel, name)(**options))
        try:
            expected = _through(theirs, x, given)
        except RuntimeError:
            continue
        layer = distfp8.convert(copy.deepcopy(plain)) if converts_first else copy.deepcopy(plain)
        parallel.parallelize_module(layer, mesh, getattr(distfp8 if ours else parallel, name)(**options))
        if not converts_first:
            distfp8.convert(layer)
        if backend:
            torch._dynamo.reset()
            layer.compile(backend=backend, fullgraph=wanted.is_partial())
        with distfp8.autocast(enabled=False):
            found = _through(layer, x, given)
        assert found[0] == expected[0]
        torch.testing.assert_close(found[1], expected[1], msg=lambda text, o=options: f"{o}: {text}")
        count += 1
    return count


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(("name", "count"), [("ColwiseParallel", 56), ("RowwiseParallel", 64)])
def test_every_placement_that_nn_linear_takes(ranks, name, count, ours):
    assert ranks(2).run(_every_placement, name, ours)[0] >= count


@pytest.mark.parametrize(("converts_first", "backend"), [(False, None), (True, "aot_eager")])
def test_a_partial_or_feature_output(ranks, converts_first, backend):
    pairs = [(Shard(-1), Partial()), (Shard(2), Shard(2))]
    assert (
        ranks(2).run(_every_placement, "RowwiseParallel", converts_first, converts_first, backend, pairs)[0]
        == 2
    )


def _partial_in_fp8(name):
    whole, x = distfp8.convert(nn.Linear(256, 32), EVERY[name][0]), uneven(8, 256)
    mesh, style = init_device_mesh("cpu", (2,)), parallel.RowwiseParallel(output_layouts=Partial())
    layer = parallel.parallelize_module(copy.deepcopy(whole), mesh, style)
    for _ in range(2):
        y = layer(x.chunk(2, 1)[mesh.get_local_rank()]).detach()
        torch.distributed.all_reduce(y)
        oracle.assert_close(y, whole(x))
        for each in (whole, layer):
            distfp8.update_scales(each)


@pytest.mark.parametrize("name", ["delayed", "current", "rowwise"])
def test_partial_sums_have_the_scales_of_the_whole(ranks, name):
    ranks(2).run(_partial_in_fp8, name)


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
