"""Builds the self-contained HTML page."""

import base64
import hashlib
import json
import string
import zlib
from html import escape
from importlib import resources
from typing import Any

import numpy as np

from distfp8.config_files import printable
from distfp8.debug.config.targets import TENSORS
from distfp8.debug.report import tables
from distfp8.debug.report.expert_load import OVERLOAD
from distfp8.debug.report.findings import MEASURES, Findings
from distfp8.debug.report.names import limit, parse_fp8
from distfp8.debug.report.timeline import Key


def render_page(findings: Findings, top: int, title: str) -> str:
    script, summary = _asset("page.js"), findings.summary
    layers = {layer: index for index, layer in enumerate(summary.layers)}
    return string.Template(_asset("page.html")).substitute(
        title=escape(printable(title)),
        heading=escape(tables.heading(findings)),
        mood="bad" if findings.violations or findings.non_finite or findings.unbalanced else "calm",
        verdict=escape("\n".join(tables.verdict(findings))),
        tables="\n".join(_table(table, layers) for table in tables.tables(findings, top)),
        notes=escape(" ".join(tables.notes(findings))),
        # Without "<", no name can end the script element.
        data=json.dumps(_data(findings, layers), separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files("distfp8.debug.report").joinpath(name).read_text(encoding="utf-8")


def _table(table: tables.Table, layers: dict[str, int]) -> str:
    lines = [f"<section><h2>{escape(table.title)}</h2>"]
    if not table.rows:
        return lines[0] + '<p class="dim">None.</p></section>'
    lines.append("<table><tr>" + "".join(f"<th>{escape(name)}</th>" for name in table.columns) + "</tr>")
    for row in table.rows:
        lines.append(
            f'<tr tabindex="0" class="{"bad" if row.bad else ""}" data-layer="{layers[row.layer]}" '
            f'data-stat="{escape(printable(row.stat))}">'
            + "".join(f"<td>{escape(cell)}</td>" for cell in row.cells)
            + "</tr>"
        )
    return "\n".join([*lines, "</table></section>"])


def _data(findings: Findings, layers: dict[str, int]) -> dict[str, Any]:
    timeline = findings.summary.timeline
    by_map: dict[tuple[str, str], list[Key]] = {}
    for key in sorted(timeline.rows, key=lambda key: layers[key[0]]):
        by_map.setdefault((key[2], key[1]), []).append(key)
    maps = []
    for stat, tensor in sorted(by_map, key=_menu_order):
        keys, fp8 = by_map[stat, tensor], parse_fp8(stat)
        maps.append(
            {
                "stat": printable(stat),
                "tensor": printable(tensor),
                "limit": limit(fp8.measure, tensor) if fp8 else None,
                "layers": [layers[key[0]] for key in keys],
                "cells": _pack(np.concatenate([timeline.cells(key) for key in keys])),
            }
        )
    start = None
    if findings.violations:
        earliest = findings.violations[0].log
        casts = [cast for cast in findings.violations if cast.log is earliest]
        longest = max(casts, key=lambda cast: cast.series.steps_over)
        start = {"layer": layers[earliest.layer], "stat": longest.stat.name}
    return {
        "layers": [printable(layer) for layer in layers],
        "spans": timeline.spans,
        "stepsPerColumn": timeline.steps_per_column,
        "maps": maps,
        "start": start,
        "overload": OVERLOAD,
        "experts": _experts(findings, layers),
    }


def _experts(findings: Findings, layers: dict[str, int]) -> list[dict[str, Any]]:
    return [
        {
            "layer": layers[log.layer],
            "judged": balance.is_judged,
            "indices": list(balance.loads),
            "loads": [float(f"{load:.4g}") for load in balance.loads.values()],
        }
        for log, balance in sorted(findings.balances, key=lambda pair: layers[pair[0].layer])
    ]


def _menu_order(pair: tuple[str, str]) -> tuple[Any, ...]:
    stat, tensor = pair
    fp8 = parse_fp8(stat)
    judged = MEASURES.index(fp8.measure) if fp8 and fp8.measure in MEASURES else len(MEASURES)
    position = TENSORS.index(tensor) if tensor in TENSORS else len(TENSORS)
    return bool(fp8 and not fp8.real), judged, stat, position


def _pack(cells: np.ndarray) -> str:
    """float32 rounded to 11 bits of mantissa, as its three high bytes, plane by plane: they deflate well."""
    bits = (cells.view(np.uint32) + np.uint32(0x800)) & np.uint32(0xFFFFF000)
    planes = b"".join((bits >> shift).astype(np.uint8).tobytes() for shift in (24, 16, 8))
    return base64.b64encode(zlib.compress(planes)).decode()
