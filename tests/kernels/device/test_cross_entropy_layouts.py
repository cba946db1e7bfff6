"""These tests check the results and memory writes of cross-entropy, for any geometry and any options."""

from math import prod

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.planning.thresholds import override_thresholds
from softwarp_harness import references
from softwarp_harness.cases import inputs
from strategies import (
    axes,
    dtypes,
    factors,
    fewer_examples,
    generators,
    grad_outputs,
    integer_dtypes,
    limit_block_count,
    loss_threshold_sets,
    reductions,
    shapes,
    temperatures,
    with_strides,
)
from support import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    SUM_STRATEGIES,
    RedzoneOutput,
    assert_results_match,
    check_operation,
    force_layout,
    limit_compiled_cases,
    select_combinations,
    to_byte_strings,
    to_device,
)

pytestmark = pytest.mark.gpu


@st.composite
def draw_call(draw, with_grad):
    """Draw logits, a target, keyword arguments and planner thresholds."""
    rng, shape, dtype = draw(generators), draw(shapes(max_length=1000)), draw(dtypes)
    axis = draw(axes(len(shape)))
    row_shape = np.zeros(shape).sum(axis).shape
    class_count = prod(shape) // prod(row_shape)
    options = {
        "axis": axis,
        "weight": draw(st.none() | factors(rng, (class_count,), max_value=3)),
        "reduction": draw(reductions),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 0.0, 1])),
        "z_loss": draw(st.sampled_from([0.0, 1e-4, 0.0, 0.5])),
        "softcap": draw(st.sampled_from([None, 30.0, None, 2])),
        "temperature": draw(temperatures),
    }
    if row_shape != shape and draw(st.sampled_from([True, True, False])):
        limits = np.iinfo(draw(integer_dtypes))
        ignore_index = options["ignore_index"] = draw(st.sampled_from([-100 if limits.min else 100, 0, 127]))
        labels = np.where(
            rng.random(row_shape) < 0.2, ignore_index, rng.integers(min(class_count, limits.max + 1), size=row_shape)
        )
        target, valid_labels = draw(with_strides(labels.astype(limits.dtype))), labels[labels != ignore_index]
        # The gradient of a mean is unspecified if the weights of all valid labels are 0.
        assume(options["weight"] is None or not valid_labels.size or options["weight"][valid_labels].any())
    else:
        target = draw(factors(rng, shape))
    if with_grad:
        options["grad_output"] = draw(grad_outputs(rng, row_shape if options["reduction"] == "none" else (), dtype))
    thresholds = limit_block_count(draw(loss_threshold_sets), shape, axis)
    return draw(with_strides(*inputs.make_logits(rng, shape, dtype))), target, options, thresholds


@fewer_examples
@given(draw_call(with_grad=False))
def test_cross_entropy_with_any_geometry_and_options_matches_reference(call):
    x, target, options, thresholds = call
    with override_thresholds(thresholds):
        check_operation("cross_entropy", x, target, **options)


@fewer_examples
@given(st.data(), draw_call(with_grad=True))
def test_cross_entropy_with_grad_with_any_geometry_writes_only_out(data, call):
    x, target, options, thresholds = call
    redzone, device_inputs = RedzoneOutput(data.draw(with_strides(x))), [to_device(x), to_device(target)]
    device_options = {name: to_device(value) for name, value in options.items()}
    with override_thresholds(thresholds):
        returned = sw.cross_entropy_with_grad(*device_inputs, **device_options, out=redzone.out)

    assert returned[1] is redzone.out
    assert_results_match(returned, references.cross_entropy_with_grad(x, target, **options))
    assert redzone.is_redzone_intact()
    assert to_byte_strings(device_inputs) == to_byte_strings([x, target])


@pytest.mark.parametrize(("layout", "dtype", "sum_strategy"), select_combinations(LAYOUTS, FLOATS, SUM_STRATEGIES))
def test_cross_entropy_with_grad_in_place_is_bitwise_equal_in_any_thread_order(
    layout, dtype, sum_strategy, monkeypatch
):
    """Labels at the ends and middle of a row expose a store that precedes another thread's load of their logit."""
    with force_layout(layout, sum_strategy) as (width, with_layout_order):
        x = with_layout_order(*inputs.make_logits(np.random.default_rng(3), (5, width), dtype))
        labels = np.array([0, -100, width // 2, 1, width - 1])
        expected_bytes = to_byte_strings(check_operation("cross_entropy_with_grad", x, labels))
        for order in ("forward", "reverse"):
            monkeypatch.setenv("SOFTWARP_SIMULATOR_ORDER", order)
            logits = to_device(x)
            loss, grad = sw.cross_entropy_with_grad(logits, to_device(labels), out=logits)
            assert grad is logits
            assert to_byte_strings([loss, grad]) == expected_bytes


@pytest.mark.parametrize(("shape", "axis"), [((3, 7, 50), -1), ((2, 21, 8, 24), 1), ((2, 3, 7, 7), 1)])
def test_cross_entropy_with_grad_on_sequences_and_images_matches_reference(shape, axis):
    rng = np.random.default_rng(4)
    labels = rng.integers(shape[axis], size=np.delete(shape, axis))
    labels[..., -2:] = -100
    check_operation("cross_entropy_with_grad", *inputs.make_logits(rng, shape, "bfloat16"), labels, axis)


@pytest.mark.parametrize("dtype", limit_compiled_cases(np.s_[-2:], INTEGERS))
def test_cross_entropy_compares_labels_with_ignore_index_as_int64(dtype):
    """In 8 bits, 156 and -100 have the same bit pattern. The labels have a stride of -2 elements."""
    labels = np.array([127, 0, 156 if dtype.startswith("u") else -100, 0, 5], dtype)[::-2]
    x = inputs.make_logits(np.random.default_rng(5), (3, 200), "float32")[0]
    losses = check_operation("cross_entropy", x, labels, reduction="none")
    assert (losses[1] > 0) == dtype.startswith("u")
