"""Runs `@cuda.jit` kernels without a GPU, including warp shuffles and votes."""

import os
import sys

from softwarp.simulator.errors import DivergenceError
from softwarp.system import driver
from softwarp.system.interrupts import defer_interrupts

__all__ = ["DivergenceError", "enable"]


def enable() -> bool:
    """Enable the extended simulator if there is no GPU, or if `NUMBA_ENABLE_CUDASIM=1`.

    Call this before `numba.cuda` is imported, for example at the top of `conftest.py`.

    Returns
    -------
    bool
        Whether kernels run in the simulator.

    Raises
    ------
    RuntimeError
        If `numba.cuda` has already been imported for a GPU.
    """
    if not driver.is_simulator_requested() and driver.is_gpu_present():
        return False
    if "numba.cuda" in sys.modules and "numba.cuda.simulator_init" not in sys.modules:
        raise RuntimeError(
            "numba.cuda was imported for a GPU: call softwarp.simulator.enable() before that import, "
            "for example at the top of conftest.py, or set NUMBA_ENABLE_CUDASIM=1"
        )
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    if config := sys.modules.get("numba.core.config"):
        config.reload_config()

    with defer_interrupts():
        from softwarp.simulator.kernels import install_extensions

        install_extensions()
    return True
