"""Runs Triton's autotuned kernels in a chosen configuration, since a GPU's autotuner may select any of them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from softwarp_harness.common.patching import replace_attribute


@dataclass
class ForcedConfigs:
    config_count: int = 0  # the maximum over the launched kernels, after pruning
    descriptions: dict[str, str] = field(default_factory=dict)  # of the forced configuration, by kernel name

    def __str__(self) -> str:
        return "; ".join(f"{kernel_name} with {config}" for kernel_name, config in self.descriptions.items())


@contextmanager
def force_config(config_index: int) -> Iterator[ForcedConfigs]:
    """Make autotuned kernels use configuration `config_index`, modulo its number of configurations after pruning."""
    forced = ForcedConfigs()
    if "triton" not in sys.modules:
        yield forced
        return
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources, PTXASError

    run_autotuned = Autotuner.run

    def run_forced(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(autotuner.configs) > 1:
            autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
            configs = autotuner.prune_configs(kwargs)
            config = configs[config_index % len(configs)]
            forced.config_count = max(forced.config_count, len(configs))
            forced.descriptions[autotuner.base_fn.__name__] = _describe_config(config)
            # The autotuner also skips a configuration that raises one of these.
            with (
                suppress(OutOfResources, CompileTimeAssertionFailure, PTXASError),
                replace_attribute(autotuner, "configs", [config]),
            ):
                return run_autotuned(autotuner, *args, **kwargs)
            del forced.descriptions[autotuner.base_fn.__name__]
        return run_autotuned(autotuner, *args, **kwargs)

    with replace_attribute(Autotuner, "run", run_forced):
        yield forced


def _describe_config(config: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
