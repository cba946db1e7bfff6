"""Tests the `softwarp emulate` command and the emulator's activation."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

from softwarp_harness import emulator
from softwarp_harness.cli import app
from softwarp_harness.emulator import activation, environment, toolchain
from softwarp_harness.emulator.gpus import parse_architecture

needs_toolchain = pytest.mark.skipif(
    bool(emulator.get_unavailable_reason()), reason=str(emulator.get_unavailable_reason())
)

SCRIPT = """
import sys, cupy, numpy
y = cupy.asarray(numpy.int32([-1]))
cupy.RawKernel('extern "C" __global__ void write_index(int* y) { *y = threadIdx.x; }', "write_index")((1,), (8,), (y,))
print(cupy.cuda.Device().compute_capability, y.get()[0], sys.argv[1:], sys.shadowed_hook_ran)
sys.exit(7)
"""


@needs_toolchain
def test_emulate_forwards_script_arguments_and_exit_status(tmp_path, monkeypatch):
    (tmp_path / "my script.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.shadowed_hook_ran = True")
    (tmp_path / "log").write_text('{"kernel": "of an earlier run"}\n')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    options = "--arch", "a100", "--order", "reverse", "--no-races", "--log", "log"
    command = [sys.executable, "-m", "softwarp_harness", "emulate", *options, "--", "my script.py", "--log", "$HOME"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (7, "80 0 ['--log', '$HOME'] True\n"), result.stderr
    launch = json.loads((tmp_path / "log").read_text())
    assert (launch["kernel"], launch["bytes_written"]) == ("write_index", 32)


def assert_rejected(arguments, message):
    result = CliRunner().invoke(app, ["emulate", *map(str, arguments)])
    assert (result.exit_code, result.output.count("\n")) == (2, 1), result.output
    assert message in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_99", "python"], "no emulated architecture 'sm_99': choose from sm_75 (T4)"),
        (["--order", "random", "python"], "forward or reverse"),
        (["--devices", "0", "python"], "devices must be from 1 to 8: got 0"),
        (["nonesuch"], "a program on PATH or a .py file: got 'nonesuch'"),
    ],
)
def test_emulate_rejects_invalid_option_with_one_line_error(arguments, message):
    assert_rejected(arguments, message)


@needs_toolchain
def test_emulate_rejects_log_path_of_an_unrelated_file(tmp_path):
    (tmp_path / "script.py").write_text("original")
    assert_rejected(["--log", tmp_path / "script.py", "python"], "is not a log of launches")
    assert (tmp_path / "script.py").read_text() == "original"


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (sys, "platform", "darwin", "needs Linux"),
        (toolchain, "COMPILER", "nonesuch++", "needs a C++ compiler"),
        pytest.param(toolchain, "_find_cuda_headers", lambda: None, "cu13 or cu12 extra", marks=needs_toolchain),
    ],
)
def test_build_environment_names_the_missing_prerequisite(owner, name, value, message, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(RuntimeError, match=message.replace("+", r"\+")):
        emulator.build_environment()


def test_parse_architecture_accepts_alternative_spellings():
    assert {parse_architecture(text).name for text in ("sm_90", "SM90", "9.0", " H100", "sm_90a", "90")} == {"H100"}
    assert parse_architecture("RTX 5090").capability == (12, 0)


def test_activate_emulator_hides_its_variable_from_child_processes(monkeypatch):
    observed_values = []
    monkeypatch.setenv(environment.ARCHITECTURE_VARIABLE, "sm_80")
    monkeypatch.setattr(
        activation,
        "_start_emulator",
        lambda gpu: observed_values.append(os.environ.get(environment.ARCHITECTURE_VARIABLE)),
    )
    activation.activate_emulator()
    assert (observed_values, os.environ[environment.ARCHITECTURE_VARIABLE]) == ([None], "sm_80")


def test_ensure_cached_creates_content_once_for_concurrent_callers(tmp_path, monkeypatch):
    monkeypatch.setenv(toolchain.CACHE_VARIABLE, str(tmp_path / "cache"))
    calls = []

    def create_content():
        calls.append(None)
        time.sleep(0.1)
        return b"content"

    with ThreadPoolExecutor(3) as pool:
        contents = list(pool.map(lambda _: toolchain.ensure_cached("a.so", create_content).read_bytes(), range(3)))
    assert (contents, len(calls)) == ([b"content"] * 3, 1)


def test_ensure_cached_retries_after_create_content_fails(tmp_path, monkeypatch):
    monkeypatch.setenv(toolchain.CACHE_VARIABLE, str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        toolchain.ensure_cached("a.so", lambda: 1 / 0)
    assert toolchain.ensure_cached("a.so", lambda: b"content").read_bytes() == b"content"
    assert os.listdir(tmp_path) == ["a.so"]


NUMBA_SCRIPT = """
import numpy
from numba import cuda

@cuda.jit
def increment(x):
    x[cuda.threadIdx.x] += 1

x = cuda.to_device(numpy.zeros(2))
increment[1, 2](x)
print(x.copy_to_host())
"""
TRITON_SCRIPT = """
import torch, triton

@triton.testing.perf_report(triton.testing.Benchmark(["n"], [1], "mode", [0], ["mode"], "plot", {}))
def measure(n, mode):
    raise SystemExit("the benchmark ran")

torch.cuda.is_available()
measure.run(print_data=True)
assert torch.ones(1).is_cuda
"""


def run_emulated_script(directory, source):
    (directory / "script.py").write_text(source)
    command = [sys.executable, "-m", "softwarp_harness", "emulate", "script.py"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


@needs_toolchain
def test_emulate_runs_numba_without_importing_softwarp_in_the_script(tmp_path):
    result = run_emulated_script(tmp_path, NUMBA_SCRIPT)
    assert result.stdout == "[1. 1.]\n", result.stderr


@needs_toolchain
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_emulate_skips_perf_report_and_explains_is_cuda_without_driver_warnings(tmp_path):
    first_line, second_line, *_, last_line = run_emulated_script(tmp_path, TRITON_SCRIPT).stderr.splitlines()
    assert first_line == "emulator: the perf_report measure is skipped, since the emulator does not measure speed"
    assert second_line.startswith("Traceback")
    assert last_line.endswith("remove the assertion of is_cuda")
