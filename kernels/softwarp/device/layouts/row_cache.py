"""The row cache holds the chunks of the packed register layout, either in registers or in shared memory."""

import numpy as np
from numba import cuda

from softwarp.device.interface import Coords
from softwarp.device.layouts.global_io import make_access_fragment
from softwarp.device.layouts.input_fragments import InputSpec
from softwarp.device.layouts.streaming import ChunkIo
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing
from softwarp.device.primitives.instructions import u32
from softwarp.device.primitives.memory import GLOBAL, SHARED, make_shared_buffer, make_store
from softwarp.device.primitives.synchronization import copy_async, wait_for_copies
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.hardware import VECTOR_BYTES
from softwarp.spec.variants import Variant

type _Destination = tuple[Registers, int, bool]  # the raw registers for the head and tail, chunk_index, is_needed


def make_row_cache(variant: Variant, chunk_io: ChunkIo) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Return the device functions `cache_chunk`, `wait_for_cache` and `load_cached`.

    `cache_chunk(call, row_index, coords, raw_regs, is_needed, chunk_index)` issues the loads of a chunk. After
    `wait_for_cache()`, `load_cached(raw_regs, chunk_index)` makes that chunk available in `raw_regs`.
    """
    if variant.layout.caches_in_shared:
        cache_steps, load_steps = zip(
            *(_make_shared_cache(variant, spec) for spec in chunk_io.input_specs), strict=True
        )
        # No barrier is needed, because each thread reads only the data that it copied.
        return chain_calls(*cache_steps), wait_for_copies, chain_calls(*load_steps)
    load_inputs = chunk_io.load_inputs

    @device
    def cache_in_registers(
        call: RowCall, row_index: int, coords: Coords, raw_regs: InputFragments, is_needed: bool, chunk_index: int
    ) -> None:
        load_inputs(call, row_index, coords, raw_regs, is_needed)

    return cache_in_registers, do_nothing, do_nothing


def _make_shared_cache(variant: Variant, spec: InputSpec) -> tuple[DeviceFunction, DeviceFunction]:
    layout = variant.layout
    vector_size = layout.vector_size
    vector_count = layout.vectors_per_thread
    pitch = layout.threads_per_block * VECTOR_BYTES
    get_buffer = make_shared_buffer(layout.chunk_count * vector_count * pitch)
    get_input = spec.make_getter()
    padding_words = (spec.padding_word,) * 4
    store_shared = make_store(SHARED, np.dtype(np.uint32), 4)
    load_shared = spec.make_load(SHARED, vector_size)
    load_scalar = spec.make_load(GLOBAL, 1)

    @device
    def get_cache_address(chunk_index: int, item_index: int) -> int:
        thread_address = get_buffer() + u32(cuda.threadIdx.x) * VECTOR_BYTES
        return thread_address + (chunk_index * vector_count + item_index // vector_size) * pitch

    @device
    def cache_vector(in_bounds: bool, address: int, destination: _Destination, item_index: int) -> None:
        _, chunk_index, is_needed = destination
        if in_bounds & is_needed:
            copy_async(get_cache_address(chunk_index, item_index), address)
        else:
            store_shared(get_cache_address(chunk_index, item_index), padding_words)

    @device
    def cache_scalar(in_bounds: bool, address: int, destination: _Destination, item_index: int) -> None:
        raw_regs, _, is_needed = destination
        load_scalar(in_bounds & is_needed, address, raw_regs, item_index)

    causal = variant.features.is_enabled("causal")
    cache_fragment = make_access_fragment(
        layout, spec.storage, lambda size: cache_vector if size > 1 else cache_scalar, range(vector_count), causal
    )

    @device
    def cache_in_shared(
        call: RowCall, row_index: int, coords: Coords, raw_regs: InputFragments, is_needed: bool, chunk_index: int
    ) -> None:
        cache_fragment(get_input(call.inputs), row_index, coords, (get_input(raw_regs), chunk_index, is_needed))

    @device
    def load_cached(raw_regs: InputFragments, chunk_index: int) -> None:
        for i in range(vector_count):
            load_shared(True, get_cache_address(chunk_index, i * vector_size), get_input(raw_regs), i * vector_size)

    return cache_in_shared, load_cached
