"""The C interface's enumerations by name, and checks of plain arguments."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

T = TypeVar("T")

# A name's position is its number in moeblas/ops.h.
PRECISIONS = ("auto", "f32", "fp8", "int8", "bf16")
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus", "softmax_group_max", "sigmoid_logit_bias")
ACTIVATIONS = (
    "identity",
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "relu_squared",
    "silu_clamp_before",
    "silu_clamp_after",
    "swiglu_oai",
    "situ",
)


def number_of(value: str, names: tuple[str, ...], argument: str) -> int:
    try:
        return names.index(value)
    except ValueError:
        raise ValueError(f"{argument} must be one of {', '.join(names)}, but is {value!r}") from None


def integer(value: Any, argument: str) -> int:
    """`value` as an int32_t."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, but is {value!r}")
    if abs(number := operator.index(value)) >= 2**31:
        raise ValueError(f"{argument} must fit in 32 bits, but is {number}")
    return number


def instance(value: object, expected: type[T], argument: str) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{argument} must be a {expected.__name__}, but is a {type(value).__name__}")
    return value
