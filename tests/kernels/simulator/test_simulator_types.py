"""Tests signatures, records and errors in `@cuda.jit` kernels. Those marked `gpu` also run on a GPU."""

import math
import re

import numpy as np
import pytest

from softwarp import simulator

IS_SIMULATED = simulator.enable()
from numba import cuda  # noqa: E402
from numba.cuda.np.numpy_support import from_dtype  # noqa: E402

import softwarp.device.lowering  # noqa: E402, F401  (it lets Numba compile under NumPy 2.5)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used)")
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason="undefined on a GPU")

POINT = np.dtype([("size", np.uint32), ("max", np.float32), ("pair", np.int32, 2)], align=True)
POINTS = np.array([(1, 2.5, (3, 4))], POINT)


def run_single_thread(kernel, *arguments, size=1, dtype=np.int64):
    out = np.zeros(size, dtype)
    kernel[1, 1](out, *arguments)
    return out.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("type_name", "value", "expected"),
    [
        ("int32", 1, [31, 1, 4, 1 << 20]),
        ("int32", 0xFFFFFFFF, [0, 32, -4, -(1 << 20)]),
        ("uint32", -1, [0, 32, 4 * 0xFFFFFFFF, 0xFFFFFFFF << 20]),
        ("int64", np.int32(1 << 30), [33, 1, 1 << 32, 1 << 50]),
    ],
)
def test_integer_argument_has_declared_width_and_widens_in_arithmetic(type_name, value, expected):
    @cuda.jit(f"void(int64[:], {type_name})")
    def count_and_shift_bits(out, n):
        out[0] = cuda.clz(n)
        out[1] = cuda.popc(n)
        out[2] = n * 4
        out[3] = n << 20

    assert run_single_thread(count_and_shift_bits, value, size=4) == expected


@pytest.mark.gpu
def test_signature_casts_scalar_and_tuple_arguments():
    @cuda.jit("void(float64[:], float32, uint8, UniTuple(float32, 2), float64)")
    def store_arguments(out, single, byte, pair, double):
        out[0] = single
        out[1] = byte
        out[2] = pair[1]
        out[3] = 1 / double

    tenth = float(np.float32(0.1))
    assert run_single_thread(store_arguments, 0.1, 300, (0.0, 0.1), 0, size=4, dtype=np.float64) == [
        tenth,
        44,
        tenth,
        np.inf,
    ]


@pytest.mark.gpu
def test_uint64_shift_accepts_uint32_count():
    @cuda.jit("void(uint64[:], uint64, uint32)")
    def shift_right(out, bits, shift):
        out[0] = bits >> shift

    assert run_single_thread(shift_right, -1, 1, dtype=np.uint64) == [2**63 - 1]


@pytest.mark.gpu
def test_device_function_casts_arguments_and_result():
    @cuda.jit("int32(int32)", device=True)
    def count_leading_zeros(n):
        return cuda.clz(n)

    @cuda.jit("int8(float64)", device=True)
    def double_value(x):
        return int(2 * x)

    @cuda.jit
    def call_device_functions(out):
        out[0] = count_leading_zeros(1)
        out[1] = double_value(100)

    assert run_single_thread(call_device_functions, size=2) == [31, -56]


@pytest.mark.gpu
def test_launch_selects_matching_signature():
    @cuda.jit(["void(int32[:], int32)", "void(int64[:], int64)"])
    def store_leading_zeros(out, n):
        out[0] = cuda.clz(n)

    assert [run_single_thread(store_leading_zeros, 1, dtype=dtype) for dtype in (np.int32, np.int64)] == [[31], [63]]
    with pytest.raises(TypeError, match="No matching definition"):
        run_single_thread(store_leading_zeros, 1, dtype=np.float32)


@simulated_only
@pytest.mark.parametrize(
    ("array", "n", "message"),
    [
        (np.zeros((2, 2)), 1, "array(float64, 2d, C)"),
        (np.zeros(2, np.float32), 1, "array(float32, 1d, C)"),
        (np.zeros((2, 2), np.float32, "F"), 1, "array(float32, 2d, F)"),
        (np.zeros((2, 2), np.float32), 1.5, "int32 argument must be an integer, not float64"),
    ],
)
def test_launch_rejects_arguments_that_mismatch_signature(array, n, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        cuda.jit("void(float32[:, ::1], int32)")(lambda array, n: None)[1, 1](array, n)


@pytest.mark.gpu
def test_thread_and_block_indices_have_32_bits():
    @cuda.jit
    def count_index_zeros(out):
        out[0] = cuda.clz(cuda.threadIdx.x)
        out[1] = cuda.clz(cuda.blockIdx.x)
        out[2] = cuda.clz(cuda.blockDim.x)
        out[3] = cuda.clz(cuda.gridDim.x)
        out[4] = cuda.clz(cuda.laneid)

    assert run_single_thread(count_index_zeros, size=5) == [32, 32, 31, 31, 32]


@pytest.mark.gpu
def test_round_and_hfloor_match_gpu_results():
    @cuda.jit
    def round_value(out, x):
        out[0] = round(x[0], 3)
        out[1] = cuda.fp16.hfloor(np.float16(x[0]))

    assert run_single_thread(round_value, np.float32([0.3425]), size=2, dtype=np.float32) == [np.float32(0.343), 0]


@pytest.mark.gpu
def test_records_work_in_shared_local_and_constant_memory():
    point = from_dtype(POINT)

    @cuda.jit
    def copy_records(out):
        static = cuda.shared.array(1, point)
        dynamic = cuda.shared.array(0, point)
        local = cuda.local.array(1, point)
        static[0] = cuda.const.array_like(POINTS)[0]
        static[0].max += POINTS[0].max
        dynamic[0] = static[0]
        dynamic[0].pair[1] = -1
        local[0] = dynamic[0]
        local[0].size = -out.size
        out[0] = local[0]
        out[1].size = local[0].size // 2
        out[1].max = out[0].max + 1

    out = np.zeros(2, POINT)
    copy_records[1, 1, 0, POINT.itemsize](out)
    np.testing.assert_array_equal(out, np.array([(2**32 - 2, 5, (3, -1)), (2**31 - 1, 6, (0, 0))], POINT))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_debug_kernel_raises_on_division_by_zero_but_not_log_of_zero(dtype):
    @cuda.jit(debug=True, opt=False)
    def take_log_and_divide(out, x):
        out[0] = math.log(np.float32(x[0]))
        out[1] = x[1] // x[2]

    assert run_single_thread(take_log_and_divide, dtype([0, 6, 2]), size=2, dtype=np.float32) == [-np.inf, 3]
    with pytest.raises(ZeroDivisionError):
        run_single_thread(take_log_and_divide, dtype([0, 6, 0]), size=2, dtype=np.float32)


@pytest.mark.gpu
def test_debug_kernel_error_names_thread_and_block():
    @cuda.jit(debug=True, opt=False)
    def raise_in_one_thread():
        if cuda.grid(1) == 6:
            raise ValueError("six")

    with pytest.raises(ValueError, match=re.escape("tid=[0, 0, 2] ctaid=[0, 0, 1]: six")):
        raise_in_one_thread[2, 4]()


@pytest.mark.gpu
def test_forall_respects_launch_bounds_and_rejects_negative_count():
    @cuda.jit(launch_bounds=32)
    def store_ones(out):
        if cuda.grid(1) < out.size:
            out[cuda.grid(1)] = 1

    out = np.zeros(40)
    store_ones.forall(out.size)(out)
    assert out.all()
    with pytest.raises(ValueError, match="negative task count: -1"):
        store_ones.forall(-1)


@simulated_only
def test_print_formats_tuple_items_as_python_numbers(capsys):
    cuda.jit(lambda: print((1, 3.0)))[1, 1]()
    assert capsys.readouterr().out == "(1, 3.0)\n"
