"""Computes cross-entropy on labels, and its gradient.

With the targets q = weight * (confidence * onehot(label) + eps_per_class), d = max(z) - z and p = exp(-d) / sum_exp:

    loss = sum(q) * log(sum_exp) + sum(q * d) + z_loss * logsumexp(z)^2
    gradient = (sum(q) + 2 * z_loss * logsumexp(z)) * p - q

No term of the loss is negative, so there is no cancellation.
"""

import numpy as np

from softwarp.device.interface import Coords, Fragment, Patch, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.ops.argmax import make_find_argmax
from softwarp.device.ops.exponentials import (
    compute_exp,
    compute_logsumexp,
    make_compute_entropy,
    make_reduce_entropy,
    make_thread_max,
    rescale_entropy_state,
)
from softwarp.device.ops.logits import SOFTCAP_GROUP_SIZE, make_compute_z, make_softcap_functions
from softwarp.device.ops.loss_rows import Row, add_loss_row_steps, compute_z_loss
from softwarp.device.ops.losses import make_finish_gradient, make_get_label_column, make_store_loss
from softwarp.device.primitives.functions import LOG1P, compute_half_difference
from softwarp.device.primitives.instructions import fma, i32, maximum, pin_value, reciprocal
from softwarp.device.primitives.operands import make_store_operand
from softwarp.device.primitives.types import NAN, ONE, ZERO, Float, InputFragments, Registers
from softwarp.ops.cross_entropy import CROSS_ENTROPY, LabelState
from softwarp.ops.losses import IGNORED
from softwarp.spec.arguments import RowCall
from softwarp.spec.integers import ceil_div
from softwarp.spec.states import NO_INDEX


def _make_smoothing_sums(fragment: Fragment) -> DeviceFunction:
    """Return a device function that computes one thread's `smoothing_sum` and `smoothing_difference`."""
    items_per_thread = fragment.slots
    column_in = fragment.column_in
    compute_dtype = fragment.real
    zero = compute_dtype(0)
    if not fragment.features.is_enabled("label_smoothing"):
        return device(lambda regs, coords, max_value, row: (zero, zero))
    has_weight = fragment.features.is_enabled("column_weight")
    scales_weights = has_weight and not fragment.features.is_enabled("sharded")

    @device
    def compute_smoothing_sums(regs: InputFragments, coords: Coords, max_value: Float, row: Row) -> tuple[Float, Float]:
        eps = row.eps_per_class
        weight_sum = zero
        difference_sum = zero
        for i in range(items_per_thread):
            if scales_weights:
                regs.column_weight[i] *= compute_dtype(row.mean.weight_scale)
            weight = regs.column_weight[i] if has_weight else ONE if column_in(coords, i)[0] else ZERO
            if weight != ZERO:  # 0 times -inf counts as 0
                difference_sum = fma(compute_half_difference(regs.logits[i], max_value), weight * -eps, difference_sum)
            weight_sum += weight
        return weight_sum * eps, difference_sum

    return compute_smoothing_sums


def _make_store_statistics(fragment: Fragment) -> DeviceFunction:
    features = fragment.features
    zero = fragment.real(0)
    nan = fragment.real(NAN)
    compute_entropy = make_compute_entropy(fragment.real)
    store_log_prob = make_store_operand(features, "log_prob")
    store_entropy = make_store_operand(features, "entropy")
    store_logsumexp = make_store_operand(features, "logsumexp")
    store_argmax = make_store_operand(features, "argmax")

    @device
    def store_statistics(call: RowCall, row_index: int, total: LabelState, log_sum: Float, row: Row) -> None:
        log_prob = nan
        if row.label >= 0:
            log_prob = compute_half_difference(total.target_logit, total.max) * row.scale.ln - log_sum
        is_counted = row.label != IGNORED
        store_log_prob(call, row_index, log_prob if is_counted else zero)
        store_entropy(call, row_index, compute_entropy(total) if is_counted else zero)
        store_logsumexp(call, row_index, compute_logsumexp(total.max, log_sum, row.scale) if is_counted else zero)
        store_argmax(call, row_index, -1 if not is_counted else total.argmax if total.argmax < NO_INDEX else 0)

    return store_statistics if features.is_enabled("return_stats") else do_nothing


def _make_fused_slope_reduce(fragment: Fragment) -> DeviceFunction:
    """Return a `fold` step that multiplies each exponential by the softcap's slope immediately.

    It applies when the gradient is p times a factor. The slopes then need no registers during the reduction, so a
    thread holds twice as many logits. The softcap is monotonic, so the maximum is computed before it is applied.
    """
    items_per_thread = fragment.slots
    find_item_index = fragment.find_item_index
    group_count = ceil_div(items_per_thread, SOFTCAP_GROUP_SIZE)
    zero = fragment.real(0)
    negative_infinity = fragment.real(-np.inf)
    get_label_column = make_get_label_column(fragment)
    compute_thread_max = make_thread_max(fragment.real, items_per_thread)
    exchange_item = fragment.make_exchange_item(writes=True)
    cap_logit, cap_group = make_softcap_functions(fragment.real, items_per_thread)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> LabelState:
        x = regs.logits
        max_value, _ = cap_logit(pin_value(compute_thread_max(x)), row.scale)
        item_index = find_item_index(coords, get_label_column(row))
        target_logit = exchange_item(x, item_index, negative_infinity)
        target_slope = zero
        if item_index >= 0:
            target_logit, target_slope = cap_logit(target_logit, row.scale)
        other_terms = zero
        for group in range(group_count):
            cap_group(x, regs.slope, group * SOFTCAP_GROUP_SIZE, row.scale)
            for k in range(SOFTCAP_GROUP_SIZE):
                i = group * SOFTCAP_GROUP_SIZE + k
                if i < items_per_thread:
                    term = compute_exp(x[i], max_value, row.scale)
                    other_terms += term
                    x[i] = term * regs.slope[i]
        return LabelState(
            max=max_value,
            other_terms=other_terms,
            target_logit=target_logit,
            smoothing_sum=zero,
            smoothing_difference=zero,
            max_term=zero,
            moment=zero,
            argmax=i32(0),
            max_logit=zero,
            target_slope=target_slope,
        )

    return reduce_thread_items


@implements(CROSS_ENTROPY)
def cross_entropy(fragment: Fragment) -> RowSteps:
    """Return the steps of cross-entropy. The label's term is kept separate, so 1 - p is accurate when p is near 1."""
    compute_dtype = fragment.real
    features = fragment.features
    items_per_thread = fragment.slots
    is_single_thread = fragment.is_single_thread
    find_item_index = fragment.find_item_index
    get_label_column = make_get_label_column(fragment)
    has_smoothing = features.is_enabled("label_smoothing")
    has_z_loss = features.is_enabled("z_loss")
    has_weight = features.is_enabled("weight")
    has_weighted_smoothing = features.is_enabled("column_weight")
    # Shards exchange their states before the mean's divisor is known, so their column weights are scaled afterwards.
    defers_weight_scale = has_weighted_smoothing and features.is_enabled("sharded")
    has_stats = features.is_enabled("return_stats")
    has_capped_stats = features.is_enabled("capped_stats")
    has_fused_slope = features.is_enabled("fused_slope")
    zero = compute_dtype(0)
    negative_infinity = compute_dtype(-np.inf)
    min_finite = np.finfo(compute_dtype).min
    log1p = LOG1P[compute_dtype]
    compute_z = make_compute_z(fragment, keeps_slope=features.is_enabled("with_grad"))
    compute_thread_max = make_thread_max(compute_dtype, items_per_thread)
    find_argmax = make_find_argmax(fragment)
    reduce_entropy = make_reduce_entropy(compute_dtype, items_per_thread)
    compute_smoothing_sums = _make_smoothing_sums(fragment)
    exchange_item = fragment.make_exchange_item(writes=not has_stats)
    finish_gradient, finish_label_grad = make_finish_gradient(fragment)
    store_loss = make_store_loss(fragment)
    store_statistics = _make_store_statistics(fragment)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> LabelState:
        x = regs.logits
        argmax = i32(0)
        max_logit = zero
        if has_stats:
            max_logit = compute_thread_max(x)
            argmax = i32(min(find_argmax(x, max_logit, coords) + row.numbers.first_class, NO_INDEX))
        compute_z(x, regs, row.scale)
        # Computing the maximum after the label's item is replaced would keep two copies of x in registers.
        max_value = pin_value(compute_thread_max(x))
        smoothing_sum, smoothing_difference = compute_smoothing_sums(regs, coords, max_value, row)
        target_logit = exchange_item(x, find_item_index(coords, get_label_column(row)), negative_infinity)
        max_term = zero
        other_terms = -zero  # the compiler removes an addition of -0, but not of +0
        moment = zero
        if has_stats:
            _, max_term, other_terms, moment = reduce_entropy(x, max_value, x, row.scale)
        else:
            for i in range(items_per_thread):
                x[i] = compute_exp(x[i], max_value, row.scale)
                other_terms += x[i]
        return LabelState(
            max=max_value,
            other_terms=other_terms,
            target_logit=target_logit,
            smoothing_sum=smoothing_sum,
            smoothing_difference=smoothing_difference,
            max_term=max_term,
            moment=moment,
            argmax=argmax,
            max_logit=max_logit,
            target_slope=zero,
        )

    @device
    def rescale_state(state: LabelState, maxima: LabelState, row: Row) -> LabelState:
        max_term = state.max_term
        other_terms = state.other_terms * compute_exp(state.max, maxima.max, row.scale)
        moment = state.moment
        argmax = state.argmax
        if has_stats:
            _, max_term, other_terms, moment = rescale_entropy_state(state, maxima, row.scale)
            local_max = state.max_logit if has_capped_stats else state.max
            row_max = maxima.max_logit if has_capped_stats else maxima.max
            is_below_max = local_max == local_max and local_max != row_max  # a NaN counts as the maximum
            argmax = i32(NO_INDEX) if is_below_max else argmax
        max_shift = compute_half_difference(maxima.max, state.max)
        return LabelState(
            max=maxima.max,
            other_terms=other_terms,
            target_logit=state.target_logit,
            smoothing_sum=state.smoothing_sum,
            smoothing_difference=state.smoothing_difference + state.smoothing_sum * max_shift,
            max_term=max_term,
            moment=moment,
            argmax=argmax,
            max_logit=maxima.max_logit,
            target_slope=state.target_slope,
        )

    @device
    def compute_log_sum(total: LabelState, row: Row) -> Float:
        separate_term = total.max_term if has_stats else compute_exp(total.target_logit, total.max, row.scale)
        return log1p(total.other_terms + (separate_term - ONE))

    @device
    def apply_weight_scale(value: Float, row: Row) -> Float:
        return value * compute_dtype(row.mean.weight_scale) if defers_weight_scale else value

    @device
    def compute_target_sum(total: LabelState, row: Row) -> Float:
        if not has_weighted_smoothing:
            return row.weight
        return row.weight * row.numbers.confidence + apply_weight_scale(total.smoothing_sum, row)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: LabelState, total: LabelState, row: Row
    ) -> Patch:
        exps = regs.logits
        label_term = compute_exp(total.target_logit, total.max, row.scale)
        other_sum = (total.max_term - label_term) + total.other_terms if has_stats else total.other_terms
        term_scale = row.grad_scale.early_factor * reciprocal(other_sum + label_term)
        factor = term_scale * compute_target_sum(total, row)
        label_grad = -other_sum * factor
        offset = zero
        if has_smoothing:  # sum(q) * p - q equals (sum(q) - q) * p - q * (1 - p), whose two terms have no cancellation
            label_eps = row.eps_per_class * row.weight
            eps_sum = row.numbers.label_smoothing
            if has_weighted_smoothing:
                eps_sum = apply_weight_scale(total.smoothing_sum, row)
            other_eps = eps_sum - label_eps
            label_q = row.weight * row.numbers.confidence + label_eps
            label_grad = term_scale * (other_eps * label_term - label_q * other_sum)
            offset = apply_weight_scale(row.grad_scale.early_factor * row.eps_per_class, row)
        if has_z_loss:
            z_loss_grad = compute_z_loss(total.max, compute_log_sum(total, row), row)[1] * row.weight * term_scale
            label_grad += z_loss_grad * label_term
            factor += z_loss_grad
        if not is_single_thread:
            factor *= compute_exp(partial.max, total.max, row.scale)
        for i in range(items_per_thread):
            exps[i] = exps[i] * factor - (offset * regs.column_weight[i] if has_weighted_smoothing else offset)
        finish_gradient(regs, row.grad_scale)
        if has_fused_slope:
            label_grad *= partial.target_slope
        item_index = find_item_index(coords, get_label_column(row))
        return Patch(item_index, get_label_column(row), finish_label_grad(label_grad, item_index, regs, row.grad_scale))

    @device
    def store_results(call: RowCall, row_index: int, total: LabelState, row: Row, sums: Registers) -> None:
        log_sum = compute_log_sum(total, row)
        target_difference = -compute_half_difference(total.target_logit, total.max)
        if has_smoothing:  # clamp the infinite difference of a masked label, since `confidence` may be 0
            target_difference = row.numbers.confidence * -maximum(-target_difference, min_finite)
        target_difference = zero if has_weight and row.weight == ZERO else target_difference * row.weight
        if has_smoothing:
            target_difference += apply_weight_scale(total.smoothing_difference, row)
        loss = target_difference * row.scale.ln + compute_target_sum(total, row) * log_sum
        if has_z_loss:
            loss += compute_z_loss(total.max, log_sum, row)[0] * row.weight
        store_loss(call, row_index, loss, row.label, row.mean, sums)
        store_statistics(call, row_index, total, log_sum, row)

    steps = RowSteps(
        fold=_make_fused_slope_reduce(fragment) if has_fused_slope else reduce_thread_items,
        rescale=rescale_state,
        transform=compute_gradient,
        returns_patch=True,
        write_row_outputs=store_results,
    )
    return add_loss_row_steps(fragment, steps)
