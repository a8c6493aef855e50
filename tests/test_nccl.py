"""Everything that communicates, over NCCL: on two GPUs, and on a group of one rank, which any GPU can run."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

import block_oracle
import distfp8
import oracle
from distfp8.parallel import collectives, differentiable, overlap
from distfp8.parallel.collectives import gather_objects
from layers import MODES, Sharding, step, tolerance, uneven
from recipes import EVERY

FLOATS = torch.float32, torch.bfloat16, torch.float16
BYTES = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def _each_collective(device):
    """Each rank's values are those of rank 0 times its number from 1, so all results are known."""
    group, size, rank = dist.group.WORLD, dist.get_world_size(), dist.get_rank()
    base = torch.arange(1.0, 4 * size + 1, device=device)[:, None].expand(-1, 144)
    of_rank, total = [base * (1 + other) for other in range(size)], base * sum(range(1, size + 1))

    def same(actual, expected):
        assert torch.equal(actual.view(torch.uint8), expected.to(actual.dtype).contiguous().view(torch.uint8))

    for later in (False, True):
        for dtype in FLOATS + BYTES:
            same(collectives.all_gather(of_rank[rank].to(dtype), group, later).wait(), torch.cat(of_rank))
        for dtype in FLOATS:
            ours = of_rank[rank].to(dtype)
            same(collectives.reduce_scatter(ours, group, later).wait(), total.chunk(size)[rank])
            same(collectives.all_reduce(ours.clone(), group, later).wait(), total)
            # These values are exact in FP8.
            same(collectives.reduce_scatter_in_fp8(ours, group, later, 1)(), total.chunk(size)[rank])
    # Scales, and the debugger's extremes with their ranks.
    for dtype in (torch.float32, torch.float64, torch.int64):
        parts = [of_rank[rank].to(dtype, copy=True) for _ in range(2)]
        collectives.all_reduce_max_each(parts, group)
        same(parts[1], of_rank[-1])
    assert gather_objects(rank, group, base.device) == list(range(size))

    x = of_rank[rank].clone().requires_grad_()
    y = differentiable.all_reduce(
        differentiable.reduce_scatter(differentiable.all_gather(x, group), group), group
    )
    same(y, size * total)
    same(torch.autograd.grad(y, x, base)[0], size * base)

    seen, received = {}, torch.empty(size * len(base), 144, device=device)
    whole = overlap.gather_and_consume(
        of_rank[rank].to(BYTES[0]), lambda chunk, source: seen.update({source: chunk.float()}), group, False
    )
    same(whole, torch.cat(of_rank))
    same(torch.cat([seen[source] for source in range(size)]), torch.cat(of_rank))
    overlap.produce_and_exchange(lambda to, chunk: chunk.copy_(of_rank[rank] + to), received, group, False)
    same(received, torch.cat(of_rank) + rank)
    # With one rank the two above send nothing.
    overlap._shift(of_rank[rank], arrived := torch.empty_like(total), 1, group).wait()
    same(arrived, of_rank[rank - 1])


def _on_two_streams(device):
    _each_collective(device)
    if device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):
            _each_collective(device)


@pytest.mark.parametrize("size", [1, 2])
def test_each_collective(on_each_transport, size):
    on_each_transport(size, _on_two_streams)


def _linear(name, options, device):
    recipe, make_oracle = EVERY[name]
    weight, bias = uneven(256, 256).to(device) / 50, torch.randn(256).to(device)
    x, dy = (uneven(128, 2, 256).to(device) for _ in range(2))
    expected = make_oracle().step(x, weight, bias, dy)
    for mode, sp in MODES[2:]:
        if sp or not options:
            sharding = Sharding(mode, sp, dist.group.WORLD)
            layer = sharding.layer(weight, bias)
            if options:
                distfp8.set_tp_communication(layer, **options)
            sharding.check(layer, x, dy, recipe, expected, tolerance(device))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("delayed", "current", "rowwise", "blockwise")),
        ("delayed", {"pipelined": True, "symmetric_memory": False}),
        # These take symmetric memory where the GPUs have NVLink.
        *((name, {"pipelined": True}) for name in ("current", "blockwise")),
    ],
    ids=str,
)
def test_tensor_and_sequence_parallel_linears(on_each_transport, name, options):
    on_each_transport(2, _linear, name, options)


def _reduce_scatter_in_fp8(device):
    weight, x = uneven(256, 256).to(device), uneven(64, 256).to(device)
    a, b = (block_oracle.round_trip(matrix, (None, None), oracle.E4M3) for matrix in (x, weight))
    sharding = Sharding("row", True, dist.group.WORLD)
    for pipelined in (False, True):
        layer, exact = sharding.layer(weight), sharding.output(a @ b.T)
        distfp8.set_tp_communication(layer, pipelined=pipelined, fp8_reduce_scatter=True)
        y = step(layer, sharding.input(x), sharding.output(x), EVERY["current"][0])[0]
        assert 0.005 < (y.cpu() - exact).norm() / exact.norm() < 0.03


def test_the_fp8_reduce_scatter(on_each_transport):
    on_each_transport(2, _reduce_scatter_in_fp8)


def _loss(device):
    logits, target = torch.randn(8, 512).to(device).requires_grad_(), torch.randint(512, (8,)).to(device)
    own, expected = logits.chunk(2, 1)[dist.get_rank()], F.cross_entropy(logits, target)
    loss = distfp8.parallel_cross_entropy(own, target, reduce_loss=True, dist_process_group=dist.group.WORLD)
    torch.testing.assert_close(loss, expected)
    whole = torch.autograd.grad(expected, logits)[0]
    torch.testing.assert_close(torch.autograd.grad(loss, own)[0], whole.chunk(2, 1)[dist.get_rank()])


def test_the_loss(on_each_transport):
    on_each_transport(2, _loss)


def _fsdp_steps(name, offloads, fp8, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 256)).to(device)
    distfp8.convert(model, EVERY[name][0], fp8_all_gather=fp8)
    options = {
        "mesh": init_device_mesh(device, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda") if offloads else OffloadPolicy(),
    }
    for module in (*model, model):
        fully_shard(module, reshard_after_forward=True, **options)
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(3):
        results.append(model(uneven(128, 128).to(device) + dist.get_rank()))
        results[-1].float().square().mean().backward()
        distfp8.update_scales(model)
        optimizer.step()
        optimizer.zero_grad()
    return results


def _fsdp(name, offloads, device):
    plain, in_fp8 = (_fsdp_steps(name, offloads, fp8, device) for fp8 in (False, True))
    assert all(map(torch.equal, plain, in_fp8)) and plain[-1].isfinite().all()


@pytest.mark.parametrize(
    ("size", "name", "offloads"),
    [
        (1, "delayed", False),
        *((2, name, False) for name in ("delayed", "blockwise", "20.0-300.0-delayed")),
        (2, "current", True),
    ],
)
def test_fsdp_gathers_in_fp8_what_it_would_in_bf16(on_each_transport, size, name, offloads):
    on_each_transport(size, _fsdp, name, offloads)
