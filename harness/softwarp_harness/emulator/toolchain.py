"""Compiles the emulator's C++, and caches the results on disk."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.version import Version

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_VARIABLE = "SOFTWARP_EMULATOR_CACHE"
COMPILER = "g++"
_MIN_CUPY_VERSION = Version("14.3")  # older versions link their own CUDA runtime, which cannot be redirected
_CPU_FEATURE_PREFIXES = b"flags", b"Features"  # in /proc/cpuinfo, on x86 and on Arm

_COMMON_FLAGS = "-std=c++20 -shared -fPIC -w -fno-strict-aliasing"
# Fibers switch stacks with `_longjmp`, which source fortification and control-flow protection both forbid.
_DRIVER_FLAGS = "-O2 -U_FORTIFY_SOURCE -fcf-protection=none -Wl,-soname,libcuda.so.1,-Bsymbolic"
# Arithmetic must not be fused or reordered. Dominator optimisations are slow on long functions, and gain little here.
_KERNEL_FLAGS = "-O1 -fno-tree-dominator-opts -march=native -ffp-contract=off -fno-math-errno -fwrapv"


def get_unavailable_reason() -> str | None:
    """Return why the emulator cannot run on this host, or None if it can."""
    if sys.platform != "linux":
        return f"the emulator needs Linux, and sys.platform is {sys.platform!r}"
    if not shutil.which(COMPILER):
        return f"the emulator needs a C++ compiler: install {COMPILER}, version 12 or newer"
    header_directory = _find_cuda_headers()
    if not (importlib.util.find_spec("cupy") and header_directory):
        return "the emulator needs CUDA's compiler and CuPy: install softwarp with its cu13 or cu12 extra"
    return _find_version_conflict(header_directory)


def _find_version_conflict(header_directory: Path) -> str | None:
    """Describe any mismatch between CuPy, cuda.bindings and the headers that define the driver's structure layouts."""
    bindings_major = Version(metadata.version("cuda-bindings")).major
    header = (header_directory / "cuda.h").read_bytes()
    header_major = int(re.findall(rb"#define CUDA_VERSION (\d+)", header)[0]) // 1000
    if header_major != bindings_major:
        return (
            f"this environment mixes CUDA {header_major}'s libraries with cuda-bindings {bindings_major}: "
            f"run `pip uninstall cupy-cuda{bindings_major}x`, then install softwarp with its cu{header_major} extra"
        )
    for cupy in metadata.distributions(name=f"cupy-cuda{bindings_major}x"):
        if Version(cupy.version) < _MIN_CUPY_VERSION:
            return f"the emulator needs CuPy {_MIN_CUPY_VERSION} or newer, and the installed one is {cupy.version}"
    return None


def get_emulator_cache_directory() -> Path:
    """Return the directory of the compiled driver, the translated kernels and their PTX."""
    # An emulated process inherits the variable, so it does not import softwarp before the driver is loaded.
    if directory := os.environ.get(CACHE_VARIABLE):
        return Path(directory).expanduser().absolute()
    from softwarp.spec.settings import get_cache_directory

    return get_cache_directory().absolute() / "emulator"


def ensure_cached(filename: str, create_content: Callable[[], bytes]) -> Path:
    """Return the path of `filename` in the cache. If it is missing, one process creates it while the others wait."""
    path = get_emulator_cache_directory() / filename
    if path.exists():
        return path
    from boltons.fileutils import atomic_save
    from filelock import FileLock

    lock_path = path.with_suffix(".lock")
    with FileLock(lock_path):
        if not path.exists():
            with atomic_save(str(path), overwrite_part=True) as file:
                file.write(create_content())
    lock_path.unlink(missing_ok=True)
    return path


def compute_digest(*parts: bytes) -> str:
    """Return a 128-bit hexadecimal hash of the concatenated `parts`."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def build_driver_library() -> Path:
    """Return the path of the emulated libcuda.so.1, which includes the engine. Compile it if it is not cached."""
    header_directory = _find_cuda_headers()
    if not header_directory:
        raise RuntimeError(get_unavailable_reason())
    header = (header_directory / "cuda.h").read_bytes()
    digest = compute_digest(_read_sources("engine/*", "driver/*.*"), header, platform.machine().encode())
    # One translation unit lets the compiler inline calls between the files.
    paths = sorted(SOURCE_DIRECTORY.glob("*/*.cpp"))
    source = "".join(f'#include "{path.relative_to(SOURCE_DIRECTORY)}"\n' for path in paths)
    include_directories = [SOURCE_DIRECTORY, SOURCE_DIRECTORY / "driver", header_directory]
    return ensure_cached(f"libcuda-{digest}.so", lambda: _compile_library(source, _DRIVER_FLAGS, include_directories))


def build_kernel_library(cache_key: bytes, generate_source: Callable[[], str]) -> Path:
    """Return the path of the library for `cache_key`. Compile the C++ from `generate_source` if it is not cached."""
    return ensure_cached(
        f"{compute_digest(_read_translator_key(), cache_key)}.so",
        lambda: _compile_library(generate_source(), _KERNEL_FLAGS, [SOURCE_DIRECTORY / "engine"]),
    )


def _compile_library(source: str, flags: str, include_directories: list[Path]) -> bytes:
    command = [COMPILER, *_COMMON_FLAGS.split(), *flags.split(), *(f"-I{path}" for path in include_directories)]
    with tempfile.TemporaryDirectory() as build_directory:
        output_path = Path(build_directory, "library.so")
        command += ["-xc++", "-", "-o", str(output_path)]
        process = subprocess.run(
            command, input=source, capture_output=True, encoding="utf-8", errors="replace", check=False
        )
        if process.returncode:
            errors = [line for line in process.stderr.splitlines() if "error" in line] or [process.stderr]
            raise RuntimeError(f"{COMPILER}, which must be version 12 or newer, failed: {errors[0][:500]}")
        return output_path.read_bytes()


def _read_sources(*patterns: str) -> bytes:
    paths = (path for pattern in ("toolchain.py", *patterns) for path in sorted(SOURCE_DIRECTORY.glob(pattern)))
    return b"".join(path.read_bytes() for path in paths)


@cache
def _read_translator_key() -> bytes:
    """Return the translator's sources and the CPU's features, since hosts may share a cache of -march=native code."""
    cpu_info = Path("/proc/cpuinfo").read_bytes().splitlines()
    cpu_features = next(line for line in cpu_info if line.startswith(_CPU_FEATURE_PREFIXES))
    return (
        _read_sources("ptx/*.py", "cubins.py", "fatbins.py", "engine/kernel.h", "engine/instructions.h") + cpu_features
    )


def _find_cuda_headers() -> Path | None:
    from cuda import pathfinder

    directory = pathfinder.find_nvidia_header_directory("cudart")
    return Path(directory) if directory else None
