"""`compare_to_reference` rejects results with small errors, and the references agree with SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from softwarp_harness import references
from softwarp_harness.benchmarking import validation
from softwarp_harness.cases import Case
from softwarp_harness.references.accuracy import Expected, compare_to_reference
from support import inf, nan

X = np.random.default_rng(0).normal(size=(4, 4096))
EXPECTED = references.softmax(X)


def round_expected(dtype):
    return EXPECTED.value.astype(np.float64).astype(dtype)


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1 + 3e-5), ("float64", 1 + 2e-13)])
def test_compare_rejects_one_element_just_beyond_the_tolerance(dtype, factor):
    result = round_expected(dtype)
    assert compare_to_reference(result, EXPECTED).failure is None
    result[2, 77] *= factor
    assert "element [2, 77]" in compare_to_reference(result, EXPECTED).failure


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_compare_rejects_a_16_bit_error_of_two_ulps(dtype):
    result = round_expected(dtype)
    assert compare_to_reference(result, EXPECTED).failure is None
    result.view(np.uint16)[1, 5] += 2
    assert "element [1, 5]" in compare_to_reference(result, EXPECTED).failure


def test_compare_rejects_a_small_uniform_bias_by_its_norm():
    assert "in norm" in compare_to_reference(round_expected("float32") * np.float32(1 + 3e-6), EXPECTED).failure


def test_compare_rejects_a_uniform_softmax_and_a_wrong_shape():
    assert compare_to_reference(np.full(X.shape, 1 / 4096, np.float16), EXPECTED).failure
    assert "shape" in compare_to_reference(round_expected("float32")[:, :1], EXPECTED).failure


@pytest.mark.parametrize(
    ("actual", "expected", "is_accepted"),
    [
        (nan, 1, False),
        (1, nan, False),
        (inf, -inf, False),
        (3e38, inf, False),
        (inf, 3e38, False),
        (3.4e38, 1e39, False),
        (-inf, 1e39, False),
        (1e-35, 0, False),
        (0, 2e-30, False),
        (inf, 1e39, True),
        (0, 1e-31, True),
        (nan, nan, True),
    ],
)
def test_compare_accepts_special_values_only_if_they_match(actual, expected, is_accepted):
    assert (
        compare_to_reference(np.float32([actual]), Expected(np.longdouble([expected]))).failure is None
    ) == is_accepted


@pytest.mark.parametrize("operation", ["cross_entropy_with_grad", "binary_cross_entropy_with_grad"])
def test_validate_results_detects_errors_of_a_mean_across_chunks(operation, monkeypatch):
    monkeypatch.setattr(validation, "_CHUNK_ELEMENTS", 40)
    case = Case(operation, "float32", (11, 2, 5))  # chunks of 4, 4 and 3 rows
    arrays = case.make_inputs()
    loss, grad = (result.value.astype(np.float32) for result in getattr(references, operation)(*arrays))
    assert validation.validate_results(case, arrays, (loss, grad)).failure is None
    assert validation.validate_results(case, arrays, (loss * np.float32(1.0001), grad)).failure
    grad[-1] *= 1.0001
    assert validation.validate_results(case, arrays, (loss, grad)).failure


def test_softmax_family_references_match_scipy():
    for name in ("softmax", "log_softmax", "logsumexp"):
        expected = getattr(references, name)(X, 0, temperature=2).value.astype(float)
        np.testing.assert_allclose(expected, getattr(special, name)(X / 2, axis=0), rtol=1e-10)
    entropy = references.softmax_entropy(X).value.astype(float)
    np.testing.assert_allclose(entropy, stats.entropy(special.softmax(X, axis=1), axis=1), rtol=1e-12)


def test_exempt_far_tail_drops_the_norm_bound_only_for_tiny_results():
    for magnitude, is_rejected in ((1e-9, False), (1e-3, True)):
        expected = Expected(np.full(3, magnitude)).exempt_far_tail()
        assert bool(compare_to_reference(np.float32(expected.value * (1 + 5e-6)), expected).failure) == is_rejected
        assert compare_to_reference(np.float32(expected.value * (1 + 5e-5)), expected).failure


def test_compare_rejects_unequal_or_floating_point_indices():
    expected = Expected(np.array([1, 2**24 + 1]))
    assert not compare_to_reference(expected.value, expected).failure
    assert compare_to_reference(np.array([1, 2**24]), expected).failure == f"element [1] is {2**24}, not {2**24 + 1}"
    assert "not an integer one" in compare_to_reference(np.float64(expected.value), expected).failure
