"""These types declare an operation's options, and these functions check their values."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

type Axis = int | tuple[int, ...] | None
type Check = Callable[[str, Any], Any]  # (option name, caller's value) -> normalized value

# Beyond these, a scale's reciprocal leaves the range of float32.
MIN_SCALE = 1e-36
MAX_SCALE = 1e36


def check_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise TypeError if it is not a real number."""
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise ValueError if it is outside [MIN_SCALE, MAX_SCALE]."""
    value = check_number(name, value)
    if not MIN_SCALE <= value <= MAX_SCALE:
        raise ValueError(f"{name} must be positive, from {MIN_SCALE} to {MAX_SCALE}, not {value}")
    return value


def check_zero_or_positive(name: str, value: Any) -> float:
    return check_number(name, value) and positive(name, value)


def make_range_check(max_value: float) -> Check:
    """Return a check that accepts numbers from 0 to `max_value`."""

    def check_range(name: str, value: Any) -> float:
        value = check_number(name, value)
        if not 0 <= value <= max_value:
            raise ValueError(f"{name} must be from 0 to {max_value:g}, not {value}")
        return value

    return check_range


def make_choice_check(*choices: str) -> Check:
    """Return a check that accepts only the strings in `choices`."""

    def check_choice(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            leading_choices = ", ".join(map(repr, choices[:-1]))
            raise ValueError(f"{name} must be {leading_choices} or {choices[-1]!r}, not {value!r}")
        return value

    return check_choice


def check_int64(name: str, value: Any) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not -(2**63) <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, not {value}")
    return operator.index(value)


def check_axes(name: str, value: Any) -> Axis:
    if value is None:
        return None
    is_sequence = isinstance(value, tuple | list)
    if not all(map(_is_integer, value if is_sequence else [value])):
        raise TypeError(f"{name} must be an integer, a tuple of integers or None, not {value!r}")
    return tuple(map(operator.index, value)) if is_sequence else operator.index(value)


def check_bool(name: str, value: Any) -> bool:
    if getattr(value, "shape", ()) != () or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _is_integer(value: Any) -> bool:
    # Dynamo cannot ask a symbolic integer for an attribute.
    return type(value) is int or (hasattr(value, "__index__") and not isinstance(value, bool))


@dataclass(frozen=True)
class Option:
    """Declares an option. If its default is None, it is disabled until a caller passes a value."""

    name: str
    _: KW_ONLY
    default: Any
    check: Check

    def check_value(self, value: Any) -> Any:
        return None if value is None and self.default is None else self.check(self.name, value)


@dataclass(frozen=True, kw_only=True)
class Fixed(Option):
    """Only the planner reads this option."""


@dataclass(frozen=True, kw_only=True)
class Integer(Option):
    """The kernel reads this option from `call.numbers`. Each value needs a separate plan."""

    check: Check = check_int64


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """The kernel reads this option from `call.numbers`. Changing its value needs no new plan.

    If the operation has an input of the same name, the caller may pass an array instead.
    """

    check: Check = check_number
    is_feature: bool = False  # whether any value but the default enables the feature of the same name


@dataclass(frozen=True, kw_only=True)
class Flag(Option):
    """This boolean option enables the feature of the same name."""

    default: bool = False
    check: Check = check_bool
