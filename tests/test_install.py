"""The wheel, and its commands in an environment that has neither this checkout, nor pytest, nor triton."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"distfp8": ROOT / "distfp8", "distfp8_kernels": ROOT / "kernels" / "distfp8_kernels"}
INSTALLED = [Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # In a copy, because setuptools leaves folders behind and would pack their stale files next time.
    source = tmp_path_factory.mktemp("build") / "source"
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "venv")
    shutil.copytree(ROOT, source, ignore=skipped, symlinks=True)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.parent.glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_adds_two_packages_with_all_of_their_files(wheel):
    sources = {
        f"{name}/{path.relative_to(folder)}"
        for name, folder in PACKAGES.items()
        for path in folder.rglob("[!.]*")
        if path.is_file() and path.suffix != ".pyc" and "__pycache__" not in path.parts
    }
    (entry_points,) = (name for name in wheel.namelist() if name.endswith(".dist-info/entry_points.txt"))
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
    assert {"distfp8/py.typed", "distfp8_kernels/py.typed", "distfp8/debug/report/page.js"} <= sources
    assert b"distfp8 = distfp8.cli:main" in wheel.read(entry_points)


class Environment:
    """A new venv with the wheel, and links to the packages here in place of downloads."""

    def __init__(self, folder, wheel, without):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        wheel.extractall(site)
        left_out = ("distfp8", "__editable__", "pytest", "_pytest", "__pycache__", *without)
        for path in (path for installed in INSTALLED for path in installed.glob("*")):
            if not (path.name.startswith(left_out) or path.suffix == ".pth" or (site / path.name).exists()):
                (site / path.name).symlink_to(path)

    def distfp8(self, *words):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "TRITON_", "DISTFP8_"))}
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests/startup")}
        command = [self.python, "-m", "distfp8", *words]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def test_the_cpu_path_needs_no_triton(wheel, tmp_path):
    installed = Environment(tmp_path / "mon dossier à moi", wheel, without=["triton"])
    run = ["parallel.tp=2", "train.steps=2", "train.seq_len=16", "model.num_layers=1", "out_dir=été 1"]
    installed.distfp8("train", "--nproc", "2", *run)
    assert "1 logged step" in installed.distfp8("report", "été 1", "--html")
    assert "<canvas" in (installed.folder / "été 1" / "report.html").read_text()
    assert installed.distfp8("doctor").endswith("triton is not installed, and a CPU does not need it.\n")


@pytest.mark.interpreter
def test_the_doctor_checks_the_kernels_of_the_wheel(wheel, tmp_path):
    pytest.importorskip("triton")
    output = Environment(tmp_path, wheel, without=[]).distfp8("doctor")
    assert f"in {tmp_path}/venv/" in output.splitlines()[0]
    assert "under Triton's interpreter" in output and output.endswith(" checks passed.\n")
