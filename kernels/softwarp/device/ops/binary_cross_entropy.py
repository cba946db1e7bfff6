"""Computes binary cross-entropy on logits, and its gradient.

With a = pos_weight * y and b = 1 - y:

    loss = a * softplus(-x) + b * softplus(x)
    gradient = b * sigmoid(x) - a * sigmoid(-x)
"""

from softwarp.device.interface import ElementSteps, Fragment, implements
from softwarp.device.lowering.calls import device
from softwarp.device.primitives.functions import LOG1P_OF_FRACTION, make_exp_and_sigmoid
from softwarp.device.primitives.instructions import fma, reciprocal, select
from softwarp.device.primitives.types import ONE, ZERO, InputFragments, Registers
from softwarp.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from softwarp.spec.arguments import ElementCall


@implements(BINARY_CROSS_ENTROPY)
def binary_cross_entropy(fragment: Fragment) -> ElementSteps:
    compute_dtype = fragment.real
    features = fragment.features
    items_per_thread = fragment.slots
    is_mean = features.is_enabled("divide_by_size")
    with_grad = features.is_enabled("with_grad")
    has_weight = features.is_enabled("weight")
    has_pos_weight = features.is_enabled("pos_weight")
    has_grad_output_array = features.is_enabled("grad_output")
    zero = compute_dtype(0)
    one = compute_dtype(1)
    compute_exp_and_sigmoid = make_exp_and_sigmoid(compute_dtype, 1)
    log1p = LOG1P_OF_FRACTION[compute_dtype]

    @device
    def compute_losses(regs: InputFragments, call: ElementCall, sums: Registers) -> None:
        inv_count = reciprocal(compute_dtype(call.element_count)) if is_mean else one
        loss_sum = zero
        for i in range(items_per_thread):
            x = regs.logits[i]
            y = regs.target[i]
            weight = regs.weight[i] if has_weight else one
            a = regs.pos_weight[i] * y if has_pos_weight else y
            b = ONE - y
            unpredicted_target = b if x > ZERO else a  # the target of the class that x does not predict
            predicted_target = a if x > ZERO else b
            exp_value, abs_sigmoid = compute_exp_and_sigmoid(x)  # exp(-|x|) and sigmoid(|x|)
            linear_weight = unpredicted_target * weight
            magnitude = select(linear_weight == ZERO, zero, abs(x))  # 0 times infinity counts as 0
            loss = fma(linear_weight, magnitude, (a + b if has_pos_weight else one) * weight * log1p(exp_value))
            loss_sum += loss * inv_count
            if with_grad:
                slope = (unpredicted_target - predicted_target * exp_value) * abs_sigmoid
                grad_scale = (regs.grad_output[i] if has_grad_output_array else call.numbers.grad_output) * inv_count
                regs.logits[i] = (slope if x > ZERO else -slope) * weight * grad_scale
            regs.target[i] = loss
        sums[0] += loss_sum

    return ElementSteps(compute_items=compute_losses)
