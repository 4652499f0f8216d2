"""Loads a MoE model of transformers with its routed experts packed."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import torch
import transformers
from torch import nn

from .._arrays import Array
from .._model import FilePath, Model
from .._recipe import Recipe
from .._weights import type_info
from ..torch._layer import torch_device
from ._adapters import PackedExperts, SplitExperts
from ._gguf import GgufSource
from ._hub import local_path
from ._llama4 import Llama4Block
from ._safetensors import SafetensorsSource
from ._weights import load_weights

__all__ = ["from_pretrained"]


def from_pretrained(
    path: FilePath,
    device: Any = "cpu",
    *,
    type: str | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str = "auto",
    on_device: Array = None,
    attn_implementation: str | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    cache_dir: FilePath | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> transformers.PreTrainedModel:
    """The causal language model in a GGUF file, a safetensors folder or a hub repository, in evaluation mode.

    Its routed experts stay as they are stored, or with `type` are quantized as they load. All other weights become
    ordinary parameters of `dtype`: by default float32 on the CPU and bfloat16 on CUDA. `on_device` is a boolean map,
    (layers, experts), for a model that does not fit the card: the other experts run on the CPU. `gguf_file` and the
    arguments after it mean what they do in transformers.
    """
    device, type = torch_device(device), None if type is None else type_info(type).name
    path = local_path(
        path, gguf_file, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only
    )
    files, folder = Model(path), path if path.is_dir() else path.parent
    source = GgufSource(files) if files.format == "gguf" else SafetensorsSource(files, folder)
    dtype = _chosen_dtype(dtype, source.config) or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    with torch.device("meta"):
        model = _auto_class(source.config).from_config(
            source.config, dtype=dtype, attn_implementation=attn_implementation
        )
    places = _expert_modules(model)
    if on_device is not None and len(on_device) <= max(places.values()):
        raise ValueError(f"on_device must have a row for each of {max(places.values()) + 1} layers")
    replaced = {}
    for name, layer in places.items():
        files._outline(layer)  # a layer that cannot run says why before anything is loaded
        replaced[name] = model.get_submodule(name)
        model.set_submodule(name, nn.Identity())

    # These come first, since each passes through float32.
    load_weights(model, source.tensors(model, set(places.values())), source.needs_renaming, device, dtype)
    for name, layer in places.items():
        recipe = _routed_part(files.recipe(layer, type=type))
        if on_device is None:
            experts = PackedExperts(recipe, device, precision=precision)
            experts._ids_fit_int32 = True
        else:
            experts = SplitExperts(recipe, on_device[layer], device, precision=precision)
        experts.stand_for(replaced[name])
        model.set_submodule(name, experts)
        if recipe.weight_on_input:
            block = name.removesuffix(".experts")
            model.set_submodule(block, Llama4Block(model.get_submodule(block)))
        del recipe

    if files.format != "gguf" and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.save_pretrained = _refuse_to_save
    return model.eval()


def _chosen_dtype(dtype: torch.dtype | str | None, config: transformers.PreTrainedConfig) -> torch.dtype | None:
    if dtype == "auto":
        dtype = config.dtype or config.get_text_config().dtype
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype must be auto, float32, float16 or bfloat16, but is {dtype!r}")
    return chosen


def _auto_class(config: transformers.PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(f"transformers has no model that generates text for the model_type {config.model_type!r}")


def _expert_modules(model: nn.Module) -> dict[str, int]:
    """The layer of each module that has transformers' common interface for experts, or Llama 4's."""
    places = {
        name: int(found[1])
        for name, module in model.named_modules()
        if (hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts")
        and (found := re.search(r"\blayers\.(\d+)\..*experts$", name))
    }
    if not places:
        raise ValueError(f"{type(model).__name__} has no experts behind transformers' ExpertsInterface")
    return places


def _routed_part(recipe: Recipe) -> Recipe:
    """transformers keeps its own router and shared expert, so that adapters and auxiliary losses find them."""
    return Recipe(recipe.experts, recipe.routing, weight_on_input=recipe.weight_on_input)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("transformers could not load packed experts back: save the state_dict, or the adapters")
