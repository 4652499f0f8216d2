from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _core
from ._arrays import Array
from ._names import instance, integer
from ._recipe import Recipe, Routing, from_native
from ._weights import Quantized, type_info

FilePath: TypeAlias = str | os.PathLike[str]


def _encoded(name: str) -> bytes:
    if "\0" in instance(name, str, "the name"):
        raise ValueError(f"a name must have no null character, but is {name!r}")
    return name.encode(errors="surrogateescape")


class _TensorInfo(NamedTuple):
    type: str
    shape: tuple[int, ...]
    expert_layer: int  # whose routed experts it is part of, or -1


class Matrix(NamedTuple):
    """A linear layer that computes `scale * (x[..., order] @ weights.T)`."""

    weights: Quantized
    scale: float = 1.0
    order: Array = None


def _decoded(value: bytes | float | list[Any]) -> Any:
    if isinstance(value, list):
        return [_decoded(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return int(value) if value.is_integer() else value


class Model:
    """A GGUF file, or a folder of safetensors files.

    The files are mapped, not read. They stay open for as long as this object or any recipe or tensor of it exists. Once
    one of them has been written to, every read raises OSError, and the recipes and tensors must no longer be used.
    """

    def __init__(self, path: FilePath) -> None:
        os.stat(path)  # for Python's own exceptions
        self._native = _core.Model(os.fsencode(path))
        self.format, architecture, layers = self._native.describe()
        self.architecture = _decoded(architecture)
        self.moe_layers = tuple(layers)

    @functools.cached_property
    def _tensors(self) -> dict[str, _TensorInfo]:
        return {_decoded(name): _TensorInfo(*fields) for name, fields in self._native.tensors().items()}

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all tensors, by name."""
        return {name: info.shape for name, info in self._tensors.items()}

    def tensor(self, name: str) -> Quantized:
        """A tensor as it is stored, without a copy, and without a scale that the file has beside it.

        A vector becomes one row.
        """
        type, blocks, columns = self._native.tensor(_encoded(name))
        return Quantized(type, blocks if len(self.shapes.get(name, ())) == 3 else blocks[0], columns)

    def values(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        """A copy of any tensor, in float32.

        "NAME.weight" is the linear layer NAME, however a quantized checkpoint stores it, with its scales applied.
        """
        key = _encoded(name)
        stored = self.shapes.get(name)
        is_linear = name.endswith(".weight") and (stored is None or len(stored) == 2)
        if shape is None and is_linear and self.format == "safetensors":
            shape = self._native.matrix(key)[1]
        if shape is None and stored is None:
            raise ValueError(f"the model has no tensor named {name!r}")
        values = np.empty(self.shapes[name] if shape is None else shape, np.float32)
        self._native.values(key, values.reshape(-1))
        return values

    def matrix(self, name: str) -> Matrix:
        """A copy of the linear layer "NAME.weight", in a type that holds it exactly, however the file stores it."""
        if len(self.shapes.get(name, ())) == 3:
            raise ValueError(f"{name!r} must be one matrix, but has shape {self.shapes[name]}")
        type, (rows, columns), scale = self._native.matrix(key := _encoded(name))
        blocks, order = np.empty((rows, type_info(type).row_bytes(columns)), np.uint8), np.empty(columns, np.int32)
        self._native.read_matrix(key, blocks, order)
        return Matrix(Quantized(type, blocks, columns), scale, None if (order == np.arange(columns)).all() else order)

    def setting(self, key: str, default: Any = None) -> Any:
        """A number, a string or a list of either, of GGUF's metadata or config.json. Dots join nested keys."""
        value = self._native.setting(_encoded(key))
        return default if value is None else _decoded(value)

    def recipe(self, layer: int, *, experts: Iterable[int] | None = None, type: str | None = None) -> Recipe:
        """The MoE block of a layer.

        With `experts`, only those routed experts are read, and the recipe has no router. With `type`, the routed
        experts must be floats, and are quantized to that one matrix at a time.
        """
        chosen = [] if experts is None else [integer(expert, "an expert") for expert in experts]
        if experts is not None and not chosen:
            raise ValueError("experts must name at least one expert")
        name = "" if type is None else type_info(type).name
        fields, _, routing = self._native.load(integer(layer, "layer"), chosen, name, False)
        return Recipe(routing=Routing._from_fields(*routing), **from_native(fields))

    def _outline(self, layer: int) -> tuple[int, dict[str, Any]]:
        """A layer's number of experts, and its recipe's fields but for them. It reads no expert."""
        fields, count, routing = self._native.load(integer(layer, "layer"), [], "", True)
        return count, from_native(fields) | {"routing": Routing._from_fields(*routing)}
