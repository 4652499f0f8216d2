"""Quantized matrix products and mixture-of-experts layers, on NumPy and DLPack arrays.

`moeblas.torch` has PyTorch modules with gradients, and `moeblas.transformers` loads whole models.
"""

from . import _core
from ._devices import DeviceInfo, devices, unusable_devices
from ._layer import MoELayer
from ._model import Matrix, Model
from ._operations import gemm, moe_gemm, route, sort
from ._recipe import Experts, Recipe, Routing
from ._weights import Quantized, TypeInfo, Weights, dequantize, quantize, types

__version__: str = _core.version()
__all__ = [
    "DeviceInfo",
    "Experts",
    "Matrix",
    "MoELayer",
    "Model",
    "Quantized",
    "Recipe",
    "Routing",
    "TypeInfo",
    "Weights",
    "dequantize",
    "devices",
    "gemm",
    "moe_gemm",
    "quantize",
    "route",
    "sort",
    "types",
    "unusable_devices",
]

# Pickles hold these names, so they must not depend on the private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
