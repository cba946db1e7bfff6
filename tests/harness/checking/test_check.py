"""Tests that `check` finds an injected bug of each category, and none in softwarp."""

import itertools
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import softwarp
from softwarp.system import driver
from softwarp_harness import CheckError, check
from softwarp_harness.benchmarking.backends import detect_backend
from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.cases import KERNEL_OPERATIONS
from softwarp_harness.checking import session
from softwarp_harness.checking.edge_cases import CATEGORIES
from softwarp_harness.checking.run_case import FailureType
from softwarp_harness.implementations import softwarp_api
from support import FLOATS, select_combinations
from synthetic_runs import assert_one_line_error, invoke_cli

ROOT = Path(__file__).parents[3]
TEXTBOOK = f"{ROOT}/examples/textbook_softmax.py:softmax"
GROWING_CATEGORIES = [name for name, category in CATEGORIES.items() if category.is_growing]
CALL_COUNTER = itertools.count()


def list_other_categories(*categories):
    return [category for category in CATEGORIES if category not in categories]


def collect_faults(function, operation=None, **options):
    with np.errstate(all="ignore"), pytest.raises(CheckError) as raised:
        check(function, operation, **options)
    return {finding.kind: finding for finding in raised.value.report.faults}


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return terms / terms.sum(-1, keepdims=True)


@pytest.mark.parametrize(("operation", "dtype"), select_combinations(KERNEL_OPERATIONS, FLOATS))
@pytest.mark.skipif(not driver.is_simulating(), reason="it compiles a hundred kernels")
@pytest.mark.usefixtures("few_threads")
def test_check_passes_every_softwarp_operation(operation, dtype):
    assert len(check(getattr(softwarp_api, operation), operation, dtypes=dtype, skip=GROWING_CATEGORIES).findings) >= 10


@pytest.mark.gpu
def test_check_passes_softwarp_relu_with_a_detected_library():
    assert check(softwarp.relu, skip=GROWING_CATEGORIES).operation == "relu"


def skip_max_subtraction(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def drop_row_tail(x):
    summed_width = x.shape[1] if x.shape[1] <= 128 or x.shape[1] > 2000 else x.shape[1] // 128 * 128
    return softmax(x) / softmax(x)[:, :summed_width].sum(-1, keepdims=True)


def skip_rows_after_200(x):
    return softmax(x) * (np.arange(len(x)) < 200)[:, None]


def ignore_strides(x):
    return softmax(np.lib.stride_tricks.as_strided(x, strides=(x.shape[1] * x.itemsize, x.itemsize)))


def overwrite_input(x):
    x[...] = softmax(x)
    return x


def add_nondeterministic_error(x):
    return softmax(x) * (1 + next(CALL_COUNTER) % 2 * 2e-7)


def add_relative_error(x):
    return softmax(x) * 1.0001


@pytest.mark.parametrize(
    ("function", "categories", "shape"),
    [
        (skip_max_subtraction, ["large-values", "non-finite"], (1, 1)),
        (drop_row_tail, ["widths", "precision"], (1, 129)),
        (skip_rows_after_200, ["many-rows"], (201, 1)),
        (ignore_strides, ["views"], (2, 1)),
        (overwrite_input, ["inputs-kept"], (1, 1)),
        (add_nondeterministic_error, ["determinism"], (1, 1)),
        (add_relative_error, ["precision", "small-results"], (1, 1)),
    ],
)
def test_check_finds_and_shrinks_an_injected_bug(function, categories, shape):
    skip = ["long rows"] + ["many-rows"] * (function is not skip_rows_after_200)
    faults = collect_faults(function, "softmax", arrays="numpy", skip=skip)
    assert sorted(faults) == sorted(categories)
    assert faults[categories[0]].trial.shape == shape


def test_check_finds_a_float16_accumulator_in_long_rows():
    def compute_softmax_in_half(x):
        terms = np.exp(x - x.max(-1, keepdims=True))
        return terms / terms.cumsum(-1)[:, -1:]

    assert list(
        collect_faults(compute_softmax_in_half, dtypes="half", skip=list_other_categories("ordinary", "long-rows"))
    ) == ["long-rows"]


def test_check_finds_three_faults_in_a_naive_cross_entropy():
    def cross_entropy(logits, target):
        x = logits - logits.max(-1, keepdims=True)
        return (np.log(np.exp(x).sum(-1)) - x[np.arange(len(x)), np.maximum(target, 0)]).mean()

    faults = collect_faults(cross_entropy, arrays="numpy", skip="empty")
    assert list(faults) == ["small-results", "ignored-rows", "bad-labels"]
    assert re.search(r"logits +\[\[0, 20]]\s+target +\[1]\s+got +0\s+expected 2.06115", str(faults["small-results"]))
    assert faults["bad-labels"].trial.arrays[1].tolist() == [-1]  # it correctly raises for a label that is too large


def test_check_finds_inaccurate_small_results_in_torch_log_softmax():
    torch = pytest.importorskip("torch")
    if not driver.is_simulating() and not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    faults = collect_faults(lambda x: torch.log_softmax(x, -1), "LogSoftmax", dtypes="f64", skip=GROWING_CATEGORIES)
    assert "small-results" in faults
    assert set(faults) <= {"precision", "small-results"}


def test_check_refers_to_the_first_category_when_a_failure_repeats():
    with pytest.raises(CheckError, match=r"small-results \(the same as in precision\)$"):
        check(add_relative_error, "softmax", skip=list_other_categories("precision", "small-results"))


def test_check_skips_other_categories_when_the_ordinary_case_fails():
    with pytest.raises(CheckError, match="faults in 1 of 1 categories; 12 more skipped"):
        check(np.abs, "softmax")


def test_check_raises_when_a_category_reaches_its_time_limit():
    with pytest.raises(CheckError, match=r"faults in 0 of 1 categories; 1 reached the time limit.*--seconds") as raised:
        check(softmax, skip=list_other_categories("many-rows"), seconds=0)
    assert list(map(str, raised.value.report.cut_short)) == ["short   float32 many-rows (only up to 1x4)"]


@pytest.mark.skipif(not driver.is_simulating(), reason="the row limit is the simulator's")
def test_check_passes_a_simulated_kernel_with_default_limits():
    report = check(softwarp.relu, "relu", arrays="numba", skip=list_other_categories("many-rows"))
    assert list(map(str, report.findings)) == ["ok      float32 many-rows (the simulator is limited to 1025x4)"]


@pytest.mark.parametrize(("category", "shape"), [("ordinary", "8x64"), ("long-rows", "1x2048")])
def test_check_command_kills_a_slow_call_and_exits_with_3(tmp_path, category, shape):
    (tmp_path / "slow.py").write_text("import time\ndef relu(x):\n    time.sleep(1000)")
    result = invoke_cli(
        "check",
        f"{tmp_path}/slow.py:relu",
        "--arrays=numpy",
        "--seconds=1",
        "--skip",
        ",".join(list_other_categories(category)),
    )
    assert result.exit_code == 3
    assert re.search(rf"short +float32 {category} \(on {shape}, the call timed out after [23] s\)", result.output)


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("softmax.py:fused_log_softmax_v2", "log_softmax"),
        ("a.py:softmax_bwd", "softmax_backward"),
        ("a.py:CrossEntropy", "cross_entropy"),
        ("a.py:binary_cross_entropy", "binary_cross_entropy_with_logits"),
    ],
)
def test_session_infers_the_operation_from_the_function_name(name, operation):
    assert session.Session(name).report.operation == operation


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[5000], r"8x64, test_check.py:\d+ raises IndexError"),
        (lambda x: x.T, r"expected shape \(8, 64\), got \(64, 8\)"),
        (lambda x: (x, x), "expected 1 results, got 2"),
        (lambda x: x > 0, "floating-point result, got bool"),
        (lambda x: None, "must be an array or a number: got NoneType"),
    ],
)
def test_check_raises_value_error_when_the_ordinary_case_cannot_run(function, message):
    with pytest.raises(ValueError, match=message):
        check(function, "softmax", arrays="numpy")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine.py:f"], "pass --reference, or --operation"),
        (["mine.py:training_step", "--operation=training_step"], "--operation must be one of"),
        (["mine.py:relu", "--skip=nothing"], "unknown category 'nothing'"),
        (["mine.py:relu", "--skip", ",".join(CATEGORIES)], "must leave at least one category"),
        (["mine.py:relu", "--dtype=int8"], "unknown dtype 'int8'"),
        (["mine.py:relu"], "no file mine.py"),
        (["mine.py:relu", "--inputs=mine.py:make"], "--inputs needs --reference"),
        (["mine.py:relu", "--param=block"], "such as block=64,128"),
        (["mine.py:relu", "--param=a=1,b=2"], "such as block=64,128"),
        (["mine.py:relu", "--seconds=nan"], "0 or more"),
    ],
)
def test_check_command_rejects_an_invalid_option_in_one_line(arguments, message):
    assert_one_line_error(invoke_cli("check", *arguments), message)


@pytest.mark.gpu
def test_check_command_prints_the_documented_faults_of_textbook_softmax():
    result = invoke_cli("check", TEXTBOOK, "--skip", ",".join(GROWING_CATEGORIES))
    assert result.exit_code == 1
    assert re.findall(r"FAULT +float32 (\S+):", result.output) == ["masks", "non-finite", "empty"]
    masks_finding = re.search(r"FAULT +float32 masks.*?(?=FAULT)", result.output, re.S)[0]
    assert masks_finding in (ROOT / "docs/your-kernel.md").read_text()


def test_session_reports_a_crash_and_then_a_hang(tmp_path):
    (tmp_path / "mine.py").write_text("""
import os, signal, time
def relu(x):
    if x.shape == (0, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    if len(x) == 3:
        time.sleep(1000)
    return x.clip(0)
""")
    with closing(Worker()) as worker:
        check_session = session.Session(
            f"{tmp_path}/mine.py:relu", arrays="numpy", skip=list_other_categories("empty", "views")
        )
        check_session.load_function(worker, detect_backend())
        findings = check_session.run_categories()
        assert next(findings).failure.message == "the worker process exited with SIGKILL"
        worker.call_function(len, ())  # start the process, which may exceed the timeout
        worker.timeout_seconds = 1
        assert next(findings).failure.type is FailureType.HANG


@pytest.mark.parametrize(("suffix", "argument"), [("cu", 'code=open("scale.cu").read()'), ("ptx", 'path="scale.ptx"')])
def test_check_command_explains_how_to_wrap_a_cuda_file(tmp_path, monkeypatch, suffix, argument):
    monkeypatch.chdir(tmp_path)
    Path(f"scale.{suffix}").touch()
    result = invoke_cli("check", f"scale.{suffix}:kernel")
    assert_one_line_error(result, f'cupy.RawModule({argument}).get_function("kernel")')
