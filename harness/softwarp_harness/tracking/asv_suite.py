"""Builds asv benchmarks from a project's `[tool.softwarp]` settings."""

import math
import os
from ast import literal_eval
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from softwarp.system import driver
from softwarp_harness.benchmarking import hardware
from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.costs.counts import COST_METRICS, PARALLELISM_COSTS
from softwarp_harness.tracking.cost_record import TRACKED_COSTS, convert_to_asv_value, format_method
from softwarp_harness.tracking.measurement import ProjectCosts, measure_project, run_functions
from softwarp_harness.tracking.migration import read_result_files
from softwarp_harness.tracking.project import find_project
from softwarp_harness.tracking.timed_cases import TIMER_VERSION

type _Cache = tuple[ProjectCosts, dict[str, Outcome]]  # the costs, and the timed outcomes by case name


def asv_benchmarks(file: str, results_directory: Path | str | None = None) -> type:
    """Return a class of asv benchmarks for the cases under `[tool.softwarp]`.

    Parameters
    ----------
    file : str
        The calling module's `__file__`. The nearest pyproject.toml above it lists the cases.
    results_directory : path, optional
        asv's results directory, relative to the directory of `file`. Cases and costs that have results in it stay on
        the published site after they are no longer tracked.

    Returns
    -------
    type
        A class with a benchmark for each tracked cost, and `track_seconds` for the device time of user functions.
    """
    benchmark_directory = Path(file).resolve().parent
    project = find_project(benchmark_directory)
    project = project._replace(directory=_get_checkout_directory(project.directory))

    class Kernels:
        param_names = ("case",)
        version = format_method(project.architecture)
        timeout = 1200

        def setup_cache(self) -> _Cache:
            """Measure all cases once, since asv starts a process for each cost of each case."""
            costs = measure_project(project)._replace(runs=[])
            return costs, run_functions(project, timed=True)[1] if can_measure_time() else {}

    recorded_cases = _list_recorded_cases(benchmark_directory / results_directory) if results_directory else {}
    cost_names = [name for name in TRACKED_COSTS if project.library_cases or not name.startswith("sass_")]
    for name in dict.fromkeys([*cost_names, *recorded_cases]):
        cases = project.list_case_names() if name in cost_names else []
        cases += sorted(set(recorded_cases.get(name, ())).difference(cases))
        setattr(Kernels, f"track_{name}", _make_cost_benchmark(name, cases))
    if timed_cases := [case for function in project.functions for case in function.list_case_names(timed=True)]:
        Kernels.track_seconds = _make_time_benchmark(timed_cases)  # type: ignore[attr-defined]
    return Kernels


def can_measure_time() -> bool:
    """Return whether kernels run on a real GPU, and not in the emulator or the simulator."""
    return driver.is_gpu_present() and not driver.is_simulator_requested() and not hardware.is_emulating()


def get_timing_result(outcome: Outcome | None) -> object:
    """Return the samples of `outcome` in asv's format, or NaN, which asv shows as skipped, if there is none."""
    if outcome is None:
        return math.nan
    if outcome.status != "ok":
        raise AssertionError(f"{outcome.status}: {outcome.note}")
    return {"samples": outcome.samples, "number": 1}


def _get_checkout_directory(directory: Path) -> Path:
    """Return the counterpart of `directory` in the commit that asv has checked out, if it made an environment."""
    if "ASV_ENV_DIR" not in os.environ:
        return directory
    repository = next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), directory)
    return Path(os.environ["ASV_ENV_DIR"], "project", directory.relative_to(repository))


def _list_recorded_cases(results_directory: Path) -> dict[str, set[str]]:
    """Return, for each cost, the cases that have a value in `results_directory`."""
    cases = defaultdict(set)
    for _, content in read_result_files(results_directory):
        for benchmark_name, (values, axes, *_) in content["results"].items():
            cost_name = benchmark_name.partition(".Kernels.track_")[2]
            if values and cost_name not in ("", "seconds"):
                for case, value in zip(axes[0], values, strict=True):
                    if value is not None and not math.isnan(value):
                        cases[cost_name].add(literal_eval(case))
    return cases


def _make_cost_benchmark(cost_name: str, cases: list[str]) -> Callable[..., float]:
    def track_cost(self: object, cache: _Cache, case: str) -> float:
        costs, _ = cache
        if case in costs.failures:
            raise AssertionError(costs.failures[case])
        return convert_to_asv_value(cost_name, costs.record.cases.get(case, {}).get(cost_name, math.nan))

    label = COST_METRICS[cost_name].label if cost_name in COST_METRICS else f"{cost_name} (no longer counted)"
    if cost_name in PARALLELISM_COSTS:
        label = f"1 / {label}"
    vars(track_cost).update(params=(cases,), unit=label, pretty_name=label)
    return track_cost


def _make_time_benchmark(cases: list[str]) -> Callable[..., object]:
    def track_seconds(self: object, cache: _Cache, case: str) -> object:
        _, outcomes = cache
        return get_timing_result(outcomes.get(case))

    vars(track_seconds).update(params=(cases,), unit="seconds", version=TIMER_VERSION)
    return track_seconds
