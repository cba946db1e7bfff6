"""Times calls on a GPU with CUDA events, from a cold L2 cache and without the launch overhead."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np

from softwarp_harness.benchmarking import hardware
from softwarp_harness.common.processes import set_active_implementation
from softwarp_harness.implementations.staging import Call

_MIN_SAMPLES = 10
_MAX_SAMPLES = 200
_MAX_SAMPLING_SECONDS = 0.5
_MAX_RELATIVE_ERROR = 0.005  # the standard error of the median, as a fraction of it
_MAX_WALL_CALLS = 100
_MAX_WALL_SECONDS = 0.05

_spin_kernel = cupy.RawKernel(
    'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }', "spin"
)


class Timing(NamedTuple):
    samples: list[float]  # seconds on the device
    wall: float  # seconds on the host for one call in a loop


class Timings(NamedTuple):
    by_name: dict[str, Timing]
    clock: hardware.Clock


def time_interleaved(calls: Mapping[str, Call]) -> Timings:
    """Time `calls` in round-robin order, so that a drift of the clock or the temperature affects all equally."""
    attributes = cupy.cuda.Device().attributes
    flush_buffer = cupy.ones(attributes["L2CacheSize"], cupy.float32).reshape(1024, -1)  # four times the L2 size

    def iterate_calls() -> Iterator[tuple[str, Call]]:
        for name, call in calls.items():
            set_active_implementation(name)
            yield name, call

    enqueue_seconds = {name: _measure_enqueue_seconds(call) for name, call in iterate_calls()}
    start_event = cupy.cuda.Event()
    stop_event = cupy.cuda.Event()
    samples: dict[str, list[float]] = {name: [] for name in calls}

    deadline = time.perf_counter() + _MAX_SAMPLING_SECONDS
    for count in range(1, _MAX_SAMPLES + 1):
        for name, call in iterate_calls():
            flush_buffer.sum(axis=1)  # unlike a write, a read leaves no dirty lines to write back during the call
            # The GPU spins until the host has enqueued the call's launches.
            spin_cycles = (2 * enqueue_seconds[name] + 1e-4) * attributes["ClockRate"] * 1e3
            _spin_kernel((1,), (1,), (np.int64(spin_cycles),))
            start_event.record()
            call()
            stop_event.record()
            stop_event.synchronize()
            samples[name].append(cupy.cuda.get_elapsed_time(start_event, stop_event) / 1e3)
        if count >= _MIN_SAMPLES and (time.perf_counter() > deadline or all(map(_has_converged, samples.values()))):
            break
    clock = hardware.read_clock()  # before the GPU becomes idle
    wall_seconds = {name: _measure_wall_seconds(call, min(samples[name])) for name, call in iterate_calls()}
    return Timings({name: Timing(samples[name], wall_seconds[name]) for name in calls}, clock)


def make_copy_call(total_bytes: int) -> Call:
    """Return a device-to-device copy that reads half of `total_bytes` and writes the other half."""
    source, destination = cupy.empty((2, max(total_bytes // 32, 1) * 16), np.uint8)
    source.fill(0x5A)
    return partial(destination.data.copy_from_device_async, source.data, source.nbytes)


def _measure_enqueue_seconds(call: Call) -> float:
    """Return the host time that `call` takes to enqueue its launches, after one warm-up call."""
    for _ in range(2):
        start_time = time.perf_counter()
        call()
        end_time = time.perf_counter()
        cupy.cuda.get_current_stream().synchronize()
    return end_time - start_time


def _has_converged(samples: list[float]) -> bool:
    lower_quartile, median, upper_quartile = np.percentile(samples, [25, 50, 75])
    standard_error = 0.93 * (upper_quartile - lower_quartile) / len(samples) ** 0.5  # for a normal distribution
    return bool(standard_error <= _MAX_RELATIVE_ERROR * median)


def _measure_wall_seconds(call: Call, device_seconds: float) -> float:
    call_count = int(np.clip(_MAX_WALL_SECONDS / max(device_seconds, 1e-9), 1, _MAX_WALL_CALLS))
    start_time = time.perf_counter()
    for _ in range(call_count):
        call()
    cupy.cuda.get_current_stream().synchronize()
    return (time.perf_counter() - start_time) / call_count
