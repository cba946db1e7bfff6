"""This file has only one case per layout, because `softwarp qualify` runs it under compute-sanitizer."""

import numpy as np
import pytest

import softwarp as sw
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime.execute import execute
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import ALL_LAYOUTS, LAYOUTS, assert_results_match, check_operation, force_choices, force_layout, to_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cross_entropy_with_grad_on_each_layout_matches_reference(layout):
    with force_layout(layout) as (width, with_layout_order):
        logits, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (15, width), "float32")
        check_operation("cross_entropy_with_grad", with_layout_order(logits), labels)


@pytest.mark.parametrize("name", ["packed_register", "packed_shared", "streaming"])
def test_softmax_on_packed_rows_matches_reference(name):
    with override_thresholds(force_choices(LayoutChoice(name, 64, 128, batch_size=2, cached_chunk_count=2))):
        check_operation("softmax", *inputs.make_logits(np.random.default_rng(0), (2, 9001), "bfloat16"))


@pytest.mark.parametrize(
    ("layout", "dtype"), [("cluster", "float32"), ("cluster", "float64"), ("packed_shared", "float16")]
)
def test_early_exit_kernel_with_one_cluster_for_all_rows_matches_reference(layout, dtype):
    thresholds, width, _ = ALL_LAYOUTS[layout]
    logits, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (3, width), dtype)
    arrays = {
        "logits": logits,
        "target": labels,
        "grad_output": np.array(2, np.float32),
        "predicted_grad_output": np.array(1, np.float32),
    }
    arrays = {name: to_device(array) for name, array in arrays.items()}
    with override_thresholds(thresholds._replace(early_exit_blocks=1)):
        (grad,) = execute(CROSS_ENTROPY, **arrays, with_loss=False, with_grad=True)
    assert_results_match(grad, references.cross_entropy_with_grad(logits, labels, grad_output=2)[1])


def test_sigmoid_backward_with_bias_grad_out_matches_reference():
    grad, y = inputs.make_gradient_and_activations(np.random.default_rng(0), (401, 11), "float16")
    bias_grad = to_device(np.empty(11, np.float32))
    result = sw.sigmoid_backward(to_device(grad), to_device(y), bias_grad_out=bias_grad)
    assert_results_match((result, bias_grad), references.bias_sigmoid_backward(grad, y))
