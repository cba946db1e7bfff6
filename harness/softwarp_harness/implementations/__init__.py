"""Defines the implementations that are validated and timed: softwarp, its peers and the user's functions."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from softwarp_harness.cases import OPERATIONS, Case, as_result_tuple
from softwarp_harness.implementations.interchange import to_library
from softwarp_harness.implementations.staging import bind_inputs
from softwarp_harness.references.accuracy import Array

SOFTWARP_NAME = "softwarp"


class Implementation(NamedTuple):
    """Provides the functions of some operations under one name."""

    name: str
    library: (
        str | None
    )  # of its arrays. None means the operation's default, or the first that a user's function accepts
    # Maps an operation's name to its function, or to None if it is unsupported. It may raise ImportError.
    get_function: Callable[[str], Any]
    max_emulated_rows: int | None = None
    is_user_function: bool = False
    variant: str = ""  # the values of its parameters, such as block=64


def _import_function(module_name: str, operation: str) -> Any:
    return getattr(import_module(f"{__name__}.{module_name}"), OPERATIONS[operation].variant_of or operation, None)


def _import_softwarp_function(operation: str) -> Any:
    return _import_function("softwarp_torch" if OPERATIONS[operation].library else "softwarp_api", operation)


SOFTWARP = Implementation(name=SOFTWARP_NAME, library=None, get_function=_import_softwarp_function)
PEERS = {
    name: Implementation(name=name, library=library, get_function=partial(_import_function, f"peers.{module_name}"))
    for name, library, module_name in (
        ("CuPy", "cupy", "cupy"),
        ("PyTorch", "torch", "pytorch"),
        ("PyTorch chunked", "torch", "chunked"),
        ("torch.compile", "torch", "compiled"),
        ("Liger", "torch", "liger"),
        ("quack", "torch", "quack"),
        ("CCE", "torch", "cut"),
        ("TRL", "torch", "trl"),
    )
}
# Liger launches a block of up to 1024 threads for each row, so more rows are slow and have the same cost per byte.
PEERS["Liger"] = PEERS["Liger"]._replace(max_emulated_rows=128)
COUNTED_PEERS = {"CuPy": "cupy", "Liger": "liger_kernel"}  # the peers that the emulator can run, and their packages


def run_softwarp(case: Case, *arrays: Array) -> Sequence[Array]:
    """Return softwarp's results for the operation of `case` on `arrays`."""
    if case.spec.library:
        arrays = tuple(to_library(array, case.spec.library) for array in arrays)
    return as_result_tuple(bind_inputs(SOFTWARP.get_function(case.operation), arrays)())
