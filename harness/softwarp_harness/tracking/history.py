"""Adds a commit's costs, and the times in run files, to asv's results. Only this module imports asv."""

import copy
import math
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from softwarp_harness.benchmarking.runs import Run, compute_source_digest
from softwarp_harness.cases import OPERATIONS
from softwarp_harness.common.outputs import write_atomically
from softwarp_harness.implementations import SOFTWARP_NAME
from softwarp_harness.tracking.checkout import Commit, export_commit
from softwarp_harness.tracking.cost_record import CostRecord, convert_to_asv_value
from softwarp_harness.tracking.migration import ASV_FILE
from softwarp_harness.tracking.timed_cases import list_timed_series

try:
    from asv.benchmarks import Benchmarks
    from asv.config import Config
    from asv.environment import ExistingEnvironment
    from asv.machine import Machine
    from asv.repo import get_repo
    from asv.results import Results
    from asv.runner import BenchmarkResult
    from asv.util import UserError, write_json
except ImportError as error:
    raise RuntimeError(f"writing asv's results needs asv: pip install asv ({error})") from None

type _Value = float | list[float] | None  # a cost, timing samples, or None for a failure
type _Series = dict[str, dict[tuple[str, ...], _Value]]  # by the benchmark's method name, then by its parameters

_ENVIRONMENT_NAME = "recorded"  # asv's name for an existing environment contains the interpreter's path


class History:
    """Writes to the results directory that the asv.conf.json in `project_directory` names."""

    def __init__(self, project_directory: Path) -> None:
        self._project_directory = project_directory
        with self._enter_project():
            self._config = Config.load()
        self.results_directory = project_directory / self._config.results_dir

    def add_costs(self, commit: Commit, architecture: str, record: CostRecord) -> str:
        """Replace the costs of `commit` under a machine named `architecture`, and return a summary."""
        series: _Series = defaultdict(dict)
        for case, costs in record.cases.items():
            for name, value in costs.items():
                series[f"track_{name}"][case,] = convert_to_asv_value(name, value)
        self._add_series(commit, {"machine": architecture, "compiler": record.compiler}, "Kernels", series, merge=False)
        return f"Recorded the costs of {len(record.cases)} cases for commit {commit}."

    def add_run(self, commit: Commit, path: Path) -> str:
        """Merge softwarp's times from the run file `path` into the results of `commit`, and return a summary."""
        run = Run.load(path)
        outcomes = {
            measurement.case: measurement.outcomes[SOFTWARP_NAME]
            for measurement in run.measurements
            if SOFTWARP_NAME in measurement.outcomes
        }
        gpu_name = run.hardware["name"]
        if run.emulated or gpu_name.startswith("Emulated ") or gpu_name.endswith("CPU stand-in"):
            raise ValueError(f"{path} was measured on {gpu_name}, which is not a real GPU")
        if not any(outcome.samples for outcome in outcomes.values()):
            raise ValueError(f"{path} has no timings of softwarp: it was measured on {gpu_name}")
        with export_commit(self._project_directory, commit) as directory:
            if run.source_digest != compute_source_digest(directory / "kernels" / "softwarp"):
                raise ValueError(f"source_digest in {path} does not match commit {commit}: set --commit to its commit")

        series: _Series = defaultdict(dict)
        for operation in OPERATIONS:
            for parameters, case in list_timed_series(operation).items():
                if case in outcomes and outcomes[case].status not in ("missing", "unsupported"):
                    series[f"track_{operation}"][parameters] = outcomes[case].samples or None
        if not series:
            raise ValueError(f"{path} has no tracked case: only the default shapes and the presets are tracked")
        machine = "-".join(re.findall(r"[A-Za-z0-9]+", gpu_name)) or "GPU"
        self._add_series(commit, {"machine": machine}, "DeviceTime", series, merge=True)
        case_count = sum(map(len, series.values()))
        summary = f"Recorded {case_count} cases on {machine} for commit {commit}."
        if len(outcomes) > case_count:
            summary += f" The other {len(outcomes) - case_count} are not tracked, or did not run."
        return summary

    def update_benchmark_list(self) -> Mapping[str, Any]:
        """Discover the benchmarks and save benchmarks.json, from which `asv publish` takes the series to show."""
        with self._enter_project(), self._stage_files() as staging_directory:
            config = copy.copy(self._config)
            config.results_dir = str(staging_directory)
            variables = {("nobuild", "ASV_PYTHONPATH"): os.environ.get("PYTHONPATH", "")}  # asv drops PYTHONPATH
            environment = ExistingEnvironment(config, sys.executable, {}, variables)
            benchmarks = Benchmarks.discover(config, get_repo(config), [environment], ["HEAD"])
            benchmarks.save()
        return benchmarks

    def _add_series(
        self, commit: Commit, labels: dict[str, str], class_name: str, series: _Series, merge: bool
    ) -> None:
        """Save `series` for `commit`. With `merge`, keep the values that it has for other parameters."""
        benchmarks = {tuple(name.split(".")[-2:]): value for name, value in self.update_benchmark_list().items()}
        results = Results(labels, {}, commit.hash, commit.date, "", _ENVIRONMENT_NAME, {})
        with self._enter_project(), self._stage_files() as staging_directory:
            if merge:
                results.load_data(str(self.results_directory))
            for method_name, values in series.items():
                if (class_name, method_name) not in benchmarks:
                    raise ValueError(f"{self._config.benchmark_dir} has no asv benchmark {class_name}.{method_name}")
                _add_result(results, benchmarks[class_name, method_name], values)
            machine = labels["machine"]
            write_json(staging_directory / machine / "machine.json", {"machine": machine}, Machine.api_version)
            results.save(str(staging_directory))

    @contextmanager
    def _enter_project(self) -> Iterator[None]:
        """Change to the directory that asv's paths are relative to, and convert asv's errors to ValueError."""
        try:
            with chdir(self._project_directory):
                yield
        except UserError as error:
            raise ValueError(f"asv failed in {self._project_directory}: {error}") from None

    @contextmanager
    def _stage_files(self) -> Iterator[Path]:
        """Yield a directory whose files are then copied atomically to the results, since asv writes in place."""
        with tempfile.TemporaryDirectory() as staging_directory:
            yield Path(staging_directory)
            for path in Path(staging_directory).rglob("*.json"):
                destination = self.results_directory / path.relative_to(staging_directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(destination, path.read_text(encoding="utf-8"), ASV_FILE)


def _add_result(results: Results, benchmark: dict[str, Any], values: Mapping[tuple[str, ...], _Value]) -> None:
    """Add `values` to `results`, including those for parameters that `benchmark` does not list."""
    values = {tuple(map(repr, parameters)): value for parameters, value in values.items()}
    axis_pairs = zip(benchmark["params"], zip(*values, strict=True), strict=True)
    axes = [list(dict.fromkeys((*listed, *measured))) for listed, measured in axis_pairs]
    keys = list(product(*axes))
    row = [values.get(key, math.nan) for key in keys]
    result = BenchmarkResult(
        result=[value[0] if isinstance(value, list) else value for value in row],  # asv substitutes the median
        samples=[value if isinstance(value, list) else None for value in row],
        number=[1 if isinstance(value, list) else None for value in row],
        errcode=0,
        stderr="",
        profile=None,
    )
    selected_indices = {index for index, key in enumerate(keys) if key in values}
    results.add_result(benchmark | {"params": axes}, result, record_samples=True, selected_idx=selected_indices)
