"""Validates and times softwarp's kernels and your own. Start with `check` and `bench`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softwarp_harness.benchmarking.benchmark_plan import bench
    from softwarp_harness.benchmarking.runs import Run
    from softwarp_harness.checking.findings import CheckError
    from softwarp_harness.checking.session import check
    from softwarp_harness.tracking.asv_suite import asv_benchmarks

__all__ = ["CheckError", "Run", "asv_benchmarks", "bench", "check"]

# No subpackage may be named `bench` or `check`: importing it would replace the function of that name.
_MODULE_NAMES = {
    "CheckError": "checking.findings",
    "Run": "benchmarking.runs",
    "asv_benchmarks": "tracking.asv_suite",
    "bench": "benchmarking.benchmark_plan",
    "check": "checking.session",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, since the emulator must be loaded before any module that uses CUDA."""
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
