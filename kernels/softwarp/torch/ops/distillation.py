"""Registers the operators of `distillation_loss`, the divergence of a student's softmax from a teacher's."""

from collections.abc import Collection

import torch
from torch import Tensor

from softwarp.ops.distillation import DISTILLATION
from softwarp.torch import decompositions
from softwarp.torch.losses import LossOperator, get_loss_dtype, make_fake_loss, validate_dtype
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.rows import compute_row_center, compute_scale_gradient, compute_temperature_gradient
from softwarp.torch.tensors import check_floating_point

_PARAMETERS = (
    "Tensor logits, Tensor teacher_logits, Tensor? row_mask, int[] axis, str reduction, "
    "Number beta, Number softcap, Number teacher_softcap, Number temperature, Number divisor"
)


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    dim: int = -1,
    *,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    row_mask: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute the divergence between the softmax of `logits` and that of `teacher_logits` along `dim`.

    Parameters
    ----------
    logits, teacher_logits : Tensor
        They have the same shape. `teacher_logits` gets no gradient.
    beta : float
        0 gives KL(teacher || student), 1 the reverse, and a value between them a Jensen-Shannon divergence.
    softcap, teacher_softcap : float, optional
        The `softcap` of `cross_entropy`, for `logits` and for `teacher_logits`. It acts after the temperature: to
        apply a model's cap before it, pass `cap / temperature`.
    row_mask : Tensor, optional
        One boolean for each row. A row with False has a loss of 0, and a mean does not count it.
    temperature, reduction, divisor, dtype
        As in `cross_entropy`. `temperature` divides both sets of logits.

    Returns
    -------
    Tensor
        The loss, which is not multiplied by the square of `temperature`.
    """
    check_floating_point("logits", logits)
    check_floating_point("teacher_logits", teacher_logits)
    arguments = {
        "logits": logits,
        "teacher_logits": teacher_logits.detach() if teacher_logits.requires_grad else teacher_logits,
        "axis": dim,
        "beta": beta,
        "softcap": softcap,
        "teacher_softcap": teacher_softcap,
        "temperature": temperature,
        "row_mask": row_mask,
        "reduction": reduction,
        "divisor": divisor,
    }
    return _LOSS.compute_loss(arguments, get_loss_dtype(logits) if dtype is None else validate_dtype(dtype))[0]


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    saved["grad_output"] = grad_outputs["loss"]
    (grad_student,) = _BACKWARD(saved)
    if "temperature" not in needs_grad:
        return {"logits": grad_student}
    # The temperature also divides the teacher's logits. Swapping the two sets and using 1 - beta gives the same loss.
    swapped = saved | {
        "logits": saved["teacher_logits"],
        "teacher_logits": saved["logits"],
        "softcap": saved.get("teacher_softcap"),
        "teacher_softcap": saved.get("softcap"),
        "beta": 1 - saved["beta"],
    }
    grad_scale = _compute_scale_term(saved, grad_student) + _compute_scale_term(swapped, *_BACKWARD(swapped))
    grad_temperature = compute_temperature_gradient(saved["temperature"], grad_scale)
    return {"logits": grad_student, "temperature": grad_temperature}


def _compute_scale_term(arguments: Arguments, grad: Tensor) -> Tensor:
    logits = arguments["logits"]
    is_shift_invariant = arguments.get("softcap") is None
    center = compute_row_center(logits, grad, arguments["axis"]) if is_shift_invariant else None
    return compute_scale_gradient(logits, grad, arguments["axis"], center)


_LOSS = LossOperator(
    f"distillation({_PARAMETERS}) -> (Tensor loss)",
    DISTILLATION,
    fake=make_fake_loss,
    backward=_compute_gradients,
    decomposition=decompositions.distillation,
)
_BACKWARD = Operator(
    f"distillation_backward({_PARAMETERS}, Tensor grad_output) -> (Tensor out)",
    DISTILLATION,
    forward=make_forward(DISTILLATION, out_like="logits", with_loss=False, with_grad=True),
    fake=lambda arguments: [torch.empty_like(arguments["logits"])],
)
