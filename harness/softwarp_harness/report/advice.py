"""Formats advice on the costs of the user functions in a run."""

from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.costs.advice import Advice, generate_advice
from softwarp_harness.implementations import SOFTWARP_NAME
from softwarp_harness.report.changes import is_under_test
from softwarp_harness.report.table import format_shape


def collect_advice(run: Run) -> dict[tuple[str, str], tuple[str, Advice]]:
    """Return, for each (function, topic), the case on which the inefficiency is most severe and its advice."""
    findings = [
        (name, f"{measurement.dtype} {format_shape(measurement.shape)}", advice)
        for measurement in run.measurements
        for name, outcome in measurement.outcomes.items()
        if outcome.costs and is_under_test(name) and name != SOFTWARP_NAME
        for advice in generate_advice(outcome.costs, measurement.dtype)
    ]
    findings.sort(key=lambda finding: finding[2].severity)  # the last one for each key wins below
    return dict(sorted({(name, advice.topic): (case, advice) for name, case, advice in findings}.items()))


def format_advice(run: Run) -> dict[tuple[str, str], str]:
    """Return one line for each item of `collect_advice`."""
    return {
        (name, topic): f"{name}, {topic}: on {case}, {advice.finding}. {advice.remedy}"
        for (name, topic), (case, advice) in collect_advice(run).items()
    }
