"""These functions combine, load and store the reduction state of any operation, as `spec/states.py` defines it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import make_fieldwise_map
from softwarp.device.primitives.formats import make_load_element, make_store_element
from softwarp.device.primitives.instructions import float_as_uint, i32, maximum, uint_as_float
from softwarp.device.primitives.types import Float, FloatType
from softwarp.spec.operations import Features, get_live_fields
from softwarp.spec.states import MAX, MIN, NO_INDEX, SUM, THREAD_LOCAL, Field, ReductionOp, State, get_state_fields

BINARY_OPS: dict[ReductionOp, DeviceFunction] = {
    MAX: maximum,
    SUM: device(lambda a, b: a + b),
    MIN: device(lambda a, b: min(a, b)),
}

_skip_rescale = device(lambda state, maxima, row_params: state)


class ReductionSpec(NamedTuple):
    """A ReductionSpec describes one of an operation's states to the collectives."""

    state_type: Any  # a named tuple class
    live_fields: tuple[Field, ...]  # the fields that this kernel exchanges between threads
    compute_type: FloatType
    rescale: DeviceFunction  # (state, maxima, row_params) -> `state` relative to the `MAX` fields of `maxima`

    @classmethod
    def from_state(
        cls, state_type: type, features: Features, compute_type: FloatType, rescale: DeviceFunction | None = None
    ) -> "ReductionSpec":
        return cls(state_type, get_live_fields(state_type, features), compute_type, rescale or _skip_rescale)

    @property
    def field_bytes(self) -> int:
        """Every stored field, including an index, has the size of the compute dtype."""
        return np.dtype(self.compute_type).itemsize

    @property
    def identity(self) -> State:
        # The initial maximum is finite, so a fragment that holds only -inf contributes 0 to a sum, not NaN.
        zero = self.compute_type(0)
        identities = {MAX: np.finfo(self.compute_type).min, SUM: zero, MIN: np.int32(NO_INDEX), THREAD_LOCAL: zero}
        return self.state_type(*(identities[field.reduction_op] for field in get_state_fields(self.state_type)))

    @property
    def storage_indices(self) -> State:
        """Each field of this state holds its index among the live fields, which are the only ones stored."""
        indices = {field: index for index, field in enumerate(self.live_fields)}
        return self.state_type(*(indices.get(field, 0) for field in get_state_fields(self.state_type)))

    def map_by_op(self, functions: dict[ReductionOp, DeviceFunction], *ops: ReductionOp) -> DeviceFunction:
        """Return a fieldwise map that applies `functions[op]` to each live field whose reduction is one of `ops`."""
        return self._map_live_fields(lambda field: functions[field.reduction_op] if field.reduction_op in ops else None)

    def map_by_type(self, float_function: DeviceFunction, index_function: DeviceFunction) -> DeviceFunction:
        """Return a fieldwise map that applies `float_function` or `index_function` to each live field."""
        return self._map_live_fields(lambda field: index_function if field.is_index else float_function)

    def _map_live_fields(self, select_function: Callable[[Field], DeviceFunction | None]) -> DeviceFunction:
        fields = get_state_fields(self.state_type)
        functions = tuple(select_function(field) if field in self.live_fields else None for field in fields)
        return make_fieldwise_map(self.state_type, functions)


@cache
def make_combine_states(spec: ReductionSpec) -> DeviceFunction:
    """Return `combine_states(a, b, row_params)`, which combines two states within one thread."""
    combine_maxima = spec.map_by_op(BINARY_OPS, MAX)
    accumulate = spec.map_by_op(BINARY_OPS, SUM, MIN)
    rescale = spec.rescale

    @device
    def combine_states(a: State, b: State, row_params: Any) -> State:
        maxima = combine_maxima(a, b)
        return accumulate(rescale(a, maxima, row_params), rescale(b, maxima, row_params))

    return combine_states


@cache
def make_load_state(spec: ReductionSpec, space: int) -> DeviceFunction:
    """Return `load_state(address, pitch)`, which loads a state whose fields are `pitch` bytes apart."""
    load_fields = spec.map_by_type(*_make_field_loads(spec.compute_type, space))
    identity = spec.identity
    indices = spec.storage_indices
    return device(lambda address, pitch: load_fields(identity, indices, address, pitch))


@cache
def make_send_state(spec: ReductionSpec, send_field: DeviceFunction) -> DeviceFunction:
    """Return `send_state(state, address, pitch, mbarrier)`.

    It calls `send_field(field_address, value, mbarrier)` for each live field, at addresses `pitch` bytes apart.
    """
    send_fields = spec.map_by_type(*_make_field_sends(spec.compute_type, send_field))
    indices = spec.storage_indices
    return device(lambda state, address, pitch, mbarrier: send_fields(state, indices, address, pitch, mbarrier))


def make_store_state(spec: ReductionSpec, space: int) -> DeviceFunction:
    """Return `store_state(state, address, pitch, None)`, which stores the live fields `pitch` bytes apart."""
    return make_send_state(spec, _make_store_field(spec.compute_type, space))


@cache
def _make_store_field(compute_type: FloatType, space: int) -> DeviceFunction:
    store_element = make_store_element(np.dtype(compute_type).name, space)
    return device(lambda address, value, mbarrier: store_element(address, value))


@cache
def _make_field_loads(compute_type: FloatType, space: int) -> tuple[DeviceFunction, DeviceFunction]:
    load_element = make_load_element(np.dtype(compute_type).name, space, compute_type)
    is_float32 = compute_type is np.float32

    @device
    def load_float(identity: Float, storage_index: int, address: int, pitch: int) -> Float:
        return load_element(address + storage_index * pitch)

    @device
    def load_index(identity: int, storage_index: int, address: int, pitch: int) -> int:
        value = load_element(address + storage_index * pitch)
        return i32(float_as_uint(value) if is_float32 else int(value))

    return load_float, load_index


@cache
def _make_field_sends(compute_type: FloatType, send_field: DeviceFunction) -> tuple[DeviceFunction, DeviceFunction]:
    is_float32 = compute_type is np.float32

    @device
    def send_float(value: Float, storage_index: int, address: int, pitch: int, mbarrier: Any) -> Float:
        send_field(address + storage_index * pitch, value, mbarrier)
        return value

    @device
    def send_index(value: int, storage_index: int, address: int, pitch: int, mbarrier: Any) -> int:
        send_field(
            address + storage_index * pitch, uint_as_float(value) if is_float32 else compute_type(value), mbarrier
        )
        return value

    return send_float, send_index
