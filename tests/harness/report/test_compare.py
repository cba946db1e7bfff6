"""Tests the `softwarp compare` command."""

import pytest

from softwarp_harness.benchmarking.hardware import SIMULATOR_NAME
from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.report.changes import is_significant_change
from synthetic_runs import (
    EMULATED_HARDWARE,
    USER_FUNCTION,
    assert_one_line_error,
    invoke_cli,
    make_counted_outcome,
    make_measurement,
    make_run,
    make_timed_outcome,
    save_runs,
)

WORSE_OUTCOMES = {
    "1.20x slower": make_timed_outcome(120),
    "element 3 is nan": Outcome("wrong", "element 3 is nan"),
    "too wide": Outcome("refused", "too wide"),
    "SIGSEGV": Outcome("crashed", "SIGSEGV"),
    "64MB more": make_timed_outcome(100, extra_bytes=64_000_000),
}


@pytest.fixture
def run_compare(tmp_path):
    return lambda old, new, *options: invoke_cli("compare", *save_runs(tmp_path, {"old": old, "new": new}), *options)


def make_single_run(outcome, name="softwarp", **fields):
    return make_run(make_measurement({name: outcome}), **fields)


@pytest.mark.parametrize("message", WORSE_OUTCOMES)
@pytest.mark.parametrize(("name", "status"), [("softwarp", 1), (USER_FUNCTION, 1), ("Liger", 0)])
def test_compare_fails_on_a_worse_outcome_unless_it_is_a_peer(run_compare, name, status, message):
    result = run_compare(make_single_run(make_timed_outcome(100), name), make_single_run(WORSE_OUTCOMES[message], name))
    (row,) = (line for line in result.output.splitlines() if message in line)
    assert name in row
    assert "softmax float32 1000x1000" in row
    assert result.exit_code == status == ("REGRESSION" in row)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (make_timed_outcome(120), make_timed_outcome(100), "1.20x faster"),
        (Outcome("wrong"), make_timed_outcome(100), "status"),
        (Outcome("refused"), Outcome("crashed"), "crashed"),
        (Outcome("wrong"), Outcome("wrong"), "In both runs: softwarp wrong"),
        (make_timed_outcome(100), Outcome("missing", "no torch"), "no torch"),
        (make_timed_outcome(100, extra_bytes=64_000_000), make_timed_outcome(100), "64MB less"),
        (make_timed_outcome(100), make_timed_outcome(100, wall=1e-3), "2.00x slower"),
        (make_timed_outcome(100), make_timed_outcome(100, error=1e-5), "less accurate"),
        (make_timed_outcome(100), make_timed_outcome(103), "nothing changed"),
        (make_timed_outcome(100), make_timed_outcome(100, extra_bytes=512), "nothing changed"),
        (
            make_timed_outcome(100, extra_bytes=100_000_000),
            make_timed_outcome(100, extra_bytes=102_000_000),
            "nothing changed",
        ),
        (make_timed_outcome(100, extra_bytes=None), make_timed_outcome(100, extra_bytes=64_000_000), "nothing changed"),
    ],
)
def test_compare_passes_changes_that_are_not_regressions(run_compare, old, new, message):
    result = run_compare(make_single_run(old), make_single_run(new))
    assert result.exit_code == 0
    assert message in result.output


@pytest.mark.parametrize("status", ["wrong", "refused", "crashed"])
@pytest.mark.parametrize(("name", "exit_code"), [("softwarp", 1), (USER_FUNCTION, 1), ("Liger", 0)])
@pytest.mark.parametrize("shape", [(1000, 1000), (7, 5)], ids=["added function", "added case"])
def test_compare_fails_on_a_failure_that_only_the_new_run_has(run_compare, shape, name, exit_code, status):
    new_run = make_single_run(make_timed_outcome(9), "CuPy")
    if shape == (7, 5):
        new_run.measurements.append(make_measurement({}, shape))
    new_run.measurements[-1].outcomes[name] = Outcome(status, "the cause")
    result = run_compare(make_single_run(make_timed_outcome(9), "CuPy"), new_run)
    assert result.exit_code == exit_code == ("the cause" in result.output) == ("1 regression" in result.output)


@pytest.mark.parametrize(("old", "new"), [("missing", "wrong"), ("unsupported", "crashed"), ("refused", "wrong")])
def test_compare_fails_on_a_new_failure_that_was_not_ok_before(run_compare, old, new):
    assert run_compare(make_single_run(Outcome(old)), make_single_run(Outcome(new))).exit_code == 1


@pytest.mark.parametrize(("threshold", "status"), [("2", 1), ("2.5%", 1), ("4 %", 0)])
def test_compare_parses_threshold_as_a_percentage(run_compare, threshold, status):
    assert (
        run_compare(
            make_single_run(make_timed_outcome(100)), make_single_run(make_timed_outcome(103)), "--threshold", threshold
        ).exit_code
        == status
    )


def test_is_significant_change_ignores_noise_and_detects_a_shift():
    def count_detections(microseconds, threshold):
        draws = (
            (make_timed_outcome(100, 0.1, seed), make_timed_outcome(microseconds, 0.1, seed + 100))
            for seed in range(100)
        )
        return sum(is_significant_change(old.samples, new.samples, threshold) for old, new in draws)

    assert count_detections(100, threshold=0) <= 2
    assert count_detections(125, threshold=0.05) >= 95


def test_is_significant_change_is_robust_to_an_outlier():
    with_outlier = [*make_timed_outcome(100, count=9).samples, 1.0]
    assert not is_significant_change(make_timed_outcome(100, count=10).samples, with_outlier)
    assert is_significant_change(with_outlier, make_timed_outcome(110, count=10).samples)


def test_compare_reports_different_hardware_software_and_throttling(run_compare):
    old = make_single_run(make_timed_outcome(100), gpu="Card A", software={"torch": "2.11", "numpy": "2.0"})
    new = make_single_run(make_timed_outcome(100), gpu="Card B", software={"torch": "2.13", "numpy": "2.0"}, digest="1")
    new.measurements[0].throttled = ["power cap"]
    output = run_compare(old, new).output
    assert "The hardware differs: Card A -> Card B" in output
    assert "The software differs: torch 2.11 -> 2.13." in output
    assert "NEW was throttled on 1 case: power cap" in output
    assert "sources are the same" not in output
    assert "differs" not in run_compare(old, old).output


def test_compare_reports_a_different_sm_count_as_different_hardware(run_compare):
    result = run_compare(
        make_single_run(make_timed_outcome(100), multiprocessors=132),
        make_single_run(make_timed_outcome(100), multiprocessors=16),
    )
    assert "The hardware differs: multiprocessors 132 -> 16" in result.output


def test_compare_reports_a_slower_copy_without_failing(run_compare):
    result = run_compare(
        make_single_run(make_timed_outcome(100), "copy"), make_single_run(make_timed_outcome(150), "copy")
    )
    assert result.exit_code == 0
    assert "copy's time changed on 1 case" in result.output


def test_compare_lists_cases_and_functions_that_only_one_run_has(run_compare):
    old = make_run(
        make_measurement({"softwarp": make_timed_outcome(9), USER_FUNCTION: make_timed_outcome(9)}),
        make_measurement({"softwarp": make_timed_outcome(9)}, (3, 5)),
    )
    new = make_run(
        make_measurement({"softwarp": make_timed_outcome(9)}), make_measurement({"softwarp": Outcome("wrong")}, (7, 5))
    )
    assert run_compare(old, new).output.splitlines()[:3] == [
        "Only in OLD: softmax float32 3x5",
        f"Only in OLD: {USER_FUNCTION}, on 1 case",
        "Only in NEW: softmax float32 7x5 (softwarp wrong)",
    ]


@pytest.mark.parametrize(
    "old", [make_single_run(make_timed_outcome(100)), make_single_run(Outcome(error=1e-7), gpu=SIMULATOR_NAME)]
)
@pytest.mark.parametrize(("status", "exit_code"), [("ok", 0), ("wrong", 1)])
def test_compare_uses_only_status_for_simulator_runs(run_compare, old, status, exit_code):
    result = run_compare(old, make_single_run(Outcome(status, error=1e-7), gpu=SIMULATOR_NAME))
    assert result.exit_code == exit_code
    assert "none has times in both runs" in result.output


@pytest.mark.parametrize(("name", "status"), [("softwarp", 1), (USER_FUNCTION, 1), ("CuPy", 0)])
@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"launches": 2}, "launches 1 2 +100.0%"),
        ({"requested_bytes": 1.006}, "bytes requested 1 1.006 +0.6%"),
        ({"float64_instructions": 0.25}, "float64 0 0.25 from zero"),
        ({"registers": 67}, "registers 64 67"),
        ({"resident_warps": 16}, "resident warps 32 16"),
        ({"active_sms": 8}, "active SMs 132 8"),
    ],
)
def test_compare_fails_on_a_worse_cost_unless_it_is_a_peer(run_compare, name, status, costs, message):
    result = run_compare(
        make_single_run(make_counted_outcome(), name, **EMULATED_HARDWARE),
        make_single_run(make_counted_outcome(**costs), name, **EMULATED_HARDWARE),
    )
    assert message in " ".join(result.output.split())
    assert result.exit_code == status == ("REGRESSION" in result.output)
    assert "1 with costs" in result.output


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"instructions": 3.0}, "-25.0%"),
        ({"blocks": 2000}, "1 other change"),
        ({"resident_warps": 64}, "1 other change"),
        ({"registers": 66, "instructions": 4.05}, "nothing changed"),
    ],
)
def test_compare_passes_cost_changes_that_are_not_regressions(run_compare, costs, message):
    result = run_compare(
        make_single_run(make_counted_outcome(), **EMULATED_HARDWARE),
        make_single_run(make_counted_outcome(**costs), **EMULATED_HARDWARE),
    )
    assert result.exit_code == 0
    assert message in result.output


@pytest.mark.parametrize(
    "other",
    [
        EMULATED_HARDWARE | {"gpu": "Emulated T4", "compute_capability": 75},
        EMULATED_HARDWARE | {"multiprocessors": 4},
        {},
    ],
)
def test_compare_skips_costs_from_different_gpus(run_compare, other):
    result = run_compare(
        make_single_run(make_counted_outcome(), **other),
        make_single_run(make_counted_outcome(launches=2), **EMULATED_HARDWARE),
    )
    assert result.exit_code == 0
    assert "Costs are not compared" in result.output


def test_compare_accepts_unknown_operations_and_markup_in_names(run_compare):
    old, new = (
        make_run(make_measurement({"[/red]": make_timed_outcome(time)}, operation="sparsemax")) for time in (100, 200)
    )
    result = run_compare(old, new)
    assert result.exit_code == 1
    assert "sparsemax" in result.output
    assert "[/red]" in result.output


@pytest.mark.parametrize(
    "new",
    [
        make_run(),
        make_run(make_measurement({"softwarp": make_timed_outcome(9)}, (3, 5))),
        make_single_run(make_timed_outcome(9), USER_FUNCTION),
    ],
)
def test_compare_rejects_runs_with_nothing_in_common(run_compare, new):
    assert_one_line_error(run_compare(make_single_run(make_timed_outcome(9)), new), "nothing in common")


@pytest.mark.parametrize("threshold", ["-1", "nan", "inf", "five", "2,5"])
def test_compare_rejects_an_invalid_threshold_in_one_line(run_compare, threshold):
    assert_one_line_error(
        run_compare(
            make_single_run(make_timed_outcome(9)), make_single_run(make_timed_outcome(9)), "--threshold", threshold
        ),
        "a percentage",
    )


@pytest.mark.parametrize(
    ("text", "message"), [(None, "cannot read"), ('{"format": 1, "hard', "not a valid"), ('{"format": 99}', "upgrade")]
)
def test_compare_rejects_an_unreadable_run_file_in_one_line(tmp_path, text, message):
    if text:
        (tmp_path / "bad").write_text(text)
    assert_one_line_error(
        invoke_cli("compare", *save_runs(tmp_path, {"old": make_single_run(make_timed_outcome(9))}), tmp_path / "bad"),
        message,
    )
