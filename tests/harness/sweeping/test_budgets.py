"""These tests compare the costs that the emulator counts for compiled kernels with their budgets."""

import numpy as np
import pytest

from softwarp_harness import emulator
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.costs.counts import measure_case_costs
from softwarp_harness.costs.scaling import EMULATED_INPUT_BYTES

pytestmark = [pytest.mark.needs_gpu, pytest.mark.skipif(not emulator.is_active(), reason="needs the emulator")]

SINGLE_ROW_LENGTH = 2_100_000


def assert_within_common_budgets(costs):
    assert costs.request_sectors <= 1.15
    assert costs.shared_wavefronts <= 7
    assert costs.blocks >= 128
    assert costs.stack_bytes == costs.float64_instructions == 0


@pytest.mark.parametrize("column_count", [2, 10, 129, 257, 1000, 50257, 262144, SINGLE_ROW_LENGTH])
def test_softmax_on_large_input_meets_budgets(column_count):
    costs = measure_case_costs(make_large_case("softmax", "bfloat16", column_count, EMULATED_INPUT_BYTES))
    is_split = column_count == SINGLE_ROW_LENGTH
    assert costs.launches == 1 + is_split
    assert costs.requested_bytes <= 1.02 + 0.5 * is_split
    assert costs.instructions <= (9 if is_split else 6.5)
    assert_within_common_budgets(costs)


@pytest.mark.parametrize(
    ("operation", "dtype", "column_count", "max_instructions"),
    [
        *(("cross_entropy_with_grad", "bfloat16", column_count, 8) for column_count in (2, 10, 1000, 50257, 262144)),
        *(("cross_entropy_with_grad", "float32", column_count, 6.5) for column_count in (10, 32000)),
        ("binary_cross_entropy_with_grad", "bfloat16", 1001, 8),
    ],
)
def test_mean_loss_with_grad_on_large_input_meets_budgets(operation, dtype, column_count, max_instructions):
    costs = measure_case_costs(make_large_case(operation, dtype, column_count, EMULATED_INPUT_BYTES))
    # The labels are read a second time, for the mean's divisor.
    label_fraction = 0 if operation.startswith("binary") else 8 / (8 + 2 * column_count * np.dtype(dtype).itemsize)
    assert costs.launches <= 3
    assert costs.requested_bytes <= 1.02 * (1 + label_fraction)
    assert costs.instructions <= max_instructions
    assert_within_common_budgets(costs)
