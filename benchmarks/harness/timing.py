"""The package's timing and tables, from this checkout: benchmarks run with nothing installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [str(ROOT), str(ROOT / "kernels")]
sys.path[:0] = SOURCES

from distfp8.bench.tables import Row, cell, machine, table  # noqa: E402
from distfp8.bench.timing import peak_megabytes, race  # noqa: E402

__all__ = ["ROOT", "SOURCES", "Row", "cell", "machine", "peak_megabytes", "race", "table"]
