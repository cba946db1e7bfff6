"""A dry run plans calls without executing them, for ahead-of-time compilation and for inspecting kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from softwarp.spec.hardware import H100, Hardware
from softwarp.spec.variants import Launch

ACTIVE_DRY_RUN: ContextVar[tuple[Hardware, list[Launch]] | None] = ContextVar("active_dry_run", default=None)


@contextmanager
def collect_launches(hardware: Hardware | None = None) -> Iterator[list[Launch]]:
    """Collect the launches of calls on host arrays, without executing them.

    No element is accessed, so the inputs may be `numpy.empty` arrays of any size.

    Parameters
    ----------
    hardware : Hardware, optional
        The GPU to plan for. The default is an H100.

    Yields
    ------
    list of Launch
        The list to which each call appends its launches.
    """
    launches: list[Launch] = []
    token = ACTIVE_DRY_RUN.set((hardware or H100, launches))
    try:
        yield launches
    finally:
        ACTIVE_DRY_RUN.reset(token)
