"""Defines operations that softwarp does not have, as a user would."""

import numpy as np

EPS = 1e-5
# The values of `fault`, which injects a bug into the kernels of this directory.
NON_ATOMIC_SUM = 1
GLOBAL_SCRATCH = 2
NO_BARRIER = 3
WRITE_OVERRUN = 4
READ_OVERRUN = 5
SKIP_LAST_COLUMN = 6
ROWS_ON_Y = 7
ONE_PASS_VARIANCE = 8


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight


def layer_norm(x, weight):
    return rms_norm(x - x.mean(-1, keepdims=True), weight)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def sum_squares(x):
    return (x * x).sum()


def sort_tiles(x):
    return np.hstack([np.sort(tile) for tile in np.hsplit(x, range(128, x.shape[1], 128))])


def make_x_and_weight(rng, shape, dtype):
    return rng.normal(size=shape), rng.normal(size=shape[-1])
