"""Records are named tuples whose fields come from an operation's declaration."""

from collections import namedtuple
from functools import cache
from typing import Any


@cache
def _make_record_type(name: str, fields: tuple[str, ...]) -> Any:
    def reduce_record(self: Any) -> tuple[Any, ...]:
        return make_record, (name, self._asdict())  # pickle cannot import the type by its name

    return type(name, (namedtuple(name, fields),), {"__slots__": (), "__reduce__": reduce_record})


def make_record(name: str, values: dict[str, Any]) -> Any:
    """Return a named tuple of `values`. Records with the same name and fields share one type."""
    return _make_record_type(name, tuple(values))(*values.values()) if values else ()
