"""Tests that an invalid argument of softmax raises an error that names it, before any output is written."""

import numpy as np
import pytest

import softwarp as sw
from softwarp_harness import references
from softwarp_harness.references.accuracy import assert_within_tolerance
from support import check_operation, inf, nan, to_device, to_host

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 2}, ValueError, "axis 2 is out of range for x, which has 2 dimensions"),
        ({"axis": (1, -1)}, ValueError, "axis .* twice"),
        *(({"axis": axis}, TypeError, "axis must be an integer") for axis in (1.0, True, "1", (0, 1.0))),
        *(({"temperature": t}, ValueError, "temperature must be positive") for t in (0, -1.0, nan, inf, 1e-50)),
        *(({"temperature": t}, TypeError, "temperature must be a number") for t in ("2", None, True)),
        ({"temperature": 1j}, TypeError, "temperature must hold .* not complex128"),
        ({"out": X.T.copy()}, ValueError, r"out must have shape \(3, 4\), not \(4, 3\)"),
        ({"out": X.astype(np.float16)}, TypeError, "out must have dtype float32, not float16"),
        ({"out": np.broadcast_to(X[0], X.shape)}, ValueError, "out must not overlap itself"),
        ({"out": X.tolist()}, TypeError, "out must be a"),
    ],
)
def test_softmax_rejects_invalid_options(options, error, message):
    x = to_device(X)
    sw.softmax(x, 1)  # a cached plan with an equal key must not skip validation
    with pytest.raises(error, match=message):
        sw.softmax(x, **{key: to_device(value) for key, value in options.items()})


@pytest.mark.parametrize("x", [X.astype(np.complex64), np.array(["a"]), None, "text", [[1, 2], [3]], {}])
def test_softmax_rejects_input_that_is_not_a_real_array(x):
    with pytest.raises(TypeError, match=r"^x must"):
        sw.softmax(x)


def test_softmax_backward_rejects_y_that_does_not_match_grad():
    with pytest.raises(ValueError, match="y must have the shape of grad"):
        sw.softmax_backward(to_device(X), to_device(X[0]))
    with pytest.raises(TypeError, match="y must have the dtype of grad"):
        sw.softmax_backward(to_device(X), to_device(X.astype(np.float64)))
    with pytest.raises(TypeError, match="y must be an array"):
        sw.softmax_backward(to_device(X), None)


@pytest.mark.parametrize(
    "make_views", [lambda x: (x[:-1], x[1:]), lambda x: (x, x[::-1]), lambda x: (x[:, :3], x[:, :3].T)]
)
def test_softmax_rejects_out_that_partially_overlaps_x(make_views):
    x = to_device(X)
    source, out = make_views(x)
    with pytest.raises(ValueError, match="out overlaps x"):
        sw.softmax(source, out=out)
    np.testing.assert_array_equal(to_host(x), X)


def test_softmax_accepts_out_interleaved_with_x():
    x = to_device(X)
    assert_within_tolerance(to_host(sw.softmax(x[:, :2], out=x[:, 2:])), references.softmax(X[:, :2]))


def test_softmax_rejects_read_only_out_and_masked_array():
    with pytest.raises(ValueError, match="out must be writable"):
        sw.softmax(X, out=np.broadcast_to(X, X.shape))
    with pytest.raises(TypeError, match="x must not be a masked array"):
        sw.softmax(np.ma.masked_less(X, 3))


def test_softmax_accepts_numpy_scalars_as_options():
    check_operation("softmax", X, np.int64(0), temperature=np.float32(0.5))
