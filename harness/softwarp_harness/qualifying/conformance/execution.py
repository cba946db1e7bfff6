"""Runs the cases on the first GPU, real or emulated. It needs only the driver and nvJitLink."""

import numpy as np
from cuda.bindings import driver as cuda

from softwarp.system import driver, toolkit
from softwarp_harness.qualifying.conformance.cases import BLACKWELL, InstructionCase, get_cases
from softwarp_harness.qualifying.conformance.operands import THREAD_COUNT, generate_operands, get_bit_width

type Results = dict[str, np.ndarray]  # for each case's name, the result bits of each thread as uint64

_ROW_BYTES = 8 * THREAD_COUNT


def run_cases() -> Results:
    """Return the results of the cases that the GPU supports. Raise RuntimeError if one of them cannot run."""
    gpu = driver.get_gpu(0)
    target = gpu.hardware.target
    cases = [case for case in get_cases().values() if case.min_target <= target]
    if not cases:
        return {}
    toolkit.load_compiler_libraries()
    from cuda.core import Linker, LinkerOptions, ObjectCode

    header = ".version 8.6\n.target sm_100" if target >= BLACKWELL else ".version 8.1\n.target sm_90"
    ptx = "\n".join([header, ".address_size 64", *map(_render_kernel, range(len(cases)), cases)])
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch="sm_{}{}".format(*target)))
    with gpu.make_current():
        module = driver.check_result(cuda.cuModuleLoadData(bytes(linker.link("cubin").code)))
        return {case.name: _run_kernel(module, index, case) for index, case in enumerate(cases)}


def _render_kernel(index: int, case: InstructionCase) -> str:
    """Return a kernel whose buffer has a row of results, and then a row for each operand."""
    loads = "".join(
        f".reg .b{width} {register}; ld.global.b{width} {register}, [y+{row * _ROW_BYTES}];"
        for row, (register, width) in enumerate(zip("abc", map(get_bit_width, case.input_types), strict=False), start=1)
    )
    result_bits = f"b{get_bit_width(case.result_type)}"
    return f""".visible .entry case_{index}(.param .u64 buffer) {{
    .reg .b32 thread, s; .reg .b64 y; .reg .{result_bits} d; .shared .align 4 .b32 words[{THREAD_COUNT}];
    mov.u32 thread, %tid.x; ld.param.u64 y, [buffer]; mad.wide.u32 y, thread, 8, y;
    {"mov.u32 s, words; mad.lo.u32 s, thread, 4, s;" * ("[s]" in case.ptx)} {loads}
    {case.ptx}
    st.global.{result_bits} [y], d; ret;
}}"""


def _run_kernel(module: cuda.CUmodule, index: int, case: InstructionCase) -> np.ndarray:
    results = np.zeros(THREAD_COUNT, np.uint64)
    rows = np.vstack([results, generate_operands(case.input_types)])
    function = driver.check_result(cuda.cuModuleGetFunction(module, f"case_{index}".encode()))
    buffer = driver.check_result(cuda.cuMemAlloc(rows.nbytes))
    try:
        driver.check_result(cuda.cuMemcpyHtoD(buffer, rows.ctypes.data, rows.nbytes))
        driver.check_result(cuda.cuLaunchKernel(function, 1, 1, 1, THREAD_COUNT, 1, 1, 0, 0, ((buffer,), (None,)), 0))
        driver.check_result(cuda.cuMemcpyDtoH(results.ctypes.data, buffer, results.nbytes))
    except RuntimeError as error:
        raise RuntimeError(f"the kernel for {case.name} failed: {error}") from None
    finally:
        cuda.cuMemFree(buffer)
    return results
