"""Allocates a thread's registers: `raw_regs` for inputs as loaded, and `regs` for the upcast values."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, make_field_getter
from softwarp.device.primitives.formats import (
    MASK,
    count_elements_per_word,
    get_padding_word,
    make_load_vector,
    make_upcast,
)
from softwarp.device.primitives.instructions import pin_value, u32
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.types import FloatType, InputFragments, Registers
from softwarp.spec.operations import Input, Role
from softwarp.spec.records import make_record
from softwarp.spec.variants import Access, Storage, Variant


class InputSpec(NamedTuple):
    """An InputSpec describes how a layout loads one input into a thread's fragment."""

    storage: Storage
    dtype: str  # the dtype of the input, or `MASK`
    compute_type: FloatType
    padding: float
    load_size: int  # the number of elements per load, except in the head and the tail
    vector_item_count: int
    items_per_thread: int

    @property
    def padding_word(self) -> Any:
        return get_padding_word(self.dtype, self.compute_type, self.load_size, self.padding)

    @property
    def elements_per_word(self) -> int:
        return count_elements_per_word(self.dtype, self.load_size)

    def make_getter(self) -> DeviceFunction:
        """Return a device function that selects this input from `call.inputs`, `raw_regs` or `regs`."""
        return make_field_getter(self.storage.name)

    def make_load(self, space: int, vector_size: int) -> DeviceFunction:
        return make_load_vector(self.dtype, space, self.compute_type, vector_size, self.padding)


def get_input_specs(variant: Variant, scalar_loads: bool = False) -> list[InputSpec]:
    layout = variant.layout
    specs = []
    for storage in variant.inputs:
        declaration = variant.operation.arrays[storage.name]
        assert isinstance(declaration, Input)
        is_vectorized = not scalar_loads and (storage.staged or storage.access is Access.VECTOR)
        spec = InputSpec(
            storage=storage,
            dtype=MASK if declaration.role is Role.MASK else storage.dtype,
            compute_type=variant.compute_type,
            padding=declaration.padding,
            load_size=layout.vector_size if is_vectorized else 1,
            vector_item_count=layout.vectors_per_thread * layout.vector_size,
            items_per_thread=layout.items_per_thread,
        )
        specs.append(spec)
    return specs


def make_allocate_regs(variant: Variant) -> DeviceFunction:
    """Return a device function that allocates every fragment the operation declares. Unused ones cost no registers."""
    zero = variant.compute_type(0)
    operation = variant.operation
    prototypes = {array.name: np.uint32(0) if array.role is Role.MASK else zero for array in operation.fragment_inputs}
    prototypes |= {fragment.name: zero for fragment in operation.extra_fragments}
    return make_allocate_registers(make_record("InputFragments", prototypes), variant.layout.items_per_thread)


def get_raw_regs_prototype(specs: Sequence[InputSpec]) -> InputFragments:
    return make_record("RawRegs", {spec.storage.name: spec.padding_word for spec in specs})


def make_upcast_inputs(specs: Sequence[InputSpec]) -> DeviceFunction:
    """Return `upcast_inputs(raw_regs, regs)`, which converts each input to the compute dtype, but copies a mask."""

    def make_upcast_input(spec: InputSpec) -> DeviceFunction:
        get_input = spec.make_getter()
        upcast = make_upcast(
            spec.dtype, spec.compute_type, spec.load_size, spec.vector_item_count, spec.items_per_thread
        )
        return device(lambda raw_regs, regs: upcast(get_input(raw_regs), get_input(regs)))

    return chain_calls(*map(make_upcast_input, specs))


@lru_cache(maxsize=None, typed=True)
def make_fill_padding(padding_word: Any, start: int, end: int) -> DeviceFunction:
    """Return a device function that sets `raw_regs[start:end]` to `padding_word`, for a row that is not loaded."""

    @device
    def fill_padding(raw_regs: Registers) -> None:
        word = pin_value(padding_word)
        for i in range(start, end):
            raw_regs[i] = word

    return fill_padding


def make_prevent_cse(specs: Sequence[InputSpec]) -> DeviceFunction:
    """Return `prevent_cse(raw_regs, zero)`, which XORs each packed word with the result of `get_opaque_zero`.

    The values do not change, but the compiler has to unpack them again instead of keeping earlier results in registers.
    """

    def make_xor_input(spec: InputSpec) -> DeviceFunction:
        get_input = spec.make_getter()
        elements_per_word = spec.elements_per_word
        word_count = spec.vector_item_count // elements_per_word

        @device
        def xor_input(raw_regs: InputFragments, zero: int) -> None:
            for k in range(word_count):
                get_input(raw_regs)[k * elements_per_word] = u32(get_input(raw_regs)[k * elements_per_word] ^ zero)

        return xor_input

    return chain_calls(*(make_xor_input(spec) for spec in specs if spec.elements_per_word > 1))


@device
def get_opaque_zero(row_count: int) -> int:
    """Return 0 as a value that the compiler cannot treat as a constant."""
    return u32(row_count >> 62)
