"""Activates the emulator at interpreter startup. `softwarp emulate` puts this directory on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence


def _load_module(name: str, search_path: Sequence[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _customize_site() -> None:
    site_directory = os.path.dirname(__file__)
    # An environment without cuda.bindings, such as pip's build environment, cannot use a GPU.
    if os.environ.get("SOFTWARP_EMULATOR") and all(map(importlib.util.find_spec, ("cuda", "cuda.bindings"))):
        if not importlib.util.find_spec("softwarp_harness"):
            _load_module("softwarp_harness", [os.path.normpath(os.path.join(site_directory, "..", "..", ".."))])
        try:
            importlib.import_module("softwarp_harness.emulator.activation").activate_emulator()
        except Exception as error:  # Python would otherwise continue, and tests would pass without the emulator
            print(f"softwarp: the emulator did not start: {error}", file=sys.stderr, flush=True)
            os._exit(2)
    # Run any other sitecustomize module, which this one shadows.
    _load_module("sitecustomize", [directory for directory in sys.path if directory != site_directory])


_customize_site()
