"""Builds the environment variables that start a Python process on an emulated GPU, and reports that process's state."""

import os
from pathlib import Path

from softwarp_harness.emulator import toolchain
from softwarp_harness.emulator.gpus import DEFAULT_ARCHITECTURE, GPUS, Gpu, parse_architecture

ARCHITECTURE_VARIABLE = "SOFTWARP_EMULATOR"
ORDER_VARIABLE = "SOFTWARP_EMULATOR_ORDER"
DEVICES_VARIABLE = "SOFTWARP_EMULATOR_DEVICES"
LOG_VARIABLE = "SOFTWARP_EMULATOR_LOG"
EXECUTE_VARIABLE = "SOFTWARP_EMULATOR_EXECUTE"
RACES_VARIABLE = "SOFTWARP_EMULATOR_RACES"
REHEARSAL_VARIABLE = "SOFTWARP_EMULATOR_REHEARSAL"

MAX_DEVICES = 8

active_gpu: Gpu | None = None  # set at activation, since the variables may later be changed for a child process


def build_environment(
    arch: str = DEFAULT_ARCHITECTURE,
    *,
    order: str = "forward",
    devices: int = 1,
    log: Path | None = None,
    execute: bool = True,
    races: bool = True,
    rehearse: bool = False,
) -> dict[str, str]:
    """Return the variables to add to a new Python process's environment, so that it runs on an emulated GPU.

    Parameters
    ----------
    arch, order, devices, log, execute, races, rehearse
        The options of `softwarp emulate` with the same names.

    Raises
    ------
    RuntimeError
        If the emulator cannot run on this host, or its driver does not compile.
    """
    if not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"devices must be from 1 to {MAX_DEVICES}: got {devices}")
    options = {
        ARCHITECTURE_VARIABLE: parse_architecture(arch).architecture,
        ORDER_VARIABLE: parse_order(order),
        DEVICES_VARIABLE: str(devices),
        LOG_VARIABLE: str(log.expanduser().absolute() if log else ""),
        EXECUTE_VARIABLE: str(int(execute)),
        RACES_VARIABLE: str(int(races)),
        REHEARSAL_VARIABLE: str(int(rehearse)),
    }
    if reason := toolchain.get_unavailable_reason():
        raise RuntimeError(reason)
    toolchain.build_driver_library()  # in the parent process, which can report a failure

    cache_directory = toolchain.get_emulator_cache_directory()
    if rehearse and not os.environ.get("SOFTWARP_POLICY_DIR"):  # emulated times must not tune a real GPU
        options["SOFTWARP_POLICY_DIR"] = str(cache_directory / "policies")
    return options | {
        "PYTHONPATH": _prepend_site_directory("PYTHONPATH"),
        "ASV_PYTHONPATH": _prepend_site_directory("ASV_PYTHONPATH"),  # asv removes PYTHONPATH
        "NUMBA_ENABLE_CUDASIM": "0",
        "CUPY_ACCELERATORS": "",  # CUB's kernels are precompiled
        toolchain.CACHE_VARIABLE: str(cache_directory),
        # A cubin runs only if it was compiled in the emulator, so each library gets a separate cache.
        "SOFTWARP_CACHE_DIR": str(cache_directory / "softwarp"),
        "CUPY_CACHE_DIR": str(cache_directory / "cupy"),
        "NUMBA_CACHE_DIR": str(cache_directory / "numba"),
    }


def _prepend_site_directory(variable: str) -> str:
    """Return the search path in `variable`, preceded by the directory of the emulator's `sitecustomize.py`."""
    directories = [str(toolchain.SOURCE_DIRECTORY / "site"), *os.environ.get(variable, "").split(os.pathsep)]
    return os.pathsep.join(filter(None, dict.fromkeys(directories)))


def parse_order(text: str) -> str:
    """Return `text` normalised to "forward" or "reverse", or raise ValueError."""
    order = text.strip().lower()
    if order not in ("forward", "reverse"):
        raise ValueError(f"order must be forward or reverse: got {text!r}")
    return order


def is_active() -> bool:
    """Return whether this process runs on an emulated GPU."""
    return active_gpu is not None


def require_active() -> None:
    """Raise RuntimeError unless this process runs on an emulated GPU."""
    if not is_active():
        raise RuntimeError("this process has no emulated GPU: start it with `softwarp emulate -- COMMAND`")


def get_gpu() -> Gpu:
    """Return the GPU that this process emulates, or the default model if the emulator is not active."""
    return active_gpu or GPUS[DEFAULT_ARCHITECTURE]


def is_rehearsing() -> bool:
    """Return whether the suite should treat the emulated GPU as a real one, in order to test its timing code."""
    return is_active() and os.environ.get(REHEARSAL_VARIABLE) == "1"
