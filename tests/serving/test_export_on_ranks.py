"""A sharded model exports to the files of the whole one."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import distfp8
from distfp8.recipe import Float8RowwiseScaling
from served_files import read_folder
from served_models import FORMATS, IDS, RECIPES, build, converted, is_among, weights_multiplied
from test_serving_folder import peak_of_export, stack

pytest.importorskip("transformers")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _mlp(hidden, recipe):
    torch.manual_seed(0)
    return distfp8.convert(nn.Sequential(nn.Linear(32, hidden), nn.Linear(hidden, 32)), recipe)


def _with_styles(folder, format, hidden, recipe, with_fsdp):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = _mlp(hidden, recipe)
    parallelize_module(model, mesh["tp"], {"0": distfp8.ColwiseParallel(), "1": distfp8.RowwiseParallel()})
    if with_fsdp:
        fully_shard(model, mesh=mesh["dp"])
    with warnings.catch_warnings(action="ignore"):
        model(torch.randn(4, 32)).sum().backward()
        return distfp8.export_fp8(model, folder, format).as_trained


@pytest.mark.filterwarnings("ignore:transformers silently")
@pytest.mark.parametrize("with_fsdp", [False, True])
@pytest.mark.parametrize(
    ("format", "hidden", "recipe", "as_trained"),
    [
        ("fine-grained", 256, RECIPES["fine-grained"][0], "01"),
        ("fine-grained", 192, RECIPES["fine-grained"][0], ""),
        ("compressed-tensors", 48, Float8RowwiseScaling(), "01"),
        ("compressed-tensors", 48, Float8RowwiseScaling(reduce_amax=False), "0"),
    ],
)
def test_dtensor_tp(ranks, tmp_path, format, hidden, recipe, as_trained, with_fsdp):
    reported = ranks(2).run(_with_styles, tmp_path / "ranks", format, hidden, recipe, with_fsdp)
    assert reported == [{f"{name}.weight" for name in as_trained}] * 2
    distfp8.export_fp8(_mlp(hidden, recipe), tmp_path / "one", format)
    assert files(tmp_path / "ranks") == files(tmp_path / "one")


def _own_layers(folder):
    torch.manual_seed(0)
    group = dist.group.WORLD
    size, options = (2, {"tp_group": group, "set_parallel_mode": True}) if group else (1, {})
    experts = {
        "up_proj": distfp8.GroupedLinear(4 // size, 16, 8, ep_group=group),
        "down_proj": distfp8.GroupedLinear(4 // size, 8, 16, ep_group=group, single_grouped_weight=True),
    }
    block = distfp8.TransformerLayer(32, 48, 4, activation="swiglu", fuse_qkv_params=True, **options)
    distfp8.export_fp8(nn.ModuleDict({"block": block, "experts": nn.ModuleDict(experts)}), folder)


def test_our_own_layers_under_tp_and_expert_parallelism(ranks, tmp_path):
    ranks(2).run(_own_layers, tmp_path / "ranks")
    _own_layers(tmp_path / "one")
    assert files(tmp_path / "ranks")["model.safetensors"] == files(tmp_path / "one")["model.safetensors"]
    weights, others = read_folder(tmp_path / "ranks")
    assert {"block.layernorm_mlp.fc1_weight", "experts.3.up_proj.weight", "experts.3.down_proj.weight"} < set(
        weights
    )
    assert len(weights) == 12 and "experts.3.down_proj.bias" in others
    assert not [key for key in others if "extra_state" in key]


def _under_fsdp(folder, format, param_dtype):
    with warnings.catch_warnings(action="ignore"):
        model = converted(build("mixtral", tie_word_embeddings=True), RECIPES[format][0], fp8_all_gather=True)
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype))
        with weights_multiplied() as seen:
            model(IDS)
    report = distfp8.export_fp8(model, folder, format)
    weights = read_folder(folder)[0]
    assert len(weights) == 10 and report.as_trained == set(weights)
    assert all(is_among(weight, seen) for weight in weights.values())


@pytest.mark.parametrize(("format", "param_dtype"), list(zip(FORMATS, [None, torch.bfloat16], strict=True)))
def test_fsdp(ranks, tmp_path, format, param_dtype):
    ranks(2).run(_under_fsdp, tmp_path / "ranks", format, param_dtype)
    if param_dtype is None:
        model = converted(build("mixtral", tie_word_embeddings=True), RECIPES[format][0])
        distfp8.export_fp8(model, tmp_path / "one", format)
        assert files(tmp_path / "ranks") == files(tmp_path / "one")


def _peaks(folder):
    return [peak_of_export(fully_shard(stack(count)), folder / str(count), 9000) for count in (3, 30)]


def test_ten_times_the_model_takes_no_more_memory_on_any_rank(ranks, tmp_path):
    for small, large in ranks(2).run(_peaks, tmp_path):
        assert small == large


def _fail(folder):
    def refused(message, model, path=folder / "out", format="fine-grained"):
        with pytest.raises(distfp8.CheckpointError, match=message):
            distfp8.export_fp8(model, path, format)

    rank, model = dist.get_rank(), fully_shard(stack(3))
    refused("rank 1 was given", model, folder / str(rank))
    refused("different formats", model, format=FORMATS[rank])
    if rank == 1:
        model[1].weight.detach().to_local().fill_(torch.inf)
    refused("1.weight has values that are not finite", model)
    torch.manual_seed(rank)
    refused("should hold copies of 0.weight", stack(1))


def test_an_error_reaches_every_rank(ranks, tmp_path):
    ranks(2).run(_fail, tmp_path)
    assert not list(tmp_path.iterdir())
