"""Implements the operations in idiomatic CuPy: a library function where one exists, and otherwise the formula."""

import cupy
from cupyx.scipy import special

from softwarp_harness.cases.inputs import LEARNING_RATE, MOMENTUM
from softwarp_harness.implementations.staging import Call, StagedFunction
from softwarp_harness.references.accuracy import Array


def softmax(x: Array) -> Array:
    return special.softmax(x, axis=-1)


def log_softmax(x: Array) -> Array:
    return special.log_softmax(x, axis=-1)


def logsumexp(x: Array) -> Array:
    return special.logsumexp(x, axis=-1)


def softmax_entropy(x: Array) -> Array:
    log_p = log_softmax(x)
    return -(cupy.exp(log_p) * log_p).sum(-1)


def softmax_backward(grad: Array, y: Array) -> Array:
    return y * (grad - (grad * y).sum(-1, keepdims=True))


def log_softmax_backward(grad: Array, y: Array) -> Array:
    return grad - cupy.exp(y) * grad.sum(-1, keepdims=True)


def masked_softmax(x: Array, where: Array) -> Array:
    return softmax(cupy.where(where, x, x.dtype.type(-cupy.inf)))


def causal_softmax(x: Array) -> Array:
    query_count, key_count = x.shape[-2:]
    y = masked_softmax(x, cupy.tri(query_count, key_count, key_count - query_count, bool))
    y[..., : max(query_count - key_count, 0), :] = 0  # these rows are empty
    return y


def masked_softmax_backward(grad: Array, y: Array, where: Array) -> Array:
    """Ignore `where`: `y` is 0 at masked elements, so a finite `grad` already gives 0 there."""
    return softmax_backward(grad, y)


causal_softmax_backward = softmax_backward


def _get_accumulator_dtype(terms: Array) -> str:
    """Return the dtype in which to sum `terms`. A 16-bit sum of millions of terms would lose precision or overflow."""
    return "float64" if terms.itemsize == 8 else "float32"


def _compute_mean(losses: Array) -> Array:
    return losses.mean(dtype=_get_accumulator_dtype(losses))


def _make_label_index(labels: Array) -> tuple[Array, Array]:
    """Return the index that selects each row's label from a 2-D array."""
    return cupy.arange(labels.size), labels.ravel()


def cross_entropy(logits: Array, labels: Array) -> Array:
    log_p = log_softmax(logits.reshape(labels.size, -1))
    return -_compute_mean(log_p[_make_label_index(labels)])


def cross_entropy_with_grad(logits: Array, labels: Array) -> tuple[Array, Array]:
    log_p = log_softmax(logits.reshape(labels.size, -1))
    label_index = _make_label_index(labels)
    grad = cupy.exp(log_p)
    grad[label_index] -= 1
    grad *= 1 / labels.size
    return -_compute_mean(log_p[label_index]), grad.reshape(logits.shape)


def _compute_upcast_log_softmax(logits: Array) -> Array:
    """Return 2-D log-probabilities in at least float32, since differences of 16-bit ones are too inaccurate."""
    return log_softmax(logits.reshape(-1, logits.shape[-1]).astype(_get_accumulator_dtype(logits), copy=False))


def token_stats(logits: Array, labels: Array) -> tuple[Array, ...]:
    log_p = _compute_upcast_log_softmax(logits)
    log_prob = log_p[_make_label_index(labels)]
    log_sum = logits.reshape(log_p.shape)[_make_label_index(labels)].astype(log_p.dtype) - log_prob
    stats = log_prob, -(cupy.exp(log_p) * log_p).sum(-1), log_sum, log_p.argmax(-1)
    return tuple(statistic.reshape(labels.shape) for statistic in stats)


def token_stats_backward(logits: Array, labels: Array, grad_log_prob: Array, grad_entropy: Array) -> Array:
    log_p = _compute_upcast_log_softmax(logits)
    p = cupy.exp(log_p)
    entropy_slope = (p * log_p).sum(-1, keepdims=True) - log_p
    grad = p * (grad_entropy.reshape(-1, 1) * entropy_slope - grad_log_prob.reshape(-1, 1))
    grad[_make_label_index(labels)] += grad_log_prob.ravel()
    return grad.astype(logits.dtype, copy=False).reshape(logits.shape)


def gather_log_softmax(logits: Array, indices: Array) -> Array:
    return cupy.take_along_axis(_compute_upcast_log_softmax(logits).reshape(logits.shape), indices, -1)


def gather_log_softmax_backward(grad: Array, logits: Array, indices: Array) -> Array:
    grad_logits = cupy.exp(_compute_upcast_log_softmax(logits)) * -grad.sum(-1).reshape(-1, 1)
    rows = cupy.arange(len(grad_logits)).reshape(*indices.shape[:-1], 1)
    cupy.add.at(grad_logits, (rows, indices), grad)
    return grad_logits.astype(logits.dtype, copy=False).reshape(logits.shape)


def distillation_loss(logits: Array, teacher_logits: Array) -> Array:
    log_p = _compute_upcast_log_softmax(teacher_logits)
    return (cupy.exp(log_p) * (log_p - _compute_upcast_log_softmax(logits))).sum() / len(log_p)


def distillation_loss_with_grad(logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
    log_q = _compute_upcast_log_softmax(logits)
    log_p = _compute_upcast_log_softmax(teacher_logits)
    p = cupy.exp(log_p)
    grad = (cupy.exp(log_q) - p) * (1 / len(p))
    return (p * (log_p - log_q)).sum() / len(p), grad.astype(logits.dtype, copy=False).reshape(logits.shape)


def jensen_shannon_with_grad(logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
    log_q = _compute_upcast_log_softmax(logits)
    log_p = _compute_upcast_log_softmax(teacher_logits)
    q = cupy.exp(log_q)
    p = cupy.exp(log_p)
    log_m = cupy.log(0.5 * (p + q))
    log_ratio = log_q - log_m
    student_kl = (q * log_ratio).sum(-1, keepdims=True)
    grad = q * (log_ratio - student_kl) * (0.5 / len(q))
    loss = (student_kl.sum() + (p * (log_p - log_m)).sum()) * (0.5 / len(q))
    return loss, grad.astype(logits.dtype, copy=False).reshape(logits.shape)


def binary_cross_entropy_with_logits(logits: Array, target: Array) -> Array:
    return _compute_mean(cupy.logaddexp(0, logits) - logits * target)


def binary_cross_entropy_with_grad(logits: Array, target: Array) -> tuple[Array, Array]:
    return binary_cross_entropy_with_logits(logits, target), (special.expit(logits) - target) * (1 / logits.size)


sigmoid = special.expit


def relu(x: Array) -> Array:
    return cupy.maximum(x, 0)


def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * y * (1 - y)


def relu_backward(grad: Array, y: Array) -> Array:
    return grad * (y > 0)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def silu_backward(grad: Array, x: Array) -> Array:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


log_sigmoid = special.log_expit


def log_sigmoid_backward(grad: Array, x: Array) -> Array:
    return grad * sigmoid(-x)


def bias_silu(x: Array, bias: Array) -> Array:
    return silu(x + bias)


def bias_sigmoid(x: Array, bias: Array) -> Array:
    return sigmoid(x + bias)


def bias_relu(x: Array, bias: Array) -> Array:
    return relu(x + bias)


def _append_column_sums(grad: Array) -> tuple[Array, Array]:
    return grad, grad.reshape(-1, grad.shape[-1]).sum(0, _get_accumulator_dtype(grad))


def bias_sigmoid_backward(grad: Array, y: Array) -> tuple[Array, Array]:
    return _append_column_sums(sigmoid_backward(grad, y))


def bias_silu_backward(grad: Array, x: Array, bias: Array) -> tuple[Array, Array]:
    return _append_column_sums(silu_backward(grad, x + bias))


def bias_relu_backward(grad: Array, y: Array) -> tuple[Array, Array]:
    return _append_column_sums(relu_backward(grad, y))


@StagedFunction
def training_step(x: Array, labels: Array, *parameters: Array) -> Call:
    x = x.reshape(labels.size, -1)
    weight1, bias1, weight2, bias2 = parameters
    velocities = [cupy.zeros_like(parameter) for parameter in parameters]

    def run_step() -> tuple[Array, Array]:
        hidden = bias_relu(x @ weight1, bias1)
        loss, grad = cross_entropy_with_grad(hidden @ weight2 + bias2, labels)
        hidden_grad, bias1_grad = bias_relu_backward(grad @ weight2.T, hidden)
        hidden_grad @ weight1.T  # the input's gradient, which `Linear.backward` also computes
        grads = x.T @ hidden_grad, bias1_grad, hidden.T @ grad, _append_column_sums(grad)[1]
        for parameter, velocity, parameter_grad in zip(parameters, velocities, grads, strict=True):
            velocity *= MOMENTUM
            velocity += parameter_grad
            parameter -= LEARNING_RATE * velocity
        return loss, grads[2]

    return run_step
