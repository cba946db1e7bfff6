"""Tests that an invalid argument of a loss raises an error that names it, before any output is written."""

import numpy as np
import pytest

import softwarp as sw
from support import inf, nan, run_operation, to_device, to_host

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)
LABELS = np.array([0, 3, 1])

# (argument name, invalid values, expected exception)
COMMON_CASES = [
    ("reduction", ["average", "", "MEAN"], ValueError),
    ("reduction", [None, 1, ["mean"]], (TypeError, ValueError)),
    ("target", [None, "text", X.astype(np.complex64)], TypeError),
    ("weight", ["text", X[0].astype(np.complex64)], TypeError),
    ("grad_output", [X[:, 0].copy(), X], ValueError),  # a mean has no axes
    ("grad_output", ["2", 1j], TypeError),
    ("out", [X.T.copy()], ValueError),
    ("out", [X.astype(np.float16)], TypeError),
]
CROSS_ENTROPY_CASES = [
    ("target", [LABELS[:2], LABELS[:, None], np.zeros(4, int), np.array(0)], ValueError),
    ("target", [LABELS.astype(np.float32), X.T.copy(), X[:, :3].copy()], (TypeError, ValueError)),
    ("weight", [X[0, :3], np.ones(5, np.float32), X[:1], np.ones(1, np.float32)], ValueError),
    ("axis", [2, (1, -1)], ValueError),
    ("axis", [1.0], TypeError),
    ("ignore_index", [-100.0, "0"], TypeError),
    ("ignore_index", [2**64], ValueError),
    ("label_smoothing", [-0.1, 1.1, nan], ValueError),
    ("z_loss", [-1e-4, inf, nan], ValueError),
    *((name, [0, -1.0, nan, inf], ValueError) for name in ("temperature", "softcap")),
    *((name, ["0.5", [0.5]], TypeError) for name in ("label_smoothing", "z_loss", "softcap")),
    ("temperature", ["0.5"], TypeError),
]
BINARY_CASES = [
    ("target", [X[0], X.T.copy(), X[None]], ValueError),
    *((name, [X[:, 0].copy(), X[None], np.ones((2, 4), np.float32)], ValueError) for name in ("weight", "pos_weight")),
]


@pytest.mark.parametrize(
    ("name", "target", "argument", "value", "error"),
    [
        pytest.param(name, target, argument, value, error, id=f"{name}-{argument}-{getattr(value, 'shape', value)}")
        for name, target, cases in [
            ("cross_entropy_with_grad", LABELS, CROSS_ENTROPY_CASES),
            ("binary_cross_entropy_with_grad", X / 11, BINARY_CASES),
        ]
        for argument, values, error in COMMON_CASES + cases
        for value in values
    ],
)
def test_loss_rejects_invalid_argument_without_writing_out(name, target, argument, value, error):
    x = to_device(X)
    run_operation(name, X, target)  # a cached plan with an equal key must not skip validation
    with pytest.raises(error, match=rf"\b{argument}\b"):
        getattr(sw, name)(x, **{"target": to_device(target), "out": x, argument: to_device(value)})
    np.testing.assert_array_equal(to_host(x), X)


def test_cross_entropy_rejects_grad_output_of_wrong_shape():
    with pytest.raises(ValueError, match="grad_output"):
        run_operation("cross_entropy_with_grad", X, LABELS, reduction="none", grad_output=X[0])


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([0, 4, 1], {}),
        (np.array([0, -1, 1]), {}),
        (np.array([0, 2**32, 1]), {}),
        (np.uint8([0, 156, 1]), {}),  # the bits of -100
        (np.array([0, -100, 1]), {"ignore_index": 0}),
    ],
)
def test_cross_entropy_raises_index_error_for_out_of_range_host_labels(labels, options):
    x = to_device(X)
    with pytest.raises(IndexError, match="target"):
        sw.cross_entropy_with_grad(x, labels, out=x, **options)
    np.testing.assert_array_equal(to_host(x), X)


@pytest.mark.parametrize("function", [sw.cross_entropy_with_grad, sw.binary_cross_entropy_with_grad])
def test_loss_rejects_out_that_overlaps_an_input(function):
    x = to_device(X)
    other = to_device(X)
    with pytest.raises(ValueError, match="out overlaps logits"):
        function(x[:-1], other[:-1], out=x[1:])
    with pytest.raises(ValueError, match="out overlaps target"):
        function(x[:-1], other[:-1], out=other[1:])
    with pytest.raises(ValueError, match="out overlaps weight"):
        function(x, x, weight=other[1], out=other)
