"""Defines the table of operations that the tests, `softwarp bench` and asv share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from softwarp.spec.integers import ceil_div
from softwarp_harness import references
from softwarp_harness.cases import inputs
from softwarp_harness.cases.definitions import Definition
from softwarp_harness.references.accuracy import Array, Expected
from softwarp_harness.references.networks import IGNORE_INDEX


class OperationSpec(NamedTuple):
    """Specifies how the suite generates an operation's inputs and interprets its results."""

    make_inputs: Callable[..., tuple[Array, ...]]
    summed_results: tuple[int, ...] = ()  # indices of the results that sum over all rows; the others are per row
    is_mean: bool = False  # whether every result is divided by the row count
    shared_inputs: tuple[int, ...] = ()  # indices of the inputs that all rows share, such as a bias
    multiplies_matrices: bool = False  # if so, the array library sets the error, and the speed is not that of a copy
    timed_shapes: tuple[tuple[int, ...], ...] = ()  # replaces the default shapes
    library: str | None = None  # the array library that softwarp's implementation needs, if not the suite's default
    select_compared: Callable[..., list[Array]] | None = None  # slices results that are too large to compare in full
    input_names: tuple[str, ...] = ()  # needed if they do not follow from the operation's name
    widths: tuple[int, ...] = ()  # replaces the default widths; `bench` then runs the operation only on request
    is_causal: bool = False  # the last two axes are queries and keys, so a large case is a batch of square matrices
    variant_of: str | None = None  # the operation whose reference and implementations it uses on its own inputs
    counted_row_stride: int = 1  # the labels, which are the last input, are ignored except in every such row


def _truncate_weight_gradient(results: Sequence[Array]) -> list[Array]:
    return [*results[:2], *(gradient[..., : references.COMPARED_FEATURE_COUNT] for gradient in results[2:])]


_ATTENTION = 197, 2048
_VOCABULARIES = 1000, 50257
_HIDDEN = (4096,)
_CROSS_ENTROPY = OperationSpec(inputs.make_logits_and_labels, summed_results=(0,), is_mean=True)
_BINARY_CROSS_ENTROPY = _CROSS_ENTROPY._replace(make_inputs=inputs.make_logits_and_binary_targets)
_DISTILLATION = _CROSS_ENTROPY._replace(
    make_inputs=inputs.make_student_and_teacher_logits, input_names=("logits", "teacher_logits"), widths=_VOCABULARIES
)
_LAST_LAYER = OperationSpec(
    inputs.make_linear_inputs_and_labels,
    summed_results=(0, 2),
    is_mean=True,
    shared_inputs=(1,),
    multiplies_matrices=True,
    timed_shapes=((8192, 128256),),
    library="torch",
    select_compared=_truncate_weight_gradient,
)

# Without `variant_of`, a key is also the name of the reference and of the function in softwarp and in every peer.
OPERATIONS = {
    "softmax": OperationSpec(inputs.make_logits),
    "log_softmax": OperationSpec(inputs.make_logits),
    "logsumexp": OperationSpec(inputs.make_logits),
    "softmax_entropy": OperationSpec(inputs.make_logits),
    "softmax_backward": OperationSpec(inputs.make_gradient_and_probabilities),
    "log_softmax_backward": OperationSpec(inputs.make_gradient_and_log_probabilities),
    "cross_entropy": _CROSS_ENTROPY,
    "cross_entropy_with_grad": _CROSS_ENTROPY,
    "binary_cross_entropy_with_logits": _BINARY_CROSS_ENTROPY,
    "binary_cross_entropy_with_grad": _BINARY_CROSS_ENTROPY,
    "sigmoid": OperationSpec(inputs.make_logits),
    "relu": OperationSpec(inputs.make_logits),
    "sigmoid_backward": OperationSpec(inputs.make_gradient_and_activations),
    "relu_backward": OperationSpec(inputs.make_gradient_and_activations),
    "bias_sigmoid": OperationSpec(inputs.make_logits_and_bias, shared_inputs=(1,)),
    "bias_relu": OperationSpec(inputs.make_logits_and_bias, shared_inputs=(1,)),
    "bias_sigmoid_backward": OperationSpec(inputs.make_gradient_and_activations, summed_results=(1,)),
    "bias_relu_backward": OperationSpec(inputs.make_gradient_and_activations, summed_results=(1,)),
    "masked_softmax": OperationSpec(inputs.make_logits_and_mask, input_names=("x", "where"), widths=_ATTENTION),
    "masked_softmax_backward": OperationSpec(
        inputs.make_gradient_probabilities_and_mask, input_names=("grad", "y", "where"), widths=_ATTENTION
    ),
    "causal_softmax": OperationSpec(inputs.make_logits, widths=_ATTENTION, is_causal=True),
    "causal_softmax_backward": OperationSpec(
        inputs.make_gradient_and_causal_probabilities, widths=_ATTENTION, is_causal=True
    ),
    "silu": OperationSpec(inputs.make_logits, widths=_HIDDEN),
    "log_sigmoid": OperationSpec(inputs.make_logits, widths=_HIDDEN),
    "silu_backward": OperationSpec(inputs.make_gradient_and_logits, input_names=("grad", "x"), widths=_HIDDEN),
    "log_sigmoid_backward": OperationSpec(inputs.make_gradient_and_logits, input_names=("grad", "x"), widths=_HIDDEN),
    "bias_silu": OperationSpec(inputs.make_logits_and_bias, shared_inputs=(1,), widths=_HIDDEN),
    "bias_silu_backward": OperationSpec(
        inputs.make_gradient_logits_and_bias,
        summed_results=(1,),
        shared_inputs=(2,),
        input_names=("grad", "x", "bias"),
        widths=_HIDDEN,
    ),
    "token_stats": OperationSpec(inputs.make_logits_and_labels, input_names=("logits", "target"), widths=_VOCABULARIES),
    "token_stats_backward": OperationSpec(
        inputs.make_token_stats_backward_inputs,
        input_names=("logits", "target", "grad_log_prob", "grad_entropy"),
        widths=_VOCABULARIES,
    ),
    "gather_log_softmax": OperationSpec(
        inputs.make_logits_and_indices, input_names=("logits", "indices"), widths=_VOCABULARIES
    ),
    "gather_log_softmax_backward": OperationSpec(
        inputs.make_gradient_logits_and_indices, input_names=("grad", "logits", "indices"), widths=_VOCABULARIES
    ),
    "distillation_loss": _DISTILLATION,
    "distillation_loss_with_grad": _DISTILLATION,
    "jensen_shannon_with_grad": _DISTILLATION,
    "training_step": OperationSpec(
        inputs.make_batch_and_parameters,
        summed_results=(0, 1),
        is_mean=True,
        shared_inputs=(2, 3, 4, 5),
        multiplies_matrices=True,
        timed_shapes=((64, 10), (16384, 1000)),
    ),
    "torch_cross_entropy": _CROSS_ENTROPY._replace(library="torch"),
    "vocab_parallel_cross_entropy": _CROSS_ENTROPY._replace(library="torch", timed_shapes=((8192, 131072),)),
    "linear_cross_entropy": _LAST_LAYER,
    "linear_cross_entropy_768": _LAST_LAYER._replace(
        make_inputs=partial(inputs.make_linear_inputs_and_labels, feature_count=768),
        timed_shapes=((16384, 50257),),
        variant_of="linear_cross_entropy",
    ),
    "linear_cross_entropy_ignored": _LAST_LAYER._replace(variant_of="linear_cross_entropy", counted_row_stride=10),
    "language_model_step": _LAST_LAYER._replace(
        make_inputs=inputs.make_language_model_inputs,
        summed_results=(0, 1, 2),
        shared_inputs=(2, 3, 4, 5, 6, 7),
        timed_shapes=((16, 1024, 50257),),
    ),
    "linear_token_stats": _LAST_LAYER,
    "linear_gather_log_softmax": _LAST_LAYER._replace(make_inputs=inputs.make_linear_inputs_and_top_classes),
    "linear_distillation_loss": _LAST_LAYER._replace(
        make_inputs=inputs.make_student_and_teacher_layers, shared_inputs=(1, 3)
    ),
}

# The operations that launch only softwarp's kernels, on any library's arrays.
KERNEL_OPERATIONS = tuple(name for name, spec in OPERATIONS.items() if not (spec.library or spec.multiplies_matrices))
# The operations that `bench` runs if none is named.
DEFAULT_OPERATIONS = tuple(name for name, spec in OPERATIONS.items() if not spec.widths)


class Case(NamedTuple):
    """Identifies one operation at one dtype and shape."""

    operation: str
    dtype: str
    shape: tuple[int, ...]
    definition: Definition | None = None  # set for a user-defined operation; a run file stores only its name

    def __str__(self) -> str:
        return f"{self.operation} {self.dtype} {'x'.join(map(str, self.shape))}"

    @property
    def spec(self) -> OperationSpec:
        return OperationSpec(self.definition.make_inputs) if self.definition else OPERATIONS[self.operation]

    def make_inputs(self) -> tuple[Array, ...]:
        arrays = self.spec.make_inputs(np.random.default_rng(self.shape), self.shape, self.dtype)
        for offset in range(1, self.spec.counted_row_stride):
            arrays[-1][offset :: self.spec.counted_row_stride] = IGNORE_INDEX
        return arrays

    def select_rows(self, arrays: Sequence[Array], rows: slice | Array) -> list[Array]:
        """Return the inputs of a call on only `rows`. Shared inputs are returned unchanged."""
        return [array if index in self.spec.shared_inputs else array[rows] for index, array in enumerate(arrays)]

    def count_unread_bytes(self, arrays: Sequence[Array]) -> int:
        """Return the number of bytes in the input `arrays` that a causal mask excludes."""
        if not self.spec.is_causal:
            return 0
        return round(count_ideal_bytes(arrays, []) * (1 - compute_causal_fraction(self.shape)))

    def compute_expected(self, *arrays: Array) -> tuple[Expected, ...]:
        """Return what the rows in `arrays`, which may be a subset of the case's rows, contribute to each result."""
        if self.definition:  # its rows may depend on each other, so `arrays` must have them all
            return self.definition.compute_expected(arrays, self.dtype)
        results = as_result_tuple(getattr(references, self.spec.variant_of or self.operation)(*arrays))
        if self.spec.is_mean:
            counted_row_count = ceil_div(self.shape[0], self.spec.counted_row_stride)
            return tuple(result.scale_by(len(arrays[0]) / counted_row_count) for result in results)
        return results


def as_result_tuple(returned: Any) -> tuple[Any, ...]:
    """Return a function's results as a tuple, even if it returned only one."""
    return tuple(returned) if isinstance(returned, tuple) and not isinstance(returned, Expected) else (returned,)


def compute_causal_fraction(shape: Sequence[int]) -> float:
    """Return the fraction of the elements that a causal mask keeps."""
    query_count, key_count = shape[-2:]
    nonempty_row_count = min(query_count, key_count)
    return nonempty_row_count * (key_count - (nonempty_row_count - 1) / 2) / max(query_count * key_count, 1)


def count_ideal_bytes(arrays: Sequence[Array], results: Sequence[Array]) -> int:
    """Return the memory traffic of reading each input once and writing each result once."""
    return sum(array.nbytes for array in (*arrays, *results))
