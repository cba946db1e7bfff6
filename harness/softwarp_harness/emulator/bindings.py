"""Intercepts the calls from cuda.bindings to the CUDA runtime, nvJitLink and NVRTC.

Cython modules call each other through a table of function pointers, `__pyx_capi__`, which they read at import. CuPy
and cuda.core therefore call any entry that is replaced before they are imported.
"""

import ctypes
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from types import ModuleType
from typing import Any, NamedTuple

_python_api = ctypes.PyDLL(None)
_python_api.PyCapsule_GetName.restype = c_void_p
_python_api.PyCapsule_GetPointer.restype = c_void_p

_live_callbacks: list[object] = []  # the tables hold only addresses, so this keeps the callbacks alive


class _LinkJob(NamedTuple):
    options: list[str]
    inputs: list[tuple[int, bytes]]  # the `nvjitlink.InputType` and content of each input


def redirect_runtime(driver: ctypes.CDLL) -> None:
    """Send CUDA runtime calls to `driver`, since the real runtime needs undocumented driver functions."""
    from cuda.bindings import cyruntime

    for name in cyruntime.__pyx_capi__:
        if function := getattr(driver, f"emulated_{name}", None):
            _replace_entry(cyruntime, name, function)


def hook_nvjitlink() -> None:
    """Save the PTX of each cubin that nvJitLink generates."""
    from cuda.bindings import cynvjitlink

    jobs: dict[int, _LinkJob] = {}

    def record_options(handle: Any, option_count: int, options: Any) -> None:
        jobs[handle[0]] = _LinkJob([option.decode() for option in options[:option_count]], [])

    def record_input(handle: int, input_type: int, address: int, size: int, name: bytes) -> None:
        jobs[handle].inputs.append((input_type, ctypes.string_at(address, size)))

    def save_ptx(handle: int, cubin_address: int) -> None:
        from softwarp_harness.emulator import cubins

        cubins.save_ptx(cubins.read_image(cubin_address), _collect_ptx(jobs[handle]))

    _hook_entry(cynvjitlink, "nvJitLinkCreate", record_options, POINTER(c_void_p), c_uint32, POINTER(c_char_p))
    _hook_entry(cynvjitlink, "nvJitLinkAddData", record_input, c_void_p, c_int, c_void_p, c_size_t, c_char_p)
    _hook_entry(cynvjitlink, "nvJitLinkGetLinkedCubin", save_ptx, c_void_p, c_void_p)


def hook_nvrtc() -> None:
    """Save the PTX of each cubin that NVRTC generates. nvJitLink may allocate other registers for the same PTX."""
    from cuda.bindings import cynvrtc

    def save_ptx(program: int, cubin_address: int) -> None:
        from cuda.bindings import nvrtc

        from softwarp_harness.emulator import cubins

        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        cubins.save_ptx(cubins.read_image(cubin_address), bytes(ptx))

    _hook_entry(cynvrtc, "nvrtcGetCUBIN", save_ptx, c_void_p, c_void_p)


def _replace_entry(module: ModuleType, name: str, function: Any) -> int:
    """Point the table entry `name` of `module` at `function`, and return its previous address."""
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    previous_address = _python_api.PyCapsule_GetPointer(capsule, c_void_p(_python_api.PyCapsule_GetName(capsule)))
    _python_api.PyCapsule_SetPointer(capsule, ctypes.cast(function, c_void_p))
    return previous_address


def _hook_entry(module: ModuleType, name: str, on_success: Callable[..., None], *argument_types: Any) -> None:
    """Call `on_success` with the arguments of each successful call to the table entry `name` of `module`."""
    prototype = ctypes.CFUNCTYPE(c_int, *argument_types)

    @prototype
    def call_and_notify(*arguments: Any) -> int:
        status = original_function(*arguments)
        if status == 0:
            try:
                on_success(*arguments)
            except Exception:  # ctypes would return an undefined status
                traceback.print_exc()
        return status

    _live_callbacks.append(call_and_notify)
    original_function = prototype(_replace_entry(module, name, call_and_notify))


def _collect_ptx(job: _LinkJob) -> bytes:
    """Return the PTX of the inputs of `job`. Machine-code inputs are omitted, so a call into one is a fault."""
    from cuda.bindings import nvjitlink

    modules = [content for input_type, content in job.inputs if input_type == nvjitlink.InputType.PTX]
    if lto_modules := [content for input_type, content in job.inputs if input_type == nvjitlink.InputType.LTOIR]:
        # Link-time optimisation generates PTX only in a link that has the -ptx option.
        handle = nvjitlink.create(len(job.options) + 1, [*job.options, "-ptx"])
        for content in lto_modules:
            nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, content, len(content), "input")
        nvjitlink.complete(handle)
        ptx = bytearray(nvjitlink.get_linked_ptx_size(handle))
        nvjitlink.get_linked_ptx(handle, ptx)
        nvjitlink.destroy(handle)
        modules.append(bytes(ptx))
    return b"\n".join(modules)
