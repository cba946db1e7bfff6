"""Tests `softwarp.special` against `scipy.special`: SciPy's test suite, result types and weighted logsumexp."""

import inspect
import warnings
from itertools import product

import numpy as np
import pytest
import scipy.special
from scipy._lib._array_api import array_namespace

from softwarp import special
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import (
    assert_close,
    assert_results_match,
    combine_with_layouts,
    force_layout,
    inf,
    limit_compiled_cases,
    nan,
    scatter_rows,
    skip_if_compiled,
    to_device,
    to_host,
)

pytestmark = pytest.mark.gpu

UNSUPPORTED_TESTS = {
    "TestLogSumExp.test_logsumexp_complex_sign": "complex input",
    "TestLogSumExp.test_gh21610": "complex input",
    "TestLogSumExp.test_gh21709_small_imaginary": "complex input",
    "TestExpit.test_large": "longdouble, which no GPU has; its other cases are tested below",
    "TestLogExpit.test_basic_float32": "a subnormal result, where softwarp's bound is an absolute 1e-30",
}
TOO_LARGE_TO_SIMULATE = "TestLogSumExp.test_logsumexp", "TestLogSumExp.test_logsumexp_b"


def collect_scipy_tests():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(pytest.mark, "_config", None)  # SciPy's marks are not registered, and do not apply to NumPy
        warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)
        from scipy.special.tests import test_logit, test_logsumexp

    suites = test_logsumexp.TestLogSumExp, test_logsumexp.TestSoftmax, test_logsumexp.TestLogSoftmax
    for suite in (*suites, test_logit.TestExpit, test_logit.TestLogExpit):
        for method in vars(suite):
            name = f"{suite.__name__}.{method}"
            if method.startswith("test_") and name not in UNSUPPORTED_TESTS:
                yield pytest.param(
                    suite, method, id=name, marks=[pytest.mark.needs_gpu] * (name in TOO_LARGE_TO_SIMULATE)
                )


def generate_real_parameters(test):
    """Yield the parameter combinations from the `parametrize` marks of `test`, except the complex ones."""
    choices = []
    for mark in getattr(test, "pytestmark", []):
        if mark.name == "parametrize":
            names = mark.args[0].replace(" ", "").split(",")
            choices.append([zip(names, value if names[1:] else [value], strict=True) for value in mark.args[1]])
    for combination in product(*([list(pairs) for pairs in choice] for choice in choices)):
        parameters = dict(pair for pairs in combination for pair in pairs)
        if not any(isinstance(value, complex) or "complex" in str(value) for value in parameters.values()):
            yield parameters


@pytest.mark.parametrize(("suite", "method"), list(collect_scipy_tests()))
def test_special_passes_scipy_test_suite(suite, method, monkeypatch):
    module = inspect.getmodule(suite)
    for name in vars(module).keys() & special.__all__:
        monkeypatch.setattr(module, name, getattr(special, name))
    test = getattr(suite(), method)
    parameter_names = inspect.signature(test).parameters
    cases = list(generate_real_parameters(test))
    assert cases
    for case in cases:
        arguments = {"xp": array_namespace(np.empty(0)), "devices": ["cpu"]} | case
        with np.errstate(all="ignore"):
            test(**{name: arguments[name] for name in parameter_names})


@skip_if_compiled
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_expit_saturates_for_large_inputs(dtype):
    x = np.array([88, 89, 709, 710, 11356, 11357], dtype)
    np.testing.assert_allclose(special.expit(np.stack([x, -x])), [[1] * 6, [0] * 6], rtol=0, atol=1e-20)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_special_signatures_match_scipy(name):
    actual, expected = (
        inspect.signature(getattr(module, name)).parameters.values() for module in (special, scipy.special)
    )
    assert [(param.name, param.default) for param in actual] == [(param.name, param.default) for param in expected]


def assert_matches_scipy(name, *arguments, **options):
    actual = getattr(special, name)(*arguments, **options)
    expected = getattr(scipy.special, name)(*arguments, **options)
    assert (type(actual), actual.dtype, actual.shape) == (type(expected), expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=20 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("name", special.__all__)
def test_special_result_types_match_scipy(name):
    for dtype in limit_compiled_cases(np.s_[-2:], ("int8", "int16", "int32", "int64", "float16", "float32", "float64")):
        assert_matches_scipy(name, np.array([[1, 2], [3, 1]], dtype))
    for scalar in (2, 2.0, np.float32(2), np.array(2.0)):
        assert_matches_scipy(name, scalar)


@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_expit_of_bool_is_float32(name):
    assert_matches_scipy(name, np.array([True, False]))


def test_log_softmax_of_finite_logit_is_minus_infinity_when_row_has_infinity():
    x = np.float32([[inf, 1, -inf], [inf, inf, 1], [inf, nan, 1], [-inf, -inf, -inf], [0, -inf, -inf]])
    expected = [[nan, -inf, -inf], [nan, nan, -inf], [nan, nan, nan], [nan, nan, nan], [0, -inf, -inf]]
    np.testing.assert_array_equal(to_host(special.log_softmax(to_device(x), axis=1)), expected)


def test_weighted_logsumexp_result_types_match_scipy():
    values = [
        2,
        2.0,
        *(np.array([1, 2], dtype) for dtype in ("bool", "int8", "int64", "float16", "float32", "float64")),
    ]
    for a, b in limit_compiled_cases(np.s_[6::47], product(values, repeat=2)):
        assert_matches_scipy("logsumexp", a, b=b, keepdims=True)


# (a, b): (logarithm, sign)
WEIGHTED_CASES = {
    ((1, 1, 1), (1, -1, -1)): (1, -1),
    ((1, 1), (1, -1)): (-inf, 0),
    ((0, -40), (1, 1)): (4.24835e-18, 1),
    ((0, -40), (-1, 1)): (-4.24835e-18, -1),
    ((40, 2, 40), (1, 3, -1)): (3.098612, 1),  # the largest terms cancel
    ((1, 10000), (1, 0)): (1, 1),
    ((inf, 1, nan), (0, 2, 0)): (1.693147, 1),
    ((inf, nan), (0, 0)): (-inf, 0),
    ((-inf, -inf), (1, 2)): (-inf, 0),
    ((0, inf), (1, -2)): (inf, -1),
    ((inf, inf), (2, -1)): (nan, nan),
    ((0, nan), (1, 1)): (nan, nan),
    ((0, 1), (nan, 1)): (nan, nan),
    ((0, 1), (inf, 1)): (inf, 1),
}


@pytest.mark.parametrize(("layout", "dtype"), limit_compiled_cases(np.s_[:3], combine_with_layouts()[::3]))
def test_weighted_logsumexp_matches_expected_values_and_reference(layout, dtype):
    rng = np.random.default_rng(0)
    with force_layout(layout) as (width, arrange):
        a, _ = scatter_rows([a for a, _ in WEIGHTED_CASES], width, nan, dtype)
        b, _ = scatter_rows([b for _, b in WEIGHTED_CASES], width, 0, dtype)
        results = special.logsumexp(to_device(arrange(a)), -1, to_device(arrange(b)), return_sign=True)
        for result, expected_values in zip(results, zip(*WEIGHTED_CASES.values(), strict=True), strict=True):
            assert_close(to_host(result), expected_values)

        a, b = (arrange(inputs.draw_normal(rng, a.shape, dtype, std=3)) for _ in range(2))
        results = special.logsumexp(to_device(a), -1, to_device(b), return_sign=True)
    assert_results_match(results, references.weighted_logsumexp(a, b))


def test_weighted_logsumexp_is_accurate_for_subnormal_weights():
    assert_close(special.logsumexp(np.float32([0, 0]), b=np.float32([1e-39, 1e-39])), -89.10767)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: special.softmax([1j]), TypeError, "x must hold .* not complex128"),
        (lambda: special.expit(np.longdouble(1)), TypeError, "x must hold"),
        (lambda: special.logsumexp([1j]), TypeError, "a must hold .* not complex128"),
        (lambda: special.logsumexp([1], b=[1j]), TypeError, "b must hold .* not complex128"),
        (lambda: special.logsumexp([1, 2], b=[1, 2, 3]), ValueError, r"a and b must broadcast .* \(2,\) and \(3,\)"),
    ],
)
def test_special_rejects_unsupported_dtypes_and_shapes(call, error, message):
    with pytest.raises(error, match=message):
        call()
