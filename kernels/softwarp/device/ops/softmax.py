"""Computes softmax, log-softmax, logsumexp and entropy, and the backward functions."""

from functools import cache, partial

import numpy as np

from softwarp.device.interface import Coords, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.ops.exponentials import (
    compute_exp,
    compute_exponent,
    compute_logsumexp,
    make_compute_entropy,
    make_compute_log_sum,
    make_thread_max,
    rescale_entropy_state,
    rescale_log_sum_state,
)
from softwarp.device.ops.logits import Scale, has_mask, make_compute_z, make_load_scale
from softwarp.device.primitives.functions import compute_half_difference
from softwarp.device.primitives.instructions import exp2, maximum, pin_value, reciprocal, select
from softwarp.device.primitives.operands import make_store_operand
from softwarp.device.primitives.types import INFINITY, ONE, ZERO, Float, FloatType, InputFragments, Registers
from softwarp.ops import softmax as ops
from softwarp.ops.softmax import EntropyState, GradSums, LogSumState, SumExp
from softwarp.spec.arguments import RowCall
from softwarp.spec.hardware import WARP_SIZE

_DOMINANT_PROBABILITY = np.float32(ops.DOMINANT_PROBABILITY)


@device
def _rescale_sum_exp(state: SumExp, maxima: SumExp, scale: Scale) -> SumExp:
    return SumExp(max=maxima.max, sum_exp=state.sum_exp * compute_exp(state.max, maxima.max, scale))


@implements(ops.SOFTMAX)
def softmax(fragment: Fragment) -> RowSteps:
    """Return the steps that compute exp(z - max) / sum(exp(z - max))."""
    items_per_thread = fragment.slots
    is_single_thread = fragment.is_single_thread
    allows_empty_rows = has_mask(fragment)
    zero = fragment.real(0)
    compute_z = make_compute_z(fragment)
    compute_thread_max = make_thread_max(fragment.real, items_per_thread)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> SumExp:
        x = regs.x
        compute_z(x, regs, scale)
        max_value = compute_thread_max(x)
        sum_exp = zero
        for i in range(items_per_thread):
            x[i] = compute_exp(x[i], max_value, scale)
            sum_exp += x[i]
        return SumExp(max=max_value, sum_exp=sum_exp)

    @device
    def compute_probabilities(
        regs: InputFragments, coords: Coords, partial: SumExp, total: SumExp, scale: Scale
    ) -> None:
        factor = zero if allows_empty_rows and total.sum_exp == ZERO else reciprocal(total.sum_exp)
        if not is_single_thread:
            factor *= compute_exp(partial.max, total.max, scale)
        for i in range(items_per_thread):
            regs.x[i] *= factor

    return RowSteps(
        fetch=make_load_scale(fragment),
        fold=reduce_thread_items,
        rescale=_rescale_sum_exp,
        transform=compute_probabilities,
        preserves_padding=device(lambda total, scale: total.sum_exp < INFINITY),
    )


@implements(ops.LOG_SOFTMAX)
def log_softmax(fragment: Fragment, allows_infinite_max: bool = False) -> RowSteps:
    """Return the steps that compute (z - max) - log(sum(exp(z - max)))."""
    items_per_thread = fragment.slots
    allows_empty_rows = has_mask(fragment)
    zero = fragment.real(0)
    compute_z = make_compute_z(fragment)
    compute_thread_max = make_thread_max(fragment.real, items_per_thread)
    compute_log_sum = make_compute_log_sum(fragment.real)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> LogSumState:
        x = regs.x
        compute_z(x, regs, scale)
        max_value = compute_thread_max(x)
        max_term = compute_exp(x[0], max_value, scale)
        other_terms = zero
        for i in range(1, items_per_thread):
            term = compute_exp(x[i], max_value, scale)
            other_terms += min(max_term, term)
            max_term = maximum(max_term, term)
        return LogSumState(max=max_value, max_term=max_term, other_terms=other_terms)

    @device
    def compute_log_probs(
        regs: InputFragments, coords: Coords, partial: LogSumState, total: LogSumState, scale: Scale
    ) -> None:
        log_sum = zero if allows_empty_rows and total.max_term == ZERO else compute_log_sum(total)
        if allows_infinite_max and total.max == INFINITY:
            log_sum = zero
        for i in range(items_per_thread):
            regs.x[i] = compute_half_difference(regs.x[i], total.max) * scale.ln - log_sum

    return RowSteps(
        fetch=make_load_scale(fragment),
        fold=reduce_thread_items,
        rescale=rescale_log_sum_state,
        preserves_padding=device(lambda total, scale: total.max_term + total.other_terms < INFINITY),
        transform=compute_log_probs,
    )


implements(ops.SCIPY_LOG_SOFTMAX)(partial(log_softmax, allows_infinite_max=True))


@cache
def _make_extract_max(compute_dtype: FloatType, items_per_thread: int) -> DeviceFunction:
    """Return a device function that moves all items but the maximum to `x[1:]`, and returns the maximum and its term.

    It reorders the items, which saves one instruction per item over separating `max_term` in the summation loop.
    """
    min_finite = np.finfo(compute_dtype).min

    @device
    def extract_max(x: Registers, scale: Scale) -> tuple[Float, Float]:
        max_value = x[0]
        for i in range(1, items_per_thread):
            value = x[i]
            x[i] = min(max_value, value)
            max_value = maximum(max_value, value)
        clamped_max = maximum(max_value, min_finite)
        return clamped_max, compute_exp(max_value, clamped_max, scale)

    return extract_max


@implements(ops.LOGSUMEXP)
def logsumexp(fragment: Fragment) -> RowSteps:
    """Return the steps that compute max + log(sum(exp(z - max)))."""
    items_per_thread = fragment.slots
    zero = fragment.real(0)
    compute_z = make_compute_z(fragment)
    extract_max = _make_extract_max(fragment.real, items_per_thread)
    compute_log_sum = make_compute_log_sum(fragment.real)
    store_result = make_store_operand(fragment.features, "result")

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> LogSumState:
        x = regs[0]
        compute_z(x, regs, scale)
        max_value, max_term = extract_max(x, scale)
        other_terms = zero
        for i in range(1, items_per_thread):
            other_terms += compute_exp(x[i], max_value, scale)
        return LogSumState(max=max_value, max_term=max_term, other_terms=other_terms)

    @device
    def store_logsumexp(call: RowCall, row_index: int, total: LogSumState, scale: Scale, sums: Registers) -> None:
        store_result(call, row_index, compute_logsumexp(total.max, compute_log_sum(total), scale))

    return RowSteps(
        fetch=make_load_scale(fragment),
        fold=reduce_thread_items,
        rescale=rescale_log_sum_state,
        write_row_outputs=store_logsumexp,
    )


@implements(ops.SOFTMAX_ENTROPY)
def softmax_entropy(fragment: Fragment) -> RowSteps:
    """Return the steps that compute -sum(p * log(p)), with p = softmax(z)."""
    items_per_thread = fragment.slots
    allows_empty_rows = has_mask(fragment)
    zero = fragment.real(0)
    compute_z = make_compute_z(fragment)
    extract_max = _make_extract_max(fragment.real, items_per_thread)
    compute_entropy = make_compute_entropy(fragment.real)
    store_result = make_store_operand(fragment.features, "result")

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> EntropyState:
        compute_z(regs.x, regs, scale)
        max_value, max_term = extract_max(regs.x, scale)
        other_terms = zero
        moment = zero
        for i in range(1, items_per_thread):
            exponent = compute_exponent(regs.x[i], max_value, scale)
            term = exp2(exponent)
            other_terms += term
            moment += term * exponent
        return EntropyState(max=max_value, max_term=max_term, other_terms=other_terms, moment=moment)

    @device
    def store_entropy(call: RowCall, row_index: int, total: EntropyState, scale: Scale, sums: Registers) -> None:
        is_empty = total.max_term + total.other_terms == ZERO if allows_empty_rows else call.column_count == 0
        store_result(call, row_index, zero if is_empty else compute_entropy(total))

    return RowSteps(
        fetch=make_load_scale(fragment),
        fold=reduce_thread_items,
        rescale=rescale_entropy_state,
        write_row_outputs=store_entropy,
    )


@device
def _is_grad_sum_finite(total: GradSums, scale: Scale) -> bool:
    return abs(total.grad_sum * scale.inv_temperature) < INFINITY


def _make_backward_steps(fragment: Fragment, is_log: bool) -> RowSteps:
    """Return the steps that compute the gradient with respect to z from the probabilities p.

        softmax:      p * (grad - sum(grad * p))
        log_softmax:  grad - p * sum(grad)

    Both contain grad * (1 - p), which rounding destroys when p is near 1. A dominant element therefore computes 1 - p
    as the sum of the other probabilities.
    """
    items_per_thread = fragment.slots
    zero = fragment.real(0)
    log2e = fragment.real(np.log2(np.e))
    # In a long row, few threads hold a dominant element, so a branch lets the others skip the per-item tests.
    has_fast_path = fragment.threads_per_row >= WARP_SIZE

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> GradSums:
        grad = regs.grad
        p = regs.y
        if is_log:
            for i in range(items_per_thread):
                p[i] = exp2(p[i] * log2e)
        grad_sum = zero
        probability = zero
        for i in range(items_per_thread):
            grad_sum += grad[i] if is_log else grad[i] * p[i]
            probability += p[i]
        other_grad_sum = grad_sum
        other_probability = probability
        if not has_fast_path or probability > _DOMINANT_PROBABILITY:
            other_grad_sum = pin_value(zero)
            other_probability = zero
            for i in range(items_per_thread):
                is_dominant = p[i] > _DOMINANT_PROBABILITY
                other_p = select(is_dominant, zero, p[i])
                other_grad_sum += select(is_dominant, zero, grad[i]) if is_log else grad[i] * other_p
                other_probability += other_p
        return GradSums(grad_sum, other_grad_sum, other_probability, probability)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: GradSums, total: GradSums, scale: Scale
    ) -> None:
        grad = regs.grad
        p = regs.y
        if has_fast_path and partial.probability <= _DOMINANT_PROBABILITY:
            for i in range(items_per_thread):
                z_grad = grad[i] - p[i] * total.grad_sum if is_log else p[i] * (grad[i] - total.grad_sum)
                grad[i] = z_grad * scale.inv_temperature
            return
        other_grad_sum = pin_value(total.other_grad_sum)
        for i in range(items_per_thread):
            weight = p[i] if is_log else ONE
            dominant_difference = grad[i] * total.other_probability - weight * other_grad_sum
            difference = select(p[i] > _DOMINANT_PROBABILITY, dominant_difference, grad[i] - weight * total.grad_sum)
            grad[i] = (difference if is_log else p[i] * difference) * scale.inv_temperature

    return RowSteps(
        fetch=make_load_scale(fragment),
        fold=reduce_thread_items,
        transform=compute_gradient,
        preserves_padding=_is_grad_sum_finite,
    )


implements(ops.SOFTMAX_BACKWARD)(partial(_make_backward_steps, is_log=False))
implements(ops.LOG_SOFTMAX_BACKWARD)(partial(_make_backward_steps, is_log=True))
