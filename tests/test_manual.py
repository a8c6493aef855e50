"""The manual's code runs, its links lead somewhere, and its reference lists what is public."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import distfp8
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


def test_the_readme_and_the_quick_start(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    code = "; ".join(f"exec({''.join(SAMPLES[name])!r}, {{}})" for name in ("README", "quickstart"))
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], cwd=tmp_path, check=True)
    logged = {(record["step"], record["layer"]) for record in read_log(tmp_path / "runs" / "quickstart")}
    assert logged == {(step, layer) for step in (0, 10, 20) for layer in ("fc1", "fc2")}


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
        *sorted(SAMPLES.keys() - {"README", "quickstart", "parallel", "cuda-graphs", "megatron"}),
        pytest.param("megatron", marks=needs_megatron),
    ],
)
def test_a_page(own_ranks, name, tmp_path):
    own_ranks.run(_run_on_a_rank, name, tmp_path)


def _assert_shards_of(whole, shards, rank):
    for expected, shard in zip(whole.parameters(), shards.parameters(), strict=True):
        expected = expected.grad
        if shard.tensor_model_parallel:
            expected = expected.chunk(2, shard.partition_dim)[rank]
        # Another order of summation may move a few values to their neighbours in FP8.
        assert (shard.grad - expected).norm() < 1e-2 * expected.norm()


def _compare_the_parallel_script_with_one_rank(folder):
    steps = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: steps.append([p.grad.clone() for p in optimizer.param_groups[0]["params"]])
    ):
        script = _run("parallel", folder)
    for parameter, gradient in zip(script["model"].parameters(), steps[0], strict=True):
        parameter.grad = gradient

    torch.manual_seed(0)
    whole = torch.nn.Sequential(*(distfp8.LayerNormMLP(128, 512) for _ in range(2)))
    x = torch.randn(32, 4, 128, generator=torch.Generator().manual_seed(0))
    with distfp8.autocast(recipe=script["recipe"]):
        loss = (whole(x) - x).square().mean()
    loss.backward()
    _assert_shards_of(whole, script["model"], script["tp"].rank())

    distfp8.clip_grad_norm_(script["model"], 1e-3)
    assert torch.nn.utils.clip_grad_norm_(whole.parameters(), 1e-3) > 1e-2
    _assert_shards_of(whole, script["model"], script["tp"].rank())


def test_the_parallel_script_has_the_gradients_of_one_rank(own_ranks, tmp_path):
    own_ranks.run(_compare_the_parallel_script_with_one_rank, tmp_path)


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
    "module",
    [
        "distfp8",
        *(
            f"distfp8.{n}"
            for n in ("recipe", "optim", "debug", "ops", "megatron", "huggingface", "lightning")
        ),
    ],
)
def test_the_reference_lists_exactly_what_is_public(module):
    section = PAGES["api"].read_text().split(f"\n## `{module}`\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)", cell)}
    path = ROOT / module.replace(".", "/")
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    public = re.findall(r'"(\w+)"', re.search(r"__all__ = \[(.*?)\]", source.read_text(), re.DOTALL)[1])
    assert listed == set(public)


@pytest.mark.parametrize(
    "module", ["distfp8", "distfp8.recipe", "distfp8.optim", "distfp8.debug", "distfp8.ops"]
)
def test_the_manual_names_every_public_argument(module):
    package = importlib.import_module(module)
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES.values())))
    without_constructor = {"CheckpointError", "Float8Tensor", "Format"}
    missing = [
        f"{name}({argument})"
        for name in package.__all__
        if name not in without_constructor and callable(public := getattr(package, name))
        for argument in inspect.signature(public).parameters
        if argument not in words
    ]
    assert not missing


def test_the_reference_gives_the_real_signatures():
    for name, written in re.findall(r"`(\w+)\((.*?)\)`", PAGES["api"].read_text()):
        if name in distfp8.__all__:
            signature = inspect.signature(getattr(distfp8, name))
            plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            real = str(inspect.Signature(plain))[1:-1]
            assert real.startswith(written[:-3]) if written.endswith("...") else real == written, name
