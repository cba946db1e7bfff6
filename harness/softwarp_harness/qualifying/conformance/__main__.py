"""Runs the cases in the emulator, to explain a GPU's mismatches or to update the digests."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from softwarp_harness import emulator
from softwarp_harness.common.processes import WorkerProcess
from softwarp_harness.qualifying.conformance import comparison
from softwarp_harness.qualifying.conformance.cases import get_cases
from softwarp_harness.qualifying.conformance.execution import Results, run_cases
from softwarp_harness.qualifying.conformance.operands import generate_operands

_MAX_LISTED_THREADS = 5


def run_emulated_cases() -> Results:
    """Return the results of all cases, from an emulated GPU that supports them all."""
    with closing(WorkerProcess(environment=emulator.build_environment("sm_100"))) as process:
        return process.call_function(run_cases)


def describe_mismatches(results: Results, emulated_results: Results) -> list[str]:
    """Return lines of text with the operands and both results of the first threads that differ in each case."""
    lines = []
    for name in filter(emulated_results.__contains__, results):
        case = get_cases()[name]
        operands = generate_operands(case.input_types)[: len(case.input_types)]
        threads = comparison.find_differing_threads(case, results[name], emulated_results[name])
        lines += [f"{name}: {len(threads)} of {len(results[name])} results"] * bool(len(threads))
        lines += [
            f"  {', '.join(map(hex, operands[:, thread]))}: "
            f"GPU {results[name][thread]:#x}, emulator {emulated_results[name][thread]:#x}"
            for thread in threads[:_MAX_LISTED_THREADS]
        ]
    return lines


def main(
    path: Annotated[Path | None, typer.Argument(help="The instructions.json of `softwarp qualify`.")] = None,
    update: Annotated[bool, typer.Option("--update", help="Replace the stored digests instead.")] = False,
) -> None:
    """List the operands for which a GPU's saved results differ from the emulator's, or exceed their bound."""
    if update == bool(path):
        raise typer.BadParameter("pass either PATH or --update")
    if not path:
        digests = comparison.compute_digests(run_emulated_cases())
        comparison.DIGESTS_PATH.write_text(json.dumps(digests, indent=0) + "\n", encoding="utf-8")
        return
    try:
        results = comparison.load_results(path)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    print("\n".join(describe_mismatches(results, run_emulated_cases())) or "No result differs.")


if __name__ == "__main__":
    typer.run(main)
