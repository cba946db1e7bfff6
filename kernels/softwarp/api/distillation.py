"""Computes the divergence between a student's softmax and a teacher's, with or without its gradient."""

from softwarp.api import Array
from softwarp.ops.distillation import DISTILLATION
from softwarp.runtime.execute import execute
from softwarp.spec.options import Axis


def distillation_loss(
    logits: Array,
    teacher_logits: Array,
    axis: Axis = -1,
    *,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: float | Array = 1.0,
    row_mask: Array | None = None,
    reduction: str = "mean",
    divisor: float | Array | None = None,
) -> Array:
    """Compute the divergence between the student's and the teacher's distributions.

    Let `q = softmax(logits / temperature)` and `p = softmax(teacher_logits / temperature)`. The loss is not
    multiplied by the squared temperature.

    Parameters
    ----------
    logits, teacher_logits : array
        The logits of the student and of the teacher. They have the same shape, and may differ in dtype.
    beta : float
        0 selects `KL(p || q)`, and 1 selects `KL(q || p)`. A value between them selects the generalized Jensen-Shannon
        divergence `beta * KL(p || m) + (1 - beta) * KL(q || m)`, where `m = beta * p + (1 - beta) * q`.
    softcap, teacher_softcap : float, optional
        With `softcap`, `q = softmax(softcap * tanh(logits / temperature / softcap))`. `teacher_softcap` does the same
        for `p`. A logit of -inf stays -inf. To apply a model's cap before the temperature, pass `cap / temperature`.
    row_mask : array of bool, optional
        One value per row. Rows where it is false have loss 0 and gradient 0, and do not count in a mean.
    axis, temperature, reduction, divisor
        See `cross_entropy`.

    Returns
    -------
    array
        The loss, in float32 for 16-bit `logits`.
    """
    return execute(
        DISTILLATION,
        logits=logits,
        teacher_logits=teacher_logits,
        axis=axis,
        beta=beta,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        temperature=temperature,
        row_mask=row_mask,
        reduction=reduction,
        divisor=divisor,
    )[0]


def distillation_loss_with_grad(
    logits: Array,
    teacher_logits: Array,
    axis: Axis = -1,
    *,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: float | Array = 1.0,
    row_mask: Array | None = None,
    reduction: str = "mean",
    divisor: float | Array | None = None,
    grad_output: float | Array = 1.0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Compute the distillation loss and the student's gradient in one pass.

    Parameters
    ----------
    logits, teacher_logits, axis, beta, softcap, teacher_softcap, temperature, row_mask, reduction, divisor
        See `distillation_loss`.
    grad_output, out
        See `cross_entropy_with_grad`.

    Returns
    -------
    loss, grad : array
        The loss, and the gradient of `sum(grad_output * loss)` with respect to `logits`.
    """
    loss, grad = execute(
        DISTILLATION,
        logits=logits,
        teacher_logits=teacher_logits,
        axis=axis,
        beta=beta,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        temperature=temperature,
        row_mask=row_mask,
        reduction=reduction,
        divisor=divisor,
        grad_output=grad_output,
        out=out,
        with_grad=True,
    )
    return loss, grad
