"""The sweep cases cover every operation, dtype and option, on shapes and views that softwarp was not tuned for."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from softwarp.spec.integers import round_up
from softwarp_harness import references
from softwarp_harness.cases import KERNEL_OPERATIONS, OPERATIONS, Case, as_result_tuple, views
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.implementations import SOFTWARP
from softwarp_harness.implementations.staging import Call, bind_inputs
from softwarp_harness.references.accuracy import Array, Expected, get_namespace

_PRIME_WIDTHS = (3, 31, 101, 509, 4099, 21841, 50261, 131101)
_WIDTHS_ABOVE_THRESHOLDS = (9, 49, 65, 97, 193, 385, 1025, 2049, 16385, 32769, 262145)
_SMALL_SHAPES = ((64, 1000), (1, 128256), (8, 128256))
_ATTENTION_WIDTHS = (128, 197, 2048, 8192)
_CLASS_COUNTS = (1000, 50257, 151936)

_ELEMENTWISE_NAMES = ("sigmoid", "relu", "silu", "binary")
_MASKS = ("causal", "where", "padding", "bias")
_VIEWS = {"transposed": views.COLUMN_MAJOR, "[:, :-1]": views.PADDED_ROWS, "offset": views.OFFSET}
_IMAGE_SHAPES = {"NCHW": (32, 32), "NCHW odd": (27, 27)}
_KEYWORDS_BY_OPTION: dict[str, dict[str, Any]] = {  # `build_arguments` replaces None with an array.
    "temperature": {"temperature": 0.7},
    "smoothing": {"label_smoothing": 0.1},
    "weight": {"weight": None},
    "pos_weight": {"pos_weight": None},
    "z_loss": {"z_loss": 1e-4},
    "softcap": {"softcap": 30.0},
    "softcaps": {"softcap": 30.0, "teacher_softcap": 50.0},
    "unreduced": {"reduction": "none"},
    "return_stats": {"return_stats": True},
    "divisor": {"divisor": 1000.0},
    "smoothing and weight": {"label_smoothing": 0.1, "weight": None},
}
_INDEX_COUNTS = {"1 index": 1, "64 indices": 64}  # of each row; the default is 20
_RNG = np.random.default_rng(0)


class SweepCase(NamedTuple):
    operation: str
    dtype: str
    cols: int  # 0 means that the entire input is one row
    view: str = ""
    option: str = ""
    rows: int = 0  # 0 means as many rows as a large input needs

    def __str__(self) -> str:
        size = f"{self.rows}x{self.cols} small" if self.rows else str(self.cols or "one row")
        return " ".join(filter(None, (self.operation, self.dtype, size, self.view, self.option)))

    @property
    def is_row_operation(self) -> bool:
        return not any(name in self.operation for name in _ELEMENTWISE_NAMES)

    @property
    def is_mean(self) -> bool:
        return OPERATIONS[self.operation].is_mean and self.option != "unreduced"

    def make_case(self, input_bytes: int) -> Case:
        if self.rows:
            return Case(self.operation, self.dtype, (self.rows, self.cols))
        column_count = self.cols or input_bytes // np.dtype(self.dtype).itemsize + 1
        case = make_large_case(self.operation, self.dtype, column_count, input_bytes)
        row_multiple = min(case.shape) if self.option in _MASKS else int(np.prod(_IMAGE_SHAPES.get(self.view, 1)))
        return case._replace(shape=(round_up(case.shape[0], row_multiple), column_count))

    def build_arguments(self, inputs: list[Array]) -> tuple[list[Array], dict[str, Any]]:
        """Return the positional and keyword arguments of the call, from the contiguous `inputs` of its `Case`."""
        row_count, column_count = inputs[0].shape
        if self.option in _MASKS:
            # Each head is a square matrix of queries by keys. With fewer rows than keys, they are its last queries.
            heads = [array.reshape(-1, min(row_count, column_count), column_count) for array in inputs]
            return heads, _make_mask_keywords(self.option, heads[0])
        xp = get_namespace(inputs[0])
        shared_indices = OPERATIONS[self.operation].shared_inputs
        keywords = dict(_KEYWORDS_BY_OPTION.get(self.option, {}))
        if self.option == "soft targets":
            inputs = [inputs[0], (abs(inputs[0][::-1].astype("float32")) / (2.4 * column_count)).astype(self.dtype)]
        for name in keywords.keys() & {"weight", "pos_weight"}:
            keywords[name] = xp.asarray(_RNG.random(column_count, np.float32))
        if index_count := _INDEX_COUNTS.get(self.option):
            shape = row_count, self.cols
            inputs = list(map(xp.asarray, OPERATIONS[self.operation].make_inputs(_RNG, shape, self.dtype, index_count)))
        if self.option == "row temperatures":
            keywords["temperature"] = xp.asarray(0.5 + _RNG.random((row_count, 1), np.float32))
        if self.is_row_operation and self.view in ("axis=0", *_IMAGE_SHAPES):
            keywords["axis"] = int(self.view in _IMAGE_SHAPES)
        arrays = [array if k in shared_indices else _apply_view(array, self.view) for k, array in enumerate(inputs)]
        return arrays, keywords

    def bind_call(self, arrays: list[Array], keywords: dict[str, Any]) -> Call:
        function = SOFTWARP.get_function(self.operation)
        return bind_inputs(partial(function, **keywords) if keywords else function, arrays)

    def compute_expected(self, arrays: list[Array], keywords: dict[str, Any]) -> tuple[Expected, ...]:
        return flatten_results(getattr(references, self.operation)(*arrays, **keywords))


def flatten_results(results: Any) -> tuple[Any, ...]:
    """Return `results` as a flat tuple, in which a nested `TokenStats` becomes four arrays."""
    return tuple(array for result in as_result_tuple(results) for array in as_result_tuple(result))


def _make_mask_keywords(mask: str, x: Array) -> dict[str, Any]:
    """Return the keyword for `mask`. "padding" is a `where` that is broadcast over the queries."""
    if mask == "causal":
        return {"causal": True}
    values = get_namespace(x).ascontiguousarray(x[..., ::-1])
    if mask == "bias":
        return {"bias": values}
    where = (values[:, :1] if mask == "padding" else values).astype("float32") > -2
    where[..., 0] = True
    return {"where": where}


def _apply_view(array: Array, view: str) -> Array:
    xp = get_namespace(array)
    if view in _IMAGE_SHAPES:
        images = array.reshape(-1, *_IMAGE_SHAPES[view], *array.shape[1:])
        return xp.ascontiguousarray(xp.moveaxis(images, -1, 1)) if array.ndim == 2 else images
    if array.ndim == 1 or not view:
        return array
    return xp.ascontiguousarray(array.T) if view == "axis=0" else _VIEWS[view].copy_array(array)


def list_sweep_cases(predicate: Callable[[SweepCase], bool] = lambda case: True) -> list[SweepCase]:
    """Return the cases that satisfy `predicate`. They sample the product of operations, widths, views and options."""
    cases: list[SweepCase] = []

    def add_cases(
        operations: Iterable[str],
        widths: Iterable[int],
        dtypes: Iterable[str] = ("bfloat16",),
        views: Iterable[str] = ("",),
        options: Iterable[str] = ("",),
    ) -> None:
        cases.extend(SweepCase(*fields) for fields in product(operations, dtypes, widths, views, options))

    loss = "cross_entropy_with_grad"
    # The masks are options of softmax here, not separate operations.
    add_cases([name for name in KERNEL_OPERATIONS if not name.startswith(("masked_", "causal_"))], [101, 4099])
    add_cases([loss], [2, *_PRIME_WIDTHS, *_WIDTHS_ABOVE_THRESHOLDS, 0])
    add_cases(["softmax"], [2, 65, 385, 32769, 131101, 0])
    add_cases(["softmax", "sigmoid"], [101], dtypes=["float16", "float32", "float64"])
    add_cases([loss], [4099], dtypes=["float16", "float32", "float64"])
    add_cases([loss], [31, 21841], options=["temperature", "smoothing", "weight", "z_loss", "softcap", "unreduced"])
    add_cases([loss], [31, 21841], options=["divisor", "smoothing and weight", "soft targets"])
    add_cases(["binary_cross_entropy_with_grad"], [101], options=["weight", "pos_weight", "unreduced"])
    add_cases(["softmax", loss, "bias_sigmoid", "bias_relu_backward"], [31, 4099], views=["[:, :-1]", "offset"])
    add_cases(["softmax", loss, "bias_sigmoid", "bias_relu_backward"], [4099], views=["transposed"])
    add_cases(["softmax", loss], [3, 101, 509], views=["axis=0"])
    add_cases(["softmax", loss], [21, 150], views=_IMAGE_SHAPES)
    add_cases(["softmax"], [509], dtypes=["float32"], views=["axis=0"])
    add_cases(["softmax_backward"], [131101])
    add_cases(["softmax"], _ATTENTION_WIDTHS, options=_MASKS)
    add_cases(["softmax_backward"], _ATTENTION_WIDTHS, options=["causal", "where"])
    add_cases(["softmax"], [197, 50261], options=["row temperatures"])
    token_prefixes = "token_stats", "distillation", "jensen_shannon"
    add_cases([name for name in KERNEL_OPERATIONS if name.startswith(token_prefixes)], _CLASS_COUNTS)
    add_cases(["distillation_loss_with_grad"], [32000, *_CLASS_COUNTS[1:]], options=["softcaps"])
    add_cases([loss], _CLASS_COUNTS, options=["return_stats"])
    gathers = "gather_log_softmax", "gather_log_softmax_backward"
    add_cases(gathers, [32000, 50257, 151936], options=["", *_INDEX_COUNTS])
    cases += [
        SweepCase(name, "bfloat16", cols, rows=rows) for name in ("softmax", loss) for rows, cols in _SMALL_SHAPES
    ]
    return list(filter(predicate, dict.fromkeys(cases)))
