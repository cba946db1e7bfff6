"""These shared test functions copy arrays to the device, force a layout and compare results with references."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import softwarp as sw
from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import PolicyEntry
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp.runtime.host import allocate_aligned_bytes
from softwarp.simulator import launcher
from softwarp.system import driver
from softwarp_harness import references
from softwarp_harness.cases import as_result_tuple
from softwarp_harness.references.accuracy import assert_within_tolerance

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{width}" for width in (64, 32, 16, 8) for sign in ("", "u"))
inf, nan = np.inf, np.nan


def _list_entries(choices, problem, hardware):
    return [PolicyEntry(problem.footprint, (0, 0), (0, 0), choice) for choice in choices if problem.is_contiguous]


def force_choices(*choices):
    """Return thresholds that give small inputs the first of `choices` that fits, or else a large input's layout."""
    return Thresholds(generic_bytes=0, policy=partial(_list_entries, choices))


SPECIALIZED = force_choices()

# name: (thresholds that force it, a width that spreads a row over all of its levels, whether it is column-major)
LAYOUTS = {
    "shared_tile": (SPECIALIZED, 67, False),
    "register": (SPECIALIZED, 2500, False),
    "cluster": (SPECIALIZED._replace(block_threads=64, small_block_threads=64, vectors_per_thread=4), 2501, False),
    "split": (SPECIALIZED._replace(max_tile_columns=0, max_register_columns=0, block_threads=64), 2500, False),
    "strided_shared_tile": (SPECIALIZED, 21, True),
    "strided_register": (SPECIALIZED, 400, True),
    "strided_split": (
        SPECIALIZED._replace(max_tile_columns=0, max_register_columns=0, block_threads=64, min_segment_length=40),
        100,
        True,
    ),
}

# A batch of 1 is the fallback for operations with several inputs.
_PACKED = [LayoutChoice("packed_register", 32, 64, batch_size) for batch_size in (2, 1)]
ALL_LAYOUTS = LAYOUTS | {
    "generic_scalar": (Thresholds(), 37, False),
    "generic": (Thresholds(), 197, False),
    "generic_strided": (Thresholds(), 37, True),
    "packed": (force_choices(*_PACKED), 2501, False),
    "overflowing": (force_choices(LayoutChoice("streaming", 32, 256, 1, cached_chunk_count=3)), 12999, False),
    "packed_shared": (force_choices(LayoutChoice("packed_shared", 32, 64, 2), *_PACKED), 2504, False),
}

THRESHOLD_SETS = (
    Thresholds(),
    SPECIALIZED._replace(max_tile_columns=0),
    *dict.fromkeys(thresholds for thresholds, _, _ in LAYOUTS.values()),
)

# How a reduced loss is summed: the thresholds that force each strategy on a small input.
SUM_STRATEGIES = {"one_launch": {}, "several_launches": {"small_bytes": 0}}


TEST_ALL = bool(os.environ.get("SOFTWARP_TEST_ALL"))
RUNS_ALL_CASES = driver.is_simulating() or TEST_ALL
# For tests of a few short rows, since idle threads are slow to simulate.
FEW_THREADS = (
    {"min_block_threads": 32, "small_block_threads": 32, "block_threads": 32}
    if driver.is_simulating() and not TEST_ALL
    else {}
)
skip_if_compiled = pytest.mark.skipif(not RUNS_ALL_CASES, reason="simulated; SOFTWARP_TEST_ALL=1 compiles it too")


def limit_compiled_cases(compiled_slice, cases):
    """Return all `cases` in the simulator, and only `compiled_slice` of them where each must be compiled."""
    return list(cases) if RUNS_ALL_CASES else list(cases)[compiled_slice]


def select_combinations(*choices, simulate_pairs=False):
    """Return the fewest combinations that use every choice, since each compiles a kernel.

    With `simulate_pairs`, the simulator gets every pair of the first two, and SOFTWARP_TEST_ALL=1 the full product.
    """
    choices = list(map(list, choices))
    if simulate_pairs and TEST_ALL:
        return list(product(*choices))
    if simulate_pairs and RUNS_ALL_CASES:
        pairs = product(enumerate(choices[0]), enumerate(choices[1]))
        return [(a, b, *(values[(i + j) % len(values)] for values in choices[2:])) for (i, a), (j, b) in pairs]
    return [tuple(values[k % len(values)] for values in choices) for k in range(max(map(len, choices)))]


def sample_combinations(*choices):
    """Return `select_combinations` for cases that are slow to simulate, or all with SOFTWARP_TEST_ALL=1."""
    return select_combinations(*choices, simulate_pairs=TEST_ALL)


def combine_with_layouts(*choices):
    """Return `select_combinations` with a layout and a dtype first. Packed layouts always get bfloat16."""
    combinations = select_combinations(ALL_LAYOUTS, FLOATS, *choices)
    return [(layout, "bfloat16" if "packed" in layout else dtype, *rest) for layout, dtype, *rest in combinations]


@contextmanager
def force_layout(layout, sum_strategy="one_launch"):
    """Force `layout`, and yield its test width and a function that gives a matrix the required memory order."""
    thresholds, width, column_major = ALL_LAYOUTS[layout]
    with override_thresholds(thresholds._replace(**SUM_STRATEGIES[sum_strategy])):
        yield width, np.asfortranarray if column_major else np.ascontiguousarray


def record_simulation():
    """Simulate and record launches, even with a GPU. Do not mark a test that uses this `gpu`."""
    pytest.importorskip("greenlet")
    return launcher.record_simulation()


def scatter_rows(rows, width, padding, dtype):
    """Return `rows` scattered over `width` columns of `padding`, and the column indices of each row's values."""
    scattered, columns = np.full((len(rows), width), padding, np.float64), []
    for target, row in zip(scattered, rows, strict=True):
        columns.append(np.linspace(width - 1, 0, len(row)).astype(int)[::-1])
        target[columns[-1]] = row
    with np.errstate(over="ignore"):
        return scattered.astype(dtype), columns


def to_device(array):
    """Return a device copy with the same strides and alignment, whose allocation ends where the view does."""
    if not isinstance(array, np.ndarray):
        return array
    if not array.size:
        return array.copy() if driver.is_simulating() else _import_cupy().empty(array.shape, array.dtype)
    low, high = byte_bounds(array)
    misalignment = low % 16
    raw = allocate_aligned_bytes(misalignment + high - low)
    raw[...] = 0
    offset = misalignment + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, raw, offset, array.strides)
    copy[...] = array
    return copy if driver.is_simulating() else make_device_view(_import_cupy().asarray(raw), offset, array)


def make_device_view(raw, offset, template):
    """Return a view of the device bytes `raw` with the shape, strides and dtype of `template`."""
    if isinstance(raw, np.ndarray):
        return np.ndarray(template.shape, template.dtype, raw, offset, template.strides)
    cupy = _import_cupy()
    flat = cupy.ndarray((1,), template.dtype, raw.data + offset)
    return cupy.lib.stride_tricks.as_strided(flat, template.shape, template.strides)


def to_device_labels(labels):
    """Return labels that the host does not validate. The simulator treats NumPy arrays as host arrays."""
    from numba import cuda

    return cuda.to_device(labels) if driver.is_simulating() else to_device(labels)


class RedzoneOutput:
    """This output has the geometry of `template`, and is surrounded by bytes that must not change."""

    def __init__(self, template):
        low, high = byte_bounds(template)
        self._geometry = 64 + low % 16 + template.ctypes.data - low, template
        self._expected_bytes = np.full(high - low + 160, 0xA5, np.uint8)
        self._raw = to_device(self._expected_bytes)
        self.out = make_device_view(self._raw, *self._geometry)

    def is_redzone_intact(self):
        make_device_view(self._expected_bytes, *self._geometry)[...] = to_host(self.out)
        return to_host(self._raw).tobytes() == self._expected_bytes.tobytes()


def to_byte_strings(arrays):
    return [to_host(array).tobytes() for array in arrays]


def to_host(array):
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if not array.size:
        return np.empty(array.shape, array.dtype)
    # Raw bytes, so that CuPy compiles no copying kernel.
    offsets = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(offset, 0) for offset in offsets), sum(max(offset, 0) for offset in offsets) + array.itemsize
    raw = np.empty(high - low, np.uint8)
    (array.data + low).copy_to_host(raw.ctypes.data, raw.size)
    return np.ndarray(array.shape, array.dtype, raw, -low, array.strides)


def _import_cupy():
    import cupy

    return cupy


def run_operation(name, *arguments, **options):
    """Call the function `name` on device copies of the arguments, and return its results on the host."""
    options = {key: to_device(value) for key, value in options.items()}
    return _copy_results_to_host(getattr(sw, name)(*map(to_device, arguments), **options))


def _copy_results_to_host(returned):
    return tuple(map(_copy_results_to_host, returned)) if isinstance(returned, tuple) else to_host(returned)


def check_operation(name, *arguments, **options):
    """Call `run_operation`, assert that its results match the reference, and return them."""
    returned = run_operation(name, *arguments, **options)
    assert_results_match(returned, getattr(references, name)(*arguments, **options))
    return returned


def assert_results_match(returned, expected):
    for result, reference in zip(as_result_tuple(returned), as_result_tuple(expected), strict=True):
        if isinstance(result, tuple):
            assert_results_match(result, reference)
        else:
            assert_within_tolerance(to_host(result), reference)


def assert_is_derivative(name, x, *arguments, grad_output, **options):
    """Assert that the gradient of the loss function `name` matches central differences of its loss."""

    def run_loss(x):
        return run_operation(name, x, *arguments, grad_output=grad_output, **options)

    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(grad_output * (run_loss(x + step)[0] - run_loss(x - step)[0])).sum() / 2e-5 for step in steps]
    np.testing.assert_allclose(run_loss(x)[1].ravel(), slopes, rtol=1e-6, atol=1e-9)


def assert_close(result, literal):
    """Assert that `result` matches a literal of six significant digits."""
    literal = np.asarray(literal, np.float64)
    absolute_tolerance = 6e-8 if result.dtype == np.float16 else 0
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3}.get(result.dtype.name, 4e-5)
    np.testing.assert_allclose(np.asarray(result, np.float64), literal, rtol=tolerance, atol=absolute_tolerance)


def run_python(code, **environment):
    """Run `code` in a new process. An environment variable set to None is removed."""
    variables = {key: str(value) for key, value in (os.environ | environment).items() if value is not None}
    return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=False)
