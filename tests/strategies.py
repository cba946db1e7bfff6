"""These Hypothesis strategies generate arrays of any geometry."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from softwarp_harness.cases.views import View
from support import FLOATS, INTEGERS, SUM_STRATEGIES, THRESHOLD_SETS

dtypes = st.sampled_from(FLOATS)
generators = st.integers(0, 2**32).map(np.random.default_rng)
temperatures = st.sampled_from([1.0, 0.8, 7])
threshold_sets = st.sampled_from(THRESHOLD_SETS)
loss_threshold_sets = st.builds(
    lambda thresholds, strategy: thresholds._replace(**SUM_STRATEGIES[strategy]),
    threshold_sets,
    st.sampled_from(list(SUM_STRATEGIES)),
)
reductions = st.sampled_from(["mean", "sum", "none"])
integer_dtypes = st.sampled_from(INTEGERS)

# For the losses, where one example may compile three kernels.
fewer_examples = settings(max_examples=-(-settings().max_examples // 2))


@st.composite
def shapes(draw, max_length=3000):
    """Draw a shape of up to four axes, of which one may be long."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8]), max_size=3))
    length = draw(st.integers(1, 70) | st.integers(1, max_length // max(int(np.prod(shape)) // 4, 1)))
    shape.insert(draw(st.integers(0, len(shape))), length)
    return tuple(shape)


@st.composite
def with_strides(draw, values):
    """Draw a copy of `values` with any axis order, step, padding and offset."""
    if draw(st.booleans()) or not values.ndim:
        return values.copy()
    order = draw(st.permutations(range(values.ndim)) | st.just(range(values.ndim)))
    steps = {axis: draw(st.sampled_from([1, 1, 1, 1, 2, -1])) for axis in order}
    padding = {axis: draw(st.sampled_from([0, 0, 1, 8])) for axis in order}
    offset = draw(st.sampled_from([0, 0, 1, 3, 8]))
    return View(offset=offset, order=tuple(order), steps=steps, padding=padding).copy_array(values)


@st.composite
def factors(draw, rng, shape, max_value=1):
    """Draw weights or targets from 0 to `max_value`, in any dtype and exact in float32."""
    dtype = draw(dtypes | dtypes | integer_dtypes)
    values = rng.integers(max_value + 1, size=shape) if "int" in dtype else max_value * rng.random(shape, np.float32)
    return draw(with_strides(np.asarray(values).astype(dtype)))


@st.composite
def grad_outputs(draw, rng, shape, dtype):
    """Draw a number, or an array of `shape` with the dtype of a loss on `dtype` logits."""
    values = np.asarray(rng.normal(size=shape), np.float64 if dtype == "float64" else np.float32)
    return draw(st.sampled_from([1.0, -3, 0.37]) | with_strides(values))


def axes(rank):
    single = st.integers(-rank, rank - 1)
    return st.one_of(single, st.just(-1), single, st.none(), st.sets(st.integers(0, rank - 1)).map(tuple))


def limit_block_count(thresholds, shape, axis):
    """Return `thresholds` with tiles enabled for many rows, since a block per row is slow to simulate."""
    return (
        thresholds._replace(max_tile_columns=THRESHOLD_SETS[0].max_tile_columns)
        if np.zeros(shape).sum(axis).size > 40
        else thresholds
    )
