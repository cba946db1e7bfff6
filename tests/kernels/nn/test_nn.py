"""Tests `softwarp.nn`. They use NumPy arrays, since CuPy's matmul needs cuBLAS, which the emulator lacks."""

import numpy as np
import pytest

from softwarp import nn
from support import FLOATS, record_simulation, sample_combinations


def make_network(dtype="float64", **options):
    rng = np.random.default_rng(0)
    sizes = [(5, 7), (7, 6), (6, 4), (4, 3)]
    a, b, c, d = (nn.Linear(*size, dtype=dtype, rng=rng, **options) for size in sizes)
    model = nn.Sequential(a, nn.ReLU(), nn.Sequential(b, nn.Sigmoid()), nn.ReLU(), c, d)
    for layer in (a, b, c, d):
        if layer.bias:
            layer.bias.value[...] = rng.normal(size=layer.bias.value.shape)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "bias", "is_binary"),
    [
        (*case, is_binary)
        for case, is_binary in sample_combinations(
            [((9,), True), ((2, 3), True), ((), True), ((9,), False)], [False, True]
        )
    ],
)
@pytest.mark.usefixtures("few_threads")
def test_sequential_gradients_match_finite_differences(batch, bias, is_binary):
    rng = np.random.default_rng(1)
    model = make_network(bias=bias)
    x = rng.normal(size=(*batch, 5))
    loss = nn.BCEWithLogitsLoss() if is_binary else nn.CrossEntropyLoss(label_smoothing=0.1)
    target = rng.random((*batch, 3)) if is_binary else np.asarray(rng.integers(3, size=batch))
    loss(model(x), target)
    pairs = [
        (x, model.backward(loss.backward())),
        *((parameter.value, parameter.grad) for parameter in model.parameters()),
    ]
    assert len(pairs) == 5 + 4 * bias
    for value, grad in pairs:
        direction = rng.normal(size=value.shape)
        original = value.copy()
        losses = []
        for step in (1e-6, -1e-6, 0):
            value[...] = original + step * direction
            losses.append(loss(model(x), target))
        assert (grad * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_sequential_fuses_linear_bias_into_next_activation():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    x = np.ones((3, 4), np.float32)
    with record_simulation() as record:
        model.backward(model(x))
    forward, backward = (launch.variant for launch in record.launches[:2])
    assert (forward.operation.name, len(forward.inputs)) == ("relu", 2)
    assert backward.operation.name == "relu_backward_by_columns"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.usefixtures("few_threads")
def test_sgd_training_on_xor_reduces_loss_and_preserves_dtype(dtype):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(32, 2))
    model = nn.Sequential(nn.Linear(2, 16, dtype=dtype, rng=rng), nn.ReLU(), nn.Linear(16, 2, dtype=dtype, rng=rng))
    loss = nn.CrossEntropyLoss()
    sgd = nn.SGD(model.parameters(), 0.3, 0.9)
    labels = (x.prod(1) > 0).astype(int)
    for _ in range(30):
        value = loss(model(x), labels)
        model.backward(loss.backward())
        sgd.step()
    assert value < 0.2
    assert {parameter.value.dtype.name for parameter in model.parameters()} == {dtype}


def test_sgd_with_momentum_accumulates_velocity():
    parameter = nn.Parameter(np.array([1.0]), np.array([2.0]))
    sgd = nn.SGD([parameter], lr=0.1, momentum=0.5)
    sgd.step()
    sgd.step()
    assert parameter.value == pytest.approx([1 - 0.1 * 2 - 0.1 * 3])


def test_sequential_does_not_modify_its_arguments():
    model = nn.Sequential(nn.ReLU(), nn.Sigmoid())
    x = np.array([-1.0, 2.0])
    grad = np.array([3.0, 4.0])
    model(x)
    model.backward(grad)
    assert (x.tolist(), grad.tolist()) == ([-1, 2], [3, 4])


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: nn.Linear(0, 3), ValueError, "inputs"),
        (lambda: nn.Linear(3, 3, dtype="int32"), TypeError, "dtype"),
        (lambda: nn.Linear(3, 2)(np.zeros((4, 5))), ValueError, "3 features"),
        (lambda: nn.ReLU().backward(np.zeros(3)), RuntimeError, "before forward"),
        (lambda: nn.CrossEntropyLoss().backward(), RuntimeError, "before forward"),
        (lambda: nn.CrossEntropyLoss(smoothing=0.1), TypeError, "smoothing"),
        (lambda: nn.Sequential(*[nn.ReLU()] * 2), ValueError, "distinct"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "Layer"),
        (lambda: nn.SGD([], lr=-1), ValueError, "lr"),
    ],
)
def test_nn_rejects_invalid_arguments_and_call_order(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()
