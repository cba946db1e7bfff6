"""These functions sequence an operation's steps, either for a row that fits in registers or for one chunk of a row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from softwarp.device.collectives.states import ReductionSpec, make_combine_states
from softwarp.device.interface import Coords, Fragment, RowSteps
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.types import InputFragments
from softwarp.spec.arguments import RowCall
from softwarp.spec.operations import RowOperation
from softwarp.spec.states import State
from softwarp.spec.variants import Variant


def get_reduction_specs(variant: Variant, steps: RowSteps) -> list[ReductionSpec]:
    assert isinstance(variant.operation, RowOperation)
    features = variant.features
    pairs = zip(variant.operation.get_live_states(features), (steps.rescale, None), strict=False)
    return [ReductionSpec.from_state(state, features, variant.compute_type, rescale) for state, rescale in pairs]


def needs_broadcast(variant: Variant, steps: RowSteps) -> bool:
    """Return whether every thread of a row needs the row's total."""
    return variant.output is not None or steps.entries is not None


class OutputStores(NamedTuple):
    """These device functions store a fragment's results. Each layout defines how `destination` identifies the row."""

    store_fragment: DeviceFunction  # (call, destination, coords, regs)
    store_zeros: DeviceFunction  # (call, destination, coords)
    store_patch: DeviceFunction | None  # (call, destination, column, value); None if a select per item is cheaper


def make_reduce_row(steps: RowSteps, reductions: Sequence[DeviceFunction]) -> DeviceFunction:
    """Return `reduce_row(regs, coords, row_params)`, which returns the thread's partial state and the row's total."""
    fold = steps.fold
    refold = steps.refold
    reduce_first = reductions[0]
    reduce_second = reductions[-1]

    @device
    def reduce_row(regs: InputFragments, coords: Coords, row_params: Any) -> tuple[State, Any]:
        partial = fold(regs, coords, row_params)
        total = reduce_first(partial, row_params)
        if refold is None:
            return partial, total
        return partial, (total, reduce_second(refold(regs, coords, partial, total, row_params), row_params))

    return reduce_row


def make_write_results(
    fragment: Fragment, steps: RowSteps, stores: OutputStores | None, mask_output: DeviceFunction
) -> DeviceFunction:
    """Return `write_results(call, destination, coords, regs, partial, total, row_params)`.

    For a long row, no branch separates `transform` from the stores, so each store frees its registers early.
    """
    if stores is None:
        return do_nothing
    store_fragment = stores.store_fragment
    store_zeros = stores.store_zeros
    transform = steps.transform
    is_zero_row = steps.is_zero_row
    is_masked = mask_output is not do_nothing
    preserves_padding = steps.preserves_padding
    store_patch = stores.store_patch if steps.returns_patch else None
    exchange_item = fragment.make_exchange_item(writes=True) if steps.returns_patch and not store_patch else None

    @device
    def write_results(
        call: RowCall, destination: Any, coords: Coords, regs: InputFragments, partial: State, total: Any, params: Any
    ) -> None:
        if is_zero_row is not None and is_zero_row(params):
            store_zeros(call, destination, coords)
            return
        patch = transform(regs, coords, partial, total, params)
        if exchange_item is not None:
            exchange_item(regs[0], patch.item_index, patch.value)
        if is_masked and not preserves_padding(total, params):
            mask_output(call, regs, coords)
        store_fragment(call, destination, coords, regs)
        if store_patch is not None and patch.item_index >= 0:
            store_patch(call, destination, patch.column, patch.value)

    return write_results


class RowTask(NamedTuple):
    """A RowTask holds what a thread needs for every chunk of one row."""

    call: RowCall
    row_index: int
    thread_rank: int
    in_bounds: bool  # Threads past the last row still execute the shuffles and barriers.
    is_needed: bool  # whether the results depend on the row's elements
    row_params: Any
    regs: InputFragments


class ChunkPasses(NamedTuple):
    """Each pass is a `process_chunk(task, coords, total, accumulator)` that returns the updated accumulator.

    The chunk is in `task.regs`, and `total` is the result of the earlier passes.
    """

    fold_chunk: DeviceFunction
    refold_chunk: DeviceFunction
    write_chunk: DeviceFunction


def make_chunk_passes(steps: RowSteps, specs: Sequence[ReductionSpec], write_results: DeviceFunction) -> ChunkPasses:
    fold = steps.fold
    refold: Any = steps.refold
    combine_first = make_combine_states(specs[0])
    combine_second = make_combine_states(specs[-1])

    @device
    def fold_chunk(task: RowTask, coords: Coords, total: None, accumulator: State) -> State:
        return combine_first(accumulator, fold(task.regs, coords, task.row_params), task.row_params)

    @device
    def refold_chunk(task: RowTask, coords: Coords, total: State, accumulator: State) -> State:
        partial = fold(task.regs, coords, task.row_params)
        return combine_second(accumulator, refold(task.regs, coords, partial, total, task.row_params), task.row_params)

    @device
    def write_chunk(task: RowTask, coords: Coords, total: Any, accumulator: None) -> None:
        partial = fold(task.regs, coords, task.row_params)
        if refold is not None:
            refold(task.regs, coords, partial, total[0], task.row_params)
        if task.in_bounds:
            write_results(task.call, task.row_index, coords, task.regs, partial, total, task.row_params)

    return ChunkPasses(fold_chunk, refold_chunk, write_chunk)
