"""Simulates what only `@cuda.jit` kernels use of `cuda`: shared and local arrays, atomics and bit operations."""

import os
import sys
import threading
from collections.abc import Callable
from itertools import islice
from math import prod
from types import SimpleNamespace
from typing import Any, SupportsInt

import numpy as np
from numba.cuda.simulator import kernelapi
from numpy.typing import NDArray

from softwarp.simulator.arrays import ElementType, Shape, allocate_poisoned_array, get_numpy_dtype, make_kernel_view
from softwarp.simulator.collectives import SimulatedCuda
from softwarp.simulator.integers import Int32, wrap_integer
from softwarp.simulator.memory import MAX_SHARED_BYTES


def reset_atomic_locks() -> None:
    """Replace the locks of Numba's atomics, which a fork, or Ctrl-C on Python 3.14, can leave held."""
    for name in dir(kernelapi):
        if name.endswith("lock"):
            setattr(kernelapi, name, threading.Lock())


os.register_at_fork(after_in_child=reset_atomic_locks)


def _format_bits(value: SupportsInt) -> str:
    """Return the binary digits of `value` in two's complement. A Python integer has 64 bits."""
    bit_count = 8 * getattr(value, "itemsize", 8)
    return f"{int(value) % (1 << bit_count):0{bit_count}b}"


class JitCuda(SimulatedCuda):
    """Simulates the `cuda` module of a `@cuda.jit` kernel."""

    index_type = Int32

    def __init__(self, grid: tuple[int, ...], block: tuple[int, ...], dynamic_shared_bytes: int) -> None:
        super().__init__(tuple(map(Int32, grid)), tuple(map(Int32, block)))
        self._dynamic_shared_bytes = dynamic_shared_bytes
        self._shared = SimpleNamespace(array=self._get_shared_array)
        self._local = SimpleNamespace(array=lambda shape, dtype, alignment=None: allocate_poisoned_array(shape, dtype))
        self._const = SimpleNamespace(array_like=make_kernel_view)
        self._fp16.hfloor = lambda value: np.floor(value, dtype=np.float16)  # Numba's rounds up
        self._cg = SimpleNamespace(this_grid=lambda: SimpleNamespace(sync=self._synchronize_grid))
        atomics = kernelapi.FakeCUDAAtomic()
        self._atomic = SimpleNamespace(
            **{name: self._wrap_atomic(getattr(atomics, name)) for name in dir(atomics) if not name.startswith("_")}
        )

    def _get_shared_array(self, shape: Shape, dtype: ElementType, alignment: int | None = None) -> NDArray[Any]:
        """Return the block's array for the caller's declaration, or its dynamic shared memory if `shape` is 0."""
        arrays = self.thread.block.shared_arrays
        if shape == 0:  # all dynamic arrays start at the same byte
            if None not in arrays:
                arrays[None] = allocate_poisoned_array(self._dynamic_shared_bytes, np.uint8)
            numpy_dtype = get_numpy_dtype(dtype)
            usable_bytes = self._dynamic_shared_bytes // numpy_dtype.itemsize * numpy_dtype.itemsize
            return make_kernel_view(arrays[None][:usable_bytes].view(numpy_dtype))
        caller = sys._getframe(1)
        declaration = id(caller.f_code), next(islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
        if declaration not in arrays:
            arrays[declaration] = allocate_poisoned_array(shape, dtype)
            static_bytes = sum(array.nbytes for key, array in arrays.items() if key is not None)
            if static_bytes > MAX_SHARED_BYTES:
                raise ValueError(
                    f"static shared arrays must total at most {MAX_SHARED_BYTES} bytes: got {static_bytes}"
                )
        return arrays[declaration]

    def _synchronize_grid(self) -> None:
        if prod(self.gridDim) > 1:
            raise NotImplementedError(f"the simulator can synchronize only a grid of one block: got {self.gridDim}")
        self._synchronize_block(None)

    def _wrap_atomic(self, atomic: Callable[..., Any]) -> Callable[..., Any]:
        """Return `atomic` preceded by a yield, so that a thread that spins on a lock lets the other threads run."""

        def call_atomic(*operands: Any) -> Any:
            self.thread.yield_to_scheduler()
            return atomic(*operands)

        return call_atomic

    def nanosleep(self, nanoseconds: int) -> None:
        self.thread.yield_to_scheduler()

    def popc(self, value: SupportsInt) -> int:
        return _format_bits(value).count("1")

    def clz(self, value: SupportsInt) -> int:
        return (_format_bits(value) + "1").index("1")

    def ffs(self, value: SupportsInt) -> int:
        return _format_bits(value)[::-1].find("1") + 1

    def brev(self, value: SupportsInt) -> int | np.uint64:
        bits = _format_bits(value)
        return wrap_integer(int(bits[::-1], 2), np.dtype(f"u{len(bits) // 8}"))

    def cbrt(self, value: Any) -> Any:
        return np.cbrt(value)

    def _load_element(self, array: NDArray[Any], index: Shape) -> Any:
        return array[index]

    def _store_element(self, array: NDArray[Any], index: Shape, value: Any) -> None:
        array[index] = value

    ldca = ldcg = ldcs = ldlu = ldcv = _load_element
    stcg = stcs = stwb = stwt = _store_element
