"""In the packed register layout, a long row is cached in its storage dtype, and upcast one chunk at a time.

A 16-bit row takes half as many registers as in the register layout, or none if it is cached in shared memory. An SM
therefore has more loads in flight, and clusters are smaller. The cost is that `fold` runs twice on each chunk.

With `rereads_tail`, the part of the row that exceeds the cache is streamed twice. The second read closely follows the
first, so it can hit L2. This lets a GPU without clusters process a large vocabulary in one launch.
"""

from typing import Any

from softwarp.device.collectives.clusters import make_row_reductions
from softwarp.device.interface import Fragment, RowSteps
from softwarp.device.layouts.entries import make_entry_passes
from softwarp.device.layouts.fragment import make_get_row_and_rank
from softwarp.device.layouts.input_fragments import get_opaque_zero, make_prevent_cse
from softwarp.device.layouts.passes import RowTask, get_reduction_specs, make_chunk_passes, needs_broadcast
from softwarp.device.layouts.row_cache import make_row_cache
from softwarp.device.layouts.streaming import ChunkIo
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing, make_constant
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.variants import Variant


def make_packed_register_body(variant: Variant, fragment: Fragment, steps: RowSteps) -> DeviceFunction:
    layout = variant.layout
    cluster_size = layout.cluster_size
    chunk_count = layout.chunk_count
    capacity = layout.capacity
    rereads_tail = layout.rereads_tail
    specs = get_reduction_specs(variant, steps)
    initialize_cluster, reductions = make_row_reductions(specs, layout, needs_broadcast(variant, steps))
    chunk_io = ChunkIo(variant, fragment, steps)
    passes = make_chunk_passes(steps, specs, chunk_io.write_results)
    allocate_row_cache = make_allocate_registers((chunk_io.raw_regs_prototype,) * chunk_count, layout.items_per_thread)
    allocate_raw_regs = make_allocate_registers(chunk_io.raw_regs_prototype, layout.items_per_thread)
    cache_chunk, wait_for_cache, load_cached = make_row_cache(variant, chunk_io)
    get_chunk_coords = chunk_io.get_chunk_coords
    load_inputs = chunk_io.load_inputs
    upcast_and_mask = chunk_io.upcast_and_mask

    def make_row_pass(process_chunk: DeviceFunction, is_repeat: bool) -> DeviceFunction:
        """Return a device function that applies `process_chunk` to every chunk of the row."""
        stream_chunks = chunk_io.make_stream(process_chunk)
        rereads_registers = is_repeat and not layout.caches_in_shared
        prevent_cse = make_prevent_cse(chunk_io.input_specs) if rereads_registers else do_nothing

        @device
        def run_pass(task: RowTask, row_cache: tuple[InputFragments, ...], total: Any, accumulator: Any) -> Any:
            call = task.call
            if rereads_tail:
                raw_regs = allocate_raw_regs()
                tail = get_chunk_coords(
                    call, task.row_index, chunk_count * capacity, call.column_count, task.thread_rank
                )
                load_inputs(call, task.row_index, tail, raw_regs, task.is_needed)
                if is_repeat:  # The tail comes first, while it is still in L2.
                    accumulator = stream_chunks(task, raw_regs, tail, call.column_count, total, accumulator)
            # Without the opaque zero, the values of the first pass would stay in registers.
            zero = get_opaque_zero(call.row_count) if is_repeat else 0
            for k in range(chunk_count):
                coords = get_chunk_coords(
                    call, task.row_index, k * capacity, call.column_count + zero, task.thread_rank
                )
                load_cached(row_cache[k], k)
                prevent_cse(row_cache[k], zero)
                upcast_and_mask(row_cache[k], coords, task.regs)
                accumulator = process_chunk(task, coords, total, accumulator)
            if rereads_tail and not is_repeat:
                accumulator = stream_chunks(task, raw_regs, tail, call.column_count, total, accumulator)
            return accumulator

        return run_pass

    fold_row = make_row_pass(passes.fold_chunk, is_repeat=False)
    refold_row = make_row_pass(passes.refold_chunk, is_repeat=True) if steps.refold else None
    write_row = make_row_pass(passes.write_chunk, is_repeat=True) if variant.output else do_nothing
    get_row_and_rank = make_get_row_and_rank(layout)
    prepare_block = steps.prepare_block
    fetch = steps.fetch
    prefetch_entries, gather_entries, finish_entries = make_entry_passes(variant, fragment, steps)
    load_label = steps.load_label
    is_row_needed = steps.is_row_needed or make_constant(True)
    write_row_outputs = steps.write_row_outputs
    first_identity = specs[0].identity
    second_identity = specs[-1].identity
    reduce_first = reductions[0]
    reduce_second = reductions[-1]

    @device
    def process_row(call: RowCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        initialize_cluster()
        row_index = block_index // cluster_size
        _, thread_rank = get_row_and_rank()
        row_cache = allocate_row_cache()
        label = load_label(call, row_index)
        prefetched = prefetch_entries(call, row_index, True)
        is_needed = True
        for k in range(chunk_count):
            coords = get_chunk_coords(call, row_index, k * capacity, call.column_count, thread_rank)
            cache_chunk(call, row_index, coords, row_cache[k], is_needed, k)
            if k == 0:  # The first chunk is in flight while the label determines whether to load the others.
                is_needed = is_row_needed(call, label)

        row_params = fetch(call, prepare_block(call), row_index)
        entries, row_params = gather_entries(call, row_index, True, 0, call.column_count, prefetched, row_params)
        task = RowTask(
            call, row_index, thread_rank, in_bounds=True, is_needed=is_needed, row_params=row_params, regs=regs
        )
        wait_for_cache()
        total = reduce_first(fold_row(task, row_cache, None, first_identity), row_params)
        if refold_row is not None:
            totals = total, reduce_second(refold_row(task, row_cache, total, second_identity), row_params)
        else:
            totals = total
        write_row(task, row_cache, totals, None)
        if thread_rank == 0:
            write_row_outputs(call, row_index, totals, row_params, thread_sums)
        finish_entries(call, row_index, True, entries, totals, row_params)

    return process_row
