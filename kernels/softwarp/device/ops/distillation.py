"""Computes the distillation loss, and its gradient with respect to the student's z.

With p the teacher's softmax, q the student's, and the mixture m = beta * p + (1 - beta) * q:

    beta      loss                                          gradient
    0         KL(p || q)                                    q - p
    1         KL(q || p)                                    q * (log(q / p) - KL(q || p))
    between   beta * KL(p || m) + (1 - beta) * KL(q || m)   (1 - beta) * q * (log(q / m) - KL(q || m))

The mixture needs both sums of exponentials, so it takes a second reduction.

A softcap leaves z * temperature in the registers, so both sides share one `Scale` even if only one has a cap.
"""

from typing import Any

import numpy as np

from softwarp.device.interface import Coords, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing, make_field_getter
from softwarp.device.ops.exponentials import compute_exp, make_thread_max
from softwarp.device.ops.logits import SOFTCAP_GROUP_SIZE, Scale, make_softcap_functions
from softwarp.device.ops.loss_rows import Row, add_loss_row_steps
from softwarp.device.ops.losses import make_finish_gradient, make_store_loss
from softwarp.device.primitives.functions import compute_half_difference
from softwarp.device.primitives.instructions import exp2, fma, log2, maximum, pin_value, reciprocal, select
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.types import INFINITY, NAN, ZERO, Float, InputFragments, Registers
from softwarp.ops.distillation import DISTILLATION, DistillationState, MixtureState
from softwarp.spec.arguments import RowCall


@implements(DISTILLATION)
def distillation(fragment: Fragment) -> RowSteps:
    make_divergence_steps = _make_jensen_shannon_steps if fragment.features.is_enabled("mixture") else _make_kl_steps
    steps, compute_divergence = make_divergence_steps(fragment)
    store_loss = make_store_loss(fragment)
    is_sharded = fragment.features.is_enabled("sharded")
    zero = fragment.real(0)

    @device
    def store_divergence(call: RowCall, row_index: int, total: Any, row: Row, sums: Registers) -> None:
        # Rounding can make the divergence of nearly equal rows slightly negative.
        loss = maximum(compute_divergence(total, row), zero) if is_sharded or call.column_count else zero
        store_loss(call, row_index, loss, row.label, row.mean, sums)

    # With "softcap", a row's `Scale` would be that of registers that hold z.
    flags = tuple(flag for flag in fragment.features.compile_flags if flag != "softcap")
    uncapped_fragment = fragment._replace(features=fragment.features._replace(compile_flags=flags))
    return add_loss_row_steps(uncapped_fragment, steps._replace(write_row_outputs=store_divergence))


def _make_softcap_steps(fragment: Fragment, option_name: str) -> tuple[DeviceFunction, DeviceFunction]:
    """Return two device functions for the logits that the option `option_name` caps, if it is enabled.

    The first returns the maximum that a thread's logits have after the cap, which is monotonic. The second caps the
    group of items from `start` in place, and stores their slopes.
    """
    compute_thread_max = make_thread_max(fragment.real, fragment.slots)
    if not fragment.features.is_enabled(option_name):
        return device(lambda x, row: compute_thread_max(x)), do_nothing
    one = fragment.real(1)
    max_finite = np.finfo(fragment.real).max
    get_softcap = make_field_getter(option_name)
    get_inv_softcap = make_field_getter(f"inv_{option_name}")
    cap_logit, cap_group = make_softcap_functions(fragment.real, fragment.slots)

    @device
    def compute_cap_scale(row: Row) -> Scale:
        """Return the `Scale` of a cap at softcap * temperature, which maps x to z * temperature."""
        softcap = get_softcap(row.numbers) * reciprocal(row.scale.inv_temperature)
        inv_softcap = min(get_inv_softcap(row.numbers) * row.scale.inv_temperature, max_finite)
        return Scale(
            log2=one,
            ln=one,
            inv_temperature=one,
            softcap=softcap,
            inv_softcap=inv_softcap,
            x_factor=one,
            bias_factor=one,
        )

    @device
    def compute_capped_max(x: Registers, row: Row) -> Float:
        return cap_logit(pin_value(compute_thread_max(x)), compute_cap_scale(row))[0]

    @device
    def cap_items(x: Registers, slopes: Registers, start: int, row: Row) -> None:
        cap_group(x, slopes, start, compute_cap_scale(row))

    return compute_capped_max, cap_items


def _make_first_reduction(fragment: Fragment) -> tuple[DeviceFunction, DeviceFunction]:
    """Return the `fold` and `rescale` steps, which replace the logits by their exponentials.

    For the reverse KL divergence, the teacher's registers receive the log-ratios instead. With "fused_slope", the
    exponentials are multiplied by the slope of the student's softcap, which then needs no registers in the reduction.
    """
    items_per_thread = fragment.slots
    is_kl = fragment.features.is_enabled("kl_divergence")
    is_reverse = fragment.features.is_enabled("reverse")
    zero = fragment.real(0)
    has_fused_slope = fragment.features.is_enabled("fused_slope")
    compute_student_max, cap_student_items = _make_softcap_steps(fragment, "softcap")
    compute_teacher_max, cap_teacher_items = _make_softcap_steps(fragment, "teacher_softcap")
    allocate_registers = make_allocate_registers(zero, items_per_thread)

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: Row) -> DistillationState:
        student = regs.logits
        teacher = regs.teacher_logits
        student_max = compute_student_max(student, row)
        teacher_max = compute_teacher_max(teacher, row)
        unused_slopes = allocate_registers()
        student_sum = zero
        teacher_sum = zero
        log_ratio_sum = zero
        max_log_ratio = zero
        for i in range(items_per_thread):
            if i % SOFTCAP_GROUP_SIZE == 0:
                cap_student_items(student, regs.slope, i, row)
                cap_teacher_items(teacher, unused_slopes, i, row)
            student_diff = compute_half_difference(student[i], student_max)
            teacher_diff = compute_half_difference(teacher[i], teacher_max)
            student[i] = exp2(student_diff * row.scale.log2)
            teacher[i] = exp2(teacher_diff * row.scale.log2)
            student_sum += student[i]
            teacher_sum += teacher[i]
            if is_kl:
                log_ratio = student_diff - teacher_diff if is_reverse else teacher_diff - student_diff
                weight = student[i] if is_reverse else teacher[i]
                max_log_ratio = max(max_log_ratio, log_ratio)  # `max` ignores the NaN of a class that both sides mask
                log_ratio = select(weight > ZERO, log_ratio, zero)
                log_ratio_sum = fma(weight, log_ratio, log_ratio_sum)
                if is_reverse:
                    teacher[i] = log_ratio
            if has_fused_slope:
                student[i] *= regs.slope[i]
                if not is_reverse:
                    teacher[i] *= regs.slope[i]
        return DistillationState(student_max, student_sum, teacher_max, teacher_sum, log_ratio_sum, max_log_ratio)

    @device
    def rescale_state(state: DistillationState, maxima: DistillationState, row: Row) -> DistillationState:
        student_factor = compute_exp(state.student_max, maxima.student_max, row.scale)
        teacher_factor = compute_exp(state.teacher_max, maxima.teacher_max, row.scale)
        student_sum = state.student_sum * student_factor
        teacher_sum = state.teacher_sum * teacher_factor
        factor = student_factor if is_reverse else teacher_factor
        shift = _compute_log_ratio_shift(state, maxima) * (student_sum if is_reverse else -teacher_sum)
        return DistillationState(
            student_max=maxima.student_max,
            student_sum=student_sum,
            teacher_max=maxima.teacher_max,
            teacher_sum=teacher_sum,
            log_ratio_sum=fma(state.log_ratio_sum, factor, shift) if factor != ZERO else zero,
            max_log_ratio=maxima.max_log_ratio,
        )

    return reduce_thread_items, rescale_state


@device
def _compute_log_ratio_shift(state: DistillationState, maxima: DistillationState) -> Float:
    """Return the change in the student-to-teacher log-ratio when the maxima of `state` are replaced by `maxima`."""
    student_shift = compute_half_difference(state.student_max, maxima.student_max)
    teacher_shift = compute_half_difference(state.teacher_max, maxima.teacher_max)
    return student_shift - teacher_shift


@device
def _compute_normalizers(partial: DistillationState, total: DistillationState, row: Row) -> tuple[Float, Float]:
    """Return the two factors that convert a thread's exponentials into q and p."""
    q_factor = compute_exp(partial.student_max, total.student_max, row.scale) * reciprocal(total.student_sum)
    p_factor = compute_exp(partial.teacher_max, total.teacher_max, row.scale) * reciprocal(total.teacher_sum)
    return q_factor, p_factor


def _make_kl_steps(fragment: Fragment) -> tuple[RowSteps, DeviceFunction]:
    items_per_thread = fragment.slots
    is_reverse = fragment.features.is_enabled("reverse")
    zero = fragment.real(0)
    ln2 = fragment.real(np.log(2))
    reduce_thread_items, rescale_state = _make_first_reduction(fragment)
    finish_gradient, _ = make_finish_gradient(fragment)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: DistillationState, total: DistillationState, row: Row
    ) -> None:
        student = regs.logits
        teacher = regs.teacher_logits
        grad_factor = row.grad_scale.early_factor
        q_factor, p_factor = _compute_normalizers(partial, total, row)
        if is_reverse:
            mean_log_ratio = total.log_ratio_sum * reciprocal(total.student_sum)
            mean_log_ratio -= _compute_log_ratio_shift(partial, total)
            mean_log_ratio = (zero if q_factor == ZERO else mean_log_ratio) if total.teacher_sum > ZERO else zero * NAN
            for i in range(items_per_thread):
                student[i] = student[i] * (teacher[i] - mean_log_ratio) * row.scale.ln * (q_factor * grad_factor)
        else:
            for i in range(items_per_thread):  # each product is rounded, so that equal logits give exactly 0
                student[i] = (fma(student[i], q_factor, zero) - fma(teacher[i], p_factor, zero)) * grad_factor
        finish_gradient(regs, row.grad_scale)

    @device
    def compute_divergence(total: DistillationState, row: Row) -> Float:
        first_sum = total.student_sum if is_reverse else total.teacher_sum
        second_sum = total.teacher_sum if is_reverse else total.student_sum
        if not first_sum * second_sum > ZERO:
            return zero * NAN
        if total.max_log_ratio == INFINITY:
            return total.max_log_ratio
        return total.log_ratio_sum * reciprocal(first_sum) * row.scale.ln + log2(second_sum / first_sum) * ln2

    return RowSteps(fold=reduce_thread_items, rescale=rescale_state, transform=compute_gradient), compute_divergence


def _make_jensen_shannon_steps(fragment: Fragment) -> tuple[RowSteps, DeviceFunction]:
    items_per_thread = fragment.slots
    zero = fragment.real(0)
    tiny = np.finfo(fragment.real).smallest_normal  # keeps 1 / m and the logarithms finite where a probability is 0
    ln2 = fragment.real(np.log(2))
    reduce_thread_items, rescale_state = _make_first_reduction(fragment)
    finish_gradient, _ = make_finish_gradient(fragment)

    @device
    def reduce_mixture_items(
        regs: InputFragments, coords: Coords, partial: DistillationState, total: DistillationState, row: Row
    ) -> MixtureState:
        """Sum both divergences from the mixture, and leave q and log2(q / m) in the registers."""
        q_factor, p_factor = _compute_normalizers(partial, total, row)
        student_kl = zero
        teacher_kl = zero
        for i in range(items_per_thread):
            q = regs.logits[i] * q_factor
            p = regs.teacher_logits[i] * p_factor
            inv_m = reciprocal(fma(p, row.numbers.beta, fma(q, row.numbers.student_fraction, tiny)))
            student_log_ratio = select(p == q, zero, log2(fma(q, inv_m, tiny)))
            student_kl = fma(q, student_log_ratio, student_kl)
            teacher_kl = fma(p, select(p == q, zero, log2(fma(p, inv_m, tiny))), teacher_kl)
            regs.logits[i] = q
            regs.teacher_logits[i] = student_log_ratio
        return MixtureState(student_kl, teacher_kl)

    @device
    def compute_gradient(
        regs: InputFragments, coords: Coords, partial: Any, totals: tuple[Any, MixtureState], row: Row
    ) -> None:
        factor = row.numbers.student_fraction * ln2 * row.grad_scale.early_factor
        for i in range(items_per_thread):
            regs.logits[i] *= (regs.teacher_logits[i] - totals[1].student_kl) * factor
        finish_gradient(regs, row.grad_scale)

    @device
    def compute_divergence(totals: tuple[DistillationState, MixtureState], row: Row) -> Float:
        mixture = totals[1]
        return (row.numbers.beta * mixture.teacher_kl + row.numbers.student_fraction * mixture.student_kl) * ln2

    steps = RowSteps(
        fold=reduce_thread_items, rescale=rescale_state, refold=reduce_mixture_items, transform=compute_gradient
    )
    return steps, compute_divergence
