"""Compiles a kernel variant to PTX, and the PTX to a cubin."""

import re
from typing import Any

from softwarp.spec.hardware import Target
from softwarp.spec.variants import CacheHint, Variant
from softwarp.system import toolkit
from softwarp.system.interrupts import defer_interrupts

# The thread counts per SM that leave each thread 40, 48, 56, 64, 72, 80, 96 and 128 registers.
_OCCUPANCY_STEPS = 1536, 1280, 1152, 1024, 896, 768, 640, 512
_MAX_THREADS_PER_SM = {(7, 5): 1024} | dict.fromkeys([(8, 6), (8, 7), (8, 9), (11, 0), (12, 0), (12, 1)], 1536)


@defer_interrupts()
def compile_ptx(variant: Variant, arg_types: Any, target: Target) -> str:
    """Return the PTX of `variant` for the compute capability `target`."""
    toolkit.load_compiler_libraries()

    from softwarp.device.kernels import build_kernel
    from softwarp.device.lowering.compiling import compile_to_ptx

    layout = variant.layout
    ptx = compile_to_ptx(build_kernel(variant), arg_types, variant.name, target, layout.threads_per_block)
    ptx = _add_cache_hint(ptx, layout.cache_hint)
    if layout.cluster_size == 1:
        return ptx
    # A kernel that declares its cluster size needs no launch attribute.
    return ptx.replace(".maxntid", f".explicitcluster\n.reqnctapercluster {layout.cluster_size}, 1, 1\n.maxntid", 1)


def _add_cache_hint(ptx: str, hint: CacheHint) -> str:
    """Add `hint` to the vector accesses, which move the rows. Labels and states are scalars, and keep the default."""
    instruction, modifier = ("st", "cs") if hint == "st.cs" else ("ld", hint)
    return re.sub(rf"\b({instruction}\.global)(\.v[24]\.)", rf"\1.{modifier}\2", ptx) if hint else ptx


@defer_interrupts()
def compile_cubin(variant: Variant, arg_types: Any, gpu_target: Target) -> bytes:
    """Compile `variant` at the occupancy that its layout requests, or else at the highest one that does not spill.

    If the compiler does not support `gpu_target`, return the PTX of an older target, which the driver compiles.
    """
    target = max((older for older in toolkit.list_supported_targets() if older <= gpu_target), default=gpu_target)
    toolkit.check_target(target)
    ptx = compile_ptx(variant, arg_types, target)
    max_threads = min(variant.layout.threads_per_sm, _MAX_THREADS_PER_SM.get(target, 2048))
    thread_counts = max_threads, *(count for count in _OCCUPANCY_STEPS if count < max_threads)
    for blocks_per_sm in dict.fromkeys(max(count // variant.layout.threads_per_block, 1) for count in thread_counts):
        ptx = re.sub(r"\.minnctapersm \d+", f".minnctapersm {blocks_per_sm}", ptx)
        cubin, has_spills = _assemble_ptx(ptx, target)
        if not has_spills:
            break
    return cubin if target == gpu_target else ptx.encode() + b"\0"


def _assemble_ptx(ptx: str, target: Target) -> tuple[bytes, bool]:
    """Return the cubin of `ptx`, and whether it spills registers."""
    from cuda.core import Linker, LinkerOptions, ObjectCode  # needs nvJitLink, which `compile_ptx` has loaded

    options = LinkerOptions(arch="sm_{}{}".format(*target), ptxas_options="--warn-on-spills", no_cache=True)
    with toolkit.explain_version_mismatch():
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
        cubin = bytes(linker.link("cubin").code)
    return cubin, "spill" in linker.get_info_log() + linker.get_error_log()
