"""Tests sigmoid and ReLU, and the elementwise layout's handling of a bias."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp_harness import references
from softwarp_harness.cases import inputs
from strategies import dtypes, fewer_examples, generators, shapes, with_strides
from support import (
    FLOATS,
    RedzoneOutput,
    assert_close,
    assert_results_match,
    check_operation,
    inf,
    nan,
    run_operation,
    sample_combinations,
    to_byte_strings,
    to_device,
    to_host,
)

pytestmark = pytest.mark.gpu

activation_names = st.sampled_from(["sigmoid", "relu"])
# The second set plans a small input like a large one, with several periods per block and several iterations.
threshold_sets = st.sampled_from(
    [Thresholds(), Thresholds(block_threads=64, periods_per_block=4, small_bytes=0, min_blocks=1, max_split_blocks=1)]
)


def allocate_bias_grad(x):
    return np.full(x.shape[-1], nan, np.float64 if x.dtype == np.float64 else np.float32)


def check_backward_with_bias(name, grad, y):
    bias_grad = to_device(allocate_bias_grad(grad))
    result = getattr(sw, name)(to_device(grad), to_device(y), bias_grad_out=bias_grad)
    assert_results_match((result, bias_grad), references.append_column_sums(getattr(references, name)(grad, y)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_sigmoid_and_relu_match_expected_values_on_special_inputs(dtype):
    x = np.array([89, -60, inf, -inf, nan, 0, -200, -1], dtype)
    assert_close(check_operation("sigmoid", x)[:6], [1, 8.75651e-27, 1, 0, nan, 0.5])
    y = check_operation("relu", x)
    assert_close(y, [89, 0, inf, 0, nan, 0, 0, 0])
    assert_close(
        check_operation("relu_backward", np.array([2, inf, 2, nan, 2, 2, 2, 2], dtype), y), [2, 0, 2, 0, 2, 0, 0, 0]
    )


@pytest.mark.parametrize("name", ["sigmoid", "relu"])
def test_activation_backward_matches_finite_differences(name):
    x, grad = np.random.default_rng(0).normal(size=(2, 5, 7))
    bias = np.linspace(-1, 1, 7)
    bias_grad = to_device(np.empty(7))
    slopes = (run_operation(name, x + 1e-6, bias=bias) - run_operation(name, x - 1e-6, bias=bias)) / 2e-6
    y = to_device(run_operation(name, x, bias=bias))
    result = getattr(sw, f"{name}_backward")(to_device(grad), y, bias_grad_out=bias_grad)
    np.testing.assert_allclose(to_host(result), grad * slopes, atol=1e-8)
    np.testing.assert_allclose(to_host(bias_grad), (grad * slopes).sum(0), atol=1e-8)


@fewer_examples
@given(st.data(), activation_names, shapes(), dtypes, generators, threshold_sets, st.booleans())
def test_activation_matches_reference_for_any_strides(data, name, shape, dtype, rng, thresholds, has_bias):
    x = data.draw(with_strides(inputs.draw_normal(rng, shape, dtype, 4)))
    bias = {"bias": data.draw(with_strides(inputs.draw_normal(rng, shape[-1:], dtype)))} if has_bias else {}
    source = to_device(x)
    output = RedzoneOutput(data.draw(with_strides(x)))
    with override_thresholds(thresholds):
        getattr(sw, name)(source, out=output.out, **{key: to_device(value) for key, value in bias.items()})
    assert_results_match(output.out, getattr(references, name)(x, **bias))
    assert output.is_redzone_intact()
    assert to_byte_strings([source]) == to_byte_strings([x])


@fewer_examples
@given(st.data(), activation_names, shapes(), dtypes, generators, threshold_sets)
def test_activation_backward_matches_reference_for_any_strides(data, name, shape, dtype, rng, thresholds):
    grad, y = (data.draw(with_strides(array)) for array in inputs.make_gradient_and_activations(rng, shape, dtype))
    result = RedzoneOutput(data.draw(with_strides(grad)))
    bias_grad = RedzoneOutput(data.draw(with_strides(allocate_bias_grad(grad))))
    with override_thresholds(thresholds):
        getattr(sw, f"{name}_backward")(to_device(grad), to_device(y), out=result.out, bias_grad_out=bias_grad.out)
    expected = references.append_column_sums(getattr(references, f"{name}_backward")(grad, y))
    assert_results_match((result.out, bias_grad.out), expected)
    assert result.is_redzone_intact()
    assert bias_grad.is_redzone_intact()


@pytest.mark.parametrize(("column_count", "offset"), sample_combinations([1, 3, 10, 16, 411], [0, 1, 7]))
def test_sigmoid_with_bias_matches_reference_at_any_offset(column_count, offset, monkeypatch):
    rng = np.random.default_rng(column_count)
    row_count = 30011 // column_count
    grad, y = inputs.make_gradient_and_activations(rng, (offset + row_count * column_count,), "float16")
    grad, y = (array[offset:].reshape(row_count, column_count) for array in (grad, y))
    bias = inputs.draw_normal(rng, (column_count,), "float16")
    thresholds = Thresholds(block_threads=64, periods_per_block=4, small_bytes=0, min_blocks=2, max_split_blocks=2)
    with override_thresholds(thresholds):
        x = to_device(grad)
        assert sw.sigmoid(x, bias=to_device(bias), out=x) is x
        assert_results_match(x, references.sigmoid(grad, bias))

        results = []
        for order in ("forward", "reverse"):
            monkeypatch.setenv("SOFTWARP_SIMULATOR_ORDER", order)
            x = to_device(grad)
            bias_grad = to_device(allocate_bias_grad(grad))
            sw.sigmoid_backward(x, to_device(y), out=x, bias_grad_out=bias_grad)
            results.append(to_byte_strings([x, bias_grad]))
        assert_results_match((x, bias_grad), references.append_column_sums(references.sigmoid_backward(grad, y)))
        assert results[0] == results[1]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (5,)])
def test_relu_with_bias_accepts_empty_and_1d_arrays(shape):
    x = np.ones(shape, np.float32)
    assert check_operation("relu", x, bias=np.ones(shape[-1], np.float32)).shape == shape
    check_backward_with_bias("relu_backward", x, x)


def test_activations_accept_scalars_and_integer_lists():
    assert run_operation("sigmoid", np.array(0, np.float32)) == 0.5
    assert sw.relu([[-1, 2]], bias=[3, -5]).tolist() == [[2, 0]]


X = np.zeros((2, 3), np.float16)


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: sw.relu(X, bias=np.zeros(2)), ValueError, r"bias must have .*\(3,\)"),
        (lambda: sw.relu(X, bias=np.zeros((1, 3))), ValueError, "bias must have"),
        (lambda: sw.sigmoid(np.float32(1), bias=np.zeros(1)), ValueError, "bias must match the last axis"),
        (lambda: sw.sigmoid(X, out=X.T), ValueError, "out must have shape"),
        (lambda: sw.sigmoid(X, bias=X[0], out=X), ValueError, "out overlaps bias"),
        (lambda: sw.sigmoid(X.astype(complex)), TypeError, "x must hold"),
        (lambda: sw.relu_backward(X, X.T), ValueError, "y must have the shape"),
        (lambda: sw.relu_backward(X, X, bias_grad_out=np.zeros(3, np.float16)), TypeError, "bias_grad_out .* float32"),
        (lambda: sw.relu_backward(X, X, bias_grad_out=np.zeros(2, np.float32)), ValueError, "bias_grad_out must have"),
    ],
)
def test_activations_reject_invalid_arguments(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()
