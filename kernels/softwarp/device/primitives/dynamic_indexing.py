"""Reads or writes a register whose index is known only at run time, without using local memory."""

from functools import cache

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.instructions import i32, pin_value, select
from softwarp.device.primitives.types import Float, FloatType, Registers
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.integers import ceil_div

_ITEMS_PER_BRANCH = 8


@cache
def make_exchange_item(
    compute_type: FloatType, items_per_thread: int, threads_per_row: int, rows_per_warp: int, writes: bool
) -> DeviceFunction:
    """Return `exchange_item(items, item_index, new_value)`, which returns `items[item_index]`, or 0 for index -1.

    If `writes` is true, it also replaces that item with `new_value`. It runs one select per item. Branches restrict the
    selects to the group of items that contains `item_index`, unless the rows of a warp would take most of the branches.
    """
    zero = compute_type(0)
    is_grouped = rows_per_warp * _ITEMS_PER_BRANCH * 2 <= items_per_thread
    group_size = _ITEMS_PER_BRANCH if is_grouped else items_per_thread
    group_count = ceil_div(items_per_thread, group_size)
    every_warp_has_item = threads_per_row <= WARP_SIZE

    @device
    def exchange_item(items: Registers, item_index: int, new_value: Float) -> Float:
        old_value = zero
        if every_warp_has_item or item_index >= 0:
            for group in range(group_count):
                if not is_grouped or i32(item_index >> 3) == i32(group):
                    if is_grouped:
                        old_value = pin_value(old_value)
                    for k in range(group_size):
                        i = group * group_size + k
                        if i < items_per_thread:
                            is_match = i32(i) == item_index
                            old_value = select(is_match, items[i], old_value)
                            if writes:
                                items[i] = select(is_match, new_value, items[i])
        return old_value

    return exchange_item
