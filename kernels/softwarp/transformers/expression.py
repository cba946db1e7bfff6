"""Describes logits by the head's arguments, and applies to that description the functions that need no logits."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from softwarp.torch import linear_cross_entropy, linear_gather_log_softmax, linear_token_stats
from softwarp.torch.tensors import get_compute_dtype, is_autocast_enabled_for

# A product of a few such factors stays within the valid range of a temperature.
_MIN_FACTOR = 1e-9
_MAX_FACTOR = 1e9
_MAX_INDEX_COUNT = 1024  # of a row in `linear_gather_log_softmax`
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class HeadCall:
    """Records the arguments and autocast state of one call of the model's head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    is_autocast: bool
    memory_limit: int | None
    is_fused: bool = False  # whether the fused layer has computed a loss from it
    is_computed: bool = False
    checksums: list[Tensor] | None = None  # of `tensors`, set when the model returns
    warn_unfused: Callable[[], None] | None = None  # called if the logits are then computed before any fused loss

    @property
    def tensors(self) -> list[Tensor]:
        return [self.hidden, self.weight, *([] if self.bias is None else [self.bias])]

    def restore_autocast(self) -> torch.autocast:
        return torch.autocast(self.hidden.device.type, self.dtype if self.is_autocast else None, self.is_autocast)

    def compute_checksums(self) -> list[Tensor]:
        """Return exact sums of each row's bits. Version counters miss updates through `.data`, and those of FSDP."""
        integers = [tensor.detach().view(_INTEGER_DTYPES[tensor.element_size()]) for tensor in self.tensors]
        # A factor such as -1 or 2 can leave a sum of bits unchanged, so the first column is included.
        return [torch.cat([bits.sum(-1, keepdim=True, dtype=bits.dtype), bits[..., :1]], -1) for bits in integers]

    def check_unchanged(self) -> None:
        """Raise RuntimeError if the head's arguments no longer have the values that they had in the call."""
        if self.checksums is None or self.weight.is_meta:
            return
        if any(tensor.numel() and not tensor.untyped_storage().size() for tensor in self.tensors):
            reason = "the head's weight has been resharded or freed"
        elif not all(map(torch.equal, self.checksums, self.compute_checksums())):
            reason = "the head's weight, bias or input has been modified"
        else:
            return
        raise RuntimeError(
            f"softwarp.transformers.patch computes logits on their first use, but {reason} since the forward pass: "
            "use the logits before backward and the optimizer's step"
        )


@dataclass
class Expression:
    """Represents `scale * linear(hidden)`, or `cap * tanh` of that, optionally followed by a log-softmax."""

    head_call: HeadCall
    hidden: Tensor  # the selected rows of `head_call.hidden`
    dtype: torch.dtype
    device: torch.device
    is_differentiable: bool
    scale: float = 1.0
    cap: float | None = None
    log_softmax_sign: int = 0  # 1 after a log-softmax, and -1 after its negation
    logsumexp_cache: list[Tensor] | None = None  # `gather` fills it, so that `sum` needs no second pass

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.head_call.weight.shape[0]))

    def replace(self, **changes: Any) -> "Expression":
        """Return a modified copy. Compiled code in PyTorch 2.11 can return it only if the class is named here."""
        return Expression(**{field.name: getattr(self, field.name) for field in fields(self)} | changes)

    def run_fused(self, function: Callable[..., Any], target: Tensor, **options: Any) -> Any:
        """Call a fused last layer on the logits before any log-softmax. `target` has the shape of their rows."""
        head_call = self.head_call
        head_call.check_unchanged()
        with head_call.restore_autocast(), torch.set_grad_enabled(self.is_differentiable and torch.is_grad_enabled()):
            return function(
                self.hidden,
                head_call.weight,
                target.to(self.hidden.device),
                linear_bias=head_call.bias,
                softcap=self.cap,
                temperature=1 / (self.scale * (self.cap or 1)),
                memory_limit=head_call.memory_limit,
                **options,
            )


# Each rule takes an `Expression` and the other arguments of PyTorch's function. It returns a new `Expression`, a
# tensor, or None if these arguments need the logits.


def _multiply(logits: Expression, other: Any, **options: Any) -> Expression | None:
    if options or logits.log_softmax_sign or not _is_scale_factor(other):
        return None
    if logits.cap is None:
        return logits.replace(scale=logits.scale * other)
    return logits.replace(cap=logits.cap * other)


def _divide(logits: Expression, other: Any, **options: Any) -> Expression | None:
    return _multiply(logits, 1 / other, **options) if _is_scale_factor(other) else None


def _apply_tanh(logits: Expression, **options: Any) -> Expression | None:
    return None if options or logits.log_softmax_sign or logits.cap is not None else logits.replace(cap=1.0)


def _convert(logits: Expression, *args: Any, **options: Any) -> Expression | None:
    example = _make_example(logits).to(*args, **options)
    if example.dtype != logits.dtype and (example.dtype != torch.float32 or logits.dtype == torch.float64):
        return None
    return logits.replace(dtype=example.dtype, device=example.device)


def _copy(logits: Expression, **options: Any) -> Expression | None:
    return None if options else logits


def _select_rows(logits: Expression, index: Any) -> Expression | None:
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(type(item) in (int, slice, Tensor) or item is ... for item in items):
        return None
    masks = [item for item in items if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)]
    axis_count = sum(item is not ... for item in items) + sum(mask.dim() - 1 for mask in masks)
    indexes_classes = axis_count >= logits.hidden.dim() or any(item is ... for item in items[:-1])
    if indexes_classes and not (isinstance(items[-1], slice) and items[-1] == slice(None)):
        return None
    items = tuple(item.to(logits.hidden.device) if isinstance(item, Tensor) else item for item in items)
    return logits.replace(hidden=logits.hidden[items], logsumexp_cache=None)


def _reshape_rows(logits: Expression, *shape: Any, **options: Any) -> Expression | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    if options or not sizes or isinstance(sizes[-1], torch.dtype):
        return None
    *row_shape, class_count = torch.empty((), device="meta").expand(logits.shape).reshape(sizes).shape
    if class_count != logits.shape[-1]:
        return None
    return logits.replace(hidden=logits.hidden.reshape(*row_shape, logits.hidden.shape[-1]), logsumexp_cache=None)


def _flatten_rows(logits: Expression, start_dim: int = 0, end_dim: int = -1) -> Expression | None:
    if _is_class_axis(logits, end_dim):
        return None
    return logits.replace(hidden=logits.hidden.flatten(start_dim, end_dim), logsumexp_cache=None)


def _apply_log_softmax(
    logits: Expression, dim: Any = None, dtype: Any = None, _stacklevel: int = 0, **options: Any
) -> Expression | None:
    if options or logits.log_softmax_sign or not _is_class_axis(logits, dim):
        return None
    converted = _convert(logits, _make_example(logits).log_softmax(0, dtype=dtype).dtype)  # autocast may upcast
    return None if converted is None else converted.replace(log_softmax_sign=1, logsumexp_cache=[])


def _negate(logits: Expression, **options: Any) -> Expression | None:
    if options or not logits.log_softmax_sign:
        return None
    return logits.replace(log_softmax_sign=-logits.log_softmax_sign)


def _gather_log_prob(logits: Expression, dim: Any, index: Tensor, **options: Any) -> Tensor | None:
    if options or not logits.log_softmax_sign or not _is_class_axis(logits, dim):
        return None
    if index.shape[:-1] != logits.shape[:-1] or not index.dim() or not 1 <= index.shape[-1] <= _MAX_INDEX_COUNT:
        return None
    ignore_index = torch.iinfo(torch.int32).min  # `gather` ignores no index, so -100 must be out of range
    if index.shape[-1] > 1:
        log_probs = logits.run_fused(linear_gather_log_softmax, index, ignore_index=ignore_index)
    else:
        stats = logits.run_fused(linear_token_stats, index.squeeze(-1), ignore_index=ignore_index)
        log_probs = stats.log_prob.unsqueeze(-1)
        if logits.logsumexp_cache is not None and logits.is_differentiable:
            logits.logsumexp_cache[:] = [stats.logsumexp]
    logits.head_call.is_fused = True
    return (logits.log_softmax_sign * log_probs).to(logits.device, logits.dtype)


def _sum_log_probs(
    logits: Expression, dim: Any = None, keepdim: bool = False, dtype: Any = None, **options: Any
) -> Tensor | None:
    """Sum the log-probabilities of all classes, as the label smoothing of `Trainer` does."""
    if options or not logits.log_softmax_sign or not _is_class_axis(logits, dim):
        return None
    head_call = logits.head_call
    compute_dtype = get_compute_dtype(logits.hidden)
    if logits.logsumexp_cache and logits.cap is None:  # the sum of the logits is linear in the weight
        head_call.check_unchanged()
        total = (logits.hidden * head_call.weight.sum(0, dtype=compute_dtype)).sum(-1)
        if head_call.bias is not None:
            total = total + head_call.bias.sum(dtype=compute_dtype)
        total = logits.scale * total - logits.shape[-1] * logits.logsumexp_cache[0]
    else:
        options = {"label_smoothing": 1.0, "reduction": "none", "dtype": compute_dtype}
        total = -logits.shape[-1] * logits.run_fused(linear_cross_entropy, _make_zero_labels(logits), **options)
    total = logits.log_softmax_sign * (total.unsqueeze(-1) if keepdim else total)
    return total.to(logits.device, dtype or _make_example(logits).sum().dtype)


def _compute_argmax(logits: Expression, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    if options or logits.log_softmax_sign or not _is_class_axis(logits, dim):
        return None
    argmax = logits.replace(is_differentiable=False).run_fused(linear_token_stats, _make_zero_labels(logits)).argmax
    return (argmax.unsqueeze(-1) if keepdim else argmax).to(logits.device)


def _compute_cross_entropy(
    logits: Expression, target: Any, size_average: Any = None, reduce: Any = None, **options: Any
) -> Tensor | None:
    has_labels = type(target) is Tensor and target.dtype == torch.int64 and target.shape == logits.shape[:-1]
    if logits.log_softmax_sign or logits.hidden.dim() != 2 or not has_labels or (size_average, reduce) != (None, None):
        return None
    dtype = torch.float32 if is_autocast_enabled_for(_make_example(logits)) else logits.dtype
    loss = logits.run_fused(linear_cross_entropy, target, dtype=dtype, **options)
    logits.head_call.is_fused = True
    return loss.to(logits.device)


def _is_scale_factor(number: Any) -> bool:
    return type(number) in (int, float) and _MIN_FACTOR <= number <= _MAX_FACTOR


def _is_class_axis(logits: Expression, dim: Any) -> bool:
    return type(dim) is int and dim in (-1, logits.hidden.dim() - 1)


def _make_example(logits: Expression) -> Tensor:
    """Return an empty tensor on which PyTorch's own function shows the dtype and device of its result."""
    return torch.empty(0, dtype=logits.dtype, device=logits.device)


def _make_zero_labels(logits: Expression) -> Tensor:
    return logits.hidden.new_zeros(logits.shape[:-1], dtype=torch.int64)


RULES: dict[str, Callable[..., Expression | Tensor | None]] = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], _multiply),
    **dict.fromkeys(["div", "__truediv__"], _divide),
    **dict.fromkeys(["neg", "__neg__"], _negate),
    **dict.fromkeys(["contiguous", "clone"], _copy),
    **dict.fromkeys(["view", "reshape"], _reshape_rows),
    "tanh": _apply_tanh,
    "to": _convert,
    "float": lambda logits, **options: _convert(logits, torch.float32, **options),
    "detach": lambda logits: logits.replace(is_differentiable=False),
    "__getitem__": _select_rows,
    "flatten": _flatten_rows,
    "log_softmax": _apply_log_softmax,
    "gather": _gather_log_prob,
    "sum": _sum_log_probs,
    "argmax": _compute_argmax,
    "cross_entropy": _compute_cross_entropy,
}
