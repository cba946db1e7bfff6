"""Checks the installed packages, and one kernel from source to result, before qualification."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec

from softwarp_harness.benchmarking.measure import measure_case
from softwarp_harness.benchmarking.runs import SOFTWARP_NAME, Outcome
from softwarp_harness.cases import Case
from softwarp_harness.common.processes import WorkerProcess
from softwarp_harness.implementations import SOFTWARP
from softwarp_harness.qualifying.steps import Status, StepResult

_FIRST_CASE = Case("softmax", "float32", (4, 10))

# The package of each module that the tests need.
_TEST_PACKAGES = {
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "pytest_timeout": "pytest-timeout",
    "pytest_reportlog": "pytest-reportlog",
    "hypothesis": "hypothesis",
}
# The package of each optional module, and the consequence of its absence.
_OPTIONAL_PACKAGES = {
    "torch": ("torch", "softwarp.torch is not tested, and CuPy is the only peer"),
    "triton": ("triton", "torch.compile and Liger are not timed"),
    "liger_kernel": ("liger-kernel", "Liger is not timed"),
    "quack": ("quack-kernels", "quack is not timed"),
    "cut_cross_entropy": ("cut-cross-entropy", "CCE is not timed"),
    "trl": ("trl", "TRL is not timed"),
    "matplotlib": ("matplotlib", "the headline chart is not drawn"),
    "expecttest": ("expecttest", "PyTorch's checks of softwarp's operators are skipped"),
}


def require_test_packages() -> None:
    """Raise RuntimeError if a package that the tests need is not installed."""
    if missing := [package for module, package in _TEST_PACKAGES.items() if not find_spec(module)]:
        raise RuntimeError(f"the tests need packages that are not installed: run `pip install {' '.join(missing)}`")


def report_missing_packages() -> Iterator[StepResult]:
    for module, (package, consequence) in _OPTIONAL_PACKAGES.items():
        if not find_spec(module):
            yield StepResult(package, Status.MISSING, consequence)


def check_first_kernel(deadline: float) -> StepResult:
    """Compile, run and validate one kernel. Raise RuntimeError if that fails, since every later step would too."""
    with tempfile.TemporaryDirectory() as cache_directory, closing(WorkerProcess(deadline)) as process:
        try:
            outcome = process.call_function(_validate_first_case, cache_directory)
        except RuntimeError as error:
            outcome = Outcome("crashed", str(error))
    if outcome.status != "ok":
        raise RuntimeError(f"the first kernel, for {_FIRST_CASE}, failed, so no other step ran: {outcome.note}")
    return StepResult("first kernel", Status.OK, f"{_FIRST_CASE} compiled, ran and matched its reference")


def _validate_first_case(cache_directory: str) -> Outcome:
    os.environ["SOFTWARP_CACHE_DIR"] = cache_directory
    return measure_case(_FIRST_CASE, [SOFTWARP], timed=False).outcomes[SOFTWARP_NAME]
