"""Compiles kernels in a pool with one process for each CPU core."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

from softwarp_harness.common.children import initialize_child, prepare_spawn

_MAX_PROCESSES = 32  # each uses about 0.5 GB


def map_in_compilers[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], environment: Mapping[str, str] = {}
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, computed in processes with the variables in `environment`."""
    core_count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if hasattr(os, "sched_getaffinity") else None
    pool = ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn"), initialize_child)
    try:
        with prepare_spawn({**environment, "NUMBA_ENABLE_CUDASIM": "0"}):  # Numba's simulator has no compiler
            results = pool.map(function, items)
        yield from results
    except (KeyboardInterrupt, SystemExit):
        for process in list(pool._processes.values()):  # `kill_workers` needs Python 3.14
            process.kill()  # otherwise `shutdown` waits for the queued compilations
        raise
    finally:
        pool.shutdown(cancel_futures=True)
