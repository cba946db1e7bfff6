"""These tests cover `softwarp tune`, with timers that return fixed times."""

import math
import os
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import read_policy_entries
from softwarp.planning.thresholds import override_thresholds
from softwarp.spec.hardware import H100, Hardware
from softwarp_harness.cases import Case
from softwarp_harness.cases.presets import PRESETS, list_requested_cases
from softwarp_harness.cli import app
from softwarp_harness.commands import tune as command
from softwarp_harness.common.processes import set_active_implementation
from softwarp_harness.implementations.warmup import plan_case_launches
from softwarp_harness.tuning import search as search_module
from softwarp_harness.tuning.policy_file import make_entry, save_entry
from softwarp_harness.tuning.search import run_searches, start_search
from support import run_python

CASE = Case("softmax", "float32", (5, 700))
FAST, SLOW, FAULTY = (LayoutChoice("register", 64, threads_per_row) for threads_per_row in (32, 64, 16))


@pytest.fixture(autouse=True)
def policy_path(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTWARP_POLICY_DIR", str(tmp_path))
    return tmp_path / "sm_90.json"


def look_up_seconds(seconds, name, function):
    return {repr(choice): value for choice, value in seconds.items()}.get(name, 1)


def measure_without_gpu(case, overrides, timer, repeats):
    """Look up each time, and exit the process on a candidate whose time is None."""
    for name in overrides:
        set_active_implementation(name)
        if timer(name, None) is None:
            os._exit(9)
    return {name: timer(name, None) for name in overrides}


@pytest.fixture
def search_without_gpu(monkeypatch):
    monkeypatch.setattr(search_module, "_compile_candidates", lambda searches, hardware: None)
    monkeypatch.setattr(search_module, "_measure_candidates", measure_without_gpu)

    def run_search(seconds, deadline=math.inf):
        return list(run_searches([start_search(CASE, H100)], H100, deadline, partial(look_up_seconds, seconds)))

    return run_search


@pytest.mark.parametrize("hardware", [H100, Hardware((8, 0), 108)], ids=["sm_90", "sm_80"])
def test_candidates_launch_distinct_kernels_for_every_preset(hardware):
    for case in list_requested_cases(["cross_entropy_with_grad"], ["bfloat16"], [], list(PRESETS)):
        search = start_search(case, hardware)
        variants = set()
        for candidate in search.candidates[1:]:
            with override_thresholds(search.make_thresholds(candidate)):
                variants.add(tuple(launch.variant for launch in plan_case_launches(case, hardware)))
        assert len(variants) >= max(len(search.candidates) - 3, 4), case  # two splits may fit a segment alike


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({FAST: 0.99}, None),
        ({FAST: 0.9, SLOW: 0.95}, FAST),
        ({FAST: 0.9, replace(FAST, cache_hint="st.cs"): 0.899}, FAST),
        ({FAST: 0.9, replace(FAST, cache_hint="st.cs"): 0.8}, replace(FAST, cache_hint="st.cs")),
    ],
)
def test_search_selects_only_a_clearly_faster_candidate(search_without_gpu, seconds, expected):
    (search,) = search_without_gpu(seconds)
    assert (search.winner and search.winner.layout) == expected


def test_search_reports_a_crashing_candidate_and_continues(search_without_gpu):
    (search,) = search_without_gpu({FAULTY: None, FAST: 0.5})
    assert search.winner.layout == FAST
    assert list(search.failures) == [FAULTY]
    assert "status 9" in search.failures[FAULTY]


def test_search_raises_if_the_current_layout_fails(search_without_gpu):
    with pytest.raises(RuntimeError, match="fails with its current layout"):
        search_without_gpu({None: None})


def test_search_starts_nothing_after_the_deadline(search_without_gpu):
    assert search_without_gpu({}, deadline=0) == []


def test_measure_candidates_rejects_a_wrong_result(monkeypatch):
    monkeypatch.setattr(search_module, "make_device_inputs", lambda case: case.make_inputs())
    monkeypatch.setattr(search_module, "synchronize_device", lambda: None)
    monkeypatch.setattr(search_module, "run_softwarp", lambda case, x: [x])
    overrides = {"wrong": start_search(CASE, H100).make_thresholds(FAST)}
    with pytest.raises(ValueError, match="its result is wrong"):
        search_module._measure_candidates(CASE, overrides, partial(look_up_seconds, {}), 1)


def test_save_entry_replaces_only_the_entry_for_the_same_calls(policy_path):
    few_rows = start_search(CASE, H100).problem
    many_rows = start_search(CASE._replace(shape=(100_000, 700)), H100).problem
    for problem, choice in (many_rows, SLOW), (few_rows, SLOW), (many_rows, FAST):
        save_entry(policy_path, make_entry(problem, choice), "NVIDIA H100")
    assert [(entry.columns, entry.rows, entry.layout) for entry in read_policy_entries(policy_path)] == [
        ((641, 768), (5, 8), SLOW),
        ((641, 768), None, FAST),
    ]


def test_save_entry_preserves_a_damaged_file(policy_path):
    policy_path.write_text("{notes")
    with pytest.raises(ValueError, match="cannot update the policy"):
        save_entry(policy_path, make_entry(start_search(CASE, H100).problem, FAST), "NVIDIA H100")
    assert policy_path.read_text() == "{notes"


def test_start_search_rejects_an_elementwise_operation():
    with pytest.raises(ValueError, match="relu float32 5x700 has no layout to tune"):
        start_search(CASE._replace(operation="relu"), H100)


@pytest.mark.needs_gpu
def test_tune_writes_a_policy_that_a_new_process_uses(monkeypatch):
    monkeypatch.setenv("SOFTWARP_EMULATOR_REHEARSAL", "1")  # otherwise it refuses the emulator
    monkeypatch.setattr(search_module, "list_candidates", lambda problem, hardware: [SLOW, FAST])
    monkeypatch.setattr(command, "run_searches", partial(run_searches, timer=partial(look_up_seconds, {FAST: 0.5})))
    result = CliRunner().invoke(app, ["tune", "softmax", "--shape", "5x700", "--dtype", "f32"])
    assert result.exit_code == 0, result.output
    assert "(2.00x) with register, 64 threads per block, 32 per row" in " ".join(result.output.split())
    assert "failed" not in result.output

    completed = run_python("""
import numpy, softwarp
from softwarp.runtime.dry_run import collect_launches
from softwarp.system import driver
with collect_launches(driver.get_gpu(0).hardware) as launches:
    softwarp.softmax(numpy.empty((6, 710), "float32"))
print(*launches[0].variant.layout[:3])
""")
    assert completed.stdout.split() == ["register", "64", "32"], completed.stderr
