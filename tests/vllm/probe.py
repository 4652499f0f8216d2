"""Joins each of vLLM's workers through --worker-extension-cls, and tells the tests what ran there."""

import collections

from vllm.model_executor.layers.fused_moe import RoutedExperts


class Probe:
    def describe_experts(self):
        return [
            {
                "shape": [getattr(layer.moeblas.packed, size) for size in ("experts", "width")],
                "type": layer.moeblas.packed.recipe().experts.up.type,
                "vllm_bytes": sum(tensor.nbytes for name, tensor in layer.named_parameters() if name.startswith("w")),
            }
            for layer in self.get_model().modules()
            if isinstance(layer, RoutedExperts)
        ]

    def count_methods(self):
        layers = self.get_model().modules()
        return collections.Counter(type(getattr(layer, "quant_method", None)).__name__ for layer in layers)

    def compiled_modules(self):
        modules = self.get_model().named_modules()
        return [
            name
            for name, module in modules
            if getattr(module, "compiled", False) or getattr(module, "aot_compiled_fn", None)
        ]
