"""Finds CUDA's compiler libraries: in wheels, in CUDA_HOME, or in the toolkit of the `nvcc` on the PATH."""

import ctypes
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from softwarp.spec.hardware import Target
from softwarp.system import driver

_NVVM_WHEELS = {12: "nvidia-cuda-nvcc-cu12", 13: "nvidia-nvvm"}
_LINKER_WHEELS = ("nvidia-nvjitlink-cu12", "nvidia-nvjitlink")
_LIBRARIES = ("nvvm", "nvJitLink", "nvrtc")  # Numba loads NVRTC whenever it searches for the others
_LIBRARY_DIRECTORIES = ("nvvm/lib64", "lib64", "lib")
_DEFAULT_ROOT = "/usr/local/cuda"


@cache
def get_compiler_fingerprint() -> tuple[str, ...]:
    """Return a value that changes when the compiler does. It loads no library and starts no process."""
    nvvm_wheels = _list_installed_versions(*_NVVM_WHEELS.values())
    linker_wheels = _list_installed_versions(*_LINKER_WHEELS)
    fingerprint = [*_list_installed_versions("numba", "numba-cuda", "llvmlite"), *nvvm_wheels, *linker_wheels]
    if not (nvvm_wheels and linker_wheels):
        for root in (
            *_list_toolkit_roots(),
            Path(os.environ.get("CONDA_PREFIX") or _DEFAULT_ROOT),
            Path(_DEFAULT_ROOT),
        ):
            for path in filter(None, (_find_library(library, [root]) for library in _LIBRARIES)):
                status = path.stat()
                # Container images truncate modification times to seconds.
                fingerprint.append(f"{path.resolve()} {status.st_size} {int(status.st_mtime)}")
    return tuple(fingerprint)


@cache
def load_compiler_libraries() -> None:
    """Load NVVM, nvJitLink and NVRTC. Numba and cuda.core then use the libraries that are already loaded."""
    from cuda import pathfinder

    roots = _list_toolkit_roots()
    uses_toolkit_nvvm = roots and not _list_installed_versions(*_NVVM_WHEELS.values())
    if uses_toolkit_nvvm:
        _preload_library("nvvm", roots[:1])  # before the dynamic loader finds another toolkit's
    for library in _LIBRARIES:
        try:
            try:
                pathfinder.load_nvidia_dynamic_lib(library)
            except pathfinder.DynamicLibNotFoundError:  # it does not search the toolkit of the nvcc on the PATH
                _preload_library(library, roots)
                pathfinder.load_nvidia_dynamic_lib(library)
        except pathfinder.DynamicLibNotFoundError:
            raise RuntimeError(
                f"compiling a kernel needs CUDA's {library}: {driver.format_install_advice()}, "
                "or put the `nvcc` of a complete CUDA toolkit on the PATH"
            ) from None
    if uses_toolkit_nvvm:
        _configure_numba_libdevice(roots[0])


def list_supported_targets() -> list[Target]:
    """Return the compute capabilities that NVRTC supports. NVVM and nvJitLink have no such query."""
    from cuda.bindings import nvrtc

    load_compiler_libraries()
    return [divmod(number, 10) for number in driver.check_result(nvrtc.nvrtcGetSupportedArchs())]


def check_target(target: Target) -> None:
    """Raise ValueError if the installed compiler does not support the compute capability `target`."""
    supported_targets = list_supported_targets()
    if target not in supported_targets:
        names = ", ".join("sm_{}{}".format(*other) for other in supported_targets if other >= driver.OLDEST_TARGET)
        raise ValueError("the installed CUDA compiler has no sm_{}{}: choose from {}".format(*target, names))


@contextmanager
def explain_version_mismatch() -> Iterator[None]:
    """Replace nvJitLink's error for the PTX of a newer NVVM by installation advice. PyTorch pins its own nvJitLink."""
    from cuda.bindings import nvjitlink

    try:
        yield
    except nvjitlink.nvJitLinkError as error:
        if "Unsupported .version" not in str(error):
            raise
        major, minor = nvjitlink.version()
        raise RuntimeError(
            f"CUDA's NVVM is newer than its nvJitLink, which is {major}.{minor}: "
            f"run `pip install '{_NVVM_WHEELS.get(major, 'nvidia-nvvm')}=={major}.{minor}.*'`"
        ) from error


def _list_installed_versions(*packages: str) -> list[str]:
    return [f"{name} {distribution.version}" for name in packages for distribution in metadata.distributions(name=name)]


def _list_toolkit_roots() -> list[Path]:
    """Return CUDA_HOME, CUDA_PATH and the toolkit of the `nvcc` on the PATH, which may be a link or a script."""
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        executables = [nvcc]
        with suppress(OSError), open(nvcc, "rb") as file:
            if file.read(2) == b"#!":
                executables = re.findall(r"/[^\s\"']*/nvcc\b", file.read().decode(errors="replace")) + executables
        nvcc_roots = (Path(executable).resolve().parent.parent for executable in executables)
        roots += [root for root in nvcc_roots if _find_library("nvvm", [root])]
    return roots


def _find_library(library: str, roots: list[Path]) -> Path | None:
    directories = (root / directory for root in roots for directory in _LIBRARY_DIRECTORIES)
    paths = (path for directory in directories for path in sorted(directory.glob(f"lib{library}.so*")))
    return next(filter(os.path.exists, paths), None)


def _preload_library(library: str, roots: list[Path]) -> None:
    if path := _find_library(library, roots):
        ctypes.CDLL(str(path))


def _configure_numba_libdevice(root: Path) -> None:
    """Make Numba use the libdevice under `root`. It searches once, and only in CUDA_HOME and /usr/local/cuda."""
    from numba.cuda.cuda_paths import get_cuda_paths, temporary_env_var

    with temporary_env_var("CUDA_HOME", str(root)):
        get_cuda_paths()
