"""Tests that the emulator loads every module that holds PTX, and rejects the others with the nvcc flag to add."""

import subprocess

import numpy as np
import pytest
from cuda import pathfinder

from emulated import EMULATOR_MARKS
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

NVCC = pathfinder.find_nvidia_binary_utility("nvcc")
ARCH = emulator.get_gpu().architecture.removeprefix("sm_")
SOURCE = 'extern "C" __global__ void write_arch(int* y) {\n#ifdef __CUDA_ARCH__\n *y = __CUDA_ARCH__ / 10;\n#endif\n}'
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs the test-nvcc extra")


def build_module(directory, options):
    (directory / "kernel.cu").write_text(SOURCE)
    subprocess.run([NVCC, *options.split(), "kernel.cu", "-o", "module"], cwd=directory, check=True)
    return directory / "module"


def run_module(name="write_arch", **source):
    y = cupy.asarray(np.int32([0]))
    cupy.RawModule(**source).get_function(name)((1,), (1,), (y,))
    return int(y.get()[0])


def generate_ptx_for(*architectures):
    return " ".join(f"-gencode arch=compute_{arch},code=compute_{arch}" for arch in architectures)


@needs_nvcc
@pytest.mark.parametrize(
    ("options", "expected_arch"),
    [
        ("-ptx -arch=compute_75", 75),
        (f"-cubin -lineinfo -arch=sm_{ARCH}", ARCH),
        (f"-fatbin -arch=sm_{ARCH} --compress-mode=speed", ARCH),
        (f"-fatbin {generate_ptx_for(75, ARCH, 121)}", ARCH),
        (f"-fatbin {generate_ptx_for(75, '90a')}", 90 if ARCH == "90" else 75),
    ],
)
def test_raw_module_runs_the_newest_compatible_ptx_in_a_file(tmp_path, options, expected_arch):
    assert run_module(path=str(build_module(tmp_path, options))) == int(expected_arch)


@needs_nvcc
def test_raw_module_runs_code_from_the_nvcc_backend(tmp_path):
    assert run_module(code=f"{SOURCE}\n// {tmp_path} bypasses the cache", backend="nvcc") == int(ARCH)


@needs_nvcc
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"-cubin -arch=sm_{ARCH} -Dwrite_arch=never_compiled_by_cupy", "the cubin has machine code alone"),
        (f"-fatbin -gencode arch=compute_{ARCH},code=sm_{ARCH}", "the fatbin has no PTX"),
        (f"-fatbin {generate_ptx_for(121)}", "the fatbin has PTX only for compute_121"),
    ],
)
def test_raw_module_without_usable_ptx_fails_with_the_nvcc_flag(tmp_path, options, message):
    with pytest.raises(RuntimeError, match=f"{message}: .*`nvcc -ptx -arch=compute_{ARCH}`"):
        run_module(path=str(build_module(tmp_path, options)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no readable file"),
        (SOURCE.encode(), "not PTX, a cubin or a fatbin"),
        (b"\x7fELF" + b"\x01" * 100, "is truncated: it has 104 bytes"),
        (b"\x50\xed\x55\xba" + b"\x01" * 100, "the fatbin cannot be read"),
    ],
)
def test_raw_module_rejects_an_invalid_file(tmp_path, content, message):
    if content:
        (tmp_path / "module").write_bytes(content)
    with pytest.raises(RuntimeError, match=message):
        run_module(path=str(tmp_path / "module"))


def test_get_function_lists_the_kernels_if_the_name_is_mangled():
    with pytest.raises(RuntimeError, match="no kernel write_arch: its kernels are _Z10write_archPi"):
        run_module(code=SOURCE.removeprefix('extern "C"'))


def write_shared_array_ptx(path, arrays_by_kernel):
    """Write a module in which each kernel uses some of three shared arrays of 24 KiB."""
    from cuda.core import Program, ProgramOptions

    source = "__shared__ volatile int a[6144], b[6144], c[6144];"
    for name, arrays in arrays_by_kernel.items():
        statements = "".join(f"{array}[6143 - threadIdx.x] = 1; *y += {array}[6143];" for array in arrays)
        source += f'extern "C" __global__ void {name}(int* y) {{ {statements} }}'
    path.write_bytes(Program(source, "c++", ProgramOptions(arch="compute_75")).compile("ptx").code)
    return str(path)


def test_raw_module_loads_kernels_that_each_use_48_kib_of_common_shared_arrays(tmp_path):
    arrays_by_kernel = {"use": "ab", "use_1": "ac", "use_12": "bc"}  # each name is a prefix of the next
    path = write_shared_array_ptx(tmp_path / "module.ptx", arrays_by_kernel)
    assert [run_module(name, path=path) for name in arrays_by_kernel] == [2, 2, 2]


def test_raw_module_rejects_a_kernel_with_over_48_kib_of_shared_arrays(tmp_path):
    path = write_shared_array_ptx(tmp_path / "module.ptx", {"use_two": "ab", "use_three": "abc"})
    with pytest.raises(RuntimeError, match="'use_three' uses too much shared data"):
        run_module("use_two", path=path)
