"""A geometry views an array of any rank as a matrix whose rows are reduced."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from softwarp.planning.operands import Operand
from softwarp.spec.arguments import Matrix, Placeholder, Vector


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    row_axes: tuple[int, ...]  # outermost first
    column_axes: tuple[int, ...]

    @classmethod
    def from_operand(cls, array: Operand, reduced_axes: Sequence[int], columns_in_c_order: bool = False) -> "Geometry":
        """Return the geometry with rows and columns in memory order. Class indices need `columns_in_c_order`."""
        order = array.axis_order
        return cls(
            shape=array.shape,
            row_axes=tuple(axis for axis in order if axis not in reduced_axes),
            column_axes=tuple(
                sorted(reduced_axes) if columns_in_c_order else (axis for axis in order if axis in reduced_axes)
            ),
        )

    @property
    def row_count(self) -> int:
        return prod(self.row_shape)

    @property
    def column_count(self) -> int:
        return prod(self.shape[axis] for axis in self.column_axes)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis in self.row_axes)

    @property
    def keepdims_shape(self) -> tuple[int, ...]:
        """Return `row_shape` with the reduced axes retained at size 1."""
        return tuple(size if axis in self.row_axes else 1 for axis, size in enumerate(self.shape))

    def as_matrix(self, array: Operand) -> Matrix:
        return Matrix(
            address=array.address,
            rows=array.merge_dimensions(self.row_axes),
            columns=array.merge_dimensions(self.column_axes),
        )

    def broadcast_to_rows(self, array: Operand) -> Operand:
        """Return an array of shape (), `row_shape` or `keepdims_shape` with the shape `keepdims_shape`."""
        if array.shape == self.keepdims_shape:
            return array
        return array.broadcast_to(self.row_shape).insert_unit_axes(self.column_axes)

    def get_causal_end(self) -> Vector:
        """Return each row's first masked column: i + K - Q + 1 for row i of the last two axes (Q, K)."""
        *_, queries, keys = self.shape
        strides = (0,) * (len(self.shape) - 2) + (1, 0)
        counter = Operand(
            name="", shape=self.shape, strides=strides, dtype="bool", misalignment_bytes=0, address=Placeholder(0)
        )
        return Vector(address=keys - queries + 1, dimensions=counter.merge_dimensions(self.row_axes))
