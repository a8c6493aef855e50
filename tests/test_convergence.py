"""The convergence benchmark: its statistics, its models and its command."""

import json
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from distfp8.train.config.schema import ModelConfig
from distfp8.train.model.gpt import GPT, Sharding
from test_benchmarks import BENCHMARKS, benchmark

TOY = "device=cpu train.steps=5 eval.batches=1 model.num_layers=1 train.seq_len=8 optim.lr=0.1"


def test_quantiles_are_those_of_the_printed_tables():
    printed = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 7: 2.365, 10: 2.228, 30: 2.042, 120: 1.980}
    found = {freedom: benchmark("loss_gaps.intervals").t_quantile(freedom) for freedom in printed}
    assert found == pytest.approx(printed, abs=5e-4)


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ([0.1, 0.12, 0.14], "within"),
        ([-1.0, -1.1, -1.2], "within"),
        ([0.1, 0.2, 0.3], "unresolved"),
        ([0.2, 0.3, 0.4], "unresolved"),
        ([0.5, 0.6, 0.7], "over"),
        ([0.0], "unresolved"),
        ([0.0, math.nan], "diverged"),
    ],
)
def test_a_verdict_needs_the_whole_interval(gaps, verdict):
    baselines = [2.0 + seed for seed in range(len(gaps))]
    losses = [baseline * (1 + gap / 100) for baseline, gap in zip(baselines, gaps, strict=True)]
    found = benchmark("loss_gaps.intervals").Gap.between(losses, baselines)
    assert found.verdict == verdict
    if verdict == "over":
        assert found.interval == pytest.approx((0.3516, 0.8484), abs=1e-4)


def test_torchaos_model_is_the_trainers():
    config, ids = ModelConfig(hidden_size=32, num_heads=4, num_kv_heads=2, init_std=0.2), torch.arange(24)
    model, ids = GPT(config, 8, Sharding()), ids.view(8, 3)
    expected = model(ids, ids + 1)
    model.layers = benchmark("loss_gaps.models").plain_twins(model.layers, config)
    torch.testing.assert_close(model(ids, ids + 1), expected)


def test_each_token_gets_its_two_likeliest_experts():
    layer = benchmark("loss_gaps.models").Experts(ModelConfig(hidden_size=16, init_std=0.3), "experts")
    x, expected = torch.randn(5, 2, 16), torch.zeros(10, 16)
    for row, token in enumerate(F.rms_norm(x, (16,), eps=1e-5).flatten(0, 1)):
        for probability, expert in zip(*(layer.router @ token).softmax(0).topk(2), strict=True):
            gate, up = (layer.fc1.weight[expert] @ token).chunk(2)
            expected[row] += probability * (layer.fc2.weight[expert] @ (F.silu(gate) * up))
    torch.testing.assert_close(layer(x, None), expected.view_as(x))


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["convergence", *map(str, arguments)])
    return benchmark("convergence").main(), capsys.readouterr()


def test_every_variant_runs_and_a_second_command_keeps_those_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torchao")
    variants, common = benchmark("loss_gaps.variants"), ["--out", tmp_path, *TOY.split()]
    first = [sys.executable, BENCHMARKS / "convergence.py", *common, "--seeds", "1"]
    subprocess.run([*first, *(f"--group={name}" for name in variants.GROUPS)], check=True, timeout=600)
    runs = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*-seed0.json")}
    assert len(runs) == len(variants.VARIANTS)
    # Paired runs start alike. All differ in the end, but for those that are meant to round alike.
    first_losses = [run["losses"][0] for name, run in runs.items() if "experts" not in name]
    assert max(first_losses) - min(first_losses) < 0.03
    alike = ("torchao", "blockwise", "mxfp8")
    losses = [run["val_loss"] for name, run in runs.items() if not name.startswith(alike)]
    assert len(set(losses)) == len(losses)
    assert runs["torchao-rowwise-seed0"]["val_loss"] != runs["high-precision-seed0"]["val_loss"]

    for name, loss in (("high-precision", 2.0), ("current", 2.02)):
        (tmp_path / f"{name}-seed1.json").write_text(json.dumps(runs[f"{name}-seed0"] | {"val_loss": loss}))
    status, printed = command(monkeypatch, capsys, *common, "--seeds", 2, "--variant", "current")
    assert status == 0 and "seed " not in printed.err and "| current | 2 |" in printed.out
    results = json.loads((tmp_path / "convergence.json").read_text())["results"]
    (current,) = (result for result in results if result["variant"] == "current")
    gap = 100 * (runs["current-seed0"]["val_loss"] / runs["high-precision-seed0"]["val_loss"] - 1)
    assert current["gap_percent_by_seed"] == pytest.approx([gap, 1.0])
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")

    status, printed = command(monkeypatch, capsys, *common, "optim.beta1=0.5")
    assert status == 2 and "choose another --out" in printed.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("fp8.recipe=current", "sets fp8.recipe itself"),
        ("optim.moments=fp8", "optim.moments has no effect"),
        ("parallel.pipelined=true", "pipelined needs parallel.tp above 1"),
        ("model.qk_norm=true", "'torchao tensorwise' cannot have model.qk_norm"),
        ("data.path=missing.txt", "missing.txt"),
    ],
)
def test_bad_settings_are_refused_before_any_run(tmp_path, monkeypatch, capsys, setting, message):
    pytest.importorskip("torchao")
    status, printed = command(monkeypatch, capsys, "--out", tmp_path, "device=cpu", setting)
    assert status == 2 and message in printed.err


def test_settings_that_the_first_release_took_only_warn(tmp_path):
    unused = ["checkpoint.every=2", "eval.every=2", "log.every=1", "parallel.fsdp=true"]
    arguments = ["--out", tmp_path, "--seeds=1", "--variant=high precision", *TOY.split(), *unused]
    done = subprocess.run(
        [sys.executable, BENCHMARKS / "convergence.py", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and done.stderr.count("has no effect") == len(unused), done.stderr
    assert math.isfinite(json.loads((tmp_path / "high-precision-seed0.json").read_text())["val_loss"])
