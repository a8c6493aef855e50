"""A process that was forked after CUDA was asked anything cannot use it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ranks

ROOT = Path(__file__).parents[1]
# As on a CUDA build, where even `is_available` starts the driver.
SPY = """
import importlib, json, sys, torch
asked = []
torch.backends.cuda.is_built = lambda: True
for name in ("is_available", "device_count", "current_device", "_lazy_init"):
    setattr(torch.cuda, name, lambda *_: asked.append(module))
for module in sys.argv[1:]:
    importlib.import_module(module)
print(json.dumps([asked, "torch._inductor.compile_fx" in sys.modules]))
"""


def test_what_fork_servers_import_asks_cuda_nothing(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from distributed import two_ranks

    (tmp_path / "asking.py").write_text("import torch; torch.cuda.is_available()")
    modules = [*ranks.SLOW_IMPORTS, *two_ranks.SLOW_IMPORTS, "distfp8", "distfp8.cli", "asking"]
    asked, has_inductor = json.loads(
        subprocess.check_output([sys.executable, "-c", SPY, *modules], cwd=tmp_path)
    )
    # Inductor asks in torch 2.11, whatever it does in this release.
    assert asked == ["asking"] and not has_inductor


def test_nothing_else_forks():
    """The trainer's ranks are programs of their own, which torchrun starts."""
    forks = re.compile(
        r"""os\.fork\(|["']fork["']|multiprocessing\.(Process|Pool)\(|ProcessPoolExecutor\(\w*\)"""
    )
    sources = [
        path for folder in ("distfp8", "kernels", "benchmarks") for path in (ROOT / folder).rglob("*.py")
    ]
    assert len(sources) > 100 and [path.name for path in sources if forks.search(path.read_text())] == []
