"""Runs a plan's launches in the simulator. Numba is imported only when the first launch runs."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np

from softwarp.spec.arguments import Placeholder, map_leaves
from softwarp.spec.variants import Launch
from softwarp.system.interrupts import defer_interrupts

_DEFAULT_MAX_ELEMENTS = 8_000_000  # about a minute of simulation


@dataclass
class SimulationRecord:
    """Records the launches of simulated calls, and the total bytes that they read from and write to global memory."""

    launches: list[Launch] = field(default_factory=list)
    bytes_moved: int = 0


ACTIVE_RECORD: ContextVar[SimulationRecord | None] = ContextVar("active_record", default=None)


@contextmanager
def record_simulation() -> Iterator[SimulationRecord]:
    """Simulate calls on host arrays, even if there is a GPU, and record their launches and memory traffic."""
    record = SimulationRecord()
    token = ACTIVE_RECORD.set(record)
    try:
        yield record
    finally:
        ACTIVE_RECORD.reset(token)


def simulate_launches(
    launches: Sequence[Launch], operands: Sequence[np.ndarray[Any, Any]], numbers: Sequence[float]
) -> None:
    """Run `launches` in order, on the arrays of their plan's `operands` and with the call's `numbers`."""
    with defer_interrupts():
        from softwarp.device.kernels import build_kernel
        from softwarp.simulator.memory import GlobalMemory
        from softwarp.simulator.scheduler import run_grid

        kernels = [build_kernel(launch.variant) for launch in launches]  # imports the operations' device modules
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("softwarp.device.")]

    def resolve_placeholder(leaf: int | Placeholder) -> int | np.generic:
        if not isinstance(leaf, Placeholder):
            return leaf
        if leaf.dtype == "int64":
            return operands[leaf.index].ctypes.data
        return np.dtype(leaf.dtype).type(numbers[leaf.index])

    memory = GlobalMemory(operands)
    for kernel, (variant, block_count, argument) in zip(kernels, launches, strict=True):
        # Unlike a partial, a bound method adds no C frame to the stack that each greenlet switch copies.
        body = MethodType(kernel, map_leaves(resolve_placeholder, argument))
        run_grid(body, modules, (block_count, variant.layout.threads_per_block, variant.layout.cluster_size), memory)
    if (record := ACTIVE_RECORD.get()) is not None:
        record.launches += launches
        record.bytes_moved += memory.bytes_moved


def check_element_count(element_count: int) -> None:
    """Raise ValueError if `element_count` exceeds SOFTWARP_SIMULATOR_LIMIT."""
    setting = os.environ.get("SOFTWARP_SIMULATOR_LIMIT") or _DEFAULT_MAX_ELEMENTS
    try:
        limit = float(setting)
    except ValueError:
        raise ValueError(f"SOFTWARP_SIMULATOR_LIMIT must be a number of elements, not {setting!r}") from None
    if element_count > limit:
        raise ValueError(
            f"{element_count:,} elements are too many for the CUDA simulator, whose limit is {limit:,.0f}: "
            f"use a GPU, or set SOFTWARP_SIMULATOR_LIMIT={element_count}"
        )
