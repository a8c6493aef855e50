"""Writes the suggested debug config. It is written as text because its comments carry the evidence."""

import math
import re

import yaml

from distfp8.config_files import printable
from distfp8.debug.config.targets import TENSORS
from distfp8.debug.report import tables
from distfp8.debug.report.findings import Findings
from distfp8.debug.report.names import GEMMS_OF, parse_fp8
from distfp8.debug.report.remedies import Remedy, remedies
from distfp8.debug.report.summary import TensorLog
from distfp8.debug.stats.stat_names import ORDINARY
from distfp8.quantization.plan import GEMM_TENSORS

_BLOCKWISE = re.compile(r"max_blockwise_dynamic_range_block_size_(\d+)_dims_([12])(_max_over_orientations)?")


def suggested_config(findings: Findings) -> str:
    fixes = remedies(findings)
    blocks = [[_comment(line) for line in _preamble(findings, bool(fixes))]]
    blocks += [_fix(f"fix_{index}", remedy) for index, remedy in enumerate(fixes, 1)]
    blocks += _logging(findings, {remedy.layer: remedy.high_precision for remedy in fixes})
    if not findings.judged:
        blocks.append([_comment("What a suggestion needs."), tables.EXAMPLE_CONFIG])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _preamble(findings: Findings, changes: bool) -> list[str]:
    lines = [f"Suggested by distfp8 report, from {tables.heading(findings)}."]
    if changes:
        lines.append("The earliest offender is first. Later ones may only be its effects.")
    elif findings.judged:
        lines.append("No FP8 operand is over a limit, so this config changes nothing.")
    else:
        lines.append("The log has no FP8 statistics to judge by, so this config changes nothing.")
    if findings.non_finite:
        lines.append(f"{tables.verdict(findings)[0]} Nothing here addresses that.")
    lines.append("If the logged run changed any precision itself, copy those sections here.")
    return lines


def _comment(text: str) -> str:
    return "# " + printable(text).encode("ascii", "backslashreplace").decode()


def _quoted(name: str) -> str:
    """Always in quotes and in ASCII, so that no reader takes a name for a number or for YAML."""
    return yaml.safe_dump(name, default_style='"', width=math.inf).strip()


def _section(name: str, layers: list[str], features: list[str]) -> list[str]:
    names = [f"      - {_quoted(layer)}" for layer in layers]
    head = [f"{name}:", "  enabled: true", "  layers:", "    exact_layer_names:", *names]
    return [*head, "  transformer_engine:", *(f"    {line}" for line in features)]


def _feature(name: str, key: str, entries: list[str]) -> list[str]:
    if not entries:
        return []
    return [f"{name}:", "  enabled: true", f"  {key}:", *(f"    - {entry}" for entry in entries)]


def _fix(name: str, remedy: Remedy) -> list[str]:
    slots = []
    for gemm in GEMM_TENSORS:
        if tensors := [tensor for tensor in GEMMS_OF if (gemm, tensor) in remedy.current_scaling]:
            slots.append(f"{{gemm: {gemm}, tensors: [{', '.join(tensors)}]}}")
    disabled = [gemm for gemm in GEMM_TENSORS if gemm in remedy.high_precision]
    features = _feature("DisableFP8GEMM", "gemms", disabled)
    features += _feature("PerTensorScaling", "gemms_struct", slots)
    return [*map(_comment, remedy.evidence), *_section(name, [remedy.layer], features)]


def _logging(findings: Findings, high_precision: dict[str, set[str]]) -> list[list[str]]:
    """Sections that log what the log holds, one for each set of layers that were logged alike."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for layer in findings.summary.layers:
        logs = [log for tensor in TENSORS if (log := findings.summary.tensors.get((layer, tensor)))]
        exact = high_precision.get(layer, set())
        ordinary = [_entry(log, _ordinary_stats(log)) for log in logs]
        fp8 = [_entry(log, _fp8_stats(log, exact)) for log in logs if log.tensor in GEMMS_OF]
        features = _feature("LogTensorStats", "tensors_struct", list(filter(None, ordinary)))
        features += _feature("LogFp8TensorStats", "tensors_struct", list(filter(None, fp8)))
        if features:
            alike.setdefault(tuple(features), []).append(layer)
    why = _comment("The same statistics as before, to compare. A tensor in high precision has no FP8 ones.")
    return [
        [why, *_section(f"log_{index}", layers, list(features))]
        for index, (features, layers) in enumerate(alike.items(), 1)
    ]


def _ordinary_stats(log: TensorLog) -> dict[str, int]:
    stats = {}
    for stat, freq in log.freq.items():
        if stat in ORDINARY:
            stats[stat] = freq
        elif match := _BLOCKWISE.fullmatch(stat):
            stats[f"{{max_blockwise_dynamic_range: {{block_size: {match[1]}, dims: {match[2]}}}}}"] = freq
    return stats


def _fp8_stats(log: TensorLog, high_precision: set[str]) -> dict[str, int]:
    if high_precision.issuperset(GEMMS_OF[log.tensor]):
        return {}
    return {stat: freq for stat, freq in log.freq.items() if parse_fp8(stat)}


def _entry(log: TensorLog, stats: dict[str, int]) -> str:
    if not stats:
        return ""
    return f"{{tensor: {log.tensor}, freq: {math.gcd(*stats.values()) or 1}, stats: [{', '.join(stats)}]}}"
