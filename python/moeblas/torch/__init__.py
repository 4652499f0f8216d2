"""PyTorch modules and operators. Weights are packed and frozen; gradients reach inputs and routing weights."""

from ._cache import CacheStatistics, ExpertCache
from ._dense import Embedding, Linear
from ._layer import MoELayer
from ._operators import gemm, route
from ._parallel import ExpertParallelLayer
from ._parts import Router
from ._split import SplitLayer, busiest_experts

__all__ = [
    "CacheStatistics",
    "Embedding",
    "ExpertCache",
    "ExpertParallelLayer",
    "Linear",
    "MoELayer",
    "Router",
    "SplitLayer",
    "busiest_experts",
    "gemm",
    "route",
]

# Pickles hold these names, so they must not depend on the private modules.
for _class in (CacheStatistics, Embedding, ExpertCache, ExpertParallelLayer, Linear, MoELayer, Router, SplitLayer):
    _class.__module__ = __name__
