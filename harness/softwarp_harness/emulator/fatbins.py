"""Extracts the PTX from a fatbin that nvcc compiled."""

import re
import subprocess
import tempfile
from pathlib import Path

from softwarp_harness.emulator.gpus import Gpu


def describe_ptx_flag(gpu: Gpu) -> str:
    """Return the advice for a module that has no PTX which `gpu` can run."""
    virtual_architecture = gpu.architecture.replace("sm", "compute")
    return (
        f"the emulator runs only PTX, so build it with `nvcc -ptx -arch={virtual_architecture}`, "
        f"or add `-gencode arch={virtual_architecture},code={virtual_architecture}` to `nvcc -fatbin`"
    )


def extract_ptx(fatbin: bytes, gpu: Gpu) -> bytes:
    """Return the PTX in `fatbin` for the newest architecture that `gpu` can run, or raise RuntimeError."""
    from cuda import pathfinder

    cuobjdump = pathfinder.find_nvidia_binary_utility("cuobjdump")
    if not cuobjdump:
        raise RuntimeError("reading a fatbin needs cuobjdump: pip install nvidia-cuda-cuobjdump")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "module.fatbin").write_bytes(fatbin)
        command = [cuobjdump, "--extract-ptx", "all", "module.fatbin"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        modules = [path.read_bytes() for path in sorted(Path(directory).glob("*.ptx"))]
    if process.returncode:
        raise RuntimeError(f"the fatbin cannot be read: {process.stderr.strip()}")
    ptx_by_target = {_read_target(ptx): ptx for ptx in modules}
    if compatible_targets := [target for target in ptx_by_target if _is_compatible(*target, gpu)]:
        return ptx_by_target[max(compatible_targets)]
    names = ", ".join(f"compute_{major}{minor}{suffix}" for (major, minor), suffix in ptx_by_target)
    content = f"PTX only for {names}" if names else "no PTX"
    raise RuntimeError(f"the fatbin has {content}: {describe_ptx_flag(gpu)}")


def _read_target(ptx: bytes) -> tuple[tuple[int, int], str]:
    number, suffix = re.findall(rb"\.target\s+sm_(\d+)([af]?)", ptx)[0]
    return divmod(int(number), 10), suffix.decode()


def _is_compatible(capability: tuple[int, int], suffix: str, gpu: Gpu) -> bool:
    """Return whether `gpu` runs the target. The suffix `a` restricts it to one GPU, and `f` to one major version."""
    matching_length = {"": 0, "f": 1, "a": 2}[suffix]
    return capability <= gpu.capability and capability[:matching_length] == gpu.capability[:matching_length]
