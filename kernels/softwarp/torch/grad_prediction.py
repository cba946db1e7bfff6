"""Predicts the upstream gradient of a loss: it is the one that the same loss received in the previous step.

A wrong prediction costs only time, provided that it does not change between the forward and the backward pass. So each
prediction is a private tensor that is replaced and never overwritten. It stays on the device, and the host never waits.

Losses with the same key, thread, device, stream and dtype share a history, in which they are identified by their order
since the last backward pass.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from threading import get_ident

import torch
from torch import Tensor

from softwarp.torch.internals import get_raw_stream

_MAX_HISTORY_COUNT = 1024
_MAX_LOSSES_PER_HISTORY = 256
_GRAPH_BUFFER_COUNT = 128


@dataclass(slots=True)
class _History:
    latest_grad: Tensor
    grads_by_index: dict[int, Tensor] = field(default_factory=dict)
    next_index: int = 0


class Prediction:
    """Holds the predicted upstream gradient of one call of a loss, in `value`."""

    __slots__ = "_history", "_index", "value"

    def __init__(self, history: _History) -> None:
        self._history = history
        self._index = history.next_index
        self.value = history.grads_by_index.get(self._index, history.latest_grad)
        history.next_index += 1

    def record_grad_output(self, grad_output: Tensor) -> None:
        """Record the actual upstream gradient. Call this after the last use of `value`."""
        history = self._history
        history.next_index = 0
        if _is_capturing(grad_output):  # each replay would overwrite the copy
            return
        history.latest_grad = grad_output.clone()  # the caller may modify the original
        if self._index < _MAX_LOSSES_PER_HISTORY:
            history.grads_by_index[self._index] = history.latest_grad


class CapturedPrediction:
    """Holds a prediction in a CUDA graph. Replays use fixed addresses, so they overwrite one buffer per loss."""

    def __init__(self, buffer: Tensor) -> None:
        self.value = buffer
        _captured_buffers.append(buffer)

    def record_grad_output(self, grad_output: Tensor) -> None:
        self.value.copy_(grad_output)


_histories: dict[Hashable, _History] = {}
# Buffers are allocated before a capture, because a graph's own pool may reuse their memory earlier in each replay.
_free_buffers: dict[Hashable, list[Tensor]] = {}
_captured_buffers: list[Tensor] = []  # never freed, since PyTorch does not report when a graph is destroyed


def predict_grad_output(logits: Tensor, dtype: torch.dtype, key: Hashable) -> Prediction | CapturedPrediction | None:
    """Return the prediction for the next loss with this `key` and `dtype`, or None in a capture with no free buffer."""
    device_index = logits.get_device()
    buffers = _free_buffers.get((device_index, dtype))
    if _is_capturing(logits):
        return CapturedPrediction(buffers.pop()) if buffers else None
    if not buffers:
        _free_buffers[device_index, dtype] = list(logits.new_ones(_GRAPH_BUFFER_COUNT, dtype=dtype).unbind())

    # A backward pass runs on the stream of its forward pass, so one stream orders all accesses to a history.
    history_key = key, get_ident(), device_index, _get_stream(device_index), dtype
    history = _histories.get(history_key)
    if history is None:
        if len(_histories) >= _MAX_HISTORY_COUNT:
            _histories.clear()
        history = _History(latest_grad=logits.new_ones((), dtype=dtype))
        _histories[history_key] = history
    return Prediction(history)


def _get_stream(device_index: int) -> int:
    return get_raw_stream(device_index) if device_index >= 0 else 0  # a CPU tensor has the index -1


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
