"""Defines the NumPy reference for RMSNorm, and generates its test inputs."""

import numpy as np


def rmsnorm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight


def inputs(rng: np.random.Generator, shape: tuple[int, int], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    return rng.standard_normal(shape), rng.standard_normal(shape[-1])
