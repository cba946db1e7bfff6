"""Traces the peak memory and the launches of a last layer's forward and backward passes. It needs no GPU.

The real code runs on meta tensors while a dispatch mode logs each storage's allocation and release. softwarp's kernels
are only planned. The trace omits their scratch of a few values per row, cuBLAS's workspace and allocator rounding.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import softwarp.torch
from softwarp.runtime.dry_run import collect_launches
from softwarp.runtime.execute import execute
from softwarp.spec.hardware import H100, Hardware
from softwarp.spec.variants import Launch
from softwarp.torch.fused_linear.losses import META_EXECUTOR
from softwarp_harness.cases.inputs import TOP_CLASS_COUNT

LOSSES = "cross_entropy", "token_stats", "gather_log_softmax", "distillation"
_MAX_ROW_COUNT = 1 << 24  # the labels are allocated
_MAX_ELEMENT_COUNT = 1 << 40  # of one matrix; each chunk of logits takes milliseconds to trace


class HeadConfig(NamedTuple):
    """Describes the linear layer and the batch to trace."""

    row_count: int
    feature_count: int
    class_count: int
    dtype: torch.dtype = torch.bfloat16
    is_frozen: bool = False
    ignored_fraction: float = 0.0  # of the rows
    has_bias: bool = False
    logits_dtype: torch.dtype | None = None


class Trace(NamedTuple):
    """Holds the result of a trace. The byte counts exclude the inputs, the loss and the gradients."""

    peak_bytes: int  # when the total allocation is largest
    max_temporary_bytes: int  # at any time, which is what `memory_limit` bounds
    launches: list[Launch]


class _AllocationTracker(TorchDispatchMode):
    """Logs the allocation and release of every tensor storage."""

    def __init__(self) -> None:
        super().__init__()
        self._storage_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._id_counter = count()
        self._changes: list[tuple[int, int]] = []  # (storage_id, bytes)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "softwarp":  # run the operator's implementation instead of its fake
            with self:
                return OPDEFS[function.name()]._init_fn(*args, **kwargs or {})
        # Only under a dispatch mode does the backward of `index_select` copy its zero-filled result to add to it.
        if function is torch.ops.aten.index_add.default:
            function = torch.ops.aten.index_add_.default
        result = function(*args, **kwargs or {})
        self.track_storages(result)
        return result

    def track_storages(self, tensors: Any) -> None:
        for storage in _list_storages(tensors):
            if storage not in self._storage_ids:
                storage_id = next(self._id_counter)
                self._storage_ids[storage] = storage_id
                self._changes.append((storage_id, storage.nbytes()))
                weakref.finalize(storage, self._changes.append, (storage_id, -storage.nbytes()))

    def list_usage(self, tensors: Any) -> list[tuple[int, int]]:
        """Return the total bytes after each allocation or release, and the bytes that are not in `tensors`."""
        excluded = {self._storage_ids[storage] for storage in _list_storages(tensors)}
        total_bytes = accumulate(change for _, change in self._changes)
        temporary_bytes = accumulate(0 if storage_id in excluded else change for storage_id, change in self._changes)
        return list(zip(total_bytes, temporary_bytes, strict=True))


def _list_storages(tensors: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)]


@contextmanager
def _plan_kernels(hardware: Hardware) -> Iterator[list[Launch]]:
    """Collect the launches on meta tensors without running them. Labels stay on the CPU, to find ignored rows."""

    def plan_on_cpu_views(operation: Any, **arguments: Any) -> list[Tensor]:
        with _disable_current_modes():
            views = _create_cpu_views(
                {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.is_meta}
            )
            results = execute(operation, **arguments | views)
        originals = {id(view): arguments[name] for name, view in views.items()}
        return [
            originals[id(result)] if id(result) in originals else torch.empty_like(result, device="meta")
            for result in results
        ]

    token = META_EXECUTOR.set(plan_on_cpu_views)
    try:
        with collect_launches(hardware) as launches:
            yield launches
    finally:
        META_EXECUTOR.reset(token)


def _create_cpu_views(meta_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU tensors with the same strides, offsets and aliasing. Their pages are never touched."""
    storages = {storage: torch.UntypedStorage(storage.nbytes()) for storage in _list_storages(meta_tensors)}
    return {
        name: torch.empty(0, dtype=tensor.dtype).set_(
            storages[tensor.untyped_storage()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        for name, tensor in meta_tensors.items()
    }


def _trace_loss(
    compute_loss: Callable[[], Tensor], inputs: Sequence[Tensor | None], hardware: Hardware = H100
) -> Trace:
    """Run `compute_loss` and, in grad mode, its backward."""
    tracker = _AllocationTracker()
    tracker.track_storages(inputs)
    with _plan_kernels(hardware) as launches, tracker:
        loss = compute_loss()
        leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        gradients = torch.autograd.grad(loss, leaves) if loss.requires_grad else ()
    usage = tracker.list_usage([inputs, loss, gradients])
    return Trace(peak_bytes=max(usage)[1], max_temporary_bytes=max(size for _, size in usage), launches=launches)


class _Inputs(NamedTuple):
    input: Tensor
    matrix: Tensor
    bias: Tensor | None
    teacher_input: Tensor
    teacher_matrix: Tensor
    labels: Tensor
    indices: Tensor
    row_mask: Tensor | None


def _create_inputs(head: HeadConfig, mask_device: str) -> _Inputs:
    def create_tensor(*shape: int, requires_grad: bool = False) -> Tensor:
        return torch.empty(shape, dtype=head.dtype, device="meta", requires_grad=requires_grad)

    element_count = max(head.row_count * head.class_count, head.feature_count * max(head.row_count, head.class_count))
    if head.row_count > _MAX_ROW_COUNT or element_count > _MAX_ELEMENT_COUNT:
        raise OverflowError(
            f"a last layer may have up to {_MAX_ROW_COUNT:,} rows and {_MAX_ELEMENT_COUNT:,} elements in a matrix: "
            f"got {head.row_count}x{head.feature_count}x{head.class_count}"
        )
    is_valid_row = torch.arange(head.row_count, device=mask_device) >= round(head.ignored_fraction * head.row_count)
    labels = torch.where(is_valid_row, 0, -100)
    return _Inputs(
        input=create_tensor(head.row_count, head.feature_count, requires_grad=True),
        matrix=create_tensor(head.class_count, head.feature_count, requires_grad=not head.is_frozen),
        bias=create_tensor(head.class_count, requires_grad=not head.is_frozen) if head.has_bias else None,
        teacher_input=create_tensor(head.row_count, head.feature_count),
        teacher_matrix=create_tensor(head.class_count, head.feature_count),
        labels=labels,
        indices=labels.unsqueeze(1).expand(-1, TOP_CLASS_COUNT),
        row_mask=is_valid_row if head.ignored_fraction else None,
    )


def measure_fused_peak_bytes(loss: str, head: HeadConfig, **options: Any) -> int:
    """Return the peak memory of softwarp's fused `loss`, excluding the inputs, the loss and the gradients."""
    return trace_fused_loss(loss, head, **options).peak_bytes


def trace_fused_loss(
    loss: str,
    head: HeadConfig,
    hardware: Hardware = H100,
    learns_temperature: bool = False,
    uses_entropy: bool = False,
    **options: Any,
) -> Trace:
    """Trace softwarp's fused `loss` with `options`. With `uses_entropy`, the statistics' entropy gets a gradient."""
    inputs = _create_inputs(head, mask_device="cpu")
    temperature = torch.empty(head.row_count, device="meta", requires_grad=True) if learns_temperature else None
    layer = inputs.input, inputs.matrix
    options["linear_bias"] = inputs.bias
    options["logits_dtype"] = head.logits_dtype
    options["temperature"] = 1.0 if temperature is None else temperature

    def compute_loss() -> Tensor:
        if loss == "cross_entropy":
            return softwarp.torch.linear_cross_entropy(*layer, inputs.labels, **options)
        if loss == "token_stats":
            stats = softwarp.torch.linear_token_stats(*layer, inputs.labels, **options)
            return (stats.log_prob + stats.entropy if uses_entropy else stats.log_prob).sum()
        if loss == "gather_log_softmax":
            return softwarp.torch.linear_gather_log_softmax(*layer, inputs.indices, **options).sum()
        teacher = inputs.teacher_input, inputs.teacher_matrix
        return softwarp.torch.linear_distillation_loss(*layer, *teacher, row_mask=inputs.row_mask, **options)

    return _trace_loss(compute_loss, [*inputs, temperature], hardware)


def measure_unfused_peak_bytes(loss: str, head: HeadConfig) -> int:
    """Return the peak for PyTorch's own functions, with log-probability as the only statistic.

    The logits are upcast only to `head.logits_dtype`.
    """
    inputs = _create_inputs(head, mask_device="meta")

    def compute_logits(input: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(input, matrix, bias).to(dtype=head.logits_dtype)

    def compute_loss() -> Tensor:
        if loss == "gather_log_softmax":
            return compute_logits(*inputs[:3]).log_softmax(-1).gather(-1, inputs.indices).sum()
        if loss != "distillation":
            return functional.cross_entropy(compute_logits(*inputs[:3]), inputs.labels)
        teacher = compute_logits(inputs.teacher_input, inputs.teacher_matrix).softmax(-1)
        return functional.kl_div(compute_logits(*inputs[:3]).log_softmax(-1), teacher, reduction="batchmean")

    return _trace_loss(compute_loss, inputs).peak_bytes
