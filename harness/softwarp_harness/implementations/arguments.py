"""Prepares the arguments of a user's function: arrays of a library that it accepts, and an optional `out`."""

import importlib.util
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from typing import Any, NamedTuple, NoReturn

import numpy as np

from softwarp import simulator
from softwarp.system import driver
from softwarp_harness import emulator
from softwarp_harness.cases import Case, as_result_tuple
from softwarp_harness.cases.definitions import is_float
from softwarp_harness.implementations.interchange import LIBRARIES, get_library_name, to_library
from softwarp_harness.implementations.staging import Call
from softwarp_harness.references.accuracy import Array, Expected


class OutputSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def get_parameters(function: Any) -> Mapping[str, Parameter]:
    """Return the parameters of `function`, or none if it has no signature."""
    try:
        return signature(function).parameters
    except (TypeError, ValueError):
        return {}


def list_candidate_libraries() -> list[str]:
    """Return the array libraries to try on a function with no annotation, with device arrays first."""
    torch = ["torch"] if importlib.util.find_spec("torch") else []
    if driver.is_simulating():
        return ["numba", "numpy", *torch]
    # Numba precedes CuPy, since a Numba launch on CuPy arrays synchronizes their stream.
    return ["numba", "cupy", "numpy", *torch] if emulator.is_active() else ["numba", "cupy", *torch, "numpy"]


def describe_library_rejections(messages: Mapping[str, str]) -> str:
    """Combine `messages`, the errors that a function raised for each array library, into one message."""
    if len(set(messages.values())) == 1:
        text = next(iter(messages.values()))
    else:
        details = "; ".join(f"with {LIBRARIES[library]} arrays, {message}" for library, message in messages.items())
        text = f"the function rejects every array library: {details}"
    if not (driver.is_simulating() and any(word in text.lower() for word in ("cupy", "triton", "driver"))):
        return text
    try:
        simulator.enable()
    except RuntimeError as error:  # Numba was imported before the simulator was enabled
        return f"{text} ({error})"
    return f"{text} (the simulator runs only Numba kernels: others need a GPU or the emulator)"


def forbid_host_copies(arrays: Sequence[Array]) -> None:
    """Make NumPy reject the Numba arrays in `arrays`. Otherwise any NumPy function accepts them, by copying."""

    def raise_type_error(*arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("NumPy would copy a Numba device array to the host")

    for array in arrays:
        if get_library_name(array) == "numba":
            array.__array__ = raise_type_error
            if driver.is_simulating():  # NumPy prefers this attribute, which the simulator's array forwards
                array.__array_struct__ = None


def to_scalar(array: Array) -> Any:
    """Convert a 0-d `array` back to the Python or NumPy scalar that the user's `inputs` returned."""
    return array.item() if array.dtype in (np.float64, np.int64, np.bool_) else array[()]


def takes_out(function: Any, result_count: int) -> bool:
    """Return whether to pass `out` to `function`. With several results, an optional `out` is ambiguous."""
    parameter = get_parameters(function).get("out")
    return parameter is not None and (result_count == 1 or parameter.default is Parameter.empty)


def infer_output_specs(case: Case, expected_results: Sequence[Expected]) -> list[OutputSpec]:
    """Return the shape and dtype of each result. For a built-in operation, `expected_results` may have fewer rows."""
    specs = []
    for index, expected in enumerate(expected_results):
        shape = expected.value.shape
        is_sum = index in case.spec.summed_results or not shape
        if not is_sum and not case.definition:
            shape = case.shape[0], *shape[1:]
        is_upcast = is_sum or case.operation == "gather_log_softmax"
        float_dtype = "float32" if is_upcast and np.dtype(case.dtype).itemsize == 2 else case.dtype
        dtype = np.dtype(float_dtype) if is_float(expected.value) else expected.value.dtype
        specs.append(OutputSpec(shape or (1,), dtype))  # a kernel cannot index a 0-d array
    return specs


def bind_with_out(function: Any, inputs: Sequence[Array], specs: Sequence[OutputSpec], library: str, xp: Any) -> Call:
    """Bind `function` to `inputs` and to a new `out`, which is allocated in `xp` and converted to `library`."""
    # NaN reveals an element that is never written.
    host_arrays = (np.full(shape, np.nan if is_float(np.empty(0, dtype)) else 1, dtype) for shape, dtype in specs)
    out_arrays = tuple(to_library(xp.asarray(array), library) for array in host_arrays)
    out = out_arrays if len(out_arrays) > 1 else out_arrays[0]
    parameters = get_parameters(function)
    out_index = list(parameters).index("out")
    if out_index <= len(inputs) and parameters["out"].kind is not Parameter.KEYWORD_ONLY:
        bound_function = partial(function, *inputs[:out_index], out, *inputs[out_index:])
    else:
        bound_function = partial(function, *inputs, out=out)

    def call_with_out() -> Any:
        return_value = bound_function()
        first = as_result_tuple(return_value)[0]
        return return_value if isinstance(first, float) or hasattr(first, "dtype") else out  # Triton returns a kernel

    return call_with_out
