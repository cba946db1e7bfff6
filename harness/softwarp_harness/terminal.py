"""Defines the options that commands share, and prints their errors, progress and results."""

import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.segment import Segments
from typer import Option

from softwarp_harness.benchmarking.backends import Backend
from softwarp_harness.benchmarking.hardware import SIMULATOR_NAME
from softwarp_harness.benchmarking.runs import Outcome, Run
from softwarp_harness.costs.table import COST_LEGEND
from softwarp_harness.implementations import PEERS
from softwarp_harness.implementations.interchange import LIBRARIES
from softwarp_harness.report.advice import format_advice
from softwarp_harness.report.table import build_cost_tables, build_results_table

ARCH_HELP = "Use this emulated GPU, such as sm_80 or A100, even if a real one is present. Default with no GPU: sm_90."
_ARRAYS_HELP = (
    "The array library of your function: numba, cupy, torch or numpy. "
    "Default: the annotation of its first parameter, or else the first library with which it raises no exception."
)
_PARAM_HELP = (
    "A keyword of your function and its values, such as block=64,128. Repeat it for all combinations of several "
    "keywords. A value is a Python literal, or else a string."
)
_SHAPE_HELP = "Rows x columns, such as 4096x50257, or a list such as 32x10,64x1000. A single number is one row."

RepeatedOption = list[str] | None
ShapeOption = Annotated[RepeatedOption, Option(help=_SHAPE_HELP)]
DtypeOption = Annotated[RepeatedOption, Option(help="One or more of f16, bf16, f32 and f64. Default: bf16,f32.")]
ArraysOption = Annotated[str | None, Option(help=_ARRAYS_HELP)]
ParamOption = Annotated[RepeatedOption, Option(help=_PARAM_HELP, metavar="NAME=VALUES")]
ReferenceOption = Annotated[
    str | None, Option(help="A NumPy function that defines your own operation.", metavar="FILE.py:NAME")
]
InputsOption = Annotated[
    str | None,
    Option(help="A function of (rng, shape, dtype) that returns the arguments of --reference.", metavar="FILE.py:NAME"),
]
ProductDtypeOption = Annotated[
    str | None,
    Option(
        help="With --reference, tolerate matrix products whose factors are rounded to tf32, f16 or bf16. "
        "The tolerance is then at least 2e-3, or 1.6e-2 for bf16. On float32, tl.dot uses tf32 by default.",
        metavar="DTYPE",
    ),
]


def replace_control_characters(text: str) -> str:
    """Replace the control characters in `text` with `?`, since a terminal would interpret them."""
    return "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)


def _write_text(text: str, err: bool = False) -> None:
    """Write `text`. If the reader has closed the pipe, as `head` does, exit silently with the status of SIGPIPE."""
    try:
        typer.echo(text, nl=False, err=err, color=True)
    except BrokenPipeError:
        stream = sys.stderr if err else sys.stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes the stream again at exit
        sys.exit(128 + signal.SIGPIPE)


def print_message(message: object, err: bool = False) -> None:
    _write_text(replace_control_characters(str(message)) + "\n", err)


def check_finite(number: float | None) -> float | None:
    """Reject an infinite or NaN option value, which Typer's bounds accept."""
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter(f"the value must be finite: got {number}")
    return number


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an error of the input or the environment in one line, and exit with status 2."""
    try:
        yield
    except typer.Exit:
        raise
    except (MemoryError, OSError, OverflowError, RuntimeError, ValueError) as error:
        print_message(f"softwarp: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None


def print_backend(backend: Backend) -> None:
    if gpu := backend.emulated_gpu:
        print_message(f"Running the kernels on an emulated {gpu.name}. New kernels are compiled first.", err=True)
    elif reason := backend.emulator_unavailable_reason:
        print_message(f"Using the CUDA simulator, which counts no costs, because {reason}.", err=True)


def track_progress[Item](items: Sequence[Item], logged: bool = False) -> Iterator[Item]:
    """Yield `items` under a progress bar. If `logged` and stderr is not a terminal, print a line after each item."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(items))
        for index, item in enumerate(items):
            progress.update(task, description=f"{item!s:56}", completed=index)
            yield item
            if logged and not console.is_terminal:
                print_message(f"{index + 1}/{len(items)} {item}", err=True)


def print_renderable(renderable: RenderableType) -> None:
    console = Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False)
    segments = [item._replace(text=replace_control_characters(item.text)) for item in console.render(renderable)]
    with console.capture() as capture:
        console.print(Segments(segments))
    _write_text(capture.get())


def print_run(run: Run) -> None:
    """Print the tables of `run`, then its failures and notes."""
    print_renderable(build_cost_tables(run) if run.emulated else build_results_table(run))
    failure_lines = []
    library_lines = []
    for measurement in run.measurements:
        for name, outcome in measurement.outcomes.items():
            if outcome.note:
                location = "" if outcome.status == "missing" else f" on {measurement.case}"
                failure_lines.append(f"{name} {outcome.status}{location}: {outcome.note}")
            if outcome.arrays:
                library_lines.append(f"{name.partition('[')[0]} received {LIBRARIES[outcome.arrays]} arrays.")
    for line in dict.fromkeys(failure_lines + library_lines):
        print_message(line)
    if reasons := sorted({reason for measurement in run.measurements for reason in measurement.throttled}):
        print_message(f"* The GPU's clock was throttled by: {', '.join(reasons)}.")
    if run.emulated:
        print_message(COST_LEGEND)
        if any(measurement.outcomes.get("Liger", Outcome()).costs for measurement in run.measurements):
            max_rows = PEERS["Liger"].max_emulated_rows
            print_message(f"Liger is counted on up to {max_rows} rows, without the PyTorch operations that it calls.")
        for line in format_advice(run).values():
            print_message(line)
    if run.hardware["name"] == SIMULATOR_NAME:
        print_message("These cases were validated in the CUDA simulator, which measures no times.")
