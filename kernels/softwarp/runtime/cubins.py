"""Caches compiled kernels on disk."""

import hashlib
import os
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from softwarp.runtime import compiler
from softwarp.spec.arguments import Placeholder, map_leaves
from softwarp.spec.hardware import Target
from softwarp.spec.settings import get_cache_directory
from softwarp.spec.variants import Variant
from softwarp.system import toolkit

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_SOURCE_PATTERNS = "device/**/*.py", "ops/**/*.py", "spec/**/*.py", "runtime/compiler.py"
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_arg_types(argument: Any) -> Any:
    """Return a kernel argument with the structure and dtypes of `argument`, in which every value is zero."""
    return map_leaves(lambda leaf: np.dtype(leaf.dtype if isinstance(leaf, Placeholder) else "int64").type(0), argument)


def get_cubin(variant: Variant, arg_types: Any, target: Target, require_cached: bool = False) -> bytes:
    """Return a kernel's cubin from the disk cache, or compile it and add it to the cache.

    Parameters
    ----------
    variant : Variant
        The kernel to compile.
    arg_types : tuple
        The result of `get_arg_types` for the kernel's argument.
    target : tuple of int
        The compute capability of the GPU.
    require_cached : bool
        Whether to raise an error if the cache entry cannot be written.
    """
    key = repr((compute_source_digest(), toolkit.get_compiler_fingerprint(), variant, arg_types, target))
    try:
        path = get_cache_directory() / f"{variant.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    except RuntimeError:  # the user has no home directory, as in some containers
        if require_cached:
            raise
        return compiler.compile_cubin(variant, arg_types, target)
    # An entry starts with the digest of its cubin, so a corrupt entry is compiled again.
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]

    from boltons.fileutils import atomic_save

    cubin = compiler.compile_cubin(variant, arg_types, target)
    with nullcontext() if require_cached else suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may write one entry at the same time, so the temporary name is unique.
        with atomic_save(str(path), part_file=f"{os.urandom(16).hex()}.part") as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
    return cubin


@cache
def compute_source_digest() -> str:
    """Return a digest of all source files that kernels are compiled from. It does not import them, or Numba."""
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
    # An editor's lock file may be a dangling symbolic link.
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()
