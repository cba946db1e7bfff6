"""Checks a call's options, and separates those that select a plan from the runtime scalars."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import platformdirs

from softwarp.spec.operations import Operation
from softwarp.spec.options import Flag, Number, Option


@dataclass(frozen=True, eq=False)
class StaticOptions:
    """These options select a plan. Equal instances are interned, so they hash by identity."""

    operation: Operation
    fixed: Mapping[str, Any]
    compile_flags: tuple[str, ...]


class Settings(NamedTuple):
    static_options: StaticOptions
    numbers: tuple[float, ...]  # in the order of `get_number_names`


def get_number_names(operation: Operation) -> list[str]:
    """Return the names of the operation's runtime scalars, in the order of `Settings.numbers`."""
    return [*_group_options(operation).numbers, *operation.derived_numbers]


def resolve_settings(operation: Operation, option_values: Mapping[str, Any]) -> Settings:
    """Check `option_values` and fill in the defaults. This runs on every call whose scalars change."""
    declared, defaults, fixed_names, number_names, features = _group_options(operation)
    values = defaults.copy()
    for name, value in option_values.items():
        if name not in declared:
            raise TypeError(f"{operation.name} has no option {name}")
        if value is not values[name]:
            values[name] = declared[name].check_value(value)

    options = SimpleNamespace(**values)
    numbers = []
    for name in number_names:
        numbers.append(1.0 if values[name] is None else values[name])
    for derive in operation.derived_numbers.values():
        numbers.append(derive(options))
    compile_flags: tuple[str, ...] = ()
    for name, disabled_value in features:
        if values[name] != disabled_value:
            compile_flags += (name,)
    for name, predicate in operation.derived_flags.items():
        if predicate(options):
            compile_flags += (name,)
    return Settings(_intern_static_options(operation, compile_flags, *map(values.get, fixed_names)), tuple(numbers))


class _OptionGroups(NamedTuple):
    declared: dict[str, Option]
    defaults: dict[str, Any]
    fixed: list[str]
    numbers: list[str]
    features: list[tuple[str, Any]]  # (name, the value that disables it)


@cache
def _group_options(operation: Operation) -> _OptionGroups:
    options = operation.options
    return _OptionGroups(
        declared={option.name: option for option in options},
        defaults={option.name: option.default for option in options},
        fixed=[option.name for option in options if not isinstance(option, Number | Flag)],
        numbers=[option.name for option in options if isinstance(option, Number)],
        features=[
            (option.name, isinstance(option, Number) and option.default)
            for option in options
            if isinstance(option, Flag) or (isinstance(option, Number) and option.is_feature)
        ],
    )


@lru_cache(maxsize=4096)
def _intern_static_options(operation: Operation, compile_flags: tuple[str, ...], *fixed: Any) -> StaticOptions:
    names = _group_options(operation).fixed
    return StaticOptions(operation=operation, fixed=dict(zip(names, fixed, strict=True)), compile_flags=compile_flags)


def get_cache_directory() -> Path:
    """Return the directory for compiled kernels: SOFTWARP_CACHE_DIR, or else softwarp's user cache directory."""
    return Path(os.path.expanduser(os.environ.get("SOFTWARP_CACHE_DIR") or platformdirs.user_cache_dir("softwarp")))


def get_policy_directory() -> Path:
    """Return the directory for tuned policies: SOFTWARP_POLICY_DIR, or else softwarp's user configuration directory."""
    return Path(os.path.expanduser(os.environ.get("SOFTWARP_POLICY_DIR") or platformdirs.user_config_dir("softwarp")))
