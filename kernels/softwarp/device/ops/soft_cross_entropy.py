"""Computes cross-entropy on probabilities, and its gradient.

The formulas are those of `cross_entropy.py`, with the targets q = weight * (confidence * target + eps_per_class).
"""

from typing import Any

from softwarp.device.interface import Coords, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import device
from softwarp.device.ops.exponentials import compute_exp, make_compute_log_sum, make_thread_max, rescale_terms
from softwarp.device.ops.logits import make_compute_z
from softwarp.device.ops.loss_rows import Row, add_loss_row_steps, compute_z_loss
from softwarp.device.ops.losses import make_finish_gradient, make_store_loss
from softwarp.device.primitives.functions import compute_half_difference
from softwarp.device.primitives.instructions import fma, reciprocal
from softwarp.device.primitives.types import NAN, ONE, ZERO, InputFragments, Registers
from softwarp.ops.soft_cross_entropy import SOFT_CROSS_ENTROPY, ProbabilityState
from softwarp.spec.arguments import RowCall


@device
def _rescale_state(state: ProbabilityState, maxima: ProbabilityState, row: Row) -> ProbabilityState:
    max_term, other_terms = rescale_terms(state, maxima.max, row.scale)
    has_same_max = state.max == maxima.max
    target_sum = state.max_target_sum + state.other_target_sum
    return ProbabilityState(
        max=maxima.max,
        max_term=max_term,
        other_terms=other_terms,
        max_target_sum=state.max_target_sum if has_same_max else ZERO,
        other_target_sum=state.other_target_sum if has_same_max else target_sum,
        target_difference=state.target_difference + target_sum * compute_half_difference(maxima.max, state.max),
    )


@implements(SOFT_CROSS_ENTROPY)
def soft_cross_entropy(fragment: Fragment) -> RowSteps:
    compute_dtype = fragment.real
    features = fragment.features
    items_per_thread = fragment.slots
    column_in = fragment.column_in
    has_smoothing = features.is_enabled("label_smoothing")
    has_z_loss = features.is_enabled("z_loss")
    has_weight = features.is_enabled("weight")
    zero = compute_dtype(0)
    one = compute_dtype(1)
    nan = compute_dtype(NAN)
    compute_z = make_compute_z(fragment, keeps_slope=features.is_enabled("with_grad"))
    compute_thread_max = make_thread_max(compute_dtype, items_per_thread)
    compute_log_sum = make_compute_log_sum(compute_dtype)
    finish_gradient, _ = make_finish_gradient(fragment)
    store_loss = make_store_loss(fragment)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> ProbabilityState:
        x = regs.logits
        q = regs.target
        compute_z(x, regs, row.scale)
        max_value = compute_thread_max(x)
        max_term = zero
        other_terms = zero
        max_target_sum = zero
        other_target_sum = zero
        target_difference = zero
        for i in range(items_per_thread):
            if has_smoothing:
                q[i] = fma(q[i], row.numbers.confidence, row.eps_per_class) if column_in(coords, i)[0] else zero
            if has_weight:
                q[i] *= regs.weight[i]
            if q[i] != ZERO:  # 0 times -inf counts as 0
                target_difference = fma(compute_half_difference(x[i], max_value), -q[i], target_difference)
            x[i] = compute_exp(x[i], max_value, row.scale)
            if x[i] == ONE:
                max_term += ONE
                max_target_sum += q[i]
            else:
                other_terms += x[i]
                other_target_sum += q[i]
        return ProbabilityState(max_value, max_term, other_terms, max_target_sum, other_target_sum, target_difference)

    @device
    def compute_gradient(regs: InputFragments, coords: Coords, partial: Any, total: ProbabilityState, row: Row) -> None:
        exps = regs.logits
        z_loss_grad = compute_z_loss(total.max, compute_log_sum(total), row)[1] if has_z_loss else zero
        grad_factor = row.grad_scale.early_factor
        term_scale = grad_factor * reciprocal(total.max_term + total.other_terms)
        target_sum = total.max_target_sum + total.other_target_sum
        factor = (target_sum + z_loss_grad) * term_scale * compute_exp(partial.max, total.max, row.scale)
        # A unique maximum takes its 1 - p from the other terms. Otherwise `unique_term` is NaN, and matches no item.
        unique_term = one if total.max_term == ONE and partial.max == total.max else nan
        unique_max_grad = (total.other_target_sum - total.max_target_sum * total.other_terms + z_loss_grad) * term_scale
        for i in range(items_per_thread):
            exps[i] = unique_max_grad if exps[i] == unique_term else exps[i] * factor - regs.target[i] * grad_factor
        finish_gradient(regs, row.grad_scale)

    @device
    def store_results(call: RowCall, row_index: int, total: ProbabilityState, row: Row, sums: Registers) -> None:
        log_sum = compute_log_sum(total)
        target_sum = total.max_target_sum + total.other_target_sum
        loss = target_sum * log_sum + total.target_difference * row.scale.ln if call.column_count else zero
        if has_z_loss:
            loss += compute_z_loss(total.max, log_sum, row)[0]
        store_loss(call, row_index, loss, row.label, row.mean, sums)

    steps = RowSteps(
        fold=reduce_thread_items, rescale=_rescale_state, transform=compute_gradient, write_row_outputs=store_results
    )
    return add_loss_row_steps(fragment, steps)
