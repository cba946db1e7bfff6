"""Implements the `softwarp qualify` command."""

import shlex
import signal
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from softwarp_harness.benchmarking.benchmark_plan import require_gpu
from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.cases.presets import DTYPES
from softwarp_harness.options import parse_list
from softwarp_harness.qualifying import schedule
from softwarp_harness.qualifying.case_order import list_headline_cases
from softwarp_harness.qualifying.schedule import Part, QualificationOptions
from softwarp_harness.qualifying.steps import Status
from softwarp_harness.report.headline import format_headline_table
from softwarp_harness.terminal import (
    RepeatedOption,
    check_finite,
    exit_on_error,
    print_message,
    print_run,
    replace_control_characters,
)

_ONLY_HELP = f"The parts to run, out of {', '.join(Part)}. Default: tests and bench."


def qualify(
    directory: Annotated[Path, typer.Argument(help="The directory for run.json and the logs.")] = Path("qualification"),
    only: Annotated[RepeatedOption, Option(help=_ONLY_HELP, metavar="PART")] = None,
    minutes: Annotated[float, Option(min=0.1, callback=check_finite, help="The time limit.")] = 7.5,
    mebibytes: Annotated[float, Option(min=0.001, callback=check_finite, help="The size of large inputs.")] = 256,
    tests: Annotated[Path, Option(help="The tests directory of softwarp's sources.")] = Path("tests"),
) -> None:
    """On a GPU host, run the GPU tests and compute-sanitizer, then time softwarp and all peers."""
    results = []
    with exit_on_error():
        directory = directory.expanduser()
        parts = parse_list(_parse_part, only or ()) or schedule.DEFAULT_PARTS
        options = QualificationOptions(parts, directory, tests.expanduser(), 60 * minutes, mebibytes)
        schedule.check_options(options)
        require_gpu("qualifying")
        directory.mkdir(parents=True, exist_ok=True)
        # A background job ignores SIGINT, and so would its subprocesses, which need it to write partial results.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print_message(f"Running {', '.join(parts)} for at most {minutes:g} minutes, with logs in {directory}.")
        steps = schedule.run_qualification(options)
        with (directory / schedule.SUMMARY_FILE).open("a", encoding="utf-8") as summary_file, closing(steps):
            for result in steps:
                results.append(result)
                print_message(result)
                print(replace_control_characters(str(result)), file=summary_file, flush=True)
        run_path = directory / schedule.RUN_FILE
        if Part.BENCH in parts and run_path.exists():
            run = Run.load(run_path)
            print_run(run)
            print_message("\n".join(["", "Summary", *map(str, results), ""]))
            _write_headlines(run, options)
            record_command = shlex.join(["softwarp", "record", str(run_path)])
            print_message(f"To add this run to asv's history, run in a clone: {record_command}")
    if any(result.status is Status.FAILED for result in results):
        raise typer.Exit(1)


def _write_headlines(run: Run, options: QualificationOptions) -> None:
    """Write the Markdown table of the headline cases, and their chart if matplotlib is installed."""
    headline_cases = list_headline_cases(options.input_bytes)
    measurements = [measurement for measurement in run.measurements if measurement.case in headline_cases]
    markdown = f"{run.hardware['name']}, {DTYPES[0]}, from a cold L2:\n\n{format_headline_table(measurements)}"
    if find_spec("matplotlib"):
        from softwarp_harness.report.charts import save_headline_chart

        save_headline_chart(measurements, options.output_directory / schedule.HEADLINE_CHART_FILE)
        markdown += f"\n![Each implementation's fraction of the copy rate]({schedule.HEADLINE_CHART_FILE})\n"
    table_path = options.output_directory / schedule.HEADLINE_TABLE_FILE
    table_path.write_text(markdown, encoding="utf-8")
    print_message(f"{markdown}\nThat table is in {table_path}.")


def _parse_part(text: str) -> Part:
    try:
        return Part(text.strip().lower())
    except ValueError:
        raise ValueError(f"--only must be one of {', '.join(Part)}: got {text!r}") from None
