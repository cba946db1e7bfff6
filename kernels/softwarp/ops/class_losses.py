"""Declares the options and inputs that cross-entropy on labels and on probabilities share as one function."""

from softwarp.ops import losses
from softwarp.ops.logits import AXIS, CAPPED_SCALES, RESULT_DTYPE, SOFTCAP, TEMPERATURE, TEMPERATURES
from softwarp.spec.operations import ExtraFragment
from softwarp.spec.options import MAX_SCALE, Flag, Number, make_range_check

OPTIONS = (
    AXIS,
    losses.IGNORE_INDEX,
    losses.REDUCTION,
    Number("label_smoothing", default=0.0, check=make_range_check(1), is_feature=True),
    Number("z_loss", default=0.0, check=make_range_check(MAX_SCALE), is_feature=True),
    SOFTCAP,
    TEMPERATURE,
    losses.GRAD_OUTPUT,
    losses.DIVISOR,
    losses.WITH_LOSS,
    losses.WITH_GRAD,
    losses.RETURN_COUNT,
    Flag("return_stats"),
    losses.CLASSES,
    losses.FIRST_CLASS,
    RESULT_DTYPE,
)
DERIVED_NUMBERS = CAPPED_SCALES | losses.GRAD_SCALES | {"confidence": lambda options: 1 - options.label_smoothing}
SCALE_INPUTS = TEMPERATURES, losses.GRAD_OUTPUTS, losses.DIVISORS, losses.PREDICTED_GRAD_OUTPUT
SLOPE = ExtraFragment("slope", only_with=("softcap", "with_grad"))
