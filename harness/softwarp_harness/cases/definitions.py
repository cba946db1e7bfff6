"""Supports user-defined operations, each given as a NumPy reference and a function that generates its inputs."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from softwarp_harness.cases.inputs import Generator, Shape, draw_normal
from softwarp_harness.cases.loading import FunctionSource, get_function_name, load_function
from softwarp_harness.common.choices import match_choice
from softwarp_harness.common.processes import summarize_exception
from softwarp_harness.references.accuracy import LOOSE_TOLERANCES, Array, Comparison, Expected, compare_to_reference
from softwarp_harness.references.precision import ignore_float_errors

# Fractions of a row's largest result. An elementwise bound would not suit operations that subtract, such as layer norm.
TIGHT_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-13}
# For each value of `--product-dtype`, the dtype with as many significant bits.
_PRODUCT_DTYPES = {"tf32": "float16", "float16": "float16", "bfloat16": "bfloat16"}
_ROUNDING_ERROR_COUNT = 8  # how many rounding errors a kernel's arithmetic may accumulate
_PERTURBATION_COUNT = 2
_CHUNK_ELEMENTS = 1 << 22  # bounds the temporaries of a comparison


class DefinitionError(ValueError):
    """The user's `reference` or `inputs` function failed on some shape or values."""


class Definition(NamedTuple):
    """Defines a user's operation. Its methods import the user's files, so call them in the kernels' process."""

    reference: FunctionSource
    inputs: FunctionSource | None = None
    product_dtype: str | None = None  # the format to which a kernel may round the factors of a matrix product

    @property
    def name(self) -> str:
        return get_function_name(self.reference).rpartition(":")[2]

    def load_input_names(self) -> list[str]:
        """Return the parameter names of `reference`. Raise ValueError unless both functions are callable."""
        for source in filter(None, (self.reference, self.inputs)):
            if not callable(function := load_function(source)):
                raise ValueError(f"{get_function_name(source)} is a {type(function).__name__}, not a function")
        try:
            return list(inspect.signature(load_function(self.reference)).parameters)
        except ValueError:  # a builtin may have no signature
            return []

    def make_inputs(self, rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
        """Call `inputs`. A scalar that it returns becomes a 0-d array, and a float64 array is rounded to `dtype`."""
        if self.inputs is None:
            return (draw_normal(rng, shape, dtype),)
        arrays = _call_user_function(self.inputs, rng, shape, np.dtype(dtype))
        if not arrays[0].ndim:
            name = get_function_name(self.inputs)
            raise DefinitionError(f"{name} must return an array first: got the scalar {arrays[0]}")
        return tuple(np.array(array, dtype if array.ndim and array.dtype == np.float64 else None) for array in arrays)

    @ignore_float_errors
    def compute_expected(
        self, arrays: Sequence[Array], dtype: str, tolerances: dict[str, float] = LOOSE_TOLERANCES
    ) -> tuple[Expected, ...]:
        """Return the reference's results, for `compare_user_result` with the same `tolerances`.

        The bounds include each result's sensitivity to the rounding of its inputs, which is measured by perturbation.
        """
        values = self._evaluate_reference(arrays)
        epsilon = float(np.finfo(np.float64 if dtype == "float64" else np.float32).eps)
        tolerance = tolerances[dtype]
        if self.product_dtype:
            factor_dtype = _PRODUCT_DTYPES[self.product_dtype]
            epsilon = float(ml_dtypes.finfo(factor_dtype).eps) / 4  # a perturbation is at most one rounding error
            tolerance = max(tolerance, TIGHT_TOLERANCES[factor_dtype])
        sensitivities = [np.zeros(1)] * len(values)
        for seed in range(_PERTURBATION_COUNT):
            perturbed_values = self._evaluate_reference(arrays, epsilon, seed)
            for index, (value, perturbed) in enumerate(zip(values, perturbed_values, strict=True)):
                if is_float(value):
                    sensitivities[index] = np.maximum(sensitivities[index], _compute_row_max(perturbed - value))
        expected = []
        for value, sensitivity in zip(values, sensitivities, strict=True):
            if not is_float(value) or not value.size:
                expected.append(Expected(value))
                continue
            row_max = _compute_row_max(value)
            noise = _ROUNDING_ERROR_COUNT * np.maximum(sensitivity, epsilon * np.median(row_max))
            scale = np.maximum(row_max, noise / tolerance)
            if not row_max.all():  # a row of zeros may result from x - x, so it takes its scale from the input
                input_max = _compute_row_max(arrays[0].astype(np.float64).ravel())
                scale = np.where(row_max, scale, np.maximum(scale, input_max))
            magnitude = np.broadcast_to(scale if value.ndim else scale[0], value.shape)
            expected.append(Expected(value, magnitude, tolerance_factor=tolerance / tolerances[dtype]))
        return tuple(expected)

    def _evaluate_reference(self, arrays: Sequence[Array], epsilon: float = 0.0, seed: int = 0) -> tuple[Array, ...]:
        """Call `reference` in float64, with each input element perturbed by up to twice the relative `epsilon`."""
        rng = np.random.default_rng(seed)
        arguments = []
        for array in arrays:
            copy = array.astype(np.float64 if is_float(array) else array.dtype)  # the reference may overwrite it
            if epsilon and array.ndim and is_float(array):
                copy *= 1 + epsilon * rng.integers(-2, 3, array.shape, np.int8)
            arguments.append(copy if array.ndim else copy.item())
        results = _call_user_function(self.reference, *arguments)
        return tuple(result.astype(np.float64, copy=False) if is_float(result) else result for result in results)


def make_definition(
    reference: FunctionSource | None, inputs: FunctionSource | None, product_dtype: str | None = None
) -> Definition | None:
    """Return the operation that `--reference`, `--inputs` and `--product-dtype` define, or None without them."""
    if reference is None and inputs is not None:
        raise ValueError(f"--inputs needs --reference: got only --inputs={get_function_name(inputs)}")
    if product_dtype is not None:
        if reference is None:
            raise ValueError(f"--product-dtype needs --reference: got only --product-dtype={product_dtype}")
        aliases = {"f16": "float16", "bf16": "bfloat16"}
        product_dtype = match_choice("--product-dtype", str(product_dtype), _PRODUCT_DTYPES, aliases)
    return None if reference is None else Definition(reference, inputs, product_dtype)


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16


def check_has_finite_values(expected: Sequence[Expected]) -> None:
    """Raise DefinitionError if a result has no finite element, since any function would then match it."""
    for index, result in enumerate(expected):
        if not np.isfinite(result.value).any():
            raise DefinitionError(f"reference has no finite result on ordinary input: result {index} is all inf or NaN")


def compare_user_result(result: Array, expected: Expected, tolerance: float) -> Comparison:
    """Compare the host array `result` with `expected` wherever that is finite. Integers must be equal."""
    if result.shape != expected.value.shape:
        return Comparison(np.inf, f"the shape is {result.shape}, not {expected.value.shape}")
    magnitude = expected.term_magnitude
    if magnitude is None:
        exact = Expected(expected.value.astype(np.float64), tolerance_factor=0)
        return compare_to_reference(result.astype(np.float64), exact)
    tolerance *= expected.tolerance_factor

    def compare_chunk(index: Any) -> Comparison:
        value = expected.value[index]
        is_finite = np.isfinite(value)
        actual = np.where(is_finite, result[index], np.zeros((), result.dtype))
        return compare_to_reference(actual, Expected(np.where(is_finite, value, 0), magnitude[index]), tolerance)

    if result.size <= _CHUNK_ELEMENTS:
        return compare_chunk(...)
    comparison = Comparison()
    step = max(_CHUNK_ELEMENTS // result[0].size, 1)
    for start in range(0, len(result), step):
        error, failure = compare_chunk(slice(start, start + step))
        comparison |= Comparison(error, failure and f"counting from row {start}, {failure}")
    return comparison


def _compute_row_max(values: Array) -> Array:
    """Return the largest finite magnitude in each row."""
    values = np.atleast_1d(values)
    return abs(values).max(-1, keepdims=True, initial=0, where=np.isfinite(values))


def _call_user_function(source: FunctionSource, *arguments: Any) -> tuple[Array, ...]:
    """Return the function's results as arrays. Raise DefinitionError if it fails or returns anything else."""
    function = load_function(source)
    name = get_function_name(source)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # such as for an empty array's mean
            returned = function(*arguments)
    except (Exception, SystemExit) as error:
        raise DefinitionError(f"{name} raises {summarize_exception(error)}") from error
    values = returned if isinstance(returned, tuple | list) and returned else [returned]
    for value in values:
        if not isinstance(value, np.ndarray | np.generic | float | int):
            type_name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise DefinitionError(f"{name} must return NumPy arrays or numbers, not {type_name}")
        array = np.asarray(value)
        if not (is_float(array) or array.dtype.kind in "biu"):
            raise DefinitionError(f"{name} must return real numbers, not {array.dtype}")
    return tuple(map(np.asarray, values))
