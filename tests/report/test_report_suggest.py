"""Suggested configs: which remedy is chosen, and that real layers accept it and gain from it."""

import math
import re
from pathlib import Path

import pytest
import torch
import yaml

import distfp8
from distfp8 import debug, recipe
from distfp8.debug.report.tables import EXAMPLE_CONFIG
from distfp8.debug.sections import load_config
from report_logs import healthy, record, run_report, write_log

WHAT_IF = "fp8_current_scaling_underflows%"


def suggest(folder):
    assert run_report(folder, "--suggest", folder / "fix.yaml") == 0
    load_config(folder / "fix.yaml")
    return yaml.safe_load((folder / "fix.yaml").read_text())


def changes_in(config):
    """(layer, gemm) for high precision, and (layer, gemm, tensor) for current scaling."""
    changes = set()
    for section in config.values():
        features = section["transformer_engine"]
        for layer in section["layers"].get("exact_layer_names", []):
            changes |= {(layer, gemm) for gemm in features.get("DisableFP8GEMM", {}).get("gemms", [])}
            for entry in features.get("PerTensorScaling", {}).get("gemms_struct", []):
                changes |= {(layer, entry["gemm"], tensor) for tensor in entry["tensors"]}
    return changes


EXACT = {("a", "fprop"), ("a", "wgrad")}
CURRENT = {("a", "fprop", "activation"), ("a", "wgrad", "activation")}


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ({}, set()),
        ({"overflows%": 3.0}, CURRENT),
        ({"overflows%": 0.01, "mse": 0.5}, CURRENT),
        ({"underflows%": 40.0, WHAT_IF: 0.1}, CURRENT),
        ({"mse": 0.5, "fp8_current_scaling_mse": 0.0007}, CURRENT),
        ({"underflows%": 40.0}, EXACT),
        ({"underflows%": 6.0, WHAT_IF: 4.0}, EXACT),
        ({"overflows%": 3.0, WHAT_IF: 40.0}, EXACT),
        ({"overflows%": 3.0, "underflows%": 40.0}, EXACT),
        ({"overflows%": 3.0, "mse": math.nan}, EXACT),
        ({"underflows%_columnwise": 40.0}, {("a", "wgrad")}),
        ({"underflows%": 40.0, "underflows%_columnwise": 0.0}, {("a", "fprop")}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_the_choice_of_remedy(tmp_path, stats, expected):
    config = suggest(write_log(tmp_path, healthy(changes={(None, "a", "activation"): stats})))
    assert changes_in(config) == expected
    assert ("changes nothing" in (tmp_path / "fix.yaml").read_text()) == (not expected)


def test_high_precision_wins_a_shared_gemm(tmp_path):
    changes = {(2, "a", "activation"): {"underflows%": 40.0}, (3, "a", "gradient"): {"overflows%": 2.0}}
    config = suggest(write_log(tmp_path, healthy(changes=changes)))
    assert changes_in(config) == EXACT | {("a", "dgrad", "gradient")}
    assert "# gradient: overflows% above 0.1 at 1 of 5 steps" in (tmp_path / "fix.yaml").read_text()


def test_names_that_look_like_yaml_load(tmp_path):
    names = ["3e-4", "yes", "a: b\nc # d", "é😀"]
    changes = {(None, name, "weight"): {"underflows%": 40.0} for name in names}
    assert {
        change[0] for change in changes_in(suggest(write_log(tmp_path, healthy(names, changes=changes))))
    } == set(names)


def train(log_dir, config, fp8_recipe, size_at):
    """The relative error of the last step's output."""
    torch.manual_seed(0)
    debug.initialize(config_file=config, log_dir=log_dir)
    try:
        layer = distfp8.Linear(32, 32, bias=False, name="a")
        with torch.no_grad():
            layer.weight[:, 0] = 0
        for step in range(7):
            x = (torch.randn(64, 32) * size_at(step)).requires_grad_()
            with distfp8.autocast(recipe=fp8_recipe):
                y = layer(x)
            y.backward(torch.randn_like(y) * 1e-9)
            debug.step()
    finally:
        debug.end_debug()
    exact = x @ layer.weight.T
    return ((y - exact).norm() / exact.norm()).item()


def logging(freq=1):
    common = {"enabled": True, "tensors": ["activation", "weight", "gradient"], "freq": freq}
    blockwise = {"max_blockwise_dynamic_range": {"block_size": 16, "dims": 2}}
    features = {
        "LogTensorStats": common | {"stats": ["mean", "std", blockwise]},
        "LogFp8TensorStats": common | {"stats": ["underflows%", "overflows%", "mse", WHAT_IF]},
    }
    return {"log": {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": features}}


def outlier_column(step):
    return torch.tensor([1e6] + [1.0] * 31)


@pytest.mark.parametrize(
    ("fp8_recipe", "size_at", "expected"),
    [
        (recipe.DelayedScaling(margin=1), lambda step: 10.0**step, CURRENT),
        (recipe.DelayedScaling(margin=1), lambda step: 10.0**-step, CURRENT),
        (recipe.DelayedScaling(margin=1), outlier_column, EXACT),
        (recipe.Float8CurrentScaling(), outlier_column, EXACT),
        (recipe.MixedScaling(activation=1e4), lambda step: 1.0, CURRENT),
    ],
    ids=["growing", "shrinking", "outlier, delayed", "outlier, current", "static"],
)
def test_a_suggestion_runs_and_lowers_the_error(tmp_path, fp8_recipe, size_at, expected):
    before = train(tmp_path, logging(), fp8_recipe, size_at)
    assert changes_in(suggest(tmp_path)) == expected
    after = train(tmp_path / "after", tmp_path / "fix.yaml", fp8_recipe, size_at)
    assert after < 0.05 and before > 0.5
    assert changes_in(suggest(tmp_path / "after")) == set()


def test_one_tensors_overflows_say_nothing_of_anothers_scale(tmp_path):
    # An inf counts as an overflow under any scale.
    changes = {
        (2, "a", "weight"): {"overflows%": 2.0},
        (3, "a", "gradient"): {"overflows%": 2.0, "mse": math.nan},
    }
    config = suggest(write_log(tmp_path, healthy(changes=changes)))
    assert changes_in(config) == {("a", "dgrad"), ("a", "wgrad"), ("a", "fprop", "weight")}


def test_the_block_recipes_that_would_help_are_named(tmp_path):
    def advice(config, size_at):
        train(tmp_path, config, recipe.Float8CurrentScaling(), size_at)
        assert changes_in(suggest(tmp_path)) == EXACT
        text = (tmp_path / "fix.yaml").read_text()
        return re.findall(
            r"(\w+) would keep it in FP8 and under", text
        ), "to see whether finer scales" in text

    def outlier_row(step):
        return torch.tensor([1e6] + [1.0] * 63)[:, None]

    assert advice(logging(), outlier_row) == ([], True)
    config = logging()
    stats = config["log"]["transformer_engine"]["LogFp8TensorStats"]["stats"]
    stats += [f"{prefix}_underflows%" for prefix in ("fp8_rowwise_scaling", "mxfp8")]
    assert advice(config, outlier_row) == (["Float8RowwiseScaling", "MXFP8BlockScaling"], False)
    assert "its other copy is not logged" in (tmp_path / "fix.yaml").read_text()
    assert advice(config, outlier_column) == ([], False)
    # In wgrad the outlier row shares a scale with all the others.
    stats.append("fp8_rowwise_scaling_underflows%_columnwise")
    assert advice(config, outlier_row) == (["MXFP8BlockScaling"], False)


def test_a_healthy_run_repeats_exactly_under_its_suggestion(tmp_path):
    settings = recipe.DelayedScaling(margin=1), lambda step: 1.0
    train(tmp_path, logging(freq=2), *settings)
    assert changes_in(suggest(tmp_path)) == set()
    train(tmp_path / "after", tmp_path / "fix.yaml", *settings)
    assert sorted(map(str, debug.read_log(tmp_path / "after"))) == sorted(map(str, debug.read_log(tmp_path)))


def test_the_config_offered_for_a_log_without_fp8_statistics_gives_them(tmp_path):
    suggest(write_log(tmp_path, [record(0, "a", "activation", "std", 1.0)]))
    train(tmp_path / "after", tmp_path / "fix.yaml", recipe.DelayedScaling(), outlier_column)
    assert changes_in(suggest(tmp_path / "after")) == EXACT


def test_the_manual_shows_the_config_that_the_report_offers():
    assert EXAMPLE_CONFIG in (Path(__file__).parents[2] / "docs" / "report.md").read_text()
