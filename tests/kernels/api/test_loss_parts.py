"""Tests the internal options that softwarp.torch uses: predicted upstream gradients and class shards."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from softwarp.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.planning import thresholds
from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime.execute import execute
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import (
    LAYOUTS,
    assert_results_match,
    force_layout,
    limit_compiled_cases,
    to_byte_strings,
    to_device,
    to_host,
)

pytestmark = pytest.mark.gpu


def make_device_scalar(value):
    return to_device(np.array(value, np.float32))


def assert_recomputed_unless_predicted(operation, arrays, expected, **forward_options):
    """Check the early exit on a grid of two blocks, so that each block runs several iterations."""
    run_loss = partial(execute, operation, **{name: to_device(array) for name, array in arrays.items()}, with_grad=True)
    with override_thresholds(thresholds.THRESHOLDS._replace(early_exit_blocks=2, small_bytes=0)):
        _, forward_grad, *count = run_loss(grad_output=make_device_scalar(3), **forward_options)
        out = to_device(np.full_like(arrays["logits"], 7))
        run_backward = partial(run_loss, out=out, with_loss=False, predicted_grad_output=make_device_scalar(0.5))
        if count:
            run_backward = partial(run_backward, divisor=count[0])
        run_backward(grad_output=make_device_scalar(0.5))
        assert (to_host(out) == 7).all()
        run_backward(grad_output=make_device_scalar(3))
    assert_results_match(out, expected[1])
    assert to_byte_strings([out]) == to_byte_strings([forward_grad])


@pytest.mark.parametrize("layout", limit_compiled_cases(np.s_[::2], LAYOUTS))
def test_cross_entropy_recomputes_gradient_only_if_grad_output_differs_from_prediction(layout):
    with force_layout(layout) as (width, arrange):
        row_count = max(20000 // width, 3) if width >= 100 else 600
        logits, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (row_count, width), "float32")
        expected = references.cross_entropy_with_grad(logits, labels, grad_output=3)
        arrays = {"logits": arrange(logits), "target": labels}
        assert_recomputed_unless_predicted(CROSS_ENTROPY, arrays, expected, return_count=True)


def test_binary_cross_entropy_recomputes_gradient_only_if_grad_output_differs_from_prediction():
    logits, target = inputs.make_logits_and_binary_targets(np.random.default_rng(0), (2001, 11), "float32")
    weight = np.arange(11, dtype=np.float32)
    expected = references.binary_cross_entropy_with_grad(logits, target, pos_weight=weight, grad_output=3)
    arrays = {"logits": logits, "target": target, "pos_weight": weight}
    assert_recomputed_unless_predicted(BINARY_CROSS_ENTROPY, arrays, expected)


@pytest.mark.parametrize(
    ("options", "field_count"),
    limit_compiled_cases(np.s_[1:], [({}, 3), ({"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0}, 5)]),
)
def test_cross_entropy_on_class_shards_matches_unsharded_reference(options, field_count):
    rng = np.random.default_rng(1)
    logits = inputs.make_logits(rng, (5, 9100), "bfloat16")[0]
    labels = np.array([0, 3, 9000, -100, 9099])
    weight = rng.random(9100, np.float32) if options else None
    loss, grad = references.cross_entropy_with_grad(logits, labels, weight=weight, **options)

    def bind_shard(start, end):
        return partial(
            execute,
            CROSS_ENTROPY,
            logits=to_device(logits[:, start:end].copy()),
            target=to_device(labels),
            weight=to_device(weight),
            column_weight=None if weight is None else to_device(weight[start:end]),
            first_class=start,
            classes=9100,
            **options,
        )

    shards = [bind_shard(start, end) for start, end in pairwise([0, 3, 3, 9001, 9100])]
    states = to_device(np.empty((8, field_count, 5), np.float32))
    for k, run_loss in enumerate(shards):
        run_loss(local_partials=states[2 * k : 2 * k + 2], reduction="sum", with_loss=False)
    grad_shards = []
    for run_loss in shards:
        assert_results_match(run_loss(partials=states)[0], loss)
        grad_shards.append(to_host(run_loss(partials=states, with_loss=False, with_grad=True)[0]))
    assert_results_match(np.hstack(grad_shards), grad)
