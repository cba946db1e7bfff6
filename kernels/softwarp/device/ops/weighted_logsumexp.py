"""Computes log|sum(b * exp(a))| and the sign of the sum.

`max_term` sums the weights of the maximal elements separately, so the other terms stay accurate if those cancel.
"""

import numpy as np

from softwarp.device.interface import Coords, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import device
from softwarp.device.lowering.combinators import make_constant
from softwarp.device.ops.exponentials import compute_exp, make_thread_max, rescale_log_sum_state
from softwarp.device.ops.logits import Scale, make_unit_scale
from softwarp.device.primitives.functions import LOG1P, precise_log
from softwarp.device.primitives.instructions import copysign, select
from softwarp.device.primitives.operands import make_store_operand
from softwarp.device.primitives.types import HALF, INFINITY, NAN, ONE, ZERO, InputFragments, Registers
from softwarp.ops.softmax import LogSumState
from softwarp.ops.weighted_logsumexp import WEIGHTED_LOGSUMEXP
from softwarp.spec.arguments import RowCall


@implements(WEIGHTED_LOGSUMEXP)
def weighted_logsumexp(fragment: Fragment) -> RowSteps:
    compute_dtype = fragment.real
    features = fragment.features
    items_per_thread = fragment.slots
    has_weight = features.is_enabled("b")
    returns_sign = features.is_enabled("return_sign")
    zero = compute_dtype(0)
    one = compute_dtype(1)
    nan = compute_dtype(NAN)
    negative_infinity = compute_dtype(-np.inf)
    compute_thread_max = make_thread_max(compute_dtype, items_per_thread)
    log1p = LOG1P[compute_dtype]
    store_result = make_store_operand(features, "result")
    store_sign = make_store_operand(features, "sign")

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, scale: Scale) -> LogSumState:
        a = regs.a
        if has_weight:  # a weight of 0 masks its element, even an infinite or NaN one
            for i in range(items_per_thread):
                a[i] = select(regs.b[i] == ZERO, negative_infinity, a[i])
        max_value = compute_thread_max(a)
        # An infinite factor makes the sum NaN if infinite elements have weights of both signs.
        max_factor = max_value if max_value == INFINITY else one
        max_term = zero
        other_terms = zero
        for i in range(items_per_thread):
            weight = regs.b[i] if has_weight else one
            is_max = a[i] == max_value
            max_term += select(is_max, weight * max_factor, zero)
            other_terms += select(is_max, zero, weight * compute_exp(a[i], max_value, scale))
        return LogSumState(max=max_value, max_term=max_term, other_terms=other_terms)

    @device
    def store_results(call: RowCall, row_index: int, total: LogSumState, scale: Scale, sums: Registers) -> None:
        weighted_sum = total.max_term + total.other_terms
        sign = copysign(one, weighted_sum) if abs(weighted_sum) > ZERO else abs(weighted_sum)
        magnitude_minus_one = (sign * total.max_term - ONE) + sign * total.other_terms
        is_near_one = abs(magnitude_minus_one) < HALF and abs(abs(weighted_sum) - ONE) < HALF
        log_sum = log1p(magnitude_minus_one) if is_near_one else precise_log(abs(weighted_sum))
        store_result(call, row_index, total.max + log_sum if returns_sign or sign >= ZERO else nan)
        store_sign(call, row_index, sign)

    return RowSteps(
        fetch=make_constant(make_unit_scale(compute_dtype)),
        fold=reduce_thread_items,
        rescale=rescale_log_sum_state,
        write_row_outputs=store_results,
    )
