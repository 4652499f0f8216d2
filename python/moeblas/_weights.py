"""Weights in the portable format, and packed for a device."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import _core, _handles
from ._arrays import Array
from ._devices import open_device
from ._names import instance, integer


class TypeInfo(NamedTuple):
    name: str
    block_values: int
    block_bytes: int
    columns_multiple: int

    def row_bytes(self, columns: int) -> int:
        return -(-columns // self.block_values) * self.block_bytes


def types() -> dict[str, TypeInfo]:
    """The weight types, by name."""
    return {fields[0]: TypeInfo(*fields) for fields in _core.types()}


@functools.cache
def type_info(name: str) -> TypeInfo:
    if (found := types().get(str(name).lower())) is None:
        raise ValueError(f"the type must be one of {', '.join(types())}, but is {name!r}")
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A matrix, or a stack of them, as a GGUF file stores it: the portable format.

    `blocks` is a uint8 array in host memory, (rows, bytes) or (experts, rows, bytes). `columns` is needed only where a
    row's last block is not full.
    """

    type: str
    blocks: Array
    columns: int = 0

    def __post_init__(self) -> None:
        info = type_info(self.type)
        shape = tuple(getattr(self.blocks, "shape", ()))
        if len(shape) not in (2, 3):
            raise ValueError(f"blocks must have shape (rows, bytes) or (experts, rows, bytes), but have {shape}")
        columns = integer(self.columns or max(shape[-1] // info.block_bytes, 1) * info.block_values, "columns")
        if shape[-1] != info.row_bytes(columns):
            raise ValueError(
                f"a row of {columns} {self.type} values must have {info.row_bytes(columns)} bytes, but has {shape[-1]}"
            )
        object.__setattr__(self, "columns", columns)
        object.__setattr__(self, "type", info.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return (*self.blocks.shape[:-1], self.columns)

    def __repr__(self) -> str:
        return f"Quantized({self.type}, shape={self.shape})"


def portable(weights: Quantized | Array) -> Quantized:
    """Weights, or an array of floats, with NumPy blocks and no copy."""
    if not isinstance(weights, Quantized):
        (name, blocks, columns), rank = _core.view_floats(weights)
        return Quantized(name, blocks if rank == 3 else blocks[0], columns)
    if isinstance(weights.blocks, np.ndarray):
        return weights
    if (device := _core.device_of(weights.blocks, "blocks")) != "cpu":
        raise ValueError(f"blocks must be on cpu, but are on {device}")
    return Quantized(weights.type, np.from_dlpack(weights.blocks), weights.columns)


def quantize(values: Array, type: str) -> Quantized:
    """Rounds a matrix of floats in host memory, or a stack of them. The blocks are of the same kind as `values`."""
    return Quantized(type, _core.quantize(open_device("cpu"), values, type_info(type).name), values.shape[-1])


def dequantize(weights: Quantized) -> Array:
    """The values in float32, in an array of the same kind as the blocks."""
    return _core.dequantize(open_device("cpu"), instance(weights, Quantized, "weights"))


class Weights:
    """A matrix, or a stack of them, packed for one device's kernels. It is immutable, and holds its own copy.

    `weights` is a `Quantized`, or floats that keep their type. `threads` and `kernels` are as in `MoELayer`.
    """

    def __init__(self, weights: Quantized | Array, device: Any = "cpu", *, threads: int = 0, kernels: str = "") -> None:
        stored, opened = portable(weights), open_device(device, threads, kernels)
        self._adopt(_core.Weights.pack(opened, stored), stored.shape, opened.name, threads)

    def _adopt(self, native: _core.Weights, shape: tuple[int, ...], device: str, threads: int) -> Weights:
        self._native, self._threads, self._handle = native, threads, _handles.register(self)
        self._variable_handle = self._handle  # moeblas.torch replaces it where a module owns the weights
        self.shape, self.device = shape, device
        self.type, self.nbytes = native.describe()
        return self

    def unpack(self) -> Quantized:
        """The weights that it was made from, bit for bit."""
        *stack, rows, columns = self.shape
        blocks = np.empty((*stack, rows, type_info(self.type).row_bytes(columns)), np.uint8)
        self._native.unpack(blocks if stack else blocks[None])
        return Quantized(self.type, blocks, columns)

    def expand(self, out: Array, first: int = 0) -> Array:
        """Decodes experts from `first` on, on the device, into `out`: (experts, rows, columns) floats."""
        self._native.expand(integer(first, "first"), out)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {"weights": self.unpack(), "device": self.device, "threads": self._threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Weights.__init__(self, **state)

    def __repr__(self) -> str:
        return f"Weights({self.type}, shape={self.shape}, device={self.device})"


def chosen_dense_type(type: str | None, dense_type: str | None) -> str | None:
    """What a whole model's dense floats become when its experts become `type`. None and "float" leave them so."""
    if dense_type is None:
        return None if type is None else "q8_0"
    return "float" if str(dense_type).lower() == "float" else type_info(dense_type).name


def type_that_fits(wanted: str, columns: int) -> str | None:
    """`wanted`, or else q8_0, if its blocks make up such a row."""
    return next((type for type in (wanted, "q8_0") if columns % type_info(type).columns_multiple == 0), None)
