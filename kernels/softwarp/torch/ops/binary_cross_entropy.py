"""Registers the operators of `binary_cross_entropy_with_logits`."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from softwarp.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from softwarp.torch import decompositions
from softwarp.torch.losses import LossOperator, get_loss_dtype, resolve_reduction
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.tensors import check_floating_point, get_compute_dtype

_PARAMETERS = "Tensor logits, Tensor target, Tensor? weight, Tensor? pos_weight, str reduction"


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Compute the binary cross-entropy between `sigmoid(input)` and `target`.

    Parameters
    ----------
    input, target, weight, size_average, reduce, reduction, pos_weight
        As in `torch.nn.functional.binary_cross_entropy_with_logits`. The two weights are not differentiable.

    Returns
    -------
    Tensor
        The loss in the dtype of `target`, as in PyTorch.
    """
    check_floating_point("input", input)
    check_floating_point("target", target)
    arguments = {
        "logits": input,
        "target": target,
        "weight": weight,
        "pos_weight": pos_weight,
        "reduction": resolve_reduction(size_average, reduce, reduction),
    }
    return _LOSS.compute_loss(arguments, get_loss_dtype(target))[0]


def _make_fake_loss(arguments: Arguments) -> list[Tensor]:
    logits = arguments["logits"]
    return [logits.new_empty(logits.shape if arguments["reduction"] == "none" else (), dtype=get_compute_dtype(logits))]


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    grad_loss = grad_outputs["loss"]
    gradients = {}
    if "logits" in needs_grad:
        (gradients["logits"],) = _BACKWARD(saved | {"grad_output": grad_loss})
    if "target" in needs_grad:
        logits = saved["logits"]
        slope = -logits.to(get_compute_dtype(logits))
        if saved.get("pos_weight") is not None:
            slope = slope - (saved["pos_weight"] - 1) * functional.logsigmoid(-slope)
        if saved.get("weight") is not None:
            grad_loss = grad_loss * saved["weight"]
        gradients["target"] = slope * grad_loss / (logits.numel() if saved["reduction"] == "mean" else 1)
    return gradients


_LOSS = LossOperator(
    f"binary_cross_entropy({_PARAMETERS}) -> (Tensor loss)",
    BINARY_CROSS_ENTROPY,
    fake=_make_fake_loss,
    backward=_compute_gradients,
    decomposition=decompositions.binary_cross_entropy,
)
_BACKWARD = Operator(
    f"binary_cross_entropy_backward({_PARAMETERS}, Tensor grad_output) -> (Tensor out)",
    BINARY_CROSS_ENTROPY,
    forward=make_forward(BINARY_CROSS_ENTROPY, out_like="logits", with_loss=False, with_grad=True),
    fake=lambda arguments: [torch.empty_like(arguments["logits"])],
)
