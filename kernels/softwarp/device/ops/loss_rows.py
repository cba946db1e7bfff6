"""Loads the per-row inputs that the cross-entropy and distillation kernels share, and computes the z-loss."""

from typing import NamedTuple

from softwarp.device.interface import Fragment, RowSteps
from softwarp.device.lowering.calls import device
from softwarp.device.ops.exponentials import compute_logsumexp
from softwarp.device.ops.logits import Scale, make_load_scale
from softwarp.device.ops.losses import (
    GradScale,
    Mean,
    make_load_grad_scale,
    make_load_target,
    make_prepare_mean,
    skip_ignored_rows,
)
from softwarp.device.primitives.instructions import reciprocal
from softwarp.device.primitives.types import NAN, TWO, Float
from softwarp.spec.arguments import Record, RowCall


class Row(NamedTuple):
    numbers: Record
    scale: Scale
    mean: Mean
    grad_scale: GradScale
    label: int  # see `Target.label`
    weight: Float  # the label's class weight, or NaN if the label is out of range
    eps_per_class: Float  # label_smoothing / classes


def add_loss_row_steps(fragment: Fragment, steps: RowSteps) -> RowSteps:
    """Return `steps` extended to compute the mean's divisor, load each `Row` and skip ignored rows."""
    compute_dtype = fragment.real
    has_smoothing = fragment.features.is_enabled("label_smoothing")
    zero = compute_dtype(0)
    nan = compute_dtype(NAN)
    load_scale = make_load_scale(fragment)
    load_grad_scale = make_load_grad_scale(fragment)
    load_target = make_load_target(fragment)

    @device
    def load_row(call: RowCall, mean: Mean, row_index: int) -> Row:
        numbers = call.numbers
        scale = load_scale(call, mean, row_index)
        target = load_target(call, row_index, True)
        grad_scale = load_grad_scale(call, row_index, mean, scale.inv_temperature)
        weight = compute_dtype(target.weight * mean.weight_scale) if target.label >= 0 else nan
        eps_per_class = numbers.label_smoothing * reciprocal(compute_dtype(numbers.classes)) if has_smoothing else zero
        return Row(numbers, scale, mean, grad_scale, target.label, weight, eps_per_class)

    return skip_ignored_rows(fragment, steps._replace(prepare_block=make_prepare_mean(fragment), fetch=load_row))


@device
def compute_z_loss(max_value: Float, log_sum: Float, row: Row) -> tuple[Float, Float]:
    """Return the z-loss and its derivative with respect to logsumexp."""
    logsumexp = compute_logsumexp(max_value, log_sum, row.scale)
    scaled = row.numbers.z_loss * logsumexp
    return scaled * logsumexp, TWO * scaled
