"""The reference for a training step of a decoder with RMS normalization, causal attention and SiLU."""

from softwarp_harness.references.accuracy import Array, Expected, get_namespace
from softwarp_harness.references.activations import silu
from softwarp_harness.references.networks import linear_cross_entropy
from softwarp_harness.references.precision import upcast
from softwarp_harness.references.softmax import causal_softmax

LAYER_COUNT = 12
HEAD_COUNT = 12
NORM_EPSILON = 1e-5


def language_model_step(
    tokens: Array, labels: Array, embedding: Array, head: Array, *block: Array
) -> tuple[Expected, Expected, Expected]:
    """Return the loss, and the gradients of the last normalization's weight of ones and of the head.

    Each row of `tokens` is a sequence. Every layer starts with the weights in `block`.
    """
    x = upcast(embedding[tokens.reshape(len(tokens), -1)])
    weights = list(map(upcast, block))
    for _ in range(LAYER_COUNT):
        x = _apply_block(x, *weights)
    hidden = _normalize_rms(x)
    loss, grad_hidden, grad_head = linear_cross_entropy(hidden, head, labels)
    grad_norm = (grad_hidden.value * hidden).sum((0, 1))
    # The terms of an element may cancel, so its error is relative to a typical element.
    return loss, Expected(grad_norm, abs(grad_norm).mean()), grad_head


def _normalize_rms(x: Array) -> Array:
    return x / get_namespace(x).sqrt((x * x).mean(-1, keepdims=True) + NORM_EPSILON)


def _apply_block(x: Array, qkv_weight: Array, out_weight: Array, up_weight: Array, down_weight: Array) -> Array:
    qkv = (_normalize_rms(x) @ qkv_weight.T).reshape(*x.shape[:2], 3, HEAD_COUNT, -1)
    query, key, value = qkv.transpose(2, 0, 3, 1, 4)
    attention = causal_softmax(query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5).value
    x = x + (attention @ value).swapaxes(1, 2).reshape(x.shape) @ out_weight.T
    return x + silu(_normalize_rms(x) @ up_weight.T).value @ down_weight.T
