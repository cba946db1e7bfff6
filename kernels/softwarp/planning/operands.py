"""An operand is the planner's description of an array: its shape, strides, dtype and alignment."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from softwarp.spec.arguments import Dimension, Placeholder, Vector, Walk, make_fast_divisor
from softwarp.spec.dtypes import FLOAT_DTYPES, get_itemsize


class Operand(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    misalignment_bytes: int  # its address modulo 16
    address: Placeholder

    @property
    def itemsize(self) -> int:
        return get_itemsize(self.dtype)

    @property
    def element_count(self) -> int:
        return prod(self.shape)

    @property
    def result_dtype(self) -> str:
        return self.dtype if self.dtype in FLOAT_DTYPES else "float64"

    @property
    def compute_dtype(self) -> str:
        """Return the dtype of arithmetic on this operand."""
        return "float64" if self.result_dtype == "float64" else "float32"

    @property
    def axis_order(self) -> tuple[int, ...]:
        """Return the axes from outermost to innermost in memory. Unit and broadcast axes keep their index."""
        strided_axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        ranked = iter(sorted(strided_axes, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in strided_axes else axis for axis in range(len(self.shape)))

    @property
    def is_broadcast(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def extent(self) -> tuple[int, int]:
        """Return the offset of the lowest byte, and the offset one past the highest."""
        offsets = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(min(offset, 0) for offset in offsets)
        high = sum(max(offset, 0) for offset in offsets)
        return (low, high + self.itemsize) if self.element_count else (0, 0)

    def merge_dimensions(self, axes: Sequence[int]) -> Walk:
        """Return `axes`, which are listed outermost first, merged into as few dimensions as possible."""
        merged: list[list[int]] = []
        for size, stride in ((self.shape[axis], self.strides[axis]) for axis in reversed(axes)):
            if merged and stride == prod(merged[-1]):
                merged[-1][0] *= size
            elif size != 1:
                merged.append([size, stride])
        if len(merged) == 1 and abs(merged[0][1]) >= 2**31:  # kernels take a single dimension's stride as 32 bits
            merged.append([1, merged[0][1]])
        return tuple(
            Dimension(size=make_fast_divisor(size), stride=stride) for size, stride in merged or [[1, self.itemsize]]
        )

    def is_dense(self, axes: Sequence[int]) -> bool:
        """Return whether iterating over `axes` visits consecutive addresses."""
        return [dimension.stride for dimension in self.merge_dimensions(axes)] == [self.itemsize]

    def as_vector(self, axes: Sequence[int]) -> Vector:
        return Vector(address=self.address, dimensions=self.merge_dimensions(axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Operand":
        padded = self.insert_unit_axes(range(len(shape) - len(self.shape)))
        if len(padded.shape) > len(shape) or any(a not in (1, b) for a, b in zip(padded.shape, shape, strict=True)):
            raise ValueError(f"{self.name} must broadcast to shape {shape}, but has shape {self.shape}")
        strides = (stride * (size > 1) for size, stride in zip(padded.shape, padded.strides, strict=True))
        return self._replace(shape=shape, strides=tuple(strides))

    def insert_unit_axes(self, axes: Sequence[int]) -> "Operand":
        """Insert axes of size 1, as `numpy.expand_dims` does."""
        shape = list(self.shape)
        strides = list(self.strides)
        for axis in sorted(axes):
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def spread_over(self, shape: tuple[int, ...], axes: Sequence[int]) -> "Operand":
        """Return this vector as an array of `shape` that varies along `axes` and is broadcast along the others."""
        return self._replace(shape=shape, strides=compute_dense_strides(shape, self.strides[0], axes))


def compute_dense_strides(shape: Sequence[int], itemsize: int, order: Sequence[int]) -> tuple[int, ...]:
    """Return the byte strides of a contiguous array whose axes are in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)
