"""Gives each local array of a function its own address range, so that an overrun cannot reach the next array.

The compiler packs the arrays into one variable, and computes their addresses as offsets from `%SP` or `%SPL`.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence

from softwarp_harness.emulator.ptx.parsing import Variable

_ARRAY_SHIFT = 20  # LOCAL_ARRAY_SHIFT in `engine/kernel.h`
_ARRAY_ADDRESS = re.compile(r"^add\.\w+ [^,]+, ?%SPL?, ?(\d+);")
_FRAME_OFFSET = re.compile(r"(%SPL?(?:, ?|\+))(\d+)")


def find_array_offsets(statements: Sequence[str]) -> list[int]:
    """Return the offset at which each array starts in the function's frame."""
    return sorted({0, *(int(match[1]) for match in map(_ARRAY_ADDRESS.match, statements) if match)})


def relocate_arrays(statement: str, array_offsets: Sequence[int]) -> str:
    """Return `statement` with the index of the addressed array in the upper bits of each frame offset."""

    def relocate_offset(match: re.Match[str]) -> str:
        offset = int(match[2])
        return f"{match[1]}{offset + (bisect_right(array_offsets, offset) - 1 << _ARRAY_SHIFT)}"

    return _FRAME_OFFSET.sub(relocate_offset, statement)


def declare_local(variable: Variable, array_offsets: Sequence[int]) -> str:
    """Return the C++ that allocates `variable` until its function returns."""
    offsets = array_offsets if variable.name.startswith("__local_depot") else [0]
    boundaries = ",".join(map(str, [*offsets, variable.size]))
    name = variable.cpp_name
    return f"static const u32 {name}_boundaries[]={{{boundaries}}};LocalFrame {name}({name}_boundaries,{len(offsets)});"
