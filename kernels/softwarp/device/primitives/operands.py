"""These functions load and store the operands that have one value per row, per class or per call."""

from functools import cache, lru_cache
from typing import Any

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing, make_constant, make_field_getter
from softwarp.device.primitives.addressing import get_element_address, get_matrix_address
from softwarp.device.primitives.formats import make_load_element, make_store_element
from softwarp.device.primitives.memory import GLOBAL
from softwarp.spec.arguments import RowCall
from softwarp.spec.operations import Features


def make_load_operand(features: Features, name: str, result_type: Any, default: Any) -> DeviceFunction:
    """Return `load_operand(call, index, predicate)`, which loads an element of the operand `name` as `result_type`.

    It returns `default` if `predicate` is false, or if the kernel is compiled without the operand.
    """
    dtype = features.get_dtype(name)
    return _make_predicated_load(name, dtype, result_type, default) if dtype else make_constant(default)


def make_load_number(features: Features, name: str, result_type: Any) -> DeviceFunction:
    """Return `load_number(call, index)` for the option `name`, which the caller passes as a scalar or as an array."""
    get_field = make_field_getter(name)
    if not (dtype := features.get_dtype(name)):
        return device(lambda call, index: get_field(call.numbers))
    load_element = make_load_element(dtype, GLOBAL, result_type)
    return device(lambda call, index: load_element(get_element_address(get_field(call.operands), index)))


def make_store_operand(features: Features, name: str) -> DeviceFunction:
    """Return `store_operand(call, index, value)`, which does nothing if the kernel has no output `name`."""
    dtype = features.get_dtype(name)
    return _make_indexed_store(name, dtype) if dtype else do_nothing


def make_load_entry(features: Features, name: str, result_type: Any) -> DeviceFunction:
    """Return `load_entry(call, row_index, entry_index, predicate)`, which gives 0 if `predicate` is false."""
    get_field = make_field_getter(name)
    load_element = make_load_element(features.get_dtype(name), GLOBAL, result_type)

    @device
    def load_entry(call: RowCall, row_index: int, entry_index: int, predicate: bool) -> Any:
        address = get_matrix_address(get_field(call.operands), row_index, entry_index)
        return load_element(address) if predicate else result_type(0)

    return load_entry


def make_store_entry(features: Features, name: str) -> DeviceFunction:
    """Return `store_entry(call, row_index, entry_index, value)` for the output `name`."""
    get_field = make_field_getter(name)
    store_element = make_store_element(features.get_dtype(name), GLOBAL)

    @device
    def store_entry(call: RowCall, row_index: int, entry_index: int, value: Any) -> None:
        store_element(get_matrix_address(get_field(call.operands), row_index, entry_index), value)

    return store_entry


@lru_cache(maxsize=None, typed=True)
def _make_predicated_load(name: str, dtype: str, result_type: Any, default: Any) -> DeviceFunction:
    get_field = make_field_getter(name)
    load_element = make_load_element(dtype, GLOBAL, result_type)

    @device
    def load_operand(call: RowCall, index: int, predicate: bool) -> Any:
        address = get_element_address(get_field(call.operands), index)
        return load_element(address) if predicate else default

    return load_operand


@cache
def _make_indexed_store(name: str, dtype: str) -> DeviceFunction:
    get_field = make_field_getter(name)
    store_element = make_store_element(dtype, GLOBAL)
    return device(lambda call, index, value: store_element(get_element_address(get_field(call.operands), index), value))
