"""Tests the cubin cache and the search for the CUDA compiler."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from cuda import pathfinder
from cuda.bindings import nvjitlink

import softwarp
from softwarp.ops.softmax import SOFTMAX
from softwarp.runtime import compiler, cubins
from softwarp.spec.operations import Features
from softwarp.spec.variants import Layout, Variant
from softwarp.system import toolkit
from support import run_python

CALL = """
import sys, softwarp
print(softwarp.softmax([0.0, 0.0]).tolist(), [name for name in ("numba", "greenlet") if name in sys.modules])
"""
COMPILED, CACHED = "[0.5, 0.5] ['numba']\n", "[0.5, 0.5] []\n"


@pytest.mark.needs_gpu
def test_cache_survives_concurrent_writers_and_corrupt_entries(tmp_path):
    def run_softmax(_=None):
        process = run_python(CALL, SOFTWARP_CACHE_DIR=tmp_path)
        return process.stdout + process.stderr

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(run_softmax, range(2))) <= {COMPILED, CACHED}
    assert run_softmax() == CACHED
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    assert [run_softmax(), run_softmax()] == [COMPILED, CACHED]


@pytest.mark.needs_gpu
def test_softmax_compiles_when_cache_directory_is_unwritable(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert run_python(CALL, SOFTWARP_CACHE_DIR=tmp_path / "file" / "cache").stdout == COMPILED


@pytest.mark.needs_gpu
def test_missing_compiler_error_names_the_extra(tmp_path):
    hide_compiler = """
from cuda import pathfinder
import softwarp.system.driver
softwarp.system.driver.get_gpu(0)
def raise_not_found(name): raise pathfinder.DynamicLibNotFoundError(name)
pathfinder.load_nvidia_dynamic_lib = raise_not_found
"""
    assert "install softwarp with its cu1" in run_python(hide_compiler + CALL, SOFTWARP_CACHE_DIR=tmp_path).stderr


def test_get_cubin_recompiles_for_new_variant_target_or_compiler(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("SOFTWARP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_cubin", lambda *request: compiled.append(request) or b"cubin")
    variant = Variant(SOFTMAX, Features(), "float32", Layout("shared_tile", 128, 1, 1, 2))
    for _ in range(2):
        assert cubins.get_cubin(variant, (), (9, 0)) == b"cubin"
    assert len(compiled) == 1
    cubins.get_cubin(variant._replace(features=Features(compile_flags=("causal",))), (), (9, 0))
    cubins.get_cubin(variant, (), (8, 0))
    monkeypatch.setattr(toolkit, "get_compiler_fingerprint", toolkit.get_compiler_fingerprint.__wrapped__)
    monkeypatch.setattr(toolkit.metadata, "distributions", lambda name: [mock.Mock(version="99")])
    cubins.get_cubin(variant, (), (9, 0))
    assert len(compiled) == 4


def test_get_cubin_compiles_without_home_directory(monkeypatch):
    monkeypatch.setattr(cubins, "get_cache_directory", mock.Mock(side_effect=RuntimeError("no home directory")))
    monkeypatch.setattr(compiler, "compile_cubin", lambda *request: b"cubin")
    assert cubins.get_cubin(mock.Mock(), (), (9, 0)) == b"cubin"
    with pytest.raises(RuntimeError, match="no home directory"):
        cubins.get_cubin(mock.Mock(), (), (9, 0), require_cached=True)


@pytest.mark.parametrize(
    ("source_file", "is_kernel_source"),
    [
        ("device/ops/softmax.py", True),
        ("device/ops/new_operation.py", True),
        ("device/lowering/calls.py", True),
        ("ops/new_operation.py", True),
        ("spec/variants.py", True),
        ("runtime/compiler.py", True),
        ("runtime/dispatch.py", False),
    ],
)
def test_source_digest_changes_only_with_kernel_sources(source_file, is_kernel_source, tmp_path, monkeypatch):
    original_digest = cubins.compute_source_digest()
    package = shutil.copytree(Path(softwarp.__file__).parent, tmp_path / "softwarp")
    monkeypatch.setattr(cubins, "_PACKAGE_DIRECTORY", package)
    assert cubins.compute_source_digest.__wrapped__() == original_digest
    with (package / source_file).open("a") as file:
        file.write("EDITED = True\n")
    assert (cubins.compute_source_digest.__wrapped__() != original_digest) == is_kernel_source


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Return a fake toolkit that only a wrapper script on the PATH refers to, on a host without CUDA wheels."""
    root = tmp_path / "cuda"
    programs = {
        root / "bin/nvcc": "exit 1",
        tmp_path / "path/nvcc": f'exec {root}/bin/nvcc "$@"',
    }
    for path in (*programs, root / "nvvm/lib64/libnvvm.so.4", root / "lib64/libnvJitLink.so.13"):
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{programs.get(path)}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "path"), prepend=os.pathsep)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(toolkit, "_list_installed_versions", lambda *names: [])
    return root


def list_loaded_files(monkeypatch):
    """Return the libraries that are preloaded if pathfinder finds only NVRTC, followed by Numba's toolkit root."""
    loaded = []

    def load_library(library):
        if library != "nvrtc" and not any(f"lib{library}.so" in path for path in loaded):
            raise pathfinder.DynamicLibNotFoundError(library)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load_library)
    monkeypatch.setattr(toolkit, "ctypes", mock.Mock(CDLL=loaded.append))
    monkeypatch.setattr(toolkit, "_configure_numba_libdevice", lambda root: loaded.append(str(root)))
    toolkit.load_compiler_libraries.__wrapped__()
    return loaded


def test_load_compiler_libraries_uses_toolkit_of_nvcc_on_path(root, monkeypatch):
    assert list_loaded_files(monkeypatch) == [
        f"{root}/nvvm/lib64/libnvvm.so.4",
        f"{root}/lib64/libnvJitLink.so.13",
        str(root),
    ]


def test_load_compiler_libraries_follows_symlink_to_nvcc(root, monkeypatch):
    nvcc = root.parent / "path/nvcc"
    nvcc.unlink()
    nvcc.symlink_to(root / "bin/nvcc")
    assert list_loaded_files(monkeypatch)[-1] == str(root)


def test_load_compiler_libraries_prefers_cuda_home_to_path(root, monkeypatch):
    cuda_home = root.rename(root.with_name("cuda_home"))
    monkeypatch.setenv("CUDA_HOME", str(cuda_home))
    assert list_loaded_files(monkeypatch)[-1] == str(cuda_home)


def test_load_compiler_libraries_names_missing_library(root, monkeypatch):
    (root / "lib64/libnvJitLink.so.13").unlink()
    with pytest.raises(RuntimeError, match="needs CUDA's nvJitLink: install softwarp with"):
        list_loaded_files(monkeypatch)


def test_compiler_fingerprint_detects_toolkit_upgrade_without_subprocess(root, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    fingerprint = toolkit.get_compiler_fingerprint.__wrapped__()
    (root / "nvvm/lib64/libnvvm.so.4").write_text("a later and longer release")
    assert toolkit.get_compiler_fingerprint.__wrapped__() != fingerprint


def test_compiler_fingerprint_ignores_toolkit_when_wheels_are_installed(root, monkeypatch):
    monkeypatch.setattr(toolkit, "_list_installed_versions", lambda *names: list(names))
    fingerprint = toolkit.get_compiler_fingerprint.__wrapped__()
    monkeypatch.setenv("PATH", "")
    assert toolkit.get_compiler_fingerprint.__wrapped__() == fingerprint


def test_compile_cubin_suggests_nvvm_version_when_ptx_is_too_new(monkeypatch):
    pytest.importorskip("cupy", reason="the extra that brings CuPy also brings the compiler")
    monkeypatch.setattr(compiler, "compile_ptx", lambda *request: ".version 99.0\n.target sm_90\n.address_size 64\n")
    with pytest.raises(RuntimeError, match="newer than its nvJitLink") as error_info:
        compiler.compile_cubin(mock.Mock(layout=Layout("shared_tile", 128, 1, 1, 2)), (), (9, 0))
    assert "=={}.{}.*'".format(*nvjitlink.version()) in str(error_info.value)
