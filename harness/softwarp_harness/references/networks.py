"""Computes the reference results of the losses whose logits are matrix products."""

from collections.abc import Callable
from functools import partial

from softwarp_harness.references.accuracy import Array, Expected, get_namespace
from softwarp_harness.references.activations import relu
from softwarp_harness.references.cross_entropy import cross_entropy_with_grad
from softwarp_harness.references.distillation import distillation_loss_with_grad
from softwarp_harness.references.gather import gather_log_softmax, gather_log_softmax_backward
from softwarp_harness.references.precision import upcast
from softwarp_harness.references.token_stats import token_stats, token_stats_backward

COMPARED_FEATURE_COUNT = 16  # of a last layer's weight gradient, which may take gigabytes in float64
IGNORE_INDEX = -100  # the default of softwarp and of every peer
ENTROPY_BONUS = 0.25  # large enough to expose a wrong gradient of the entropy

torch_cross_entropy = cross_entropy_with_grad
vocab_parallel_cross_entropy = cross_entropy_with_grad


def training_step(x: Array, labels: Array, *parameters: Array) -> tuple[Expected, Expected]:
    """Return the loss and the last layer's weight gradient.

    The first layer's gradient is not compared: it is discontinuous where rounding moves a ReLU's input past 0.
    """
    first_weight, first_bias, last_weight, last_bias = map(upcast, parameters)
    hidden = relu(upcast(x.reshape(labels.size, -1)) @ first_weight, first_bias).value
    loss, grad = cross_entropy_with_grad(hidden @ last_weight + last_bias, labels.ravel())
    return loss, Expected(hidden.T @ grad.value, hidden.T @ grad.magnitude)


def linear_cross_entropy(x: Array, matrix: Array, labels: Array) -> tuple[Expected, Expected, Expected]:
    """Return the loss and its gradients. Ignored rows count in the divisor, since a chunk may have no other rows."""
    return _evaluate_linear_loss(
        x, matrix, partial(cross_entropy_with_grad, target=labels.ravel(), divisor=labels.size)
    )


def linear_token_stats(x: Array, matrix: Array, labels: Array) -> tuple[Expected, Expected, Expected]:
    """Return a policy loss, the mean of `-log_prob - ENTROPY_BONUS * entropy`, and its gradients."""

    def compute_loss_and_grad(logits: Array) -> tuple[Expected, Expected]:
        log_prob, entropy, *_ = token_stats(logits, labels.ravel())
        grad_log_prob = get_namespace(logits).full(labels.size, -1 / labels.size)
        grad = token_stats_backward(logits, labels.ravel(), grad_log_prob, ENTROPY_BONUS * grad_log_prob)
        objective = log_prob.add_term(entropy.scale_by(ENTROPY_BONUS))
        return Expected(-objective.value.mean(), objective.magnitude.mean()), grad

    return _evaluate_linear_loss(x, matrix, compute_loss_and_grad)


def linear_gather_log_softmax(
    x: Array, matrix: Array, indices: Array, probabilities: Array
) -> tuple[Expected, Expected, Expected]:
    """Return the mean cross-entropy with a teacher's `probabilities` of the classes `indices`, and its gradients."""
    indices = indices.reshape(-1, indices.shape[-1])
    grad_log_probs = -upcast(probabilities).reshape(indices.shape) / len(indices)

    def compute_loss_and_grad(logits: Array) -> tuple[Expected, Expected]:
        loss = (grad_log_probs * gather_log_softmax(logits, indices).value).sum()
        return Expected(loss), gather_log_softmax_backward(grad_log_probs, logits, indices)

    return _evaluate_linear_loss(x, matrix, compute_loss_and_grad)


def linear_distillation_loss(
    x: Array, matrix: Array, teacher_x: Array, teacher_matrix: Array
) -> tuple[Expected, Expected, Expected]:
    teacher_logits = upcast(teacher_x.reshape(-1, teacher_x.shape[-1])) @ upcast(teacher_matrix).T
    return _evaluate_linear_loss(x, matrix, lambda logits: distillation_loss_with_grad(logits, teacher_logits))


def _evaluate_linear_loss(
    x: Array, matrix: Array, compute_loss_and_grad: Callable[[Array], tuple[Expected, Expected]]
) -> tuple[Expected, Expected, Expected]:
    """Return the loss, the gradient of `x`, and the first columns of the gradient of `matrix`."""
    rows = upcast(x.reshape(-1, x.shape[-1]))
    matrix = upcast(matrix)
    loss, grad = compute_loss_and_grad(rows @ matrix.T)
    magnitude = grad.magnitude.sum(-1).repeat(x.shape[-1]) * abs(matrix[0]).mean()  # an estimate that saves a product
    grad_input = Expected((grad.value @ matrix).reshape(x.shape), magnitude.reshape(x.shape))
    features = rows[:, :COMPARED_FEATURE_COUNT]
    return loss, grad_input, Expected(grad.value.T @ features, grad.magnitude.T @ abs(features))
