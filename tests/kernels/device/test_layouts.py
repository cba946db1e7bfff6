"""These tests run the layouts near their thresholds and with any strides and offsets, and check for stray writes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp.runtime.host import allocate_aligned_bytes
from softwarp_harness import references
from softwarp_harness.benchmarking.validation import validate_results
from softwarp_harness.cases import KERNEL_OPERATIONS, OPERATIONS, Case, inputs
from softwarp_harness.cases.presets import SMALL_SHAPES
from softwarp_harness.implementations import run_softwarp
from softwarp_harness.references.accuracy import assert_within_tolerance
from strategies import axes, dtypes, generators, limit_block_count, shapes, temperatures, threshold_sets, with_strides
from support import (
    LAYOUTS,
    SPECIALIZED,
    TEST_ALL,
    RedzoneOutput,
    check_operation,
    force_layout,
    limit_compiled_cases,
    make_device_view,
    run_operation,
    sample_combinations,
    select_combinations,
    to_byte_strings,
    to_device,
    to_host,
)

pytestmark = pytest.mark.gpu

TRANSFORMS = ["softmax", "log_softmax", "softmax_backward", "log_softmax_backward"]

HARNESS_CASES = [Case(*fields) for fields in sample_combinations(KERNEL_OPERATIONS, ["bfloat16"], SMALL_SHAPES)]


# The tests of `softwarp bench` also compile every operation.
@pytest.mark.parametrize("case", limit_compiled_cases(np.s_[::3], HARNESS_CASES), ids=str)
def test_each_operation_on_small_harness_case_passes_validation(case):
    arrays = case.make_inputs()
    results = run_softwarp(case, *map(to_device, arrays))
    assert validate_results(case, arrays, list(map(to_host, results))).failure is None


def check_softmax_near_threshold(threshold, extra_columns):
    row_count = max(min(5000 // threshold, 131), 1 + (threshold < 1e5))
    shape = row_count, threshold + extra_columns
    check_operation("softmax", *inputs.make_logits(np.random.default_rng(threshold), shape, "bfloat16"))


# These are the maximum widths for each number of lanes per row, for the shared tile layout, for a warp and for a block.
@pytest.mark.parametrize(
    ("threshold", "extra_columns"),
    select_combinations([1, 8, 48, 63, 96, 192, 384, 1024, 2048], [1, 0, 8], simulate_pairs=True),
)
def test_softmax_near_specialized_threshold_matches_reference(threshold, extra_columns):
    with override_thresholds(SPECIALIZED):
        check_softmax_near_threshold(threshold, extra_columns)


WIDE_ROW_MARKS = [pytest.mark.needs_gpu] * (not TEST_ALL)  # Each of these widths takes seconds to simulate.


# These are the maximum widths of each generic kernel, of each cluster size and of the register layout.
@pytest.mark.parametrize(
    "threshold",
    [
        4,
        16,
        64,
        256,
        1024,
        2048,
        4096,
        16384,
        *(pytest.param(n, marks=WIDE_ROW_MARKS) for n in (32768, 131072, 262144)),
    ],
)
def test_softmax_near_generic_threshold_matches_reference(threshold):
    for extra_columns in (0, 1, 8):
        check_softmax_near_threshold(threshold, extra_columns)


@given(
    st.data(),
    st.sampled_from([*TRANSFORMS, "logsumexp", "softmax_entropy"]),
    shapes(),
    dtypes,
    generators,
    threshold_sets,
)
def test_row_operation_with_any_geometry_matches_reference(data, name, shape, dtype, rng, thresholds):
    arrays = [data.draw(with_strides(array)) for array in OPERATIONS[name].make_inputs(rng, shape, dtype)]
    axis = data.draw(axes(len(shape)))
    with override_thresholds(limit_block_count(thresholds, shape, axis)):
        check_operation(name, *arrays, axis, temperature=data.draw(temperatures))


@given(st.data(), st.sampled_from(TRANSFORMS), shapes(), dtypes, generators, threshold_sets)
def test_row_operation_with_any_geometry_writes_only_out(data, name, shape, dtype, rng, thresholds):
    arrays = [data.draw(with_strides(array)) for array in OPERATIONS[name].make_inputs(rng, shape, dtype)]
    axis, redzone = data.draw(axes(len(shape))), RedzoneOutput(data.draw(with_strides(arrays[0])))
    device_inputs, out = list(map(to_device, arrays)), redzone.out
    with override_thresholds(limit_block_count(thresholds, shape, axis)):
        assert getattr(sw, name)(*device_inputs, axis, out=out) is out

    assert_within_tolerance(to_host(out), getattr(references, name)(*arrays, axis))
    assert redzone.is_redzone_intact()
    assert to_byte_strings(device_inputs) == to_byte_strings(arrays)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_softmax_backward_in_place_is_bitwise_equal_in_reverse_thread_order(layout, monkeypatch):
    with force_layout(layout) as (width, with_layout_order):
        grad, y = map(
            with_layout_order, inputs.make_gradient_and_probabilities(np.random.default_rng(3), (15, width), "float32")
        )
        expected = check_operation("softmax_backward", grad, y)
        monkeypatch.setenv("SOFTWARP_SIMULATOR_ORDER", "reverse")
        for overwritten_index in range(2):
            arrays = [to_device(grad), to_device(y)]
            sw.softmax_backward(*arrays, out=arrays[overwritten_index])
            np.testing.assert_array_equal(to_host(arrays[overwritten_index]), expected)


@pytest.mark.parametrize("shape", [(3, 2, 48, 48), (2, 21, 8, 24), (2, 150, 5, 8), (2, 3, 7, 7), (1, 3000, 2, 2)])
def test_softmax_over_channel_axis_matches_reference(shape):
    check_operation("softmax", *inputs.make_logits(np.random.default_rng(4), shape, "bfloat16"), 1)


def test_log_softmax_with_several_chunks_per_segment_matches_reference():
    with override_thresholds(Thresholds(max_register_columns=0, block_threads=64, min_blocks=3, max_split_blocks=3)):
        check_operation("log_softmax", *inputs.make_logits(np.random.default_rng(5), (1, 30001), "float32"))


@pytest.mark.parametrize(
    ("dtype", "width"),
    select_combinations(["bool", "int8", "uint16", "int32", "int64"], [1001, 5], simulate_pairs=True),
)
def test_softmax_of_integers_returns_float64(dtype, width):
    x = np.random.default_rng(6).integers(0, 9, (7, width)).astype(dtype)
    assert check_operation("softmax", x).dtype == np.float64


def test_softmax_accepts_broadcast_and_scalar_inputs():
    check_operation("softmax", np.broadcast_to(np.arange(5, dtype=np.float32)[:, None], (3, 5, 4)), 1)
    assert run_operation("softmax", np.array(3, np.float32)) == 1


def test_logsumexp_with_keepdims_keeps_reduced_axes():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert check_operation("logsumexp", x, (0, 2), keepdims=True).shape == (1, 3, 1)


def test_softmax_with_offsets_over_32_bits_matches_reference():
    """The row stride is 5 GiB. Host pages that are never accessed use no physical memory."""
    x, stride = np.float32([[1, 2, 3], [4, 0, 4]]), 5 << 30
    raw = np.empty(stride + 12, np.uint8)
    strided_view = np.ndarray(x.shape, x.dtype, raw, 0, (stride, 4))
    strided_view[...] = x
    assert_within_tolerance(sw.softmax(strided_view, out=strided_view), references.softmax(x))


def test_softmax_entropy_of_small_input_is_bitwise_equal_at_any_allocation_offset():
    (x,) = inputs.make_logits(np.random.default_rng(0), (9, 1000), "float32")
    results = set()
    for offset in (0, 16):
        buffer = allocate_aligned_bytes(offset + x.nbytes)
        make_device_view(buffer, offset, x)[...] = x
        results.update(to_byte_strings([sw.softmax_entropy(make_device_view(to_device(buffer), offset, x))]))
    assert len(results) == 1
