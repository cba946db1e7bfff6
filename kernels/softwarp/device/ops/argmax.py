"""Finds the column of a row's maximum."""

from softwarp.device.interface import Coords, Fragment
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.instructions import i32, pin_value, select
from softwarp.device.primitives.types import Float, Registers
from softwarp.spec.states import NO_INDEX


def make_find_argmax(fragment: Fragment) -> DeviceFunction:
    """Return a device function that finds a thread's first column that equals `max_value`, which may be NaN.

    If no item matches, the result is at least `NO_INDEX`.
    """
    items_per_thread = fragment.slots
    vector_item_count = fragment.vector_item_count
    column_in = fragment.column_in

    def make_search(is_match: DeviceFunction) -> DeviceFunction:
        @device
        def find_first_match(items: Registers, max_value: Float, coords: Coords) -> int:
            # The columns of vector items ascend, so a backward scan of their constant offsets finds the first match.
            offset = i32(NO_INDEX)
            for k in range(vector_item_count):
                i = vector_item_count - 1 - k
                offset = select(is_match(items[i], max_value), i32(column_in(coords, i)[2]), offset)
            column = i32(column_in(coords, 0)[1] + offset)
            for i in range(vector_item_count, items_per_thread):
                column = select(is_match(items[i], max_value), min(column, i32(column_in(coords, i)[1])), column)
            return column

        return find_first_match

    find_first_equal = make_search(device(lambda value, max_value: value == max_value))
    find_first_nan = make_search(device(lambda value, max_value: pin_value(value) != value))

    @device
    def find_argmax(items: Registers, max_value: Float, coords: Coords) -> int:
        if max_value == max_value:
            return find_first_equal(items, max_value, coords)
        return find_first_nan(items, max_value, coords)

    return find_argmax
