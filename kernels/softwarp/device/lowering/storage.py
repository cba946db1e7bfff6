"""These decorators compile a function as a load, a store or an allocation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.typing.typeof import typeof

from softwarp.device.lowering.calls import Decorator, register_overload

# LLVM address spaces
GLOBAL = 1
SHARED = 3


def lower_to_load(space: int, dtype: np.dtype[Any], count: int) -> Decorator:
    """Return a decorator that compiles `f(address)` as one load of a tuple of `count` values.

    Unlike inline PTX, an LLVM load lets the compiler fold constant offsets into the instruction.
    """
    element_type = typeof(dtype.type(0))
    tuple_type = types.UniTuple(element_type, count)

    def emit_load(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        pointer = _cast_to_pointer(builder, arguments[0], space, context.get_value_type(element_type), count)
        vector = builder.load(pointer, align=dtype.itemsize * count)
        values = [builder.extract_element(vector, cgutils.int32_t(k)) for k in range(count)] if count > 1 else [vector]
        return context.make_tuple(builder, tuple_type, values)

    return register_overload(lambda context, arg_types: tuple_type(types.int64), emit_load)


def lower_to_store(space: int, dtype: np.dtype[Any], count: int) -> Decorator:
    """Return a decorator that compiles `f(address, values)` as one store of a tuple of `count` values."""
    element_type = typeof(dtype.type(0))
    tuple_type = types.UniTuple(element_type, count)

    def emit_store(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        pointer = _cast_to_pointer(builder, arguments[0], space, context.get_value_type(element_type), count)
        values = cgutils.unpack_tuple(builder, arguments[1])
        vector = values[0] if count == 1 else ir.Constant(pointer.type.pointee, ir.Undefined)
        for k in range(count if count > 1 else 0):
            vector = builder.insert_element(vector, values[k], cgutils.int32_t(k))
        builder.store(vector, pointer, align=dtype.itemsize * count)
        return context.get_dummy_value()

    return register_overload(lambda context, arg_types: types.void(types.int64, tuple_type), emit_store)


def lower_to_shared_buffer(byte_count: int) -> Decorator:
    """Return a decorator that compiles `f()` as the address of `byte_count` bytes of static shared memory.

    Every call site gets its own buffer, so call the function from only one device function.
    """

    def emit_buffer(context: Any, builder: Any, *_: Any) -> Any:
        array_type = ir.ArrayType(ir.IntType(8), byte_count)
        variable = cgutils.add_global_variable(builder.module, array_type, "shared", SHARED)
        variable.linkage = "internal"
        variable.align = 16
        variable.initializer = ir.Constant(array_type, ir.Undefined)
        return builder.ptrtoint(variable, ir.IntType(64))

    return register_overload(lambda context, arg_types: types.int64(), emit_buffer)


def lower_to_register_arrays(prototype: Any, count: int) -> Decorator:
    """Return a decorator that compiles `f()` as an allocation of `count` registers for each scalar in `prototype`.

    `prototype` is a scalar or nested tuples of scalars, and the result has the same structure. The registers are
    uninitialized, and are valid until the calling function returns.
    """

    def get_array_type(value: Any) -> types.Type:
        if isinstance(value, tuple):
            return types.BaseTuple.from_types(list(map(get_array_type, value)), type(value))
        return types.CPointer(typeof(value))

    return register_overload(
        lambda context, arg_types: get_array_type(prototype)(),
        lambda context, builder, signature, _: _emit_allocas(context, builder, signature.return_type, count),
    )


def lower_to_register_array_like(count: int) -> Decorator:
    """Return a decorator that compiles `f(value)` as an allocation of `count` values of the type of `value`."""
    return register_overload(
        lambda context, arg_types: types.CPointer(arg_types[0])(*arg_types),
        lambda context, builder, signature, _: _emit_allocas(context, builder, signature.return_type, count),
    )


def lower_to_tuple(count: int) -> Decorator:
    """Return a decorator that compiles `f(registers, start)` as the tuple of `registers[start : start + count]`."""

    def emit_tuple(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        pointer = builder.gep(arguments[0], [arguments[1]])
        values = [builder.load(cgutils.gep(builder, pointer, k)) for k in range(count)]
        return context.make_tuple(builder, signature.return_type, values)

    return register_overload(
        lambda context, arg_types: types.UniTuple(arg_types[0].dtype, count)(arg_types[0], types.int64), emit_tuple
    )


def _emit_allocas(context: Any, builder: Any, array_type: types.Type, count: int) -> Any:
    """Allocate `count` elements for the pointer `array_type`, or for each pointer in a tuple type."""
    if isinstance(array_type, types.BaseTuple):
        arrays = [_emit_allocas(context, builder, field_type, count) for field_type in array_type]
        return context.make_tuple(builder, array_type, arrays)
    with builder.goto_entry_block():
        array = builder.alloca(ir.ArrayType(context.get_data_type(array_type.dtype), count))
    return cgutils.gep_inbounds(builder, array, 0, 0)


def _cast_to_pointer(builder: Any, address: Any, space: int, element_type: ir.Type, count: int) -> Any:
    pointee_type = ir.VectorType(element_type, count) if count > 1 else element_type
    return builder.inttoptr(address, ir.PointerType(pointee_type, space))
