"""Tests `softwarp warmup` and `softwarp sweep`."""

import pytest

from softwarp.runtime.dry_run import collect_launches
from softwarp.system import driver
from softwarp_harness.benchmarking import hardware
from softwarp_harness.cases import Case, as_result_tuple
from softwarp_harness.implementations import SOFTWARP, warmup
from softwarp_harness.implementations.interchange import to_library
from softwarp_harness.implementations.staging import bind_inputs
from softwarp_harness.implementations.warmup import parse_architecture
from softwarp_harness.references.accuracy import assert_within_tolerance
from softwarp_harness.sweeping.sweep_cases import list_sweep_cases
from support import run_python, to_device, to_host
from synthetic_runs import assert_one_line_error, invoke_cli


def test_parse_architecture_accepts_targets_capabilities_and_gpu_names():
    assert {parse_architecture(text).target for text in ("sm_90", "SM90", "9.0", " H100", "sm_90a", "90")} == {(9, 0)}
    assert [parse_architecture(text).target for text in ("sm_120", "T4", "10.0")] == [(12, 0), (7, 5), (10, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["warmup", "--arch", "sm_70"], "sm_75 or newer"),
        (["warmup", "training_step", "--arch", "90"], "no kernels of its own"),
        (["warmup", "language_model_step", "--arch", "90"], "language_model_step has no kernels of its own"),
        (["warmup", "linear_cross_entropy_768", "--arch", "90"], "linear_cross_entropy_768 has no kernels of its own"),
        (["warmup", "token_stats", "--shape", "1x1073741824", "--arch", "90"], "fewer than 2^30 classes"),
        (["memory", "--limit", "lots"], "got 'lots'"),
        (["sweep", "softmin"], "no case name contains all of WORDS: got 'softmin'"),
        *([(["warmup"], "--arch is required")] * (not driver.is_gpu_present())),
    ],
)
def test_command_rejects_an_invalid_option_in_one_line(arguments, message):
    assert_one_line_error(invoke_cli(*arguments), message)


@pytest.mark.needs_gpu
def test_warmup_lets_the_first_call_run_without_numba(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTWARP_CACHE_DIR", str(tmp_path))
    result = invoke_cli("warmup", "cross_entropy", "--shape", "40000x10", "--dtype", "f32")
    assert result.output.startswith("2 kernels")
    code = """
import sys, numpy, softwarp
print(softwarp.cross_entropy(numpy.zeros((50000, 10), "float32"), numpy.zeros(50000, int)), "numba" in sys.modules)
"""
    loss, is_numba_imported = run_python(code).stdout.split()
    assert (float(loss), is_numba_imported) == (pytest.approx(2.302585), "False")


def test_warmup_fills_the_cache_without_a_gpu(tmp_path, monkeypatch):
    pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    monkeypatch.setenv("SOFTWARP_CACHE_DIR", str(tmp_path))
    result = invoke_cli("warmup", "relu", "--arch", "t4", "--shape", "9x8", "--shape", "99x80", "--dtype", "bf16")
    assert (result.output, len(list(tmp_path.iterdir()))) == (f"1 kernels for sm_75 are in {tmp_path}\n", 1)


def test_warmup_fails_when_a_cache_entry_cannot_be_written(tmp_path, monkeypatch):
    pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    monkeypatch.setenv("SOFTWARP_CACHE_DIR", str(tmp_path))
    arguments = "warmup", "relu", "--arch", "t4", "--shape", "9x8", "--dtype", "bf16"
    assert invoke_cli(*arguments).exit_code == 0
    (entry,) = tmp_path.iterdir()
    entry.unlink()
    entry.mkdir()  # the cache directory stays writable, as on a full disk
    result = invoke_cli(*arguments)
    assert result.exit_code == 2
    assert f"cannot save to {tmp_path}" in result.output


@pytest.mark.parametrize(
    "operation", ["linear_cross_entropy", "linear_token_stats", "linear_gather_log_softmax", "linear_distillation_loss"]
)
def test_warmup_compiles_the_kernels_that_a_last_layer_launches(operation, monkeypatch):
    pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    pytest.importorskip("torch")
    compiled_launches = []
    monkeypatch.setattr(
        "softwarp_harness.commands.warmup.compile_launches",
        lambda launches, target: map(compiled_launches.append, launches),
    )
    assert invoke_cli("warmup", operation, "--shape", "40x32x1001", "--dtype", "f32", "--arch", "90").exit_code == 0
    case = Case(operation, "float32", (40, 1001))
    with collect_launches() as launches:
        bind_inputs(
            SOFTWARP.get_function(operation), [to_library(array, "torch").cpu() for array in case.make_inputs()]
        )()
    assert launches
    assert len(warmup.deduplicate_launches([*compiled_launches, *launches])) == len(compiled_launches)


@pytest.mark.needs_gpu
def test_sweep_command_sorts_cases_by_distance_from_their_target():
    result = invoke_cli("sweep", "float32", "SOFTMAX", "--mebibytes", "0.1")
    assert result.exit_code == 0, result.output
    distances = [float(line.split()[0]) for line in result.stdout.splitlines() if "softmax float32" in line]
    assert ("of the copy rate" in result.stdout) != hardware.is_emulating()
    assert len(distances) == 2
    assert distances == sorted(distances, reverse=True)


def test_every_sweep_case_plans_at_least_one_launch():
    for sweep_case in list_sweep_cases():
        arrays, options = sweep_case.build_arguments(list(sweep_case.make_case(64).make_inputs()))
        with collect_launches() as launches:
            sweep_case.bind_call(arrays, options)()
        assert launches


@pytest.mark.parametrize(
    "sweep_case", list_sweep_cases(lambda sweep_case: sweep_case.cols in (3, 31) and any(sweep_case[3:])), ids=str
)
def test_sweep_case_with_options_matches_its_reference(sweep_case):
    arrays, options = sweep_case.build_arguments(list(sweep_case.make_case(2000).make_inputs()))
    results = sweep_case.bind_call(list(map(to_device, arrays)), options)()
    for result, expected in zip(as_result_tuple(results), sweep_case.compute_expected(arrays, options), strict=True):
        assert_within_tolerance(to_host(result), expected)
