"""Calls a user's function on one edge case, and classifies its failure."""

import itertools
import os
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from enum import Enum, auto
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from softwarp.simulator.errors import SIMULATOR_DIRECTORY, DivergenceError
from softwarp.system import driver
from softwarp_harness import emulator, references
from softwarp_harness.benchmarking.measure import ignore_library_warnings, is_device_lost, synchronize_device
from softwarp_harness.benchmarking.validation import squeeze_scalar
from softwarp_harness.cases import as_result_tuple, definitions
from softwarp_harness.checking.autotuning import force_config
from softwarp_harness.checking.edge_cases import EdgeCase, make_views
from softwarp_harness.checking.instrumentation import instrument_kernels, is_in_emulator
from softwarp_harness.common.processes import set_active_implementation
from softwarp_harness.emulator.compatibility import explain_assertion
from softwarp_harness.implementations import Implementation, arguments, errors
from softwarp_harness.implementations.interchange import from_library, to_library
from softwarp_harness.implementations.staging import bind_inputs
from softwarp_harness.references.accuracy import (
    LOOSE_TOLERANCES,
    RELATIVE_TOLERANCES,
    Array,
    Expected,
    compare_to_reference,
)
from softwarp_harness.references.precision import ignore_float_errors

_NON_USER_DIRECTORIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    SIMULATOR_DIRECTORY,
    os.path.dirname(os.path.dirname(__file__)),
)


class FailureType(Enum):
    WRONG_VALUE = auto()
    WRONG_TYPE = auto()  # the count, shape or dtype of the results
    EXCEPTION = auto()
    COMPILE_ERROR = auto()
    KERNEL_FAULT = auto()
    CRASH = auto()
    HANG = auto()
    TIME_LIMIT = auto()  # not a bug in the function: `--seconds` expired during the call
    DEFINITION_ERROR = auto()  # not a bug in the function: the user's `reference` or `inputs` failed


class Failure(NamedTuple):
    """Describes how a function failed on one input, with the `actual` and `expected` results if they differ."""

    type: FailureType
    message: str
    actual: Array | None = None
    expected: Array | None = None
    emulator_fault: str | None = None  # a value of `emulator.Fault.kind`
    autotune_configs: str = ""  # those that were forced on Triton's kernels


class FunctionUnderTest(NamedTuple):
    implementation: Implementation  # its `library` must be set
    detects_races: bool = True  # on global memory
    is_probing_library: bool = False  # whether the call only tests if the function accepts that library's arrays


def compute_expected(edge_case: EdgeCase) -> tuple[Expected, ...]:
    case = edge_case.case
    if case.definition:
        return case.definition.compute_expected(edge_case.arrays, case.dtype, _select_user_tolerances(edge_case))
    return as_result_tuple(getattr(references, case.operation)(*edge_case.arrays))


def _select_user_tolerances(edge_case: EdgeCase) -> dict[str, float]:
    return definitions.TIGHT_TOLERANCES if edge_case.is_strict else LOOSE_TOLERANCES


def run_case(function: FunctionUnderTest, edge_case: EdgeCase, requires_finite: bool = False) -> Failure | None:
    """Return the first failure of `function` on `edge_case`, in any configuration of its autotuned Triton kernels."""
    if edge_case.input_error:
        return Failure(FailureType.DEFINITION_ERROR, edge_case.input_error)
    set_active_implementation(function.implementation.name)
    try:
        expected = compute_expected(edge_case)
        if requires_finite:
            definitions.check_has_finite_values(expected)
    except definitions.DefinitionError as error:
        return Failure(FailureType.DEFINITION_ERROR, str(error))
    for config_index in itertools.count():
        with force_config(config_index) as forced:
            failure = _run_once(function, edge_case, expected)
        if failure:
            return failure._replace(autotune_configs=str(forced))
        if config_index + 1 >= forced.config_count:
            break
    # Autotuning launches a kernel several times, which is wrong for one that updates an array in place.
    return _run_once(function, edge_case, expected) if forced.config_count > 1 else None


def _run_once(function: FunctionUnderTest, edge_case: EdgeCase, expected: Sequence[Expected]) -> Failure | None:
    set_active_implementation(function.implementation.name)  # this restarts the timeout
    errors.clear_emulator_fault()
    try:
        results, inputs = _call_function(function, edge_case, expected)
        if edge_case.mode == "repeat":  # a GPU guarantees no order of threads
            repeated_results, _ = _call_function(function, edge_case, expected, reverse=True)
    except (Exception, SystemExit) as error:
        failure = _classify_error(error)
        if edge_case.mode == "launch" and failure.emulator_fault != "limit":  # it may reject the uncomputed results
            return None
        return None if edge_case.has_invalid_label and failure.type is FailureType.EXCEPTION else failure
    if edge_case.mode == "launch":
        return None
    if edge_case.mode == "repeat":
        causes = (
            "float atomics" if is_in_emulator() and function.detects_races else "float atomics or a missing barrier"
        )
        return _compare_bits(repeated_results, results, f"a second call returns other bits, possibly due to {causes}")
    if edge_case.mode == "inputs":
        return _compare_bits(inputs, edge_case.arrays, "the function overwrites its input")
    mismatch = _compare_results(edge_case, results, expected)
    if (
        mismatch
        and " is nan, " in mismatch.message
        and not edge_case.view
        and _is_unwritten(mismatch.actual, edge_case)
    ):
        return mismatch._replace(message=f"{mismatch.message}: it may never be written")
    return mismatch


def _call_function(
    function: FunctionUnderTest, edge_case: EdgeCase, expected: Sequence[Expected], reverse: bool = False
) -> tuple[list[Array], list[Array]]:
    """Return the results as NumPy arrays. In the mode `inputs`, also return the inputs as they are after the call."""
    library = function.implementation.library
    assert library
    user_function = function.implementation.get_function(edge_case.case.operation)
    # On a GPU, CuPy allocates PyTorch's tensors, so that they have redzones.
    xp = import_module("cupy") if library == "torch" and not driver.is_simulating() and not emulator.is_active() else np
    with (
        instrument_kernels(races=function.detects_races, reverse=reverse, execute=edge_case.mode != "launch"),
        warnings.catch_warnings(),
    ):
        ignore_library_warnings()
        inputs = [_convert_input(array, edge_case, library, xp) for array in edge_case.arrays]
        if function.is_probing_library:
            arguments.forbid_host_copies(inputs)
        if arguments.takes_out(user_function, len(expected)):
            output_specs = arguments.infer_output_specs(edge_case.case, expected)
            call = arguments.bind_with_out(user_function, inputs, output_specs, library, xp)
        else:
            call = bind_inputs(user_function, inputs)
        if is_in_emulator():
            emulator.assume_producer_launch(inputs[0])  # the others may be weights, which a kernel loads early
        return_value = call()
        synchronize_device()
        results = [np.array(from_library(result, np)) for result in as_result_tuple(return_value)]
        return results, [from_library(array, np) for array in inputs] if edge_case.mode == "inputs" else []


def _convert_input(array: Array, edge_case: EdgeCase, library: str, xp: Any) -> Any:
    """Copy `array` to `library`. A floating-point matrix becomes a view of an array whose other elements are NaN."""
    if not array.ndim:
        return arguments.to_scalar(array)
    if edge_case.view and array.ndim == 2 and definitions.is_float(array):
        base, take_view = make_views(edge_case.alignment)[edge_case.view].embed_in_base(array, fill_value=np.nan)
        return take_view(to_library(xp.asarray(base), library))  # a conversion may not preserve strides
    return to_library(xp.asarray(array.copy()), library)


def _classify_error(error: BaseException) -> Failure:
    fault = errors.get_emulator_fault()
    message = errors.describe_error(error)
    if is_device_lost():
        return Failure(FailureType.CRASH, f"the call left the CUDA context unusable: {message}")
    if fault.kind == "unsupported":
        return Failure(FailureType.EXCEPTION, f"the emulator does not support the kernel: {fault}")
    if fault.kind == "limit":
        return Failure(FailureType.KERNEL_FAULT, f"a GPU rejects the launch: {fault}", emulator_fault=fault.kind)
    if fault:
        hint = ": is a barrier missing?" if "shared memory that is read before any write" in fault else ""
        return Failure(FailureType.KERNEL_FAULT, fault + hint, emulator_fault=fault.kind)
    if errors.describe_compiler_error(error):
        return Failure(FailureType.COMPILE_ERROR, message)
    if isinstance(error, DivergenceError | errors.RedzoneError):
        return Failure(FailureType.KERNEL_FAULT, str(error))
    location = "the function"
    for frame in traceback.extract_tb(error.__traceback__):
        if os.path.isfile(frame.filename) and not frame.filename.startswith(_NON_USER_DIRECTORIES):
            location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    if advice := explain_assertion(error):
        message = f"{message.rstrip(':')}: {advice}"
    thread_notes = errors.get_thread_notes(error)
    failure_type = FailureType.KERNEL_FAULT if thread_notes else FailureType.EXCEPTION
    return Failure(failure_type, ", ".join([f"{location} raises {message}", *thread_notes]))


def _is_unwritten(result: Array, edge_case: EdgeCase) -> bool:
    """Return whether `result` has the NaN bit pattern that initializes `out`, which arithmetic does not produce."""
    bits_dtype = f"u{result.itemsize}"
    has_finite_inputs = all(np.isfinite(array).all() for array in edge_case.arrays)
    return has_finite_inputs and bool(
        (result.view(bits_dtype) == np.array(np.nan, result.dtype).view(bits_dtype)).any()
    )


def _compare_bits(arrays: Sequence[Array], expected_arrays: Sequence[Array], message: str) -> Failure | None:
    for actual, expected in zip(arrays, expected_arrays, strict=False):
        if actual.tobytes() != expected.tobytes():
            return Failure(FailureType.WRONG_VALUE, message, actual, expected)
    return None


def _compare_results(
    edge_case: EdgeCase, results: Sequence[Array], expected_results: Sequence[Expected]
) -> Failure | None:
    if len(results) != len(expected_results):
        return Failure(FailureType.WRONG_TYPE, f"expected {len(expected_results)} results, got {len(results)}")
    dtype = edge_case.case.dtype
    for result, expected in zip(results, expected_results, strict=True):
        actual = squeeze_scalar(result, expected)
        if actual.shape != expected.value.shape:
            return Failure(FailureType.WRONG_TYPE, f"expected shape {expected.value.shape}, got {actual.shape}")
        if actual.dtype.kind == "c" or (definitions.is_float(expected.value) and not definitions.is_float(actual)):
            return Failure(FailureType.WRONG_TYPE, f"expected a real floating-point result, got {actual.dtype}")
        if edge_case.case.definition:
            tolerance = _select_user_tolerances(edge_case)[dtype]
            message = definitions.compare_user_result(actual, expected, tolerance).failure
        else:
            message = _compare_builtin_result(actual, expected, np.dtype(dtype), edge_case.is_strict)
        if message:
            message = message.replace("element []", "the result")
            return Failure(FailureType.WRONG_VALUE, message, actual, expected.value.astype(np.float64))
    return None


@ignore_float_errors
def _compare_builtin_result(result: Array, expected: Expected, dtype: np.dtype[Any], is_strict: bool) -> str | None:
    """Compare in the precision of the input's `dtype`, or in float32 for a wider result of a 16-bit input."""
    if not definitions.is_float(expected.value):
        return compare_to_reference(result, expected).failure
    actual = result.astype(np.float32 if dtype.itemsize == 2 < result.itemsize else dtype)
    if is_strict and actual.dtype == np.float32:  # omit float32's norm-wise bound, which assumes many elements
        factor = expected.tolerance_factor * RELATIVE_TOLERANCES["float32"] / RELATIVE_TOLERANCES["float64"]
        return compare_to_reference(actual.astype(np.float64), expected._replace(tolerance_factor=factor)).failure
    return compare_to_reference(actual, expected, 0.0 if is_strict else LOOSE_TOLERANCES[dtype.name]).failure
