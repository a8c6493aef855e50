"""`distfp8 bench`: its shapes, its arithmetic on known times, and what it prints."""

import math
from pathlib import Path

import pytest
import torch

import distfp8
import probes
from distfp8 import cli
from distfp8.bench import linears, sweep, trainer_layers
from distfp8.bench.roofline import bare_gemms
from distfp8.train.config.arguments import parse_config
from distfp8.train.model.gpt import GPT, Sharding

LLAMA = str(Path(__file__).parents[2] / "configs/train/llama3_8b.yaml")


def test_the_shapes_are_those_of_the_trainers_layers():
    config = parse_config([LLAMA, "parallel.tp=1", "model.num_layers=1", "train.micro_batch_size=2"])
    with torch.device("meta"):
        weights = [p.shape for p in GPT(config.model, 8, Sharding()).layers.parameters() if p.dim() == 2]
    assert list(trainer_layers.shapes_of(config).values()) == [(16384, cols, rows) for rows, cols in weights]
    split = trainer_layers.shapes_of(parse_config([LLAMA]))
    assert [shape[1:] for shape in split.values()] == [(4096, 1536), (1024, 4096), (4096, 7168), (3584, 4096)]


def test_the_ceilings_of_an_h100(monkeypatch):
    """800 TFLOP/s in bf16, 1,450 in FP8 and 3 TB/s give 1.62 under delayed scaling and 1.53 under current."""
    shapes = trainer_layers.shapes_of(parse_config([LLAMA, "parallel.tp=1", "train.micro_batch_size=2"]))
    flops = iter(2 * [2 * math.prod(shape) for shape in shapes.values()])

    def race(runs, *_):
        gemm = next(flops)
        seconds = {"bf16": 3 * gemm / 800e12, "FP8": 3 * gemm / 1200e12, "copy": 2 * 2**28 / 3e12}
        return {name: seconds.get(name.split(": ")[1].split()[0], gemm / 1450e12) for name in runs}

    monkeypatch.setattr(linears, "race", race)
    recipes = {name: linears.RECIPES[name] for name in ("delayed", "current")}
    rows = [
        row
        for row in linears.measure(shapes, recipes, "meta", linears.Effort())
        if row["layer"] == "together"
    ]
    # Reading main_grad takes another 0.29 ms, on 16.6 and 17.5.
    assert [row["roofline"] for row in rows] == pytest.approx([1.62, 1.59, 1.53, 1.51], abs=0.006)
    for row in rows:
        found = row["speed-up"], row["of roofline"], row["wgrad TFLOP/s"], row["copy GB/s"]
        assert found == pytest.approx((1.5, 1.5 / row["roofline"], 1450, 3000))


@pytest.mark.parametrize("name", linears.RECIPES)
@pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")
def test_the_bare_gemms_are_those_of_a_layer(name):
    layer = distfp8.Linear(144, 160, bias=False, params_dtype=torch.bfloat16)
    x, dy = torch.randn(130, 144).bfloat16().requires_grad_(), torch.randn(130, 160).bfloat16()
    recipe = distfp8.recipe.DelayedScaling(warm_start=True) if name == "delayed" else linears.RECIPES[name]
    with distfp8.autocast(recipe=recipe):
        y = layer(x)
    gemms = bare_gemms(recipe.plan(), x, layer.weight, dy)
    for key, expected in zip(gemms, (y, *torch.autograd.grad(y, (x, layer.weight), dy)), strict=False):
        assert torch.equal(gemms[key](), expected), key


def test_the_bare_gemms_accumulate_as_the_recipe_does(triton_backend):
    x, weight = torch.ones(16, 32).bfloat16(), torch.ones(32, 32).bfloat16()
    with probes.gemms_of((9, 0)):
        for run in bare_gemms(linears.RECIPES["rowwise"].plan(), x, weight, x).values():
            run()
    assert torch._scaled_mm.fast_accum == [True, False, False, False]


@pytest.mark.parametrize(
    ("speedups", "settings"),
    [
        ({"delayed": 1.6, "current": 1.5, "blockwise": 1.4}, "fp8.recipe=delayed"),
        ({"delayed": 1.6, "current": 1.5, "blockwise": 1.58}, "fp8.recipe=blockwise"),
        (
            {"delayed": math.nan, "rowwise, bf16 wgrad": 1.1},
            "fp8.recipe=rowwise fp8.high_precision_wgrad=true",
        ),
        ({"delayed": 1.01, "current": 0.7}, "fp8.recipe=none"),
    ],
)
def test_the_pick(speedups, settings):
    assert trainer_layers.pick(speedups) == settings and parse_config(settings.split())


def test_the_configs_own_recipe_keeps_its_settings():
    recipes = trainer_layers.recipes_of(parse_config(["fp8.recipe=current", "fp8.format=e4m3"]), "cpu")
    assert recipes["current"].fp8_format is distfp8.recipe.Format.E4M3 and "mxfp8" not in recipes


def test_a_toy_run(triton_backend, capsys):
    assert cli.main(["bench", LLAMA, "--toy", "parallel.fsdp=true"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "qkv 4096x1536" in lines[2] and "speed-up  roofline  of roofline" in lines[5]
    assert [line[:19].strip() for line in lines[6:16:2]] == list(linears.RECIPES)[:5]
    assert all(float(cell.replace(",", "")) > 0 for line in lines[6:16] for cell in line.split()[-9:])
    assert lines[-1].startswith("Pick fp8.recipe=") and lines[-1].endswith("has no main_grad.")


def test_a_contender_that_fails_is_named_and_the_others_go_on(triton_backend, monkeypatch, capsys):
    monkeypatch.setattr(linears, "RECIPES", {"delayed": linears.RECIPES["delayed"]})
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: 1 / 0)
    assert cli.main(["bench", "--toy"]) == 1
    out, err = capsys.readouterr()
    assert "delayed: FP8 did not run: ZeroDivisionError" in err and "Pick fp8.recipe=none" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench device=cpu", "--toy runs the same steps"),
        ("bench --toy model.hiden_size=64", "did you mean 'model.hidden_size'"),
        ("bench --toy parallel.tp=3", "must be a multiple of parallel.tp=3"),
        ("bench --toy fp8.recipe=current fp8.margin=1", "fp8.margin has no effect"),
        ("tune --toy --out .", "is a folder"),
        ("tune --toy --out file/tuning.json", "cannot write file/tuning.json"),
    ],
)
def test_bad_input_gets_one_line(triton_backend, monkeypatch, tmp_path, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert cli.main(words.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err and err.count("\n") == 1 and not out


def test_an_interrupted_tuning_leaves_the_old_file(triton_backend, monkeypatch, tmp_path):
    def interrupted(*_):
        yield sweep.Outcome("gemm accumulates up to", 0, "", [])
        raise KeyboardInterrupt

    monkeypatch.setattr(sweep, "sweep", interrupted)
    (tmp_path / "tuning.json").write_text("old")
    assert cli.main(["tune", "--toy", "--out", str(tmp_path / "tuning.json")]) == 130
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
