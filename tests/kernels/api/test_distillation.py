"""Tests the KL, reverse KL and Jensen-Shannon distillation losses, and their gradients."""

import numpy as np
import pytest

import softwarp as sw
from softwarp_harness import references
from softwarp_harness.cases import inputs, views
from support import (
    SUM_STRATEGIES,
    assert_close,
    assert_is_derivative,
    assert_results_match,
    check_operation,
    combine_with_layouts,
    force_layout,
    inf,
    limit_compiled_cases,
    nan,
    run_operation,
    scatter_rows,
    select_combinations,
    skip_if_compiled,
    to_device,
)

pytestmark = pytest.mark.gpu

BETAS = 0.0, 0.5, 1.0
SOFTCAPS = {"softcap": 4.0, "teacher_softcap": 6.0}, {"softcap": 4.0}, {"teacher_softcap": 6.0}
# (student, teacher): the loss for each of `BETAS`
SPECIAL_CASES = {
    ((0, 1), (1, 0)): (0.462117, 0.110944, 0.462117),
    ((-inf, 0, 1), (-inf, 1, 0)): (0.462117, 0.110944, 0.462117),
    ((-inf, 0), (0, 0)): (inf, 0.215762, 0.693147),
    ((0, 0), (0, -200)): (0.693147, 0.215762, 99.30685),
    ((0, -200), (-200, 0)): (200, 0.693147, 200),
    ((3, 1, -1), (3, 1, -1)): (0, 0, 0),
    ((0, nan), (0, 1)): (nan, nan, nan),
    ((0, 1), (nan, 1)): (nan, nan, nan),
    ((0, 1), (-inf, -inf)): (nan, nan, nan),
}


@pytest.mark.parametrize(
    ("layout", "dtype", "beta"),
    limit_compiled_cases(np.s_[:3], combine_with_layouts(BETAS[::-1])[::2]),
)
def test_distillation_loss_matches_expected_values_on_special_and_random_rows(layout, dtype, beta):
    rng = np.random.default_rng(0)
    with force_layout(layout) as (width, arrange):
        student, teacher = (scatter_rows(rows, width, -inf, dtype)[0] for rows in zip(*SPECIAL_CASES, strict=True))
        random_row, other_row = inputs.make_logits(rng, (2, width), dtype)[0]
        perturbed_row = (random_row * (1 + 1e-3 * rng.normal(size=width))).astype(dtype)
        student = arrange(np.vstack([student, random_row, random_row, random_row]))
        teacher = arrange(np.vstack([teacher, random_row, perturbed_row, other_row]))
        losses, grad = check_operation("distillation_loss_with_grad", student, teacher, beta=beta, reduction="none")
    assert_close(
        losses[: len(SPECIAL_CASES)], [expected_values[BETAS.index(beta)] for expected_values in SPECIAL_CASES.values()]
    )
    assert losses[-3] == 0
    assert not grad[-3].any()
    assert losses[-2] >= 0


@pytest.mark.parametrize(
    ("layout", "dtype", "beta", "softcaps"),
    limit_compiled_cases(np.s_[:3], combine_with_layouts(BETAS, SOFTCAPS)[::2]),
)
def test_distillation_loss_with_softcaps_matches_reference_on_special_and_random_rows(layout, dtype, beta, softcaps):
    with force_layout(layout) as (width, arrange):
        student, teacher = (
            np.vstack([scatter_rows(rows, width, -inf, dtype)[0], *inputs.make_logits(rng, (2, width), dtype)])
            for rows, rng in zip(zip(*SPECIAL_CASES, strict=True), np.random.default_rng(3).spawn(2), strict=True)
        )
        options = {"beta": beta, "temperature": 0.4, "reduction": "none"} | softcaps
        check_operation("distillation_loss_with_grad", arrange(student), arrange(teacher), **options)


@pytest.mark.parametrize("beta", limit_compiled_cases(np.s_[:1], BETAS))
def test_distillation_loss_with_equal_softcaps_is_zero_for_equal_rows_and_accurate_for_close_rows(beta):
    rng = np.random.default_rng(4)
    student = 20 * rng.normal(size=(4, 67)).astype(np.float32)
    student[:, ::5] = -inf
    teacher = student + np.float32([[0], [1e-5], [1e-3], [1e-1]]) * rng.normal(size=student.shape).astype(np.float32)
    options = {"beta": beta, "softcap": 30.0, "teacher_softcap": 30.0, "reduction": "none"}
    losses, grad = check_operation("distillation_loss_with_grad", student, teacher, **options)
    assert losses[0] == 0
    assert (losses >= 0).all()
    assert not grad[0].any()
    assert not grad[:, ::5].any()


@skip_if_compiled
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("softcaps", SOFTCAPS)
def test_distillation_loss_with_softcaps_matches_reference_at_extreme_temperatures(beta, softcaps):
    temperature = np.float32([1e-30, 1e-3, 1, 1e3, 1e30])
    student, teacher = np.random.default_rng(5).normal(0, 4, (2, 5, 9)).astype(np.float32) * temperature[:, None]
    options = {"beta": beta, "temperature": temperature, "reduction": "none"} | softcaps
    check_operation("distillation_loss_with_grad", student, teacher, **options)
    check_operation("distillation_loss", student, teacher, **options)


@skip_if_compiled
def test_distillation_loss_caps_infinite_logits_and_keeps_differences_of_large_uncapped_logits():
    student = np.float32([inf, 0, -inf])
    teacher = np.float32([2**22, 2**22 + 1, -inf])
    options = {"softcap": 1.0, "temperature": 0.3}
    _, grad = check_operation("distillation_loss_with_grad", student, teacher, **options)
    assert grad[0] == 0


@pytest.mark.parametrize(
    ("beta", "sum_strategy"), limit_compiled_cases(np.s_[1:2], select_combinations(BETAS, SUM_STRATEGIES))
)
def test_distillation_loss_in_place_with_row_mask_and_mixed_dtypes_matches_reference(beta, sum_strategy):
    rng = np.random.default_rng(1)
    (student,) = inputs.make_logits(rng, (6, 67), "bfloat16")
    teacher = views.OFFSET.copy_array(*inputs.make_logits(rng, student.shape, "float32"))
    student[1] = nan
    options = {"beta": beta, "row_mask": np.arange(6) % 3 != 1, "temperature": rng.uniform(1, 3, 6).astype(np.float32)}
    logits = to_device(student)
    with force_layout("shared_tile", sum_strategy):
        on_device = {name: to_device(value) for name, value in options.items()}
        results = sw.distillation_loss_with_grad(logits, to_device(teacher), **on_device, out=logits)
    assert results[1] is logits
    assert_results_match(results, references.distillation_loss_with_grad(student, teacher, **options))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation_gradient_matches_finite_differences(beta):
    student, teacher = np.random.default_rng(2).normal(size=(2, 4, 2))
    options = {"beta": beta, "temperature": 0.6, "divisor": 3, "grad_output": -1.5}
    assert_is_derivative("distillation_loss_with_grad", student, teacher, 0, **options)


@skip_if_compiled
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation_gradient_with_softcaps_matches_finite_differences(beta):
    student, teacher = np.random.default_rng(2).normal(size=(2, 4, 2))
    options = {"beta": beta, "temperature": 0.6, "softcap": 1.5, "teacher_softcap": 0.8, "grad_output": -1.5}
    assert_is_derivative("distillation_loss_with_grad", student, teacher, 0, **options)


@skip_if_compiled
def test_distillation_loss_is_infinite_only_for_reverse_kl_when_teacher_masks_a_class():
    losses = [
        run_operation("distillation_loss", np.float32([0, 0]), np.float32([-inf, 0]), beta=beta) for beta in BETAS
    ]
    assert_close(np.array(losses), [0.693147, 0.215762, inf])


@skip_if_compiled
def test_distillation_loss_is_nan_with_zero_gradient_when_all_rows_are_masked():
    x = np.full((2, 3), nan, np.float32)
    loss, grad = run_operation("distillation_loss_with_grad", x, x, row_mask=np.zeros(2, bool))
    assert np.isnan(loss)
    assert not grad.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"teacher_logits": np.zeros((2, 4))}, ValueError, "teacher_logits must have the shape of logits"),
        *(({"beta": beta}, ValueError, "beta must be from 0 to 1") for beta in (-0.1, 1.1, nan)),
        ({"softcap": 0}, ValueError, "^softcap must be positive, .* not 0.0"),
        *(
            ({"teacher_softcap": cap}, ValueError, f"teacher_softcap must be positive, .* not {cap}")
            for cap in (-1, inf, nan)
        ),
        ({"teacher_softcap": "30"}, TypeError, "teacher_softcap must be a number, not str"),
        ({"row_mask": [1, 0]}, TypeError, "row_mask must be boolean"),
        ({"row_mask": [True] * 3}, ValueError, "row_mask must have one value for each row"),
    ],
)
def test_distillation_loss_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sw.distillation_loss(**{"logits": np.zeros((2, 3)), "teacher_logits": np.zeros((2, 3))} | options)
