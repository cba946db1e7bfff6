"""Tests that commands sanitize their output, and that they exit cleanly on signals."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.common.patching import update_mapping
from softwarp_harness.qualifying import testing
from softwarp_harness.terminal import print_run
from synthetic_runs import (
    EMULATED_HARDWARE,
    assert_one_line_error,
    invoke_cli,
    make_counted_outcome,
    make_measurement,
    make_run,
    make_timed_outcome,
    save_runs,
)

CONTROL_SEQUENCES = "\x1b]0;title\x07\x9b2J\u202e\ud800"


def assert_sanitized(output):
    assert "]0;title" in output
    assert output.replace("\n", "").isprintable()


def make_run_with_control_sequences(outcome, **hardware):
    outcomes = {"softwarp": outcome, CONTROL_SEQUENCES: outcome, "mine": Outcome("wrong", CONTROL_SEQUENCES)}
    measurement = make_measurement(
        outcomes, operation=CONTROL_SEQUENCES, dtype=CONTROL_SEQUENCES, throttled=[CONTROL_SEQUENCES]
    )
    return make_run(
        measurement, software={CONTROL_SEQUENCES: CONTROL_SEQUENCES}, **hardware | {"gpu": CONTROL_SEQUENCES}
    )


@pytest.mark.parametrize(
    "run",
    [
        make_run_with_control_sequences(make_timed_outcome(10)),
        make_run_with_control_sequences(make_counted_outcome(), **EMULATED_HARDWARE),
    ],
)
def test_print_run_replaces_control_characters(run, capsys):
    print_run(run)
    assert_sanitized(capsys.readouterr().out)


def test_compare_command_replaces_control_characters(tmp_path):
    runs = {
        "old": make_run_with_control_sequences(make_timed_outcome(10)),
        "new": make_run_with_control_sequences(make_timed_outcome(20)),
    }
    runs["new"].software = {}
    result = invoke_cli("compare", *save_runs(tmp_path, runs))
    assert "REGRESSION" in result.output
    assert_sanitized(result.output)


def test_exit_on_error_replaces_control_characters():
    assert_sanitized(invoke_cli("report", CONTROL_SEQUENCES[:-1]).output)


@pytest.mark.parametrize("option", ["sweep --mebibytes", "tune --mebibytes", "tune --minutes", "qualify --minutes"])
def test_check_finite_rejects_an_infinite_option(option):
    result = invoke_cli(*option.split(), "inf")
    assert result.exit_code == 2
    assert "finite" in result.output


def test_warmup_rejects_an_architecture_that_the_compiler_lacks():
    pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    assert_one_line_error(invoke_cli("warmup", "relu", "--arch", "sm_90,sm_99"), "has no sm_99: choose from sm_75")


# A function that writes its process ID to the file `pid`, and then sleeps.
SLEEPER_SOURCE = """
import os, pathlib, time

def write_pid_and_sleep(x):
    pathlib.Path("pid.tmp").write_text(str(os.getpid()))
    os.rename("pid.tmp", "pid")
    time.sleep(600)
"""
BENCH = "bench relu --with sleeper.py:write_pid_and_sleep --arrays numpy --shape 1x2 --dtype f32"
COMPILERS = (
    "import sleeper, softwarp_harness.common.compilers as c; list(c.map_in_compilers(sleeper.write_pid_and_sleep, [0]))"
)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


@pytest.mark.parametrize(
    ("arguments", "signal_number", "status"),
    [
        (["-m", "softwarp_harness", *BENCH.split()], signal.SIGTERM, 143),
        (
            ["-m", "softwarp_harness", "check", "sleeper.py:write_pid_and_sleep", "--operation=relu", "--arrays=numpy"],
            9,
            -9,
        ),
        (["-c", COMPILERS], signal.SIGKILL, -9),
    ],
)
def test_workers_exit_when_their_parent_is_terminated(arguments, signal_number, status, tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER_SOURCE)
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=environment, start_new_session=True)
    try:
        wait_until(lambda: (tmp_path / "pid").exists() or command.poll() is not None)
        worker = (tmp_path / "pid").read_text()
        command.send_signal(signal_number)
        assert command.wait(30) == status
        wait_until(lambda: has_exited(worker), 30)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)


# As a sitecustomize module, it suspends a process at the first import of `module`, or at start-up in a worker.
SUSPENDING_HOOK = """
import pathlib, sys, time

def suspend_process():
    pathlib.Path("suspended").touch()
    while not pathlib.Path("resumed").exists():
        time.sleep(0.01)

if {module!r}:
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == {module!r} and suspend_process())
elif "--multiprocessing-fork" in sys.orig_argv:
    suspend_process()
"""


@pytest.mark.parametrize(
    ("arguments", "module"),
    [
        (["-m", "softwarp_harness", "compare"], "numpy"),
        (["-m", "softwarp_harness", "bench", "relu", "--shape=1x2"], None),
        (["-m", "softwarp_harness", "warmup", "relu", "--shape=9x8", "--dtype=bf16", "--arch=t4"], None),
    ],
    ids=["imports", "worker start-up", "compiler start-up"],
)
def test_command_exits_without_a_traceback_on_sigint(arguments, module, tmp_path):
    if "warmup" in arguments:
        pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    (tmp_path / "sitecustomize.py").write_text(SUSPENDING_HOOK.format(module=module))
    python_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=tmp_path,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": python_path},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            wait_until(lambda: (tmp_path / "suspended").exists() or process.poll() is not None)
            os.killpg(process.pid, signal.SIGINT)
        finally:
            (tmp_path / "resumed").touch()
        assert process.communicate()[1].strip() == ""
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)


@pytest.mark.parametrize("arguments", ["compare run.json run.json", "bench relu --shape=1x2 --dtype=f32"])
def test_command_exits_with_the_sigpipe_status_when_stdout_is_closed(arguments, tmp_path):
    make_run(make_measurement({"softwarp": make_timed_outcome(10)})).save(tmp_path / "run.json")
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as stdout:
        result = subprocess.run(
            [sys.executable, "-m", "softwarp_harness", *arguments.split()],
            cwd=tmp_path,
            env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.returncode == 128 + signal.SIGPIPE
    assert "Broken pipe" not in result.stderr


@pytest.mark.timeout(60)
def test_run_tests_kills_pytest_when_its_generator_is_closed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # without compute-sanitizer, its steps are reported immediately
    monkeypatch.setattr(
        testing,
        "build_pytest_command",
        lambda workers=0: [sys.executable, "-c", SLEEPER_SOURCE + "write_pid_and_sleep(0)"],
    )
    steps = testing.run_tests(tmp_path, 1, tmp_path, time.monotonic() + 100)
    next(steps)
    wait_until((tmp_path / "pid").exists)
    steps.close()
    assert has_exited((tmp_path / "pid").read_text())


def test_update_mapping_preserves_a_key_that_another_thread_sets(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "old")
    with update_mapping(os.environ, {"UPDATED_KEY": "1"}):
        thread = threading.Thread(target=os.environ.update, kwargs={"OTHER_KEY": "new"})
        thread.start()
        thread.join()
    assert (os.environ["OTHER_KEY"], os.environ.get("UPDATED_KEY")) == ("new", None)
