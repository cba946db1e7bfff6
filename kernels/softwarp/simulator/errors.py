"""Defines errors for behavior that CUDA leaves undefined, and the source locations that they report."""

import os
from types import FrameType
from typing import NoReturn

type CallSite = tuple[tuple[str, int], ...]  # the file and line of each call, from the kernel inwards

SIMULATOR_DIRECTORY = os.path.dirname(__file__)


class DivergenceError(RuntimeError):
    """A thread that a barrier, shuffle or vote requires does not participate in it."""


def get_call_site(frame: FrameType | None) -> CallSite:
    """Return the kernel's call stack at `frame`. Device functions are inlined, so it identifies one instruction."""
    call_site: CallSite = ()
    while frame:
        filename = frame.f_code.co_filename
        if not filename.startswith(SIMULATOR_DIRECTORY):
            call_site = (filename, frame.f_lineno), *call_site
        frame = frame.f_back
    return call_site


def format_call_site(call_site: CallSite) -> str:
    return ", called from ".join(f"{filename}:{line}" for filename, line in call_site[::-1])


class UndefinedValue:
    """Represents a value shuffled from an inactive lane. Arithmetic propagates it, and any other use raises.

    Warp reductions commonly compute with such values and then discard them.
    """

    def __init__(self, lane: int, call_site: CallSite) -> None:
        self._lane = lane
        self._call_site = call_site

    def _return_self(self, *operands: object, **options: object) -> "UndefinedValue":
        return self

    def _raise_error(self, *operands: object, **options: object) -> NoReturn:
        raise DivergenceError(
            f"the shuffle at {format_call_site(self._call_site)} read lane {self._lane}, which did not participate, "
            "and the undefined value was used"
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _return_self
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _return_self
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _return_self
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _return_self
    __neg__ = __abs__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = __array_ufunc__ = _return_self
    __bool__ = __int__ = __index__ = __float__ = __eq__ = __ne__ = _raise_error
