"""Measures the costs of a project's tracked cases, for `softwarp gate`, `softwarp record` and asv."""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from softwarp_harness.benchmarking.benchmark_plan import bench
from softwarp_harness.benchmarking.runs import Outcome, Run
from softwarp_harness.tracking.cost_record import CostRecord, format_method, select_tracked_costs
from softwarp_harness.tracking.migration import read_legacy_counts
from softwarp_harness.tracking.project import Project


class ProjectCosts(NamedTuple):
    record: CostRecord
    failures: dict[str, str]  # the reason for each case that has no costs
    runs: list[Run]  # one for each user function


def measure_project(project: Project) -> ProjectCosts:
    """Count the costs of the files in `project.directory` in the emulator, even if a GPU is present."""
    cases = _measure_library(project) if project.library_cases else {}
    runs, outcomes = run_functions(project, timed=False)
    failures = {}
    for case, outcome in outcomes.items():
        if outcome.status != "ok":
            failures[case] = f"{outcome.status}: {outcome.note}"
        elif outcome.costs is None:
            failures[case] = "uncounted: it launched no kernel"
        else:
            cases[case] = select_tracked_costs(outcome.costs)
    compiler = _describe_compilers(includes_nvrtc=bool(project.functions))
    if any(outcome.arrays == "torch" for outcome in outcomes.values()) and "triton" in runs[0].software:
        compiler += f", triton {runs[0].software['triton']}"  # Triton ships its own assembler
    return ProjectCosts(CostRecord(format_method(project.architecture), compiler, cases), failures, runs)


def run_functions(project: Project, timed: bool) -> tuple[list[Run], dict[str, Outcome]]:
    """Run the user functions, on the GPU if `timed` is true. Return the runs, and the outcomes by case name."""
    runs = []
    outcomes = {}
    for function in project.functions:
        with chdir(project.directory):
            run = bench(
                function.operation or function.name,
                function.function,
                shapes=function.parse_shapes(timed),
                dtypes=function.dtypes,
                peers=(),
                arrays=function.arrays,
                reference=function.reference,
                inputs=function.inputs,
                product_dtype=function.product_dtype,
                arch=None if timed else project.architecture,
            )
        runs.append(run)
        for measurement in run.measurements:
            case = function.format_case_name(measurement.dtype, measurement.shape)
            outcomes[case] = measurement.outcomes[function.name]
    return runs, outcomes


def _measure_library(project: Project) -> dict[str, dict[str, float]]:
    """Measure the library cases in a subprocess, which imports softwarp from the project if it is a checkout."""
    environment = dict(os.environ)
    harness_directory = project.directory / "harness" / "softwarp_harness"
    if harness_directory.is_dir():
        paths = str(project.directory / "kernels"), str(harness_directory.parent), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    is_legacy = (harness_directory / "counts.py").is_file()  # a commit before 0.3, which has its own list of cases
    module = "softwarp_harness.counts" if is_legacy else "softwarp_harness.tracking.library_costs"
    arguments = () if is_legacy else (project.architecture, *project.library_cases)
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "costs.json")
        command = [sys.executable, "-m", module, str(output_path), *arguments]
        process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"`python -m {module}` exited with status {process.returncode}: {last_line}")
        record = read_legacy_counts(output_path) if is_legacy else CostRecord.load(output_path)
    if record.method != (expected_method := format_method(project.architecture)):
        raise ValueError(f"the measured sources use method {record.method!r}: expected {expected_method!r}")
    return record.cases


def _describe_compilers(includes_nvrtc: bool) -> str:
    """Return the versions that affect register and instruction counts. NVRTC compiles CuPy and CUDA C kernels."""
    from cuda.bindings import nvjitlink, nvrtc

    versions = ["CUDA {}.{}".format(*nvjitlink.version())]
    versions += [f"{package} {metadata.version(package)}" for package in ("numba", "numba-cuda")]
    if includes_nvrtc:
        versions.append("NVRTC {1}.{2}".format(*nvrtc.nvrtcVersion()))
    return ", ".join(versions)
