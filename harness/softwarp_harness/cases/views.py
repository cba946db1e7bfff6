"""Stores an array in strided memory layouts, for `check`, `sweep` and the tests."""

from collections.abc import Callable, Mapping
from math import prod
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from softwarp_harness.references.accuracy import Array, get_namespace


class View(NamedTuple):
    """Specifies the offset, axis order, steps and padding with which an array is stored."""

    offset: int = 0  # unused elements before the first one
    order: tuple[int, ...] | None = None  # the axes in memory, outermost first; None is row-major
    steps: Mapping[int, int] = MappingProxyType({})  # by axis: 2 takes every other element, and -1 runs backwards
    padding: Mapping[int, int] = MappingProxyType({})  # by axis: unused elements after the values

    def copy_array(self, values: Array) -> Array:
        """Return a copy of `values` with this memory layout."""
        base, take_view = self.embed_in_base(values)
        return take_view(base)

    def embed_in_base(self, values: Array, fill_value: float = 0) -> tuple[Array, Callable[[Array], Array]]:
        """Return a dense base array with `values` among `fill_value`, and a function that takes the view from it.

        The base array may first be copied to another library, which would not preserve the strides of a view.
        """
        order = self.order or tuple(range(values.ndim))
        sizes = [values.shape[axis] * abs(self.steps.get(axis, 1)) + self.padding.get(axis, 0) for axis in order]
        index = tuple(_make_slice(size, self.steps.get(axis, 1)) for axis, size in enumerate(values.shape))

        def reshape_flat(flat: Array) -> Array:
            dense = flat[self.offset :].reshape(*sizes)
            return dense.transpose(np.argsort(order).tolist()) if self.order else dense

        def take_view(base: Array) -> Array:
            return (reshape_flat(base) if self.offset else base)[index]

        flat = get_namespace(values).full(self.offset + prod(sizes), fill_value, values.dtype)
        base = flat if self.offset else reshape_flat(flat)
        take_view(base)[...] = values
        return base, take_view


OFFSET = View(offset=1)
PADDED_ROWS = View(padding={1: 1})
ALTERNATE_COLUMNS = View(steps={1: 2})
COLUMN_MAJOR = View(order=(1, 0))


def _make_slice(count: int, step: int) -> slice:
    start = 0 if step > 0 else -1
    return slice(start, start + count * step, step)
