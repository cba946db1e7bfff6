from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.common.outputs import FileFormat, check_output_path, write_atomically
from softwarp_harness.terminal import exit_on_error, print_message

_REPORT_FILE = FileFormat("a report", header_pattern=r"\s*<!doctype html>.*<title>softwarp report")


def report(
    files: Annotated[
        list[Path], Argument(help="Run files from `softwarp bench --json`.", metavar="RUN...", readable=False)
    ],
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.", metavar="FILE")] = Path(
        "report.html"
    ),
) -> None:
    """Write runs as one HTML page that works offline: charts, speed-ups, errors and hardware."""
    with exit_on_error():
        runs = [Run.load(file) for file in files]
        output_path = check_output_path(output, _REPORT_FILE)
        try:
            from softwarp_harness.report.render import render_report
        except ModuleNotFoundError as error:
            raise RuntimeError(f"report needs the `report` extra: pip install 'softwarp[report]' ({error})") from None
        write_atomically(output_path, render_report(_make_labels(files), runs), _REPORT_FILE)
    print_message(f"Wrote {output_path}")


def _make_labels(files: list[Path]) -> list[str]:
    """Return the file names, with the parent directory only for duplicates, since reports are often shared."""
    names = [file.name for file in files]
    return [file.name if names.count(file.name) == 1 else Path(*file.parts[-2:]).as_posix() for file in files]
