import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from distfp8.debug import read_log

ROOT = Path(__file__).parents[1]


def test_the_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], cwd=tmp_path, check=True)
    logged = {(record["step"], record["layer"]) for record in read_log(tmp_path / "runs" / "example")}
    assert logged == {(step, layer) for step in (0, 10) for layer in ("fc1", "fc2")}


@pytest.mark.parametrize("page", ["convert", "modules"])
def test_a_pages_first_sample_runs(page):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)[1], {})
