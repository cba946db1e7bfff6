"""Counts the bytes that simulated calls move, and their launches. These tests never use a GPU."""

import numpy as np
import pytest

import softwarp as sw
from softwarp import special
from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime.dry_run import collect_launches
from softwarp_harness.cases import inputs
from support import LAYOUTS, SUM_STRATEGIES, force_layout, record_simulation


def test_causal_softmax_does_not_read_masked_elements():
    x = np.zeros((256, 256), np.float32)
    with record_simulation() as record:
        sw.softmax(x, causal=True)
    assert record.bytes_moved <= 0.76 * 2 * x.nbytes


def test_weighted_logsumexp_reads_inputs_once():
    a = np.zeros((4, 1000), np.float32)
    with record_simulation() as record:
        special.logsumexp(a, 1, b=a + 1, return_sign=True)
    assert len(record.launches) == 1
    assert record.bytes_moved < 2.01 * a.nbytes


@pytest.mark.parametrize("layout", ["register", "cluster", "split"])
@pytest.mark.parametrize("function", [sw.cross_entropy, sw.cross_entropy_with_grad])
def test_cross_entropy_skips_most_of_a_long_ignored_row(function, layout):
    """The row's first loads are issued before its label is known, so they are not skipped."""
    byte_counts = []
    thresholds, width, _ = LAYOUTS[layout]
    with override_thresholds(thresholds._replace(min_blocks=1, max_split_blocks=1, split_elements=8)):
        x = np.zeros((2, width), np.float32)
        for labels in ([0, 1], [0, -100]):
            with record_simulation() as record:
                function(x, labels)
            byte_counts.append(record.bytes_moved)
    read_count = 2 if layout == "split" and function is sw.cross_entropy_with_grad else 1
    assert byte_counts[0] - byte_counts[1] >= 0.55 * read_count * x[1].nbytes


@pytest.mark.parametrize("shape", [(32, 10), (128, 100), (2, 4099)])
@pytest.mark.parametrize(
    ("function", "make_inputs"),
    [
        (sw.cross_entropy_with_grad, inputs.make_logits_and_labels),
        (sw.binary_cross_entropy_with_grad, inputs.make_logits_and_binary_targets),
    ],
    ids=["labels", "binary"],
)
def test_small_mean_loss_uses_one_launch(function, make_inputs, shape):
    arrays, launches = make_inputs(np.random.default_rng(6), shape, "float32"), {}
    for sum_strategy in SUM_STRATEGIES:
        with force_layout("shared_tile", sum_strategy), collect_launches() as planned_launches:
            function(*arrays)
        launches[sum_strategy] = len(planned_launches)
    assert launches["one_launch"] == 1
    assert 1 < launches["several_launches"] <= 3
