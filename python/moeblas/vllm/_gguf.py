"""Loads a GGUF file that vllm-gguf-plugin has found. That plug-in's kernels need CUDA, and are not used."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm_gguf_plugin import GGUFModelLoader

from .._model import Matrix, Model
from ..transformers._gguf import GgufSource
from ..transformers._packing import expert_modules
from ..transformers._weights import FLOAT_TYPES
from ._dense import MoeblasHeadMethod, MoeblasLinearMethod
from ._experts import Packing
from ._loader import ExpertLayers, FloatConfig, offering_layers
from ._shares import columns_divide

# vLLM's models take these under transformers' names, and none of their matrices has a column order.
_ARCHITECTURES = ("deepseek2", "gpt-oss", "granitemoe", "llama", "olmoe", "qwen3moe")
# vLLM's latent attention multiplies by the weights of these without calling their method.
_READ_DIRECTLY = ("kv_b_proj",)


class GgufLoader(GGUFModelLoader):
    def load(self, config: Any, model_config: Any, prefix: str, packing: Packing) -> nn.Module:
        files = Model(self._prepare_weights(model_config))
        if files.architecture not in _ARCHITECTURES:
            raise ValueError(
                f"in vLLM, moeblas takes GGUF files of {', '.join(_ARCHITECTURES)}, but this is {files.architecture!r}"
            )
        self.experts, self.source, self.packing = ExpertLayers(files, packing), GgufSource(files), packing
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(self.source.config)
        places = expert_modules(outline)
        for name in places:
            outline.set_submodule(name, nn.Identity())
        # By transformers' names. What no method takes reaches vLLM as floats.
        self.floats = self.source.tensors(outline, set(places.values()))
        model_config.hf_config.tie_word_embeddings = self.source.config.tie_word_embeddings
        self.quantization = FloatConfig()
        with offering_layers(config, self.quantization, self.take):
            return BaseModelLoader.load_model(self, config, model_config, prefix)

    def take(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, ParallelLMHead):
            name = "lm_head.weight" if "lm_head.weight" in self.floats else "model.embed_tokens.weight"
            if (matrix := self.matrix(name)) is None:
                return None
            self.floats.pop("lm_head.weight", None)
            return MoeblasHeadMethod([matrix], self.packing)
        if not isinstance(layer, LinearBase):
            return self.experts.take(layer, prefix)
        parent, _, own = prefix.rpartition(".")
        names = [f"{parent}.{part}.weight" for part in self.quantization.packed_modules_mapping.get(own, [own])]
        matrices = [matrix for name in names if (matrix := self.matrix(name))]
        ranks = layer.input_size // getattr(layer, "input_size_per_partition", layer.input_size)
        if own in _READ_DIRECTLY or len(matrices) < len(names) or not columns_divide(matrices[0].weights, ranks):
            return None
        for name in names:
            del self.floats[name]
        return MoeblasLinearMethod(matrices, self.packing)

    def matrix(self, name: str) -> Matrix | None:
        """None unless the file has it quantized."""
        tensor = self.floats.get(name)
        return tensor.matrix() if tensor and tensor.matrix and tensor.type not in FLOAT_TYPES else None

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self.experts.report(may_decline=False)
        # transformers has renamed the blocks of Mixtral and its like, and vLLM has not.
        block = ".block_sparse_moe." if any(hasattr(part, "block_sparse_moe") for part in model.modules()) else ".mlp."
        model.load_weights((name.replace(".mlp.", block), tensor[...]) for name, tensor in self.floats.items())
