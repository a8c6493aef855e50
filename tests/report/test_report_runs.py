"""What the report says of real runs."""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
from distfp8 import debug
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from ranks import grid
from report_logs import record, run_report, write_log

FP8 = ["underflows%", "overflows%", "mse", "scale_inv_max"]
SIZES = ["min", "max", "mean", "std", "cur_amax"]


@contextlib.contextmanager
def logging(folder, freq=1, fp8=FP8, sizes=SIZES):
    common = {"enabled": True, "tensors": ["activation", "weight", "gradient"], "freq": freq}
    named = {"LogFp8TensorStats": fp8, "LogTensorStats": sizes}
    features = {name: common | {"stats": stats} for name, stats in named.items() if stats}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": features}
    debug.initialize({"all": section}, log_dir=folder)
    try:
        yield
    finally:
        debug.end_debug()


def report_of(folder):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert run_report(folder) == 0
    return text.getvalue()


def spiked(folder, recipe, size=1e6, **options):
    layer = distfp8.convert(nn.Sequential(nn.Linear(64, 64)), recipe)
    with logging(folder, **options):
        for step in range(16):
            layer(torch.randn(32, 64) * (size if step == 7 else 1)).backward(torch.randn(32, 64))
            distfp8.update_scales(layer)
            debug.step()
    return report_of(folder)


@pytest.mark.parametrize(
    ("options", "when"),
    [
        ({}, "at step 7"),
        ({"sizes": []}, "at step 7"),
        ({"fp8": FP8[:3]}, "at step 7"),
        ({"freq": 5}, "between steps 5 and 9"),
    ],
)
def test_a_spike_is_named_with_its_cure(tmp_path, options, when):
    report = spiked(tmp_path, DelayedScaling(warm_start=True), **options)
    assert f"A spike {when} set the delayed scale of 0 activation" in report
    assert "distfp8.reset_scales(model)" in report


@pytest.mark.parametrize(("recipe", "size"), [(Float8CurrentScaling(), 1e6), (DelayedScaling(), 200)])
def test_a_spike_that_did_no_lasting_harm_is_not(tmp_path, recipe, size):
    assert "reset_scales" not in spiked(tmp_path, recipe, size)


def _replicas(folder, negates):
    layer = distfp8.Linear(32, 32, parallel_mode="column", tp_group=grid(2)[0], name="fc")
    with logging(folder):
        for step in range(4):
            if negates and step == 2 and dist.get_rank() == 3:
                layer.weight.data.neg_()
            with distfp8.autocast(recipe=Float8CurrentScaling()):
                layer(torch.randn(8, 32)).backward(torch.randn(8, 16))
            debug.step()
    return layer.weight.max().item()


def test_replicas_that_differ_stand_apart_and_shards_do_not(ranks, tmp_path):
    ranks(4).run(_replicas, tmp_path / "healthy", False)
    assert "Ranks that stand apart: none" in report_of(tmp_path / "healthy")
    assert not any("replicas" in each for each in debug.read_log(tmp_path / "healthy"))
    largest = ranks(4).run(_replicas, tmp_path, True)
    expected = f"rank 3 stands apart: max {largest[3]:.3g} against {largest[1]:.3g} on rank 1, at step 2"
    assert "The replicas of 1 weight differ" in report_of(tmp_path) and expected in report_of(tmp_path)
    assert "Ranks that stand apart: none" not in report_of(tmp_path)


@pytest.mark.parametrize(
    ("layer", "tensor", "stands_apart"),
    [("lm_head", "gradient", False), ("lm_head", "activation", True), ("fc1", "gradient", True)],
)
def test_the_shards_of_a_vocabulary_may_differ(tmp_path, layer, tensor, stands_apart):
    write_log(tmp_path, [record(0, layer, tensor, "cur_amax", 1e-3, (1, 9e-6), (0, 1e-3))])
    assert ("Ranks that stand apart: none" not in report_of(tmp_path)) == stands_apart
