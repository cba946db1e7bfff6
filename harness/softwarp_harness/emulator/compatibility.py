"""Adapts Numba, CuPy, PyTorch and Triton, so that a script written for a GPU runs or says what to change."""

import math
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from softwarp_harness.emulator import environment, imports

_CUDA_TENSOR_ADVICE = (
    'PyTorch has no CUDA tensors in the emulator, where Triton runs on CPU tensors: replace "cuda" with '
    "triton.runtime.driver.active.get_active_torch_device(), and time kernels with triton.testing.do_bench"
)
_IS_CUDA_ADVICE = "the emulator runs Triton on CPU tensors, so remove the assertion of is_cuda"


def register_adapters() -> None:
    """Adapt each library once it is imported."""
    imports.register_import_hook("numba.cuda", _adapt_numba)
    imports.register_import_hook("cupy", _adapt_cupy)
    imports.register_import_hook("torch", _adapt_torch)
    imports.register_import_hook("triton", _adapt_triton_testing)


def explain_assertion(error: BaseException) -> str | None:
    """Return advice if `error` is a failed assertion that a tensor is on a GPU."""
    frames = traceback.extract_tb(error.__traceback__)
    if (
        environment.is_active()
        and isinstance(error, AssertionError)
        and frames
        and ".is_cuda" in (frames[-1].line or "")
    ):
        return _IS_CUDA_ADVICE
    return None


def _adapt_numba() -> None:
    if find_spec("softwarp"):  # the emulated command may run in another environment
        import_module("softwarp.device.lowering")  # it lets Numba compile under NumPy 2.5


def _adapt_cupy() -> None:
    """Save the PTX of each cubin that CuPy compiles with `backend="nvcc"`."""
    compiler = import_module("cupy.cuda.compiler")
    compile_using_nvcc = compiler.compile_using_nvcc

    def compile_and_save_ptx(source: str, options: Sequence[str] = (), *arguments: Any, **keywords: Any) -> bytes:
        from softwarp_harness.emulator import cubins

        with tempfile.TemporaryDirectory() as directory:
            image = compile_using_nvcc(source, (*options, "--keep", f"--keep-dir={directory}"), *arguments, **keywords)
            for path in Path(directory).glob("*.ptx"):
                cubins.save_ptx(image, path.read_bytes())
        return image

    vars(compiler)["compile_using_nvcc"] = compile_and_save_ptx


def _adapt_torch() -> None:
    """Answer the device queries of `torch.cuda` for the emulated GPU. `is_available` still returns False."""
    torch_cuda = import_module("torch.cuda")
    torch_cuda.Stream.__new__ = _reject_cuda_tensors
    torch_cuda.device.__init__ = lambda context, device: setattr(context, "idx", -1)  # it then selects no device
    vars(torch_cuda).update(
        _lazy_init=_reject_cuda_tensors,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_properties=_get_device_properties,
        synchronize=_synchronize_device,
    )
    print_exception = sys.excepthook

    def print_exception_with_advice(error_type: type[BaseException], error: BaseException, stack: Any) -> None:
        if advice := explain_assertion(error):
            error.add_note(f"emulator: {advice}")
        print_exception(error_type, error, stack)

    sys.excepthook = print_exception_with_advice


def _reject_cuda_tensors(*arguments: object, **keywords: object) -> NoReturn:
    raise RuntimeError(_CUDA_TENSOR_ADVICE)


def _get_device_properties(device: object = None) -> SimpleNamespace:
    from cuda.bindings import driver as cuda

    from softwarp.system import driver

    get_attribute = driver.get_gpu(0).get_attribute
    return SimpleNamespace(
        name=f"Emulated {environment.get_gpu().name}",
        total_memory=driver.check_result(cuda.cuDeviceTotalMem(0)),
        major=get_attribute("COMPUTE_CAPABILITY_MAJOR"),
        minor=get_attribute("COMPUTE_CAPABILITY_MINOR"),
        multi_processor_count=get_attribute("MULTIPROCESSOR_COUNT"),
        max_threads_per_block=get_attribute("MAX_THREADS_PER_BLOCK"),
        max_threads_per_multi_processor=get_attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        regs_per_multiprocessor=get_attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_memory_per_block=get_attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        shared_memory_per_block_optin=get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_memory_per_multiprocessor=get_attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        L2_cache_size=get_attribute("L2_CACHE_SIZE"),
        warp_size=get_attribute("WARP_SIZE"),
    )


def _synchronize_device(device: object = None) -> None:
    from cuda.bindings import driver as cuda

    from softwarp.system import driver

    with driver.get_gpu(0).make_current():
        driver.check_result(cuda.cuCtxSynchronize())


def _adapt_triton_testing() -> None:
    """Replace Triton's timers, since a time from the emulator would look like a GPU's."""
    testing = import_module("triton.testing")
    for name in [name for name in vars(testing) if name.startswith("do_bench")]:
        setattr(testing, name, _make_untimed_bench(getattr(testing, name)))
    testing.Mark.run = _skip_report


def _make_untimed_bench(do_bench: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the parameters and result type of `do_bench`, which makes one call and returns NaN."""

    def call_once(*arguments: Any, **keywords: Any) -> float | list[float]:
        options = signature(do_bench).bind(*arguments, **keywords).arguments
        _print_notice(f"{do_bench.__name__} makes one call and returns NaN, since the emulator does not measure speed")
        options["fn"]()
        _synchronize_device()
        if quantiles := options.get("quantiles"):
            return [math.nan] * len(quantiles) if len(quantiles) > 1 else math.nan
        return [math.nan] if options.get("return_mode") == "all" else math.nan

    return call_once


def _skip_report(mark: Any, *arguments: object, **keywords: object) -> None:
    _print_notice(f"the perf_report {mark.fn.__name__} is skipped, since the emulator does not measure speed")


@cache  # once in each process
def _print_notice(message: str) -> None:
    print(f"emulator: {message}", file=sys.stderr)
