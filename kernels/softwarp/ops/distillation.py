"""Declares the divergence between a student's softmax and a teacher's."""

from math import inf
from typing import Annotated, NamedTuple

from softwarp.ops import losses
from softwarp.ops.class_losses import SLOPE
from softwarp.ops.logits import AXIS, CAPPED_SCALES, LOGITS, RESULT_DTYPE, SOFTCAP, TEMPERATURE, TEMPERATURES
from softwarp.spec.dtypes import INEXACT_IN_FLOAT32
from softwarp.spec.operations import Input, RowOperation
from softwarp.spec.options import Number, make_range_check, positive
from softwarp.spec.states import MAX, SUM, OnlyWith


class DistillationState(NamedTuple):
    """Holds the reduction state of the student's and the teacher's softmax.

    For KL(a || b), the log-ratio of a class is `compute_half_difference` of its logit in a, minus that in b.
    """

    student_max: Annotated[float, MAX]
    student_sum: Annotated[float, SUM]
    teacher_max: Annotated[float, MAX]
    teacher_sum: Annotated[float, SUM]
    log_ratio_sum: Annotated[float, SUM, OnlyWith("kl_divergence")]  # weighted by the exponentials of a
    max_log_ratio: Annotated[float, MAX, OnlyWith("kl_divergence")]  # infinite if b masks a class that a does not


class MixtureState(NamedTuple):
    """Holds the KL divergences of the student and of the teacher from their mixture, in bits."""

    student_kl: Annotated[float, SUM, OnlyWith("mixture")]
    teacher_kl: Annotated[float, SUM, OnlyWith("mixture")]


DISTILLATION = RowOperation(
    name="distillation",
    module=__name__,
    inputs=(
        LOGITS,
        Input("teacher_logits", padding=-inf, promoted_by=INEXACT_IN_FLOAT32),
        losses.ROW_MASK,
        TEMPERATURES,
        losses.GRAD_OUTPUTS,
        losses.DIVISORS,
        losses.PREDICTED_GRAD_OUTPUT,
        losses.PARTIALS,
        losses.SECOND_PARTIALS,
    ),
    outputs=(losses.LOSS, losses.GRAD, losses.COUNT, losses.LOCAL_PARTIALS),
    options=(
        AXIS,
        Number("beta", default=0.0, check=make_range_check(1)),
        SOFTCAP,
        Number("teacher_softcap", default=None, check=positive, is_feature=True),
        TEMPERATURE,
        losses.REDUCTION,
        losses.GRAD_OUTPUT,
        losses.DIVISOR,
        losses.WITH_LOSS,
        losses.WITH_GRAD,
        losses.RETURN_COUNT,
        RESULT_DTYPE,
    ),
    derived_numbers=CAPPED_SCALES
    | losses.GRAD_SCALES
    | {
        "student_fraction": lambda options: 1 - options.beta,
        "inv_teacher_softcap": lambda options: 1 / (options.teacher_softcap or 1),
    },
    derived_flags=losses.GRAD_FLAGS
    | {
        "kl_divergence": lambda options: options.beta in (0, 1),
        "reverse": lambda options: options.beta == 1,
        "mixture": lambda options: 0 < options.beta < 1,
        "fused_slope": lambda options: bool(options.softcap and options.with_grad and options.beta in (0, 1)),
    },
    extra_fragments=(SLOPE._replace(unless="fused_slope"),),
    states=(DistillationState, MixtureState),
)
