"""Tests `token_stats`, `cross_entropy` with `return_stats`, and `token_stats_backward`."""

import numpy as np
import pytest

import softwarp as sw
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import (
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
    skip_if_compiled,
    to_device,
    to_device_labels,
)

pytestmark = pytest.mark.gpu

IGNORED = -100
UPSTREAM = "grad_log_prob", "grad_entropy", "grad_logsumexp"
# (row, label): (log_prob, entropy, logsumexp, argmax)
SPECIAL_CASES = {
    ((20, 0), 0): (-2.06115e-9, 4.32842e-8, 20, 0),
    ((-inf, 1, 1), 0): (-inf, 0.693147, 1.693147, 1),
    ((0, 1, 0, 1), 3): (-1.006409, 1.275350, 2.006409, 1),
    ((inf, nan, nan), 0): (nan, nan, nan, 1),
    ((0, inf, inf), 0): (nan, nan, inf, 1),
    ((-inf, -inf), 1): (nan, nan, -inf, 0),
    ((nan, nan), IGNORED): (0, 0, 0, -1),
    ((0, 1), 10**6): (nan, 0.582203, 1.313262, 1),
}


def make_special_inputs(width, dtype):
    x, row_columns = scatter_rows([row for row, _ in SPECIAL_CASES], width, -inf, dtype)
    labels = [
        columns[label] if 0 <= label < len(columns) else label
        for (_, label), columns in zip(SPECIAL_CASES, row_columns, strict=True)
    ]
    return x, np.array(labels), row_columns


@pytest.mark.parametrize(("layout", "dtype"), limit_compiled_cases(np.s_[::3], combine_with_layouts()[::2]))
def test_token_stats_match_expected_values_on_special_inputs(layout, dtype):
    with force_layout(layout) as (width, arrange):
        x, labels, row_columns = make_special_inputs(width, dtype)
        *stats, argmax = run_operation("token_stats", arrange(x), to_device_labels(labels))
    assert_results_match((*stats, argmax), references.token_stats(x, labels))
    *expected_values, argmax_indices = zip(*SPECIAL_CASES.values(), strict=True)
    for result, expected in zip(stats, expected_values, strict=True):
        assert result.dtype == (np.float64 if dtype == "float64" else np.float32)
        assert_close(result, expected)
    assert argmax.dtype == np.int64
    assert argmax.tolist() == [
        columns[index] if index >= 0 else index for columns, index in zip(row_columns, argmax_indices, strict=True)
    ]


@pytest.mark.parametrize(
    ("layout", "dtype", "softcap"), limit_compiled_cases(np.s_[:3], combine_with_layouts([None, None, 2.0])[1::2])
)
def test_cross_entropy_return_stats_matches_reference_with_tied_logits(layout, dtype, softcap):
    """Integer logits produce ties. A small `softcap` produces more, and those must not change the argmax."""
    rng = np.random.default_rng(0)
    with force_layout(layout) as (width, arrange):
        x = arrange(np.round(rng.normal(0, 9, (4, width))).astype(dtype))
        labels = np.array([x[0].argmax(), IGNORED, 0, width - 1])
        check_operation("cross_entropy_with_grad", x, labels, softcap=softcap, label_smoothing=0.1, return_stats=True)


@pytest.mark.parametrize(
    ("layout", "dtype", "upstream_names"),
    limit_compiled_cases(
        np.s_[1::2], combine_with_layouts([UPSTREAM, UPSTREAM[:1], UPSTREAM[:2], UPSTREAM[1:], UPSTREAM[2:]])[::2]
    ),
)
def test_token_stats_backward_in_place_matches_reference(layout, dtype, upstream_names):
    rng = np.random.default_rng(1)
    with force_layout(layout) as (width, arrange):
        x, labels, _ = make_special_inputs(width, dtype)
        random_logits, random_labels = inputs.make_logits_and_labels(rng, (2, width), dtype)
        x = arrange(np.concatenate([x, random_logits]))
        labels = np.concatenate([labels, random_labels])
        upstream = {name: rng.standard_normal(len(x), np.float32) for name in upstream_names}
        logits = to_device(x)
        on_device = {name: to_device(array) for name, array in upstream.items()}
        assert sw.token_stats_backward(logits, to_device_labels(labels), **on_device, out=logits) is logits
    assert_results_match(logits, references.token_stats_backward(x, labels, **upstream))


@skip_if_compiled
def test_token_stats_backward_entropy_gradient_is_finite_with_masked_logit():
    grad = run_operation("token_stats_backward", np.float32([[-inf, 0, 1]]), np.array([1]), grad_entropy=1.0)
    assert_close(grad, [[0, 0.196612, -0.196612]])


@skip_if_compiled
def test_token_stats_backward_matches_finite_differences():
    rng = np.random.default_rng(2)
    x, direction = rng.normal(size=(2, 3, 5, 2))
    upstream = rng.normal(size=(3, 3, 2))
    labels = np.array([[0, 4], [IGNORED, 2], [1, 1]])
    options = {"axis": 1, "softcap": 2.0, "temperature": rng.uniform(0.5, 2, (3, 1, 2))}
    upper, lower = (
        check_operation("token_stats", x + step * direction, labels, **options)[:3] for step in (1e-6, -1e-6)
    )
    grad = check_operation("token_stats_backward", x, labels, **options, **dict(zip(UPSTREAM, upstream, strict=True)))
    assert (grad * direction).sum() == pytest.approx((upstream * np.subtract(upper, lower)).sum() / 2e-6, rel=1e-7)


def test_token_stats_argmax_over_multiple_axes_uses_c_order():
    x = np.asfortranarray(inputs.make_logits(np.random.default_rng(3), (2, 3, 4), "float32")[0])
    *_, argmax = run_operation("token_stats", x, np.array([0, 11]), (1, 2))
    assert argmax.tolist() == x.reshape(2, 12).argmax(1).tolist()


def test_token_stats_returns_empty_arrays_for_zero_rows():
    stats = run_operation("token_stats", np.zeros((0, 3), np.float32), np.zeros(0, int))
    assert [array.shape for array in stats] == [(0,)] * 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": np.zeros((2, 3))}, ValueError, "target must be labels"),
        ({"target": [0, 3]}, IndexError, "target holds the label 3"),
        ({"grad_entropy": [1, 2, 3]}, ValueError, "grad_entropy must have shape"),
    ],
)
def test_token_stats_backward_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sw.token_stats_backward(**{"logits": np.zeros((2, 3)), "target": [0, 1], "grad_log_prob": 1.0} | options)
