"""Compiles a kernel to PTX."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from numba.cuda import compiler
from numba.cuda.typing.typeof import typeof

from softwarp.device.lowering.contexts import CONTEXT
from softwarp.device.lowering.pipeline import compile_function, select_target
from softwarp.spec.hardware import Target


def compile_to_ptx(kernel: Callable[[Any], None], argument: Any, name: str, target: Target, threads: int) -> str:
    """Compile `kernel` for the type of its only `argument`, as the entry `name` with `threads` threads per block."""
    from numba.cuda.cudadrv import nvvm

    with _disable_gc(), select_target(target):
        _, descriptor, library = compile_function(CONTEXT, kernel, (typeof(argument),), inline=False)
        entry = library.get_function(descriptor.llvm_func_name)
        compiler.kernel_fixup(entry, debug=False)
        nvvm.set_launch_bounds(entry, (threads, 1))
        modules = [_serialize_with_unroll_hints(module) for module in dict.fromkeys(library.modules)]
    ptx = nvvm.compile_ir(modules, opt=3, arch="compute_{}{}".format(*target)).decode().rstrip("\0")
    ptx = re.sub(r".*NumbaEnv.*\n", "", ptx)  # Numba declares an unused device variable for each function.
    return ptx.replace(re.findall(r"\.entry\s+([\w$]+)", ptx)[0], name)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable the garbage collector, which would spend a quarter of the compile time scanning long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _serialize_with_unroll_hints(module: Any) -> str:
    """Return the LLVM IR of `module`, with metadata that makes NVVM unroll every loop with a constant trip count.

    A loop that is not unrolled indexes its register arrays at run time, which moves them to local memory.
    """
    loop_ids: dict[tuple[int, str], int] = {}
    lines = str(module).split("\n")
    earlier_labels: set[str] = set()
    function_start = 0
    for line_index, line in enumerate(lines):
        if line.startswith("define"):
            earlier_labels = set()
            function_start = line_index
        elif label := re.fullmatch(r"(B\d+):", line):
            earlier_labels.add(label[1])
        elif line.startswith("  br ") and (headers := earlier_labels.intersection(re.findall(r'%"(B\d+)"', line))):
            loop_id = loop_ids.setdefault((function_start, min(headers)), 9001 + len(loop_ids))
            lines[line_index] += f", !llvm.loop !{loop_id}"
    lines.append('!9000 = !{!"llvm.loop.unroll.full"}')
    lines += [f"!{loop_id} = distinct !{{!{loop_id}, !9000}}" for loop_id in loop_ids.values()]
    return "\n".join(lines)
