"""Runs numba-cuda's own tests in `softwarp.simulator`, or with `--stock` in Numba's. Other arguments go to pytest.

docs/simulator.md has the command and the result.
"""

import argparse
import os
import sys
from importlib.metadata import distribution

import pytest

from softwarp import simulator

# Those tests do not use this project's pytest settings, and nothing is written to their directory.
OPTIONS = f"-c {os.devnull} --rootdir=. -p no:cacheprovider --import-mode=importlib --timeout=120".split()
# These require a simulator to reject `alignment`, which a GPU accepts.
ALIGNMENT_REJECTION_TESTS = "cudapy/test_array_alignment.py::TestCudasimUnsupportedAlignment"


class Conftest:
    """Replaces numba-cuda's conftest.py, which its wheel omits."""

    @pytest.fixture
    def initialize_from_pytest_config(self, request):
        request.cls._dump_failed_filechecks = False


class EnableInSubprocesses:
    @pytest.fixture(autouse=True)
    def _enable_simulator(self, request, monkeypatch):
        """Enable the simulator in the subprocesses that the tests of `print` start."""
        if run_code := getattr(request.instance, "run_code", None):
            prologue = "import softwarp.simulator; softwarp.simulator.enable()\n"
            monkeypatch.setattr(request.instance, "run_code", lambda code: run_code(prologue + code))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true")
    options, arguments = parser.parse_known_args()
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    plugins = [Conftest()]
    if not options.stock:
        simulator.enable()
        plugins.append(EnableInSubprocesses())
        arguments += ["--deselect", ALIGNMENT_REJECTION_TESTS]
    os.chdir(distribution("numba-cuda").locate_file("numba_cuda/numba/cuda/tests"))
    sys.path.append(os.getcwd())  # for tests that spawn a process
    sys.exit(pytest.main([*OPTIONS, *arguments], plugins=plugins))
