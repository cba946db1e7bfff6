"""Generates the edge cases of `check`. Each category targets one type of bug, and lists its smallest input first."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy import inf, nan

from softwarp_harness import references
from softwarp_harness.cases import OPERATIONS, Case, views
from softwarp_harness.cases.definitions import DefinitionError, is_float
from softwarp_harness.cases.preconditions import Preconditions
from softwarp_harness.references.accuracy import Array
from softwarp_harness.references.precision import ignore_float_errors

ORDINARY_WIDTH = 64
_IGNORE_INDEX = -100
_LABEL_PREFIXES = "cross_entropy", "token_stats", "gather"  # of the operations that take labels or indices
_STRETCHED_WIDTH = 96  # three elements for each lane of a warp
_WIDTHS = 1, 2, 3, 5, 8, 31, 32, 33, 63, 65, 127, 129, 255, 256, 257, 513, 1023, 1024, 1025, 2049, 4099
_LONG_WIDTHS = 2048, 6000, 21843, 70000
_ROW_COUNTS = 1, 3, 33, 129, 513, 1025, 4097, 16385, 70000
_MAX_TESTED_WIDTH = 1 << 20  # of a declared maximum
_MAX_ELEMENTS = 10_000_000  # this limits the row count where a declared multiple makes the narrowest row wide


def make_views(alignment: int) -> dict[str, views.View]:
    """Return the memory layouts by description. Their offset and row padding are `alignment` elements."""
    return {
        "offset by " + ("one element" if alignment == 1 else f"{alignment} elements"): views.View(offset=alignment),
        "with padded rows": views.View(padding={1: alignment}),
        "of every other column": views.ALTERNATE_COLUMNS,
        "in column-major order": views.COLUMN_MAJOR,
    }


class EdgeCase(NamedTuple):
    """Pairs one input of `check` with the property to test on it. `arrays` holds the inputs as NumPy arrays."""

    case: Case
    arrays: tuple[Array, ...]
    is_strict: bool = False  # use softwarp's own error bounds. Elsewhere, rounding errors would mask other bugs
    view: str | None = None  # a key of `make_views(alignment)`
    alignment: int = 1
    # Check the results, that the inputs are unchanged, that two calls agree, or only that a GPU accepts the launch.
    mode: Literal["result", "inputs", "repeat", "launch"] = "result"
    input_error: str = ""  # why the user's `inputs` function returned no arrays

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape if self.arrays and self.case.definition else self.case.shape

    @property
    def shape_text(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def has_invalid_label(self) -> bool:
        if self.case.definition or not self.case.operation.startswith(_LABEL_PREFIXES):
            return False
        labels = next(array for array in self.arrays if array.dtype.kind == "i")
        return bool(((labels != _IGNORE_INDEX) & ((labels < 0) | (labels >= self.shape[1]))).any())


class CaseFactory:
    """Builds the edge cases of a built-in operation in one dtype. Each width is fitted to `preconditions`."""

    def __init__(self, operation: str, dtype: str, preconditions: Preconditions) -> None:
        self.operation = operation
        self.dtype = dtype
        self.preconditions = preconditions

    @property
    def input_names(self) -> Sequence[str]:
        if names := OPERATIONS[self.operation].input_names:
            return names
        if self.operation.endswith("_backward"):
            return "grad", "y"
        return ("logits", "target") if "cross_entropy" in self.operation else ("x", "bias")

    @property
    def has_labels(self) -> bool:
        return self.operation.startswith(_LABEL_PREFIXES)

    def make_random_case(self, rows: int, cols: int, **fields: Any) -> EdgeCase:
        """Return normal random values with maxima at the ends of rows, so that no tolerance hides a skipped column."""
        cols = self.preconditions.fit_width(cols)
        x = np.random.default_rng((rows, cols)).normal(0, 3, (rows, cols))
        if x.size:
            maxima = x.max(axis=1)
            x[0, -1] = maxima[0] + 1
            x[-1, 0] = maxima[-1] + 1
        return self.make_case(x)._replace(**fields)

    @ignore_float_errors
    def make_case(self, logits: Array, labels: Sequence[int] | None = None) -> EdgeCase:
        """Return the case with these `logits` and `labels`. A backward operation gets the forward result on them."""
        width = np.shape(logits)[1]
        x = _stretch_rows(logits, self.preconditions.fit_width(width)).astype(self.dtype)
        if labels is not None:  # a label follows its class, and an invalid one stays invalid
            new_labels = [*_spread_indices(width, x.shape[1]), x.shape[1]]
            labels = [label if label < 0 else new_labels[label] for label in labels]
        case = Case(self.operation, self.dtype, x.shape)
        arrays = list(case.make_inputs())
        if "y" in self.input_names:
            forward = getattr(references, self.operation.removeprefix("bias_").removesuffix("_backward"))
            arrays[1] = forward(x, *arrays[2:]).value.astype(np.float64).astype(self.dtype)
            return EdgeCase(case, tuple(arrays))
        arrays[1 if self.input_names[0] == "grad" else 0] = x
        if labels is not None and "indices" in self.input_names:
            arrays[-1][:] = np.c_[labels]
        elif labels is not None and self.has_labels:
            arrays[1] = np.array(labels, np.int64)
        elif labels is not None and self.operation.startswith("binary"):
            arrays[1] = (np.arange(x.shape[1]) == np.c_[labels]).astype(self.dtype)
        return EdgeCase(case, tuple(arrays))

    def make_row_cases(self, *rows: list[float], is_strict: bool = False) -> Iterator[EdgeCase]:
        """Yield a case for each of `rows`, then one with all of them widened and an ordinary row. Labels are last."""
        for row in rows:
            yield self.make_case([row], [len(row) - 1])._replace(is_strict=is_strict)
        rows = *rows, [3.0, 1.0, -1.0]
        width = self.preconditions.fit_width(_STRETCHED_WIDTH)
        logits = np.concatenate([_stretch_rows([row], width) for row in rows])
        yield self.make_case(logits, [width - 1] * len(logits))._replace(is_strict=is_strict)

    def select_submatrix(self, edge_case: EdgeCase, rows: Array, cols: Array) -> EdgeCase:
        """Return `edge_case` with only the row indices `rows` and the column indices `cols`."""
        shared_inputs = OPERATIONS[self.operation].shared_inputs
        width = edge_case.shape[1]
        arrays = [array if index in shared_inputs else array[rows] for index, array in enumerate(edge_case.arrays)]
        if len(cols) < width:
            columnless_prefix = "grad" if "indices" in self.input_names else "grad_"
            arrays = [
                array if name.startswith(columnless_prefix) else _select_columns(array, cols, width)
                for name, array in zip(self.input_names, arrays, strict=False)
            ]
        return edge_case._replace(case=edge_case.case._replace(shape=(len(rows), len(cols))), arrays=tuple(arrays))


def _spread_indices(count: int, width: int) -> Array:
    """Return `count` evenly spaced column indices, from the first to the last of `width`."""
    return np.arange(count) * (width - 1) // max(count - 1, 1)


def _stretch_rows(rows: Array, width: int) -> Array:
    """Return `rows` spread over `width` columns. The other columns repeat each row's first value."""
    values = np.asarray(rows, np.float64)
    stretched = np.repeat(values[:, :1], width, axis=1)
    stretched[:, _spread_indices(values.shape[1], width)] = values
    return stretched


def _select_columns(array: Array, cols: Array, width: int) -> Array:
    if array.dtype.kind != "i":
        return np.ascontiguousarray(array[..., cols])
    # A label maps to its class, or to an adjacent one that remains. An invalid label stays invalid.
    new_labels = np.minimum(np.searchsorted(cols, array), len(cols) - 1)
    return np.where(array < 0, array, np.where(array >= width, len(cols), new_labels))


class UserCaseFactory(CaseFactory):
    """Builds the edge cases of a user-defined operation. Special values go into its first floating-point input."""

    def __init__(
        self, case: Case, preconditions: Preconditions, input_names: Sequence[str], call_in_worker: Callable[..., Any]
    ) -> None:
        super().__init__(case.operation, case.dtype, preconditions)
        self._case = case
        self._input_names = input_names
        self._call_in_worker = call_in_worker  # only the worker imports the user's files

    @property
    def input_names(self) -> Sequence[str]:
        return self._input_names

    def make_random_case(self, rows: int, cols: int, **fields: Any) -> EdgeCase:
        case = self._case._replace(shape=(rows, self.preconditions.fit_width(cols)))
        return self._call_in_worker(_make_user_case, case)._replace(**fields)

    @ignore_float_errors
    def make_case(self, logits: Array, labels: Sequence[int] | None = None) -> EdgeCase:
        values = _stretch_rows(logits, self.preconditions.fit_width(np.shape(logits)[1]))
        edge_case = self.make_random_case(*values.shape)
        for array in edge_case.arrays:
            if array.ndim and is_float(array):
                array[...] = np.resize(values, array.shape).astype(array.dtype)
                break
        return edge_case

    def select_submatrix(self, edge_case: EdgeCase, rows: Array, cols: Array) -> EdgeCase:
        """Slice the inputs that have the case's shape, and regenerate the others, whose axes are unknown."""
        smaller = self.make_random_case(len(rows), len(cols))
        arrays = (
            old[np.ix_(rows, cols)] if old.shape == edge_case.case.shape and new.shape == smaller.case.shape else new
            for old, new in zip(edge_case.arrays, smaller.arrays, strict=False)
        )
        return edge_case._replace(case=smaller.case, arrays=tuple(arrays), input_error=smaller.input_error)


def _make_user_case(case: Case) -> EdgeCase:
    try:
        return EdgeCase(case, case.make_inputs())
    except DefinitionError as error:
        return EdgeCase(case, (), input_error=str(error))


def _generate_precision_cases(factory: CaseFactory) -> Iterator[EdgeCase]:
    yield from factory.make_row_cases([3, 1, -1], is_strict=True)
    yield factory.make_random_case(4, 300, is_strict=True)


def _generate_large_values(factory: CaseFactory) -> Iterator[EdgeCase]:
    dtype_max = float(ml_dtypes.finfo(factory.dtype).max)
    large = min(1e8, dtype_max / 2)
    yield from factory.make_row_cases([89, 90], [-120, -121], [1000, 0], [-1000, -1000], [large] * 2, [-large] * 2)
    if isinstance(factory, UserCaseFactory):  # its squares may overflow, but a variance must tolerate a large mean
        yield from factory.make_row_cases([10000, 10001, 10003])
    else:
        yield factory.make_case([[-0.88 * dtype_max, 0.88 * dtype_max]], [1])


def _generate_ignored_rows(factory: CaseFactory) -> Iterator[EdgeCase]:
    yield factory.make_case([[1, 2, 3], [1, 0, -1]], [2, _IGNORE_INDEX])
    yield factory.make_case([[1, 2, 3], [nan, nan, nan]], [2, _IGNORE_INDEX])
    yield factory.make_case([[1, 2, 3]], [_IGNORE_INDEX])


def _generate_empty_inputs(factory: CaseFactory) -> Iterator[EdgeCase]:
    yield factory.make_random_case(0, 3)
    if not factory.has_labels:  # with zero classes, no label is valid
        yield factory.make_random_case(2, 0)


def _generate_widths(factory: CaseFactory) -> Iterator[EdgeCase]:
    """Yield the supported widths on both sides of each of `_WIDTHS`, and a few small multiples."""
    declared = factory.preconditions
    widths = {*_WIDTHS, *map(declared.round_down, _WIDTHS), *(count * declared.multiple_of for count in (2, 3, 5))}
    for cols in sorted(set(map(declared.fit_width, widths)) - {0}):
        yield factory.make_random_case(2, cols)


def _generate_many_rows(factory: CaseFactory) -> Iterator[EdgeCase]:
    cols = factory.preconditions.fit_width(4)
    return (factory.make_random_case(rows, cols) for rows in _ROW_COUNTS if rows * cols <= _MAX_ELEMENTS)


def _generate_views(factory: CaseFactory) -> Iterator[EdgeCase]:
    alignment = factory.preconditions.multiple_of
    return (factory.make_random_case(3, 64, view=view, alignment=alignment) for view in make_views(alignment))


def _generate_long_rows(factory: CaseFactory) -> Iterator[EdgeCase]:
    declared = factory.preconditions
    widths = set(_LONG_WIDTHS)
    if declared.max_columns:
        max_width = declared.fit_width(_MAX_TESTED_WIDTH)
        widths |= {max_width, max_width - declared.multiple_of}
    for cols in sorted(set(map(declared.fit_width, widths)) - {0}):
        yield factory.make_case(np.zeros((1, cols)))  # a 16-bit sum of ones saturates or overflows
        yield factory.make_random_case(1, cols)


class Category(NamedTuple):
    generate_cases: Callable[[CaseFactory], Iterator[EdgeCase]]
    operation_prefixes: str | tuple[str, ...] = ""  # of the operations that it applies to
    is_growing: bool = False  # whether its inputs grow until they are slow without a GPU
    is_builtin_only: bool = False  # whether it does not apply to user-defined operations


CATEGORIES = {
    "ordinary": Category(lambda factory: iter([factory.make_random_case(8, ORDINARY_WIDTH)])),
    "precision": Category(_generate_precision_cases),
    "small-results": Category(
        lambda factory: factory.make_row_cases([0, 20], [-40, 0], [-20, 20], [-60, 0], is_strict=True),
        is_builtin_only=True,
    ),
    "large-values": Category(_generate_large_values),
    "masks": Category(lambda factory: factory.make_row_cases([-inf, 0, 1], [-inf, -inf, 0])),
    "non-finite": Category(
        lambda factory: factory.make_row_cases([0, inf], [0, nan], [0, nan, 0], [nan, nan], [-inf, -inf])
    ),
    "ignored-rows": Category(_generate_ignored_rows, _LABEL_PREFIXES, is_builtin_only=True),
    "widths": Category(_generate_widths, is_growing=True),
    "long-rows": Category(_generate_long_rows, is_growing=True),
    "many-rows": Category(_generate_many_rows, is_growing=True),
    "empty": Category(_generate_empty_inputs),
    "views": Category(_generate_views),
    "inputs-kept": Category(lambda factory: iter([factory.make_random_case(8, 64, mode="inputs")])),
    "determinism": Category(lambda factory: iter([factory.make_random_case(8, 256, mode="repeat")])),
    # This is last, since an assertion in a kernel may invalidate the CUDA context.
    "bad-labels": Category(
        lambda factory: (factory.make_case([[1, 2, 3]] * 2, [label, 0]) for label in (3, -1)),
        _LABEL_PREFIXES,
        is_builtin_only=True,
    ),
}
