"""Configs, and every statistic from its definition on one whole tensor."""

import contextlib

import pytest
import torch

import oracle
from distfp8 import debug

TENSORS = ["activation", "weight", "gradient", "output", "dgrad", "wgrad"]
STATS = [
    "min",
    "max",
    "mean",
    "std",
    "l1_norm",
    "l2_norm",
    "cur_amax",
    "dynamic_range",
    "nan_count",
    "inf_count",
]
FP8_STATS = ["underflows%", "overflows%", "scale_inv_min", "scale_inv_max", "mse"]


def section(layers=None, **features):
    enabled = {name: {"enabled": True, **settings} for name, settings in features.items()}
    return {"enabled": True, "layers": layers or {"layer_types": ["all"]}, "transformer_engine": enabled}


@contextlib.contextmanager
def debugging(log_dir, *sections, options=None, **features):
    sections = [*sections, section(**features)] if features else sections
    debug.initialize({f"s{i}": s for i, s in enumerate(sections)}, log_dir=log_dir, **options or {})
    try:
        yield
    finally:
        debug.end_debug()


def logged(log_dir):
    """{(step, layer, tensor, stat): record}. No key may stand twice."""
    records = debug.read_log(log_dir)
    by_key = {(r["step"], r["layer"], r["tensor"], r["stat"]): r for r in records}
    assert len(by_key) == len(records)
    return by_key


def statistics(*parts):
    x = torch.cat([part.detach().double().cpu().flatten() for part in parts])
    size = x.abs()
    values = {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": x.std(),
        "l1_norm": size.sum(),
        "l2_norm": x.square().sum().sqrt(),
        "cur_amax": size.max(),
        "dynamic_range": size.max().log2() - size[size != 0].min().log2() if size.any() else 0,
        "nan_count": x.isnan().sum(),
        "inf_count": x.isinf().sum(),
    }
    return {name: float(value) for name, value in values.items()}


def fp8_statistics(dtype, *casts):
    """Each cast is (tensor, scale)."""
    x = torch.cat([x.detach().double().cpu().flatten() for x, _ in casts])
    rounded = torch.cat([oracle.round_trip(x, scale, dtype).flatten() for x, scale in casts])
    clipped = sum(
        (x.double().abs() * float(scale) > oracle.limit(dtype) * (1 + 1e-6)).sum() for x, scale in casts
    )
    return {
        "underflows%": 100 * float(x.count_nonzero() - rounded.count_nonzero()) / len(x),
        "overflows%": 100 * float(clipped) / len(x),
        "scale_inv_min": min(1 / float(scale) for _, scale in casts),
        "scale_inv_max": max(1 / float(scale) for _, scale in casts),
        "mse": float((x - rounded).square().mean()),
    }


def block_range(x, rows, cols):
    blocks = [block for band in x.reshape(-1, x.shape[-1]).split(rows) for block in band.split(cols, 1)]
    return max(statistics(block)["dynamic_range"] for block in blocks)


def assert_logged(log, where, expected, prefix="", suffix=""):
    for stat, value in expected.items():
        actual = log[(*where, f"{prefix}{stat}{suffix}")]["value"]
        assert actual == pytest.approx(value, rel=1e-5, abs=0, nan_ok=True), (where, stat)
