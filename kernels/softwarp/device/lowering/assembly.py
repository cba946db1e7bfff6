"""These decorators compile a function as a single instruction. The simulator runs the function's Python body."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from softwarp.device.lowering.calls import ArgTypes, Decorator, MatchSignature, register_overload

_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def lower_to_ptx(signature: Any, template: str, *, volatile: bool = False) -> Decorator:
    """Return a decorator that compiles calls of `signature` as the inline PTX `template`.

    Operands are numbered with the results first. Set `volatile` for an instruction that accesses memory or
    communicates with other threads, so that the compiler neither moves nor removes it.
    """
    return_type = signature.return_type
    result_types = list(return_type) if isinstance(return_type, types.UniTuple) else [return_type]

    def emit_ptx(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        ir_types = [context.get_value_type(result_type) for result_type in result_types if result_type != types.void]
        result = _emit_inline_asm(builder, template, ir_types, arguments, volatile)
        if len(ir_types) > 1:
            return context.make_tuple(builder, return_type, cgutils.unpack_tuple(builder, result, len(ir_types)))
        return result if ir_types else context.get_dummy_value()

    return register_overload(_make_signature_matcher(signature), emit_ptx)


def lower_to_libdevice(signature: Any, name: str) -> Decorator:
    """Return a decorator that compiles calls of `signature` as calls of the libdevice function `__nv_{name}`."""

    def emit_libdevice_call(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        parameter_types = [argument.type for argument in arguments]
        prototype = ir.FunctionType(context.get_value_type(signature.return_type), parameter_types)
        return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"__nv_{name}"), arguments)

    return register_overload(_make_signature_matcher(signature), emit_libdevice_call)


def lower_to_shuffle(template: str) -> Decorator:
    """Return a decorator that compiles `f(value, lane)` as the 32-bit shuffle `template` on each word of `value`."""

    def emit_shuffles(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        value, lane = arguments
        if signature.return_type.bitwidth == 32:
            return _emit_inline_asm(builder, template, [value.type], arguments, volatile=True)
        words = builder.bitcast(value, ir.VectorType(cgutils.int32_t, 2))
        for word_index in map(cgutils.int32_t, range(2)):
            operands = [builder.extract_element(words, word_index), lane]
            word = _emit_inline_asm(builder, template, [cgutils.int32_t], operands, volatile=True)
            words = builder.insert_element(words, word, word_index)
        return builder.bitcast(words, value.type)

    return register_overload(lambda context, arg_types: arg_types[0](arg_types[0], types.int32), emit_shuffles)


def lower_to_cast(result_type: types.Type) -> Decorator:
    """Return a decorator that compiles `f(value)` as a conversion to `result_type`."""
    return register_overload(
        lambda context, arg_types: result_type(result_type), lambda context, builder, signature, arguments: arguments[0]
    )


# This decorator compiles `f(condition, a, b)` as a select. `a if condition else b` would compile as a branch.
lower_to_select = register_overload(
    lambda context, arg_types: arg_types[1](types.boolean, arg_types[1], arg_types[1]),
    lambda context, builder, signature, arguments: builder.select(*arguments),
)


def _make_signature_matcher(signature: Any) -> MatchSignature:
    """Return a matcher that casts integers to `signature`, but requires equal float types to preserve precision."""

    def match_signature(context: Any, arg_types: ArgTypes) -> Any:
        pairs = zip(arg_types, signature.args, strict=True)
        return signature if all(a == b or {type(a), type(b)} == {types.Integer} for a, b in pairs) else None

    return match_signature


def _emit_inline_asm(
    builder: Any, template: str, result_types: list[ir.Type], operands: Sequence[Any], volatile: bool
) -> Any:
    constraints = [f"={_CONSTRAINTS[str(result_type)]}" for result_type in result_types]
    constraints += [_CONSTRAINTS[str(operand.type)] for operand in operands] + ["~{memory}"] * volatile
    if len(result_types) > 1:
        return_type = ir.LiteralStructType(result_types)
    else:
        return_type = result_types[0] if result_types else ir.VoidType()
    prototype = ir.FunctionType(return_type, [operand.type for operand in operands])
    inline_asm = ir.InlineAsm(prototype, template, ",".join(constraints), side_effect=volatile)
    return builder.call(inline_asm, operands, attrs=["convergent"] if volatile else ["readnone", "nounwind"])
