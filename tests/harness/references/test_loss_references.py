"""The references of the losses have PyTorch's semantics, and are stricter than its arithmetic."""

from itertools import product

import numpy as np
import pytest

from softwarp_harness import references
from softwarp_harness.references.accuracy import compare_to_reference

REDUCTIONS = ("mean", "sum", "none")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_matches_pytorch(torch, function, reference, x, rng):
    """Compare the loss and gradient of PyTorch's `function` at `x` with those of `reference(grad_output)`."""
    leaf = torch.tensor(x, requires_grad=True)
    loss = function(leaf)
    grad_output = rng.normal(size=loss.shape)
    loss.backward(torch.tensor(grad_output))
    for expected, torch_result in zip(reference(grad_output), (loss.detach(), leaf.grad), strict=True):
        np.testing.assert_allclose(
            expected.value.astype(float), torch_result.numpy(), rtol=1e-11, atol=1e-15, strict=True
        )


@pytest.mark.parametrize(
    ("is_soft", "reduction", "smoothing", "has_extra_options"),
    list(product([False, True], REDUCTIONS, [0.0, 0.2], [False, True])),
)
def test_cross_entropy_reference_matches_pytorch(torch, is_soft, reduction, smoothing, has_extra_options):
    """PyTorch has no `z_loss`, `softcap` or `temperature`, so the test composes them from its functions."""
    rng = np.random.default_rng(0)
    x, w = 3 * rng.normal(size=(3, 5, 4)), rng.random(5)
    target = rng.random(x.shape) if is_soft else np.arange(12).reshape(3, 4) % 5
    torch_options = {"reduction": reduction, "label_smoothing": smoothing} | ({} if is_soft else {"ignore_index": 2})
    options = torch_options | ({"z_loss": 0.1, "softcap": 4.0, "temperature": 0.7} if has_extra_options else {})
    row_weights = torch.tensor(np.ones((3, 4)) if is_soft else np.where(target == 2, 0, w[target]))

    def compute_torch_loss(x):
        z = 4 * torch.tanh(x / 0.7 / 4) if has_extra_options else x
        loss = torch.nn.functional.cross_entropy(z, torch.tensor(target), torch.tensor(w), **torch_options)
        penalty = 0.1 * has_extra_options * row_weights * z.logsumexp(1) ** 2
        return loss + {"none": penalty, "sum": penalty.sum(), "mean": penalty.sum() / row_weights.sum()}[reduction]

    def compute_reference(grad_output):
        return references.cross_entropy_with_grad(x, target, 1, weight=w, grad_output=grad_output, **options)

    assert_matches_pytorch(torch, compute_torch_loss, compute_reference, x, rng)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_binary_cross_entropy_reference_matches_pytorch(torch, reduction):
    rng = np.random.default_rng(1)
    x, y = 3 * rng.normal(size=(3, 5)), rng.random((3, 5))
    weights = {"weight": rng.random((3, 1)), "pos_weight": 3 * rng.random(5)}
    tensors = {name: torch.tensor(value) for name, value in weights.items()}

    def compute_torch_loss(x):
        return torch.nn.functional.binary_cross_entropy_with_logits(x, torch.tensor(y), reduction=reduction, **tensors)

    def compute_reference(grad_output):
        return references.binary_cross_entropy_with_grad(x, y, reduction=reduction, grad_output=grad_output, **weights)

    assert_matches_pytorch(torch, compute_torch_loss, compute_reference, x, rng)


def test_cross_entropy_reference_numbers_several_class_axes_in_c_order():
    x = np.random.default_rng(2).normal(size=(2, 3, 4))
    log_p = references.log_softmax(x, (0, 2)).value
    loss, grad = references.cross_entropy_with_grad(x, np.array([1, 4, 7]), (2, 0), reduction="none")
    np.testing.assert_allclose(loss.value, -log_p[[0, 1, 1], [0, 1, 2], [1, 0, 3]], rtol=1e-15)
    assert np.argwhere(grad.value < 0).tolist() == [[0, 0, 1], [1, 1, 0], [1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "x", "target", "expected_grad"),
    [
        ("cross_entropy_with_grad", [20, 0], 0, [-2.0611536e-9, 2.0611536e-9]),
        ("binary_cross_entropy_with_grad", [20], [1], [-2.0611536e-9]),
    ],
)
def test_loss_references_reject_zero_for_a_confident_prediction(name, x, target, expected_grad):
    loss, grad = getattr(references, name)(np.float32(x), np.array(target))
    assert (
        compare_to_reference(np.float32(-expected_grad[0]), loss)
        | compare_to_reference(np.float32(expected_grad), grad)
    ).failure is None
    assert compare_to_reference(np.float32(0), loss).failure
    assert compare_to_reference(np.float32([0, *expected_grad[1:]]), grad).failure
