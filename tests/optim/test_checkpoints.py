"""The optimizer's state in checkpoints, and in other tools' hands."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distfp8
from distfp8.optim import AdamW
from distfp8.persistence.manifest import read_manifest
from distfp8.persistence.placement import block

SAMPLE = Path(__file__).with_name("adamw_format_1.pt")
LEAN = {"moments": "fp8", "master_weights": False}


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


def build(tp=1, fsdp=False, kind=AdamW, seed=0, dtype=torch.bfloat16, **options):
    torch.manual_seed(seed)
    group = mesh_of(tp).get_group("tp") if tp > 1 else None
    shared = {"tp_group": group, "set_parallel_mode": tp > 1, "params_dtype": dtype, "fp8_all_gather": fsdp}
    model = nn.Sequential(distfp8.LayerNormMLP(18, 44, activation="swiglu", name="mlp", **shared))
    if fsdp:
        fully_shard(model, mesh=mesh_of(tp)["dp"])
    return model, kind(model.parameters(), 1e-2, **options)


def train(model, optimizer, steps):
    outputs = []
    for step in steps:
        x = torch.randn(8, 18, generator=torch.Generator().manual_seed(step)).to(model[0].fc1_weight.dtype)
        with distfp8.autocast(recipe=distfp8.recipe.DelayedScaling(warm_start=True)):
            outputs.append(model(x))
        (outputs[-1].float() - x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs


def whole_tensors(folder):
    manifest, found = read_manifest(folder), {}
    for name, entry in manifest.entries.items():
        if name.startswith(("model/", "optimizer/state/")):
            found[name] = torch.empty(entry.shape, dtype=entry.torch_dtype)
            for chunk in entry.chunks:
                block(found[name], chunk.offsets, chunk.sizes).copy_(manifest.read_chunk(name, chunk))
    return found


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _through_layouts(folder, options):
    saved = build(2, True, **options)
    train(*saved, range(3))
    distfp8.save_checkpoint(folder / "first", *saved)
    expected = train(*saved, range(3, 5))
    for tp, fsdp in ((4, False), (1, True), (1, False), (2, True)):
        loaded = build(tp, fsdp, seed=1, **options)
        train(*loaded, range(tp % 2))
        distfp8.load_checkpoint(folder / "first", *loaded)
        distfp8.save_checkpoint(folder / f"{tp} {fsdp}", *loaded)
        found = train(*loaded, range(3, 5))
        torch.testing.assert_close(found, expected, rtol=0, atol=0.15 * expected[1].abs().max().item())
    assert_same(found, expected)


@pytest.mark.parametrize("options", [{}, LEAN], ids=["default", "lean"])
def test_any_layout_loads_the_state_and_the_same_one_resumes_exactly(ranks, tmp_path, options):
    ranks(4).run(_through_layouts, tmp_path, options)
    first = whole_tensors(tmp_path / "first")
    assert any(name.endswith("remainder") for name in first) == (not options)
    for folder in tmp_path.iterdir():
        for name, values in whole_tensors(folder).items():
            # In other blocks, only a value far below its neighbours can change.
            allowed = first[name].abs().max().item() * 2.0**-15 if options and "exp_avg" in name else 0
            torch.testing.assert_close(values, first[name], rtol=0, atol=allowed)


def _through_torchs_checkpoints(folder):
    saved, loaded = (build(1, True, seed=seed, moments="fp8") for seed in (0, 1))
    train(*saved, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*loaded), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(train(*loaded, range(2, 4)), train(*saved, range(2, 4)))
    whole = get_optimizer_state_dict(*saved, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    loaded[1].state.clear()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(*loaded, whole, options=options)
    assert_same(train(*loaded, range(4, 6)), train(*saved, range(4, 6)))


def test_torchs_distributed_checkpoints_resume_exactly(ranks, tmp_path):
    ranks(2).run(_through_torchs_checkpoints, tmp_path)


def test_a_checkpoint_of_torchs_adamw_goes_on(tmp_path):
    theirs, ours = (build(kind=kind, dtype=torch.float32) for kind in (torch.optim.AdamW, AdamW))
    train(*theirs, range(2))
    distfp8.save_checkpoint(tmp_path / "saved", *theirs)
    distfp8.load_checkpoint(tmp_path / "saved", *ours)
    for each in (theirs, ours):
        train(*each, [2])
    torch.testing.assert_close(list(ours[0].parameters()), list(theirs[0].parameters()), rtol=1e-5, atol=1e-7)


def test_the_stored_sample_of_format_1_loads():
    """It has one step at a rate of 2**-10 from weights of 1, with gradients of -32 to 31 and betas of 0.5."""
    weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    optimizer, gradient = AdamW([weight]), torch.arange(-32.0, 32)
    optimizer.load_state_dict(torch.load(SAMPLE, weights_only=True))
    state = optimizer.state[weight]
    assert state["step"] == 1 and optimizer.param_groups[0]["betas"] == (0.5, 0.5)
    # The moments were kept in FP8.
    torch.testing.assert_close(state["exp_avg"], gradient / 2, rtol=2**-3, atol=0)
    torch.testing.assert_close(state["exp_avg_sq"], gradient**2 / 2, rtol=2**-3, atol=0)
    # fp32 has 2**13 values from 1 to 1 + 2**-10, and twice as many as far below 1.
    assert state["remainder"].tolist() == [2**13] * 32 + [0] + [-(2**14)] * 31
