"""Tests the emulator's matrix instructions against NumPy, with the fragment layouts of the PTX specification."""

import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from emulated import EMULATOR_MARKS, needs_mma_header
from softwarp_harness import emulator

pytestmark = [*EMULATOR_MARKS, pytest.mark.skipif(emulator.get_gpu().capability < (9, 0), reason="needs sm_90")]
cupy = pytest.importorskip("cupy")

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
GROUP, RANK = np.divmod(np.arange(32)[:, None], 4)  # the specification's groupID and threadID_in_group
# For each element size: the row and the column of a lane's element i, in A and in B.
A_COORDINATES = {
    1: lambda i: (GROUP + 8 * (i % 8 >= 4), 4 * RANK + i % 4 + 16 * (i >= 8)),
    2: lambda i: (GROUP + 8 * (i % 4 >= 2), 2 * RANK + i % 2 + 8 * (i >= 4)),
    4: lambda i: (GROUP + 8 * (i % 2), RANK + 4 * (i // 2)),
}
B_COORDINATES = {
    1: lambda i: (4 * RANK + i % 4 + 16 * (i >= 4), GROUP),
    2: lambda i: (2 * RANK + i % 2 + 8 * (i >= 2), GROUP),
    4: lambda i: (RANK + 4 * i, GROUP),
}
MMA_VARIANTS = [
    "m16n8k8.f16.f16.f16.f16",
    "m16n8k8.f32.f16.f16.f32",
    "m16n8k16.f16.f16.f16.f16",
    "m16n8k16.f32.f16.f16.f32",
    "m16n8k8.f32.bf16.bf16.f32",
    "m16n8k16.f32.bf16.bf16.f32",
    "m16n8k4.f32.tf32.tf32.f32",
    "m16n8k8.f32.tf32.tf32.f32",
    "m8n8k4.f64.f64.f64.f64",
    "m16n8k4.f64.f64.f64.f64",
    "m16n8k8.f64.f64.f64.f64",
    "m16n8k16.f64.f64.f64.f64",
    "m8n8k16.s32.s8.s8.s32",
    "m16n8k16.s32.u8.s8.s32",
    "m16n8k32.s32.s8.u8.s32",
    "m16n8k32.s32.u8.u8.s32.satfinite",
    "m16n8k32.f32.e4m3.e5m2.f32",
    "m16n8k32.f32.e5m2.e4m3.f32",
]
TILE_SHAPES = (16, 16, 16), (8, 32, 16), (32, 8, 16)
WMMA_VARIANTS = [
    *((shape, *types) for shape in TILE_SHAPES for types in (("f16", "f32"), ("f16", "f16"), ("bf16", "f32"))),
    *((shape, "s8", "s32") for shape in TILE_SHAPES),
    ((16, 16, 16), "u8", "s32"),
    ((16, 16, 8), "tf32", "f32"),
    ((8, 8, 4), "f64", "f64"),
]
CUDA_TYPES = {"f16": "half", "bf16": "__nv_bfloat16", "tf32": "float", "f32": "float", "f64": "double"}
CUDA_TYPES |= {"s8": "signed char", "u8": "unsigned char", "s32": "int"}
WMMA_HEADER = """#include <mma.h>
    #include <cuda_bf16.h>
    using namespace nvcuda::wmma;
    template <int M, int N, int K, class Factor, class Order, class T, class Sum>
    __device__ void multiply_add(T* a, T* b, Sum* c, layout_t order) {
        fragment<matrix_a, M, N, K, Factor, Order> x;
        fragment<matrix_b, M, N, K, Factor, Order> y;
        fragment<accumulator, M, N, K, Sum> z;
        load_matrix_sync(x, a, 48); load_matrix_sync(y, b, 48); load_matrix_sync(z, c, 48, order);
        mma_sync(z, x, y, z);
        store_matrix_sync(c, z, 48, order);
    }"""
# Each body may use `halves`, 256 shared 16-bit elements, and `a`, the address of row `t` of their 8 columns.
STATEMENTS = {
    "fill": "for (int i = t; i < 256; i += 32) halves[i] = i;",
    "sync": "__syncwarp();",
    "load": 'asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : WORDS : "r"(a));',
    "store": 'asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" : WORDS : "r"(a));',
    "mma": 'asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%0, %1}, {%2}, {%3, %3};"'
    " : WORDS);",
    "load_tile": 'asm volatile("wmma.load.c.sync.aligned.row.m16n16k16.shared.f16 {%0, %1, %2, %3}, [%4];"'
    ' : WORDS : "r"(tile));',
    "store_tile": 'asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f16 [%4], {%0, %1, %2, %3};"'
    ' : WORDS : "l"(pointer));',
    "output": "((uint4*)y)[t] = {w[0], w[1], w[2], w[3]};",
}
FAULTS = {
    "$fill $load": ("race", "a race on shared byte"),
    "$fill $sync $load $fill": ("race", "it was read by"),
    "$store y[t] = halves[t];": ("race", "it was written by"),
    "pointer = halves; $store_tile y[t] = halves[t];": ("race", "it was written by"),
    "$fill $sync a += 16; $load": ("bounds", "offset 512 is outside its shared array"),
    "a += 16; $store": ("bounds", "offset 512 is outside its shared array"),
    "$fill tile += 16; $load_tile": ("bounds", "outside its shared array"),
    "pointer = y + 8; $store_tile": ("bounds", "write at .* is outside every allocation"),
    "$fill $sync a = tile + 8; $load": ("alignment", "a misaligned 16-byte access"),
    "$fill tile += 8; $load_tile": ("alignment", "multiples of 16 bytes"),
    "$load $mma $output": ("uninitialised", "shared memory that is read before any write"),
    "$load_tile $store_tile": ("uninitialised", "stores in global memory is undefined"),
    "if (t == 9) return; $mma $output": ("barrier", "got the lane mask 0xfffffdff"),
    "if (t < 16) { $mma } else { $store } $output": ("barrier", "lane 16 executes another one"),
    "$fill tile += t / 16 * 16; $load_tile": ("barrier", "the same address and stride"),
}


def parse_variant(variant):
    """Return the dtypes of D, A, B and C, and their shapes."""
    m, n, k = map(int, re.findall(r"\d+", variant)[:3])
    return [np.dtype(DTYPES[name]) for name in variant.split(".")[1:5]], [(m, n), (m, k), (k, n), (m, n)]


def render_mma_kernel(index, variant):
    """Return a kernel whose arguments hold each lane's registers of D, A, B and C."""
    dtypes, shapes = parse_variant(variant)
    word, constraint = ("double", "d") if "f64" in variant else ("unsigned", "r")
    operands, vectors = [], []
    for name, dtype, shape in zip("dabc", dtypes, shapes, strict=True):
        count = np.prod(shape) * min(dtype.itemsize, 4) // 128
        vectors.append("{" + ",".join(f"%{len(operands) + offset}" for offset in range(count)) + "}")
        operands += [f'"+{constraint}"({name}[threadIdx.x * {count} + {offset}])' for offset in range(count)]
    instruction = f"mma.sync.aligned.{variant.replace('.', '.row.col.', 1)} {','.join(vectors)};"
    return f"""extern "C" __global__ void mma{index}({word}* d, {word}* a, {word}* b, {word}* c) {{
        asm volatile("{instruction}" : {",".join(operands)});
    }}"""


@cache
def compile_mma_kernels():
    return cupy.RawModule(code="\n".join(render_mma_kernel(*item) for item in enumerate(MMA_VARIANTS)))


def upload_bytes(array):
    return cupy.asarray(np.ascontiguousarray(array).view(np.uint8))


def run_mma(variant, a, b, c):
    dtypes, _ = parse_variant(variant)
    element_bytes = min(a.itemsize, 4)
    indices = np.arange(c.size // 32)
    accumulator_coordinates = GROUP + 8 * (indices >= 2), 2 * RANK + indices % 2
    fragments = [
        np.zeros((32, indices.size), dtypes[0]),
        a[A_COORDINATES[element_bytes](np.arange(a.size // 32))],
        b[B_COORDINATES[element_bytes](np.arange(b.size // 32))],
        c[accumulator_coordinates],
    ]
    arguments = tuple(map(upload_bytes, fragments))
    compile_mma_kernels().get_function(f"mma{MMA_VARIANTS.index(variant)}")((1,), (32,), arguments)
    result = np.empty(c.shape, dtypes[0])
    result[accumulator_coordinates] = arguments[0].get().view(dtypes[0])
    return result


def draw_matrix(rng, shape, dtype):
    """Return values whose products and sums are exact in float64."""
    integers = rng.integers(-128, 128, shape)
    return (integers if np.dtype(dtype).kind in "iu" else integers / 32).astype(dtype)


def multiply_add(a, b, c):
    return a.astype(np.float64) @ b.astype(np.float64) + c.astype(np.float64)


@pytest.mark.parametrize("variant", MMA_VARIANTS)
def test_mma_matches_numpy_and_counts_its_multiply_adds(variant):
    rng = np.random.default_rng(0)
    dtypes, shapes = parse_variant(variant)
    _, a, b, c = (draw_matrix(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    with emulator.recording() as launches:
        result = run_mma(variant, a, b, c)
    np.testing.assert_array_equal(result, multiply_add(a, b, c).astype(dtypes[0]))
    assert launches[-1].tensor_multiply_adds == a.size * b.shape[1]


@pytest.mark.parametrize(
    "variant", ["m16n8k16.f32.f16.f16.f32", "m16n8k32.f32.e4m3.e5m2.f32", "m16n8k32.f32.e5m2.e4m3.f32"]
)
def test_mma_decodes_subnormal_and_non_finite_factors(variant):
    dtypes, shapes = parse_variant(variant)
    a = np.zeros(shapes[1], dtypes[1])
    limits = ml_dtypes.finfo(dtypes[1])
    a[:5, 0] = np.array([limits.smallest_subnormal, limits.min, np.nan, np.inf, -np.inf]).astype(a.dtype)
    result = run_mma(variant, a, np.ones(shapes[2], dtypes[2]), np.zeros(shapes[3], np.float32))
    np.testing.assert_array_equal(result[:, 0], a[:, 0].astype(np.float32))


def test_mma_ignores_the_low_bits_of_a_tf32_factor():
    a = np.full((16, 4), 1 + 2**-9 - 2**-20, np.float32)
    result = run_mma("m16n8k4.f32.tf32.tf32.f32", a, np.ones((4, 8), np.float32), np.zeros((16, 8), np.float32))
    assert (result == 4 * (1 + 2**-10)).all()


@pytest.mark.parametrize(
    ("variant", "expected"), [("m16n8k32.s32.s8.u8.s32", 31 - 2**31), ("m16n8k32.s32.u8.u8.s32.satfinite", 2**31 - 1)]
)
def test_mma_wraps_or_saturates_an_integer_overflow(variant, expected):
    c = np.full((16, 8), 2**31 - 1, np.int32)
    assert (run_mma(variant, np.ones((16, 32), np.uint8), np.ones((32, 8), np.uint8), c) == expected).all()


@cache
def compile_wmma_kernels():
    kernels = []
    for index, (shape, factor, accumulator) in enumerate(WMMA_VARIANTS):
        element = CUDA_TYPES[factor]
        arguments = ", ".join([*map(str, shape), "precision::tf32" if factor == "tf32" else element])
        kernels += [
            f"""extern "C" __global__ void {order}{index}({element}* a, {element}* b, {CUDA_TYPES[accumulator]}* c) {{
                multiply_add<{arguments}, {order}>(a, b, c, mem_{order});
            }}"""
            for order in ("row_major", "col_major")
        ]
    return cupy.RawModule(code="\n".join([WMMA_HEADER, *kernels]))


@needs_mma_header
@pytest.mark.parametrize("order", ["row_major", "col_major"])
@pytest.mark.parametrize("variant", WMMA_VARIANTS, ids=str)
def test_wmma_matches_numpy_and_accesses_only_its_tiles(variant, order):
    (m, n, k), factor, accumulator = variant
    rng = np.random.default_rng(0)
    a, b, c = (draw_matrix(rng, (48, 48), DTYPES[name]) for name in (factor, factor, accumulator))
    transpose = np.transpose if order == "col_major" else np.asarray
    arguments = tuple(upload_bytes(transpose(matrix)) for matrix in (a, b, c))
    with emulator.recording() as launches:
        compile_wmma_kernels().get_function(f"{order}{WMMA_VARIANTS.index(variant)}")((1,), (32,), arguments)
    c[:m, :n] = multiply_add(a[:m, :k], b[:k, :n], c[:m, :n])
    np.testing.assert_array_equal(transpose(arguments[2].get().view(c.dtype)), c)
    assert launches[0].bytes_written == m * n * c.itemsize
    assert launches[0].bytes_read == (m + n) * k * a.itemsize + m * n * c.itemsize


def render_warp_kernel(name, body):
    statements = re.sub(r"\$(\w+)", lambda match: STATEMENTS[match[1]], body)
    return f"""extern "C" __global__ void {name}(unsigned short* y) {{
        __shared__ __align__(16) unsigned short halves[256];
        unsigned t = threadIdx.x, tile = __cvta_generic_to_shared(halves), a = tile + 16 * t, w[4] = {{t, t, t, t}};
        void* pointer = y;
        {statements.replace("WORDS", ", ".join(f'"+r"(w[{index}])' for index in range(4)))}
    }}"""


def run_warp(body, transposed=False):
    """Run `body` in one warp, and return the 256 elements of `y`. `$name` stands for one of `STATEMENTS`."""
    source = render_warp_kernel("kernel_under_test", body).replace(".x4", ".x4.trans" if transposed else ".x4")
    with emulator.exact_bounds():
        y = cupy.asarray(np.zeros(256, np.uint16))
    cupy.RawKernel(source, "kernel_under_test")((1,), (32,), (y,))
    return y.get()


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_distributes_each_row_over_four_lanes_without_bank_conflicts(transposed):
    with emulator.recording() as launches:
        registers = run_warp("$fill $sync $load $output", transposed).reshape(8, 4, 4, 2)  # group, rank, matrix, half
    matrices = np.arange(256).reshape(4, 8, 8)
    expected = matrices.swapaxes(1, 2) if transposed else matrices
    np.testing.assert_array_equal(registers.transpose(2, 0, 1, 3).reshape(4, 8, 8), expected)
    assert launches[0].shared_wavefronts == launches[0].ideal_shared_wavefronts == 8 + 4


def test_ldmatrix_counts_bank_conflicts_between_rows():
    with emulator.recording() as launches:
        run_warp("$fill $sync a = tile + t % 4 * 128; $load $output")
    assert launches[0].shared_wavefronts == 8 + 4 * 4


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix_inverts_ldmatrix(transposed):
    body = "$fill $sync $load $sync a ^= 256; $store $sync for (int i = t; i < 256; i += 32) y[i] = halves[i];"
    np.testing.assert_array_equal(run_warp(body, transposed), np.arange(256) ^ 128)


def test_movmatrix_matches_a_transposing_ldmatrix():
    transpose = 'for (auto& x : w) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));'
    expected = run_warp("$fill $sync $load $output", transposed=True)
    np.testing.assert_array_equal(run_warp(f"$fill $sync $load {transpose} $output"), expected)


def test_wmma_transfer_uses_the_default_stride_and_orders_earlier_accesses():
    np.testing.assert_array_equal(run_warp("$fill $load_tile $store_tile"), np.arange(256))


def test_mma_confines_an_undefined_factor_to_its_row():
    """Only row 8 of A, which lanes 0 to 3 hold in their second register, is undefined."""
    body = "for (int i = t; i < 256; i += 32) if (i / 8 != 8) halves[i] = 0; $sync $load $mma "
    assert not run_warp(body + "y[t] = w[0]; if (t >= 4) y[32 + t] = w[1];").any()
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        run_warp(body + "if (t == 3) y[t] = w[1];")
    assert emulator.last_fault().kind == "uninitialised"


@cache
def compile_faulty_kernels():
    return cupy.RawModule(
        code="\n".join(render_warp_kernel(f"fault{index}", body) for index, body in enumerate(FAULTS))
    )


@pytest.mark.parametrize("body", FAULTS)
def test_matrix_instruction_reports_a_fault(body):
    with emulator.exact_bounds():
        y = cupy.empty(256, np.uint16)
    with emulator.running(order="forward"), pytest.raises(cupy.cuda.driver.CUDADriverError):
        compile_faulty_kernels().get_function(f"fault{list(FAULTS).index(body)}")((1,), (32,), (y,))
    category, message = FAULTS[body]
    assert emulator.last_fault().kind == category
    assert re.search(message, emulator.last_fault())


@pytest.mark.parametrize(
    "instruction",
    [
        "mma.sync.aligned.m8n8k32.row.col.s32.s4.s4.s32 {%0, %1}, {%2}, {%3}, {%0, %1}",
        "mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {%0, %1, %2, %3}, {%0, %1}, {%2, %3}, {%0, %1, %2, %3}",
    ],
)
def test_unsupported_mma_variant_is_a_named_error(instruction):
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        run_warp(f'asm volatile("{instruction};" : WORDS); $output')
    assert f"{instruction.split()[0]} is not implemented" in emulator.last_fault()
