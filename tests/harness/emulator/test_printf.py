"""Tests printing from CUDA C and from Numba. test_triton.py tests `tl.device_print`."""

import numpy as np
import pytest

from emulated import EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")


def test_printf_formats_each_conversion_and_returns_the_argument_count(capfd):
    body = r"""if (t == 5) {
        char name[] = {'a', 'b', char('a' + x[2])};
        y[0] = printf("%d %5.2f %c %lld %hd|%-4u|%#x %e %s %.3s %*d%% %n\n",
                      -t, x[t] / 4, 'q', 1ll << 40, 65535, t, 255, x[100], "text", name, 3, 7);
        y[1] = printf("done\n");
    }"""
    assert run_kernel_body(body)[:2].tolist() == [12, 0]
    assert capfd.readouterr().out == "-5  1.25 q 1099511627776 -1|5   |0xff 1.000000e+02 text abc   7% %n\ndone\n"


def test_printf_counts_no_memory_traffic(capfd):
    with emulator.recording() as launches:
        run_kernel_body(r'printf("%d\n", t);')
    assert capfd.readouterr().out.split() == list(map(str, range(64)))
    assert launches[-1].bytes_read == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('if (t) s[t] = 1; __syncthreads(); printf("%f", s[63 - t]);', "an argument of printf is undefined"),
        ('if (t) s[t] = 0; __syncthreads(); if (s[63 - t] > 1) printf("?");', "a branch is undefined"),
        ('printf("%d %d %d", t);', "an argument of printf is undefined"),
        ('printf("%s", x + 128);', "outside every allocation"),
        ('printf("%s", y + 1); y[t] = t;', "a race on global memory"),
    ],
)
def test_printf_fails_on_an_invalid_argument(body, message):
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=message):
        run_kernel_body(body)


def test_numba_print_writes_to_standard_output(capfd):
    from numba import cuda

    import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

    @cuda.jit
    def print_element(x):
        print("100%", cuda.threadIdx.x, x[0], x[0] > 1)

    print_element[1, 1](cuda.to_device(np.float32([2.5])))
    assert capfd.readouterr().out == "100% 0 2.500000 True\n"
