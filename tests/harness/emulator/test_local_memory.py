"""Tests the bounds checks of local arrays, constant memory and parameters."""

import numpy as np
import pytest

from emulated import EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

SOURCE = """struct Table { int values[8]; };
__constant__ int constants[8] = {0, 1, 2, 3, 4, 5, 6, 7};
__device__ __noinline__ void store(int* array, int index, int value) { array[index] = value; }
__device__ __noinline__ int look_up(Table table, int index) { return table.values[index]; }

extern "C" __global__ void write_local(int* y, int index, Table) {
    int first[8] = {}, second[8] = {};
    first[index] = index;
    second[y[0] & 7] = 0;
    y[0] = first[y[1]] + second[y[1]];
}
extern "C" __global__ void write_second_local(int* y, int index, Table) {
    int first[8] = {}, second[8] = {};
    first[y[0] & 7] = 0;
    second[index] = index;
    y[0] = first[y[1]] + second[y[1]];
}
extern "C" __global__ void write_local_in_callee(int* y, int index, Table) {
    Table table = {};
    store(table.values, index, index);
    y[0] = look_up(table, y[1]);
}
extern "C" __global__ void read_constant(int* y, int index, Table) { y[0] = constants[index]; }
extern "C" __global__ void read_parameter(int* y, int index, const __grid_constant__ Table table) {
    y[0] = table.values[index];
}"""
KERNEL_NAMES = "write_local", "write_second_local", "write_local_in_callee", "read_constant", "read_parameter"


def launch_kernel(name, index):
    y = cupy.asarray(np.int32([0, 7]))
    table = np.array([(np.arange(8),)], [("values", "int32", 8)])
    cupy.RawModule(code=SOURCE).get_function(name)((1,), (1,), (y, np.int32(index), table))
    return y.get()[0]


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_local_array_access_to_last_element_succeeds(name):
    assert launch_kernel(name, 7) == 7


@pytest.mark.parametrize("index", [8, -5, 100_000, 2**30])
@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_local_array_access_out_of_bounds_fails(name, index):
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        launch_kernel(name, index)
    assert emulator.last_fault().kind == "bounds"


def test_local_array_larger_than_fiber_stack_keeps_its_values():
    body = "if (t) return; float a[100000]; for (int i = 0; i < 100000; i++) a[i] = i; *y = a[1000 * (int)x[99]];"
    assert run_kernel_body(body)[0] == 99000


def test_numba_local_array_overrun_reports_offset_and_size():
    from numba import cuda

    import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

    @cuda.jit
    def reverse_values(x):
        values = cuda.local.array(8, np.float32)
        for index in range(len(x)):
            values[index] = x[index]
        for index in range(len(x)):
            x[index] = values[len(x) - 1 - index]

    with pytest.raises(Exception, match="719"):
        reverse_values[1, 1](cuda.to_device(np.zeros(9, np.float32)))
    assert emulator.last_fault().endswith("a 4-byte write at offset 32 is outside its local array of 32 bytes")
