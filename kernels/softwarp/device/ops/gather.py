"""Implements the log-softmax at the columns that a row's entries select, and its gradient.

With p = softmax(z), and c the sum of `grad` over the entries of a column, the gradient with respect to z is:

    c - sum(grad) * p  =  c * (1 - p) - (sum(grad) - c) * p

A selected column uses the second form. Both of its differences are sums of the other terms, so neither cancels.
"""

from typing import Any, NamedTuple

from softwarp.device.interface import Coords, EntrySteps, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.ops.exponentials import compute_exp, make_compute_log_sum, make_thread_max, rescale_log_sum_state
from softwarp.device.ops.logits import Scale, make_compute_z, make_load_scale, make_softcap_functions
from softwarp.device.ops.softmax import logsumexp
from softwarp.device.primitives.functions import compute_half_difference
from softwarp.device.primitives.instructions import i64, is_in_bounds, maximum, reciprocal
from softwarp.device.primitives.operands import make_load_entry, make_store_entry
from softwarp.device.primitives.types import NAN, Float, InputFragments
from softwarp.ops.gather import GATHER_LOG_SOFTMAX, GATHER_LOG_SOFTMAX_BACKWARD
from softwarp.ops.losses import IGNORED, INVALID
from softwarp.ops.softmax import LogSumState
from softwarp.spec.arguments import RowCall

_OTHER_SHARD = INVALID - 1  # in place of the column of a valid index that another shard holds


class Row(NamedTuple):
    scale: Scale
    grad_sum: Float  # NaN if an index is out of range
    is_ignored: bool  # whether every index is ignored


def _make_get_column(fragment: Fragment) -> DeviceFunction:
    """Return a device function that converts a loaded index to a column, `IGNORED` or `INVALID`."""
    cast_column = fragment.cast_column

    @device
    def get_column(call: RowCall, index: int) -> int:
        column = index if is_in_bounds(index, call.column_count) else INVALID
        return cast_column(IGNORED if index == call.numbers.ignore_index else column)

    @device
    def get_shard_column(call: RowCall, index: int) -> int:
        column = index - call.numbers.first_class
        column = column if is_in_bounds(column, call.column_count) else _OTHER_SHARD
        column = column if is_in_bounds(index, call.numbers.classes) else INVALID
        return cast_column(IGNORED if index == call.numbers.ignore_index else column)

    return get_shard_column if fragment.features.is_enabled("sharded") else get_column


def _make_cap_logit(fragment: Fragment) -> DeviceFunction:
    """Return a device function that computes z and the softcap's slope for one logit."""
    if fragment.features.is_enabled("softcap"):
        return make_softcap_functions(fragment.real, fragment.slots)[0]
    one = fragment.real(1)
    return device(lambda x, scale: (x, one))


@implements(GATHER_LOG_SOFTMAX)
def gather_log_softmax(fragment: Fragment) -> RowSteps:
    """Return the steps that compute (z - max) - log(sum(exp(z - max))) for each entry."""
    zero = fragment.real(0)
    nan = fragment.real(NAN)
    cap_logit = _make_cap_logit(fragment)
    compute_log_sum = make_compute_log_sum(fragment.real)
    store_log_prob = make_store_entry(fragment.features, "log_probs")

    @device
    def write_log_prob(
        call: RowCall, row_index: int, entry_index: int, column: int, x: Float, total: LogSumState, scale: Scale
    ) -> None:
        z, _ = cap_logit(x, scale)
        log_prob = compute_half_difference(z, total.max) * scale.ln - compute_log_sum(total)
        store_log_prob(call, row_index, entry_index, log_prob if column >= 0 else zero if column == IGNORED else nan)

    entries = EntrySteps(
        load_entry=make_load_entry(fragment.features, "indices", i64),
        get_column=_make_get_column(fragment),
        write_entry=write_log_prob,
    )
    return logsumexp(fragment)._replace(entries=entries)


def _make_gradient_entry_steps(fragment: Fragment) -> EntrySteps:
    nan = fragment.real(NAN)
    load_index = make_load_entry(fragment.features, "indices", i64)
    load_grad = make_load_entry(fragment.features, "grad", fragment.real)
    get_column = _make_get_column(fragment)
    cap_logit = _make_cap_logit(fragment)

    @device
    def load_entry(call: RowCall, row_index: int, entry_index: int, predicate: bool) -> tuple[int, Float]:
        return load_index(call, row_index, entry_index, predicate), load_grad(call, row_index, entry_index, predicate)

    @device
    def get_weight(loaded: Any, column: int) -> tuple[bool, Float]:
        return column != IGNORED, loaded[1] if column != INVALID else nan

    @device
    def compute_column_gradient(x: Float, grad: Float, other_grads: Float, total: LogSumState, row: Row) -> Float:
        z, slope = cap_logit(x, row.scale)
        term = compute_exp(z, total.max, row.scale)
        other_terms = (total.max_term - term) + total.other_terms
        inv_sum = reciprocal(total.max_term + total.other_terms)
        return (grad * (other_terms * inv_sum) - other_grads * (term * inv_sum)) * slope * row.scale.inv_temperature

    return EntrySteps(
        load_entry=load_entry,
        get_column=device(lambda call, loaded: get_column(call, loaded[0])),
        get_weight=get_weight,
        add_weight_sum=device(lambda row, weight_sum, is_empty: Row(row.scale, weight_sum, is_empty)),
        compute_patch=compute_column_gradient,
    )


@implements(GATHER_LOG_SOFTMAX_BACKWARD)
def gather_log_softmax_backward(fragment: Fragment) -> RowSteps:
    """Return the steps that compute -sum(grad) * p, and patch the selected columns."""
    items_per_thread = fragment.slots
    has_softcap = fragment.features.is_enabled("softcap")
    zero = fragment.real(0)
    load_scale = make_load_scale(fragment)
    compute_z = make_compute_z(fragment, keeps_slope=True)
    compute_thread_max = make_thread_max(fragment.real, items_per_thread)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> LogSumState:
        x = regs.logits
        compute_z(x, regs, row.scale)
        max_value = compute_thread_max(x)
        max_term = zero
        other_terms = zero
        for i in range(items_per_thread):
            term = compute_exp(x[i], max_value, row.scale)
            other_terms += min(max_term, term)
            max_term = maximum(max_term, term)
            x[i] = term * regs.slope[i] if has_softcap else term
        return LogSumState(max=max_value, max_term=max_term, other_terms=other_terms)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: LogSumState, total: LogSumState, row: Row
    ) -> None:
        factor = -row.grad_sum * reciprocal(total.max_term + total.other_terms)
        factor *= compute_exp(partial.max, total.max, row.scale)
        for i in range(items_per_thread):
            # The temperature is applied last, because its product with `factor` could overflow.
            regs.logits[i] = regs.logits[i] * factor * row.scale.inv_temperature

    return RowSteps(
        fetch=device(lambda call, block_params, row_index: Row(load_scale(call, block_params, row_index), zero, False)),
        fold=reduce_thread_items,
        rescale=device(lambda state, maxima, row: rescale_log_sum_state(state, maxima, row.scale)),
        transform=compute_gradient,
        is_zero_row=device(lambda row: row.is_ignored),
        entries=_make_gradient_entry_steps(fragment),
    )
