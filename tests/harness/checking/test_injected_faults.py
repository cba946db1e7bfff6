"""Tests that `check` identifies bugs injected into compiled kernels, and passes correct ones, in the emulator."""

import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from softwarp_harness import emulator
from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.cases import Case
from softwarp_harness.cases.definitions import Definition
from softwarp_harness.cases.loading import load_function
from softwarp_harness.checking.edge_cases import CATEGORIES
from softwarp_harness.checking.session import Session
from softwarp_harness.implementations import user

pytestmark = pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")

KERNELS = Path(__file__).parent / "kernels"
DEFINITIONS = KERNELS / "definitions.py"
LINE_PATTERNS = {"numba": r"in_numba\.py:\d+", "cuda_c": r"line \d+ of its CUDA C"}
# For each fault: the function, the category that reveals it, and the message, in which @ is a source line.
FAULTS = {
    "NON_ATOMIC_SUM": (
        "sum_squares",
        "ordinary",
        "block 1.* at @: a race on global memory: it reads .* by block 0.* at @",
    ),
    "GLOBAL_SCRATCH": (
        "layer_norm",
        "ordinary",
        "block 1.* at @: a race on global memory: it writes .* block 0.* at @",
    ),
    "NO_BARRIER": ("layer_norm", "ordinary", "at @.*: a race on shared .* at @.*, with no barrier"),
    "WRITE_OVERRUN": ("layer_norm", "ordinary", "at @: a 4-byte write is outside"),
    "READ_OVERRUN": ("layer_norm", "ordinary", "at @: a 4-byte read is outside"),
    "SKIP_LAST_COLUMN": ("layer_norm", "ordinary", "is nan, not 0: it may never be written"),
    "ROWS_ON_Y": ("layer_norm", "many-rows", "a GPU rejects the launch: the grid.*65535"),
    "ONE_PASS_VARIANCE": ("layer_norm", "large-values", r"element \[0, \d+] is"),
}


@pytest.fixture(scope="module")
def emulated_worker():
    with closing(Worker(environment=emulator.build_environment())) as worker:
        yield worker


def run_check(worker, language, function, categories=CATEGORIES, fault=None, reference=None, **options):
    reference = reference or function
    inputs = f"{DEFINITIONS}:make_x_and_weight" if reference.endswith("norm") else None
    session = Session(
        f"{KERNELS}/in_{language}.py:{function}",
        definition=Definition(f"{DEFINITIONS}:{reference}", inputs),
        skip=CATEGORIES.keys() - categories,
        params=fault and {"fault": load_function(f"{DEFINITIONS}:{fault}")},
        **options,
    )
    session.load_function(worker, choose_backend("sm_90"))
    list(session.run_categories())
    return session.report


@pytest.mark.parametrize("language", LINE_PATTERNS)
@pytest.mark.parametrize("fault", FAULTS)
def test_check_identifies_an_injected_fault(emulated_worker, language, fault):
    function, category, message = FAULTS[fault]
    (finding,) = run_check(
        emulated_worker, language, function, [category], fault, seconds=0 if CATEGORIES[category].is_growing else None
    ).faults
    assert re.search(message.replace("@", LINE_PATTERNS[language]), finding.failure.message), finding


@pytest.mark.parametrize(
    ("language", "message"),
    [("numba", r"Numba cannot compile the kernel: .*'sqroot'"), ("cuda_c", 'NVRTC cannot .*line 2.*"sqroot"')],
)
def test_check_reports_a_compile_error_as_a_fault(emulated_worker, language, message):
    (finding,) = run_check(emulated_worker, language, "call_undefined_function", reference="gelu").faults
    assert re.search(message, finding.failure.message), finding


@pytest.mark.parametrize(
    ("language", "function", "library"),
    [
        ("numba", "layer_norm", "Numba"),
        ("numba", "rms_norm", "Numba"),
        ("cuda_c", "layer_norm", "CuPy"),
        ("triton", "gelu", "PyTorch"),
    ],
)
def test_check_passes_a_correct_kernel_and_detects_its_library(emulated_worker, language, function, library):
    if language == "triton":
        pytest.importorskip("torch")
        pytest.importorskip("triton")
    categories = (
        CATEGORIES.keys() if language == "triton" else CATEGORIES.keys() - {"many-rows"}
    )  # 70000 blocks take seconds
    report = run_check(emulated_worker, language, function, categories)
    assert {finding.status for finding in report.findings} == {"ok"}, report
    assert len(report.findings) >= 11
    assert report.environment == f"Emulated H100, with {library} arrays (auto-detected; --arrays overrides it)"


@pytest.mark.parametrize(("language", "library"), [("numba", "Numba"), ("cuda_c", "CuPy")])
def test_check_passes_an_atomic_sum_on_device_arrays(emulated_worker, language, library):
    """The Numba function returns `loss.copy_to_host()[0]`, and the CuPy one an array of one element."""
    report = run_check(emulated_worker, language, "sum_squares", ["ordinary", "widths"])
    assert not report.faults, report
    assert f"with {library} arrays" in report.environment


@pytest.mark.parametrize(
    ("language", "function", "message"),
    [("cub", "sort_tiles", "a race on shared"), ("grid_group", "sum_squares", "a race on global memory")],
)
def test_check_passes_a_collective_kernel_only_with_its_barrier(emulated_worker, language, function, message):
    report = run_check(emulated_worker, language, function, ["ordinary", "non-finite"])
    assert [finding.status for finding in report.findings] == ["ok", "ok"], report
    (finding,) = run_check(emulated_worker, language, function, ["ordinary"], "NO_BARRIER").faults
    assert message in finding.failure.message, finding


def test_check_reports_no_race_in_a_triton_reduction(emulated_worker):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    assert [finding.status for finding in run_check(emulated_worker, "triton", "rms_norm", ["ordinary"]).findings] == [
        "ok"
    ]


@pytest.mark.parametrize(
    ("function", "expected_pattern"),
    [
        ("gelu_wrong_in_one_config", r"is 0, not .*\n +autotune configuration: tuned_gelu_kernel with STORED=1\b"),
        ("gelu_autotuned_in_place", r"element .* is .*\n +smallest failing input"),
        ("gelu_without_gdc_wait", r"in_triton.py:\d+: a race .* reads what the caller's previous kernel wrote"),
        ("gelu_autotuned", "^ok"),
        ("gelu_with_gdc_wait", "^ok"),
    ],
)
def test_check_detects_bugs_in_triton_autotuning_and_dependent_launches(emulated_worker, function, expected_pattern):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    (finding,) = run_check(emulated_worker, "triton", function, ["ordinary"], reference="gelu", arrays="torch").findings
    assert re.search(expected_pattern, str(finding)), finding


def test_check_links_numba_bfloat16_with_line_info_enabled(emulated_worker):
    assert not run_check(emulated_worker, "numba", "gelu", ["ordinary"], dtypes="bf16").faults


def test_check_ignores_a_race_when_races_is_false(emulated_worker):
    assert not run_check(emulated_worker, "cuda_c", "sum_squares", ["ordinary"], "NON_ATOMIC_SUM", races=False).faults


@pytest.fixture(scope="module")
def rehearsal_worker():
    """Yield a worker that treats the emulator as a real GPU, which allows any access within the memory pool."""
    with closing(Worker(environment=emulator.build_environment(rehearse=True))) as worker:
        yield worker


@pytest.mark.parametrize("language", LINE_PATTERNS)
def test_check_detects_an_overrun_with_redzones_on_a_gpu(rehearsal_worker, language):
    write_message, read_message = (
        run_check(rehearsal_worker, language, "layer_norm", ["ordinary"], fault).faults[0].failure.message
        for fault in ("WRITE_OVERRUN", "READ_OVERRUN")
    )
    assert write_message == "a kernel writes out of bounds, up to 4 bytes past the end of an array of 4 bytes"
    assert "is nan" in read_message
    assert not run_check(rehearsal_worker, language, "layer_norm", ["ordinary", "views", "empty"]).faults


def test_measure_case_times_only_the_correct_variant_and_excludes_out(rehearsal_worker):
    definition = Definition(f"{DEFINITIONS}:layer_norm", f"{DEFINITIONS}:make_x_and_weight")
    params = {"fault": [0, load_function(f"{DEFINITIONS}:SKIP_LAST_COLUMN")]}
    variants = rehearsal_worker.load_user_code(user.load_variants, [f"{KERNELS}/in_cuda_c.py:layer_norm"], None, params)
    correct, wrong, copy = rehearsal_worker.measure_case(
        Case("norm", "float32", (8, 64), definition), variants
    ).outcomes.values()
    assert [bool(outcome.samples) for outcome in (correct, wrong, copy)] == [True, False, True]
    assert (correct.arrays, correct.extra_bytes, wrong.status) == ("cupy", 512, "wrong")  # its scratch array


SCRIPT = """
import softwarp_harness
from definitions import NON_ATOMIC_SUM, sum_squares
import in_cuda_c

try:
    softwarp_harness.check(lambda x: in_cuda_c.sum_squares(x, NON_ATOMIC_SUM), reference=sum_squares)
except softwarp_harness.CheckError as error:
    print(error)
run = softwarp_harness.bench("sum_squares", in_cuda_c.sum_squares, reference=sum_squares, shapes="8x64", dtypes="f32")
print(run.hardware["name"], run.measurements[0].outcomes["sum_squares"].costs.launches)
"""


@pytest.mark.skipif(emulator.is_active(), reason="the script must start outside the emulator")
def test_check_and_bench_use_the_emulator_from_an_unguarded_script(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(KERNELS), prepend=":")
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False)
    assert "a race on global memory" in result.stdout, result.stderr
    assert result.stdout.endswith("Emulated H100 1\n"), result.stderr


def test_check_explains_an_assertion_of_is_cuda(emulated_worker, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "wrapper.py").write_text("def relu(x):\n    assert x.is_cuda\n")
    session = Session(f"{tmp_path}/wrapper.py:relu", arrays="torch")
    session.load_function(emulated_worker, choose_backend("sm_90"))
    with pytest.raises(ValueError, match=r"wrapper.py:2 raises AssertionError: .* remove the assertion of is_cuda"):
        list(session.run_categories())
