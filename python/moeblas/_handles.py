"""Numbers for layers and weights, since PyTorch's operators cannot take objects."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_numbers = itertools.count(1)
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(target: object) -> int:
    _objects[handle := next(_numbers)] = target
    return handle


def find(handle: int, expected: type) -> Any:
    if not isinstance(target := _objects.get(handle), expected):
        raise ValueError(f"{handle} must be the handle of a {expected.__name__} that still exists in this process")
    return target


def peek(handle: object) -> Any:
    """None for a handle that is only a symbol, as it may be while PyTorch traces."""
    return _objects.get(handle) if isinstance(handle, int) else None


def describe() -> list[str]:
    """What each handle stands for."""
    return [f"{handle}: {target!r}" for handle, target in _objects.items()]
