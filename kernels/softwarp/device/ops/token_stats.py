"""Computes the gradient of the statistics of a row.

With p = softmax(z) and H its entropy, the gradient with respect to z is:

    p * (grad_logsumexp - grad_entropy * (log(p) + H)) + grad_log_prob * (onehot(label) - p)
"""

from typing import NamedTuple

import numpy as np

from softwarp.device.interface import Coords, Fragment, Patch, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import make_constant
from softwarp.device.ops.exponentials import (
    compute_exp,
    compute_exponent,
    make_reduce_entropy,
    make_thread_max,
    rescale_entropy_state,
)
from softwarp.device.ops.logits import Scale, has_mask, make_compute_z, make_load_scale
from softwarp.device.ops.losses import (
    GradScale,
    make_finish_gradient,
    make_get_label_column,
    make_load_target,
    skip_ignored_rows,
)
from softwarp.device.primitives.instructions import exp2, fma, reciprocal
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.operands import make_load_number
from softwarp.device.primitives.types import NAN, ZERO, Float, InputFragments
from softwarp.ops.token_stats import STATISTICS_BACKWARD, TOKEN_STATS_BACKWARD, StatisticsState
from softwarp.spec.arguments import Record, RowCall


class Row(NamedTuple):
    numbers: Record
    scale: Scale
    label: int  # see `Target.label`
    grad_log_prob: Float  # NaN if the label is out of range
    grad_entropy: Float
    grad_logsumexp: Float


def _make_load_row(fragment: Fragment) -> DeviceFunction:
    features = fragment.features
    zero = fragment.real(0)
    nan = fragment.real(NAN)
    load_scale = make_load_scale(fragment)
    load_target = make_load_target(fragment)

    def make_load_upstream(name: str) -> DeviceFunction:
        return make_load_number(features, name, fragment.real) if features.is_enabled(name) else make_constant(zero)

    load_grad_log_prob = make_load_upstream("grad_log_prob")
    load_grad_entropy = make_load_upstream("grad_entropy")
    load_grad_logsumexp = make_load_upstream("grad_logsumexp")
    has_log_prob = features.is_enabled("grad_log_prob")

    @device
    def load_row(call: RowCall, common: None, row_index: int) -> Row:
        target = load_target(call, row_index, True)
        grad_log_prob = load_grad_log_prob(call, row_index)
        return Row(
            numbers=call.numbers,
            scale=load_scale(call, common, row_index),
            label=target.label,
            grad_log_prob=grad_log_prob if not has_log_prob or target.label >= 0 else nan,
            grad_entropy=load_grad_entropy(call, row_index),
            grad_logsumexp=load_grad_logsumexp(call, row_index),
        )

    return load_row


@device
def _rescale_state(state: StatisticsState, maxima: StatisticsState, row: Row) -> StatisticsState:
    moments = rescale_entropy_state(state, maxima, row.scale)
    return StatisticsState(moments.max, moments.other_terms, state.target_logit, moments.max_term, moments.moment)


@implements(STATISTICS_BACKWARD)
@implements(TOKEN_STATS_BACKWARD)
def statistics_backward(fragment: Fragment) -> RowSteps:
    compute_dtype = fragment.real
    items_per_thread = fragment.slots
    find_item_index = fragment.find_item_index
    get_label_column = make_get_label_column(fragment)
    has_log_prob = fragment.features.is_enabled("grad_log_prob")
    has_entropy = fragment.features.is_enabled("grad_entropy")
    allows_empty_rows = has_mask(fragment)
    zero = compute_dtype(0)
    one = compute_dtype(1)
    ln2 = compute_dtype(np.log(2))
    compute_z = make_compute_z(fragment, keeps_slope=True)
    compute_thread_max = make_thread_max(compute_dtype, items_per_thread)
    reduce_entropy = make_reduce_entropy(compute_dtype, items_per_thread)
    allocate_registers = make_allocate_registers(zero, items_per_thread)
    exchange_item = fragment.make_exchange_item(writes=False)
    finish_gradient, finish_label_grad = make_finish_gradient(fragment, always_scales_late=True)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> StatisticsState:
        z = regs[0]
        compute_z(z, regs, row.scale)
        target_logit = exchange_item(z, find_item_index(coords, get_label_column(row)), zero) if has_log_prob else zero
        # The entropy's gradient reads z again. The other gradients need only the exponentials, which overwrite z.
        moments = reduce_entropy(z, compute_thread_max(z), allocate_registers() if has_entropy else z, row.scale)
        return StatisticsState(moments.max, moments.other_terms, target_logit, moments.max_term, moments.moment)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: StatisticsState, total: StatisticsState, row: Row
    ) -> Patch:
        items = regs[0]
        is_empty = allows_empty_rows and total.max_term == ZERO
        inv_sum = zero if is_empty else reciprocal(total.max_term + total.other_terms)
        factor = (row.grad_logsumexp - row.grad_log_prob) * inv_sum
        entropy_factor = -row.grad_entropy * ln2 * inv_sum
        mean_exponent = total.moment * inv_sum  # log(p) + H equals (exponent - mean_exponent) * ln2
        if has_entropy:
            for i in range(items_per_thread):
                exponent = compute_exponent(items[i], total.max, row.scale)
                items[i] = exp2(exponent) * fma(exponent - mean_exponent, entropy_factor, factor)
        else:
            factor *= compute_exp(partial.max, total.max, row.scale)
            for i in range(items_per_thread):
                items[i] *= factor
        grad_scale = GradScale(early_factor=one, upstream=one, inv_temperature=row.scale.inv_temperature)
        finish_gradient(regs, grad_scale)

        # The label's 1 - p is the sum of the other p.
        label_exponent = compute_exponent(total.target_logit, total.max, row.scale)
        label_term = exp2(label_exponent)
        other_sum = (total.max_term - label_term) + total.other_terms
        label_grad = (row.grad_log_prob * other_sum + row.grad_logsumexp * label_term) * inv_sum
        if has_entropy:
            label_grad += label_term * (label_exponent - mean_exponent) * entropy_factor
        item_index = find_item_index(coords, get_label_column(row))
        return Patch(item_index, get_label_column(row), finish_label_grad(label_grad, item_index, regs, grad_scale))

    steps = RowSteps(
        fetch=_make_load_row(fragment),
        fold=reduce_thread_items,
        rescale=_rescale_state,
        transform=compute_gradient,
        returns_patch=has_log_prob,
    )
    return skip_ignored_rows(fragment, steps)
