"""Declares cross-entropy on probabilities."""

from typing import Annotated, NamedTuple

from softwarp.ops import losses
from softwarp.ops.class_losses import DERIVED_NUMBERS, OPTIONS, SCALE_INPUTS, SLOPE
from softwarp.ops.logits import LOGITS
from softwarp.spec.operations import Input, Per, RowOperation
from softwarp.spec.states import MAX, SUM


class ProbabilityState(NamedTuple):
    max: Annotated[float, MAX]
    max_term: Annotated[float, SUM]
    other_terms: Annotated[float, SUM]
    max_target_sum: Annotated[float, SUM]  # sum(q) over the classes in `max_term`, with q the weighted target
    other_target_sum: Annotated[float, SUM]
    target_difference: Annotated[float, SUM]  # sum(q * (max - z) / 2)


SOFT_CROSS_ENTROPY = RowOperation(
    name="soft_cross_entropy",
    module=__name__,
    inputs=(LOGITS, Input("target"), Input("weight", Per.COLUMN, optional=True, transient=True), *SCALE_INPUTS),
    outputs=(losses.LOSS, losses.GRAD, losses.COUNT),
    options=OPTIONS,
    derived_numbers=DERIVED_NUMBERS,
    derived_flags=losses.GRAD_FLAGS,
    extra_fragments=(SLOPE,),
    states=(ProbabilityState,),
)
