"""Implements `softwarp sweep`."""

from contextlib import closing
from functools import partial
from typing import Annotated

import typer
from typer import Option

from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.isolation import Worker, map_in_workers
from softwarp_harness.cases.presets import LARGE_BYTES
from softwarp_harness.costs.scaling import EMULATED_INPUT_BYTES, check_emulated_size
from softwarp_harness.sweeping.sweep_cases import list_sweep_cases
from softwarp_harness.terminal import (
    ARCH_HELP,
    check_finite,
    exit_on_error,
    print_backend,
    print_renderable,
    track_progress,
)


def sweep(
    words: Annotated[
        list[str] | None, typer.Argument(help="Run only the cases whose name contains all of these words.")
    ] = None,
    large: Annotated[bool, Option(help="Time the kernels against a copy or, with no GPU, count their costs.")] = True,
    small: Annotated[bool, Option(help="Measure the host time of small calls through each interface.")] = True,
    mebibytes: Annotated[
        float | None,
        Option(min=0.001, callback=check_finite, help="The size of large inputs. Default: 256, or 4 in the emulator."),
    ] = None,
    arch: Annotated[str | None, Option(help=ARCH_HELP)] = None,
) -> None:
    """Measure softwarp on unusual shapes, views and options, and rank the cases by their ratio to the targets."""
    with exit_on_error():
        cases = list_sweep_cases(lambda case: all(word.lower() in str(case).lower() for word in words or ()))
        if not cases:
            raise ValueError(f"no case name contains all of WORDS: got {', '.join(map(repr, words or ()))}")
        cases *= large
        backend = choose_backend(arch)
        if backend.is_simulator:
            reason = backend.emulator_unavailable_reason or "NUMBA_ENABLE_CUDASIM is set"
            raise RuntimeError(f"sweep requires a GPU or the emulator, but {reason}")
        default_bytes = EMULATED_INPUT_BYTES if backend.emulated_gpu else LARGE_BYTES
        input_bytes = int(mebibytes * 2**20) if mebibytes else default_bytes
        if backend.emulated_gpu:
            for case in cases:
                check_emulated_size(case.make_case(input_bytes))
        from softwarp_harness.sweeping import measurement

        print_backend(backend)
        results: list[measurement.SweepResult] = []
        try:
            if small and not words:
                with closing(Worker(environment=backend.environment)) as worker:
                    results += worker.call_function(measurement.measure_host_times)
            measure_case = partial(measurement.measure_in_worker, input_bytes=input_bytes)
            with closing(map_in_workers(measure_case, cases, backend.worker_count, backend.environment)) as pending:
                for _ in track_progress(cases, logged=True):
                    results.append(next(pending))
        finally:
            if results:
                print_renderable(measurement.format_ranking(results, backend.emulated_gpu))
    if any(result.ratio == float("inf") for result in results):
        raise typer.Exit(1)
