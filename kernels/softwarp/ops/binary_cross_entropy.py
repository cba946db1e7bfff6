"""Declares binary cross-entropy on logits."""

from dataclasses import replace

from softwarp.ops import losses
from softwarp.ops.logits import LOGITS
from softwarp.spec.operations import ElementOperation, Input, Role

BINARY_CROSS_ENTROPY = ElementOperation(
    name="binary_cross_entropy",
    module=__name__,
    inputs=(
        LOGITS,
        Input("target", promoted_by=("float64",)),  # 1 - target magnifies rounding errors, except of integers
        Input("weight", role=Role.BROADCAST, optional=True),
        Input("pos_weight", role=Role.BROADCAST, optional=True),
        losses.GRAD_OUTPUTS,
        losses.PREDICTED_GRAD_OUTPUT,
    ),
    outputs=(replace(losses.LOSS, fragment_index=1), losses.GRAD),
    options=(losses.REDUCTION, losses.GRAD_OUTPUT, losses.WITH_LOSS, losses.WITH_GRAD),
)
