"""Declares log|sum(b * exp(a))| and the sum's sign, for weights b of either sign."""

from math import inf

from softwarp.ops.logits import AXIS
from softwarp.ops.softmax import KEEPDIMS, LogSumState
from softwarp.spec.operations import Input, Output, Per, Role, RowOperation
from softwarp.spec.options import Flag

WEIGHTED_LOGSUMEXP = RowOperation(
    name="weighted_logsumexp",
    module=__name__,
    inputs=(Input("a", padding=-inf), Input("b", role=Role.BROADCAST, optional=True, transient=True)),
    outputs=(Output("result", Per.ROW), Output("sign", Per.ROW, only_with="return_sign")),
    options=(AXIS, KEEPDIMS, Flag("return_sign")),
    states=(LogSumState,),
)
