"""Runs the layouts for long 16-bit rows, scaled down to short rows and small blocks."""

import numpy as np
import pytest

import softwarp as sw
from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime.dry_run import collect_launches
from softwarp_harness.cases import OPERATIONS
from support import SPECIALIZED, check_operation, force_choices, select_combinations

pytestmark = pytest.mark.gpu

CANDIDATES = {
    "registers": force_choices(LayoutChoice("packed_register", 32, 64, batch_size=2)),
    "shared": force_choices(LayoutChoice("packed_shared", 32, 64, batch_size=2)),
    "streaming": force_choices(LayoutChoice("streaming", 32, 32, batch_size=2, cached_chunk_count=3)),
}
OPTIONS_BY_OPERATION = {
    "softmax": {"temperature": 0.7},
    "softmax_backward": {},
    "softmax_entropy": {},
    "cross_entropy_with_grad": {"label_smoothing": 0.1, "softcap": 8.0},
}


@pytest.mark.parametrize(
    ("candidate", "name", "dtype"),
    select_combinations(CANDIDATES, OPTIONS_BY_OPERATION, ["float16"], simulate_pairs=True),
)
def test_row_operation_with_each_long_row_strategy_matches_reference(candidate, name, dtype):
    with override_thresholds(CANDIDATES[candidate]):
        check_operation(
            name,
            *OPERATIONS[name].make_inputs(np.random.default_rng(0), (2, 3001), dtype),
            **OPTIONS_BY_OPERATION[name],
        )


@pytest.mark.parametrize(("candidate", "width"), select_combinations(CANDIDATES, [2050, 4096], simulate_pairs=True))
def test_cross_entropy_with_grad_on_non_finite_and_ignored_long_rows_matches_reference(candidate, width):
    logits, labels = OPERATIONS["cross_entropy"].make_inputs(np.random.default_rng(1), (5, width), "bfloat16")
    logits[0, : width - 1], logits[1, 7], logits[2], logits[3, 0] = -np.inf, np.nan, np.nan, 40
    labels[[0, 2, 3]] = width - 1, -100, 0
    with override_thresholds(CANDIDATES[candidate]):
        check_operation("cross_entropy_with_grad", logits, labels, reduction="none")


def test_token_stats_on_row_longer_than_cache_uses_one_launch():
    logits, labels = OPERATIONS["token_stats"].make_inputs(np.random.default_rng(3), (2, 9001), "bfloat16")
    with override_thresholds(
        SPECIALIZED._replace(block_threads=32, large_block_threads=32, max_register_columns=2400, register_bytes=32)
    ):
        with collect_launches() as launches:
            sw.token_stats(logits, labels)
        check_operation("token_stats", logits, labels)
    assert [(launch.variant.layout.rereads_tail, launch.variant.layout.chunk_count) for launch in launches] == [
        (True, 1)
    ]
