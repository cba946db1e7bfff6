from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from softwarp_harness import terminal
from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.benchmark_plan import choose_baseline, plan_benchmark
from softwarp_harness.benchmarking.isolation import Worker, map_in_workers
from softwarp_harness.benchmarking.precompilation import precompile_cases
from softwarp_harness.benchmarking.runs import RUN_FILE, Run
from softwarp_harness.cases import OPERATIONS
from softwarp_harness.cases.definitions import make_definition
from softwarp_harness.cases.presets import PRESETS
from softwarp_harness.common.outputs import check_output_path
from softwarp_harness.implementations import PEERS
from softwarp_harness.options import split_functions
from softwarp_harness.terminal import RepeatedOption

_OPERATIONS_HELP = f"One or more of {', '.join(OPERATIONS)}. Default: most of them, or four in the emulator."
_PEER_HELP = f"One or more of {', '.join(PEERS)}, or none. Default: all on a GPU, and CuPy and Liger in the emulator."
_PRESET_HELP = "One or more sets of widths or shapes: " + "; ".join(
    f"{name} ({', '.join(str(size) if isinstance(size, int) else 'x'.join(map(str, size)) for size in sizes)})"
    for name, sizes in PRESETS.items()
)
_BASELINE_HELP = "The implementation to compare times with, such as PyTorch or block=64. Default: the first."


def bench(
    operations: Annotated[RepeatedOption, Argument(help=_OPERATIONS_HELP)] = None,
    preset: Annotated[RepeatedOption, Option(help=_PRESET_HELP)] = None,
    shape: terminal.ShapeOption = None,
    dtype: terminal.DtypeOption = None,
    peer: Annotated[RepeatedOption, Option(help=_PEER_HELP)] = None,
    functions: Annotated[
        RepeatedOption, Option("--with", help="Add your own function. It may be repeated.", metavar="FILE.py:NAME")
    ] = None,
    arrays: terminal.ArraysOption = None,
    reference: terminal.ReferenceOption = None,
    inputs: terminal.InputsOption = None,
    product_dtype: terminal.ProductDtypeOption = None,
    param: terminal.ParamOption = None,
    baseline: Annotated[str | None, Option(help=_BASELINE_HELP, metavar="NAME")] = None,
    json: Annotated[Path | None, Option(help="Save the run in this file after each case.", metavar="FILE")] = None,
    arch: Annotated[str | None, Option(help=terminal.ARCH_HELP)] = None,
) -> None:
    """Validate softwarp, its peers and your functions, then time them. With no GPU, count their costs.

    The exit status is 1 if softwarp or your function fails, and 2 for invalid input or a broken installation.
    """
    with terminal.exit_on_error(), ExitStack() as stack:
        output_path = json and check_output_path(json, RUN_FILE)
        backend = choose_backend(arch)
        worker = stack.enter_context(closing(Worker(environment=backend.environment)))
        cases, implementations = plan_benchmark(
            backend,
            worker,
            operations or (),
            split_functions(functions or ()),
            shapes=shape or (),
            dtypes=dtype or (),
            preset_names=preset or (),
            peers=peer or None,
            arrays=arrays,
            definition=make_definition(reference, inputs, product_dtype),
            params=param,
        )
        baseline = choose_baseline(baseline, implementations)
        terminal.print_backend(backend)
        run = Run(worker.describe_hardware(), baseline=baseline)
        if not backend.is_simulator and not backend.emulated_gpu:
            builtin = [item for item in implementations if not item.is_user_function]
            precompile_cases(cases, builtin, run.hardware["memory_bytes"])
        measure_case = partial(Worker.measure_case, implementations=implementations)
        results = map_in_workers(measure_case, cases, backend.worker_count, backend.environment, started_worker=worker)
        stack.enter_context(closing(results))
        try:
            for _ in terminal.track_progress(cases, logged=True):
                run.measurements.append(next(results))
                if output_path:  # after each case, so that an interrupted run keeps its measurements
                    run.save(output_path)
        finally:
            if run.measurements:
                terminal.print_run(run)
    if run.list_failures(ignored_names=PEERS):
        raise typer.Exit(1)
