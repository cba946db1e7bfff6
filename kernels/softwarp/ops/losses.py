"""Declares the reduction and the upstream gradient, which all losses share.

For a mean, the planner enables one feature that selects the divisor:

- `divisor`: the caller or a previous launch supplies it.
- `divide_by_size`: it is the number of rows or elements.
- `count_in_block`: every block counts the rows before it needs the divisor.
- `count_in_sum`: the rows are counted while the losses are summed, since no gradient needs the divisor earlier.
"""

from typing import Annotated, Any, NamedTuple

from softwarp.spec.operations import Input, Output, Per, Role, TermOperation
from softwarp.spec.options import Fixed, Flag, Integer, Number, check_zero_or_positive, make_choice_check
from softwarp.spec.states import SUM, OnlyWith

REDUCTION = Fixed("reduction", default="mean", check=make_choice_check("mean", "sum", "none"))
GRAD_OUTPUT = Number("grad_output", default=1.0)
DIVISOR = Number("divisor", default=None, check=check_zero_or_positive, is_feature=True)
WITH_LOSS = Flag("with_loss", default=True)
WITH_GRAD = Flag("with_grad")
IGNORE_INDEX = Integer("ignore_index", default=-100)
CLASSES = Integer("classes", default=None)  # the total class count, if the columns are one shard of a row
FIRST_CLASS = Integer("first_class", default=0)  # the class index of the first column

GRAD_OUTPUTS = Input("grad_output", Per.LOSS, optional=True)
DIVISORS = Input("divisor", Per.CALL, optional=True)
# `out` already holds the gradient for this value, so the kernel exits early if `grad_output` equals it.
PREDICTED_GRAD_OUTPUT = Input("predicted_grad_output", Per.CALL, optional=True)
LABELS = Input("target", Per.ROW, role=Role.LABELS)
CLASS_WEIGHTS = Input("weight", Per.CLASS, optional=True)
ROW_MASK = Input("row_mask", Per.ROW, role=Role.MASK, optional=True)
PARTIALS = Input("partials", Per.SEGMENT, optional=True)
SECOND_PARTIALS = Input("second_partials", Per.SEGMENT, optional=True)  # of an operation's second state

LOSS = Output("loss", Per.LOSS, only_with="with_loss")
GRAD = Output("out", only_with="with_grad")
# The state of one shard of a row: the first one or, if `partials` is given, the second.
LOCAL_PARTIALS = Output("local_partials", Per.SEGMENT, only_with="local_partials")
COUNT = Output("count", Per.CALL, only_with="return_count")  # the divisor of the mean
RETURN_COUNT = Flag("return_count")

MAX_EARLY_SCALE = 2.0**24  # the largest factor that is folded into a row's normalizer; see `GradScale`


def has_extreme_scale(options: Any) -> bool:
    """Return whether a row's gradient factor could overflow even though the gradient's elements do not."""
    scale = abs(options.grad_output / options.temperature)
    return scale != 0 and not 1 / MAX_EARLY_SCALE <= scale <= MAX_EARLY_SCALE


GRAD_SCALES = {
    "grad_scale": lambda options: 1.0 if has_extreme_scale(options) else options.grad_output / options.temperature
}
GRAD_FLAGS = {"extreme_scale": has_extreme_scale}

# Sentinels for labels that are not class indices. `COUNT_ROWS` can store labels in this encoding as int8.
IGNORED = -1
INVALID = -2
MAX_INT8_CLASSES = 128


class LossSum(NamedTuple):
    loss: Annotated[float, SUM]
    row_count: Annotated[float, SUM, OnlyWith("count_in_sum")]


COUNT_ROWS = TermOperation(
    name="count_rows",
    module=__name__,
    inputs=(
        Input("logits"),  # not read
        Input("target", Per.ROW, role=Role.LABELS, optional=True),
        CLASS_WEIGHTS,
        ROW_MASK,
    ),
    outputs=(Output("int8_labels", Per.ROW, only_with="int8_labels", dtype="int8"),),
    options=(IGNORE_INDEX, CLASSES),
)
ADD_BLOCKS = TermOperation(name="add_blocks", module=__name__, inputs=(Input("sums"),), outputs=())
