"""Tests the factors in cross-entropy: per-row temperatures, extreme weights and scales, and the mean's divisor."""

import re

import numpy as np
import pytest

import softwarp as sw
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime import compiler, cubins
from softwarp.runtime.dry_run import collect_launches
from softwarp.runtime.execute import execute
from softwarp.spec.variants import SumScope
from softwarp_harness import references
from softwarp_harness.cases import inputs
from softwarp_harness.references.accuracy import Expected
from support import (
    FLOATS,
    INTEGERS,
    SPECIALIZED,
    SUM_STRATEGIES,
    assert_close,
    assert_results_match,
    check_operation,
    force_layout,
    inf,
    limit_compiled_cases,
    nan,
    run_operation,
    select_combinations,
    skip_if_compiled,
    to_device,
    to_device_labels,
    to_host,
)

pytestmark = pytest.mark.gpu

IGNORED = -100
X = np.float32([[0, 0, -inf], [5, 0, 1], [1, 1, 0]])
LABELS = np.array([0, 0, IGNORED])
PROBABILITIES = np.float32([[0.5, 0.5, 0], [1, 0, 0], [0, 1, 0]])


def to_float32_array(number):
    return np.array(number, np.float32)


def test_cross_entropy_smoothed_gradient_is_accurate_at_a_label_with_zero_weight():
    class_count = 20001
    x = np.zeros((1, class_count), np.float32)
    weight = np.ones(class_count, np.float32)
    weight[7] = 0
    _, grad = check_operation(
        "cross_entropy_with_grad", x, np.array([7]), weight=weight, label_smoothing=0.1, reduction="sum"
    )
    assert_results_match(
        grad[:, 7], Expected(references.softmax(x).value[:, 7] * 0.1 * (class_count - 1) / class_count)
    )


@pytest.mark.parametrize(
    ("sum_strategy", "smoothing"), select_combinations(SUM_STRATEGIES, [0.0, 0.1], simulate_pairs=True)
)
@pytest.mark.parametrize("magnitude", [1e-39, 1e37])
def test_cross_entropy_mean_matches_reference_for_extreme_class_weights(magnitude, sum_strategy, smoothing):
    x, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (5, 67), "float32")
    weight = np.resize(np.float32([magnitude, 2 * magnitude]), 67)
    with force_layout("shared_tile", sum_strategy):
        for grad_output in (1.0, 1024.0):
            check_operation(
                "cross_entropy_with_grad", x, labels, weight=weight, label_smoothing=smoothing, grad_output=grad_output
            )


@pytest.mark.parametrize(
    ("sum_strategy", "smoothing"), select_combinations(SUM_STRATEGIES, [0.0, 0.1], simulate_pairs=True)
)
def test_cross_entropy_mean_is_finite_when_class_weights_sum_past_float32(sum_strategy, smoothing):
    x, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (5, 67), "float32")
    weight = np.resize(np.float32([2e38, 3e38]), 67)
    with force_layout("shared_tile", sum_strategy):
        loss, _ = check_operation("cross_entropy_with_grad", x, labels, weight=weight, label_smoothing=smoothing)
    assert np.isfinite(loss)


@pytest.mark.parametrize("sum_strategy", limit_compiled_cases(np.s_[:1], SUM_STRATEGIES))
def test_cross_entropy_mean_accepts_float64_class_weights_outside_the_range_of_float32(sum_strategy):
    with force_layout("shared_tile", sum_strategy):
        for magnitude in (1e-60, 1e60):
            check_operation("cross_entropy_with_grad", X, np.array([0, 2, 1]), weight=np.float64([1, 2, 3]) * magnitude)


@skip_if_compiled
def test_cross_entropy_mean_is_finite_when_a_weight_times_its_loss_exceeds_float32():
    assert_close(
        run_operation("cross_entropy", np.float32([[0, 1e30]]), np.array([0]), weight=np.float32([1e10, 1])), 1e30
    )


@skip_if_compiled
def test_cross_entropy_returned_count_is_a_valid_divisor_when_class_weights_sum_past_float32():
    """softwarp.torch passes the count of the forward pass to the backward pass."""
    weight = np.full(3, 3e38, np.float32)
    arguments = {"logits": to_device(X), "target": to_device(LABELS), "weight": to_device(weight), "with_grad": True}
    *_, count = execute(CROSS_ENTROPY, **arguments, return_count=True)
    results = execute(CROSS_ENTROPY, **arguments, divisor=to_device(to_host(count)))
    assert_results_match(tuple(results), references.cross_entropy_with_grad(X, LABELS, weight=weight))


@skip_if_compiled
@pytest.mark.parametrize("target", [LABELS, PROBABILITIES], ids=["labels", "probabilities"])
def test_cross_entropy_masked_class_gradient_is_zero_when_other_gradients_overflow(target):
    weight = np.full(3, 1e37, np.float32)
    _, grad = check_operation("cross_entropy_with_grad", X, target, weight=weight, grad_output=1024, reduction="sum")
    assert grad[0, 2] == 0


@pytest.mark.parametrize(
    ("target", "softcap", "make_temperature", "make_grad_output"),
    limit_compiled_cases(
        np.s_[2:3],
        select_combinations(
            [LABELS, PROBABILITIES],
            [None, None, 30.0],
            [float, float, float, to_float32_array],
            [float, to_float32_array, to_float32_array],
        ),
    ),
)
def test_cross_entropy_matches_reference_for_extreme_temperature_and_grad_output(
    target, softcap, make_temperature, make_grad_output
):
    for temperature, upstream in ((1e-36, 1024), (1e-6, 1e35), (1e-36, 1e-36), (1e36, 1e36)):
        options = {"temperature": make_temperature(temperature), "grad_output": make_grad_output(upstream)}
        _, grad = check_operation("cross_entropy_with_grad", X, target, softcap=softcap, reduction="sum", **options)
        assert grad[0, 2] == 0


@skip_if_compiled
@pytest.mark.parametrize("make_grad_output", [float, to_float32_array])
def test_binary_cross_entropy_zero_gradient_stays_zero_when_scale_overflows(make_grad_output):
    x = np.float32([0, -inf, 200, 1])
    options = {"weight": to_float32_array(1e36), "grad_output": make_grad_output(1024), "reduction": "sum"}
    _, grad = check_operation("binary_cross_entropy_with_grad", x, np.float32([0.5, 0, 1, 0]), **options)
    assert grad.tolist() == [0, 0, 0, inf]


@pytest.mark.parametrize(
    ("layout", "dtype", "target_type"),
    limit_compiled_cases(
        np.s_[:1], select_combinations(["shared_tile", "cluster", "strided_split"], FLOATS[1:], ["labels", "soft"])
    ),
)
def test_cross_entropy_with_per_row_temperature_returns_nan_only_for_invalid_values(layout, dtype, target_type):
    rng = np.random.default_rng(1)
    temperature = np.float32([0.5, 3, 0, 1e-3, nan])
    with force_layout(layout) as (width, arrange):
        x, target = inputs.make_logits_and_labels(rng, (5, width), dtype)
        target[4] = IGNORED
        target = target if target_type == "labels" else arrange(rng.random(x.shape, np.float32).astype(dtype))
        options = {"reduction": "none", "z_loss": 1e-3}
        results = run_operation(
            "cross_entropy_with_grad", arrange(x), target, temperature=to_device_labels(temperature), **options
        )
    assert_results_match(results, references.cross_entropy_with_grad(x, target, temperature=temperature, **options))
    assert np.isnan(results[0]).tolist() == [False, False, True, False, target_type == "soft"]


@pytest.mark.parametrize(
    ("sum_strategy", "divisor"),
    limit_compiled_cases(np.s_[1:2], select_combinations(SUM_STRATEGIES, [8, np.array(8), to_float32_array(8)])),
)
def test_cross_entropy_micro_batch_losses_with_divisor_sum_to_batch_mean(sum_strategy, divisor):
    x, labels = inputs.make_logits_and_labels(np.random.default_rng(2), (10, 67), "float32")
    labels[[0, 9]] = IGNORED
    with force_layout("shared_tile", sum_strategy):
        first, second = (
            check_operation("cross_entropy_with_grad", x[k::2], labels[k::2], divisor=divisor) for k in range(2)
        )
    loss, grad = references.cross_entropy_with_grad(x, labels)
    assert_results_match((first[0] + second[0], first[1]), (loss, Expected(grad.value[::2], grad.term_magnitude[::2])))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"divisor": 2, "reduction": "sum"}, ValueError, "divisor needs the reduction 'mean'"),
        ({"divisor": [1, 2, 3]}, ValueError, "divisor must have the shape of a number"),
        *(({"divisor": divisor}, ValueError, "divisor must be positive") for divisor in (-1, nan, inf, 1e-39)),
        ({"temperature": [1, 2]}, ValueError, "temperature must have shape"),
        ({"target": PROBABILITIES, "return_stats": True}, ValueError, "return_stats needs labels"),
    ],
)
def test_cross_entropy_rejects_invalid_divisor_temperature_and_return_stats(options, error, message):
    with pytest.raises(error, match=message):
        sw.cross_entropy(**{"logits": X, "target": LABELS} | options)


@skip_if_compiled
def test_cross_entropy_mean_is_nan_when_divisor_is_zero():
    assert np.isnan(run_operation("cross_entropy", X, LABELS, divisor=0))


LARGE_INPUT_THRESHOLDS = SPECIALIZED._replace(small_bytes=0)


def get_launch_features(name, *arguments, **options):
    """Return the features of each launch of a call, and assert that all launches are overlapped."""
    with collect_launches() as launches:
        getattr(sw, name)(*arguments, **options)
    assert all(launch.variant.overlapped for launch in launches)
    return [launch.variant.features for launch in launches]


@pytest.mark.parametrize(
    ("layout", "dtype"),
    limit_compiled_cases(np.s_[:1], select_combinations(["shared_tile", "split"], ["bfloat16", "float64"])),
)
def test_cross_entropy_mean_without_gradient_counts_rows_in_the_sum_launch(layout, dtype):
    with force_layout(layout, "several_launches") as (width, _):
        x, labels = inputs.make_logits_and_labels(np.random.default_rng(3), (300 if width < 100 else 4, width), dtype)
        labels[1::3] = IGNORED
        assert get_launch_features("cross_entropy", x, labels)[-1].is_enabled("count_in_sum")
        check_operation("cross_entropy", x, labels)
        assert np.isnan(run_operation("cross_entropy", x, np.full_like(labels, IGNORED)))


@pytest.mark.parametrize(
    ("class_count", "dtype"), limit_compiled_cases(np.s_[:1], select_combinations([128, 127, 129], INTEGERS))
)
def test_cross_entropy_with_int8_label_copy_matches_reference_at_range_limits(class_count, dtype):
    """Truncated to int8, 255 and 254 would equal the `IGNORED` and `INVALID` sentinels, and 256 would be class 0."""
    (x,) = inputs.make_logits(np.random.default_rng(4), (9, class_count), "bfloat16")
    limit = np.iinfo(dtype).max
    ignore_index = 100 if dtype.startswith("u") else IGNORED
    labels = np.array(
        [min(label, limit) for label in (0, class_count - 1, ignore_index, 126, class_count, 254, 255, 256, limit)],
        dtype,
    )
    with override_thresholds(LARGE_INPUT_THRESHOLDS):
        features = get_launch_features("cross_entropy_with_grad", x, labels, ignore_index=ignore_index)
        assert len(features) == 3
        assert features[1].is_enabled("reads_int8_labels") == (class_count <= 128 and labels.itemsize > 2)
        for row_count in (4, 9):
            results = run_operation(
                "cross_entropy_with_grad",
                x[:row_count],
                to_device_labels(labels[:row_count]),
                ignore_index=ignore_index,
            )
            assert_results_match(
                results,
                references.cross_entropy_with_grad(x[:row_count], labels[:row_count], ignore_index=ignore_index),
            )


def test_cross_entropy_with_int8_label_copy_matches_reference_for_transposed_weighted_input():
    rng = np.random.default_rng(5)
    x = inputs.make_logits(rng, (6, 5, 7), "float32")[0].transpose(2, 1, 0)
    labels = rng.integers(5, size=(7, 6))
    options = {"weight": rng.random(5, np.float32), "ignore_index": 3, "return_stats": True}
    with override_thresholds(LARGE_INPUT_THRESHOLDS):
        check_operation("cross_entropy_with_grad", x, labels, 1, **options)


@pytest.mark.needs_gpu
def test_grid_sum_emits_fence_and_warp_barrier_between_atomic_and_loads():
    """One lane executes the atomic. The shuffle that broadcasts its result does not order the other lanes' loads."""
    with collect_launches() as launches:
        sw.cross_entropy(np.empty((512, 1000), np.float32), np.empty(512, int))
    (launch,) = launches
    assert launch.variant.sum_scope is SumScope.GRID
    text = compiler.compile_ptx(launch.variant, cubins.get_arg_types(launch.argument), (9, 0))
    after_atomic = text[text.rindex("atom.") :]
    opcodes = re.findall(r"\b(membar|fence|bar\.warp\.sync|ld\.global)", after_atomic)
    assert [opcode.replace("membar", "fence") for opcode in opcodes[:3]] == ["fence", "bar.warp.sync", "ld.global"]
