"""In the split layout, many blocks share a row. It takes two launches, or three for an operation with two states.

In the first launch, each block streams its segment of the row, and stores a partial state in scratch memory. In the
last, each block combines the row's partial states, reads its segment again and writes the results. Between launches,
GPUs that each hold a shard of the row can exchange their states.
"""

from typing import Any

from softwarp.device.collectives.clusters import make_row_reductions
from softwarp.device.collectives.states import ReductionSpec, make_combine_states, make_load_state, make_store_state
from softwarp.device.interface import Fragment, RowSteps
from softwarp.device.layouts.entries import make_entry_passes
from softwarp.device.layouts.fragment import make_get_row_and_rank
from softwarp.device.layouts.passes import RowTask, get_reduction_specs, make_chunk_passes, needs_broadcast
from softwarp.device.layouts.streaming import ChunkIo
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing, make_constant
from softwarp.device.primitives.addressing import fast_divmod
from softwarp.device.primitives.instructions import i64
from softwarp.device.primitives.memory import GLOBAL, make_allocate_registers
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import Partials, RowCall
from softwarp.spec.states import State
from softwarp.spec.variants import Variant


@device
def _get_state_address(partials: Partials, row_index: int, segment: int) -> int:
    return partials.address + row_index * partials.row_stride + segment * partials.segment_stride


def _make_gather_total(spec: ReductionSpec, reduce: DeviceFunction, threads_per_row: int, stage: int) -> DeviceFunction:
    """Return `gather_total(task)`, which reduces the partial states that launch number `stage` stored for the row."""
    load_state = make_load_state(spec, GLOBAL)
    combine_states = make_combine_states(spec)
    identity = spec.identity

    @device
    def gather_total(task: RowTask) -> State:
        partials = task.call.segments.partials[stage]
        segment = i64(task.thread_rank)
        partial = identity
        while segment < task.call.segments.per_row:
            state = load_state(_get_state_address(partials, task.row_index, segment), partials.field_stride)
            partial = combine_states(partial, state, task.row_params)
            segment += threads_per_row
        return reduce(partial, task.row_params)

    return gather_total


def make_split_body(variant: Variant, fragment: Fragment, steps: RowSteps) -> DeviceFunction:
    layout = variant.layout
    concurrent_rows = layout.concurrent_rows
    specs = get_reduction_specs(variant, steps)
    chunk_io = ChunkIo(variant, fragment, steps)
    passes = make_chunk_passes(steps, specs, chunk_io.write_results)
    is_last_launch = layout.name == "split_finish"
    stage = int(layout.name == "split_refold")
    reads_inputs = not is_last_launch or variant.output is not None
    active_specs = specs if is_last_launch else specs[: stage + 1]
    _, reductions = make_row_reductions(active_specs, layout, is_last_launch and needs_broadcast(variant, steps))
    stream_chunks = chunk_io.make_stream(passes.write_chunk if is_last_launch else passes[stage])

    gathers = [_make_gather_total(specs[k], reduce, layout.threads_per_row, k) for k, reduce in enumerate(reductions)]
    gather_first = gathers[0]
    gather_second = gathers[-1]
    gather_totals = gather_first if is_last_launch or stage else do_nothing
    if is_last_launch and steps.refold:
        gather_totals = device(lambda task: (gather_first(task), gather_second(task)))

    get_row_and_rank = make_get_row_and_rank(layout)
    allocate_raw_regs = make_allocate_registers(chunk_io.raw_regs_prototype, layout.items_per_thread)
    get_chunk_coords = chunk_io.get_chunk_coords
    load_inputs = chunk_io.load_inputs
    prepare_block = steps.prepare_block
    fetch = steps.fetch
    entry_steps = steps if is_last_launch else steps._replace(entries=None)
    prefetch_entries, gather_entries, finish_entries = make_entry_passes(variant, fragment, entry_steps)
    load_label = steps.load_label
    is_row_needed = steps.is_row_needed or make_constant(True)
    write_row_outputs = steps.write_row_outputs
    identity = specs[stage].identity
    reduce_block = reductions[stage]
    store_state = make_store_state(specs[stage], GLOBAL)

    @device
    def process_segment(call: RowCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        # The last launch runs in reverse order, because the most recently read data is the most likely to be in L2.
        work_index = i64(call.segments.last_block - block_index if is_last_launch else block_index)
        row_group, segment = fast_divmod(work_index, call.segments.blocks_per_row)
        row_in_block, thread_rank = get_row_and_rank()
        in_bounds = row_group * concurrent_rows + row_in_block < call.row_count
        row_index = min(row_group * concurrent_rows + row_in_block, call.row_count - 1)
        start = segment * call.segments.length
        end = min(start + call.segments.length, call.column_count)
        coords = get_chunk_coords(call, row_index, start, end, thread_rank)
        raw_regs = allocate_raw_regs()
        prefetched = prefetch_entries(call, row_index, in_bounds)
        if reads_inputs:
            load_inputs(call, row_index, coords, raw_regs, in_bounds)

        row_params: Any = fetch(call, prepare_block(call), row_index)
        entries, row_params = gather_entries(call, row_index, in_bounds, start, end, prefetched, row_params)
        is_needed = in_bounds and is_row_needed(call, load_label(call, row_index))
        task = RowTask(call, row_index, thread_rank, in_bounds, is_needed, row_params, regs)
        total = gather_totals(task)
        if is_last_launch:
            if reads_inputs:
                stream_chunks(task, raw_regs, coords, end, total, None)
            if in_bounds and segment == 0 and thread_rank == 0:
                write_row_outputs(call, row_index, total, row_params, thread_sums)
            finish_entries(call, row_index, in_bounds, entries, total, row_params)
        else:
            segment_total = reduce_block(stream_chunks(task, raw_regs, coords, end, total, identity), row_params)
            partials = call.segments.partials[stage]
            if in_bounds and thread_rank == 0:
                store_state(
                    segment_total, _get_state_address(partials, row_index, segment), partials.field_stride, None
                )

    return process_segment
