"""Tests masks, biases and per-row temperatures in the softmax functions, on every layout."""

import ml_dtypes
import numpy as np
import pytest

import softwarp as sw
from softwarp_harness import references
from softwarp_harness.cases import inputs, views
from softwarp_harness.references.logits import combine_masks
from support import (
    ALL_LAYOUTS,
    FLOATS,
    RedzoneOutput,
    assert_close,
    assert_results_match,
    check_operation,
    combine_with_layouts,
    force_layout,
    inf,
    limit_compiled_cases,
    nan,
    run_operation,
    scatter_rows,
    select_combinations,
    skip_if_compiled,
    to_byte_strings,
    to_device,
    to_device_labels,
)

pytestmark = pytest.mark.gpu

FORWARD = "softmax", "log_softmax", "logsumexp", "softmax_entropy"
BACKWARD = "softmax_backward", "log_softmax_backward"
EMPTY_ROW_RESULTS = {"softmax": 0, "log_softmax": -inf, "logsumexp": -inf, "softmax_entropy": 0}
# Functions that derive a mask or a bias with other strides from one that has the shape and strides of the logits.
OPERAND_VIEWS = {
    "same_strides": lambda values: values,
    "columns": lambda values: values[0].copy(),
    "offset": views.OFFSET.copy_array,
    "rows": lambda values: values[:, :1].copy(),
    "reversed": views.View(steps={0: -1, 1: -2}).copy_array,
}


WHERE_CASES = combine_with_layouts((*FORWARD, *BACKWARD), OPERAND_VIEWS)


def get_test_shape(width):
    """Return a shape with `width` columns. A small width gets more rows than columns, so some causal rows are empty."""
    return width + 3 if width < 70 else 5, width


def make_masked_inputs(name, rng, shape, dtype, mask, arrange):
    """Return the input arrays of function `name`, with NaN or infinity wherever `mask` is false."""
    arrays = list(inputs.make_logits(rng, shape, dtype))
    if name in BACKWARD:
        y = getattr(references, name.removesuffix("_backward"))(arrays[0], where=mask).value
        arrays = [inputs.draw_normal(rng, shape, dtype), y.astype(np.float64).astype(dtype)]
    return [arrange(np.where(mask, array, rng.choice([nan, inf], shape)).astype(dtype)) for array in arrays]


@pytest.mark.parametrize(("layout", "dtype", "name", "view"), WHERE_CASES)
def test_softmax_family_with_where_matches_reference(layout, dtype, name, view):
    rng = np.random.default_rng(0)
    with force_layout(layout) as (width, arrange):
        shape = get_test_shape(width)
        where = arrange(rng.random(shape) < 0.7)
        where[1] = False
        where[2, : width // 2] = False
        where = OPERAND_VIEWS[view](where)
        check_operation(
            name, *make_masked_inputs(name, rng, shape, dtype, where, arrange), where=where, temperature=0.7
        )


CAUSAL_CASES = combine_with_layouts(("softmax", *BACKWARD, "log_softmax", "logsumexp"))


@pytest.mark.parametrize(("layout", "dtype", "name"), CAUSAL_CASES)
def test_softmax_family_with_causal_mask_matches_reference(layout, dtype, name):
    rng = np.random.default_rng(1)
    with force_layout(layout) as (width, arrange):
        shape = get_test_shape(width)
        arrays = make_masked_inputs(name, rng, shape, dtype, combine_masks(np.empty(shape), None, causal=True), arrange)
        if name == "logsumexp":
            check_operation(name, *arrays, causal=True)
            return
        output = RedzoneOutput(arrays[0])
        getattr(sw, name)(*map(to_device, arrays), causal=True, out=output.out)
    assert_results_match(output.out, getattr(references, name)(*arrays, causal=True))
    assert output.is_redzone_intact()


@pytest.mark.parametrize(
    ("layout", "dtype", "name", "view"),
    limit_compiled_cases(np.s_[::3], combine_with_layouts(["softmax", "logsumexp", "log_softmax"], OPERAND_VIEWS)[::2]),
)
def test_softmax_family_with_all_masks_and_temperatures_matches_reference(layout, dtype, name, view):
    rng = np.random.default_rng(2)
    with force_layout(layout) as (width, arrange):
        shape = get_test_shape(width)
        where = arrange(rng.random(shape) < 0.8)
        bias = arrange(np.where(rng.random(shape) < 0.1, -inf, rng.normal(size=shape)).astype(dtype))
        if view == "same_strides":
            bias[~where] = nan
        (x,) = make_masked_inputs(name, rng, shape, dtype, combine_masks(bias, where, causal=True), arrange)
        temperature = rng.uniform(0.5, 3, len(x)).astype(np.float32)
        check_operation(name, x, where=where, bias=OPERAND_VIEWS[view](bias), causal=True, temperature=temperature)


@pytest.mark.parametrize(
    ("layout", "dtype", "name"), limit_compiled_cases(np.s_[3:], combine_with_layouts(FORWARD)[:4])
)
def test_softmax_family_ignores_masked_nan_and_infinity(layout, dtype, name):
    rows = {
        (nan, 0, 1): {"softmax": [0, 0.268941, 0.731059], "log_softmax": [-inf, -1.313262, -0.313262]},
        (inf, 0, 0): {"logsumexp": 0.693147, "softmax_entropy": 0.693147},
        (0, -inf, -inf): EMPTY_ROW_RESULTS,
        (0, 1, nan): {"softmax": [0, nan, nan], "log_softmax": [-inf, nan, nan], "logsumexp": nan},
        (0, nan, 1): {"softmax_entropy": nan},
        (0, inf, 1): {"softmax": [0, nan, nan], "logsumexp": inf, "softmax_entropy": nan},
    }
    with force_layout(layout) as (width, arrange):
        x, row_columns = scatter_rows(list(rows), width, nan, dtype)
        where, _ = scatter_rows([(0, 1, 1)] * len(rows), width, 0, bool)
        results = check_operation(name, arrange(x), where=arrange(where))
    for result, columns, expected_values in zip(results, row_columns, rows.values(), strict=True):
        if name in expected_values:
            assert_close(result[columns] if result.ndim else result, expected_values[name])


@pytest.mark.parametrize("name", limit_compiled_cases(np.s_[:1], FORWARD))
def test_softmax_family_with_any_mask_treats_a_row_of_minus_infinity_as_empty(name):
    x = np.full((2, 3), -inf, np.float32)
    for option in ({"where": True}, {"where": np.True_}, {"bias": 0.0}, {"bias": np.float32(0)}, {"causal": True}):
        assert_close(run_operation(name, x, **option), EMPTY_ROW_RESULTS[name])
    assert_close(run_operation(name, np.ones_like(x), where=False), EMPTY_ROW_RESULTS[name])
    assert_close(run_operation(name, np.ones((2, 0)), causal=True), EMPTY_ROW_RESULTS[name])


@pytest.mark.parametrize("dtype", limit_compiled_cases(np.s_[:1], ["float32", "bfloat16", "float64"]))
def test_softmax_with_a_bias_is_finite_when_z_exceeds_the_dtype(dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    x = np.array([[-limit, -limit], [limit, limit], [limit, -limit], [-limit, -limit / 2]], dtype)
    for temperature, bias in ((0.5, 0), (1e-36, 0), (1, -limit), (1, limit), (3, -limit)):
        result = run_operation("softmax", x, temperature=temperature, bias=np.full(2, bias, dtype))
        assert_close(result, [[0.5, 0.5], [0.5, 0.5], [1, 0], [0, 1]])


@skip_if_compiled
@pytest.mark.parametrize(
    ("name", "expected"), [("log_softmax", -0.693147), ("softmax_entropy", 0.693147), ("logsumexp", -inf)]
)
def test_softmax_family_with_a_bias_treats_the_float32_minimum_as_finite(name, expected):
    x = np.full((1, 2), np.finfo(np.float32).min)
    assert_close(run_operation(name, x, temperature=np.float32([0.5]), bias=np.zeros(2, np.float32)), expected)


@skip_if_compiled
def test_softmax_aligns_causal_mask_to_last_row_and_column():
    assert_close(run_operation("softmax", np.zeros((2, 3), np.float32), causal=True), [[1 / 2, 1 / 2, 0], [1 / 3] * 3])
    assert_close(run_operation("softmax", np.zeros((3, 2), np.float32), causal=True), [[0, 0], [1, 0], [1 / 2] * 2])


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    ("layout", "dtype", "name"), [case for case in CAUSAL_CASES if 70 <= ALL_LAYOUTS[case[0]][1] < 3000]
)
def test_causal_mask_on_square_input_matches_reference_at_any_row_length(layout, dtype, name):
    """A square input is too large to simulate. Only a sample of its rows is compared with the reference."""
    rng = np.random.default_rng(1)
    with force_layout(layout) as (width, arrange):
        sample = np.r_[:20, rng.integers(width, size=20)]
        rows = make_masked_inputs(name, rng, (1, width), dtype, True, arrange)
        result = run_operation(name, *(arrange(np.tile(row, (width, 1))) for row in rows), causal=True)
    where = np.arange(width) <= sample[:, None]
    expected = getattr(references, name)(*(np.broadcast_to(row, where.shape) for row in rows), where=where)
    assert_results_match(result[sample], expected)


def test_softmax_with_masks_matches_reference_for_transposed_attention_heads():
    rng = np.random.default_rng(3)
    x = inputs.make_logits(rng, (2, 7, 3, 9), "float32")[0].transpose(0, 2, 1, 3)
    options = {"where": rng.random((2, 1, 1, 9)) < 0.8, "bias": inputs.draw_normal(rng, (3, 7, 9), "float16")}
    check_operation("softmax", x, causal=True, temperature=np.array(2, np.float32), **options)


@pytest.mark.parametrize(("axis", "keepdims"), [(0, False), (1, True), ((0, 2), False), (None, True)])
def test_log_softmax_with_masks_matches_reference_on_any_axes(axis, keepdims):
    rng = np.random.default_rng(4)
    (x,) = inputs.make_logits(rng, (4, 4, 4), "float32")
    temperature = 1 + rng.random(x.shape, np.float32).mean(axis, keepdims=keepdims)
    options = {"where": rng.random((4, 1, 4)) < 0.7, "bias": x[0], "temperature": temperature}
    check_operation("log_softmax", x, axis, **options)


@pytest.mark.parametrize(
    ("layout", "dtype", "name"),
    limit_compiled_cases(np.s_[:1], [case[:3] for case in WHERE_CASES if case[2] in FORWARD[:2]][::2]),
)
def test_masked_softmax_in_place_is_bitwise_identical_to_out_of_place(layout, dtype, name):
    rng = np.random.default_rng(5)
    with force_layout(layout) as (width, arrange):
        where = arrange(rng.random(get_test_shape(width)) < 0.7)
        (x,) = make_masked_inputs(name, rng, where.shape, dtype, where, arrange)
        out_of_place = check_operation(name, x, where=where)
        x = to_device(x)
        assert getattr(sw, name)(x, where=to_device(where), out=x) is x
    assert to_byte_strings([x]) == to_byte_strings([out_of_place])


@pytest.mark.parametrize("name", limit_compiled_cases(np.s_[:1], ["softmax", "softmax_entropy", "softmax_backward"]))
def test_softmax_family_returns_nan_row_for_invalid_device_temperature(name):
    temperature = np.float32([0.7, 0, -1, nan, inf, 1e-36, 1e36])
    x = (2**23 + np.random.default_rng(6).integers(9, size=(7, 37))).astype(np.float32)  # exact in float32
    arrays = [x - 2**23, np.full_like(x, 1 / 37)] if name in BACKWARD else [x]
    result = run_operation(name, *arrays, temperature=to_device_labels(temperature))
    assert_results_match(result, getattr(references, name)(*arrays, temperature=temperature))
    assert np.isnan(result).reshape(7, -1).all(1).tolist() == [False, True, True, True, True, False, False]


SATURATED = {
    "softmax": ([1, 0, 0.5], [2.44028e-9, -2.06115e-9, -3.79128e-10]),
    "log_softmax": ([1, 0, 0], [2.81941e-9, -2.06115e-9, -7.58256e-10]),
}


@pytest.mark.parametrize(
    ("layout", "dtype", "name"),
    limit_compiled_cases(np.s_[:3], select_combinations(list(ALL_LAYOUTS)[::2], FLOATS[1:], SATURATED)),
)
def test_softmax_backward_is_accurate_when_a_probability_rounds_to_one(layout, dtype, name):
    dtype = "bfloat16" if "packed" in layout else dtype
    grad, expected = SATURATED[name]
    with force_layout(layout) as (width, arrange):
        x, row_columns = scatter_rows([(20, 0, -1), (0, -1, 20)], width, -inf, "float64")
        grads, _ = scatter_rows([grad, np.roll(grad, -1)], width, 0, dtype)
        y = getattr(references, name)(x).value.astype(np.float64).astype(dtype)
        result = check_operation(f"{name}_backward", arrange(grads), arrange(y))
    assert_close(result[0, row_columns[0]], expected)
    assert_close(result[1, row_columns[1]], np.roll(expected, -1))


@skip_if_compiled
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_masked_softmax_backward_matches_finite_differences(name):
    rng = np.random.default_rng(7)
    x, grad, direction = rng.normal(size=(3, 4, 7))
    x[0, 0] = 9
    options = {"where": rng.random(x.shape) < 0.8, "causal": True, "temperature": rng.uniform(0.5, 2, 4)}
    forward = getattr(references, name)
    upper, lower = (np.nan_to_num(forward(x + step * direction, **options).value, neginf=0) for step in (1e-6, -1e-6))
    gradient = check_operation(f"{name}_backward", grad, forward(x, **options).value.astype(np.float64), **options)
    assert (gradient * direction).sum() == pytest.approx((grad * (upper - lower)).sum() / 2e-6, rel=1e-7)


X = np.zeros((3, 4), np.float32)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"where": X}, TypeError, "where must be boolean, not float32"),
        (X, {"where": np.ones(4, np.uint8)}, TypeError, "where must be boolean, not uint8"),
        (X, {"where": 1}, TypeError, "where must be boolean"),
        (X, {"where": np.ones(3, bool)}, ValueError, r"where must broadcast to shape \(3, 4\), but has shape \(3,\)"),
        (X, {"where": np.ones((1, 3, 4), bool)}, ValueError, "where must broadcast"),
        (X, {"bias": X.T}, ValueError, "bias must broadcast"),
        (X, {"bias": X > 0}, TypeError, "bias .* pass a mask as `where`"),
        (X, {"bias": X * 1j}, TypeError, "bias must hold .* not complex64"),
        (X * 1j, {}, TypeError, "x must hold .* not complex64"),
        (X, {"causal": True, "axis": 0}, ValueError, "causal needs the last axis"),
        (X, {"causal": True, "axis": None}, ValueError, "causal needs the last axis"),
        (X[0], {"causal": True}, ValueError, "causal needs the last axis of at least two"),
        (X, {"causal": X > 0}, TypeError, "causal must be True or False"),
        (X, {"temperature": np.ones(4)}, ValueError, r"temperature must have shape .*\(3,\) or \(3, 1\), not \(4,\)"),
        (X, {"temperature": np.ones(1)}, ValueError, "temperature must have shape"),
        (X, {"temperature": X + 1}, ValueError, "temperature must have shape"),
        (np.zeros((3, 3, 4)), {"temperature": np.ones(3)}, ValueError, "temperature must have shape"),
        (X, {"temperature": [1, 0, 1]}, ValueError, "temperature must be positive"),
        (X, {"temperature": [1, nan, 1]}, ValueError, "temperature must be positive"),
    ],
)
def test_softmax_rejects_invalid_mask_bias_and_temperature(x, options, error, message):
    with pytest.raises(error, match=message):
        sw.softmax(to_device(x), **{name: to_device(value) for name, value in options.items()})


def test_softmax_rejects_out_that_aliases_bias():
    bias = to_device(X)
    with pytest.raises(ValueError, match="out overlaps bias"):
        sw.softmax(to_device(X), bias=bias, out=bias)
