"""Tests that `check` keeps to declared preconditions, covers their boundaries, and suggests undeclared ones."""

import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from softwarp_harness import CheckError, check, emulator
from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.isolation import InProcessWorker, Worker
from softwarp_harness.cases import Case
from softwarp_harness.cases.definitions import Definition
from softwarp_harness.cases.preconditions import Preconditions
from softwarp_harness.checking.edge_cases import CATEGORIES, CaseFactory, UserCaseFactory
from softwarp_harness.checking.session import Session
from softwarp_harness.tracking.project import find_preconditions, find_project
from synthetic_runs import assert_one_line_error, invoke_cli

VECTORISED = f"{Path(__file__).parent}/kernels/vectorised.py:softmax"
MODULE_SOURCE = """
import numpy as np

def relu(x: np.ndarray):
    assert x.shape[1] % 4 == 0 and x.shape[1] <= 100
    return np.maximum(x, 0)

def sigmoid(x): ...
"""


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return terms / terms.sum(-1, keepdims=True)


def run_check(function, **options):
    with np.errstate(all="ignore"):
        try:
            return check(function, "softmax", arrays="numpy", skip="many-rows", **options)
        except CheckError as error:
            return error.report


def require_width(is_supported):
    def compute_softmax(x):
        if not is_supported(x.shape[1]):
            raise ValueError("unsupported width")
        return softmax(x)

    return compute_softmax


def list_widths(factory, category):
    return [edge_case.shape[1] for edge_case in CATEGORIES[category].generate_cases(factory)]


@pytest.mark.parametrize("operation", ["softmax", "cross_entropy", "binary_cross_entropy_with_logits", None])
@pytest.mark.parametrize(("multiple", "limit"), [(8, 4096), (6, 100), (1, 2), (1, 1), (4096, 4096)])
def test_every_category_generates_only_supported_widths(operation, multiple, limit):
    declared = Preconditions(multiple, limit)
    if operation:
        factory = CaseFactory(operation, "float32", declared)
    else:
        case = Case("softmax", "float32", (), Definition(softmax))
        factory = UserCaseFactory(case, declared, ["x"], InProcessWorker().call_function)
    for name, category in CATEGORIES.items():
        if factory.operation.startswith(category.operation_prefixes):
            widths = list_widths(factory, name)
            assert widths, name
            assert all(width % multiple == 0 and width <= limit for width in widths), (name, widths)


def test_widths_cover_both_sides_of_each_boundary_and_the_limit():
    factory = CaseFactory("softmax", "float32", Preconditions(8, 100_003))
    assert {8, 16, 24, 40, 120, 128, 136, 1016, 1024, 1032, 4104} <= set(list_widths(factory, "widths"))
    assert list_widths(factory, "long-rows")[-3:] == [99_992, 100_000, 100_000]


def test_widened_labels_follow_their_class_and_invalid_ones_stay_invalid():
    factory = CaseFactory("cross_entropy", "float32", Preconditions(8))
    logits, labels = factory.make_case([[1, 2, 3]] * 4, [1, 2, 3, -100]).arrays
    assert logits[0, labels[:2]].tolist() == [2, 3]
    assert labels[2:].tolist() == [8, -100]


def test_check_passes_views_with_an_aligned_offset_and_row_stride():
    layouts = set()

    def record_layout(x):
        layouts.add((x.ctypes.data - (x if x.base is None else x.base).ctypes.data, x.strides))
        return softmax(x)

    assert not run_check(record_layout, multiple_of=8, max_columns=64).faults
    assert {(32, (256, 4)), (0, (288, 4))} <= layouts
    assert all(offset % 32 == 0 and (strides[1] != 4 or strides[0] % 32 == 0) for offset, strides in layouts)


def test_shrinker_keeps_to_the_declared_multiple():
    def corrupt_column_20(x):
        return softmax(x) * (np.arange(x.shape[1]) != 20)

    report = run_check(corrupt_column_20, multiple_of=8)
    assert report.faults[0].trial.shape == (1, 24)
    assert not report.hints


@pytest.mark.parametrize(
    ("is_supported", "options", "expected"),
    [
        (lambda width: width % 2 == 0, {}, ["--multiple-of 2"]),
        (lambda width: width % 8 == 0 and width <= 4096, {}, ["--multiple-of 8"]),
        (lambda width: width % 8 == 0, {"multiple_of": 2}, ["--multiple-of 8"]),
        (lambda width: width % 8 == 0 and width <= 4096, {"multiple_of": 8}, ["--max-columns 4096"]),
        (lambda width: width <= 1000, {}, ["--max-columns 1000"]),
        (lambda width: width != 3, {}, []),
        (lambda width: width.bit_count() <= 1, {}, []),
    ],
)
def test_check_suggests_the_precondition_that_explains_the_faults(is_supported, options, expected):
    report = run_check(require_width(is_supported), **options)
    assert report.faults
    assert [hint.rpartition("pass ")[2] for hint in report.hints] == expected
    assert all(f"hint: {hint}" in str(report) for hint in report.hints)


@pytest.mark.parametrize("arrays", ["numpy", None])
def test_check_suggests_a_multiple_that_rejects_the_ordinary_input(arrays):
    def compute_softmax(x):
        assert isinstance(x, np.ndarray)
        assert x.shape[1] % 128 == 0
        return softmax(x)

    with pytest.raises(ValueError, match=r"(?s)cannot be checked.*pass --multiple-of 128$"):
        check(compute_softmax, arrays=arrays)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--multiple-of", 0], "multiple_of must be an integer from 1 to 65536: got 0"),
        (["--max-columns", -8], "max_columns must be an integer of at least multiple_of=1: got -8"),
        (["--multiple-of", 8, "--max-columns", 7], "at least multiple_of=8: got 7"),
    ],
)
def test_check_command_rejects_invalid_preconditions(options, message):
    assert_one_line_error(invoke_cli("check", VECTORISED, *options), message)


def write_project(directory, table):
    (directory / "kernel.py").write_text(MODULE_SOURCE)
    (directory / "pyproject.toml").write_text(
        "[tool.softwarp]\nmultiple_of = 4\n"
        f'[[tool.softwarp.track]]\nfunction = "kernel.py:relu"\noperation = "relu"\n{table}'
    )


def test_check_reads_preconditions_from_pyproject_unless_overridden(tmp_path):
    write_project(tmp_path, 'max_columns = 100\nshapes = ["8x96"]')
    assert find_preconditions(f"{tmp_path}/kernel.py:relu") == Preconditions(4, 100)
    assert find_preconditions(f"{tmp_path}/kernel.py:sigmoid") == Preconditions(4)
    relu = runpy.run_path(str(tmp_path / "kernel.py"), run_name="kernel")["relu"]
    assert check(relu, skip="many-rows").environment.endswith("on widths that are multiples of 4 and at most 100")
    with pytest.raises(CheckError, match="pass --multiple-of 4"):
        check(relu, skip="many-rows", multiple_of=1)


def test_find_project_rejects_a_shape_outside_the_preconditions(tmp_path):
    write_project(tmp_path, 'shapes = ["8x98"]')
    with pytest.raises(ValueError, match="must have widths that are multiples of 4: got 98"):
        find_project(tmp_path)


@pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")
def test_check_passes_a_vectorised_softmax_and_finds_each_injected_fault():
    def run_session(worker, **options):
        session = Session(VECTORISED, skip="many-rows", **options)
        session.load_function(worker, choose_backend("sm_90"))
        list(session.run_categories())
        return session.report

    with closing(Worker(environment=emulator.build_environment())) as worker:
        report = run_session(worker, preconditions=Preconditions(8, 4096), params={"fault": [0, 1, 2, 3]})
        undeclared_report = run_session(worker)
    smallest_shapes = {(finding.variant, finding.kind): finding.trial.shape for finding in report.faults}
    assert "fault=0" not in {variant for variant, _ in smallest_shapes}
    assert smallest_shapes["fault=1", "long-rows"] == (1, 4096)
    assert smallest_shapes["fault=2", "widths"] == (1, 264)
    assert smallest_shapes["fault=3", "large-values"] == (1, 8)
    assert undeclared_report.hints[0].endswith("--multiple-of 8")
