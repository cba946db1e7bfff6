"""Declares the gradient of row statistics. `CROSS_ENTROPY` and `ops/softmax.py` compute the statistics."""

from typing import Annotated, NamedTuple

from softwarp.ops import logits, losses
from softwarp.spec.operations import ExtraFragment, Input, Output, Per, RowOperation
from softwarp.spec.options import Number
from softwarp.spec.states import MAX, SUM, OnlyWith


class StatisticsState(NamedTuple):
    """Holds a subset of the fields of `LabelState`, so that the partial states of a forward pass can be reused."""

    max: Annotated[float, MAX]
    other_terms: Annotated[float, SUM]
    target_logit: Annotated[float, SUM, OnlyWith("grad_log_prob")]
    max_term: Annotated[float, SUM]
    moment: Annotated[float, SUM, OnlyWith("grad_entropy")]


_UPSTREAM_NAMES = "grad_log_prob", "grad_entropy", "grad_logsumexp"
_UPSTREAM_ARRAYS = tuple(Input(name, Per.ROW, optional=True) for name in _UPSTREAM_NAMES)
_UPSTREAM_NUMBERS = tuple(Number(name, default=None, is_feature=True) for name in _UPSTREAM_NAMES)

TOKEN_STATS_BACKWARD = RowOperation(
    name="token_stats_backward",
    module=__name__,
    inputs=(logits.LOGITS, losses.LABELS, logits.TEMPERATURES, *_UPSTREAM_ARRAYS, losses.PARTIALS),
    outputs=(Output("out"),),
    options=(
        logits.AXIS,
        losses.IGNORE_INDEX,
        logits.SOFTCAP,
        logits.TEMPERATURE,
        *_UPSTREAM_NUMBERS,
        losses.CLASSES,
        losses.FIRST_CLASS,
        logits.RESULT_DTYPE,
    ),
    derived_numbers=logits.CAPPED_SCALES,
    extra_fragments=(ExtraFragment("slope", only_with=("softcap",)),),
    states=(StatisticsState,),
)

# The gradient of `logsumexp` and `softmax_entropy`, which have masks and no labels.
STATISTICS_BACKWARD = RowOperation(
    name="statistics_backward",
    module=__name__,
    inputs=(logits.X, logits.BIAS, logits.WHERE, logits.TEMPERATURES, *_UPSTREAM_ARRAYS[1:]),
    outputs=(Output("out"),),
    options=(logits.AXIS, logits.TEMPERATURE, logits.CAUSAL, logits.MASKED, *_UPSTREAM_NUMBERS[1:]),
    derived_numbers=logits.SCALES,
    states=(StatisticsState,),
)
