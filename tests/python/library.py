"""The C interface through ctypes, and the library's own block types stated again in NumPy."""

import ctypes
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

from support import BUILD, NEWER_TYPES, ROOT

OWN_BLOCKS = {"fp8": (256, 128, 132), "int4_g32": (257, 32, 19), "int4_g128": (258, 128, 69)}
OWN_BLOCKS |= {"fp8_g32": (259, 32, 36), "int8_g32": (260, 32, 37)}
# In a process of its own, which has not yet loaded the system's older C++ library.
CALL_GGML = """
import ctypes, sys
given, result = sys.stdin.buffer.read(), ctypes.create_string_buffer(int(sys.argv[4]))
getattr(ctypes.CDLL(sys.argv[1]), sys.argv[2])(given, result, ctypes.c_int64(int(sys.argv[3])))
sys.stdout.buffer.write(result.raw)
"""


class Refused(Exception):
    status = 0


class Sized(ctypes.Structure):
    def __init__(self, *fields, **named):
        super().__init__(ctypes.sizeof(self), *fields, **named)


def fields(*groups):
    return [("struct_size", c_size_t)] + [(name, kind) for names, kind in groups for name in names.split()]


class Tensor(Sized):
    _fields_ = fields(
        ("type", c_int32), ("experts rows columns", c_int64), ("data", c_void_p), ("row_stride expert_stride", c_int64)
    )


class QuantizeOptions(Sized):
    _fields_ = fields(("threads", c_int64))


class Experts(Sized):
    _fields_ = fields(
        ("gate up down", POINTER(Tensor)),
        ("gate_bias up_bias down_bias", POINTER(c_float)),
        ("activation", c_int32),
        ("limit alpha", c_float),
        ("gate_scales up_scales down_scales", POINTER(c_float)),
        ("gate_order up_order", POINTER(c_int32)),
    )


class LayerDesc(Sized):
    _fields_ = fields(("experts", POINTER(Experts)), ("routing router", c_void_p))


class ModelInfo(Sized):
    _fields_ = fields(
        ("format architecture name", c_char_p),
        ("bytes tensors", c_int64),
        ("files layers", c_int32),
        ("side_files", c_int64),
    )


class TensorInfo(Sized):
    _fields_ = fields(("name type", c_void_p), ("rank", c_int64), ("shape", c_void_p), ("expert_layer", c_int64))


class LoadOptions(Sized):
    _fields_ = fields(("experts", POINTER(c_int32)), ("expert_count quantize threads outline", c_int32))


@cache
def library():
    loaded = ctypes.CDLL(str(BUILD / "lib/libmoeblas.so"))
    loaded.moeblas_last_error.restype = c_char_p
    return loaded


def call(name, *args):
    """Integers go as int64_t, which also serves an int32_t."""

    def passed(value):
        if isinstance(value, np.ndarray):
            return c_void_p(value.ctypes.data)
        if isinstance(value, Sized):
            return byref(value)
        return c_int64(value) if isinstance(value, int) else value.encode() if isinstance(value, str) else value

    if status := getattr(library(), f"moeblas_{name}")(*map(passed, args)):
        error = Refused(library().moeblas_last_error().decode())
        error.status = status
        raise error


def block(kind):
    """The type's number, and its block's values and bytes."""
    if known := (OWN_BLOCKS | NEWER_TYPES).get(kind):
        return known
    stored = gguf.GGMLQuantizationType[kind.upper()]
    return (stored.value, *gguf.GGML_QUANT_SIZES[stored])


def dequantize(tensor):
    values = np.empty((tensor.experts or 1, tensor.rows, tensor.columns), np.float32)
    call("reference_dequantize", tensor, values, values.size)
    return values


def empty_blocks(kind, shape):
    _, values, size = block(kind)
    return np.zeros((*shape[:-1], -(-shape[-1] // values) * size), np.uint8)


def quantize(values, kind, threads=0, blocks=None):
    """From f32 or f16."""
    blocks = empty_blocks(kind, values.shape) if blocks is None else blocks
    tensor = Tensor(int(values.dtype == np.float16), *(1, *values.shape)[-3:], values.ctypes.data)
    call("quantize", tensor, block(kind)[0], QuantizeOptions(threads), blocks, blocks.size)
    return blocks


def e4m3_values():
    """By code."""
    code = np.arange(256)
    exponent, mantissa = code >> 3 & 15, code & 7
    size = np.where(exponent == 0, mantissa / 512, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(code & 127 == 127, np.nan, np.where(code >= 128, -size, size)).astype(np.float32)


def ggml_row(function, given, values, result_bytes, folder=ROOT / ".deps/llama1/python"):
    """One of ggml's functions that quantize or dequantize a row, on a whole array."""
    if not (ggml := folder / "lib/libggml-base.so").exists():
        pytest.skip(f"ggml is not installed in {folder}")
    command = [sys.executable, "-S", "-c", CALL_GGML, ggml, function, str(values), str(result_bytes)]
    result = subprocess.run(command, input=given.tobytes(), capture_output=True, check=True).stdout
    return np.frombuffer(result, np.uint8).reshape(*given.shape[:-1], -1).copy()


def decode(blocks, kind, columns):
    """Without the library."""
    if kind in NEWER_TYPES:
        values = blocks.size // blocks.shape[-1] * columns
        return ggml_row(f"dequantize_row_{kind}", blocks, values, 4 * values).view(np.float32)
    if kind not in OWN_BLOCKS:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])
    flat = blocks.reshape(-1, block(kind)[2])
    scale_bytes = 2 if kind == "int4_g32" else 4
    scales = flat[:, :scale_bytes].copy().view(f"<f{scale_bytes}").astype(np.float32)
    if kind.startswith("fp8"):
        levels = e4m3_values()[flat[:, 4:]]
    elif kind == "int8_g32":
        levels = flat[:, 5:].astype(np.float32) - flat[:, 4, None]
    else:
        runs = flat[:, scale_bytes + 1 :].reshape(len(flat), -1, 16)
        codes = np.concatenate([runs & 15, runs >> 4], axis=-1).reshape(len(flat), -1)
        levels = codes.astype(np.float32) - flat[:, scale_bytes, None]
    return (scales * levels).reshape(*blocks.shape[:-1], -1)[..., :columns]


class Model:
    def __init__(self, path):
        self.handle, self.recipes = c_void_p(), []
        call("model_open", str(path), byref(self.handle))

    def __del__(self):
        library().moeblas_model_close(self.handle)
        for recipe in self.recipes:
            library().moeblas_recipe_destroy(recipe)

    def key(self, name, kind=ctypes.c_double):
        value = kind()
        call("model_text" if kind is c_char_p else "model_number", self.handle, name, byref(value))
        return value.value

    def keys(self, name, kind=ctypes.c_double):
        values, count = POINTER(kind)(), c_int64()
        call("model_texts" if kind is c_char_p else "model_numbers", self.handle, name, byref(values), byref(count))
        return values[: count.value]

    def address_of_a_name(self):
        info = TensorInfo()
        call("model_tensor_at", self.handle, 0, info)
        return info.name

    def files(self):
        info, path = ModelInfo(), c_char_p()
        call("model_describe", self.handle, info)
        for index in range(info.files + info.side_files):
            call("model_file_at", self.handle, index, byref(path))
            yield Path(path.value.decode())

    def values(self, name, shape):
        values = np.empty(shape, np.float32)
        call("model_values", self.handle, name, values, values.size)
        return values

    def load(self, layer, experts=None, **options):
        if experts is not None:
            options |= {"experts": (c_int32 * len(experts))(*experts), "expert_count": len(experts)}
        recipe, desc = c_void_p(), LayerDesc()
        call("model_load", self.handle, layer, LoadOptions(**options), byref(recipe))
        self.recipes.append(recipe)
        call("recipe_describe", recipe, desc)
        return desc
