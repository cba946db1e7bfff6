"""Tests Triton kernels on CPU tensors in the emulator."""

import pytest

from emulated import EMULATOR_MARKS
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
if not emulator.is_active():
    pytest.skip("needs the emulator", allow_module_level=True)
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
gdc_wait = tl.extra.cuda.gdc_wait


@triton.jit
def softmax(x, y, cols, scale, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < cols
    z = scale * tl.load(x + offsets, mask, -float("inf")).to(tl.float32)
    numerators = tl.exp(z - tl.max(z))
    tl.store(y + offsets, numerators / tl.sum(numerators), mask)


@triton.autotune([triton.Config({"REPEAT_COUNT": 3}), triton.Config({"REPEAT_COUNT": 1})], key=[])
@triton.jit
def transpose_tile(x, y, REPEAT_COUNT: tl.constexpr):
    offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    for _ in range(REPEAT_COUNT):
        tl.store(y + offsets, tl.trans(tl.load(x + offsets)))


def test_triton_softmax_matches_torch_and_counts_its_bytes():
    x = torch.randn(3, 1000).bfloat16()
    y = torch.empty(3, 1000)
    with emulator.recording() as launches:
        softmax[(3,)](x, y, 1000, 0.5, BLOCK=1024)
    torch.testing.assert_close(y, torch.softmax(0.5 * x.float(), 1))
    assert [(launch.kernel, launch.bytes_read, launch.bytes_written) for launch in launches] == [
        ("softmax", 6000, 12000)
    ]


def test_triton_overrun_reports_its_source_line():
    x = torch.randn(3, 1000).bfloat16()
    with pytest.raises(RuntimeError, match=r"softmax, block \d, thread \d+, at test_triton.py:\d+: .* outside every"):
        softmax[(4,)](x, torch.empty(4, 1000), 1000, 0.5, BLOCK=1024)


@triton.jit
def double_elements_in_place(x, step, offset):
    pointers = x + tl.program_id(0) * step + offset + tl.arange(0, 4)
    tl.store(pointers, 2 * tl.load(pointers))


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_triton_race_is_reported_between_programs_but_not_redundant_threads(order):
    x = torch.ones(8)
    with emulator.running(order=order, races=True):
        double_elements_in_place[(2,)](x, 4, 0)
        assert x.tolist() == [2] * 8
        with pytest.raises(RuntimeError, match="a race on global memory"):
            double_elements_in_place[(2,)](x, 3, 0)


@pytest.mark.parametrize("offset", [-1, 5])
def test_triton_launch_fails_one_element_outside_a_tensor(offset):
    with pytest.raises(RuntimeError, match="outside every allocation"):
        double_elements_in_place[(1,)](torch.ones(8), 4, offset)


def test_autotuner_selects_the_configuration_with_the_fewest_instructions():
    x = torch.randn(32, 32).half()
    y = torch.empty_like(x)
    transpose_tile[(1,)](x, y)
    assert torch.equal(y, x.T)
    assert transpose_tile.best_config.kwargs == {"REPEAT_COUNT": 1}


@triton.jit
def sin_kernel(x, y):
    tl.store(y + tl.arange(0, 4), tl.sin(tl.load(x + tl.arange(0, 4))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sin_of_large_argument_matches_torch(dtype):
    """The argument reduction of `sin` uses a local array, whose address has 32 bits in Triton."""
    x = torch.tensor([1, 2e5, -3e12, 1e30], dtype=dtype)
    y = torch.empty_like(x)
    sin_kernel[(1,)](x, y)
    torch.testing.assert_close(y, x.sin())


@triton.jit
def increment_kernel(x, y, CALLS_GDC_WAIT: tl.constexpr):
    if CALLS_GDC_WAIT:
        gdc_wait()
    tl.store(y + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)


@pytest.mark.skipif(emulator.get_gpu().capability < (9, 0), reason="needs sm_90")
def test_launch_pdl_races_without_gdc_wait():
    x, y, z = (torch.zeros(4) for _ in range(3))
    increment_kernel[(1,)](x, y, CALLS_GDC_WAIT=False)
    increment_kernel[(1,)](y, z, CALLS_GDC_WAIT=True, launch_pdl=True)
    assert z.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="a race with an earlier launch: it reads what increment_kernel wrote"):
        increment_kernel[(1,)](z, x, CALLS_GDC_WAIT=False, launch_pdl=True)


@triton.jit
def accumulate_rows(x, y):
    offsets = tl.arange(0, 1024)
    tl.atomic_add(y + offsets, tl.load(x + 1024 * tl.program_id(0) + offsets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_triton_atomic_add_of_1024_elements_matches_torch(dtype):
    x = (torch.arange(3072) % 61).reshape(3, 1024).to(dtype)
    y = torch.zeros(1024, dtype=dtype)
    accumulate_rows[(3,)](x, y)
    assert torch.equal(y, x.sum(0))


@triton.jit
def scale_and_convert(x, y, scale):
    offsets = tl.arange(0, 1024)
    tl.store(y + offsets, (tl.load(x + offsets).to(tl.float32) * scale).to(y.dtype.element_ty))


@pytest.mark.skipif(emulator.get_gpu().capability < (8, 9), reason="needs sm_89")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_triton_conversion_to_and_from_8_bit_floats_matches_torch(dtype):
    x = torch.linspace(-5, 5, 1024) ** 3
    quantised = torch.empty(1024, dtype=dtype)
    restored = torch.empty(1024)
    scale_and_convert[(1,)](x, quantised, 3.0)
    scale_and_convert[(1,)](quantised, restored, 0.5)
    assert torch.equal(restored, (3 * x).to(dtype).float() / 2)


@triton.jit
def print_elements(x):
    tl.device_print("value", tl.load(x + tl.arange(0, 128)))


def test_triton_device_print_writes_each_element(capfd):
    print_elements[(1,)](torch.arange(128) / 2)
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == [f"pid (0, 0, 0) idx ({index:3}) value: {index / 2:f}" for index in range(128)]


def test_device_queries_describe_the_emulated_gpu():
    gpu = emulator.get_gpu()
    device = triton.runtime.driver.active.get_active_torch_device()
    assert (
        triton.runtime.driver.active.utils.get_device_properties(device.index)["multiprocessor_count"] == gpu.sm_count
    )
    with torch.cuda.device(device):
        assert torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count == gpu.sm_count
        torch.cuda.synchronize()
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == (
        f"Emulated {gpu.name}",
        gpu.capability,
    )
    assert triton.runtime.driver.active.get_device_capability(0) == gpu.capability
    assert not triton.runtime.driver.active.get_device_interface().is_available()


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize("create", [lambda: torch.ones(1, device="cuda"), torch.cuda.Stream])
def test_cuda_tensor_or_stream_fails_with_advice(create):
    with pytest.raises(RuntimeError, match=r'replace "cuda" with .*get_active_torch_device'):
        create()


@pytest.mark.parametrize("name", ["do_bench", "do_bench_cudagraph"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "nan"), ({"quantiles": [0.5, 0.2, 0.8]}, "[nan, nan, nan]"), ({"return_mode": "all"}, "[nan]")],
)
def test_do_bench_makes_one_call_and_returns_nan(name, options, expected):
    x = torch.ones(4)
    assert (
        str(getattr(triton.testing, name)(lambda: double_elements_in_place[(1,)](x, 4, 0), rep=10, **options))
        == expected
    )
    assert x.tolist() == [2] * 4


@triton.jit
def dot_kernel(a, b, c, SIZE: tl.constexpr):
    """Multiply 64 x 128 by the transpose of SIZE x 128, in a loop that Triton pipelines with `cp.async`."""
    rows = tl.arange(0, 64)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    total = tl.zeros((64, SIZE), c.dtype.element_ty)
    for start in range(0, 128, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows * 128 + inner[None, :])
        total = tl.dot(left, tl.load(b + columns * 128 + inner[:, None]), total, out_dtype=total.dtype)
    tl.store(c + rows * SIZE + columns, total)


@pytest.mark.skipif(emulator.get_gpu().capability < (8, 9), reason="needs sm_89")
@pytest.mark.parametrize(
    ("factor_dtype", "result_dtype"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
        (torch.int8, torch.int32),
        (torch.float8_e4m3fn, torch.float32),
    ],
    ids=str,
)
def test_dot_matches_torch_on_tensor_cores(factor_dtype, result_dtype):
    a = torch.randint(-4, 5, (64, 128))
    b = torch.randint(-4, 5, (16, 128))
    c = torch.empty(64, 16, dtype=result_dtype)
    with emulator.recording() as launches:
        dot_kernel[(1,)](a.to(factor_dtype), b.to(factor_dtype), c, SIZE=16)
    assert torch.equal(c.long(), a @ b.T)
    assert launches[0].tensor_multiply_adds == 64 * 16 * 128


@pytest.mark.skipif(emulator.get_gpu().capability != (9, 0), reason="needs sm_90")
def test_dot_prints_one_notice_and_wgmma_is_a_named_error(monkeypatch, capsys):
    from softwarp_harness.emulator.triton_driver import _print_mma_notice

    _print_mma_notice.cache_clear()
    a = torch.ones(64, 128).half()
    for dtype in (torch.float16, torch.float32):
        dot_kernel[(1,)](a, a, torch.empty(64, 32, dtype=dtype), SIZE=32)
    assert capsys.readouterr().err.count("tl.dot is compiled to mma.sync, since wgmma is not implemented") == 1
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    with pytest.raises(RuntimeError, match=r"wgmma\S* is not implemented"):
        dot_kernel[(1,)](a, a, torch.empty(64, 64), SIZE=64)
