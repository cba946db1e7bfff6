"""Loads a user's functions as implementations, one for each combination of their parameter values."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter
from itertools import product
from typing import Any

from softwarp import simulator
from softwarp.system import driver
from softwarp_harness.cases.loading import FunctionSource, get_function_name, load_function
from softwarp_harness.common.choices import match_choice
from softwarp_harness.implementations import Implementation
from softwarp_harness.implementations.arguments import get_parameters
from softwarp_harness.implementations.interchange import LIBRARIES
from softwarp_harness.implementations.staging import StagedFunction

type Params = Mapping[str, Sequence[Any]]  # the values to try, by keyword

_LIBRARY_ALIASES = {"pytorch": "torch", "triton": "torch"}
_ANNOTATIONS = {"torch": r"torch|\bTensor", "cupy": r"cupy|\bcp\.", "numba": r"DeviceNDArray", "numpy": r"numpy|\bnp\."}


def load_implementation(source: FunctionSource, arrays: str | None = None) -> Implementation:
    """Load `source` for arrays of the library `arrays`. Raise ValueError if it cannot be loaded or cannot run."""
    name = get_function_name(source)
    function = load_function(source)
    is_jit_kernel = hasattr(function, "__getitem__") and (hasattr(function, "py_func") or hasattr(function, "fn"))
    if is_jit_kernel or type(function).__name__ == "RawKernel":
        raise ValueError(f"{name} is a kernel: expected a Python function that launches it and returns the result")
    if not callable(function) and not isinstance(function, StagedFunction):
        raise ValueError(f"{name} must be a function: got {type(function).__name__}")
    library = match_choice("array library", arrays, LIBRARIES, _LIBRARY_ALIASES) if arrays else _infer_library(function)
    if library == "numba":
        simulator.enable()
    if library == "cupy" and driver.is_simulating():
        raise ValueError(f"{name} uses CuPy, which needs a GPU or the emulator, but the simulator is in use")
    return Implementation(name, library, partial(_load_with_keywords, source, {}), is_user_function=True)


def load_variants(
    sources: Sequence[FunctionSource], arrays: str | None = None, params: Params | None = None
) -> list[Implementation]:
    """Return an implementation for each of `sources` and each combination of the `params` that it takes."""
    params = params or {}
    unused_keywords = set(params)
    variants = []
    for source in dict.fromkeys(sources):
        base = load_implementation(source, arrays)
        keywords = [keyword for keyword in params if _takes_keyword(load_function(source), keyword)]
        unused_keywords -= set(keywords)
        for values in product(*(params[keyword] for keyword in keywords)):
            arguments = dict(zip(keywords, values, strict=True))
            label = ",".join(f"{keyword}={value}" for keyword, value in arguments.items())
            name = f"{base.name}[{label}]" if label else base.name
            get_function = partial(_load_with_keywords, source, arguments)
            variants.append(base._replace(name=name, get_function=get_function, variant=label))
    if unused_keywords:
        names = " or ".join(map(get_function_name, sources)) or "a function given by --with"
        raise ValueError(f"--param names {min(unused_keywords)!r}, which is not a keyword of {names}")
    return variants


def _load_with_keywords(source: FunctionSource, keywords: Mapping[str, Any], operation: str) -> Any:
    return partial(load_function(source), **keywords) if keywords else load_function(source)


def _infer_library(function: Any) -> str | None:
    """Return the array library in the annotation of the first parameter, if it names exactly one."""
    annotation = next((str(parameter.annotation) for parameter in get_parameters(function).values()), "")
    libraries = [library for library, pattern in _ANNOTATIONS.items() if re.search(pattern, annotation)]
    return libraries[0] if len(libraries) == 1 else None


def _takes_keyword(function: Any, keyword: str) -> bool:
    return any(
        parameter.kind is Parameter.VAR_KEYWORD or (name == keyword and parameter.kind is not Parameter.POSITIONAL_ONLY)
        for name, parameter in get_parameters(function).items()
    )
