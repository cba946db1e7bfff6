"""In the terms layout, the grid sums a sequence of terms in a grid-stride loop."""

from numba import cuda

from softwarp.device.collectives.sums import make_thread_sum
from softwarp.device.interface import Fragment, TermSteps
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.instructions import i64
from softwarp.device.primitives.synchronization import wait_for_previous_launch
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import TermCall
from softwarp.spec.variants import Variant


def make_terms_body(variant: Variant, fragment: Fragment, steps: TermSteps) -> DeviceFunction:
    threads_per_block = variant.layout.threads_per_block
    batch_size = variant.layout.vectors_per_thread
    sum_terms = make_thread_sum(fragment.real, steps.load_term, batch_size, steps.process_term)
    sum_counts = make_thread_sum(fragment.real, steps.load_count, batch_size) if steps.load_count else None
    wait_for_inputs = wait_for_previous_launch if variant.overlapped else do_nothing

    @device
    def process_terms(call: TermCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        start = i64(block_index * threads_per_block + cuda.threadIdx.x)
        step = i64(cuda.gridDim.x * threads_per_block)
        wait_for_inputs()
        thread_sums[0] = sum_terms(call, start, step, call.term_count)
        if sum_counts is not None:
            thread_sums[1] = sum_counts(call, start, step, call.term_count)

    return process_terms
