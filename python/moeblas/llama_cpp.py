"""Puts llama-cpp-python's quantized products on moeblas's CPU kernels."""

import ctypes
import importlib
import os
from pathlib import Path

__all__ = ["enable"]

_PLUGIN = Path(__file__).parent / "lib" / "libggml-moeblas.so"


def enable() -> None:
    """Loads the plug-in into llama-cpp-python, for the models that are opened afterwards.

    Calling it again does nothing. It raises `RuntimeError` if the plug-in cannot serve this llama-cpp-python.
    """
    bindings = importlib.import_module("llama_cpp.llama_cpp")
    # llama.cpp looks for its own back ends only while it has none.
    bindings.llama_backend_init()

    def call(name: str, argument: bytes) -> int | None:
        return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)((name, bindings._lib))(argument)

    if not (call("ggml_backend_reg_by_name", b"MOEBLAS") or call("ggml_backend_load", os.fsencode(_PLUGIN))):
        raise RuntimeError(f"llama-cpp-python did not load {_PLUGIN}. Standard error has the reason.")
