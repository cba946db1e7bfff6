"""Defines the record that carries a fused layer's arguments from its public function to its kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softwarp.spec.integers import ceil_div
from softwarp.torch.fused_linear.matmul import Layer
from softwarp.torch.fused_linear.schedule import Method
from softwarp.torch.losses import is_counted
from softwarp.torch.scalars import Scalar

DIFFERENTIABLE_NAMES = "input", "matrix", "bias", "temperature_tensor"
UPSTREAM_NAMES = "grad_output", "grad_log_prob", "grad_entropy", "grad_logsumexp"
_ROW_TENSOR_NAMES = "input", "teacher_input", "target", "row_mask"
_ROW_OR_SCALAR_NAMES = "temperature_tensor", *UPSTREAM_NAMES


class FusedCall(NamedTuple):
    """Holds the arguments of one call. Its fields are also the parameters of the registered operators."""

    input: Tensor
    matrix: Tensor
    bias: Tensor | None = None
    temperature_tensor: Tensor | None = None  # 0-d or per row; it replaces `temperature`
    teacher_input: Tensor | None = None
    teacher_matrix: Tensor | None = None
    teacher_bias: Tensor | None = None
    target: Tensor | None = None
    row_mask: Tensor | None = None
    weight: Tensor | None = None
    divisor: Tensor | None = None  # 0-d; it divides the summed loss
    with_loss: bool = True
    is_summed: bool = False
    return_stats: bool = False
    has_entries: bool = False  # whether `target` lists several classes per row, whose log-probabilities are the result
    ignore_index: int = -100
    label_smoothing: Scalar = 0.0
    z_loss: Scalar = 0.0
    softcap: Scalar | None = None
    temperature: Scalar = 1.0
    beta: Scalar = 0.0
    teacher_softcap: Scalar | None = None
    has_float32_logits: bool = False  # whether a 16-bit product's accumulator is kept

    # `dispatch` sets these fields.
    dtype: torch.dtype = torch.float32  # of the factors of the matrix products
    teacher_dtype: torch.dtype = torch.float32
    needs_grad: Sequence[bool] = ()  # for each of `DIFFERENTIABLE_NAMES`
    may_ignore_rows: bool = True
    method: str = Method.ONE_CHUNK.value
    chunk_size: int = 0

    # These fields are set if the layers have only one rank's classes, or only one chunk's.
    rank_count: int = 1
    group_name: str = ""
    first_class: int = 0
    class_count: int = 0  # of all ranks and chunks

    # The backward pass sets these fields.
    grad_output: Tensor | None = None
    grad_log_prob: Tensor | None = None
    grad_entropy: Tensor | None = None
    grad_logsumexp: Tensor | None = None

    @property
    def layer(self) -> Layer:
        return Layer(self.input, self.matrix, self.bias)

    @property
    def layers(self) -> list[Layer]:
        """Return the trained layer, followed by the teacher's layer if there is one."""
        if self.teacher_input is None or self.teacher_matrix is None:
            return [self.layer]
        return [self.layer, Layer(self.teacher_input, self.teacher_matrix, self.teacher_bias)]

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def is_sharded(self) -> bool:
        return self.rank_count > 1

    @property
    def max_column_count(self) -> int:
        """Return the largest column count of any rank. All ranks use it for their schedules, which must be equal."""
        return ceil_div(self.class_count, self.rank_count) if self.is_sharded else self.layer.column_count

    @property
    def has_labels(self) -> bool:
        return self.target is not None and not self.target.is_floating_point()

    @property
    def entry_count(self) -> int:
        return self.target.shape[-1] if self.has_entries and self.target is not None else 0

    def get_logits_dtype(self, factor_dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(factor_dtype, torch.float32) if self.has_float32_logits else factor_dtype

    def to_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FusedCall._fields}

    def map_rows(self, transform: Callable[[Tensor], Tensor]) -> "FusedCall":
        """Return the call with `transform` applied to every tensor whose leading axes index the rows."""
        transformed: dict[str, Any] = {}
        for name in _ROW_TENSOR_NAMES + _ROW_OR_SCALAR_NAMES:
            tensor = getattr(self, name)
            if tensor is not None and (tensor.dim() or name in _ROW_TENSOR_NAMES):
                transformed[name] = transform(tensor)
        return self._replace(**transformed)

    def find_counted_rows(self, device: torch.device | None = None) -> Tensor | None:
        """Return a mask of the rows that are not ignored, optionally moved to `device`. None means all rows."""
        if not self.may_ignore_rows:
            return None
        mask = self.row_mask
        if self.target is not None and not self.target.is_floating_point():
            mask = is_counted(self.target, self.ignore_index)
            mask = mask if mask.dim() == 1 else mask.flatten(1).any(1)
        return mask if mask is None or device is None else mask.to(device, non_blocking=mask.is_cpu)
