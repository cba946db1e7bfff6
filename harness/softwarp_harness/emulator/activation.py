"""Connects CUDA's Python libraries to the emulated GPU when a Python process starts."""

import os
from pathlib import Path

from softwarp_harness.emulator import bindings, compatibility, environment, imports, launches, library
from softwarp_harness.emulator.gpus import KIB, Gpu, parse_architecture

_REHEARSAL_L2_BYTES = 256 * KIB  # the timer reads four times the L2 size before each sample


def activate_emulator() -> None:
    """Start the emulator in this process, with the options in the environment variables."""
    # The search for CUDA's headers can start a Python process, which would otherwise activate recursively.
    architecture = os.environ.pop(environment.ARCHITECTURE_VARIABLE)
    try:
        _start_emulator(parse_architecture(architecture))
    finally:
        os.environ[environment.ARCHITECTURE_VARIABLE] = architecture


def _start_emulator(gpu: Gpu) -> None:
    environment.active_gpu = gpu
    reported_gpu = gpu._replace(l2_bytes=_REHEARSAL_L2_BYTES) if environment.is_rehearsing() else gpu
    library.configure_driver(reported_gpu, int(os.environ[environment.DEVICES_VARIABLE]))
    settings = library.get_settings()
    settings.reverse_order = os.environ[environment.ORDER_VARIABLE] == "reverse"
    settings.execute = os.environ[environment.EXECUTE_VARIABLE] == "1"
    settings.check_races = os.environ[environment.RACES_VARIABLE] == "1"
    if log_path := os.environ[environment.LOG_VARIABLE]:
        launches.start_logging(Path(log_path))

    bindings.redirect_runtime(library.load_driver())
    bindings.hook_nvjitlink()
    bindings.hook_nvrtc()
    imports.disable_precompiled_modules()
    imports.register_import_hook("triton", _install_triton_driver)
    compatibility.register_adapters()


def _install_triton_driver() -> None:
    from softwarp_harness.emulator import triton_driver

    triton_driver.install_driver()
