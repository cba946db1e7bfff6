"""Temporarily replaces attributes and mapping items, for libraries that offer no hook."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager


@contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the existing attribute `name` of `owner` to `value`, and restore it on exit."""
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


@contextmanager
def update_mapping[Value](target: MutableMapping[str, Value], items: Mapping[str, Value]) -> Iterator[None]:
    """Add `items` to `target`. On exit, restore only those keys, since another thread may have set others."""
    original_items = {key: target[key] for key in items if key in target}
    target.update(items)
    try:
        yield
    finally:
        for key in items.keys() - original_items.keys():
            del target[key]
        target.update(original_items)
