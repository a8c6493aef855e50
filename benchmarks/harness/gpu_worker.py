"""One process of gpu_check.py: runs benchmarks, and keeps each one's rows in FOLDER/<name>.json."""

import argparse
import dataclasses
import importlib.util
import json
import logging
import math
import os
from pathlib import Path

from distfp8.bench import timing
from distfp8.bench.tables import Row


def _measure(name: str, file: Path, device: str, toy: bool) -> None:
    earlier = json.loads(file.read_text()) if file.exists() else {"errors": {}, "fatal": []}
    failures = timing.Failures(earlier["errors"], earlier["fatal"])
    rows: list[Row] = []
    # One that also runs by itself lies with the scripts.
    module = f"gpu.{name}" if importlib.util.find_spec(f"gpu.{name}") else name

    def save() -> None:
        # The process may be killed at any moment.
        file.with_suffix(".new").write_text(json.dumps({"rows": rows, **dataclasses.asdict(failures)}))
        file.with_suffix(".new").replace(file)

    try:
        with timing.recording(failures):
            for row in importlib.import_module(module).measure(device, toy):
                rows.append(
                    {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in row.items()}
                )
                save()
    finally:
        save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    os.environ["DISTFP8_BACKEND"] = "triton"
    logging.basicConfig()
    timing.log.setLevel(logging.INFO)
    timing.rehearsing = options.rehearse
    if options.rehearse:
        import torch._inductor.config

        # A baseline must not keep the launch settings that won on a crowded GPU.
        torch._inductor.config.autotune_local_cache = False
    for name in options.names:
        _measure(name, options.folder / f"{name}.json", "cpu" if options.toy else "cuda", options.toy)


if __name__ == "__main__":
    main()
