"""Declares the inputs and options that define how the logits x become z, by one of these formulas:

z = x / temperature + bias
z = softcap * tanh(x / temperature / softcap)
"""

from math import e, inf, log2

from softwarp.spec.dtypes import FLOAT_DTYPES, INEXACT_IN_FLOAT32
from softwarp.spec.operations import Input, Per, Role
from softwarp.spec.options import Fixed, Flag, Number, check_axes, make_choice_check, positive

X = Input("x", padding=-inf)
LOGITS = Input("logits", padding=-inf)
BIAS = Input("bias", role=Role.BROADCAST, optional=True, transient=True, promoted_by=INEXACT_IN_FLOAT32)
WHERE = Input("where", role=Role.MASK, optional=True, transient=True)
TEMPERATURES = Input("temperature", Per.ROW, optional=True)

AXIS = Fixed("axis", default=-1, check=check_axes)
TEMPERATURE = Number("temperature", default=1.0, check=positive)
SOFTCAP = Number("softcap", default=None, check=positive, is_feature=True)
RESULT_DTYPE = Fixed("dtype", default=None, check=make_choice_check(*FLOAT_DTYPES))  # of the output `out`
CAUSAL = Flag("causal")
MASKED = Flag("masked")  # represents `where=True`: as with any mask, a row of only -inf is empty, not NaN

# Kernels halve each difference of logits, so that it cannot overflow. The factors of 2 compensate for that.
SCALES = {
    "scale_log2": lambda options: 2 * log2(e) / options.temperature,
    "scale_ln": lambda options: 2 / options.temperature,
    "inv_temperature": lambda options: 1 / options.temperature,
}
CAPPED_SCALES = SCALES | {"inv_softcap": lambda options: 1 / (options.softcap or 1)}
