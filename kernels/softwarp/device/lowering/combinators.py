"""These higher-order functions iterate over values of different types, which a loop in Numba cannot do.

Each iteration is unrolled during lowering.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from numba.cuda import types
from numba.cuda.typing.typeof import typeof

from softwarp.device.lowering.calls import ArgTypes, DeviceFunction, register_overload


def chain_calls(*functions: DeviceFunction) -> DeviceFunction:
    """Return a device function that calls each of `functions` in order with its own arguments."""

    def emit_calls(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        for function in functions:
            context.emit_device_call(function, builder, signature.args, arguments)
        return context.get_dummy_value()

    @register_overload(lambda context, arg_types: types.void(*arg_types), emit_calls)
    def call_all(*arguments: Any) -> None:
        for function in functions:
            function(*arguments)

    return call_all


do_nothing = chain_calls()


@cache
def make_fieldwise_map(record_type: Any, functions: tuple[DeviceFunction | None, ...]) -> DeviceFunction:
    """Return `map_fields(record, *arguments)`, whose result has `functions[k](record[k], *arguments)` in field k.

    Any other argument of `record_type` is also replaced by its field k. If `functions[k]` is None, field k is copied.
    """

    def is_record(arg_type: types.Type) -> bool:
        return getattr(arg_type, "instance_class", None) is record_type

    def get_field_types(arg_types: ArgTypes, k: int) -> ArgTypes:
        return tuple(arg_type[k] if is_record(arg_type) else arg_type for arg_type in arg_types)

    def match_signature(context: Any, arg_types: ArgTypes) -> Any:
        field_types = list(arg_types[0])
        for k, function in mapped_fields:
            field_types[k] = context.resolve_device_call(function, get_field_types(arg_types, k)).signature.return_type
        return types.BaseTuple.from_types(field_types, record_type)(*arg_types)

    def emit_field_calls(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        fields = []
        for k, function in enumerate(functions):
            pairs = zip(arguments, signature.args, strict=True)
            values = [builder.extract_value(value, k) if is_record(arg_type) else value for value, arg_type in pairs]
            field_types = get_field_types(signature.args, k)
            fields.append(context.emit_device_call(function, builder, field_types, values) if function else values[0])
        return context.make_tuple(builder, signature.return_type, fields)

    mapped_fields = [(k, function) for k, function in enumerate(functions) if function]

    @register_overload(match_signature, emit_field_calls)
    def map_fields(record: Any, *arguments: Any) -> Any:
        fields = list(record)
        for k, function in mapped_fields:
            fields[k] = function(fields[k], *[value[k] if type(value) is record_type else value for value in arguments])
        return tuple.__new__(record_type, fields)

    return map_fields


@cache
def make_field_getter(name: str) -> DeviceFunction:
    """Return a device function that reads the field `name` of a named tuple."""

    def match_signature(context: Any, arg_types: ArgTypes) -> Any:
        return arg_types[0][arg_types[0].fields.index(name)](*arg_types)

    def emit_extract(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return builder.extract_value(arguments[0], signature.args[0].fields.index(name))

    return register_overload(match_signature, emit_extract)(lambda record: getattr(record, name))


def make_constant(value: Any) -> DeviceFunction:
    """Return a device function that ignores its arguments and returns `value`."""
    return register_overload(
        lambda context, arg_types: typeof(value)(*arg_types),
        lambda context, builder, signature, _: context.get_constant_generic(builder, signature.return_type, value),
    )(lambda *arguments: value)
