"""Reduces states over the lanes of a warp."""

from functools import cache
from typing import Any

from softwarp.device.collectives.states import BINARY_OPS, ReductionSpec
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.synchronization import shuffle_xor
from softwarp.spec.states import MAX, MIN, SUM, State

_reduce_single_lane = device(lambda partial, row_params: partial)


@cache
def make_warp_reduce(spec: ReductionSpec, lane_count: int, lane_stride: int) -> DeviceFunction:
    """Return `reduce_warp(partial, row_params)`, which reduces over `lane_count` lanes that are `lane_stride` apart.

    All of these lanes receive the total. The maxima are reduced first, so each lane rescales its state only once.
    """
    butterflies = {op: _make_butterfly(binary_op, lane_count, lane_stride) for op, binary_op in BINARY_OPS.items()}
    reduce_maxima = spec.map_by_op(butterflies, MAX)
    accumulate = spec.map_by_op(butterflies, SUM, MIN)
    rescale = spec.rescale

    @device
    def reduce_warp(partial: State, row_params: Any) -> State:
        return accumulate(rescale(partial, reduce_maxima(partial), row_params))

    return reduce_warp if lane_count > 1 else _reduce_single_lane


@cache
def _make_butterfly(binary_op: DeviceFunction, lane_count: int, lane_stride: int) -> DeviceFunction:
    step_count = lane_count.bit_length() - 1

    @device
    def reduce_field(value: Any) -> Any:
        for step in range(step_count):
            value = binary_op(value, shuffle_xor(value, lane_stride << step))
        return value

    return reduce_field
