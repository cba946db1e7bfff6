from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from softwarp_harness.common.outputs import check_output_path
from softwarp_harness.terminal import exit_on_error, print_message
from softwarp_harness.tracking.checkout import export_commit, resolve_commit
from softwarp_harness.tracking.cost_record import RECORD_FILE, CostRecord
from softwarp_harness.tracking.measurement import measure_project
from softwarp_harness.tracking.migration import migrate_results
from softwarp_harness.tracking.project import Project, find_current_project


def record(
    runs: Annotated[
        list[Path] | None, Argument(help="Run files from a GPU. Add softwarp's times in them to asv's results.")
    ] = None,
    commit: Annotated[
        str | None,
        Option(help="Add this commit's costs to asv's results. With run files, the commit that they measured."),
    ] = None,
    migrate: Annotated[
        bool, Option("--migrate", help="Convert asv results that softwarp 0.1 or 0.2 wrote, keeping every value.")
    ] = False,
) -> None:
    """Write the costs of the working tree to the gate's record, or add to asv's results. It needs no GPU."""
    with exit_on_error():
        project = find_current_project()
        if runs and not project.library_cases:
            raise ValueError(f"{runs[0]} cannot be recorded in this project: `asv run` tracks your functions' times")
        if not (runs or commit or migrate):
            check_output_path(project.record_path, RECORD_FILE)
            costs = _measure_or_exit(project)
            costs.save(project.record_path)
            subject = next(iter(costs.cases)) if len(costs.cases) == 1 else f"{len(costs.cases)} cases"
            print_message(f"Recorded {subject} in {project.record_name}. Commit that file.")
            return

        from softwarp_harness.tracking.history import History  # it imports asv, which is optional

        history = History(project.directory)
        if migrate:
            print_message(f"Migrated {migrate_results(history.results_directory)} of asv's result files.")
        if runs:
            for path in runs:
                print_message(history.add_run(resolve_commit(project.directory, commit or "HEAD"), path))
            return
        if commit:
            resolved_commit = resolve_commit(project.directory, commit)
            with export_commit(project.directory, resolved_commit) as directory:
                costs = _measure_or_exit(project._replace(directory=directory))
            print_message(history.add_costs(resolved_commit, project.architecture, costs))
        history.update_benchmark_list()  # the results may now have cases that the working tree lacks


def _measure_or_exit(project: Project) -> CostRecord:
    """Return the costs of `project`. If any case fails, print the reasons and exit with status 1."""
    costs, failures, _ = measure_project(project)
    if failures:
        for case, reason in failures.items():
            print_message(f"{case} is {reason}")
        print_message("Nothing was recorded.")
        raise typer.Exit(1)
    return costs
