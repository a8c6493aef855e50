"""Real megatron-core models on CPU ranks of their own."""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle
from distfp8 import debug
from marks import needs_megatron
from ranks import RankPool

pytestmark = needs_megatron
LAYOUTS = {
    "tp2 sp": {"tp": 2, "sp": True},
    "tp2 dp2": {"tp": 2, "shared": True},
    "tp2 pp2": {"tp": 2, "pp": 2, "sp": True},
}
SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128}
GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "activation_func": torch.nn.functional.gelu,
    "add_bias_linear": True,
    "qk_layernorm": True,
}


def _call(name, *args, **options):
    return getattr(importlib.import_module("megatron_runs"), name)(*args, **options)


@contextlib.contextmanager
def _ranks(size):
    """Calls a function of megatron_runs.py on each rank."""
    pool = RankPool(size)
    yield functools.partial(pool.run, _call)
    # Megatron's checkpoint writers would outlive their ranks.
    psutil = importlib.import_module("psutil")
    for rank in pool.processes:
        for child in psutil.Process(rank.pid).children(recursive=True):
            child.kill()
    pool.close()


@pytest.fixture(scope="module")
def run():
    with _ranks(4) as call:
        yield call


@pytest.fixture(scope="module")
def run_alone():
    with _ranks(1) as call:
        yield call


@pytest.fixture(scope="module")
def alone(run_alone):
    return functools.cache(lambda recipe: run_alone("losses", recipe=recipe)[0])


def test_importing_patches_nothing(run_alone):
    assert all(run_alone("nothing_was_patched"))


def test_distfp8_does_not_need_megatron():
    code = "import sys, distfp8; distfp8.ColumnParallelLinear(2, 2); sys.exit('megatron' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("layout", "spec", "model"),
    [
        ({}, "ours", {}),
        ({"tp": 2, "shared": True}, "ours", GPT2),
        ({"tp": 2, "shared": True, "overlap": False}, "unfused", {}),
        ({"tp": 2, "pp": 2, "tied": True}, "ours", {}),
    ],
    ids=["one rank", "tp2 dp2 gpt2", "tp2 dp2 unfused", "tp2 pp2 tied"],
)
def test_without_fp8_the_losses_are_the_stock_specs(run, run_alone, layout, spec, model):
    """Each starts from what its own layers draw."""
    run = run if layout else run_alone
    ours, stock = (
        run("losses", by_name=False, spec=each, **layout, **model, **SMALL)[0] for each in (spec, "stock")
    )
    assert ours == pytest.approx(stock, abs=1e-5) and ours[2] < ours[0] - 0.1


def test_sequence_parallelism_without_fp8(run, run_alone):
    whole = run_alone("losses", spec="stock", **GPT2, **SMALL)[0]
    split = run("losses", **LAYOUTS["tp2 sp"], **GPT2, **SMALL)[0]
    assert split == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "layout"), [("delayed", "tp2 dp2"), ("delayed", "tp2 pp2"), ("mxfp8", "tp2 pp2")]
)
def test_every_layout_follows_one_rank(run, alone, recipe, layout):
    found = run("losses", recipe=recipe, **LAYOUTS[layout])[0]
    # Another order of summation moves a few values across an FP8 rounding boundary.
    assert found == pytest.approx(alone(recipe), abs=5e-4) and alone(recipe) != pytest.approx(
        alone("none"), abs=1e-3
    )


def test_the_example_on_one_real_rank(alone):
    script = Path(__file__).parents[2] / "examples" / "megatron_gpt.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    output = subprocess.check_output(
        [*launch, script, "--steps", "3", "--recipe", "delayed"], env=environment
    )
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["step"] for record in records] == [0, 1, 2]
    assert [record["loss"] for record in records] == pytest.approx(alone("delayed"), abs=5e-4)


@pytest.mark.parametrize(
    ("recipe", "name", "settings"),
    [
        ("delayed", None, {"fp8": "e4m3", "fp8_margin": 1, "fp8_amax_history_len": 2}),
        ("tensorwise", "current", {"fp8_wgrad": False}),
        ("blockwise", "blockwise", {"fp8": "e4m3"}),
        ("mxfp8", "mxfp8", {"fp8": "e4m3"}),
    ],
    ids=["delayed", "no fp8 wgrad", "blockwise", "mxfp8"],
)
def test_the_config_makes_the_recipe(run_alone, recipe, name, settings):
    run_alone("follows_the_oracle", recipe, name, **settings)


def test_refusals(run_alone):
    run_alone("refusals")


def test_sequence_parallelism_gathers_bytes(run):
    assert run("gathers_bytes")[0] == [torch.uint8] * 3


FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["mlp", "core_attn"]}


def test_a_model_that_was_dropped_in_mid_pass_leaves_no_trace(run):
    options = {"tp": 2, "sp": True, "recipe": "delayed", "fp8_amax_history_len": 37, **SMALL}
    assert run("losses_after_an_abandoned_pass", **options) == run("losses", **options)


def test_recompute_changes_no_bit(run):
    options = (
        LAYOUTS["tp2 pp2"] | SMALL | {"recipe": "delayed", "hidden_dropout": 0.1, "attention_dropout": 0.1}
    )
    plain, full, selective = (run("losses", **options, **recompute)[0] for recompute in ({}, FULL, SELECTIVE))
    assert plain == full == selective


def test_a_recomputed_multi_token_prediction_layer_trains(run_alone):
    (plain, names), (full, _) = (
        run_alone("multi_token_prediction", **recompute)[0] for recompute in ({}, FULL)
    )
    for ours, theirs in zip(full, plain, strict=True):
        oracle.assert_close(ours, theirs)
    assert names[:2] == ["mtp.layers.0.eh_proj", "mtp.layers.0.self_attention.linear_proj"]


@pytest.mark.parametrize("recompute", [{}, FULL], ids=["plain", "recomputed"])
def test_one_cast_a_step_and_one_update_a_pass(run, recompute):
    assert run("counts", 2, 2, **SMALL, **recompute) == [({1}, 2 * 4)] * 4


def test_first_and_last_layers_stay_in_high_precision(run):
    assert run("layers_in_fp8") == [{"1"}, {"1"}, set(), set()]


def test_one_log_holds_every_stage(run, tmp_path):
    run("logged", tmp_path)
    parts = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
    logged = [(record["layer"], record["tensor"]) for record in debug.read_log(tmp_path)]
    names = [f"decoder.layers.{number}.{part}" for number in (1, 2, 3) for part in parts]
    assert sorted(logged) == sorted((name, tensor) for name in names for tensor in ("weight", "gradient"))


def test_scales_under_1f1b_are_those_of_one_stage(run):
    stages, whole = (run("scales_after_a_step", 2, pp, False, **SMALL) for pp in (2, 1))
    whole = whole[0]
    assert (stages[0] | stages[2]).keys() == whole.keys()
    for name, found in (stages[0] | stages[2]).items():
        assert torch.equal(found, whole[name]), name


@pytest.mark.parametrize("tp_only", [False, True])
def test_the_amax_group(run, tp_only):
    found = [
        next(iter(rank.values()))
        for rank in run("scales_after_a_step", 2, 1, True, tp_only_amax_red=tp_only, **SMALL)
    ]
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2]) != tp_only


def test_checkpoints_reshard_and_cross_between_the_specs(run, tmp_path):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    saved = run("save", ours, True, tp=2, sp=True, recipe="delayed", **SMALL)[0]
    loaded = run("load", ours, tp=2, pp=2, recipe="delayed", spec="unfused", **SMALL)
    for name, found in (loaded[0][1] | loaded[2][1]).items():
        assert torch.equal(found, saved[1].pop(name))
    assert not saved[1] and loaded[0][0] == pytest.approx(saved[0], abs=1e-5)
    assert run("load", ours, tp=4, spec="stock", **SMALL)[0][0] == pytest.approx(saved[0], abs=1e-5)
    saved = run("save", stock, False, tp=4, spec="stock", **GPT2, **SMALL)[0]
    loaded = run("load", stock, tp=2, pp=2, sp=True, recipe="delayed", **GPT2, **SMALL)[0]
    assert loaded == (pytest.approx(saved[0], abs=1e-5), {})


def test_a_layer_spec_builds_what_the_config_asks_for_or_refuses(run_alone):
    run_alone("layer_spec_meets_its_config")


@pytest.mark.parametrize(("sp", "recipe"), [(False, "none"), (True, "none"), (True, "current")])
def test_shared_experts_that_overlap(run, sp, recipe):
    for results in run("shared_experts", sp, recipe):
        for ours, without_overlap, stock in zip(*results, strict=True):
            oracle.assert_close(ours, without_overlap)
            oracle.assert_close(ours, stock, 1e-5 if recipe == "none" else 0.2)
