"""Translates loads, stores, atomics, asynchronous copies and address conversions."""

import re

from softwarp_harness.emulator.ptx import integers
from softwarp_harness.emulator.ptx.parsing import FLOAT_TYPES, Instruction, UnsupportedError, Variable, split_elements
from softwarp_harness.emulator.ptx.scope import Handler, Scope, get_integer_type

_STRONG_ORDERS = "volatile", "relaxed", "acquire", "release", "acq_rel"
_ATOMIC_EXPRESSIONS = {
    **{name: integers.EXPRESSIONS[name] for name in ("add", "and", "or", "xor", "min", "max")},
    "exch": "{1}",
    "cas": "{0}=={1}?{2}:{0}",
    "inc": "{0}>={1}?0:{0}+1",
    "dec": "!{0}||{0}>{1}?{1}:{0}-1",
}
_FLOAT_ATOMIC_EXPRESSIONS = {
    "add": "{0}+{1}",
    "min": "min_number({0},{1})",
    "max": "max_number({0},{1})",
    "exch": "{1}",
}


def get_state_space(instruction: Instruction) -> str:
    """Return the state space that `instruction` accesses, or "generic" if it names none."""
    match = re.search(r"\.(global|shared|local|param|const)\b", str(instruction))
    return match[1] if match else "generic"


def _render_pointer(
    scope: Scope, instruction: Instruction, address: str, size: int, access: str, stored: str = "0"
) -> str:
    """Return the C++ call that checks an access of `size` bytes at `address` and gives its host pointer."""
    space = get_state_space(instruction)
    cpp_address = scope.read_bits(address)
    if space == "param" and isinstance(scope.names.get(address.strip("[] ").partition("+")[0]), Variable):
        return f"(u8*){cpp_address}"
    if space == "shared" and not instruction.has_modifier("shared::cluster"):
        cpp_address = f"ptx_check_own_block({cpp_address})"
    return f"ptx_{space}({cpp_address},{size},{access},{stored})"


def is_gpu_fence(instruction: Instruction) -> bool:
    """Return whether ptxas compiles `instruction` to a MEMBAR of GPU or system scope, as it does for cluster scope."""
    if instruction.opcode == "barrier":
        return {"cluster", "arrive"} <= set(instruction.modifiers) and not instruction.has_modifier("relaxed")
    if instruction.has_modifier("proxy"):
        return not instruction.has_modifier("global", "shared::cta")
    if instruction.has_modifier("mbarrier_init", "sync_restrict::shared::cta", "async"):
        return False
    is_fence = instruction.opcode in ("fence", "membar") and not instruction.has_modifier("acquire")
    exceeds_block_scope = (
        instruction.has_modifier("cluster") if instruction.opcode == "mbarrier" else not instruction.has_modifier("cta")
    )
    return exceeds_block_scope and (is_fence or instruction.has_modifier("release", "acq_rel"))


def _render_fence(instruction: Instruction) -> str:
    fence_scope = instruction.look_up_modifier({"cta": "BLOCK", "cluster": "CLUSTER"}) or "GPU"
    return f"ptx_fence({fence_scope});"


def _apply_memory_order(instruction: Instruction, access: str) -> str:
    """Wrap the C++ in `access` with the instruction's memory order. A releasing access is preceded by a fence."""
    if not instruction.has_modifier(*_STRONG_ORDERS):
        return access
    fence = _render_fence(instruction) * instruction.has_modifier("release", "acq_rel")
    order = "VOLATILE" if instruction.has_modifier("volatile") else "STRONG"
    return f"{fence}self.order=Order::{order};{access}self.order=Order::WEAK;"


def _translate_ld(scope: Scope, instruction: Instruction, results: str, address: str, *_cache_policy: str) -> str:
    registers = split_elements(results)
    pointer = _render_pointer(scope, instruction, address, len(registers) * instruction.width // 8, "READ")
    loads = "".join(scope.assign(register, f"p[{index}]") for index, register in enumerate(registers))
    code = f"auto p=({get_integer_type(instruction.type)}*){pointer};{loads}"
    return "ptx_yield();" * instruction.has_modifier(*_STRONG_ORDERS) + _apply_memory_order(instruction, code)


def _translate_st(scope: Scope, instruction: Instruction, address: str, sources: str, *extra_operands: str) -> str:
    word_type = f"u{instruction.width}"
    values = [f"({word_type}){scope.read_bits(source, instruction.type)}" for source in split_elements(sources)]
    size = len(values) * instruction.width // 8
    staging_code = f"{word_type} v[]={{{','.join(values)}}};"
    if instruction.has_modifier("async"):
        if len(extra_operands) != 1:
            raise UnsupportedError
        mbarrier = scope.read_bits(extra_operands[0])
        return f"{staging_code}ptx_store_async({scope.read_bits(address)},v,{size},{mbarrier});"
    instruction.reject_modifiers("bulk")
    pointer = _render_pointer(scope, instruction, address, size, "WRITE", "v")
    return _apply_memory_order(instruction, f"{staging_code}__builtin_memcpy({pointer},v,{size});")


def _translate_atom(
    scope: Scope, instruction: Instruction, results: str, address: str, sources: str, *extra_operands: str
) -> str:
    instruction.reject_modifiers("async")
    elements = split_elements(sources)
    access = "COMPARE_AND_SWAP" if instruction.has_modifier("cas") else "ATOMIC"
    pointer = _render_pointer(scope, instruction, address, len(elements) * instruction.width // 8, access)
    word_type = f"u{instruction.width}"
    old_values = ",".join(f"p[{index}]" for index in range(len(elements)))
    code = f"auto p=({word_type}*){pointer};{word_type} old[]={{{old_values}}};"
    for index, element in enumerate(elements):
        code += f"p[{index}]={_render_atomic_update(scope, instruction, address, index, element, *extra_operands)};"
    code += "".join(scope.assign(result, f"old[{index}]") for index, result in enumerate(split_elements(results)))
    return "ptx_yield();" + _apply_memory_order(instruction, code)


def _render_atomic_update(scope: Scope, instruction: Instruction, address: str, index: int, *sources: str) -> str:
    """Return the C++ for the bits that replace `old[index]`."""
    type_name = instruction.type
    if type_name not in FLOAT_TYPES:
        template = instruction.look_up_modifier(_ATOMIC_EXPRESSIONS)
        values = (scope.read_value(source, type_name) for source in sources)
        return template.format(f"({get_integer_type(type_name)})old[{index}]", *values)
    scalar_type = type_name.removesuffix("x2")
    template = instruction.look_up_modifier(_FLOAT_ATOMIC_EXPRESSIONS)
    if type_name == "f32" and instruction.has_modifier("add"):  # it flushes subnormal numbers only in global memory
        space = get_state_space(instruction)
        is_shared = f"ptx_is_shared({scope.read_bits(address)})" if space == "generic" else int(space == "shared")
        template = f"{is_shared}?{template}:ftz(ftz({{0}})+ftz({{1}}))"
    halves = []
    for half in range(1 + type_name.endswith("x2")):
        old_value = f"{scalar_type}(old[{index}]>>{16 * half})"
        new_value = template.format(old_value, scope.read_value(sources[0], type_name, half))
        halves.append(f"(u64){scalar_type}_bits({new_value})<<{16 * half}")
    return "|".join(halves)


def _translate_red(scope: Scope, instruction: Instruction, *operands: str) -> str:
    return _translate_atom(scope, instruction, "_", *operands)


def _translate_fence(scope: Scope, instruction: Instruction, *_: str) -> str:
    releases_nothing = instruction.has_modifier("mbarrier_init", "proxy", "acquire")
    return "" if releases_nothing else _render_fence(instruction)


def _translate_cp(scope: Scope, instruction: Instruction, *operands: str) -> str:
    if instruction.has_modifier("bulk"):
        return _translate_bulk_copy(scope, instruction, *operands)
    if instruction.has_modifier("mbarrier"):
        return f"ptx_copy_arrive({scope.read_bits(operands[0])},{int(instruction.has_modifier('noinc'))});"
    if instruction.has_modifier("commit_group"):
        return "ptx_copy_commit();"
    if instruction.has_modifier("wait_group"):
        return f"ptx_copy_wait({operands[0]});"
    if instruction.has_modifier("wait_all"):
        return "ptx_copy_commit();ptx_copy_wait(0);"
    target, source, size, *source_limit = operands[: len(operands) - instruction.has_modifier("L2::cache_hint")]
    source_size = scope.read_bits(source_limit[0]) if source_limit else size
    if source_limit and scope.is_predicate(source_limit[0]):
        source_size = f"{source_size}?0:{size}"
    return f"ptx_copy_async({scope.read_bits(target)},{scope.read_bits(source)},{size},{source_size});"


def _translate_bulk_copy(scope: Scope, instruction: Instruction, *operands: str) -> str:
    instruction.reject_modifiers("tensor", "reduce", "multicast::cluster")
    if instruction.has_modifier("prefetch", "commit_group", "wait_group"):
        return ""
    target_space, source_space = instruction.modifiers[2:4]
    if target_space == "global":
        return f"ptx_bulk_store({','.join(map(scope.read_bits, operands[:3]))});"
    if source_space == "global":
        return f"ptx_bulk_load({','.join(map(scope.read_bits, operands[:4]))});"
    raise UnsupportedError


def _translate_mbarrier(scope: Scope, instruction: Instruction, *operands: str) -> str:
    action = instruction.modifiers[0]
    result, address, *extra_operands = ("_", *operands) if operands[0][0] == "[" else operands
    cpp_address = scope.read_bits(address)
    operand_value = scope.read_bits(extra_operands[0]) if extra_operands else "1"
    if action in ("try_wait", "test_wait"):
        return scope.assign(result, f"ptx_mbarrier_test({cpp_address},{operand_value})")
    if action == "init":
        return f"ptx_mbarrier_init({cpp_address},{operand_value});"
    if action == "inval":
        return ""
    if action not in ("arrive", "arrive_drop", "expect_tx"):
        raise UnsupportedError
    expects_bytes = instruction.has_modifier("expect_tx")
    scope.checks_shared_races &= expects_bytes
    arrivals, byte_count = (int(action != "expect_tx"), operand_value) if expects_bytes else (operand_value, 0)
    drop = f"ptx_mbarrier_drop({cpp_address},{arrivals});" * (action == "arrive_drop")
    return f"{drop}u64 x=ptx_mbarrier_update({cpp_address},{arrivals},{byte_count});" + scope.assign(result, "x")


def _translate_cvta(scope: Scope, instruction: Instruction, result: str, address: str) -> str:
    space = get_state_space(instruction)
    if space not in ("shared", "local"):
        return scope.assign(result, scope.read_bits(address))
    conversion = f"ptx_generic_to_{space}" if instruction.has_modifier("to") else f"ptx_{space}_to_generic"
    return scope.assign(result, f"{conversion}({scope.read_bits(address)})")


def _translate_isspacep(scope: Scope, instruction: Instruction, result: str, address: str) -> str:
    instruction.reject_modifiers("local", "const", "param")
    return scope.assign(result, "!" * instruction.has_modifier("global") + f"ptx_is_shared({scope.read_bits(address)})")


def _translate_mapa(scope: Scope, instruction: Instruction, result: str, address: str, rank: str) -> str:
    """Return the C++ that sets the block rank of a shared address; see `RANK_SHIFT` in `engine/threads.h`."""
    return scope.assign(result, f"({scope.read_bits(address)}&~0xff000000ull)|({scope.read_value(rank, 'u32')}+1)<<24")


HANDLERS: dict[str, Handler] = {
    "ld": _translate_ld,
    "ldu": _translate_ld,
    "st": _translate_st,
    "atom": _translate_atom,
    "red": _translate_red,
    "fence": _translate_fence,
    "membar": _translate_fence,
    "cp": _translate_cp,
    "mbarrier": _translate_mbarrier,
    "cvta": _translate_cvta,
    "isspacep": _translate_isspacep,
    "mapa": _translate_mapa,
    "createpolicy": lambda scope, instruction, result, *_: scope.assign(result, "0"),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "discard"), lambda *_: ""),  # cache hints
}
