"""Tests race detection between programmatic dependent launches."""

from ctypes import addressof, c_void_p
from functools import cache

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from emulated import EMULATOR_MARKS
from softwarp_harness import emulator

pytestmark = [*EMULATOR_MARKS, pytest.mark.skipif(emulator.get_gpu().capability < (9, 0), reason="needs sm_90")]
cupy = pytest.importorskip("cupy")

# The kernel executes one step per byte of `script`: r reads, w writes, o reads another byte, > signals and | waits.
SOURCE = """extern "C" __global__ void scripted(volatile char* x, unsigned long long script) {
    for (; script; script >>= 8) {
        if ((char)script == 'r') x[0];
        if ((char)script == 'w') x[0] = 1;
        if ((char)script == 'o') x[1];
        if ((char)script == '>') asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
        if ((char)script == '|') asm volatile("griddepcontrol.wait;" ::: "memory");
    }
}"""


@cache
def compile_kernel():
    return cupy.RawKernel(SOURCE, "scripted", ("-lineinfo",)).kernel


def launch_script(x, script, stream=0):
    """Launch the kernel with `script` and return the status. A leading + sets the programmatic launch attribute."""
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = int(script.startswith("+"))
    config = cuda.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream = stream
    config.attrs = [attribute]
    config.numAttrs = 1
    values = np.uint64([x.data.ptr, int.from_bytes(script.encode(), "little")])
    pointers = (c_void_p * 2)(values.ctypes.data, values.ctypes.data + 8)
    return cuda.cuLaunchKernelEx(config, compile_kernel().ptr, addressof(pointers), 0)[0]


@pytest.fixture
def x():
    return cupy.asarray(np.zeros(2, "int8"))


@pytest.mark.parametrize("scripts", ["w r", ">w +|rw", "w +o|r", "r +r", "w +|> +r", "w +| +r", "w +>| +|r", "w o +r"])
def test_dependent_launches_succeed_when_accesses_are_ordered(x, scripts):
    assert not any(launch_script(x, script) for script in scripts.split())


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ("w +r|", ":3: a race with an earlier launch: it reads what scripted wrote"),
        ("r +w|", ":4: a race with an earlier launch: it writes what scripted read"),
        ("w +w|", "it writes what scripted wrote"),
        ("w +>| +r|", "has not passed griddepcontrol.wait"),
        ("w +o +|r", "a launch between the two has no griddepcontrol.wait"),
        ("w +o +| +|r", "a launch between the two has no griddepcontrol.wait"),
    ],
)
def test_dependent_launch_fails_when_it_races_with_an_earlier_launch(x, scripts, message):
    *earlier_statuses, last_status = (launch_script(x, script) for script in scripts.split())
    assert not any(earlier_statuses)
    assert last_status == cuda.CUresult.CUDA_ERROR_LAUNCH_FAILED
    assert message in emulator.last_fault()
    assert emulator.last_fault().kind == "race"


@pytest.mark.parametrize("submit_work", [lambda x: cuda.cuCtxSynchronize(), lambda x: x.data.memset_async(0, 1)])
def test_synchronisation_or_fill_prevents_overlap_with_earlier_launches(x, submit_work):
    with emulator.recording() as launches:
        launch_script(x, "w")
        launch_script(x, "+|w")
        submit_work(x)
        assert not launch_script(x, "+r")
    assert [record.overlaps for record in launches] == [False, True, False]


def test_dependent_launch_race_is_reported_in_a_graph_but_not_without_execution(x):
    compile_kernel()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        assert not any(launch_script(x, script, stream.ptr) for script in ("w", "+r"))
        graph = stream.end_capture()
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="a race with an earlier launch"):
        graph.launch(stream)
    with emulator.running(execute=False):
        assert not any(launch_script(x, script) for script in ("w", "+r"))
