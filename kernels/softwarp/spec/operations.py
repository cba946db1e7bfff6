"""These types declare an operation. Argument checks, plans, scratch sizes and PyTorch's schemas derive from them.

A feature is a compile-time property of a kernel: an option that is enabled, or an optional array that is passed.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

from softwarp.spec.options import Option
from softwarp.spec.states import THREAD_LOCAL, Field, get_state_fields

MAX_ENTRIES = 1024  # of one row; a block keeps them in shared memory


class Per(Enum):
    """An array has one value per element, column, row or other unit."""

    ELEMENT = "element"
    COLUMN = "column"
    ROW = "row"
    ENTRY = "entry"  # each item of a row's list of columns; the shape has the list's length on the reduced axis
    CLASS = "class"  # looked up by a row's label
    LOSS = "loss"  # each row or element if the reduction is "none", and otherwise the call
    CALL = "call"
    SEGMENT = "segment"  # partial states of rows that are sharded over GPUs, of shape (segments, fields, rows)


class Role(Enum):
    """The role of an input selects the checks of its shape and dtype."""

    VALUES = "values"
    LIKE_FIRST_INPUT = "like_first_input"  # it has the first input's shape, dtype and device
    BROADCAST = "broadcast"  # it broadcasts to the first input's shape
    LABELS = "labels"
    MASK = "mask"  # it is boolean, and broadcasts if it is per element


@dataclass(frozen=True)
class Input:
    """Declares an input array."""

    name: str
    per: Per = Per.ELEMENT
    _: KW_ONLY
    role: Role = Role.VALUES
    optional: bool = False
    padding: float = 0.0  # the value of an out-of-bounds or masked element
    transient: bool = False  # it is consumed when it is loaded, and holds no register during the reduction
    copy_of: tuple[str, str] | None = None  # (input, feature): only that feature reads it, by default from that input
    # If it has one of these dtypes, the arithmetic is float64. That is for a term of a sum or a difference, where
    # cancellation would magnify the rounding to float32. The rounding of a factor stays a relative error.
    promoted_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Output:
    """Declares an output. A per-element one has the first input's dtype; the others have its compute dtype."""

    name: str
    per: Per = Per.ELEMENT
    _: KW_ONLY
    only_with: str | None = None  # a feature; its own name means that the caller must supply the array
    dtype: str | None = None
    fragment_index: int = 0  # the fragment that holds its values
    masked_value: float = 0.0  # its value under a mask


class ExtraFragment(NamedTuple):
    """Reserves one more register per element if all features in `only_with` are enabled."""

    name: str
    only_with: tuple[str, ...] = ()
    unless: str = ""  # with this feature, they are free again before the reduction


class Features(NamedTuple):
    """Holds the flags and array dtypes that a kernel is compiled with."""

    compile_flags: tuple[str, ...] = ()
    dtypes: tuple[tuple[str, str], ...] = ()  # (name, dtype) of each array that is passed

    def is_enabled(self, name: str | None) -> bool:
        """Return whether `name` is an enabled flag or a passed array. None is always enabled."""
        return name is None or name in self.compile_flags or self.get_dtype(name) is not None

    def get_dtype(self, name: str) -> str | None:
        """Return the dtype of the array `name`, or None if it is not passed."""
        return dict(self.dtypes).get(name)


_OPERATIONS_BY_NAME: dict[str, "Operation"] = {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation:
    name: str
    module: str  # its `__name__`; the device code is in the file of the same name in `device/ops/`
    inputs: tuple[Input, ...]  # the first decides the shape, the arithmetic, the device and the stream
    outputs: tuple[Output, ...]
    options: tuple[Option, ...] = ()
    # The host evaluates these functions of the options, so that threads need not.
    derived_numbers: Mapping[str, Callable[[Any], float]] = field(default_factory=dict)
    derived_flags: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    extra_fragments: tuple[ExtraFragment, ...] = ()

    def __post_init__(self) -> None:
        _OPERATIONS_BY_NAME[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_operation, (self.module, self.name)

    @property
    def device_module(self) -> str:
        return self.module.replace(".ops.", ".device.ops.")

    @cached_property
    def arrays(self) -> dict[str, Input | Output]:
        arrays: list[Input | Output] = [*self.inputs, *self.outputs]
        return {array.name: array for array in arrays}

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs)

    @cached_property
    def fragment_inputs(self) -> tuple[Input, ...]:
        """Return the inputs that are loaded into registers, one value per element."""
        return tuple(declared for declared in self.inputs if declared.per in (Per.ELEMENT, Per.COLUMN))

    def count_live_fragments(self, features: Features) -> int:
        """Return how many floats per element a thread holds during the row's reduction."""
        inputs = sum(features.is_enabled(declared.name) and not declared.transient for declared in self.fragment_inputs)
        return inputs + sum(
            all(map(features.is_enabled, extra.only_with)) and not features.is_enabled(extra.unless)
            for extra in self.extra_fragments
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RowOperation(Operation):
    """A row operation reduces each row to a state, and computes its outputs from that state."""

    states: tuple[type, ...]  # a second one is for a reduction that needs the total of the first
    soft_target_operation: "RowOperation | None" = None  # replaces this one if the target has the first input's shape

    def get_live_states(self, features: Features) -> list[type]:
        return [state for state in self.states if get_live_fields(state, features)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ElementOperation(Operation):
    """Each output element depends only on the same element of each input."""

    column_operation: RowOperation | None = None  # the same operation by columns, which also sums each column

    @cached_property
    def fragment_inputs(self) -> tuple[Input, ...]:
        return tuple(declared for declared in self.inputs if declared.per is not Per.CALL)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TermOperation(Operation):
    """A term operation sums one term for each index of a range."""


def get_live_fields(state: type, features: Features) -> tuple[Field, ...]:
    """Return the fields of `state` that threads exchange when `features` are enabled."""
    return tuple(
        state_field
        for state_field in get_state_fields(state)
        if state_field.reduction_op is not THREAD_LOCAL and features.is_enabled(state_field.only_with)
    )


def _load_operation(module: str, name: str) -> Operation:
    """Import `module` and return its operation `name`, so that unpickling preserves identity."""
    import_module(module)
    return _OPERATIONS_BY_NAME[name]
