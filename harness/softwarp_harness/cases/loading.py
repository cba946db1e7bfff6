"""Loads a user's function, given as itself, as `file.py:name` or as `package.module:name`."""

import importlib.machinery
import importlib.util
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path, PurePath
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from softwarp import simulator
from softwarp.system import driver
from softwarp.system.interrupts import defer_interrupts
from softwarp_harness.common.processes import summarize_exception

_CUDA_SOURCE_SUFFIXES = ".cu", ".cuh"
_CUDA_MODULE_SUFFIXES = ".ptx", ".cubin", ".fatbin"


class PickledFunction(NamedTuple):
    """Serializes a function for another process. It is unpickled once there, so its kernels compile once."""

    name: str
    pickled: bytes


type FunctionSource = Callable[..., Any] | str | PickledFunction


def load_function(source: FunctionSource) -> Any:
    """Return the function that `source` specifies, or raise ValueError.

    Call this only in the process that runs the kernels, since importing a file may compile them.
    """
    with suppress(RuntimeError):  # Numba is already imported without the simulator, which only Numba kernels need
        simulator.enable()
    if not driver.is_simulating():
        _load_numba()
    if isinstance(source, str):
        return _import_function(source)
    return _unpickle_function(source) if isinstance(source, PickledFunction) else source


def get_function_name(source: FunctionSource) -> str:
    """Return the name of `source` without its directory, so that runs from different directories are comparable."""
    if isinstance(source, str):
        return PurePath(source.strip()).name
    if isinstance(source, PickledFunction):
        return source.name
    return getattr(getattr(source, "func", source), "__name__", type(source).__name__)


def serialize_function(source: FunctionSource) -> str | PickledFunction:
    """Return `source` in a form that another process can load, even if it is a lambda or a closure."""
    if isinstance(source, str | PickledFunction):
        return source
    try:
        _Pickler(pickled := io.BytesIO()).dump(source)
    except Exception as error:  # any object that the function refers to may raise
        raise ValueError(f"{get_function_name(source)} cannot be pickled: {summarize_exception(error)}") from error
    return PickledFunction(name=get_function_name(source), pickled=pickled.getvalue())


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # this preserves the file name, which Triton and error reports need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, np.ufunc):  # SciPy's ufuncs have no `__module__`, so pickle would look in `__main__`
            module = pickle.whichmodule(value, value.__name__)  # type: ignore[attr-defined]
            return resolve_name, (f"{module}:{value.__name__}",)
        if "triton" in sys.modules and isinstance(value, sys.modules["triton"].JITFunction):  # it holds a lock
            options = {name: getattr(value, name) for name in ("do_not_specialize", "do_not_specialize_on_alignment")}
            return partial(sys.modules["triton"].JITFunction, **options), (value.fn,)
        return super().reducer_override(value)


@cache
def _unpickle_function(function: PickledFunction) -> Any:
    try:
        return pickle.loads(function.pickled)
    except Exception as error:
        raise ValueError(f"{function.name} cannot be unpickled: {summarize_exception(error)}") from error


@defer_interrupts()
def _load_numba() -> None:
    import_module("softwarp.device.lowering")  # it lets Numba compile under NumPy 2.5


def reject_cuda_file(specifier: str) -> None:
    """Raise ValueError with a wrapper to copy if `specifier` names a CUDA file, which has no launch configuration."""
    file_name, _, name = specifier.strip().rpartition(":") if ":" in specifier else (specifier, "", "NAME")
    path = Path(file_name).expanduser()
    if path.suffix in _CUDA_SOURCE_SUFFIXES + _CUDA_MODULE_SUFFIXES and path.is_file():
        argument = f'code=open("{file_name}").read()' if path.suffix in _CUDA_SOURCE_SUFFIXES else f'path="{file_name}"'
        raise ValueError(
            f"{file_name} is CUDA code, so it needs a Python function that launches it. In wrapper.py, write "
            f'`kernel = cupy.RawModule({argument}).get_function("{name}")` and, with your own grid and arguments, '
            "`def run(x, out): kernel((len(x),), (128,), (x, out, cupy.int32(x.shape[1])))`, "
            'then pass wrapper.py:run. The kernel must be extern "C"'
        )


def _import_function(specifier: str) -> Any:
    reject_cuda_file(specifier)
    source, _, name = specifier.strip().rpartition(":")
    if not source or not name:
        raise ValueError(f"a function must be specified as FILE.py:NAME or package.module:NAME: got {specifier!r}")
    path = Path(source).expanduser()
    is_module = not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))
    if not is_module and not path.is_file():
        raise ValueError(f"there is no file {source}")
    try:
        module = _import_module(source) if is_module else _import_file(path.resolve())
    except (Exception, SystemExit) as error:
        raise ValueError(f"{source} could not be imported: {summarize_exception(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        hint = f": it has {', '.join(names)}" if names else ""
        raise ValueError(f"{source} has no function {name!r}{hint}") from None


def _import_module(name: str) -> ModuleType:
    _add_to_import_path(Path.cwd())  # as `python -m` does, and a console script does not
    return import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    _add_to_import_path(path.parent)
    name = path.stem
    while name in sys.modules:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses and Triton look for it there
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _add_to_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
