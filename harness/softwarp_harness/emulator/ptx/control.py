"""Translates branches, calls, warp collectives and barriers."""

from softwarp_harness.emulator.ptx.parsing import FLOAT_TYPES, Instruction, UnsupportedError, split_elements
from softwarp_harness.emulator.ptx.scope import Handler, Scope

# The functions of the driver and of libcudadevrt that the engine provides. The fields point to the result and inputs.
EXTERNAL_FUNCTIONS = {
    "vprintf": "*(s32*){0}=ptx_printf(*(u64*){1},*(u64*){2});",
    "cudaCGGetIntrinsicHandle": "*(u64*){0}=ptx_get_grid_workspace();",
    "cudaCGSynchronize": "ptx_synchronise_grid();*(s32*){0}=0;",
}


def _translate_bra(scope: Scope, instruction: Instruction, label: str) -> str:
    return f"goto {scope.names[label]};"


def _translate_brx(scope: Scope, instruction: Instruction, index: str, table: str) -> str:
    labels = scope.names[table]
    assert isinstance(labels, list)
    cases = "".join(f"case {case}:goto {scope.names[label]};" for case, label in enumerate(labels))
    return f"switch({scope.read_bits(index)}){{{cases}}}"


def _translate_call(scope: Scope, instruction: Instruction, *operands: str) -> str:
    name = next(operand for operand in operands if operand[0] != "(")
    argument_lists = ",".join(operand[1:-1] for operand in operands if operand[0] == "(")  # results, then inputs
    arguments = list(map(scope.read_bits, split_elements(argument_lists)))
    if name == "__assertfail":
        return f'ptx_report_fault("the assertion %.200s fails",*(char**){arguments[0]});'
    if name in EXTERNAL_FUNCTIONS:
        return EXTERNAL_FUNCTIONS[name].format(*arguments)
    if name not in scope.module.functions:
        raise UnsupportedError(name)
    callee = scope.module.functions[name]
    scope.callees[callee] = None
    arguments_with_shadows = (f"(u8*){argument},{argument.removeprefix('(u64)')}_shadows" for argument in arguments)
    return f"{callee.cpp_name}({','.join(arguments_with_shadows)});"


def _translate_trap(scope: Scope, instruction: Instruction) -> str:
    if any("%envreg" in statement for statement in scope.function.statements):  # `grid.sync()` traps if they are null
        hint = 'ptx_get_grid_workspace()?"":": a grid barrier needs a cooperative launch"'
        return f'ptx_report_fault("it executes trap%s",{hint});'
    return 'ptx_report_fault("it executes trap");'


def _translate_shfl(scope: Scope, instruction: Instruction, results: str, *sources: str) -> str:
    call = f"shfl(SHFL_{instruction.modifiers[1]},{','.join(map(scope.read_bits, sources))},p)"
    return f"bool p;u32 x={call};" + scope.assign_pair(results, "x", "p")


def _translate_vote(scope: Scope, instruction: Instruction, result: str, predicate: str, mask: str) -> str:
    def render_ballot(vote: str) -> str:
        return f"ptx_run_collective(BALLOT,{scope.read_bits(mask)},(u32)({vote})<<self.laneid,0)"

    true_lanes = render_ballot(scope.read_value(predicate, "pred"))
    false_lanes = render_ballot("!" + scope.read_value(predicate, "pred"))
    expression_by_mode = {
        "ballot": true_lanes,
        "any": f"!!{true_lanes}",
        "all": f"!{false_lanes}",
        "uni": f"!{true_lanes}|!{false_lanes}",
    }
    return scope.assign(result, expression_by_mode[instruction.modifiers[1]])


def _translate_elect(scope: Scope, instruction: Instruction, results: str, mask: str) -> str:
    first_lane = f"u32 x=__builtin_ctz(ptx_run_collective(BALLOT,{scope.read_bits(mask)},1u<<self.laneid,0));"
    return first_lane + scope.assign_pair(results, "x", "x==self.laneid")


def _translate_match(scope: Scope, instruction: Instruction, results: str, value: str, mask: str) -> str:
    member_mask = scope.read_bits(mask)
    matching_lanes = f"u32 x=ptx_run_collective(MATCH,{member_mask},{scope.read_value(value, instruction.type)},0);"
    if instruction.has_modifier("any"):
        return matching_lanes + scope.assign(results, "x")
    all_match = f"bool p=x==ptx_run_collective(BALLOT,{member_mask},1u<<self.laneid,0);"
    return matching_lanes + all_match + scope.assign_pair(results, "p?x:0", "p")


def _translate_redux(scope: Scope, instruction: Instruction, result: str, value: str, mask: str) -> str:
    instruction.reject_modifiers(*FLOAT_TYPES)
    operator = instruction.modifiers[1]
    sign = instruction.type[0]
    collective = {"add": "sum", "min": f"min_{sign}", "max": f"max_{sign}"}.get(operator, operator).upper()
    return scope.assign(result, f"ptx_run_collective({collective},{scope.read_bits(mask)},{scope.read_bits(value)},0)")


def _translate_barrier(scope: Scope, instruction: Instruction, *operands: str) -> str:
    if instruction.has_modifier("warp"):
        return f"ptx_run_collective(SYNC,{scope.read_bits(operands[0])},0,0);"
    if instruction.has_modifier("cluster"):
        release = int(not instruction.has_modifier("relaxed"))
        return "ptx_cluster_wait();" if instruction.has_modifier("wait") else f"ptx_cluster_arrive({release});"
    instruction.reject_modifiers("arrive")
    result, barrier_id, *thread_counts, vote = operands if instruction.has_modifier("red") else ("_", *operands, "0")
    scope.checks_shared_races &= not thread_counts
    thread_count = scope.read_bits(thread_counts[0]) if thread_counts else 0
    aligned = int(instruction.opcode == "bar" or instruction.has_modifier("aligned"))
    # The engine counts true votes, so `and` counts the negated ones and tests for zero.
    counted_vote = "!" * instruction.has_modifier("and") + scope.read_value(vote, "pred")
    reduction = "!x" if instruction.has_modifier("and") else "!!x" if instruction.has_modifier("or") else "x"
    call = f"ptx_barrier({scope.read_bits(barrier_id)},{thread_count},{counted_vote},{aligned})"
    return f"u32 x={call};" + scope.assign(result, reduction)


def _translate_griddepcontrol(scope: Scope, instruction: Instruction) -> str:
    return "ptx_wait_for_earlier_launch();" if instruction.has_modifier("wait") else "ptx_launch_dependents();"


HANDLERS: dict[str, Handler] = {
    "bra": _translate_bra,
    "brx": _translate_brx,
    "call": _translate_call,
    "ret": lambda *_: "return;",
    "exit": lambda *_: "ptx_exit();",
    "trap": _translate_trap,
    "nanosleep": lambda *_: "ptx_yield();",
    "shfl": _translate_shfl,
    "vote": _translate_vote,
    "elect": _translate_elect,
    "match": _translate_match,
    "redux": _translate_redux,
    "activemask": lambda scope, instruction, result: scope.assign(result, "ptx_activemask()"),
    "bar": _translate_barrier,
    "barrier": _translate_barrier,
    "griddepcontrol": _translate_griddepcontrol,
    "setmaxnreg": lambda *_: "",
}
