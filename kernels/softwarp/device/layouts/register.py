"""In the register layout, the lanes, warps or blocks of a row hold it in registers. It is read once and written once.

With `column_major`, adjacent threads hold adjacent rows, so that accesses along a strided axis are coalesced.
"""

from numba import cuda

from softwarp.device.collectives.clusters import make_row_reductions
from softwarp.device.interface import Fragment, RowSteps
from softwarp.device.layouts.entries import make_entry_passes
from softwarp.device.layouts.fragment import make_get_coords, make_get_row_and_rank
from softwarp.device.layouts.global_io import make_global_stores, make_load_inputs
from softwarp.device.layouts.input_fragments import get_input_specs, get_raw_regs_prototype, make_upcast_inputs
from softwarp.device.layouts.masks import make_mask_steps
from softwarp.device.layouts.passes import get_reduction_specs, make_reduce_row, make_write_results, needs_broadcast
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.instructions import i32
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.variants import Variant

_MAX_UNCONDITIONAL_ROW_BYTES = 8192  # A row up to this size is loaded even if `is_row_needed` would be false.


def make_register_body(variant: Variant, fragment: Fragment, steps: RowSteps) -> DeviceFunction:
    layout = variant.layout
    concurrent_rows = layout.concurrent_rows
    cluster_size = layout.cluster_size
    is_single_row = concurrent_rows == 1
    input_specs = get_input_specs(variant)
    allocate_raw_regs = make_allocate_registers(get_raw_regs_prototype(input_specs), layout.items_per_thread)
    get_row_and_rank = make_get_row_and_rank(layout)
    get_coords = make_get_coords(variant)
    upcast_inputs = make_upcast_inputs(input_specs)
    mask_inputs, mask_output = make_mask_steps(variant, fragment, input_specs)
    write_results = make_write_results(fragment, steps, make_global_stores(variant), mask_output)
    reduction_specs = get_reduction_specs(variant, steps)
    initialize_cluster, reductions = make_row_reductions(reduction_specs, layout, needs_broadcast(variant, steps))
    reduce_row = make_reduce_row(steps, reductions)
    prepare_block = steps.prepare_block
    fetch = steps.fetch
    prefetch_entries, gather_entries, finish_entries = make_entry_passes(variant, fragment, steps)
    write_row_outputs = steps.write_row_outputs

    # To hide the latency of the label, the first quarter of a long row is loaded before `is_row_needed` is evaluated.
    vector_count = layout.vectors_per_thread
    row_bytes = layout.capacity * variant.inputs[0].itemsize
    is_long_row = not layout.column_major and vector_count > 2 and row_bytes > _MAX_UNCONDITIONAL_ROW_BYTES
    is_row_needed = steps.is_row_needed if is_long_row else None
    load_label = steps.load_label if is_long_row else do_nothing
    eager_count = max(vector_count // 4, 1) if is_row_needed else vector_count
    load_eager = make_load_inputs(variant, input_specs, range(eager_count))
    load_remaining = make_load_inputs(variant, input_specs, range(eager_count, vector_count))

    @device
    def process_rows(call: RowCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        initialize_cluster()  # If it followed the loads, the compiler would delay it until the reduction.
        row_in_block, thread_rank = get_row_and_rank()
        row_index = block_index // cluster_size * concurrent_rows + row_in_block
        in_bounds = is_single_row or row_index < call.row_count
        if not is_single_row:  # Threads past the last row still execute the shuffles and barriers.
            row_index = min(row_index, call.row_count - 1)
        coords = get_coords(call, row_index, 0, i32(call.column_count), thread_rank)
        raw_regs = allocate_raw_regs()
        label = load_label(call, row_index)  # It is issued first, so it does not queue behind the row's loads.
        prefetched = prefetch_entries(call, row_index, in_bounds)
        load_eager(call, row_index, coords, raw_regs, in_bounds)
        if is_row_needed is not None:
            load_remaining(call, row_index, coords, raw_regs, in_bounds and is_row_needed(call, label))

        row_params = fetch(call, prepare_block(call), row_index)
        entries, row_params = gather_entries(call, row_index, in_bounds, 0, call.column_count, prefetched, row_params)
        upcast_inputs(raw_regs, regs)
        mask_inputs(regs, coords)
        partial, total = reduce_row(regs, coords, row_params)
        if in_bounds:
            # To save registers, the row outputs precede the stores, and the test avoids keeping `thread_rank` live.
            if (cuda.threadIdx.x == 0 and block_index % cluster_size == 0) if is_single_row else thread_rank == 0:
                write_row_outputs(call, row_index, total, row_params, thread_sums)
            write_results(call, row_index, coords, regs, partial, total, row_params)
        finish_entries(call, row_index, in_bounds, entries, total, row_params)

    return process_rows
