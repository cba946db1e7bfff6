"""These functions access global memory, shared memory and registers. An address is an integer, in bytes."""

from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from numba import cuda

from softwarp.device.lowering import storage
from softwarp.device.lowering.calls import DeviceFunction
from softwarp.device.primitives.types import Registers

GLOBAL = storage.GLOBAL
SHARED = storage.SHARED

_SIMULATED_MEMORY = {GLOBAL: attrgetter("global_memory"), SHARED: attrgetter("shared_memory")}


@cache
def make_load(space: int, dtype: np.dtype[Any], count: int) -> DeviceFunction:
    """Return a device function that loads `count` values, at most 16 bytes, from an address aligned to their size."""
    is_float = dtype.kind == "f"
    get_memory = _SIMULATED_MEMORY[space]

    @storage.lower_to_load(space, dtype, count)
    def load_values(address: int) -> tuple[Any, ...]:
        values = get_memory(cuda).get_view(address, dtype, count)
        return tuple(values.flat if is_float else values.tolist())

    return load_values


@cache
def make_store(space: int, dtype: np.dtype[Any], count: int) -> DeviceFunction:
    """Return a device function that stores `count` values, at most 16 bytes, to an address aligned to their size."""

    @storage.lower_to_store(space, dtype, count)
    def store_values(address: int, values: tuple[Any, ...]) -> None:
        _SIMULATED_MEMORY[space](cuda).get_view(address, dtype, count)[:] = values

    return store_values


def make_shared_buffer(byte_count: int) -> DeviceFunction:
    """Declare a 16-byte aligned buffer in shared memory, and return a device function that returns its address."""

    @storage.lower_to_shared_buffer(byte_count)
    def get_address() -> int:
        return cuda.shared_memory.allocate_buffer(get_address, byte_count)

    return get_address


def make_allocate_registers(prototype: Any, count: int) -> DeviceFunction:
    """Return a device function that allocates `count` uninitialized registers of the type of `prototype`.

    If `prototype` consists of nested tuples, the result has the same structure, with an array for each scalar.
    """

    def allocate_lists(value: Any) -> Any:
        return tuple.__new__(type(value), map(allocate_lists, value)) if isinstance(value, tuple) else [None] * count

    return storage.lower_to_register_arrays(prototype, count)(lambda: allocate_lists(prototype))


@cache
def make_allocate_like(count: int) -> DeviceFunction:
    """Return `allocate(value)`, which allocates registers for `count` uninitialized values of the type of `value`."""
    return storage.lower_to_register_array_like(count)(lambda value: [None] * count)


@cache
def make_to_tuple(count: int) -> DeviceFunction:
    @storage.lower_to_tuple(count)
    def to_tuple(registers: Registers, start: int) -> tuple[Any, ...]:
        return tuple(registers[start : start + count])

    return to_tuple
