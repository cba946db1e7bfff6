"""Declares the activations. Each has a forward and a backward operation, with a bias along the last axis."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from softwarp.spec.dtypes import INEXACT_IN_FLOAT32
from softwarp.spec.operations import ElementOperation, Input, Output, Per, Role, RowOperation
from softwarp.spec.states import SUM


class ColumnSum(NamedTuple):
    sum: Annotated[float, SUM]


class Activation(NamedTuple):
    name: str
    saved_operand: Literal["x", "y"]  # whether the backward function takes the input or the output
    # The derivative of dy/dx with respect to the saved operand, as a function of a tensor, for second derivatives.
    slope_derivative: Callable[[Any], Any]
    forward: ElementOperation
    backward: ElementOperation


_BIAS = Input("bias", Per.COLUMN, optional=True, promoted_by=INEXACT_IN_FLOAT32)
_COLUMN_SUMS = Output("bias_grad_out", Per.ROW)

ADD_COLUMNS = RowOperation(
    name="add_columns", module=__name__, inputs=(Input("sums"),), outputs=(_COLUMN_SUMS,), states=(ColumnSum,)
)


def _declare_activation(
    name: str, saved_operand: Literal["x", "y"], slope_derivative: Callable[[Any], Any]
) -> Activation:
    inputs = Input("grad"), Input(saved_operand, role=Role.LIKE_FIRST_INPUT), *[_BIAS] * (saved_operand == "x")
    column_operation = RowOperation(
        name=f"{name}_backward_by_columns",
        module=__name__,
        inputs=inputs,
        outputs=(Output("out"), _COLUMN_SUMS),
        states=(ColumnSum,),
    )
    backward = ElementOperation(
        name=f"{name}_backward",
        module=__name__,
        inputs=inputs,
        outputs=(Output("out"), Output("bias_grad_out", Per.COLUMN, only_with="bias_grad_out")),
        column_operation=column_operation,
    )
    forward = ElementOperation(name=name, module=__name__, inputs=(Input("x"), _BIAS), outputs=(Output("out"),))
    return Activation(name, saved_operand, slope_derivative, forward, backward)


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        _declare_activation("sigmoid", "y", lambda y: 1 - 2 * y),
        _declare_activation("relu", "y", lambda y: y.new_zeros(y.shape)),
        _declare_activation("silu", "x", lambda x: x.sigmoid() * (-x).sigmoid() * (2 - x * (x / 2).tanh())),
        _declare_activation("log_sigmoid", "x", lambda x: -x.sigmoid() * (-x).sigmoid()),
    )
}
