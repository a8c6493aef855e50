"""The oracle is torch's clipping of the whole model's gradients on one rank."""

import copy
import functools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel

import distfp8
from probes import Trace


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


def whole_norm(model, x, order):
    model(x).mul(300).square().sum().backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, order)


def check(model, expected, order, **groups):
    norm = distfp8.clip_grad_norm_(model, 0.5, order, **groups)
    assert type(norm) is torch.Tensor and expected > 1
    torch.testing.assert_close(norm, expected, rtol=1e-5, atol=0)
    with Trace() as trace:
        again = distfp8.clip_grad_norm_(model, math.inf, order, **groups)
    assert again.item() == pytest.approx(0.5, rel=1e-5)
    return norm.item(), len(trace.collectives)


def _our_layers(tp, sequence_parallel, wrapper, order):
    def build(group):
        torch.manual_seed(0)
        options = {
            "tp_group": group,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": bool(group),
        }
        return nn.Sequential(distfp8.LayerNormMLP(6, 12, **options))

    mesh, x = mesh_of(tp), torch.randn(8, 6) * 3
    group = mesh.get_group("tp") if tp > 1 else None
    expected, model = whole_norm(build(None), x, order), build(group)
    if wrapper == "fsdp":
        fully_shard(model, mesh=mesh["dp"])
    elif wrapper == "hsdp":
        fully_shard(model, mesh=mesh_of(2))
    elif wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    model(x.chunk(tp)[group.rank()] if sequence_parallel else x).mul(300).square().sum().backward()
    if sequence_parallel:
        distfp8.reduce_sequence_parallel_grads(model)
    if wrapper == "fsdp":
        with torch.no_grad():
            model(x)
    return check(model, expected, order)


@pytest.mark.parametrize(
    ("layout", "reductions"),
    [
        ((2, False, None, 2), 1),
        ((2, True, "ddp", 1), 1),
        ((2, True, "fsdp", 2), 2),
        ((2, True, "fsdp", math.inf), 2),
        ((1, False, "fsdp", 2), 1),
        ((1, False, "hsdp", 2), 1),
        ((1, False, "ddp", 2), 0),
    ],
    ids=str,
)
def test_each_gradient_counts_once(ranks, layout, reductions):
    results = ranks(4).run(_our_layers, *layout)
    assert len(set(results)) == 1 and results[0][1] == reductions


def _groups_of_the_same_ranks():
    """DTensor takes equal meshes for one, so a model built after another has the groups of both."""
    groups = [dist.new_group() for _ in range(2)]
    model = nn.ParameterList()
    for group in groups:
        mesh = DeviceMesh.from_group(group, "cpu")
        model.append(nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Shard(0)])))
        model[-1].grad = DTensor.from_local(torch.full((2,), 3.0 + dist.get_rank()), mesh, [Shard(0)])
    # The mark and the mesh tell of the same split.
    model[0].tensor_model_parallel = True
    return check(model, torch.tensor(10.0), 2, tp_group=dist.group.WORLD)


def test_groups_of_the_same_ranks_are_one_group(ranks):
    assert ranks(2).run(_groups_of_the_same_ranks) == [(10.0, 1)] * 2


def _dtensors():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6))

    x, mesh = torch.randn(8, 6), mesh_of(2)["tp"]
    plain, model = build(), build()
    expected = whole_norm(plain, x, 2)
    # The norm's gradients are partial sums.
    plan = {
        "0": parallel.SequenceParallel(sequence_dim=0),
        "1": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    parallel.parallelize_module(model, mesh, plan)
    model(x.chunk(2)[mesh.get_local_rank()]).mul(300).square().sum().backward()
    check(model, expected, 2)
    model.zero_grad(), plain.zero_grad()
    model(x.chunk(2)[mesh.get_local_rank()]).mul(300).square().sum().backward()
    plain(x).mul(300).square().sum().backward()
    distfp8.optim.AdamW(model.parameters(), 0.1, eps=1e5).step()
    torch.optim.AdamW(plain.parameters(), 0.1, eps=1e5).step()
    torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(plain.parameters()))


def test_dtensors_with_partial_gradients(ranks):
    ranks(2).run(_dtensors)


def _experts_and_stages():
    """Each of two stages has a shared layer and two ranks' experts. The last rank's get no gradient."""
    mesh, rank = mesh_of(2), dist.get_rank()
    model = nn.ModuleList([nn.Linear(2, 2), distfp8.GroupedLinear(2, 2, 3, ep_group=mesh.get_group("tp"))])
    for parameter in model[0].parameters():
        parameter.grad = torch.full_like(parameter, 1 + rank // 2)
    for parameter in model[1].parameters() if rank < 3 else ():
        parameter.main_grad = torch.full_like(parameter, 10 + rank, dtype=torch.bfloat16).float()
    expected = torch.tensor(6 * (1 + 4) + 18 * (10**2 + 11**2 + 12**2)).sqrt()
    with pytest.raises(ValueError, match="cannot tell the ep_group"):
        distfp8.clip_grad_norm_(model.parameters(), 1.0)
    assert copy.deepcopy(model)[1].ep_group is mesh.get_group("tp")
    with pytest.raises(ValueError, match="cannot tell the ep_group"):
        distfp8.clip_grad_norm_(pickle.loads(pickle.dumps(model)), 1.0)
    groups = {"ep_group": mesh.get_group("tp"), "pp_group": mesh.get_group("dp")}
    torch.testing.assert_close(distfp8.clip_grad_norm_(model.parameters(), math.inf, **groups), expected)
    check(model, expected, 2, pp_group=groups["pp_group"])
    if rank == 1:
        model[1].weight0.main_grad[0, 0] = torch.nan
    for order in (2, math.inf):
        with pytest.raises(RuntimeError, match="cannot be clipped"):
            distfp8.clip_grad_norm_(model, 1.0, order, error_if_nonfinite=True, **groups)


def test_experts_and_pipeline_stages(ranks):
    ranks(4).run(_experts_and_stages)


def test_the_norm_of_bf16_gradients_is_not_rounded_to_bf16(device):
    weight = nn.Parameter(torch.zeros(1001, dtype=torch.bfloat16, device=device))
    weight.grad = torch.ones_like(weight)
    assert distfp8.clip_grad_norm_(weight, 100).item() == pytest.approx(1001**0.5, rel=1e-6)
    assert (weight.grad == 1).all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no parameters"):
        distfp8.clip_grad_norm_(iter(()), 1.0)
    with pytest.raises(ValueError, match="max_norm must not be negative"):
        distfp8.clip_grad_norm_(nn.Linear(1, 1), -1.0)


def _marked_by_the_user():
    layers = {
        "ep_group": distfp8.GroupedLinear(1, 2, 2, bias=False),
        "tp_group": distfp8.Linear(2, 2, bias=False),
    }
    layers["ep_group"].weight0.allreduce, layers["tp_group"].weight.tensor_model_parallel = False, True
    for name, layer in layers.items():
        next(layer.parameters()).grad = torch.full((2, 2), 3.0 + dist.get_rank())
        with pytest.raises(ValueError, match=f"cannot tell the {name}"):
            distfp8.clip_grad_norm_(layer, math.inf)
        assert distfp8.clip_grad_norm_(layer, math.inf, **{name: dist.group.WORLD}) == 10


def test_a_layer_with_no_group_takes_the_callers(ranks):
    ranks(2).run(_marked_by_the_user)
