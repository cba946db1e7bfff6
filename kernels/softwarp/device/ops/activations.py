"""Each activation supplies its kernels with a forward formula `f(x)` and a backward formula `f(grad, saved)`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from softwarp.device.interface import Coords, ElementSteps, Fragment, RowSteps, implements
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.functions import LOG1P_OF_FRACTION, make_exp_and_sigmoid
from softwarp.device.primitives.instructions import exp2, maximum, reciprocal, select
from softwarp.device.primitives.operands import make_store_operand
from softwarp.device.primitives.types import ONE, ZERO, Float, FloatType, InputFragments, Registers
from softwarp.ops.activations import ACTIVATIONS, ADD_COLUMNS, ColumnSum
from softwarp.spec.arguments import RowCall

type FormulaFactory = Callable[[FloatType], tuple[DeviceFunction, DeviceFunction]]


def _make_forward_steps(make_formulas: FormulaFactory, fragment: Fragment) -> ElementSteps:
    compute_output = device(make_formulas(fragment.real)[0])
    items_per_thread = fragment.slots
    has_bias = fragment.features.is_enabled("bias")

    @device
    def apply_activation(regs: InputFragments, call: object, sums: object) -> None:
        for i in range(items_per_thread):
            regs.x[i] = compute_output(regs.x[i] + regs.bias[i] if has_bias else regs.x[i])

    return ElementSteps(compute_items=apply_activation)


def _make_backward_steps(make_formulas: FormulaFactory, fragment: Fragment) -> ElementSteps:
    compute_input_grad = device(make_formulas(fragment.real)[1])
    items_per_thread = fragment.slots
    has_bias = fragment.features.is_enabled("bias")

    @device
    def apply_derivative(regs: InputFragments, call: object, sums: object) -> None:
        saved = regs[1]
        for i in range(items_per_thread):
            regs.grad[i] = compute_input_grad(regs.grad[i], saved[i] + regs.bias[i] if has_bias else saved[i])

    return ElementSteps(compute_items=apply_derivative)


@implements(ADD_COLUMNS)
def _make_column_sum_steps(fragment: Fragment, make_formulas: FormulaFactory | None = None) -> RowSteps:
    """Return steps that treat each column as a row and sum it, after applying the backward formula if there is one."""
    apply_derivative = _make_backward_steps(make_formulas, fragment).compute_items if make_formulas else do_nothing
    items_per_thread = fragment.slots
    zero = fragment.real(0)
    store_bias_grad = make_store_operand(fragment.features, "bias_grad_out")

    @device
    def reduce_thread_items(regs: InputFragments, coords: Coords, row: None) -> ColumnSum:
        apply_derivative(regs, None, None)
        total = zero
        for i in range(items_per_thread):
            total += regs[0][i]
        return ColumnSum(sum=total)

    @device
    def store_column_sum(call: RowCall, row_index: int, total: ColumnSum, row: None, sums: Registers) -> None:
        store_bias_grad(call, row_index, total.sum)

    return RowSteps(fold=reduce_thread_items, write_row_outputs=store_column_sum)


def _register_activation(make_formulas: FormulaFactory) -> None:
    """Register the steps of the entry in `ACTIVATIONS` that has the same name as `make_formulas`."""
    activation = ACTIVATIONS[make_formulas.__name__]
    assert activation.backward.column_operation
    implements(activation.forward)(partial(_make_forward_steps, make_formulas))
    implements(activation.backward)(partial(_make_backward_steps, make_formulas))
    implements(activation.backward.column_operation)(partial(_make_column_sum_steps, make_formulas=make_formulas))


@_register_activation
def sigmoid(compute_dtype: FloatType) -> tuple[DeviceFunction, DeviceFunction]:
    scale_log2 = compute_dtype(-np.log2(np.e))
    return lambda x: reciprocal(ONE + exp2(x * scale_log2)), lambda grad, y: grad * (y * (ONE - y))


@_register_activation
def relu(compute_dtype: FloatType) -> tuple[DeviceFunction, DeviceFunction]:
    zero = compute_dtype(0)
    return lambda x: maximum(x, zero), lambda grad, y: zero if y <= zero else grad


@_register_activation
def silu(compute_dtype: FloatType) -> tuple[DeviceFunction, DeviceFunction]:
    compute_exp_and_sigmoid = make_exp_and_sigmoid(compute_dtype, 1)
    scale_log2 = compute_dtype(-np.log2(np.e))
    max_finite = np.finfo(compute_dtype).max  # replaces an infinite x, since infinity times 0 is NaN

    def compute_output(x: Float) -> Float:
        return maximum(x, -max_finite) * reciprocal(ONE + exp2(x * scale_log2))

    def compute_input_grad(grad: Float, x: Float) -> Float:
        exp_value, abs_sigmoid = compute_exp_and_sigmoid(x)  # exp(-|x|) and sigmoid(|x|)
        sigmoid_slope = exp_value * abs_sigmoid * abs_sigmoid  # sigmoid(x) * sigmoid(-x)
        sigmoid = select(x > ZERO, abs_sigmoid, exp_value * abs_sigmoid)
        return grad * (sigmoid + min(max(x, -max_finite), max_finite) * sigmoid_slope)

    return compute_output, compute_input_grad


@_register_activation
def log_sigmoid(compute_dtype: FloatType) -> tuple[DeviceFunction, DeviceFunction]:
    log1p = LOG1P_OF_FRACTION[compute_dtype]
    compute_exp_and_sigmoid = make_exp_and_sigmoid(compute_dtype, 1)
    log2e = compute_dtype(np.log2(np.e))
    return (
        lambda x: min(x, ZERO) - log1p(compute_exp_and_sigmoid(x)[0]),
        lambda grad, x: grad * reciprocal(ONE + exp2(x * log2e)),
    )
