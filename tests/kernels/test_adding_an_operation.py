"""Applies the steps of docs/adding-an-operation.md to a copy of the library."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import softwarp
from softwarp_harness.cases import OPERATIONS
from support import run_python

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/adding-an-operation.md").read_text()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Return a directory with the library and the page's files, and the PYTHONPATH that selects it."""
    directory = tmp_path_factory.mktemp("checkout")
    shutil.copytree(Path(softwarp.__file__).parent, directory / "kernels/softwarp")
    files = re.findall(r"^`([\w/.]+)`:\n\n```python\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL)
    assert len(files) == 4
    for name, text in files:
        (directory / name).write_text(text)
    paths = directory / "kernels", directory, ROOT / "tests", os.environ.get("PYTHONPATH", "")
    return directory, os.pathsep.join(map(str, paths))


@pytest.mark.gpu
def test_documented_operation_matches_reference_on_each_layout(checkout):
    code = """
import numpy as np
from support import force_layout
from try_it import compute_reference, run_kernel

def check_standardize(x):
    expected = compute_reference(x.astype(float))
    np.testing.assert_allclose(run_kernel(x), expected, atol=4e-3 if x.itemsize == 2 else 1e-5)

rng = np.random.default_rng(0)
for layout in ("shared_tile", "cluster", "split"):
    with force_layout(layout) as (width, arrange):
        check_standardize(arrange(rng.normal(5, 2, (3, width)).astype(np.float32)))
with force_layout("packed"):
    check_standardize(rng.normal(5, 2, (1, 4001)).astype(np.float16))
"""
    result = run_python(code, PYTHONPATH=checkout[1])
    assert result.returncode == 0, result.stderr


def test_documented_bench_command_reports_correct_results(checkout):
    directory, python_path = checkout
    _, *arguments = shlex.split(re.search(r"```sh\n(.*)\n```", PAGE)[1])
    command = [sys.executable, "-m", "softwarp_harness", *arguments]
    environment = os.environ | {"PYTHONPATH": python_path, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3x1001" in result.stdout
    assert "wrong" not in result.stdout


def test_harness_operations_include_every_public_function():
    assert {name for name in softwarp.__all__ if name.islower()} <= OPERATIONS.keys()
