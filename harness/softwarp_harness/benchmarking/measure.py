"""Validates implementations on one case, then times the correct ones on a GPU or counts their costs in the emulator."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from softwarp.simulator.launcher import check_element_count
from softwarp.system import driver
from softwarp_harness import emulator
from softwarp_harness.benchmarking import hardware
from softwarp_harness.benchmarking.runs import COPY, Library, Measurement, Outcome
from softwarp_harness.benchmarking.validation import Validator
from softwarp_harness.cases import Case, as_result_tuple, count_ideal_bytes
from softwarp_harness.common.processes import set_active_implementation
from softwarp_harness.costs.counts import summarize_launches
from softwarp_harness.implementations import SOFTWARP_NAME, Implementation, arguments, errors
from softwarp_harness.implementations.interchange import from_library, to_library
from softwarp_harness.implementations.staging import Call, bind_inputs
from softwarp_harness.references.accuracy import Array, get_namespace

_MAX_GENERATED_ELEMENTS = 1 << 22
_MIN_RESIDENT_ARRAYS = 4  # the input, a result, and the two buffers of the copy


class DeviceLostError(RuntimeError):
    """An implementation left the CUDA context of this process unusable."""


class _Invocation(NamedTuple):
    """Holds an implementation that is bound to its arguments and has been called once."""

    call: Call
    library: str
    has_preallocated_out: bool
    launches: list[emulator.LaunchRecord]  # empty unless they were counted
    result_bytes: int  # on the rows that it received
    row_fraction: float = 1.0  # the fraction of the case's rows that it received


def measure_case(case: Case, implementations: Sequence[Implementation], timed: bool = True) -> Measurement:
    """Validate `implementations` on `case` in this process. Only the correct ones get times or costs."""
    set_active_implementation("")
    ignore_library_warnings()
    arrays = make_device_inputs(case) if _is_on_gpu() else _make_host_inputs(case)
    validator = Validator(case, arrays)
    outcomes = {}
    invocations = {}
    for implementation in implementations:
        outcomes[implementation.name], invocation = _validate_implementation(case, arrays, implementation, validator)
        if invocation:
            invocations[implementation.name] = invocation
    ideal_bytes = count_ideal_bytes(arrays, []) - case.count_unread_bytes(arrays)
    ideal_bytes += next((round(item.result_bytes / item.row_fraction) for item in invocations.values()), 0)
    measurement = Measurement(case.operation, case.dtype, list(case.shape), ideal_bytes, outcomes)
    for name, invocation in invocations.items():
        if invocation.launches:  # all have the same divisor, so a result in a wider dtype costs more
            outcomes[name].costs = summarize_launches(invocation.launches, round(ideal_bytes * invocation.row_fraction))
    if timed and invocations and _is_on_gpu():
        _record_times(case, measurement, invocations)
    return measurement


def ignore_library_warnings() -> None:
    warnings.filterwarnings("ignore", ".*(Grid size|Host array used)")  # Numba's performance warnings
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # about a default of Triton's next version


def _is_on_gpu() -> bool:
    """Return whether kernels run on a GPU. Otherwise nothing is timed, and the harness uses NumPy arrays."""
    return not driver.is_simulating() and not hardware.is_emulating()


def _validate_implementation(
    case: Case, arrays: list[Array], implementation: Implementation, validator: Validator
) -> tuple[Outcome, _Invocation | None]:
    """Return the outcome of `implementation` on `case`, and its invocation if the results are correct."""
    is_counted = hardware.is_emulating() and not case.spec.multiplies_matrices  # the emulator has no cuBLAS
    total_rows = case.shape[0]
    if is_counted and implementation.max_emulated_rows:
        arrays = case.select_rows(arrays, slice(implementation.max_emulated_rows))
        case = case._replace(shape=arrays[0].shape)
        validator = Validator(case, arrays)
    output_specs = validator.get_output_specs() if implementation.is_user_function else []
    if implementation.is_user_function and not implementation.library:
        libraries = arguments.list_candidate_libraries()
    else:
        default_library = "cupy" if is_counted else get_namespace(arrays[0]).__name__
        libraries = [implementation.library or case.spec.library or default_library]
    set_active_implementation(implementation.name)
    messages = {}
    for library in libraries:
        errors.clear_emulator_fault()
        try:
            if (function := implementation.get_function(case.operation)) is None:
                return Outcome("unsupported"), None
            invocation, results = _invoke_function(function, arrays, implementation, library, output_specs, is_counted)
            break
        except Exception as error:  # the run continues after any error of an implementation
            message = messages[library] = errors.describe_error(error)
            if is_device_lost():
                raise DeviceLostError(message) from None
            if errors.is_kernel_fault(error):
                return Outcome("wrong", message), None
            # A kernel that was compiled or launched has accepted this library's arrays.
            if len(libraries) == 1 or errors.get_emulator_fault() or errors.describe_compiler_error(error):
                return Outcome("missing" if isinstance(error, ImportError) else "refused", message), None
    else:
        return Outcome("refused", arguments.describe_library_rejections(messages)), None
    set_active_implementation("")
    comparison = validator.compare_results(results, implementation)
    outcome = Outcome(
        error=comparison.error, arrays=cast(Library, library) if implementation.is_user_function else None
    )
    if comparison.failure:
        return replace(outcome, status="wrong", note=comparison.failure), None
    return outcome, invocation._replace(row_fraction=case.shape[0] / total_rows)


def _invoke_function(
    function: Any,
    arrays: list[Array],
    implementation: Implementation,
    library: str,
    output_specs: list[arguments.OutputSpec],
    is_counted: bool,
) -> tuple[_Invocation, list[Array]]:
    """Call `function` once on `arrays`, converted to `library`. Return its results in the library of `arrays`."""
    if library == "torch" and _is_on_gpu() and not import_module("torch").cuda.is_available():
        raise ImportError("PyTorch cannot use the GPU: torch.cuda.is_available() is False")
    xp = get_namespace(arrays[0])
    needs_copy = implementation.name != SOFTWARP_NAME  # others may overwrite their inputs
    inputs = [
        to_library(array.copy() if needs_copy else array, library) if array.ndim else arguments.to_scalar(array)
        for array in arrays
    ]
    if implementation.is_user_function and not implementation.library:
        arguments.forbid_host_copies(inputs)
    has_out = implementation.is_user_function and arguments.takes_out(function, len(output_specs))
    if has_out:
        call = arguments.bind_with_out(function, inputs, output_specs, library, xp)
    else:
        call = bind_inputs(function, inputs)
    with ExitStack() as stack:
        launches = stack.enter_context(emulator.recording()) if is_counted else []
        return_value = call()
    results = [from_library(result, xp) for result in as_result_tuple(return_value)]
    synchronize_device()
    return _Invocation(call, library, has_out, launches, count_ideal_bytes([], results)), results


def synchronize_device() -> None:
    if not driver.is_simulating():
        import_module("cupy").cuda.Device().synchronize()


def is_device_lost() -> bool:
    """Return whether a sticky CUDA error has made the context of this process unusable."""
    try:
        synchronize_device()
    except RuntimeError:
        return True
    return False


def _record_times(case: Case, measurement: Measurement, invocations: dict[str, _Invocation]) -> None:
    """Add the times and the peak memory of `invocations` to `measurement`."""
    from softwarp_harness.benchmarking.peak_memory import measure_peak_bytes
    from softwarp_harness.benchmarking.timing import make_copy_call, time_interleaved

    outcomes = measurement.outcomes
    calls = {name: invocation.call for name, invocation in invocations.items()}
    if not case.spec.multiplies_matrices:
        outcomes[COPY] = Outcome()
        calls[COPY] = make_copy_call(measurement.ideal_bytes)
    timings = time_interleaved(calls)
    measurement.sm_clock_mhz, measurement.throttled = timings.clock
    for name, timing in timings.by_name.items():
        outcomes[name].samples, outcomes[name].wall = timing
    for name, invocation in invocations.items():
        set_active_implementation(name)
        peak_bytes = measure_peak_bytes(invocation.call, invocation.library)
        allocated_result_bytes = 0 if invocation.has_preallocated_out else invocation.result_bytes
        outcomes[name].extra_bytes = peak_bytes and max(peak_bytes - allocated_result_bytes, 0)


def _make_host_inputs(case: Case) -> list[Array]:
    if driver.is_simulating():
        check_element_count(prod(case.shape))
    return list(case.make_inputs())


def make_device_inputs(case: Case) -> list[Array]:
    """Return the inputs of `case` as CuPy arrays.

    Generating 256 MiB on the host takes seconds, so a large input repeats the rows of a smaller one in random order.
    """
    import cupy

    # Memory that one library's pool has cached is unavailable to the other.
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    row_count, *row_shape = case.shape
    input_bytes = prod(case.shape) * np.dtype(case.dtype).itemsize
    device_bytes = cupy.cuda.Device().mem_info[1]
    if _MIN_RESIDENT_ARRAYS * input_bytes > device_bytes:
        raise MemoryError(
            f"{case} is too large: it needs {_MIN_RESIDENT_ARRAYS} arrays of {input_bytes / 1e9:.3g} GB, "
            f"and the GPU has {device_bytes / 1e9:.3g} GB"
        )
    if case.definition:  # it does not specify which inputs have rows. Scalars stay on the host
        return [cupy.asarray(array) if array.ndim else array for array in case.make_inputs()]
    min_rows = 16
    if case.spec.is_causal:  # a row's mask depends on its index, so only complete matrices can be repeated
        min_rows = 1 if row_shape[1:] else row_count
    if case.spec.counted_row_stride > 1:  # a row's index decides whether it is ignored
        min_rows = row_count
    generated_rows = min(max(_MAX_GENERATED_ELEMENTS // prod(row_shape), min_rows), row_count)
    arrays = [cupy.asarray(array) for array in case._replace(shape=(generated_rows, *row_shape)).make_inputs()]
    if generated_rows == row_count:
        return arrays
    return case.select_rows(arrays, cupy.asarray(np.random.default_rng(0).integers(generated_rows, size=row_count)))
