"""Defines the contract between layouts and operations. A row layout issues its loads, and then calls:

    block_params = prepare_block(call)                         once, in all threads of the block
    row_params = fetch(call, block_params, row_index)          loads the row's inputs other than its elements
    partial = fold(regs, coords, row_params)                   reduces one thread's fragment; may overwrite `regs`
    rescale(partial, maxima, row_params)                       while the layout reduces the partial states to `total`
    transform(regs, coords, partial, total, row_params)        writes the results to `regs[0]`
    write_row_outputs(call, row_index, total, row_params, thread_sums)     in one thread per row

An operation with two states computes the second in `refold(regs, coords, partial, total, row_params)`. That state is
only summed, and the later steps receive the pair of totals. `regs` keeps its contents from one step to the next.
Layouts never access the fields of a state.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from softwarp.device.lowering.calls import DeviceFunction
from softwarp.device.lowering.combinators import do_nothing, make_constant
from softwarp.device.primitives.dynamic_indexing import make_exchange_item
from softwarp.device.primitives.types import Float, FloatType
from softwarp.spec.operations import Features, Operation


class Coords(NamedTuple):
    """These coordinates locate a thread's fragment in one chunk of a row. The lengths are in elements."""

    start: int  # the chunk's first column
    length: int
    visible_length: int  # the prefix that a causal mask does not exclude
    head_length: int  # the prefix before the first aligned vector
    body_length: int  # the part that is loaded in vectors
    thread_rank: int  # this thread's index among the threads of the row


class Fragment(NamedTuple):
    """A Fragment gives an operation the compile-time parameters of its kernel.

    Attributes
    ----------
    real : type
        The compute dtype, `np.float32` or `np.float64`.
    features : Features
        The options and optional arrays that the kernel is compiled with.
    slots : int
        The number of items per thread, which is the length of each array in `regs`.
    vector_item_count : int
        The number of items that are loaded in vectors. They precede head and tail items, and their columns ascend.
    threads_per_row, rows_per_warp, threads_per_block : int
        The geometry of the launch.
    cast_column : device function
        It casts a value to the narrowest integer type that can index every column.
    find_item_index : device function
        `find_item_index(coords, column)` returns the index of this thread's item for `column`, or -1 if it has none.
    column_in : device function
        `column_in(coords, item_index)` returns `(in_bounds, base, offset)`. The item's column is `base + offset`,
        where `offset` is a compile-time constant.
    """

    real: FloatType
    features: Features
    slots: int
    vector_item_count: int
    threads_per_row: int
    rows_per_warp: int
    threads_per_block: int
    cast_column: DeviceFunction
    find_item_index: DeviceFunction
    column_in: DeviceFunction

    @property
    def is_single_thread(self) -> bool:
        """Return True if one thread holds the entire row, in which case `partial` equals `total`."""
        return self.threads_per_row == 1

    def make_exchange_item(self, writes: bool) -> DeviceFunction:
        """Return `exchange_item(items, item_index, new_value)`, for an index that `find_item_index` returned."""
        return make_exchange_item(self.real, self.slots, self.threads_per_row, self.rows_per_warp, writes)


class Patch(NamedTuple):
    """A Patch overrides the result that `transform` wrote for one element."""

    item_index: int  # -1 unless this thread holds the element
    column: int
    value: Float


class EntrySteps(NamedTuple):
    """Holds the device functions that process a row's entries, which are a list of columns.

    An operation without a per-element output gathers through `write_entry`. One with such an output scatters through
    the last three steps. Below, `x` is the element of the first input at the entry's column.

    Attributes
    ----------
    load_entry : device function
        `load_entry(call, row_index, entry_index, predicate)` issues the loads of an entry, and returns `loaded`.
    get_column : device function
        `get_column(call, loaded)` returns the entry's column, or a negative number if it has none.
    write_entry : device function
        `write_entry(call, row_index, entry_index, column, x, total, row_params)` stores the entry's results.
    get_weight : device function
        `get_weight(loaded, column)` returns whether the entry has a weight, and that weight.
    add_weight_sum : device function
        `add_weight_sum(row_params, weight_sum, is_empty)` returns the `row_params` of the steps from `fold` on.
    compute_patch : device function
        `compute_patch(x, weight, other_weights, total, row_params)` returns the output at a column that has entries.
        `weight` is the sum of their weights, in a fixed order, and `other_weights` is the sum of all others.
    """

    load_entry: DeviceFunction
    get_column: DeviceFunction
    write_entry: DeviceFunction = do_nothing
    get_weight: DeviceFunction = do_nothing
    add_weight_sum: DeviceFunction = do_nothing
    compute_patch: DeviceFunction = do_nothing


class RowSteps(NamedTuple):
    """These device functions implement a row operation. The module's docstring gives their signatures and order.

    Attributes
    ----------
    fold, refold, transform, prepare_block, fetch, write_row_outputs : device function
        The steps. Only `fold` is required.
    rescale : device function, optional
        It is required if the first state has a `MAX` field.
    load_label, is_row_needed : device function, optional
        If `is_row_needed(call, load_label(call, row_index))` is false, the results do not depend on the row's
        elements, and the layout may replace them with padding.
    is_zero_row : device function, optional
        If `is_zero_row(row_params)` is true, the layout stores zeros and skips `transform`.
    preserves_padding : device function, optional
        If `preserves_padding(total, row_params)` is true, `transform` has mapped the input's padding to the output's
        `masked_value`, so the layout does not mask the output.
    returns_patch : bool
        Whether `transform` returns a `Patch`.
    entries : EntrySteps, optional
        It is required if the operation declares arrays with `Per.ENTRY`.
    """

    fold: DeviceFunction
    rescale: DeviceFunction | None = None
    refold: DeviceFunction | None = None
    transform: DeviceFunction = do_nothing
    prepare_block: DeviceFunction = do_nothing
    fetch: DeviceFunction = do_nothing
    write_row_outputs: DeviceFunction = do_nothing
    is_row_needed: DeviceFunction | None = None
    is_zero_row: DeviceFunction | None = None
    preserves_padding: DeviceFunction = make_constant(False)
    returns_patch: bool = False
    load_label: DeviceFunction = make_constant(0)
    entries: EntrySteps | None = None


class ElementSteps(NamedTuple):
    compute_items: DeviceFunction  # (regs, call, thread_sums) writes each output to its fragment of `regs`


class TermSteps(NamedTuple):
    load_term: DeviceFunction  # (call, index, in_bounds) -> a term of the sum, or the input of `process_term`
    process_term: DeviceFunction | None = None  # (call, index, in_bounds, loaded_value) -> a term of the sum
    load_count: DeviceFunction | None = None  # (call, index, in_bounds) -> a term of the row count


_step_factories: dict[Operation, Callable[[Fragment], Any]] = {}


def implements[Factory: Callable[[Fragment], Any]](operation: Operation) -> Callable[[Factory], Factory]:
    """Return a decorator that registers the device code of an operation.

    Parameters
    ----------
    operation : Operation
        The operation's declaration.

    Returns
    -------
    callable
        A decorator for a function that takes a `Fragment` and returns `RowSteps`, `ElementSteps` or `TermSteps`.
    """

    def register_factory(factory: Factory) -> Factory:
        _step_factories[operation] = factory
        return factory

    return register_factory


def make_steps(operation: Operation, fragment: Fragment) -> Any:
    """Import the device module of `operation`, and return its steps specialized for `fragment`."""
    import_module(operation.device_module)
    return _step_factories[operation](fragment)
