"""Defines the preconditions on the width of an input that a user's function may declare."""

import math
from dataclasses import dataclass
from numbers import Integral

_MAX_MULTIPLE = 65536  # every case has at least this many columns


@dataclass(frozen=True)
class Preconditions:
    """The widths that a function supports: the multiples of `multiple_of`, up to `max_columns`."""

    multiple_of: int = 1
    max_columns: int | None = None

    def __post_init__(self) -> None:
        if not _is_integer(self.multiple_of) or not 1 <= self.multiple_of <= _MAX_MULTIPLE:
            raise ValueError(f"multiple_of must be an integer from 1 to {_MAX_MULTIPLE}: got {self.multiple_of!r}")
        if self.max_columns is not None and not (_is_integer(self.max_columns) and self.max_width):
            raise ValueError(
                f"max_columns must be an integer of at least multiple_of={self.multiple_of}: got {self.max_columns!r}"
            )

    @property
    def max_width(self) -> float:
        """The largest supported width, which is infinite without `max_columns`."""
        return math.inf if self.max_columns is None else self.round_down(max(self.max_columns, 0))

    def round_down(self, width: int) -> int:
        return width - width % self.multiple_of

    def fit_width(self, width: int) -> int:
        """Return the smallest supported width of at least `width`, or else the largest one."""
        return int(min(self.round_down(width + self.multiple_of - 1), self.max_width))

    def override(self, multiple_of: int | None, max_columns: int | None) -> "Preconditions":
        """Return a copy with each argument that is not None."""
        return Preconditions(
            self.multiple_of if multiple_of is None else multiple_of,
            self.max_columns if max_columns is None else max_columns,
        )

    def __str__(self) -> str:
        """Describe the supported widths. The text is empty if there is no precondition."""
        clauses = [f"multiples of {self.multiple_of}"] if self.multiple_of > 1 else []
        clauses += [f"at most {self.max_columns}"] if self.max_columns else []
        return f"widths that are {' and '.join(clauses)}" if clauses else ""


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
