"""What transformers calls for a `MoeblasConfig`, as it loads and saves a model."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer

from .._model import Model
from ..torch import MoELayer
from ..torch._dense import QuantizedModule
from ._config import METHOD
from ._packing import Packer, Source
from ._placement import checked_map, loading_device
from ._safetensors import SafetensorsSource, read_config
from ._saved import SavedSource, saved_form

# The keys of a configuration that packed experts take from the file, whatever `from_pretrained` is told.
_OF_EXPERTS = re.compile(r"hidden_act|swiglu|per_tok|top_?k(_experts)?$|^moe_k$|num_\w*experts$|n_routed_experts")


@register_quantizer(METHOD)
class MoeblasQuantizer(HfQuantizer):
    is_trainable = is_compileable = True
    is_qat_trainable = True  # or Trainer would refuse to train the routers and norms without an adapter

    def update_device_map(self, device_map: Any) -> Any:
        """transformers sees one device, or it would move a CPU's weights to a card for each call."""
        self.device_map = checked_map("cpu" if device_map is None else device_map)
        return None if device_map is None else {"": loading_device(self.device_map)}

    def _process_model_before_weight_loading(
        self, model: transformers.PreTrainedModel, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        config, source = self.quantization_config, self._source(model.config, checkpoint_files or [])
        if self.pre_quantized:
            config = type(config)(precision=config.precision, expert_cache=config.expert_cache)
        self.packer = Packer(model, source, config)
        taken = [*(f"{name}." for name in self.packer.layers), *(f"{name}.weight" for name in self.packer.dense)]
        patterns = {rf"^({model.base_model_prefix}\.)?{re.escape(name)}" for name in taken}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}

    def _source(self, config: transformers.PreTrainedConfig, shards: list[str]) -> Source:
        if not shards or not all(re.fullmatch(r"[^.]*\.safetensors", Path(shard).name) for shard in shards):
            raise ValueError(f"moeblas reads safetensors files without a variant, but the model is in {shards}")
        folder = Path(shards[0]).parent
        given, stored = (vars(each.get_text_config()) for each in (config, read_config(folder)))
        for key in filter(_OF_EXPERTS.search, stored):
            if given.get(key) != stored[key]:
                raise ValueError(
                    f"{key} is {given.get(key)!r}, but packed experts follow config.json's {stored[key]!r}"
                )
        return SavedSource(shards, config) if self.pre_quantized else SafetensorsSource(Model(folder), config)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [] if self.pre_quantized else weight_conversions

    def _process_model_after_weight_loading(self, model: transformers.PreTrainedModel, **_: Any) -> Any:
        self.packer.finish(model, self.device_map)
        del self.packer
        return self.adopt(model)

    def adopt(self, model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
        """Lets a packed model be saved and measured."""
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        model._weight_conversions = []  # so that tensors are saved under the model's own names
        model.get_memory_footprint = MemoryFootprint(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: transformers.PreTrainedModel, *_: Any, **__: Any
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        return (None, {}) if getattr(model, "_hf_peft_config_loaded", False) else saved_form(model)


class MemoryFootprint:
    """transformers' `get_memory_footprint`, with the packed weights, which are no parameters."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        # Holding the model itself would be a cycle, which keeps its memory until the next garbage collection.
        self.contents = nn.Module()
        self.contents.__dict__.update(_modules=model._modules, _parameters=model._parameters, _buffers=model._buffers)

    def __call__(self, return_buffers: bool = True) -> int:
        model = self.contents
        layers = [module for module in model.modules() if isinstance(module, MoELayer)]
        packed = sum(layer.packed.nbytes for layer in layers)
        for cache in {layer.cache for layer in layers if layer.cache is not None}:
            packed += math.prod(cache.statistics()[:2])
        packed += sum(module.nbytes for module in model.modules() if isinstance(module, QuantizedModule))
        return packed + transformers.PreTrainedModel.get_memory_footprint(model, return_buffers)


def _unpack_for_training(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """PEFT's `modules_to_save` trains a copy of a module's parameters, and would find none in a packed one."""
    if name == "original_module" and module is not None and type(parent).__module__.startswith("peft."):
        for part in module.modules():
            if isinstance(part, QuantizedModule):
                part.to_float().weight.requires_grad_(False)


torch.nn.modules.module.register_module_module_registration_hook(_unpack_for_training)
