"""Tests that an output is written atomically, and replaces only an empty file or one of the same format."""

import os
import sys
import time
from pathlib import Path

import pytest

from softwarp_harness.qualifying.steps import run_command
from softwarp_harness.tracking.cost_record import CostRecord
from synthetic_runs import assert_one_line_error, invoke_cli, make_measurement, make_run, make_timed_outcome

RUN = make_run(make_measurement({"softwarp": make_timed_outcome(10)}))
FOREIGN_CONTENTS = ["def softmax(x): ...\n", '{"format": "mine"}', "<!doctype html><title>Mine</title>", "\0\xff"]


@pytest.mark.parametrize("content", FOREIGN_CONTENTS)
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("k.py", "bench softmax --with k.py:softmax --json k.py"),
        ("run.json", "bench softmax --shape 1x2 --dtype f32 --json run.json"),
        ("report.html", "report run"),
        ("log", "emulate --log log -- python"),
        ("summary.txt", "qualify . --only bench"),
        ("tests.log", f"qualify . --tests {Path(__file__).parents[2]}"),
        ("racecheck.log", f"qualify . --tests {Path(__file__).parents[2]}"),
    ],
)
def test_command_does_not_overwrite_a_file_of_another_format(name, command, content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", None)
    monkeypatch.setattr("softwarp_harness.emulator.build_environment", lambda *arguments, **keywords: {})
    RUN.save("run")
    (tmp_path / name).write_text(content)
    assert_one_line_error(invoke_cli(*command.split()), "would replace")
    assert (tmp_path / name).read_text() == content


@pytest.mark.parametrize(
    "write",
    [
        RUN.save,
        CostRecord("1 on sm_90", "CUDA 13.0", {}).save,
        lambda path: run_command("mine", [sys.executable, "-V"], path.parent, time.monotonic() + 60),
    ],
)
def test_writer_does_not_overwrite_a_file_of_another_format(write, tmp_path):
    path = tmp_path / "mine.log"
    path.write_text("notes")
    with pytest.raises(ValueError, match="would replace"):
        write(path)
    assert path.read_text() == "notes"


def test_check_output_path_recognizes_a_format_by_content_and_not_by_name(tmp_path):
    run = tmp_path / "OLD.JSON"
    page = tmp_path / "page.json"
    RUN.save(tmp_path / "new")
    RUN.save(run)
    assert_one_line_error(invoke_cli("report", tmp_path / "new", "-o", run), "would replace")
    page.touch()
    assert [invoke_cli("report", run, "-o", page).exit_code for _ in range(2)] == [0, 0]
    with pytest.raises(ValueError, match="would replace"):
        RUN.save(page)


def test_run_save_preserves_permissions_and_the_old_file_when_the_disk_is_full(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    path.touch(0o600)
    RUN.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    original_bytes = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        make_run().save(path)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [original_bytes]


def test_run_save_preserves_a_file_with_the_default_temporary_name(tmp_path):
    (tmp_path / "run.json.part").write_text("notes")
    RUN.save(tmp_path / "run.json")
    assert (tmp_path / "run.json.part").read_text() == "notes"
    assert len(list(tmp_path.iterdir())) == 2
