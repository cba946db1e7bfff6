"""A kernel's argument is a tree of named tuples.

Its leaves are integers, which the plan fixes, and placeholders, which each call fills. A field that a kernel does not
use is `ABSENT`, and takes no parameter.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from softwarp.spec.integers import ceil_div

ABSENT: Any = ()
TICKET_BYTES = 8

type Address = Any  # a Placeholder in a plan, and an integer in a kernel
type Record = Any  # a named tuple whose fields are names from the operation's declaration


@dataclass(frozen=True)
class Placeholder:
    """A placeholder refers to the call's address number `index`, or to its scalar if `dtype` is a float type."""

    index: int
    dtype: str = "int64"


class FastDivisor(NamedTuple):
    """For 0 <= n < 2^63, n // value equals the high half of 2n * multiplier, shifted right by `shift`."""

    value: int
    multiplier: int  # its 64 bits, as a signed integer
    shift: int


def make_fast_divisor(value: int) -> FastDivisor:
    """Return the multiplier and shift that divide by `value`. A value of 0 is treated as 1."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return FastDivisor(value=value, multiplier=ceil_div(1 << 63 + shift, value) - (1 << 64), shift=shift)


class Dimension(NamedTuple):
    size: FastDivisor
    stride: int  # in bytes


type Walk = tuple[Dimension, ...]  # innermost first


class Vector(NamedTuple):
    address: Address
    dimensions: Walk


class Matrix(NamedTuple):
    address: Address
    rows: Walk
    columns: Walk


class Partials(NamedTuple):
    """The split layout stores the partial states of a row's segments here. The strides are in bytes."""

    address: Address
    row_stride: int
    segment_stride: int
    field_stride: int


class Segments(NamedTuple):
    """The split layout divides each row into segments of `length` columns."""

    per_row: int  # the number of partial states
    length: int
    blocks_per_row: FastDivisor  # in this launch
    last_block: int
    partials: tuple[Partials, ...]  # for each of the operation's reductions


class SumDestination(NamedTuple):
    """A kernel writes its sum here. `device/collectives/sums.py` explains the ticket counter."""

    result: Address  # one scalar, or one for each block if another launch adds them
    row_count: int = ABSENT  # set if the terms were divided by all rows, and the sum must rescale them
    workspace: Address = ABSENT  # the ticket, then the sums of each block
    first_ticket: int = ABSENT


class RowCall(NamedTuple):
    """Holds the argument of a row operation's kernel."""

    row_count: int
    column_count: int
    inputs: Record  # a Matrix for each fragment input
    output: Matrix
    operands: Record  # a Matrix for each array of entries, and a Vector for each other array
    numbers: Record
    causal_end: Vector = ABSENT  # indexing it by row gives the first masked column, not an address
    column_divisor: FastDivisor = ABSENT  # `column_count`, for the shared_tile layout
    segments: Segments = ABSENT
    entry_count: int = ABSENT  # of each row
    sum: SumDestination = ABSENT


class PartialVector(NamedTuple):
    """This vector is truncated by the start or the end of the array."""

    start_index: int  # the index at which it would start
    position: int  # within its period, or -1 if there is no such vector


class ElementCall(NamedTuple):
    """Holds the argument of an elementwise kernel. `device/layouts/elementwise.py` has a diagram."""

    element_count: int
    head_offset: int  # elements from the aligned start of the first vector to the first element
    period: int  # in elements
    strip_count: FastDivisor  # blocks across one period
    iteration_count: int
    partial_vectors: tuple[PartialVector, ...]  # always two; unused ones come last
    inputs: Record  # a Vector for each fragment input
    outputs: tuple[Vector, ...]
    numbers: Record
    sum: SumDestination = ABSENT


class TermCall(NamedTuple):
    """Holds the argument of a kernel that sums one term for each index."""

    term_count: int
    operands: Record
    numbers: Record
    sum: SumDestination = ABSENT


class EarlyExitCall(NamedTuple):
    """Wraps the argument of a kernel that returns immediately if two scalars on the device are equal."""

    left_address: Address
    right_address: Address
    block_count: int  # logical blocks; the grid may be smaller, and then loops
    call: RowCall | ElementCall | TermCall


def iterate_leaves(argument: Any) -> Iterator[int | Placeholder]:
    """Yield the leaves of `argument` in the order of the kernel's parameters."""
    if isinstance(argument, tuple):
        for child in argument:
            yield from iterate_leaves(child)
    else:
        yield argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """Return a tree with the structure of `argument` and with `function` applied to each leaf."""
    if not isinstance(argument, tuple):
        return function(argument)
    children = [map_leaves(function, child) for child in argument]
    return type(argument)(*children) if hasattr(argument, "_fields") else tuple(children)
