"""Tests first calls, the plan cache and empty inputs."""

from unittest import mock

import numpy as np
import pytest

import softwarp as sw
from softwarp.runtime import dispatch, host
from softwarp.runtime.dry_run import collect_launches
from softwarp.system import driver
from support import run_python, to_device, to_host

# This raises SIGINT at every tenth import of a module of Numba, softwarp.device or cuda.core.
INTERRUPTED_CALL_SCRIPT = """
import signal, sys
import softwarp

signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    seen = set()

    def find_spec(self, name, *rest):
        if name.startswith(("numba", "softwarp.device", "cuda.core")) and name not in self.seen:
            self.seen.add(name)
            if len(self.seen) % 10 == 0:
                signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
for interrupts in range(200):
    try:
        print(softwarp.softmax([0.0, 0.0]).tolist(), interrupts > 0)
        break
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.gpu
def test_first_softmax_call_can_be_retried_after_keyboard_interrupt(tmp_path):
    process = run_python(INTERRUPTED_CALL_SCRIPT, SOFTWARP_CACHE_DIR=tmp_path)
    assert process.stdout == "[0.5, 0.5] True\n", process.stderr


def test_importing_lowering_leaves_numpy_unmodified():
    code = """
import numpy as np
before = vars(np).get("row_stack")
import softwarp.device.lowering
print(np.polynomial.Polynomial([1, 2])(3), vars(np).get("row_stack") is before)
"""
    process = run_python(code)
    assert process.stdout == "7.0 True\n", process.stderr


def test_importing_softwarp_defers_ml_dtypes_until_bfloat16_is_used():
    code = """
import sys, softwarp, softwarp.nn
print("ml_dtypes" in sys.modules, softwarp.nn.Linear(1, 1, dtype="bfloat16").weight.value.dtype)
"""
    process = run_python(code)
    assert process.stdout == "False bfloat16\n", process.stderr


@pytest.mark.needs_gpu
def test_compilation_does_not_initialize_numba_cuda_target_contexts(tmp_path):
    code = """
import softwarp
print(softwarp.softmax([0.0, 0.0]).tolist())
from numba.cuda.descriptor import cuda_target
print(cuda_target._typingctx, cuda_target._targetctx)
"""
    process = run_python(code, SOFTWARP_CACHE_DIR=tmp_path)
    assert process.stdout == "[0.5, 0.5]\nNone None\n", process.stderr


@pytest.mark.gpu
def test_plan_cache_mostly_hits_when_cycle_slightly_exceeds_capacity(monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_CACHED_PLANS", 100)
    monkeypatch.setattr(dispatch, "_device_plans", {})
    monkeypatch.setattr(host, "_host_plans", {})
    planner = mock.Mock(wraps=dispatch.make_plan)
    monkeypatch.setattr(host if driver.is_simulating() else dispatch, "make_plan", planner)
    arrays = [to_device(np.empty((0, width), np.float32)) for width in range(1, 104)]
    for x in arrays * 5:
        sw.softmax(x)
    assert len(arrays) < planner.call_count < 1.5 * len(arrays)
    assert len(host._host_plans) + len(dispatch._device_plans) == 100


EMPTY_RESULTS = {
    "softmax": lambda x, axis: sw.softmax(x, axis),
    "log_softmax": lambda x, axis: sw.log_softmax(x, axis, out=x),
    "softmax_backward": lambda x, axis: sw.softmax_backward(x, x, axis),
    "log_softmax_backward": lambda x, axis: sw.log_softmax_backward(x, x, axis),
    "relu": lambda x, axis: sw.relu(x),
    "sigmoid_backward": lambda x, axis: sw.sigmoid_backward(x, x),
    "binary_cross_entropy_with_grad": lambda x, axis: sw.binary_cross_entropy_with_grad(x, x, reduction="none")[1],
}


@pytest.mark.parametrize("name", EMPTY_RESULTS)
def test_execute_with_empty_result_needs_no_launch(name):
    for shape in (100000, 0), (0, 100000), (1000, 0, 1000), (0,):
        for axis in (*range(len(shape)), None):
            with collect_launches() as launches:
                result = EMPTY_RESULTS[name](np.empty(shape, np.float32), axis)
            assert (result.shape, launches) == (shape, [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (sw.logsumexp, -np.inf),
        (lambda x: sw.cross_entropy_with_grad(x, np.full(len(x), -100), reduction="none")[0], 0),
        (lambda x: sw.cross_entropy(x, x, reduction="none"), 0),
    ],
)
def test_planner_for_empty_rows_uses_one_thread_per_row(call, expected):
    x = np.empty((1024, 0), np.float32)
    with collect_launches() as launches:
        call(x)
    assert sum(launch.block_count * launch.variant.layout.threads_per_block for launch in launches) == len(x)
    assert to_host(call(to_device(x))).tolist() == [expected] * len(x)
