"""Subclasses PyTorch's modules to call softwarp's functions, and to take its additional options as keywords."""

from typing import Any

import torch
from torch import Tensor, nn

from softwarp.torch.fused_linear import linear_cross_entropy
from softwarp.torch.ops.activations import logsigmoid, relu, sigmoid, silu
from softwarp.torch.ops.binary_cross_entropy import binary_cross_entropy_with_logits
from softwarp.torch.ops.cross_entropy import cross_entropy
from softwarp.torch.ops.softmax import log_softmax, softmax


class _TemperatureModule(nn.Module):
    def __init__(self, *args: Any, temperature: float | Tensor = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_buffer = isinstance(temperature, Tensor) and not temperature.requires_grad
        is_buffer = is_buffer and not isinstance(temperature, nn.Parameter)
        self.temperature = nn.Buffer(temperature) if is_buffer else temperature  # `Module.to` moves a buffer


class Softmax(_TemperatureModule, nn.Softmax):
    """Apply `softmax`, with the arguments of `torch.nn.Softmax`.

    Parameters
    ----------
    temperature : float or Tensor
        An `nn.Parameter` is learned, and a constant tensor is registered as a buffer.
    """

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, temperature=self.temperature)


class LogSoftmax(_TemperatureModule, nn.LogSoftmax):
    """Apply `log_softmax`, with the arguments of `Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, temperature=self.temperature)


class Sigmoid(nn.Sigmoid):
    """Apply `sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class ReLU(nn.ReLU):
    """Apply `relu`, with the arguments of `torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class SiLU(nn.SiLU):
    """Apply `silu`, with the arguments of `torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class LogSigmoid(nn.LogSigmoid):
    """Apply `logsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """Apply `binary_cross_entropy_with_logits`, with the arguments of `torch.nn.BCEWithLogitsLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _ClassLossModule(_TemperatureModule):
    def __init__(self, *args: Any, z_loss: float = 0.0, softcap: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.z_loss = z_loss
        self.softcap = softcap

    def _get_options(self) -> dict[str, Any]:
        names = "weight", "ignore_index", "reduction", "label_smoothing", "z_loss", "softcap", "temperature"
        return {name: getattr(self, name) for name in names}


class CrossEntropyLoss(_ClassLossModule, nn.CrossEntropyLoss):
    """Apply `cross_entropy`, with the arguments of `torch.nn.CrossEntropyLoss`.

    Parameters
    ----------
    z_loss, softcap, temperature
        As in `cross_entropy`. `temperature` is stored as in `Softmax`.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, **self._get_options())


class LinearCrossEntropyLoss(_ClassLossModule, getattr(nn, "LinearCrossEntropyLoss", nn.Module)):  # type: ignore[misc]
    """Apply `linear_cross_entropy`, with the arguments of `torch.nn.LinearCrossEntropyLoss`, from PyTorch 2.13 on.

    Parameters
    ----------
    z_loss, softcap, temperature, logits_dtype, memory_limit
        As in `linear_cross_entropy`.
    """

    def __init__(
        self, *args: Any, logits_dtype: torch.dtype | None = None, memory_limit: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.logits_dtype = logits_dtype
        self.memory_limit = memory_limit

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        output_shape = self.num_classes, *self.out_features
        matrix = self.linear.weight.unflatten(0, output_shape)
        bias = None if self.linear.bias is None else self.linear.bias.view(output_shape)
        options: dict[str, Any] = self._get_options() | {"options": self.options, "memory_limit": self.memory_limit}
        return linear_cross_entropy(input, matrix, target, linear_bias=bias, logits_dtype=self.logits_dtype, **options)
