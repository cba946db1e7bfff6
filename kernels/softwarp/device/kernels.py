"""Builds a kernel from one operation and one layout."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import cuda

from softwarp.device.collectives.clusters import sync_cluster
from softwarp.device.collectives.sums import make_finish_sum
from softwarp.device.interface import RowSteps, make_steps
from softwarp.device.layouts.elementwise import make_elementwise_body
from softwarp.device.layouts.fragment import make_fragment
from softwarp.device.layouts.input_fragments import make_allocate_regs
from softwarp.device.layouts.packed_register import make_packed_register_body
from softwarp.device.layouts.register import make_register_body
from softwarp.device.layouts.shared_tile import make_shared_tile_body
from softwarp.device.layouts.split import make_split_body
from softwarp.device.layouts.terms import make_terms_body
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing
from softwarp.device.primitives.formats import make_load_element
from softwarp.device.primitives.instructions import copysign, u32
from softwarp.device.primitives.memory import GLOBAL, make_allocate_registers
from softwarp.device.primitives.synchronization import launch_dependents, wait_for_previous_launch
from softwarp.spec.arguments import EarlyExitCall, RowCall
from softwarp.spec.variants import Variant

# Each factory returns `body(call, block_index, regs, thread_sums)`, the work of one block.
_BODY_FACTORIES: dict[str, Callable[..., DeviceFunction]] = {
    "shared_tile": make_shared_tile_body,
    "register": make_register_body,
    "packed_register": make_packed_register_body,
    "split_fold": make_split_body,
    "split_refold": make_split_body,
    "split_finish": make_split_body,
    "elementwise": make_elementwise_body,
    "terms": make_terms_body,
}


@cache
def build_kernel(variant: Variant) -> Callable[[Any], None]:
    """Return the kernel of `variant` as a Python function, which the compiler and the simulator both accept."""
    fragment = make_fragment(variant)
    steps = make_steps(variant.operation, fragment)
    if variant.overlapped and isinstance(steps, RowSteps):
        steps = steps._replace(prepare_block=_prepend_launch_wait(steps.prepare_block))
    run_body = _BODY_FACTORIES[variant.layout.name](variant, fragment, steps)
    run_prologue = launch_dependents if variant.overlapped else do_nothing
    if variant.overlapped and variant.features.is_enabled("loads_scratch"):
        run_prologue = chain_calls(launch_dependents, wait_for_previous_launch)
    allocate_regs = make_allocate_regs(variant)
    negative_zero = -fragment.real(0)  # The compiler can remove an addition of -0, but not of +0.
    allocate_sums = make_allocate_registers(negative_zero, 2)
    finish_sum = make_finish_sum(variant)

    @device
    def run_block(call: Any, block_index: int) -> None:
        thread_sums = allocate_sums()
        thread_sums[0] = negative_zero
        thread_sums[1] = negative_zero
        run_body(call, block_index, allocate_regs(), thread_sums)
        finish_sum(call.sum, thread_sums)

    def run_kernel(call: Any) -> None:
        run_prologue()
        run_block(call, u32(cuda.blockIdx.x))

    if variant.early_exit_dtypes:
        return _build_early_exit_kernel(variant, variant.early_exit_dtypes, run_block)
    return run_kernel


def _prepend_launch_wait(prepare_block: DeviceFunction) -> DeviceFunction:
    """Return a `prepare_block` that first waits for the previous launch.

    Before that step, a layout loads only its input fragments. No launch writes those, except with `loads_scratch`.
    """

    @device
    def wait_and_prepare(call: RowCall) -> Any:
        wait_for_previous_launch()
        return prepare_block(call)

    return wait_and_prepare


def _build_early_exit_kernel(
    variant: Variant, dtypes: tuple[str, str], run_block: DeviceFunction
) -> Callable[[EarlyExitCall], None]:
    """Return a kernel that exits if two device scalars are identical, and otherwise runs a grid-stride block loop."""
    load_left = make_load_element(dtypes[0], GLOBAL, variant.compute_type)
    load_right = make_load_element(dtypes[1], GLOBAL, variant.compute_type)
    one = variant.compute_type(1)
    has_clusters = variant.layout.cluster_size > 1

    def run_kernel(argument: EarlyExitCall) -> None:
        block_index = u32(cuda.blockIdx.x)
        left = load_left(argument.left_address)
        right = load_right(argument.right_address)
        has_work = (left != right) | (copysign(one, left) != copysign(one, right))  # distinguishes 0.0 from -0.0
        while has_work:
            run_block(argument.call, block_index)
            block_index = u32(block_index + cuda.gridDim.x)
            has_work = block_index < argument.block_count
            if has_work and has_clusters:  # The next iteration reuses the shared memory.
                sync_cluster()
            elif has_work:
                cuda.syncthreads()

    return run_kernel
