"""Tests that an operand of higher precision than the first input, or a float64 kernel, loses no precision."""

import numpy as np
import pytest

import softwarp as sw
from softwarp.runtime.dry_run import collect_launches
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import (
    ALL_LAYOUTS,
    SUM_STRATEGIES,
    assert_close,
    assert_results_match,
    check_operation,
    force_layout,
    limit_compiled_cases,
    run_operation,
    select_combinations,
    to_device,
)

NARROW_FLOATS = "bfloat16", "float32", "float16"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("teacher", "expected"),
    limit_compiled_cases(
        np.s_[:1], [(np.float64([[0.1, 0.7]]) + 1e4, 0.0175112), (np.int64([[1, 0]]) + 10**9, 0.462117)]
    ),
)
def test_distillation_loss_keeps_the_differences_of_a_wider_teacher(teacher, expected):
    loss = check_operation("distillation_loss", np.float32([[0, 1]]), teacher)
    assert loss.dtype == np.float32
    assert_close(loss, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "dtype", "beta"),
    limit_compiled_cases(np.s_[:3:2], select_combinations(ALL_LAYOUTS, NARROW_FLOATS, [0.0, 0.5, 0.5, 1.0])),
)
def test_distillation_gradient_with_a_float64_teacher_matches_the_reference(layout, dtype, beta):
    rng = np.random.default_rng(0)
    with force_layout(layout) as (width, arrange):
        student = arrange(inputs.make_logits(rng, (2, width), dtype)[0])
        teacher = arrange(rng.normal(size=student.shape) + 1e7)
        losses, grad = check_operation("distillation_loss_with_grad", student, teacher, beta=beta, reduction="none")
    assert (losses.dtype, grad.dtype) == (np.float32, student.dtype)


@pytest.mark.gpu
def test_jensen_shannon_gradient_in_float64_is_accurate_for_a_probability_near_1e_minus_30():
    check_operation("distillation_loss_with_grad", np.float64([[-68, 0, -1]]), np.zeros((1, 3)), beta=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", limit_compiled_cases(np.s_[:1], ["logsumexp", "softmax", "log_softmax", "softmax_entropy"])
)
def test_softmax_family_keeps_the_differences_of_a_float64_bias(name):
    x = np.float32([[0, 1], [-1e7, -1e7]])
    bias = np.float64([0.1, 0.7]) + 1e7
    result = run_operation(name, x, bias=bias)
    assert result.dtype == np.float32
    assert_results_match(result, getattr(references, name)(x + bias))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sum_strategy", "reduction"),
    limit_compiled_cases(np.s_[:1], select_combinations(SUM_STRATEGIES, ["mean", "sum", "none"])),
)
def test_binary_cross_entropy_keeps_a_float64_target_near_one(sum_strategy, reduction):
    x = np.full(5, 30, "bfloat16")
    with force_layout("shared_tile", sum_strategy):
        loss, grad = check_operation("binary_cross_entropy_with_grad", x, np.full(5, 1 - 1e-9), reduction=reduction)
    assert (loss.dtype, grad.dtype) == (np.float32, x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("sum_strategy", limit_compiled_cases(np.s_[1:], SUM_STRATEGIES))
def test_activations_keep_a_float64_bias_that_cancels_the_input(sum_strategy):
    x = np.full((3, 5), -1e4, np.float32)
    bias = np.linspace(0.1, 0.7, 5) + 1e4
    assert_close(run_operation("relu", x, bias=bias), x + bias)
    grad = np.ones_like(x)
    bias_grad = to_device(np.zeros(5, np.float32))
    with force_layout("shared_tile", sum_strategy):
        result = sw.silu_backward(to_device(grad), to_device(x), bias=to_device(bias), bias_grad_out=bias_grad)
    expected = references.silu_backward(grad, x + bias)
    assert_results_match(
        (result, bias_grad), (expected, expected._replace(value=expected.value.sum(0), term_magnitude=None))
    )


def test_float64_factors_and_integer_targets_keep_the_arithmetic_in_float32():
    x = np.zeros((4, 8), np.float32)
    with collect_launches() as launches:
        sw.cross_entropy(x, np.zeros(4, int), weight=np.ones(8), temperature=np.ones(4), label_smoothing=0.1)
        sw.binary_cross_entropy_with_logits(x, x.astype(int), pos_weight=2.0)
    assert {launch.variant.compute_dtype for launch in launches} == {"float32"}
