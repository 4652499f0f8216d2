"""Classes that add behaviour to one of transformers' own, so that its checks with `isinstance` still hold."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def combined(stock: type, bases: tuple[type, ...]) -> Any:
    """A class named like `stock`, which is one of `bases`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (stock, bases), self.__getstate__()

    return type(stock.__name__, bases, {"__reduce_ex__": reduce, "_float_class": stock})


def blank(stock: type, bases: tuple[type, ...]) -> Any:
    """Pickles name this function, since they cannot name the class."""
    return object.__new__(combined(stock, bases))
