"""Generates seeded NumPy inputs. Each function takes a generator, a shape (rows, columns) and a dtype."""

import numpy as np

from softwarp_harness.references.accuracy import TINY, Array
from softwarp_harness.references.language_model import HEAD_COUNT, LAYER_COUNT
from softwarp_harness.references.logits import combine_masks

type Generator = np.random.Generator
type Shape = tuple[int, ...]

# The hyperparameters of the network in `training_step`.
TOP_CLASS_COUNT = 20  # of each row in top-k distillation
FEATURES = 256
LEARNING_RATE = 0.01
MOMENTUM = 0.9

_MIN_VOCABULARY_SIZE = 32000  # with fewer classes, a layer has few features, so that it is quick to simulate


def draw_normal(rng: Generator, shape: Shape, dtype: str, std: float = 1.0) -> Array:
    values = rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)
    values *= std
    return values.astype(dtype, copy=False)


def make_logits(rng: Generator, shape: Shape, dtype: str) -> tuple[Array]:
    return (draw_normal(rng, shape, dtype, std=3),)


def _draw_log_probabilities(rng: Generator, shape: Shape) -> Array:
    x = draw_normal(rng, shape, "float32", std=3)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def make_gradient_and_probabilities(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return draw_normal(rng, shape, dtype), np.exp(_draw_log_probabilities(rng, shape)).astype(dtype)


def make_gradient_and_log_probabilities(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return draw_normal(rng, shape, dtype), _draw_log_probabilities(rng, shape).astype(dtype)


def make_logits_and_labels(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return *make_logits(rng, shape, dtype), rng.integers(shape[-1], size=shape[:-1], dtype=np.int64)


def make_logits_and_binary_targets(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return *make_logits(rng, shape, dtype), rng.random(shape, np.float32).astype(dtype)


def make_logits_and_bias(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return *make_logits(rng, shape, dtype), draw_normal(rng, shape[-1:], dtype)


def make_gradient_and_activations(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """Return a gradient, and activations in the range of both sigmoid and ReLU, a third of which are 0."""
    return draw_normal(rng, shape, dtype), np.maximum(1.5 * rng.random(shape, np.float32) - 0.5, 0).astype(dtype)


def make_gradient_and_logits(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return draw_normal(rng, shape, dtype), *make_logits(rng, shape, dtype)


def make_gradient_logits_and_bias(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    return draw_normal(rng, shape, dtype), *make_logits_and_bias(rng, shape, dtype)


def _draw_mask(rng: Generator, shape: Shape) -> Array:
    """Return a mask that keeps three quarters of each row and both its ends, as peers give NaN for an empty row."""
    where = rng.integers(4, size=shape, dtype=np.uint8) > 0
    where[..., :1] = True
    where[..., -1:] = True
    return where


def make_logits_and_mask(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return *make_logits(rng, shape, dtype), _draw_mask(rng, shape)


def _draw_masked_probabilities(mask: Array, rng: Generator, shape: Shape, dtype: str) -> Array:
    terms = np.exp(draw_normal(rng, shape, "float32", std=3)) * mask
    return (terms / np.maximum(terms.sum(-1, keepdims=True), TINY)).astype(dtype)


def make_gradient_probabilities_and_mask(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    where = _draw_mask(rng, shape)
    return draw_normal(rng, shape, dtype), _draw_masked_probabilities(where, rng, shape, dtype), where


def make_gradient_and_causal_probabilities(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    grad = draw_normal(rng, shape, dtype)
    return grad, _draw_masked_probabilities(combine_masks(grad, None, causal=True), rng, shape, dtype)


def make_token_stats_backward_inputs(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    """Return logits, labels, and the upstream gradients of each row's log-probability and entropy."""
    compute_dtype = "float64" if dtype == "float64" else "float32"
    logits, labels = make_logits_and_labels(rng, shape, dtype)
    return logits, labels, draw_normal(rng, shape[:-1], compute_dtype), draw_normal(rng, shape[:-1], compute_dtype)


def make_logits_and_indices(rng: Generator, shape: Shape, dtype: str, index_count: int = 20) -> tuple[Array, Array]:
    """Return logits, and `index_count` classes for each row, or one per column in a shorter row. They may repeat."""
    index_shape = *shape[:-1], min(index_count, shape[-1])
    return *make_logits(rng, shape, dtype), rng.integers(shape[-1], size=index_shape, dtype=np.int64)


def make_gradient_logits_and_indices(
    rng: Generator, shape: Shape, dtype: str, index_count: int = 20
) -> tuple[Array, ...]:
    logits, indices = make_logits_and_indices(rng, shape, dtype, index_count)
    return draw_normal(rng, indices.shape, "float64" if dtype == "float64" else "float32"), logits, indices


def make_student_and_teacher_logits(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    return *make_logits(rng, shape, dtype), *make_logits(rng, shape, dtype)


def make_batch_and_parameters(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    """Return features, labels, and the weights and biases of a two-layer network whose logits have `shape`."""
    x = draw_normal(rng, (*shape[:-1], FEATURES), dtype)
    labels = rng.integers(shape[-1], size=shape[:-1], dtype=np.int64)
    shapes = (FEATURES, FEATURES), (FEATURES,), (FEATURES, shape[-1]), shape[-1:]
    return x, labels, *(draw_normal(rng, parameter_shape, dtype, FEATURES**-0.5) for parameter_shape in shapes)


def make_linear_inputs_and_labels(
    rng: Generator, shape: Shape, dtype: str, feature_count: int = 4096
) -> tuple[Array, Array, Array]:
    """Return the input, weight and labels of a layer with logits of `shape`. For speed, the weight repeats its rows."""
    class_count = shape[-1]
    feature_count = feature_count if class_count >= _MIN_VOCABULARY_SIZE else 32
    weight_rows = draw_normal(rng, (min(class_count, 4096), feature_count), dtype, 3 * feature_count**-0.5)
    labels = rng.integers(class_count, size=shape[:-1], dtype=np.int64)
    x = draw_normal(rng, (*shape[:-1], feature_count), dtype)
    return x, np.resize(weight_rows, (class_count, feature_count)), labels


def make_linear_inputs_and_top_classes(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    """Return a layer's input and weight, and for each row a teacher's top classes and their probabilities."""
    index_shape = *shape[:-1], TOP_CLASS_COUNT
    indices = rng.integers(shape[-1], size=index_shape, dtype=np.int64)
    probabilities = np.exp(_draw_log_probabilities(rng, index_shape)).astype("float32")
    return *make_linear_inputs_and_labels(rng, shape, dtype)[:2], indices, probabilities


def make_student_and_teacher_layers(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    return *make_linear_inputs_and_labels(rng, shape, dtype)[:2], *make_linear_inputs_and_labels(rng, shape, dtype)[:2]


def make_language_model_inputs(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, ...]:
    """Return the tokens, labels, embedding, head and one block's weights of a model whose logits have `shape`."""
    class_count = shape[-1]
    feature_count = HEAD_COUNT * (64 if class_count >= _MIN_VOCABULARY_SIZE else 4)
    residual_gain = (2 * LAYER_COUNT) ** -0.5

    def draw_weight(output_count: int, input_count: int, gain: float = 1.0) -> Array:
        return draw_normal(rng, (output_count, input_count), dtype, gain * input_count**-0.5)

    return (
        *rng.integers(class_count, size=(2, *shape[:-1]), dtype=np.int64),
        draw_normal(rng, (class_count, feature_count), dtype),
        draw_weight(class_count, feature_count),
        draw_weight(3 * feature_count, feature_count),
        draw_weight(feature_count, feature_count, residual_gain),
        draw_weight(4 * feature_count, feature_count),
        draw_weight(feature_count, 4 * feature_count, residual_gain),
    )
