"""Streams a segment of a row through registers in chunks, with the next chunk's loads always in flight."""

from typing import Any

from softwarp.device.interface import Coords, Fragment, RowSteps
from softwarp.device.layouts.fragment import make_get_coords
from softwarp.device.layouts.global_io import make_global_stores, make_load_inputs
from softwarp.device.layouts.input_fragments import get_input_specs, get_raw_regs_prototype, make_upcast_inputs
from softwarp.device.layouts.masks import make_mask_steps
from softwarp.device.layouts.passes import RowTask, make_write_results
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.instructions import i32
from softwarp.device.primitives.types import InputFragments
from softwarp.spec.arguments import RowCall
from softwarp.spec.variants import Variant


class ChunkIo:
    """A ChunkIo holds the device functions that load, upcast and store a chunk of `layout.capacity` elements."""

    def __init__(self, variant: Variant, fragment: Fragment, steps: RowSteps) -> None:
        capacity = variant.layout.capacity
        input_specs = get_input_specs(variant)
        upcast_inputs = make_upcast_inputs(input_specs)
        mask_inputs, mask_output = make_mask_steps(variant, fragment, input_specs)
        get_coords = make_get_coords(variant)

        def get_chunk_coords(call: RowCall, row_index: int, start: int, end: int, thread_rank: int) -> Coords:
            return get_coords(call, row_index, start, i32(min(max(end - start, 0), capacity)), thread_rank)

        def upcast_and_mask(raw_regs: InputFragments, coords: Coords, regs: InputFragments) -> None:
            upcast_inputs(raw_regs, regs)
            mask_inputs(regs, coords)

        self.capacity = capacity
        self.input_specs = input_specs
        self.raw_regs_prototype = get_raw_regs_prototype(input_specs)
        self.get_chunk_coords = device(get_chunk_coords)
        self.load_inputs = make_load_inputs(variant, input_specs)
        self.upcast_and_mask = device(upcast_and_mask)
        self.write_results = make_write_results(fragment, steps, make_global_stores(variant), mask_output)

    def make_stream(self, process_chunk: DeviceFunction) -> DeviceFunction:
        """Return a device function that applies `process_chunk` to every chunk from `coords` up to column `end`.

        Its caller must already have issued the loads of the first chunk into `raw_regs`.
        """
        get_chunk_coords = self.get_chunk_coords
        load_inputs = self.load_inputs
        upcast_and_mask = self.upcast_and_mask
        capacity = self.capacity

        @device
        def stream_chunks(
            task: RowTask, raw_regs: InputFragments, coords: Coords, end: int, total: Any, accumulator: Any
        ) -> Any:
            has_next = True
            while has_next:
                current = coords
                upcast_and_mask(raw_regs, current, task.regs)
                has_next = current.start + capacity < end
                if has_next:
                    coords = get_chunk_coords(
                        task.call, task.row_index, current.start + capacity, end, task.thread_rank
                    )
                    load_inputs(task.call, task.row_index, coords, raw_regs, task.is_needed)
                accumulator = process_chunk(task, current, total, accumulator)
            return accumulator

        return stream_chunks
