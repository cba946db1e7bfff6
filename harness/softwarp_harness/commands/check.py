from contextlib import closing
from typing import Annotated

import typer
from typer import Argument, Option

from softwarp_harness import terminal
from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.cases.definitions import make_definition
from softwarp_harness.checking.edge_cases import CATEGORIES
from softwarp_harness.checking.session import DEFAULT_SECONDS, Session
from softwarp_harness.terminal import RepeatedOption, print_message
from softwarp_harness.tracking.project import find_preconditions

_FUNCTION_HELP = (
    "A function that takes arrays and returns the result. It may also be package.module:NAME. "
    "A file may import the other files of its directory."
)
_OPERATION_HELP = (
    "The operation that the function computes. "
    "Default: the longest operation name within the function's name, such as log_softmax for fused_log_softmax_v2."
)
_SKIP_HELP = f"Omit one or more of {', '.join(CATEGORIES)}."
_SECONDS_HELP = (
    "The time limit for each category, excluding loading and compilation. A call that exceeds it is killed 2 s later, "
    f"plus the compilation time. Default with no GPU: {DEFAULT_SECONDS} for widths, long-rows and many-rows."
)
_MULTIPLE_HELP = (
    "A precondition: every width, and the offset and row stride of a view, is a multiple of this many elements. "
    "Default: multiple_of in pyproject.toml, or 1."
)
_MAX_COLUMNS_HELP = (
    "A precondition: no width exceeds this. The limit itself is tested, up to 1048576. "
    "Default: max_columns in pyproject.toml, or none."
)


def check(
    function: Annotated[str, Argument(help=_FUNCTION_HELP, metavar="FILE.py:NAME")],
    operation: Annotated[str | None, Option(help=_OPERATION_HELP)] = None,
    reference: terminal.ReferenceOption = None,
    inputs: terminal.InputsOption = None,
    product_dtype: terminal.ProductDtypeOption = None,
    dtype: Annotated[RepeatedOption, Option(help="One or more of f16, bf16, f32 and f64. Default: f32.")] = None,
    arrays: terminal.ArraysOption = None,
    param: terminal.ParamOption = None,
    skip: Annotated[RepeatedOption, Option(help=_SKIP_HELP, metavar="CATEGORY")] = None,
    multiple_of: Annotated[int | None, Option(help=_MULTIPLE_HELP, metavar="N")] = None,
    max_columns: Annotated[int | None, Option(help=_MAX_COLUMNS_HELP, metavar="N")] = None,
    seconds: Annotated[float | None, Option(help=_SECONDS_HELP)] = None,
    races: Annotated[bool, Option(help="Whether the emulator detects races on global memory.")] = True,
    arch: Annotated[str | None, Option(help=terminal.ARCH_HELP)] = None,
) -> None:
    """Run your function on edge cases, and print the smallest failing input of each category.

    The exit status is 1 for a fault, 2 for invalid input, and 3 if a category only reached its time limit.
    """
    with terminal.exit_on_error():
        session = Session(
            function,
            operation,
            dtypes=dtype or (),
            arrays=arrays,
            skip=skip or (),
            definition=make_definition(reference, inputs, product_dtype),
            params=param,
            seconds=seconds,
            races=races,
            preconditions=find_preconditions(function).override(multiple_of, max_columns),
        )
        backend = choose_backend(arch)
        with closing(Worker(environment=backend.environment)) as worker:
            session.load_function(worker, backend)
            if reason := backend.emulator_unavailable_reason:
                print_message(f"Using the CUDA simulator, which detects no races, because {reason}.", err=True)
            print_message(session.report.environment)
            for finding in session.run_categories():
                print_message(finding)
    print_message(session.report.summary)
    if session.report.faults:
        raise typer.Exit(1)
    if session.report.cut_short:
        raise typer.Exit(3)
