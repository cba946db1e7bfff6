"""Declares the log-softmax at several columns of each row, and its gradient."""

from softwarp.ops import logits, losses
from softwarp.ops.softmax import LogSumState
from softwarp.spec.operations import ExtraFragment, Input, Output, Per, Role, RowOperation

_INPUTS = logits.LOGITS, Input("indices", Per.ENTRY, role=Role.LABELS), logits.TEMPERATURES, losses.PARTIALS
_OPTIONS = logits.AXIS, losses.IGNORE_INDEX, logits.SOFTCAP, logits.TEMPERATURE, losses.CLASSES, losses.FIRST_CLASS

GATHER_LOG_SOFTMAX = RowOperation(
    name="gather_log_softmax",
    module=__name__,
    inputs=_INPUTS,
    outputs=(Output("log_probs", Per.ENTRY), losses.LOCAL_PARTIALS),
    options=_OPTIONS,
    derived_numbers=logits.CAPPED_SCALES,
    states=(LogSumState,),
)
GATHER_LOG_SOFTMAX_BACKWARD = RowOperation(
    name="gather_log_softmax_backward",
    module=__name__,
    inputs=(*_INPUTS, Input("grad", Per.ENTRY)),
    outputs=(Output("out"),),
    options=(*_OPTIONS, logits.RESULT_DTYPE),
    derived_numbers=logits.CAPPED_SCALES,
    extra_fragments=(ExtraFragment("slope", only_with=("softcap",)),),
    states=(LogSumState,),
)
