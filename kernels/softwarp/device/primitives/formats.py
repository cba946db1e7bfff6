"""These functions move elements of each dtype between memory and registers.

A vector is first loaded into raw registers, and is upcast to the compute dtype in a separate step, so that other work
can overlap the load. A raw register that packs several elements has the item index of the first of them. The compiler
removes the unused registers in between.
"""

from functools import cache
from typing import Any

import numpy as np

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.half_precision import CONVERSIONS
from softwarp.device.primitives.memory import make_allocate_registers, make_load, make_store, make_to_tuple
from softwarp.device.primitives.types import ZERO, FloatType, Registers
from softwarp.spec.dtypes import FLOAT_DTYPES, HALF_DTYPES, get_itemsize
from softwarp.spec.hardware import VECTOR_BYTES

MASK = "mask"  # a pseudo-dtype for booleans that remain packed bytes in registers


@cache
def make_load_element(dtype: str, space: int, result_type: Any) -> DeviceFunction:
    """Return `load_element(address)`, which loads one element of `dtype` and converts it to `result_type`."""
    load = make_load(space, _get_word_dtype(dtype, 1), 1)
    if dtype not in HALF_DTYPES:
        return device(lambda address: result_type(load(address)[0]))
    upcast = CONVERSIONS[dtype].upcast
    return device(lambda address: result_type(upcast(load(address)[0])))


@cache
def make_store_element(dtype: str, space: int) -> DeviceFunction:
    """Return `store_element(address, value)`, which rounds `value` to `dtype` and stores it."""
    word_dtype = _get_word_dtype(dtype, 1)
    store = make_store(space, word_dtype, 1)
    word_type = word_dtype.type
    if dtype not in HALF_DTYPES:
        return device(lambda address, value: store(address, (word_type(value),)))
    pack = CONVERSIONS[dtype].pack
    return device(lambda address, value: store(address, (word_type(pack(np.float32(value), ZERO)),)))


def count_elements_per_word(dtype: str, vector_size: int) -> int:
    return min(vector_size, 4 if dtype == MASK else 2 if dtype in HALF_DTYPES else 1)


def get_padding_word(dtype: str, compute_type: FloatType, vector_size: int, padding: float) -> Any:
    """Return a raw register that is filled with `padding`. For an integer dtype, it has the compute dtype."""
    if dtype == MASK:
        return np.uint32(0)
    if dtype not in FLOAT_DTYPES:
        return compute_type(padding)
    return np.full(2, padding, dtype).view(_get_word_dtype(dtype, vector_size))[0]


@cache
def make_load_vector(
    dtype: str, space: int, compute_type: FloatType, vector_size: int, padding: float
) -> DeviceFunction:
    """Return `load_vector(predicate, address, raw_regs, start)`, which loads `vector_size` elements or `padding`.

    Only the load depends on `predicate`, so it compiles to a predicated instruction that can be issued early.
    """
    word_dtype = _get_word_dtype(dtype, vector_size)
    elements_per_word = count_elements_per_word(dtype, vector_size)
    words_per_load = min(vector_size // elements_per_word, VECTOR_BYTES // word_dtype.itemsize)
    load_count = vector_size // elements_per_word // words_per_load
    load = make_load(space, word_dtype, words_per_load)
    is_mask = dtype == MASK
    is_integer = dtype not in (*FLOAT_DTYPES, MASK)
    padding_word = get_padding_word(dtype, compute_type, vector_size, padding)
    padding_words = (word_dtype.type(0 if is_integer else padding_word),) * words_per_load

    @device
    def load_vector(predicate: bool, address: int, raw_regs: Registers, start: int) -> None:
        for i in range(load_count):
            words = load(address + i * VECTOR_BYTES) if predicate else padding_words
            for k in range(words_per_load):
                if is_integer:  # Integers cannot represent every padding value, so they are converted immediately.
                    raw_regs[start + i * words_per_load + k] = compute_type(words[k]) if predicate else padding_word
                else:
                    word = np.uint32(words[k]) if is_mask else words[k]
                    raw_regs[start + (i * words_per_load + k) * elements_per_word] = word

    return load_vector


@cache
def make_upcast(
    dtype: str, compute_type: FloatType, vector_size: int, vector_item_count: int, items_per_thread: int
) -> DeviceFunction:
    """Return `upcast(raw_regs, items)`, which converts the raw registers of one input to `compute_type`.

    The first `vector_item_count` items were loaded in vectors of `vector_size`, and the others individually.
    """
    if dtype not in HALF_DTYPES:
        needs_no_cast = dtype not in FLOAT_DTYPES or np.dtype(dtype).type is compute_type

        @device
        def copy_items(raw_regs: Registers, items: Registers) -> None:
            for i in range(items_per_thread):
                items[i] = raw_regs[i] if needs_no_cast else compute_type(raw_regs[i])

        return copy_items

    upcast, unpack, _ = CONVERSIONS[dtype]
    pair_count = vector_item_count // 2 if vector_size > 1 else 0
    is_float32 = compute_type is np.float32  # A redundant cast slows down the simulator.

    @device
    def upcast_items(raw_regs: Registers, items: Registers) -> None:
        for k in range(pair_count):
            low, high = unpack(raw_regs[2 * k])
            items[2 * k] = low if is_float32 else compute_type(low)
            items[2 * k + 1] = high if is_float32 else compute_type(high)
        for i in range(2 * pair_count, items_per_thread):
            items[i] = compute_type(upcast(raw_regs[i] & 0xFFFF))

    return upcast_items


@cache
def make_store_vector(dtype: str, space: int, vector_size: int) -> DeviceFunction:
    """Return `store_vector(predicate, address, items, start)`, which rounds and stores `vector_size` items at once."""
    word_count = vector_size // count_elements_per_word(dtype, vector_size)
    word_dtype = _get_word_dtype(dtype, vector_size)
    store_element = make_store_element(dtype, space)
    store = make_store(space, word_dtype, word_count)
    allocate_words = make_allocate_registers(word_dtype.type(0), word_count)
    to_tuple = make_to_tuple(word_count)
    pack: Any = CONVERSIONS[dtype].pack if dtype in HALF_DTYPES else None

    def store_scalar(predicate: bool, address: int, items: Registers, start: int) -> None:
        if predicate:
            store_element(address, items[start])

    def store_vector(predicate: bool, address: int, items: Registers, start: int) -> None:
        if predicate:
            words = allocate_words()
            for k in range(word_count):
                if pack is None:
                    words[k] = items[start + k]
                else:
                    words[k] = pack(np.float32(items[start + 2 * k]), np.float32(items[start + 2 * k + 1]))
            store(address, to_tuple(words, 0))

    return device(store_scalar if vector_size == 1 else store_vector)


@cache
def make_store_zeros(dtype: str, space: int, vector_size: int) -> DeviceFunction:
    """Return a device function with the signature of `store_vector` that ignores `items` and stores zeros."""
    word_dtype = _get_word_dtype(dtype, vector_size)
    zeros = (word_dtype.type(0),) * (vector_size // count_elements_per_word(dtype, vector_size))
    store = make_store(space, word_dtype, len(zeros))

    @device
    def store_zeros(predicate: bool, address: int, items: None, start: int) -> None:
        if predicate:
            store(address, zeros)

    return store_zeros


def _get_word_dtype(dtype: str, vector_size: int) -> np.dtype[Any]:
    """Return the dtype of a raw register: an unsigned integer for 16-bit floats and booleans, otherwise `dtype`."""
    if dtype in (*HALF_DTYPES, MASK, "bool"):
        itemsize = 1 if dtype == MASK else get_itemsize(dtype)
        return np.dtype(f"u{itemsize * count_elements_per_word(dtype, vector_size)}")
    return np.dtype(dtype)
