"""A `View` stores an array's values with the strides and offset that it specifies."""

import numpy as np
import pytest

from softwarp_harness.cases import views


@pytest.mark.parametrize(
    ("view", "strides", "offset"),
    [
        (views.View(), (3, 1), 0),
        (views.OFFSET, (3, 1), 1),
        (views.PADDED_ROWS, (4, 1), 0),
        (views.ALTERNATE_COLUMNS, (6, 2), 0),
        (views.COLUMN_MAJOR, (1, 2), 0),
        (views.View(offset=3, order=(1, 0), steps={0: -1, 1: 2}, padding={0: 1}), (-1, 6), 5),
    ],
)
def test_embed_stores_a_matrix_with_the_expected_strides_and_offset(view, strides, offset):
    values = np.arange(6.0).reshape(2, 3)
    base, take_view = view.embed_in_base(values, fill_value=np.nan)
    array = take_view(base)
    np.testing.assert_array_equal(array, values)
    assert array.strides == tuple(8 * stride for stride in strides)
    assert array.ctypes.data - base.ctypes.data == 8 * offset
    assert np.isnan(base).sum() == base.size - values.size


def test_copy_array_stores_the_first_axis_of_order_outermost():
    assert views.View(order=(1, 2, 0)).copy_array(np.zeros((2, 3, 5), np.uint8)).strides == (1, 10, 2)
