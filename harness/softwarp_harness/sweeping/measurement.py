"""Measures the device cost of sweep cases and the host time of each interface, against their targets."""

import timeit
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from math import inf
from statistics import median
from typing import Any, NamedTuple

import cupy
from rich.table import Table
from rich.text import Text

from softwarp import nn
from softwarp.planning import thresholds
from softwarp_harness import emulator
from softwarp_harness.benchmarking import hardware
from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.benchmarking.measure import make_device_inputs
from softwarp_harness.benchmarking.timing import make_copy_call, time_interleaved
from softwarp_harness.cases import OPERATIONS, Case, compute_causal_fraction, count_ideal_bytes
from softwarp_harness.common.processes import CallError, set_active_implementation
from softwarp_harness.costs import table as cost_columns
from softwarp_harness.costs.counts import Costs, summarize_launches
from softwarp_harness.emulator.gpus import Gpu
from softwarp_harness.implementations import SOFTWARP, SOFTWARP_NAME
from softwarp_harness.implementations.interchange import to_host, to_library
from softwarp_harness.implementations.staging import Call, bind_inputs
from softwarp_harness.references.accuracy import Array, Expected, compare_to_reference
from softwarp_harness.report.table import create_table, format_duration
from softwarp_harness.sweeping import budgets
from softwarp_harness.sweeping.sweep_cases import SweepCase, flatten_results

_TARGET_COPY_FRACTION = 0.95
_HOST_TIME_SHAPE = (61, 997)
_VALIDATION_BYTES = 4 << 20
_CALLS_PER_SAMPLE = 200
_SAMPLE_COUNT = 9
_COST_COLUMNS = ("launches", "gaps", "bytes", "instr", "fences", "waits", "ceiling")  # `message` names other misses.


class SweepResult(NamedTuple):
    ratio: float  # relative to the target, where above 1 is a miss; 0 without a target, and infinite for a failure
    name: str
    message: str
    costs: Costs | None = None


def format_ranking(results: Sequence[SweepResult], emulated_gpu: Gpu | None) -> Table:
    """Return a table of `results` in descending order of their ratios."""
    has_costs = any(result.costs for result in results)
    title = f"Emulated {emulated_gpu.name}" if emulated_gpu else ""
    table = create_table(title, ("x target", "call", "measured"), _COST_COLUMNS * has_costs)
    for result in sorted(results, key=lambda result: -result.ratio):
        cells = [f"{result.ratio:.2f}" if result.ratio else "", result.name, result.message]
        if result.costs and emulated_gpu:
            cells += cost_columns.format_cost_cells(result.costs, emulated_gpu.capability, _COST_COLUMNS)
        table.add_row(*map(Text, cells))
    return table


def measure_in_worker(worker: Worker, sweep_case: SweepCase, input_bytes: int) -> SweepResult:
    """Measure `sweep_case` in `worker`. If softwarp's call fails, return a failure so that the sweep can continue."""
    try:
        return worker.call_function(_measure_case, sweep_case, input_bytes)
    except CallError as error:
        if not error.active_implementation:
            raise
        return SweepResult(inf, str(sweep_case), f"failed: {error}")


def _measure_case(sweep_case: SweepCase, input_bytes: int) -> SweepResult:
    return (_count_case if hardware.is_emulating() else _time_case)(sweep_case, input_bytes)


def _time_case(sweep_case: SweepCase, input_bytes: int) -> SweepResult:
    """Validate `sweep_case` on a smaller input, because the reference is not chunked, and then time it."""
    validation_case = sweep_case.make_case(min(input_bytes, _VALIDATION_BYTES))
    arrays, keywords = sweep_case.build_arguments(make_device_inputs(validation_case))
    set_active_implementation(SOFTWARP_NAME)
    outputs = flatten_results(sweep_case.bind_call(arrays, keywords)())
    if failure := _find_mismatch(sweep_case, outputs, sweep_case.compute_expected(arrays, keywords)):
        return failure
    set_active_implementation("")

    case = sweep_case.make_case(input_bytes)
    arrays, keywords = sweep_case.build_arguments(make_device_inputs(case))
    call = sweep_case.bind_call(arrays, keywords)
    traffic = _compute_traffic(case, arrays, keywords, flatten_results(call()))
    timings = time_interleaved({SOFTWARP_NAME: call, "copy": make_copy_call(traffic.ideal_bytes)})
    seconds = median(timings.by_name[SOFTWARP_NAME].samples)
    if sweep_case.rows:  # The target of a small call is relative to the peers, which only `bench` times.
        return SweepResult(0, str(sweep_case), f"{format_duration(seconds)} on the GPU")
    copy_fraction = median(timings.by_name["copy"].samples) / seconds
    return SweepResult(_TARGET_COPY_FRACTION / copy_fraction, str(sweep_case), f"{copy_fraction:.0%} of the copy rate")


def _count_case(sweep_case: SweepCase, input_bytes: int) -> SweepResult:
    """Validate `sweep_case` in the emulator, and compare its costs with its budgets."""
    case = sweep_case.make_case(input_bytes)
    gpu = emulator.get_gpu()
    # The views and the reference use NumPy, which is faster than emulated CuPy.
    arrays, keywords = sweep_case.build_arguments(list(case.make_inputs()))
    device_keywords = keywords | {name: cupy.asarray(value) for name, value in _select_arrays(keywords).items()}
    call = sweep_case.bind_call(list(map(_copy_view_to_device, arrays)), device_keywords)
    case_thresholds = thresholds.THRESHOLDS
    min_blocks = budgets.get_min_block_count(sweep_case, case.shape[0], gpu)
    if not sweep_case.rows and min_blocks < budgets.MIN_BLOCKS:
        case_thresholds = case_thresholds._replace(min_blocks=min_blocks)
    set_active_implementation(SOFTWARP_NAME)
    with thresholds.override_thresholds(case_thresholds), emulator.recording() as launches:
        device_outputs = flatten_results(call())
    outputs = list(map(to_host, device_outputs))
    set_active_implementation("")
    if failure := _find_mismatch(sweep_case, outputs, sweep_case.compute_expected(arrays, keywords)):
        return failure

    traffic = _compute_traffic(case, arrays, keywords, outputs)
    costs = summarize_launches(launches, traffic.ideal_bytes)
    ratios = budgets.compute_budget_ratios(costs, budgets.get_budgets(sweep_case, traffic, launches, gpu))
    if not ratios:
        return SweepResult(0, str(sweep_case), f"{costs.blocks} blocks, within every budget", costs)
    messages = [ratios[0].message, *(message for ratio, message in ratios[1:] if ratio > 1)]
    return SweepResult(ratios[0].ratio, str(sweep_case), "\n".join(messages), costs)


def _select_arrays(keywords: dict[str, Any]) -> dict[str, Array]:
    return {name: value for name, value in keywords.items() if hasattr(value, "nbytes")}


def _compute_traffic(
    case: Case, arrays: list[Array], keywords: dict[str, Any], outputs: Sequence[Array]
) -> budgets.Traffic:
    """Return the minimum traffic of a call, which omits the input elements that a causal mask excludes."""
    inputs = [*arrays, *_select_arrays(keywords).values()]
    element_count = max(array.size for array in arrays)
    input_bytes = sum(array.nbytes for array in inputs if array.size == element_count)
    masked_bytes = round(input_bytes * (1 - compute_causal_fraction(arrays[0].shape))) if keywords.get("causal") else 0
    return budgets.Traffic(
        ideal_bytes=count_ideal_bytes(inputs, outputs) - masked_bytes,
        row_count=case.shape[0],
        input_bytes=input_bytes - masked_bytes,
        repeated_bytes=element_count - keywords["where"].size if "where" in keywords else 0,
    )


def _copy_view_to_device(view: Array) -> Array:
    """Return a device copy of `view` that has the same strides and the same offset in its buffer."""
    base = view if view.base is None else view.base
    pointer = cupy.asarray(base).data + (view.ctypes.data - base.ctypes.data)
    return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)


def _find_mismatch(sweep_case: SweepCase, outputs: Sequence[Array], expected: Sequence[Expected]) -> SweepResult | None:
    for output, reference in zip(outputs, expected, strict=True):
        if failure := compare_to_reference(output, reference).failure:
            return SweepResult(inf, str(sweep_case), f"wrong: {failure}")
    return None


def measure_host_times() -> list[SweepResult]:
    """Measure the host time of small calls relative to `cupy.exp`. The emulator does not execute the kernels."""
    baseline = partial(cupy.exp, cupy.ones(_HOST_TIME_SHAPE, "float32"))
    results = []
    for name, call, budget in _generate_small_calls():
        with emulator.running(execute=False) if emulator.is_active() else nullcontext():
            samples = [(_measure_host_seconds(call), _measure_host_seconds(baseline)) for _ in range(_SAMPLE_COUNT)]
        seconds, baseline_seconds = map(min, zip(*samples, strict=True))
        slowdown = seconds / baseline_seconds
        message = f"{seconds * 1e6:.1f} us on the host, {slowdown:.2f} x cupy.exp"
        results.append(SweepResult(budget and slowdown / budget, name, message))
    return results


def _measure_host_seconds(call: Call) -> float:
    cupy.cuda.Device().synchronize()  # The launch queue is then empty, so no launch blocks.
    return timeit.timeit(call, number=_CALLS_PER_SAMPLE) / _CALLS_PER_SAMPLE


def _generate_small_calls() -> Iterator[tuple[str, Call, float]]:
    """Yield the name, the callable and the host time budget of each small call. A budget of 0 means no target."""
    get_budget = budgets.get_host_time_budget
    has_torch = _has_torch_cuda()
    for name, operation in OPERATIONS.items():
        if operation.multiplies_matrices:
            continue
        arrays = make_device_inputs(Case(name, "float32", _HOST_TIME_SHAPE))
        libraries = [operation.library or "cupy"]
        if name in ("softmax", "cross_entropy_with_grad", "bias_relu"):
            libraries += ["numba", "numpy", "torch"]
        for library in libraries:
            if library != "torch" or has_torch:
                call = bind_inputs(SOFTWARP.get_function(name), [to_library(array, library) for array in arrays])
                # A NumPy call includes copies and a synchronization, and autograd adds its own overhead.
                has_target = library != "numpy" and not operation.library
                yield f"{name} through {library}", call, get_budget(name) if has_target else 0
    x, labels = make_device_inputs(Case("cross_entropy", "float32", _HOST_TIME_SHAPE))
    yield "ReLU through softwarp.nn", partial(nn.ReLU(), x), get_budget("relu")
    call = partial(nn.CrossEntropyLoss(), x, labels)
    yield "CrossEntropyLoss through softwarp.nn", call, get_budget("cross_entropy_with_grad")
    if has_torch:
        import softwarp.torch

        call = partial(softwarp.torch.softmax, to_library(x, "torch"), -1)
        yield "softmax through softwarp.torch", call, get_budget("softmax")


def _has_torch_cuda() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()
