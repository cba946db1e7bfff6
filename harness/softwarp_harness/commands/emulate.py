"""Implements `softwarp emulate`."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from softwarp_harness import emulator
from softwarp_harness.common.outputs import FileFormat, write_atomically
from softwarp_harness.emulator.gpus import DEFAULT_ARCHITECTURE, GPUS
from softwarp_harness.terminal import exit_on_error

_LOG_FORMAT = FileFormat("a log of launches", header_pattern=r'\{"kernel": ')
_ARCHITECTURES = ", ".join(f"{architecture} ({gpu.name})" for architecture, gpu in GPUS.items())


def emulate(
    command: Annotated[list[str], Argument(help="The command, such as `-- pytest -m gpu`.", metavar="-- COMMAND...")],
    arch: Annotated[str, Option(help=f"The GPU to emulate: {_ARCHITECTURES}.")] = DEFAULT_ARCHITECTURE,
    order: Annotated[str, Option(help="forward, or reverse to run blocks and threads last to first.")] = "forward",
    log: Annotated[Path | None, Option(help="Write each launch's counts as JSON Lines.", metavar="FILE")] = None,
    devices: Annotated[int, Option(help="The number of GPUs, from 1 to 8.")] = 1,
    execute: Annotated[bool, Option(help="Run launches. With --no-execute they are only validated.")] = True,
    races: Annotated[bool, Option(help="Report races on global memory.")] = True,
    rehearse: Annotated[bool, Option(help="Let the suite time the emulated GPU, to test its timing code.")] = False,
) -> None:
    """Run a Python command on an emulated GPU, which executes and checks its compiled kernels on the CPU."""
    with exit_on_error():
        arguments = _resolve_program(command)
        variables = emulator.build_environment(
            arch, order=order, devices=devices, log=log, execute=execute, races=races, rehearse=rehearse
        )
        if log:
            write_atomically(log, "", _LOG_FORMAT)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the command would inherit Python's SIG_IGN
        os.execve(arguments[0], arguments, os.environ | variables)


def _resolve_program(command: list[str]) -> list[str]:
    """Return `command` with its program resolved to a path. The directory of this interpreter is searched first."""
    name, *arguments = command
    if name.endswith(".py") and Path(name).is_file():
        return [sys.executable, *command]
    program = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if not program:
        raise ValueError(f"COMMAND must be a program on PATH or a .py file: got {name!r}")
    return [program, *arguments]
