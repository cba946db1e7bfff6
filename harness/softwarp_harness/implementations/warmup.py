"""Compiles kernels into the cache ahead of time, on every CPU core and without a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from softwarp.runtime import cubins
from softwarp.runtime.dry_run import collect_launches
from softwarp.spec.hardware import H100, Hardware
from softwarp.spec.operations import MAX_ENTRIES
from softwarp.spec.settings import get_cache_directory
from softwarp.spec.variants import Launch
from softwarp.system import driver
from softwarp_harness.cases import Case
from softwarp_harness.common.compilers import map_in_compilers
from softwarp_harness.emulator.gpus import parse_capability
from softwarp_harness.implementations import run_softwarp


def parse_architecture(text: str) -> Hardware:
    """Return an unpartitioned GPU of architecture `text`. A small partition needs a few other kernels."""
    target = parse_capability(text)
    if target is None or target < driver.OLDEST_TARGET:
        raise ValueError(f"--arch must be sm_75 or newer, such as sm_90, 9.0 or H100: got {text!r}")
    return Hardware(target, H100.multiprocessor_count)


def plan_case_launches(case: Case, hardware: Hardware = H100) -> list[Launch]:
    """Return the launches of `case` without accessing any element. The operation must have no matrix product."""
    arrays = []
    sample_width = min(case.shape[-1], MAX_ENTRIES + 1)
    sample_shape = (1,) * (len(case.shape) - 1) + (sample_width,)
    for index, array in enumerate(case._replace(shape=sample_shape).make_inputs()):
        # A shared input has the trailing axes of the case's shape, and any other input has the leading axes.
        shape = case.shape[-array.ndim :] if index in case.spec.shared_inputs else case.shape[: array.ndim]
        if array.ndim == len(case.shape) and array.shape[-1] != sample_width:  # a list of entries keeps its length
            shape = *shape[:-1], array.shape[-1]
        arrays.append(np.empty(shape, array.dtype))
    with collect_launches(hardware) as launches:
        run_softwarp(case, *arrays)
    return launches


def deduplicate_launches(launches: Iterable[Launch]) -> list[Launch]:
    """Return one of `launches` for each distinct kernel."""
    return list({(item.variant, repr(cubins.get_arg_types(item.argument))): item for item in launches}.values())


def compile_launches(launches: Sequence[Launch], target: tuple[int, int]) -> Iterator[None]:
    """Compile `launches` for `target`, and yield after each. Raise OSError if the cache cannot store one."""
    return map_in_compilers(partial(_compile_launch, target), launches)


def _compile_launch(target: tuple[int, int], launch: Launch) -> None:
    try:
        cubins.get_cubin(launch.variant, cubins.get_arg_types(launch.argument), target, require_cached=True)
    except OSError as error:
        raise OSError(
            f"cannot save to {get_cache_directory()} ({error}): set SOFTWARP_CACHE_DIR to a writable directory"
        ) from None
