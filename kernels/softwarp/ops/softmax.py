"""Declares softmax, log-softmax, logsumexp and entropy, and the backward functions."""

from math import inf
from typing import Annotated, NamedTuple

from softwarp.ops.logits import AXIS, BIAS, CAUSAL, MASKED, RESULT_DTYPE, SCALES, TEMPERATURE, TEMPERATURES, WHERE, X
from softwarp.spec.operations import Input, Output, Per, Role, RowOperation
from softwarp.spec.options import Fixed, Option, check_bool
from softwarp.spec.states import MAX, SUM, THREAD_LOCAL

DOMINANT_PROBABILITY = 0.75


class SumExp(NamedTuple):
    max: Annotated[float, MAX]
    sum_exp: Annotated[float, SUM]


class LogSumState(NamedTuple):
    """Holds a sum of exponentials. Terms that equal 1 are stored separately, so that its logarithm is accurate."""

    max: Annotated[float, MAX]
    max_term: Annotated[float, SUM]
    other_terms: Annotated[float, SUM]


class EntropyState(NamedTuple):
    max: Annotated[float, MAX]
    max_term: Annotated[float, SUM]
    other_terms: Annotated[float, SUM]
    moment: Annotated[float, SUM]  # sum(term * log2(term))


class GradSums(NamedTuple):
    """Holds the backward pass's row sums. An element is dominant if its probability exceeds `DOMINANT_PROBABILITY`."""

    grad_sum: Annotated[float, SUM]
    other_grad_sum: Annotated[float, SUM]  # `grad_sum` without the dominant element
    other_probability: Annotated[float, SUM]
    probability: Annotated[float, THREAD_LOCAL]


KEEPDIMS = Fixed("keepdims", default=False, check=check_bool)


def _declare_forward(name: str, state: type, output: Output, option: Option) -> RowOperation:
    return RowOperation(
        name=name,
        module=__name__,
        inputs=(X, BIAS, WHERE, TEMPERATURES),
        outputs=(output,),
        options=(AXIS, TEMPERATURE, CAUSAL, MASKED, option),
        derived_numbers=SCALES,
        states=(state,),
    )


def _declare_backward(name: str, y_padding: float) -> RowOperation:
    return RowOperation(
        name=name,
        module=__name__,
        inputs=(Input("grad"), Input("y", role=Role.LIKE_FIRST_INPUT, padding=y_padding), WHERE, TEMPERATURES),
        outputs=(Output("out"),),
        options=(AXIS, TEMPERATURE, CAUSAL, MASKED, RESULT_DTYPE),
        derived_numbers=SCALES,
        states=(GradSums,),
    )


SOFTMAX = _declare_forward("softmax", SumExp, Output("out"), RESULT_DTYPE)
LOG_SOFTMAX = _declare_forward("log_softmax", LogSumState, Output("out", masked_value=-inf), RESULT_DTYPE)
# As in SciPy, a finite logit in a row that contains +inf gives -inf, not NaN.
SCIPY_LOG_SOFTMAX = _declare_forward("scipy_log_softmax", LogSumState, Output("out", masked_value=-inf), RESULT_DTYPE)
LOGSUMEXP = _declare_forward("logsumexp", LogSumState, Output("result", Per.ROW), KEEPDIMS)
SOFTMAX_ENTROPY = _declare_forward("softmax_entropy", EntropyState, Output("result", Per.ROW), KEEPDIMS)
SOFTMAX_BACKWARD = _declare_backward("softmax_backward", y_padding=0)
LOG_SOFTMAX_BACKWARD = _declare_backward("log_softmax_backward", y_padding=-inf)
