"""Lists the shapes that are validated and timed."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod

import numpy as np

from softwarp.spec.integers import ceil_div
from softwarp_harness.cases import OPERATIONS, Case

DTYPES = ("bfloat16", "float32")
LARGE_BYTES = 256 << 20
SIMULATED_BYTES = 64 << 10
LARGE_WIDTHS = (10, 4096, 50257)
SMALL_SHAPES = ((300, 10), (9, 1000), (2, 4099), (1, 20000))  # rows in a shared tile, a warp, a block and a cluster
HEADLINE_OPERATIONS = ("softmax", "cross_entropy_with_grad")

# An entry is a shape, or a width that gets enough rows for `LARGE_BYTES` of input.
PRESETS: dict[str, tuple[int | tuple[int, int], ...]] = {
    "classifiers": (2, 10, 1000, 21843),
    "vocabularies": (32000, 50257, 128256, 152064, 262144),
    "attention": (128, 197, 512, 2048, 8192),
    "decoding": ((1, 128256), (8, 152064), (32, 262144), (1, 1_000_000)),
    "small": ((32, 10), (64, 1000), (8, 8192)),
}


def make_large_case(operation: str, dtype: str, column_count: int, input_bytes: int = LARGE_BYTES) -> Case:
    """Return a case with about `input_bytes` of input. A causal case is a batch of matrices, square if that fits."""
    row_count = ceil_div(input_bytes, column_count * np.dtype(dtype).itemsize)
    if operation in OPERATIONS and OPERATIONS[operation].is_causal:
        return Case(operation, dtype, (ceil_div(row_count, column_count), min(row_count, column_count), column_count))
    return Case(operation, dtype, (row_count, column_count))


def list_preset_cases(preset: str, operation: str, dtype: str, input_bytes: int = LARGE_BYTES) -> list[Case]:
    cases = []
    for size in PRESETS[preset]:
        case = make_large_case(operation, dtype, size if isinstance(size, int) else size[1], input_bytes)
        cases.append(case if isinstance(size, int) or prod(size) > prod(case.shape) else case._replace(shape=size))
    return cases


def list_requested_cases(
    operations: Iterable[str],
    dtypes: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    presets: Sequence[str],
    input_bytes: int = LARGE_BYTES,
) -> list[Case]:
    cases = []
    for name, dtype in product(operations, dtypes):
        cases += [Case(name, dtype, shape) for shape in shapes]
        cases += [case for preset in presets for case in list_preset_cases(preset, name, dtype, input_bytes)]
    return cases


def list_small_cases(operations: Iterable[str], dtypes: Sequence[str] = DTYPES) -> list[Case]:
    """Return the simulator's cases. Matrix products get one tiny shape, as they are slow in `longdouble`."""
    return [
        Case(name, dtype, shape)
        for name in operations
        for dtype in dtypes
        for shape in (((16, 10),) if OPERATIONS[name].multiplies_matrices else SMALL_SHAPES)
    ]


def list_emulated_cases(operations: Sequence[str], dtypes: Sequence[str]) -> list[Case]:
    """Return the emulator's cases at full size. The default list is short, as each kernel takes seconds to compile."""
    if not operations:
        activations = list_timed_cases(("sigmoid", "relu"), dtypes or DTYPES[:1], brief=True)
        return list_timed_cases(HEADLINE_OPERATIONS, dtypes or DTYPES) + activations
    return [
        case
        for name in operations
        for case in (list_small_cases if OPERATIONS[name].multiplies_matrices else list_timed_cases)(
            [name], dtypes or DTYPES
        )
    ]


def get_default_width(operation: str) -> int:
    return max(OPERATIONS[operation].widths, default=LARGE_WIDTHS[1])


def list_timed_cases(
    operations: Iterable[str], dtypes: Sequence[str] = DTYPES, brief: bool = False, input_bytes: int = LARGE_BYTES
) -> list[Case]:
    """Return the cases that are timed on a GPU. With `brief`, only the headline operations get several widths."""
    cases = []
    for name in operations:
        widths = OPERATIONS[name].widths or LARGE_WIDTHS
        widths = (get_default_width(name),) if brief and name not in HEADLINE_OPERATIONS else widths
        for dtype in dtypes:
            fixed_cases = [Case(name, dtype, shape) for shape in OPERATIONS[name].timed_shapes]
            cases += fixed_cases or [make_large_case(name, dtype, column_count, input_bytes) for column_count in widths]
    return cases
