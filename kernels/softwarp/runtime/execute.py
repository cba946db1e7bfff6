"""Separates the arrays of every call from its options, and selects the device or the host path."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from numbers import Real
from operator import itemgetter
from sys import modules
from typing import Any

import numpy as np

from softwarp.runtime.array_adapters import ArrayAdapter, find_adapter
from softwarp.runtime.dispatch import execute_across_streams, execute_on_device, order_with_streams
from softwarp.runtime.dlpack import get_interface_stream, is_foreign_array, view_as_cupy
from softwarp.runtime.guards import disable_dynamo, is_dynamo_active
from softwarp.runtime.host import convert_to_numpy, execute_on_host
from softwarp.runtime.transfers import upload_to_library
from softwarp.spec.operations import Input, Operation, Role
from softwarp.spec.settings import Settings, resolve_settings

_CACHEABLE_TYPES = {type(None), bool, int, float, str}  # immutable, and equal values of one type are equivalent
_MAX_CACHED_SETTINGS = 256


class _Binding:
    """Holds the properties of a call that depend only on the names and the types of its arguments."""

    def __init__(self, operation: Operation, arguments: dict[str, Any]) -> None:
        declared_options = {option.name for option in operation.options}

        def is_array(name: str, value: Any) -> bool:
            return value is not None and not (name in declared_options and isinstance(value, Real | str))

        self.operation = operation
        self.argument_types = tuple((name, type(value)) for name, value in arguments.items())
        self.array_names = tuple(name for name in operation.arrays if is_array(name, arguments.get(name)))
        for declared_input in operation.inputs:
            if not declared_input.optional and declared_input.name not in self.array_names:
                raise TypeError(f"{declared_input.name} must be an array, not None")
        non_option_names = {*self.array_names, *(operation.arrays.keys() - declared_options)}
        self.option_names = [name for name in arguments if name not in non_option_names]
        self.is_cacheable = all(type(arguments[name]) in _CACHEABLE_TYPES for name in self.option_names)
        # The key is constant if there are no options, or if they are not cached.
        self.get_settings_key = itemgetter(*self.option_names) if self.option_names and self.is_cacheable else len
        self.cached_settings: dict[Hashable, Settings] = {}
        adapters = {find_adapter(arguments[name]) for name in self.array_names}
        self.adapter = adapters.pop() if len(adapters) == 1 else None
        self.executor = _select_executor(self.adapter)
        self.is_numpy = all(type(arguments[name]) is np.ndarray for name in self.array_names)

    def resolve_settings(self, arguments: dict[str, Any]) -> Settings:
        """Validate the options among `arguments`, and cache the result if they are immutable."""
        settings = resolve_settings(self.operation, {name: arguments[name] for name in self.option_names})
        if self.is_cacheable:
            if len(self.cached_settings) >= _MAX_CACHED_SETTINGS:  # a numeric option changes with every call
                self.cached_settings.clear()
            self.cached_settings[self.get_settings_key(arguments)] = settings
        return settings


_bindings: dict[Hashable, _Binding] = {}
_last_bindings: dict[Operation, _Binding] = {}


def _get_binding(operation: Operation, arguments: dict[str, Any]) -> _Binding:
    """Return the binding for `arguments`. Checking the operation's last binding is faster than building a key."""
    try:
        binding = _last_bindings[operation]
        for name, argument_type in binding.argument_types:
            if type(arguments[name]) is not argument_type:
                break
        else:
            if len(arguments) == len(binding.argument_types):
                return binding
    except KeyError:
        pass
    key = operation, *arguments, *map(type, arguments.values())
    binding = _bindings.get(key) or _bindings.setdefault(key, _Binding(operation, arguments))
    _last_bindings[operation] = binding
    return binding


def execute(operation: Operation, /, **arguments: Any) -> list[Any]:
    """Execute `operation` on the device, and in the array library, of its first input.

    Parameters
    ----------
    operation : Operation
        The declaration of the operation.
    **arguments
        Its arrays and options, by their declared names. An optional array may be None.

    Returns
    -------
    list
        The outputs that the arguments request, in their declared order.
    """
    if "torch._dynamo" in modules and is_dynamo_active():
        return disable_dynamo(execute)(operation, **arguments)
    if arguments.get("where") is True:  # a mask that excludes nothing needs no array
        arguments["where"] = None
        arguments["masked"] = True
    binding = _get_binding(operation, arguments)
    settings = binding.cached_settings.get(binding.get_settings_key(arguments)) or binding.resolve_settings(arguments)
    names = binding.array_names
    arrays = [arguments[name] for name in names]
    adapter = binding.adapter
    if adapter and (not adapter.is_on_gpu or all(map(adapter.is_on_gpu, arrays))):
        return binding.executor(settings, adapter, names, arrays)
    named_arrays = {name: arguments[name] for name in names}
    return execute_on_host(settings, named_arrays) if binding.is_numpy else _execute_mixed(settings, named_arrays)


def _select_executor(adapter: ArrayAdapter | None) -> Callable[..., list[Any]]:
    return execute_across_streams if adapter and adapter.has_array_streams else execute_on_device


def _execute_mixed(settings: Settings, arrays: dict[str, Any]) -> list[Any]:
    """Execute a call on arrays of any libraries.

    Auxiliary host inputs, such as labels and weights, are uploaded to the GPU of the first array. Any other mixture of
    libraries or devices raises TypeError.
    """
    if any(map(is_foreign_array, arrays.values())):
        return _execute_through_cupy(settings, arrays)
    first_name, first_array = next(iter(arrays.items()))
    adapter = _find_gpu_adapter(first_array)
    host_values = {}
    for name, array in arrays.items():
        if _find_gpu_adapter(array) is adapter:
            continue
        declared = settings.static_options.operation.arrays[name]
        if _find_gpu_adapter(array) or not isinstance(declared, Input) or declared.role is Role.LIKE_FIRST_INPUT:
            raise TypeError(
                f"{name} must be {_describe_location(first_array)} as {first_name} is, "
                f"but it is {_describe_location(array)}"
            )
        host_values[name] = convert_to_numpy(name, array)
    if adapter is None:
        return execute_on_host(settings, arrays)
    arrays |= {name: upload_to_library(name, values, adapter, first_array) for name, values in host_values.items()}
    return _select_executor(adapter)(settings, adapter, tuple(arrays), list(arrays.values()), host_values)


def _execute_through_cupy(settings: Settings, arrays: dict[str, Any]) -> list[Any]:
    """Execute a call on CuPy views of its foreign arrays. An output that the caller passed is returned unconverted."""
    output_names = settings.static_options.operation.output_names
    foreign_arrays = {name: array for name, array in arrays.items() if is_foreign_array(array)}
    views = arrays | {name: view_as_cupy(name, array, name in output_names) for name, array in foreign_arrays.items()}
    originals = {id(views[name]): array for name, array in foreign_arrays.items()}
    streams = list(filter(None, map(get_interface_stream, foreign_arrays.values())))
    first_view = next(iter(views.values()))
    adapter = _find_gpu_adapter(first_view)
    with order_with_streams(adapter, first_view, streams) if adapter and streams else nullcontext():
        results = _execute_mixed(settings, dict(views))
    return [originals.get(id(result), result) for result in results]


def _find_gpu_adapter(array: Any) -> ArrayAdapter | None:
    """Return the adapter of `array`, or None if it has none or is on the host."""
    adapter = find_adapter(array)
    return adapter if adapter and (not adapter.is_on_gpu or adapter.is_on_gpu(array)) else None


def _describe_location(array: Any) -> str:
    return f"a {adapter.name} array on a GPU" if (adapter := _find_gpu_adapter(array)) else "on the host"
