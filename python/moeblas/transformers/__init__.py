"""Loads a MoE model of transformers with its weights packed, and lets transformers' own `from_pretrained` do so."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import torch
import transformers

from .._arrays import Array
from .._model import FilePath, Model
from ._config import MoeblasConfig
from ._gguf import GgufSource
from ._hub import local_path
from ._language_models import build
from ._packing import Packer, Source
from ._placement import checked_map, loading_device
from ._quantizer import MoeblasQuantizer
from ._safetensors import SafetensorsSource, read_config
from ._saved import SavedSource, saved_options, shards_in
from ._weights import load_weights

__all__ = ["MoeblasConfig", "from_pretrained", "load_tokenizer"]

# Pickles hold this name, so it must not depend on the private module.
MoeblasConfig.__module__ = __name__


def from_pretrained(
    path: FilePath,
    device: Any = None,
    *,
    type: str | None = None,
    dense_type: str | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str | None = None,
    device_map: Any = None,
    expert_cache: int | str | None = None,
    on_device: Array = None,
    attn_implementation: str | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    cache_dir: FilePath | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> transformers.PreTrainedModel:
    """The causal language model in a GGUF file, a safetensors folder or a hub repository, in evaluation mode.

    Quantized weights stay as they are stored. `type`, `dense_type`, `precision` and `expert_cache` are as in
    `MoeblasConfig`. The other weights become ordinary parameters of `dtype`: by default float32 on the CPU and bfloat16
    on CUDA. `on_device`, a boolean map (layers, experts), gives the cache's size as that of the experts that are True.
    `device_map`, `gguf_file` and the arguments after it mean what they do in transformers.
    """
    if device is not None and device_map is not None:
        raise ValueError("pass device or device_map, but not both")
    if expert_cache is not None and on_device is not None:
        raise ValueError("pass expert_cache or on_device, but not both")
    devices = checked_map(next((place for place in (device, device_map) if place is not None), "cpu"))
    on_card = devices is None or any(place.type == "cuda" for place in devices.values())
    options = MoeblasConfig(type, dense_type, precision or "auto", expert_cache=expert_cache)
    path = local_path(
        path, gguf_file, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only
    )
    folder = path if path.is_dir() else path.parent
    source: Source
    if saved := path.is_dir() and saved_options(folder):
        source, options.precision = SavedSource(shards_in(folder), read_config(folder)), precision or saved.precision
        dtype = dtype or "auto"
    elif (files := Model(path)).format == "gguf":
        source = GgufSource(files)
    else:
        source = SafetensorsSource(files, read_config(folder))
    dtype = _chosen_dtype(dtype, source.config) or (torch.bfloat16 if on_card else torch.float32)
    with torch.device("meta"):
        model = build(source.config, dtype=dtype, attn_implementation=attn_implementation)
    packer = Packer(model, source, options)
    if on_device is not None and len(on_device) <= (last := max(packer.layers.values())):
        raise ValueError(f"on_device must have a row for each of {last + 1} layers")
    load_weights(model, packer.floats, source.needs_renaming, loading_device(devices), dtype)
    packer.finish(model, devices, on_device)

    if isinstance(source, GgufSource):
        # Some chat models end a turn or a message with another token than they end a text with.
        ends = [source.files.setting(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
        if len(ends := [*dict.fromkeys(token for token in ends if token is not None)]) > 1:
            model.generation_config.eos_token_id = ends
    elif (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if saved:
        options.type, options.dense_type = options.type or saved.type, options.dense_type or saved.dense_type
    if on_device is not None:
        model.save_pretrained = _refuse_to_save
    return MoeblasQuantizer(options).adopt(model)


def load_tokenizer(path: FilePath, *, gguf_file: str | None = None, **hub_options: Any) -> Any:
    """The tokenizer and chat template of a model that `from_pretrained` would take, even if that is one GGUF file."""
    if gguf_file is None and os.path.isfile(path):
        path, name = os.path.split(os.path.abspath(path))
        gguf_file = name if Model(os.path.join(path, name)).format == "gguf" else None
    if gguf_file is None:
        return transformers.AutoTokenizer.from_pretrained(path, **hub_options)
    # AutoTokenizer would first build a configuration, which transformers can do for few architectures.
    return transformers.TokenizersBackend.from_pretrained(path, gguf_file=gguf_file, **hub_options)


def _chosen_dtype(dtype: torch.dtype | str | None, config: transformers.PreTrainedConfig) -> torch.dtype | None:
    if dtype == "auto":
        dtype = config.dtype or config.get_text_config().dtype
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype must be auto, float32, float16 or bfloat16, but is {dtype!r}")
    return chosen


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("transformers could not load this model back: save the state_dict, or the adapters")
