"""Installs import hooks for the modules that an emulated process may import later."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

# These CuPy modules launch machine code. Without a stub, some would return wrong values and raise no error.
_PRECOMPILED_MODULES = {
    "cupy_backends.cuda.libs.cublas": "cuBLAS, which CuPy's matrix products use",
    "cupy_backends.cuda.libs.curand": "cupy.random (generate the numbers with NumPy)",
    "cupy.random._generator_api": "cupy.random (generate the numbers with NumPy)",
    "cupy_backends.cuda.libs.cusolver": "cuSOLVER, which cupy.linalg uses",
    "cupy_backends.cuda.libs.cusparse": "cuSPARSE",
    "cupy.cuda.cufft": "cuFFT",
    "cupy.cuda.thrust": "Thrust, which CuPy's sorting uses",
}


def disable_precompiled_modules() -> None:
    """Replace CuPy's modules of precompiled kernels with stubs that raise NotImplementedError."""

    def import_stubs() -> None:
        # CuPy searches for the native library of any module that is not imported yet.
        for name in _PRECOMPILED_MODULES:
            importlib.import_module(name)

    sys.meta_path.insert(0, _StubImporter())
    register_import_hook("cupy", import_stubs)


def register_import_hook(module_name: str, callback: Callable[[], None]) -> None:
    """Call `callback` after the module `module_name` has been imported."""
    sys.meta_path.insert(0, _PostImportFinder(module_name, callback))


class _StubImporter:
    """Finds and loads a stub for each of `_PRECOMPILED_MODULES`. Every function of a stub raises."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PRECOMPILED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which selects the default module creation."""

    def exec_module(self, module: ModuleType) -> None:
        description = _PRECOMPILED_MODULES[module.__name__]

        class UnsupportedCall:
            def __new__(cls, *arguments: object, **keywords: object) -> NoReturn:
                raise NotImplementedError(f"the emulator cannot run the precompiled kernels of {description}")

        def get_stub_attribute(name: str) -> type | int:
            if name.startswith("__"):
                raise AttributeError(name)
            return 0 if name.isupper() else UnsupportedCall  # CuPy reads constants before the call that takes them

        vars(module)["__getattr__"] = get_stub_attribute


class _PostImportFinder:
    """Wraps the loader of one module, so that a callback runs after the module has executed."""

    def __init__(self, module_name: str, callback: Callable[[], None]) -> None:
        self._module_name = module_name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_module_and_notify(module: ModuleType) -> None:
                exec_module(module)
                self._callback()

            spec.loader.exec_module = exec_module_and_notify  # type: ignore[method-assign]
        return spec
