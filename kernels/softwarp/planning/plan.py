"""A plan holds everything about a call that shapes, strides, dtypes and options determine. It is cached."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from softwarp.planning import overlap
from softwarp.planning.operands import Operand, compute_dense_strides
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.arguments import Placeholder
from softwarp.spec.dtypes import get_itemsize
from softwarp.spec.hardware import SECTOR_BYTES, Hardware
from softwarp.spec.integers import round_up
from softwarp.spec.variants import Launch


class Plan:
    """A call's addresses are ordered as the caller's arrays, the allocated results, then scratch memory."""

    def __init__(self, caller_operands: Mapping[str, Operand], hardware: Hardware, thresholds: Thresholds) -> None:
        self.caller_operands = caller_operands
        self.hardware = hardware
        self.thresholds = thresholds
        self.first_input = next(iter(caller_operands.values()))
        self.compute_dtype = self.first_input.compute_dtype
        self.operands = list(caller_operands.values())  # everything that has an address
        self.results: list[Operand] = []
        self.scratch_operands: list[Operand] = []
        self.overlap_checks: list[overlap.OverlapCheck] = []
        self.launches: list[Launch] = []
        self.host_checks: dict[str, Callable[[NDArray[Any]], None]] = {}  # for the values of host arrays
        self.number_count = 0

    def add_result(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        order: Sequence[int] = (),
        in_place_inputs: Sequence[str] = (),
    ) -> Operand:
        """Return the caller's array `name` after checking it, or else a new operand with its axes in `order`.

        The caller's array may be identical to one of `in_place_inputs`, and must be disjoint from all other arrays.
        """
        assert not self.scratch_operands, f"the result {name} must be added before any scratch operand"
        result = self.caller_operands.get(name)
        if result is None:
            result = self._add_operand(name, shape, dtype, order)
        else:
            if result.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {result.shape}")
            if result.dtype != dtype:
                raise TypeError(f"{name} must have dtype {dtype}, not {result.dtype}")
            overlap.check_no_internal_overlap(result)
            others = (other for other in self.caller_operands.values() if other is not result)
            self.overlap_checks += [
                overlap.OverlapCheck(result, other, in_place=other.name in in_place_inputs) for other in others
            ]
        self.results.append(result)
        return result

    def add_scratch(self, shape: tuple[int, ...], dtype: str) -> Operand:
        self.scratch_operands.append(self._add_operand("scratch", shape, dtype, ()))
        return self.scratch_operands[-1]

    @property
    def input_bytes(self) -> int:
        return self.first_input.element_count * self.first_input.itemsize

    def is_small(self, count: int, max_count: int) -> bool:
        """Return whether a kernel over `count` rows or elements completes its own sums, which saves launches."""
        return count <= max_count and self.input_bytes < self.thresholds.small_bytes

    @property
    def scratch_layout(self) -> tuple[int, list[int]]:
        """Return the size in bytes of one allocation for all scratch operands, and the offset of each."""
        sizes = (
            round_up(max(scratch.element_count, 1) * scratch.itemsize, SECTOR_BYTES)
            for scratch in self.scratch_operands
        )
        *offsets, total = accumulate(sizes, initial=0)
        return total, offsets

    @property
    def may_exit_early(self) -> bool:
        """Return whether a launch may return without writing its results."""
        return any(launch.variant.early_exit_dtypes for launch in self.launches)

    def _add_operand(self, name: str, shape: tuple[int, ...], dtype: str, order: Sequence[int]) -> Operand:
        strides = compute_dense_strides(shape, get_itemsize(dtype), order or range(len(shape)))
        address = Placeholder(len(self.operands))
        self.operands.append(
            Operand(name=name, shape=shape, strides=strides, dtype=dtype, misalignment_bytes=0, address=address)
        )
        return self.operands[-1]
