"""Declares cross-entropy on labels."""

from typing import Annotated, Any, NamedTuple

from softwarp.ops import losses
from softwarp.ops.class_losses import DERIVED_NUMBERS, OPTIONS, SCALE_INPUTS, SLOPE
from softwarp.ops.logits import LOGITS
from softwarp.ops.soft_cross_entropy import SOFT_CROSS_ENTROPY
from softwarp.spec.operations import Input, Output, Per, RowOperation
from softwarp.spec.states import MAX, MIN, SUM, THREAD_LOCAL, OnlyWith


class LabelState(NamedTuple):
    max: Annotated[float, MAX]
    # The sum of exponentials without the label's term or, with "return_stats", without `max_term`.
    other_terms: Annotated[float, SUM]
    target_logit: Annotated[float, SUM]  # 0 except in the thread that holds the label
    smoothing_sum: Annotated[float, SUM, OnlyWith("label_smoothing")]  # sum(s), with s the smoothing part of the target
    smoothing_difference: Annotated[float, SUM, OnlyWith("label_smoothing")]  # sum(s * (max - z) / 2)
    max_term: Annotated[float, SUM, OnlyWith("return_stats")]
    moment: Annotated[float, SUM, OnlyWith("return_stats")]
    argmax: Annotated[int, MIN, OnlyWith("return_stats")]
    max_logit: Annotated[float, MAX, OnlyWith("capped_stats")]  # max(x), since a softcap can round distinct x to one z
    target_slope: Annotated[float, THREAD_LOCAL]  # the softcap's derivative at the label


def _has_fused_slope(options: Any) -> bool:
    return bool(options.softcap and options.with_grad and not options.label_smoothing and not options.return_stats)


STATISTICS_OUTPUTS = (
    Output("log_prob", Per.ROW, only_with="return_stats"),
    Output("entropy", Per.ROW, only_with="return_stats"),
    Output("logsumexp", Per.ROW, only_with="return_stats"),
    Output("argmax", Per.ROW, only_with="return_stats", dtype="int64"),
)


CROSS_ENTROPY = RowOperation(
    name="cross_entropy",
    module=__name__,
    inputs=(
        LOGITS,
        losses.LABELS,
        losses.CLASS_WEIGHTS,
        Input("column_weight", Per.COLUMN, optional=True, copy_of=("weight", "label_smoothing")),
        *SCALE_INPUTS,
        losses.PARTIALS,
    ),
    outputs=(
        losses.LOSS,
        losses.GRAD,
        losses.COUNT,
        *STATISTICS_OUTPUTS,
        losses.LOCAL_PARTIALS,
    ),
    options=OPTIONS,
    derived_numbers=DERIVED_NUMBERS,
    derived_flags=losses.GRAD_FLAGS
    | {
        "capped_stats": lambda options: options.return_stats and options.softcap,
        "fused_slope": _has_fused_slope,
    },
    extra_fragments=(SLOPE._replace(unless="fused_slope"),),
    states=(LabelState,),
    soft_target_operation=SOFT_CROSS_ENTROPY,
)
