"""`torch.export`. The oracle is the live model's evaluation."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
from distfp8 import ops
from distfp8.recipe import DelayedScaling
from recipes import MAIN
from tool_models import assert_same, mlp, state_of, train_step

pytestmark = pytest.mark.filterwarnings("ignore:an exported program")


def trained(recipe, model=None):
    model = distfp8.convert(model or mlp(), recipe)
    for _ in range(2):
        train_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return model


def check(model, example, **options):
    before, x = state_of(model), 3 * torch.randn_like(example)
    program = torch.export.export(model, (example,), **options)
    with torch.no_grad():
        expected = model(x)
        assert torch.equal(program.module()(x), expected)
    assert torch.equal(program.module()(x.requires_grad_()), expected)
    assert_same(model.state_dict(), before)
    return program


@pytest.mark.parametrize(("name", "gradients"), [*((name, True) for name in MAIN), ("delayed", False)])
def test_a_program_evaluates_and_leaves_the_model_alone(name, gradients):
    model = trained(MAIN[name][0], nn.Linear(64, 64))
    with torch.set_grad_enabled(gradients):
        program = check(model, torch.randn(8, 64))
    if name == "mxfp8" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot save a program with E8M0 tensors")
    torch.export.save(program, file := io.BytesIO())
    x = torch.randn(8, 64)
    assert torch.equal(torch.export.load(file).module()(x), model(x))


@pytest.mark.parametrize("name", MAIN)
def test_any_number_of_tokens(name):
    model, x = trained(MAIN[name][0], nn.Linear(64, 64)), torch.randn(301, 64)
    program = check(model, torch.randn(8, 64), dynamic_shapes=({0: torch.export.Dim("tokens")},))
    assert torch.equal(program.module()(x), model(x))


def test_it_runs_without_distfp8(tmp_path):
    model, x = trained(DelayedScaling()), 3 * torch.randn(8, 64)
    program = check(model, x)
    torch.export.save(program.run_decompositions(), tmp_path / "program.pt2")
    torch.save((x, model(x)), tmp_path / "expected.pt")
    script = """
import sys, torch
x, y = torch.load("expected.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(x), y)
assert "distfp8" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_its_scales_stay_when_the_model_trains_on():
    model, x = trained(DelayedScaling()), torch.randn(8, 64)
    program = torch.export.export(model, (x,)).module()
    before = program(x)
    train_step(model, size=100.0)
    assert torch.equal(program(x), before)


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_model_that_has_never_run(warm_start):
    model = distfp8.convert(mlp(), DelayedScaling(warm_start=warm_start))
    twin, before, x = copy.deepcopy(model), state_of(model), torch.randn(8, 64)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), twin(x))
    assert_same(model.state_dict(), before)


def test_weights_that_have_changed_since_training():
    model = trained(DelayedScaling())
    with torch.no_grad():
        model[0].weight.mul_(8)
    check(model, torch.randn(8, 64))


def test_our_modules_inside_autocast():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = distfp8.TransformerLayer(64, 32, 2, activation="swiglu").eval()
            self.ops = ops.Sequential(ops.RMSNorm(64), ops.Quantize(), ops.Linear(64, 64))
            self.angles = distfp8.RotaryPositionEmbedding(32)(32)

        def forward(self, x):
            with distfp8.autocast():
                return self.ops(self.layer(x[:, None], rotary_pos_emb=self.angles)[:, 0])

    check(trained(DelayedScaling(), Model()), torch.randn(32, 64))


def test_the_triton_back_end_exports_torchs_operators(triton_backend, monkeypatch):
    model, x = trained(DelayedScaling(), nn.Linear(64, 64)), torch.randn(8, 64)
    program = torch.export.export(model, (x,))
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    assert torch.equal(program.module()(x), model(x))


def test_what_cannot_be_exported_is_named():
    model, x = trained(DelayedScaling()), torch.randn(8, 64)
    with pytest.warns(UserWarning, match="no gradient flows"):
        torch.export.export(model, (x,))
    with pytest.raises(Exception, match="strict=False"):
        torch.export.export(model, (x,), strict=True)


def _export_a_shard():
    layer = distfp8.Linear(64, 64, parallel_mode="row", tp_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="is sharded"):
        torch.export.export(layer, (torch.randn(8, 32),))


def test_a_shard_is_refused(ranks):
    ranks(2).run(_export_a_shard)
