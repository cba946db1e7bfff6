"""Loads targets, computes the mean's divisor and scales the gradient, for the kernels of every loss."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from softwarp.device.collectives.blocks import make_block_reduce
from softwarp.device.collectives.states import ReductionSpec
from softwarp.device.collectives.sums import make_thread_sum
from softwarp.device.interface import Fragment, RowSteps, TermSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing, make_constant, make_field_getter
from softwarp.device.primitives.addressing import get_element_address
from softwarp.device.primitives.formats import make_load_element
from softwarp.device.primitives.instructions import i64, is_in_bounds, pin_value, reciprocal, select
from softwarp.device.primitives.memory import GLOBAL
from softwarp.device.primitives.operands import make_load_number, make_load_operand, make_store_operand
from softwarp.device.primitives.types import INFINITY, NAN, ONE, ZERO, Float, FloatType, InputFragments, Registers
from softwarp.ops.losses import ADD_BLOCKS, COUNT_ROWS, IGNORED, INVALID, MAX_EARLY_SCALE, LossSum
from softwarp.spec.arguments import RowCall, TermCall
from softwarp.spec.operations import Features


class Target(NamedTuple):
    label: int  # a class index, `IGNORED` or `INVALID`; without labels, 0 or `IGNORED`
    weight: Float


class Mean(NamedTuple):
    divisor: Float
    weight_scale: Float  # multiplies every class weight, so that their sum is near 1
    inv_count: Float  # 1 / (divisor * weight_scale)


class GradScale(NamedTuple):
    """Holds the factors of a row's gradient.

    `early_factor` is folded into the row's normalizer. Extreme factors could make that infinite, and 0 times infinity
    is NaN, so they stay in `upstream` and `inv_temperature` and multiply each item afterwards.
    """

    early_factor: Float
    upstream: Float
    inv_temperature: Float


def _has_label_weights(features: Features) -> bool:
    return features.is_enabled("has_labels") and features.is_enabled("weight")


def _get_weight_dtype(fragment: Fragment) -> FloatType:
    """Return the dtype of a label's weight. A float64 weight is narrowed only after `weight_scale` is applied."""
    features = fragment.features
    return np.float64 if _has_label_weights(features) and features.get_dtype("weight") == "float64" else fragment.real


def make_load_target(fragment: Fragment) -> DeviceFunction:
    """Return a device function that loads a row's `Target`, and marks it `IGNORED` by `ignore_index` or `row_mask`."""
    features = fragment.features
    weight_dtype = _get_weight_dtype(fragment)
    one = weight_dtype(1)
    cast_column = fragment.cast_column
    load_label = make_load_operand(features, "target", i64, 0)
    load_weight = make_load_operand(features, "weight", weight_dtype, one)
    load_mask = make_load_operand(features, "row_mask", i64, 1)

    @device
    def load_labeled_target(call: RowCall, row_index: int, in_bounds: bool) -> Target:
        label = load_label(call, row_index, in_bounds)
        is_counted = in_bounds & (label != call.numbers.ignore_index)
        is_valid = is_counted & is_in_bounds(label, call.numbers.classes)
        weight = load_weight(call, label, is_valid)
        return Target(label=cast_column(label if is_valid else INVALID if is_counted else IGNORED), weight=weight)

    @device
    def load_int8_target(call: RowCall, row_index: int, in_bounds: bool) -> Target:
        label = cast_column(load_label(call, row_index, in_bounds))
        return Target(label=label, weight=load_weight(call, label, label >= 0))

    @device
    def load_masked_target(call: RowCall, row_index: int, in_bounds: bool) -> Target:
        is_counted = in_bounds & (load_mask(call, row_index, in_bounds) != 0)
        return Target(label=cast_column(0 if is_counted else IGNORED), weight=one)

    if features.is_enabled("reads_int8_labels"):
        return load_int8_target
    return load_labeled_target if features.is_enabled("has_labels") else load_masked_target


def make_get_label_column(fragment: Fragment) -> DeviceFunction:
    """Return a device function that gets the column of a row's label, which is out of bounds if no column holds it."""
    if fragment.features.is_enabled("sharded"):
        return device(lambda row: row.label - row.numbers.first_class)
    return make_field_getter("label")


_is_ignored = device(lambda row: row.label == IGNORED)


def skip_ignored_rows(fragment: Fragment, steps: RowSteps) -> RowSteps:
    """Return `steps` extended to skip the loads of an ignored row and zero its gradient. It reads `row.label`."""
    features = fragment.features
    if not features.is_enabled("has_labels") and not features.is_enabled("row_mask"):
        return steps
    steps = steps._replace(is_zero_row=_is_ignored)
    if features.is_enabled("reads_int8_labels"):  # `load_label` could run before the launch that writes the labels ends
        return steps
    has_labels = features.is_enabled("has_labels")
    load_label = make_load_operand(features, "target" if has_labels else "row_mask", i64, 0)
    return steps._replace(
        load_label=device(lambda call, row_index: load_label(call, row_index, True)),
        is_row_needed=device(lambda call, label: label != (call.numbers.ignore_index if has_labels else 0)),
    )


@implements(COUNT_ROWS)
def count_rows(fragment: Fragment) -> TermSteps:
    """Return steps that sum the weights of the rows that are not ignored."""
    store_int8_label = make_store_operand(fragment.features, "int8_labels")
    zero = fragment.real(0)

    @device
    def count_row(call: TermCall, row_index: int, in_bounds: bool, target: Target) -> Float:
        if in_bounds:
            store_int8_label(call, row_index, target.label)
        return target.weight if target.label >= 0 else zero

    return TermSteps(load_term=make_load_target(fragment), process_term=count_row)


@implements(ADD_BLOCKS)
def add_blocks(fragment: Fragment) -> TermSteps:
    """Return steps that add the per-block `LossSum` values of a previous launch."""
    dtype = np.dtype(fragment.features.get_dtype("sums"))
    load_element = make_load_element(dtype.name, GLOBAL, fragment.real)
    zero = fragment.real(0)

    def make_load_field(byte_offset: int) -> DeviceFunction:
        @device
        def load_field(call: TermCall, block_index: int, in_bounds: bool) -> Float:
            if not in_bounds:
                return zero
            return load_element(get_element_address(call.operands.sums, block_index) + byte_offset)

        return load_field

    return TermSteps(
        load_term=make_load_field(0),
        load_count=make_load_field(dtype.itemsize) if fragment.features.is_enabled("count_in_sum") else None,
    )


def _make_compute_divisor(fragment: Fragment) -> DeviceFunction | None:
    """Return a device function that computes the mean's divisor, or None if there is none. All threads must call it."""
    compute_dtype = fragment.real
    features = fragment.features
    if features.is_enabled("divisor"):
        load_divisor = make_load_number(features, "divisor", compute_dtype)
        return device(lambda call: load_divisor(call, 0))
    if features.is_enabled("divide_by_size"):
        return device(lambda call: compute_dtype(call.row_count if call.column_count else 0))
    if features.is_enabled("count_in_sum"):  # a provisional divisor prevents overflow; the final sum corrects it
        return device(lambda call: compute_dtype(call.row_count))
    if not features.is_enabled("count_in_block"):
        return None
    threads_per_block = fragment.threads_per_block
    count_steps = count_rows(fragment)
    sum_thread_rows = make_thread_sum(compute_dtype, count_steps.load_term, 4, count_steps.process_term)
    reduction_spec = ReductionSpec.from_state(LossSum, Features(), compute_dtype)
    reduce_block = make_block_reduce(reduction_spec, threads_per_block, threads_per_block)

    @device
    def count_in_block(call: RowCall) -> Float:
        local_count = sum_thread_rows(call, i64(cuda.threadIdx.x), threads_per_block, call.row_count)
        return reduce_block(LossSum(local_count, local_count), None).loss

    return count_in_block


def make_prepare_mean(fragment: Fragment) -> DeviceFunction:
    """Return the `prepare_block` step of a loss, which computes its `Mean`."""
    compute_dtype = fragment.real
    one = compute_dtype(1)
    nan = compute_dtype(NAN)
    has_weight = _has_label_weights(fragment.features)
    compute_divisor = _make_compute_divisor(fragment._replace(real=np.float64) if has_weight else fragment)
    if compute_divisor is None:
        return make_constant(Mean(divisor=one, weight_scale=one, inv_count=one))
    weight_dtype = _get_weight_dtype(fragment)
    min_count = weight_dtype(4) * np.finfo(weight_dtype).smallest_normal  # `reciprocal` flushes subnormals to 0
    max_count = ONE / min_count

    @device
    def prepare_mean(call: RowCall) -> Mean:
        count = compute_divisor(call)
        return Mean(divisor=count, weight_scale=one, inv_count=reciprocal(count) if count != 0 else nan)

    @device
    def prepare_weighted_mean(call: RowCall) -> Mean:
        """Normalize the sum of the class weights, which is a float64 because it may exceed the range of float32."""
        count = compute_divisor(call)
        weight_scale = reciprocal(min(max(abs(weight_dtype(count)), min_count), max_count))
        scaled_count = compute_dtype(count * weight_scale)
        inv_count = reciprocal(scaled_count) if ZERO < abs(scaled_count) < INFINITY else nan
        return Mean(divisor=count, weight_scale=weight_scale, inv_count=inv_count)

    return prepare_weighted_mean if has_weight else prepare_mean


def _may_scale_late(features: Features) -> bool:
    """Return whether a row's gradient factor could be extreme, as far as the host can determine."""
    return any(map(features.is_enabled, ("extreme_scale", "temperature", "grad_output", "weight")))


def make_load_grad_scale(fragment: Fragment) -> DeviceFunction:
    """Return a device function that computes the `GradScale` of a row."""
    one = fragment.real(1)
    may_scale_late = _may_scale_late(fragment.features)
    min_scale = fragment.real(1 / MAX_EARLY_SCALE)
    # A class weight may be close to overflow, so with weights only a factor of at most 1 is applied early.
    max_scale = fragment.real(1 if fragment.features.is_enabled("weight") else MAX_EARLY_SCALE)
    load_grad_output = make_load_number(fragment.features, "grad_output", fragment.real)

    @device
    def load_grad_scale(call: RowCall, row_index: int, mean: Mean, inv_temperature: Float) -> GradScale:
        if not may_scale_late:
            return GradScale(early_factor=call.numbers.grad_scale * mean.inv_count, upstream=one, inv_temperature=one)
        upstream = load_grad_output(call, row_index)
        scale = upstream * inv_temperature
        is_early = (upstream == ZERO) | ((abs(scale) >= min_scale) & (abs(scale) <= max_scale))
        return GradScale(
            early_factor=select(is_early, scale, one) * mean.inv_count,
            upstream=select(is_early, one, upstream),
            inv_temperature=select(is_early, one, inv_temperature),
        )

    return load_grad_scale


def make_finish_gradient(fragment: Fragment, always_scales_late: bool = False) -> tuple[DeviceFunction, DeviceFunction]:
    """Return two device functions that apply the softcap's slope and the remaining factors of a `GradScale`.

    The first updates the gradient in `regs[0]`, and the second returns the updated gradient of the label.
    """
    items_per_thread = fragment.slots
    applies_slope = fragment.features.is_enabled("softcap") and not fragment.features.is_enabled("fused_slope")
    may_scale_late = always_scales_late or _may_scale_late(fragment.features)
    exchange_item = fragment.make_exchange_item(writes=False)
    one = fragment.real(1)

    @device
    def finish_gradient(regs: InputFragments, grad_scale: GradScale) -> None:
        grad = regs[0]
        if applies_slope:
            for i in range(items_per_thread):
                grad[i] *= regs.slope[i]
        if always_scales_late or (may_scale_late and (grad_scale.upstream != ONE or grad_scale.inv_temperature != ONE)):
            upstream = grad_scale.upstream if always_scales_late else pin_value(grad_scale.upstream)
            for i in range(items_per_thread):
                grad[i] = grad[i] * upstream * grad_scale.inv_temperature

    @device
    def finish_label_grad(value: Float, item_index: int, regs: InputFragments, grad_scale: GradScale) -> Float:
        value *= exchange_item(regs.slope, item_index, one) if applies_slope else one
        return value * grad_scale.upstream * grad_scale.inv_temperature if may_scale_late else value

    return finish_gradient if applies_slope or may_scale_late else do_nothing, finish_label_grad


def make_store_loss(fragment: Fragment) -> DeviceFunction:
    """Return a device function that stores a row's loss and adds it to the thread's `sums`."""
    store_row_loss = make_store_operand(fragment.features, "loss")
    store_count = make_store_operand(fragment.features, "count")
    zero = fragment.real(0)

    @device
    def store_loss(call: RowCall, row_index: int, loss: Float, label: int, mean: Mean, sums: Registers) -> None:
        is_counted = label != IGNORED
        loss = loss if is_counted else zero
        store_row_loss(call, row_index, loss)
        if row_index == 0:
            store_count(call, 0, mean.divisor)
        sums[0] += loss * mean.inv_count  # divided before it is added, so that the sum cannot overflow
        sums[1] += ONE if is_counted else zero

    return store_loss
