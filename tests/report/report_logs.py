"""Writes logs with known content, and runs the report on them."""

import argparse
import json
import math

from distfp8.debug import report


def record(step, layer, tensor, stat, value, lowest=None, highest=None):
    """`lowest` and `highest` are (rank, value); by default two ranks agree."""
    (low_rank, low), (high_rank, high) = lowest or (0, value), highest or (1, value)
    return {
        "step": step,
        "layer": layer,
        "tensor": tensor,
        "stat": stat,
        "value": value,
        "lowest": {"rank": low_rank, "value": low},
        "highest": {"rank": high_rank, "value": high},
    }


HEALTHY = {"underflows%": 0.01, "overflows%": 0.0, "mse": 0.0007, "mean": 0.0, "std": 1.0, "cur_amax": 4.0}


def healthy(layers=("a", "b"), steps=range(1, 6), changes=None, stats=HEALTHY):
    """`changes` maps (step or None for all, layer, tensor) to the statistics that differ there."""
    changes = changes or {}
    for step in steps:
        for layer in layers:
            for tensor in ("activation", "weight", "gradient"):
                values = stats | changes.get((None, layer, tensor), {})
                for stat, value in (values | changes.get((step, layer, tensor), {})).items():
                    yield record(step, layer, tensor, stat, *(value if type(value) is tuple else (value,)))


def _strict(value):
    if isinstance(value, dict):
        return {key: _strict(inner) for key, inner in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_log(folder, records):
    with (folder / "stats.jsonl").open("w") as file:
        file.writelines(json.dumps(_strict(line)) + "\n" for line in records)
    return folder


def run_report(*words):
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    return report.run(parser.parse_args([str(word) for word in words]))
