"""Reports the faults of an emulated process, and makes the checks that find them stricter."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_uint64
from typing import Any

from softwarp_harness.emulator.environment import require_active
from softwarp_harness.emulator.library import load_driver, override_settings

# The first match wins. An assertion quotes the kernel's source, which may match any pattern, so it is tested first.
_PATTERN_BY_KIND = {
    "assertion": r": the assertion |: it executes trap",
    "race": r": a race (on|with) ",
    "bounds": r"outside (every allocation|its allocation|the cluster)|is past the block's"
    r"|outside (every local array|its (local|shared) array|the kernel's parameters)|stack overflow",
    "alignment": r": a misaligned ",
    "uninitialised": r" is undefined: |before mbarrier\.init",
    "barrier": r": deadlock|it spins|barrier instructions|member mask|barrier\.cluster|cluster barrier|has exited"
    r"|grid barrier|all 32 lanes",
    "limit": r"^the (grid|block|cluster|dynamic shared memory) ",
    "unsupported": r"is not (implemented|understood)",
}


class Fault(str):
    """Holds the message of a kernel fault or of a rejected driver call. It is empty if there was none."""

    @property
    def kind(self) -> str | None:
        """Return the fault's category, such as "race", "bounds" or "other". It is None if the message is empty."""
        if not self:
            return None
        return next((category for category, pattern in _PATTERN_BY_KIND.items() if re.search(pattern, self)), "other")


def last_fault(*, clear: bool = False) -> Fault:
    """Return the latest fault in the calling thread.

    Parameters
    ----------
    clear
        Also reset the fault, so that it is not attributed to a later error.
    """
    require_active()
    fault = Fault(load_driver().get_last_fault().decode(errors="replace"))
    if clear:
        load_driver().clear_fault()
    return fault


def assume_producer_launch(array: Any) -> None:
    """Check the default stream's next launches as if an earlier kernel were still running.

    Parameters
    ----------
    array
        The tensor or device array that the earlier kernel writes. That kernel is assumed to read all memory.
    """
    require_active()
    if hasattr(array, "data_ptr"):
        address = array.data_ptr()
    else:
        address = getattr(array, "__cuda_array_interface__", {"data": [0]})["data"][0]
    load_driver().assume_producer_launch(c_uint64(address or 0))


def unprinted() -> AbstractContextManager[None]:
    """Return a context in which faults are not printed, for a caller that reports `last_fault` itself."""
    return override_settings(quiet=True)


@contextmanager
def exact_bounds() -> Iterator[None]:
    """Disable CuPy's memory pool in this context, so that the bounds of each new array are checked to the byte."""
    import cupy

    require_active()
    allocator = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(None)
    try:
        yield
    finally:
        cupy.cuda.set_allocator(allocator)
