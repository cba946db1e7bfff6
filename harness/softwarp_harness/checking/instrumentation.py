"""Instruments a user's kernels with the emulator's checks, or with redzones on a GPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from softwarp.system import driver
from softwarp_harness import emulator
from softwarp_harness.benchmarking import hardware
from softwarp_harness.common.patching import replace_attribute, update_mapping


def is_in_emulator() -> bool:
    """Return whether kernels run in the emulator. Unlike `hardware.is_emulating`, this includes a rehearsal."""
    return emulator.is_active() and not driver.is_simulating()


@contextmanager
def instrument_kernels(*, races: bool, reverse: bool = False, execute: bool = True) -> Iterator[None]:
    """Enable every check that the backend has.

    `reverse` reverses the order of threads, except on a GPU. Without `execute`, the emulator only validates launches.
    """
    with ExitStack() as stack:
        if is_in_emulator():
            stack.enter_context(emulator.running(races=races, order="reverse" if reverse else None, execute=execute))
            stack.enter_context(emulator.unprinted())
            stack.enter_context(enable_line_info())
        if driver.is_simulating():
            if reverse:
                stack.enter_context(update_mapping(os.environ, {"SOFTWARP_SIMULATOR_ORDER": "reverse"}))
        elif hardware.is_emulating():
            stack.enter_context(emulator.exact_bounds())
        else:
            from softwarp_harness.checking.redzones import add_redzones  # it imports CuPy

            stack.enter_context(add_redzones())
        yield


@contextmanager
def enable_line_info() -> Iterator[None]:
    """Make Numba and CuPy compile a user's kernels with line information, which the emulator's faults cite."""
    if not is_in_emulator():
        yield
        return
    dispatcher = import_module("numba.cuda.dispatcher").CUDADispatcher
    cupy_compiler = import_module("cupy.cuda.compiler")
    compile_cupy_module = cupy_compiler._compile_module_with_cache
    # This is permanent, since device functions that are compiled now may be linked later.
    import_module("numba.cuda.debuginfo").DIBuilder._set_module_flags = _set_module_flags

    def wrap_compile_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def compile_with_line_info(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            is_exempt = kernel.targetoptions.get("debug") or kernel.py_func.__module__.startswith("softwarp.")
            with update_mapping(kernel.targetoptions, {} if is_exempt else {"lineinfo": True}):
                return method(kernel, *arguments, **keywords)

        return compile_with_line_info

    def compile_module_with_line_info(source: str, options: tuple[str, ...] = (), **keywords: Any) -> Any:
        is_cupy_kernel = "<cupy/carray.cuh>" in source
        return compile_cupy_module(source, options if is_cupy_kernel else (*options, "-lineinfo"), **keywords)

    with (
        replace_attribute(dispatcher, "compile", wrap_compile_method(dispatcher.compile)),
        replace_attribute(dispatcher, "compile_device", wrap_compile_method(dispatcher.compile_device)),
        replace_attribute(cupy_compiler, "_compile_module_with_cache", compile_module_with_line_info),
    ):
        yield


def _set_module_flags(builder: Any) -> None:
    """Set the debug flags as NVRTC does. With Numba's, a kernel cannot link CUDA C, such as its bfloat16 functions."""
    flags = import_module("numba.cuda.cgutils").get_or_insert_named_metadata(builder.module, "llvm.module.flags")
    must_match = builder._const_int(1)
    version = builder.module.add_metadata(
        [must_match, "Debug Info Version", builder._const_int(builder.DEBUG_INFO_VERSION)]
    )
    if version not in flags.operands:
        flags.add(version)
