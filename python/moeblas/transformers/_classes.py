"""Adds behaviour to transformers' classes so that `isinstance` still holds, and tells when a module is unchanged."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


@functools.cache
def combined(stock: type, bases: tuple[type, ...]) -> Any:
    """A class named like `stock`, which is one of `bases`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (stock, bases), self.__getstate__()

    return type(stock.__name__, bases, {"__reduce_ex__": reduce, "_float_class": stock})


def blank(stock: type, bases: tuple[type, ...]) -> Any:
    """Pickles name this function, since they cannot name the class."""
    return object.__new__(combined(stock, bases))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its public numbers and names, in evaluation mode."""
    plain = bool | int | float | str
    return {
        name: value for name, value in vars(module).items() if isinstance(value, plain) and not name.startswith("_")
    } | {"training": False}


def is_plain(module: Any, kind: type, settings: dict[str, Any]) -> bool:
    """Whether calling the module does what it did when it had this class and these settings, and no more."""
    same = type(module) is kind
    if not same or module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
        return False
    for name, value in settings.items():  # noqa: SIM110, since a generator would cost each token more
        if getattr(module, name) != value:
            return False
    return True
