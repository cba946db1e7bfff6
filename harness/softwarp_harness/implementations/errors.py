"""Describes an implementation's exception in one line, with the emulator's fault or the compiler's diagnostic."""

import re
import traceback

from softwarp.simulator.errors import DivergenceError
from softwarp_harness import emulator
from softwarp_harness.common.processes import summarize_exception

_COMPILER_BY_ERROR_TYPE = {
    "NumbaError": "Numba",
    "NvvmError": "Numba",
    "nvJitLinkError": "Numba",
    "CompileException": "NVRTC",
    "CompilationError": "Triton",
}
_REJECTED_LAUNCHES = None, "limit", "unsupported", "other"  # values of `emulator.Fault.kind`
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_CUPY_SOURCE_LOCATION = re.compile(r"\S*[0-9a-f]{32}\S*\.cu[:(](\d+)\)?")  # CuPy names a source string by its hash


class RedzoneError(RuntimeError):
    """A kernel wrote to the redzone before or after an array."""


def describe_error(error: BaseException) -> str:
    return get_emulator_fault() or describe_compiler_error(error) or summarize_exception(error)


def get_thread_notes(error: BaseException) -> list[str]:
    """Return the notes in which the simulator names the thread that raised `error`."""
    return [note for note in getattr(error, "__notes__", ()) if note.startswith("in thread")]


def is_kernel_fault(error: BaseException) -> bool:
    """Return whether `error` reports a defect in a running kernel, such as a race, and not a rejected call."""
    if isinstance(error, DivergenceError) or (isinstance(error, IndexError) and get_thread_notes(error)):
        return True
    return get_emulator_fault().kind not in _REJECTED_LAUNCHES


def clear_emulator_fault() -> None:
    if emulator.is_active():
        emulator.last_fault(clear=True)


def get_emulator_fault() -> emulator.Fault:
    """Return the latest fault since `clear_emulator_fault`, or an empty one."""
    fault = emulator.last_fault() if emulator.is_active() else ""
    text = re.sub(r" at 0x[0-9a-f]+", "", fault)  # addresses differ between runs
    return emulator.Fault(_CUPY_SOURCE_LOCATION.sub(r"line \1 of its CUDA C", text))


def describe_compiler_error(error: BaseException) -> str | None:
    """Return the main diagnostic if Numba, NVRTC or Triton raised `error` during compilation, and otherwise None."""
    type_names = [base.__name__ for base in type(error).__mro__]
    compiler = next(filter(None, map(_COMPILER_BY_ERROR_TYPE.get, type_names)), None)
    if not compiler:  # Numba propagates some built-in exceptions
        paths = [frame.filename.replace("\\", "/") for frame in traceback.extract_tb(error.__traceback__)]
        is_compiling = any(path.endswith("numba/cuda/compiler.py") for path in paths)
        return f"Numba cannot compile the kernel: {summarize_exception(error)}" if is_compiling else None
    while compiler == "Triton" and error.__cause__:  # each caller wraps its callee's error
        error = error.__cause__
    text = _CUPY_SOURCE_LOCATION.sub(r"line \1", _ANSI_COLOR.sub("", str(error)))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in ")]
    if compiler == "NVRTC":
        lines = [line for line in lines if "error" in line] or lines
    elif compiler == "Triton":
        lines.reverse()  # the source precedes the diagnostic
    elif len(lines) > 2 and lines[1].startswith(">>>"):  # the call that has no implementation
        lines = [f"{lines[0]} {lines[1].removeprefix('>>> ')}"]
    if getattr(error, "backend", None) == "nvcc":  # CuPy raises the same error type for both compilers
        compiler = "nvcc"
    match = re.search(r'File "(?:.*[/\\])?(.*?)", line (\d+)', text)
    location = f"{match[1]}:{match[2]}" if match else "the kernel"
    return f"{compiler} cannot compile {location}: {lines[0] if lines else type(error).__name__}"
