"""Tests binary cross-entropy: its accuracy, and the elementwise layout for any shape and strides."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.planning.thresholds import override_thresholds
from softwarp_harness import references
from softwarp_harness.cases import inputs
from strategies import (
    dtypes,
    factors,
    fewer_examples,
    generators,
    grad_outputs,
    loss_threshold_sets,
    reductions,
    shapes,
    with_strides,
)
from support import (
    FLOATS,
    SUM_STRATEGIES,
    RedzoneOutput,
    assert_close,
    assert_is_derivative,
    assert_results_match,
    check_operation,
    force_layout,
    inf,
    nan,
    select_combinations,
    to_byte_strings,
    to_device,
)

pytestmark = pytest.mark.gpu

LOSS = "binary_cross_entropy_with_logits"
WITH_GRAD = "binary_cross_entropy_with_grad"

# (logit, target, pos_weight): (loss, gradient)
SPECIAL_CASES = {
    (-20, 0, 1): (2.06115e-9, 2.06115e-9),
    (20, 1, 1): (2.06115e-9, -2.06115e-9),
    (-inf, 0, 1): (0, 0),
    (inf, 1, 1): (0, 0),
    (-inf, 1, 1): (inf, -1),
    (inf, 0, 1): (inf, 1),
    (nan, 0, 1): (nan, nan),
    (0, 0.25, 1): (0.693147, 0.25),
    (-120, 1, 3): (360, -3),
    (20, 1, 3): (6.18346e-9, -6.18346e-9),
    (-inf, 0, 3): (0, 0),
    (inf, 1, 3): (0, 0),
    (-inf, 1, 0): (0, 0),
}


@pytest.mark.parametrize(
    ("dtype", "with_pos_weight", "step"), select_combinations(FLOATS, [False, True], [1, -3], simulate_pairs=True)
)
def test_binary_cross_entropy_matches_expected_values_on_special_inputs(dtype, with_pos_weight, step):
    """The cases are tiled, so that each is read by vector loads or, with a `step` of -3, by scalar loads."""
    cases = {case: expected for case, expected in SPECIAL_CASES.items() if with_pos_weight or case[2] == 1}
    x, y, pos_weight = (np.tile(np.array(column, dtype), 18)[::step] for column in zip(*cases, strict=True))
    losses, grads = (np.tile(column, 18)[::step] for column in zip(*cases.values(), strict=True))
    options = {"reduction": "none", "pos_weight": pos_weight if with_pos_weight else None}
    loss, grad = check_operation(WITH_GRAD, x, y, **options)
    assert (loss.dtype, grad.dtype) == (np.float64 if dtype == "float64" else np.float32, dtype)
    assert_close(loss, losses)
    assert_close(grad, grads)
    if with_pos_weight:  # this configuration includes every case
        assert_close(check_operation(LOSS, x, y, **options), losses)


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_cross_entropy_matches_reference_at_every_logit_magnitude(dtype):
    magnitudes = np.concatenate([np.geomspace(1e-7, 110, 200), [float(ml_dtypes.finfo(dtype).max)]])
    x, y = np.meshgrid(np.concatenate([magnitudes, -magnitudes]), [0, 0.25, 1])
    check_operation(WITH_GRAD, x.astype(dtype), y.astype(dtype), reduction="none")


def test_binary_cross_entropy_mean_does_not_overflow_in_float16():
    x = np.zeros(100_000, np.float16)
    assert_close(check_operation(WITH_GRAD, x, x)[0], 0.693147)


def test_binary_cross_entropy_grad_output_prevents_float16_underflow():
    _, grad = check_operation(WITH_GRAD, np.float16([-20, 20]), np.float16([0, 1]), grad_output=2.0**21)
    assert_close(grad, [2.16128e-3, -2.16128e-3])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.usefixtures("few_threads")
def test_binary_cross_entropy_gradient_matches_finite_differences(reduction):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 4))
    y = rng.random((3, 4))
    options = {"weight": rng.random((3, 1)), "pos_weight": 3 * rng.random(4), "reduction": reduction}
    assert_is_derivative(WITH_GRAD, x, y, grad_output=rng.normal(size=(3, 4) if reduction == "none" else ()), **options)


@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_binary_cross_entropy_of_empty_input_has_nan_mean_and_zero_sum(shape):
    x = np.zeros(shape, np.float32)
    for reduction, expected in {"mean": nan, "sum": 0, "none": x}.items():
        assert_close(check_operation(WITH_GRAD, x, x, reduction=reduction)[0], expected)


@st.composite
def draw_broadcastable_shape(draw, shape):
    return tuple(draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :])


@fewer_examples
@given(st.data(), shapes() | shapes() | st.just(()), dtypes, generators, reductions, loss_threshold_sets, st.booleans())
def test_binary_cross_entropy_matches_reference_for_any_strides_and_options(
    data, shape, dtype, rng, reduction, thresholds, with_grad
):
    x = data.draw(with_strides(np.asarray(3 * rng.normal(size=shape), dtype)))
    y = data.draw(factors(rng, shape))
    weights = st.none() | draw_broadcastable_shape(shape).flatmap(lambda shape: factors(rng, shape, max_value=3))
    options = {"weight": data.draw(weights), "pos_weight": data.draw(weights), "reduction": reduction}
    if not with_grad:
        with override_thresholds(thresholds):
            check_operation(LOSS, x, y, **options)
        return

    options["grad_output"] = data.draw(grad_outputs(rng, shape if reduction == "none" else (), dtype))
    output = RedzoneOutput(data.draw(with_strides(x)))
    sources = [to_device(x), to_device(y)]
    on_device = {name: to_device(value) for name, value in options.items()}
    with override_thresholds(thresholds):
        results = sw.binary_cross_entropy_with_grad(*sources, **on_device, out=output.out)
    assert results[1] is output.out
    assert_results_match(results, references.binary_cross_entropy_with_grad(x, y, **options))
    assert output.is_redzone_intact()
    assert to_byte_strings(sources) == to_byte_strings([x, y])


@pytest.mark.parametrize("sum_strategy", SUM_STRATEGIES)
def test_binary_cross_entropy_in_place_is_bitwise_identical_in_reverse_thread_order(sum_strategy, monkeypatch):
    x, y = inputs.make_logits_and_binary_targets(np.random.default_rng(1), (3, 4099), "bfloat16")
    with force_layout("shared_tile", sum_strategy):
        out_of_place = to_byte_strings(check_operation(WITH_GRAD, x, y))
        monkeypatch.setenv("SOFTWARP_SIMULATOR_ORDER", "reverse")
        logits = to_device(x)
        loss, grad = sw.binary_cross_entropy_with_grad(logits, to_device(y), out=logits)
    assert grad is logits
    assert to_byte_strings([loss, grad]) == out_of_place
