"""Defines a matrix product and attention in NumPy, for the tensor-core kernels."""

import numpy as np

PRODUCT_COLUMNS = 40
HEAD_SIZE = 16


def matmul(a, b):
    return a @ b


def make_factors(rng, shape, dtype):
    return rng.normal(size=shape), rng.normal(size=(shape[1], PRODUCT_COLUMNS))


def attention(q, k, v):
    scores = q @ k.T / np.sqrt(HEAD_SIZE)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def make_queries_keys_and_values(rng, shape, dtype):
    query_count, key_count = shape
    return tuple(rng.normal(size=(count, HEAD_SIZE)) for count in (query_count, key_count, key_count))
