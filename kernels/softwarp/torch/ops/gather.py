"""Defines gather_log_softmax, the log-probabilities of several classes per row."""

from collections.abc import Collection

import torch
from torch import Tensor

from softwarp.ops.gather import GATHER_LOG_SOFTMAX, GATHER_LOG_SOFTMAX_BACKWARD
from softwarp.planning.checks import check_indices
from softwarp.torch import decompositions
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.rows import backpropagate_temperature, get_reduced_axes
from softwarp.torch.scalars import to_python_number
from softwarp.torch.tensors import check_floating_point, check_tensor, get_compute_dtype

_PARAMETERS = "Tensor logits, Tensor indices, int[] axis, int ignore_index, Number softcap, Number temperature"


def gather_log_softmax(
    logits: Tensor,
    indices: Tensor,
    dim: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Compute `log_softmax(z, dim).gather(dim, indices)` in one pass, without storing the log-softmax.

    Parameters
    ----------
    logits : Tensor
        The classes lie along `dim`.
    indices : Tensor
        Integer class indices, which may repeat. It has the shape of `logits`, with any size up to 1024 on `dim`.
    ignore_index, softcap, temperature
        As in `cross_entropy`. An index that equals `ignore_index` gives 0 and no gradient.

    Returns
    -------
    Tensor
        The log-probabilities, in the shape of `indices`. They are float32 for 16-bit logits.
    """
    check_floating_point("logits", logits)
    check_tensor("indices", indices)
    arguments = {
        "logits": logits,
        "indices": indices,
        "axis": dim,
        "ignore_index": to_python_number(ignore_index),
        "softcap": softcap,
        "temperature": temperature,
    }
    if not (type(logits) is Tensor and logits.is_cuda):  # the planner repeats this check, and caches its result
        dtype = str(indices.dtype).removeprefix("torch.")
        check_indices("indices", tuple(indices.shape), dtype, tuple(logits.shape), get_reduced_axes(logits, dim))
    return _GATHER(arguments)[0]


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    (grad_logits,) = _BACKWARD(saved | {"grad": grad_outputs["log_probs"]})
    gradients = {"logits": grad_logits}
    if "temperature" in needs_grad:
        gradients["temperature"] = backpropagate_temperature(
            saved["temperature"], saved["logits"], grad_logits, saved["axis"], saved.get("softcap") is None
        )
    return gradients


def _make_fake_log_probs(arguments: Arguments) -> list[Tensor]:
    logits = arguments["logits"]
    return [logits.new_empty(arguments["indices"].shape, dtype=get_compute_dtype(logits))]


_GATHER = Operator(
    f"gather_log_softmax({_PARAMETERS}) -> (Tensor log_probs)",
    GATHER_LOG_SOFTMAX,
    forward=make_forward(GATHER_LOG_SOFTMAX),
    fake=_make_fake_log_probs,
    backward=_compute_gradients,
    decomposition=decompositions.gather_log_softmax,
)
_BACKWARD = Operator(
    f"gather_log_softmax_backward({_PARAMETERS}, Tensor grad) -> (Tensor out)",
    GATHER_LOG_SOFTMAX_BACKWARD,
    forward=make_forward(GATHER_LOG_SOFTMAX_BACKWARD, out_like="logits"),
    fake=lambda arguments: [torch.empty_like(arguments["logits"])],
)
