"""The manual's code runs, its links lead somewhere, and its reference lists what is public."""

import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from distfp8.debug import read_log
from marks import needs_megatron
from ranks import RankPool

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SAMPLES = {
    name: samples
    for name, page in PAGES.items()
    if (samples := re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(), re.DOTALL))
}


def test_the_readme(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    code = "\n".join(SAMPLES["README"])
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], cwd=tmp_path, check=True)
    logged = {(record["step"], record["layer"]) for record in read_log(tmp_path / "runs" / "example")}
    assert logged == {(step, layer) for step in (0, 10) for layer in ("fc1", "fc2")}


def _run(name, folder):
    os.chdir(folder)
    scope = {"__name__": "manual"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="distfp8|manual")
        for code in SAMPLES[name]:
            exec(compile(code, f"{name}.md", "exec"), scope)
    return scope


def _run_on_a_rank(name, folder):
    _run(name, folder)


@pytest.fixture(scope="module")
def own_ranks():
    """Samples register features and patch torch, which other tests must not see."""
    pool = RankPool(2)
    yield pool
    pool.close()


@pytest.mark.parametrize(
    "name",
    [
        *sorted(SAMPLES.keys() - {"README", "cuda-graphs", "megatron"}),
        pytest.param("megatron", marks=needs_megatron),
    ],
)
def test_a_page(own_ranks, name, tmp_path):
    own_ranks.run(_run_on_a_rank, name, tmp_path)


@pytest.mark.gpu
def test_the_cuda_graph_page():
    scope = _run("cuda-graphs", ".")
    assert scope["optimizer"].state[scope["model"].weight]["step"] == 11
    assert torch.isfinite(scope["model"].weight).all()


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links():
    broken = []
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert [name for name in PAGES if f"{name}.md" not in PAGES["README"].read_text()] == ["README"]


@pytest.mark.parametrize(
    "module", ["distfp8", "distfp8.recipe", "distfp8.debug", "distfp8.ops", "distfp8.megatron"]
)
def test_the_reference_lists_exactly_what_is_public(module):
    section = PAGES["api"].read_text().split(f"\n## `{module}`\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)", cell)}
    source = ROOT / (module.replace(".", "/") + ("/__init__.py" if module != "distfp8.recipe" else ".py"))
    public = re.findall(r'"(\w+)"', re.search(r"__all__ = \[(.*?)\]", source.read_text(), re.DOTALL)[1])
    assert listed == set(public)
