"""These functions move a thread's fragment of a row directly between global memory and registers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from softwarp.device.interface import Coords
from softwarp.device.layouts.fragment import get_scalar_position
from softwarp.device.layouts.input_fragments import InputSpec, make_fill_padding
from softwarp.device.layouts.passes import OutputStores
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls
from softwarp.device.primitives.addressing import get_matrix_address, get_row_address, get_strided_address
from softwarp.device.primitives.formats import make_store_element, make_store_vector, make_store_zeros
from softwarp.device.primitives.instructions import i32, pin_address
from softwarp.device.primitives.memory import GLOBAL
from softwarp.device.primitives.types import Float, InputFragments
from softwarp.spec.arguments import Matrix, RowCall
from softwarp.spec.variants import Access, Layout, Storage, Variant

_MIN_PATCH_STORE_ROW_BYTES = 1024  # For rows this long, the extra sector that a patch's store writes is negligible.


def make_load_inputs(variant: Variant, specs: Sequence[InputSpec], vectors: range | None = None) -> DeviceFunction:
    """Return `load_inputs(call, row_index, coords, raw_regs, is_needed)`, which issues the loads of `vectors`.

    The head and the tail are loaded with the last vector. If `is_needed` is false, the registers get padding instead.
    """
    layout = variant.layout
    vectors = range(layout.vectors_per_thread) if vectors is None else vectors
    includes_last = vectors.stop == layout.vectors_per_thread
    end_item = layout.items_per_thread if includes_last else vectors.stop * layout.vector_size
    causal = variant.features.is_enabled("causal")

    def make_load_input(spec: InputSpec) -> DeviceFunction:
        get_input = spec.make_getter()
        fill_padding = make_fill_padding(spec.padding_word, vectors.start * layout.vector_size, end_item)
        load_fragment = make_access_fragment(layout, spec.storage, partial(spec.make_load, GLOBAL), vectors, causal)

        @device
        def load_input(
            call: RowCall, row_index: int, coords: Coords, raw_regs: InputFragments, is_needed: bool
        ) -> None:
            if is_needed:
                load_fragment(get_input(call.inputs), row_index, coords, get_input(raw_regs))
            else:
                fill_padding(get_input(raw_regs))

        return load_input

    return chain_calls(*map(make_load_input, specs))


def make_global_stores(variant: Variant) -> OutputStores | None:
    """Return the stores to the output in global memory, if there is one. Their `destination` is the row index."""
    if (storage := variant.output) is None:
        return None
    layout = variant.layout
    vectors = range(layout.vectors_per_thread)
    store_items = make_access_fragment(layout, storage, partial(make_store_vector, storage.dtype, GLOBAL), vectors)
    store_zeros = make_access_fragment(layout, storage, partial(make_store_zeros, storage.dtype, GLOBAL), vectors)
    store_element = make_store_element(storage.dtype, GLOBAL)

    @device
    def store_patch(call: RowCall, row_index: int, column: int, value: Float) -> None:
        store_element(get_matrix_address(call.output, row_index, column), value)

    is_long_row = not layout.column_major and layout.capacity * storage.itemsize >= _MIN_PATCH_STORE_ROW_BYTES
    return OutputStores(
        store_fragment=device(
            lambda call, row_index, coords, regs: store_items(call.output, row_index, coords, regs[0])
        ),
        store_zeros=device(lambda call, row_index, coords: store_zeros(call.output, row_index, coords, None)),
        store_patch=store_patch if is_long_row else None,
    )


def make_access_fragment(
    layout: Layout, storage: Storage, make_access: Callable[[int], DeviceFunction], vectors: range, causal: bool = False
) -> DeviceFunction:
    """Return `access_fragment(matrix, row_index, coords, items)`, which loads or stores `vectors`, head and tail.

    `make_access(n)` returns `access(predicate, address, items, item_index)` for `n` adjacent elements. If `causal` is
    true, the predicate is false beyond `coords.visible_length`.
    """
    threads_per_row = layout.threads_per_row
    vector_size = layout.vector_size
    start_vector = vectors.start
    end_vector = vectors.stop
    vector_item_count = layout.vectors_per_thread * vector_size
    scalar_count = layout.items_per_thread - vector_item_count if end_vector == layout.vectors_per_thread else 0
    unpredicated_count = 0 if causal else layout.unpredicated_vector_count
    access_size = vector_size if storage.access is Access.VECTOR else 1
    accesses_per_vector = vector_size // access_size
    access_vector = make_access(access_size)
    access_scalar = make_access(1)
    itemsize = storage.itemsize
    is_strided = storage.access is Access.STRIDED

    @device
    def get_column_address(matrix: Matrix, row_index: int, base_column: int, constant_offset: int) -> int:
        if is_strided:
            return get_strided_address(get_row_address(matrix, row_index), matrix.columns, base_column, constant_offset)
        return pin_address(get_row_address(matrix, row_index) + base_column * itemsize) + constant_offset * itemsize

    @device
    def access_fragment(matrix: Matrix, row_index: int, coords: Coords, items: Any) -> None:
        thread_offset = i32(coords.thread_rank * vector_size)
        base_column = coords.start + i32(coords.head_length + thread_offset)
        length = coords.visible_length if causal else coords.length
        body_length = min(coords.body_length, i32(length - coords.head_length)) if causal else coords.body_length
        remaining = i32(body_length - thread_offset)
        for i in range(start_vector, end_vector):
            in_bounds = i < unpredicated_count or i32(i * threads_per_row * vector_size) < remaining
            for k in range(accesses_per_vector):
                vector_address = get_column_address(
                    matrix, row_index, base_column, i * threads_per_row * vector_size + k
                )
                access_vector(in_bounds, vector_address, items, i * vector_size + k)
        if scalar_count:
            for i in range(scalar_count):
                position = get_scalar_position(coords, i * threads_per_row)
                address = get_column_address(matrix, row_index, coords.start + position, 0)
                access_scalar(position < length, address, items, vector_item_count + i)

    if vector_size > 1 or unpredicated_count or causal or not layout.name.startswith("split"):
        return access_fragment
    unpredicated_layout = layout._replace(unpredicated_vector_count=layout.vectors_per_thread)
    access_full_chunk = make_access_fragment(unpredicated_layout, storage, make_access, vectors)
    capacity = layout.capacity

    @device
    def access_chunk(matrix: Matrix, row_index: int, coords: Coords, items: Any) -> None:
        if coords.length == capacity:  # Only the last chunk of a row needs a bounds check for each element.
            access_full_chunk(matrix, row_index, coords, items)
        else:
            access_fragment(matrix, row_index, coords, items)

    return access_chunk
