"""Registers the operators of `token_stats`, which computes the statistics of each row of logits in one pass."""

from collections.abc import Collection

import torch
from torch import Tensor

from softwarp.api.token_stats import TokenStats
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.ops.token_stats import TOKEN_STATS_BACKWARD
from softwarp.torch import decompositions
from softwarp.torch.losses import STATISTICS_SCHEMA, make_fake_statistics
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.rows import backpropagate_temperature, get_row_shape
from softwarp.torch.scalars import to_python_number
from softwarp.torch.tensors import check_floating_point, check_tensor

_PARAMETERS = "Tensor logits, Tensor target, int[] axis, int ignore_index, Number softcap, Number temperature"


def token_stats(
    logits: Tensor,
    target: Tensor,
    dim: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> TokenStats:
    """Compute the label's log-probability, the entropy, the logsumexp and the argmax of each row.

    Parameters
    ----------
    logits : Tensor
        The classes lie along `dim`.
    target : Tensor
        One integer label for each row.
    ignore_index, softcap, temperature
        As in `cross_entropy`. An ignored row has statistics of 0 and an argmax of -1.

    Returns
    -------
    TokenStats
        `log_prob`, `entropy` and `logsumexp` are differentiable, and float32 for 16-bit logits. `argmax` is int64.
    """
    check_floating_point("logits", logits)
    check_tensor("target", target)
    if target.is_floating_point() or target.dim() != logits.dim() - 1:
        raise ValueError(
            f"target must be integer labels of shape {get_row_shape(logits, dim)}, "
            f"not {target.dtype} of shape {tuple(target.shape)}"
        )
    arguments = {
        "logits": logits,
        "target": target,
        "axis": dim,
        "ignore_index": to_python_number(ignore_index),
        "softcap": softcap,
        "temperature": temperature,
    }
    return TokenStats(*_TOKEN_STATS(arguments))


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    grads = {f"grad_{name}": grad for name, grad in grad_outputs.items() if grad is not None and name != "argmax"}
    (grad_logits,) = _BACKWARD(saved | grads)
    gradients = {"logits": grad_logits}
    if "temperature" in needs_grad:
        is_shift_invariant = saved.get("softcap") is None and "grad_logsumexp" not in grads
        gradients["temperature"] = backpropagate_temperature(
            saved["temperature"], saved["logits"], grad_logits, saved["axis"], is_shift_invariant
        )
    return gradients


_TOKEN_STATS = Operator(
    f"token_stats({_PARAMETERS}) -> ({STATISTICS_SCHEMA})",
    CROSS_ENTROPY,
    forward=make_forward(CROSS_ENTROPY, reduction="none", with_loss=False, return_stats=True),
    fake=make_fake_statistics,
    backward=_compute_gradients,
    non_differentiable=("argmax",),
    decomposition=decompositions.token_stats,
)
_BACKWARD = Operator(
    f"token_stats_backward({_PARAMETERS}, Tensor? grad_log_prob, Tensor? grad_entropy, Tensor? grad_logsumexp)"
    " -> (Tensor out)",
    TOKEN_STATS_BACKWARD,
    forward=make_forward(TOKEN_STATS_BACKWARD, out_like="logits"),
    fake=lambda arguments: [torch.empty_like(arguments["logits"])],
)
