"""These checks reject outputs whose memory overlaps, since the result would depend on thread scheduling."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from softwarp.planning.operands import Operand


def check_no_internal_overlap(output: Operand) -> None:
    """Raise ValueError if the strides of `output` may map two indices to the same address."""
    extent_bytes = output.itemsize
    for stride, size in sorted(zip(map(abs, output.strides), output.shape, strict=True)):
        if size > 1 and stride < extent_bytes and output.element_count:
            raise ValueError(
                f"{output.name} must not overlap itself: got shape {output.shape} and byte strides {output.strides}"
            )
        extent_bytes += (size - 1) * stride


class OverlapCheck:
    """Tests an output against another array of the same call, once their addresses are known."""

    def __init__(self, output: Operand, other: Operand, in_place: bool) -> None:
        self._operands = output, other
        self._output_index = output.address.index
        self._other_index = other.address.index
        low, high = output.extent
        other_low, other_high = other.extent
        self._overlapping_distances = (
            range(low - other_high + 1, high - other_low) if output.element_count and other.element_count else range(0)
        )
        axes = range(len(output.shape))
        same_layout = (output.shape, output.itemsize) == (other.shape, other.itemsize) and output.merge_dimensions(
            axes
        ) == other.merge_dimensions(axes)
        self._allows_in_place = in_place and same_layout

    def check_addresses(self, addresses: list[int]) -> None:
        distance = addresses[self._other_index] - addresses[self._output_index]
        if distance not in self._overlapping_distances or (self._allows_in_place and not distance):
            return
        output, other = self._operands
        if np.shares_memory(_make_unbacked_view(output, 0), _make_unbacked_view(other, distance)):
            requirement = "identical or disjoint" if self._allows_in_place else "disjoint"
            raise ValueError(
                f"{output.name} overlaps {other.name}, which starts {distance} bytes away: they must be {requirement}"
            )


def _make_unbacked_view(operand: Operand, offset: int) -> np.ndarray[Any, Any]:
    """Return a NumPy array with the operand's geometry at an unmapped address. It must never be read."""
    interface = {
        "version": 3,
        "shape": operand.shape,
        "strides": operand.strides,
        "typestr": f"V{operand.itemsize}",
        "data": ((1 << 56) + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
