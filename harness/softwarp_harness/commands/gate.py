from typing import Annotated

import typer
from typer import Argument

from softwarp_harness.report.advice import format_advice
from softwarp_harness.terminal import exit_on_error, print_message
from softwarp_harness.tracking.cost_record import CostRecord
from softwarp_harness.tracking.gate import compare_records
from softwarp_harness.tracking.measurement import measure_project
from softwarp_harness.tracking.project import find_current_project


def gate(
    names: Annotated[list[str] | None, Argument(help="Tracked functions or operations. Default: all.")] = None,
) -> None:
    """Count the costs of the working tree, and exit with 1 if they are worse than the record. It needs no GPU."""
    with exit_on_error():
        project = find_current_project()
        selection = project.select_by_name(names) if names else project
        old = CostRecord.load(project.record_path)
        new, failures, runs = measure_project(selection)
    # Cases that failed or were not selected must not be reported as no longer counted.
    for case in set(project.list_case_names()) - new.cases.keys():
        old.cases.pop(case, None)
    messages = list(compare_records(old, new))
    for message in messages:
        print_message(message.text)
    for case, reason in failures.items():
        print_message(f"{case} is {reason}")
    if any(message.is_failure for message in messages):
        for run in runs:
            for line in format_advice(run).values():
                print_message(line)
        print_message(
            f"Failed against {project.record_name}. "
            "If the change is intended, run `softwarp record` and commit that file."
        )
        raise typer.Exit(1)
    if failures:
        raise typer.Exit(1)
    subject = "1 case is" if len(new.cases) == 1 else f"{len(new.cases)} cases are"
    print_message(f"{subject} no worse than in {project.record_name}.")
