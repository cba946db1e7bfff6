"""Imports PyTorch for the commands that need it."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from softwarp_harness.common.children import exit_on_interrupt


def import_torch(purpose: str) -> ModuleType:
    """Return the `torch` module. Raise RuntimeError, which names `purpose`, if it is not installed."""
    if not find_spec("torch"):
        raise RuntimeError(f"{purpose} needs PyTorch: install the `torch` extra")
    with exit_on_interrupt():
        return import_module("torch")
