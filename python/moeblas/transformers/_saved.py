"""The folders that `save_pretrained` writes. docs/guide/transformers.md defines their format."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from .._model import FilePath, Matrix
from .._recipe import Experts, Recipe, Routing, named_arrays
from .._weights import Quantized
from ..torch import Linear, MoELayer
from ..torch._dense import QuantizedModule, matrix_from
from ._config import METHOD, MoeblasConfig
from ._weights import LazyTensor

# An empty tensor under the name of the float experts. Without moeblas, transformers would skip the packed ones and make
# up random weights, but it refuses this shape.
MARKER = "down_proj"


def saved_form(model: transformers.PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The model's tensors, and the metadata of its files."""
    tensors = model.state_dict()
    layers: dict[str, dict[str, Any]] = {}
    for name, module in model.named_modules():
        if isinstance(module, MoELayer):
            recipe = module.packed._packed
            layers[name] = {
                key: value for key, value in vars(recipe.experts).items() if isinstance(value, str | float | int)
            }
            layers[name] |= {"routing": dataclasses.asdict(recipe.routing), "weight_on_input": recipe.weight_on_input}
            layers[name]["arrays"] = sorted(named_arrays(recipe.experts))
            tensors[f"{name}.{MARKER}"] = torch.empty(0)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(model.config, "tie_word_embeddings", False) and all(isinstance(end, QuantizedModule) for end in ends):
        embedding, head = (next(name for name, module in model.named_modules() if module is end) for end in ends)
        first, second = (_under(tensors, f"{name}.weight") for name in (embedding, head))
        if first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first):
            for key in second:
                del tensors[f"{head}.weight{key}"]
    return tensors, {METHOD: json.dumps({"experts": layers})}


def _under(named: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def saved_options(folder: Path) -> MoeblasConfig | None:
    """None unless `save_pretrained` wrote the folder."""
    if not (folder / "config.json").is_file():
        return None
    try:
        settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        is_ours = settings["quant_method"] == METHOD
    except (ValueError, KeyError, TypeError):
        return None  # the library's reader says what is wrong with it, if anything is
    return MoeblasConfig.from_dict(settings) if is_ours else None


def shards_in(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


class SavedSource:
    needs_renaming = False

    def __init__(self, shards: Iterable[FilePath], config: transformers.PreTrainedConfig) -> None:
        self.config = config
        self.files: Any = self
        self.shards: dict[str, FilePath] = {}  # by tensor
        for shard in shards:
            with safetensors.safe_open(shard, "pt") as file:
                if METHOD not in (metadata := file.metadata() or {}):
                    raise ValueError(f"{shard} must have been written by save_pretrained with moeblas, but was not")
                self.settings = json.loads(metadata[METHOD])["experts"]
                self.shards |= dict.fromkeys(file.keys(), shard)
        self.modules = {int(re.findall(r"\blayers\.(\d+)\.", name)[0]): name for name in self.settings}

    def read(self, name: str) -> Tensor:
        # Opened anew, so that the file's pages leave memory with the tensor.
        with safetensors.safe_open(self.shards[name], "pt") as file:
            return file.get_tensor(name)

    def _outline(self, layer: int) -> None:
        if layer not in self.modules:
            raise ValueError(f"the checkpoint has no experts for layer {layer}")

    def recipe(self, layer: int, *, type: str | None = None) -> Recipe:
        name = self.modules[layer]
        settings, prefix = dict(self.settings[name]), f"{name}.experts."
        arrays = {key: self.read(prefix + key).numpy() for key in _under(self.shards, prefix)}
        rows = {key.partition(".")[0]: array.shape[1] for key, array in arrays.items() if "." in key}
        for part in sorted({"up", "down"} - rows.keys()):
            raise ValueError(f"the checkpoint has no tensor {prefix}{part}")
        fields: dict[str, Any] = {}
        for key, array in arrays.items():
            part, _, stored = key.partition(".")
            fields[part] = Quantized(stored, array, rows["up" if part == "down" else "down"]) if stored else array
        if sorted(fields) != settings.pop("arrays"):
            raise ValueError(
                f"the checkpoint must have {self.settings[name]['arrays']} for {name}, but has {[*fields]}"
            )
        routing, weight_on_input = Routing(**settings.pop("routing")), settings.pop("weight_on_input")
        experts = Experts(**fields, **settings)
        return Recipe(experts if type is None else experts.quantize(type), routing, weight_on_input=weight_on_input)

    def tensors(self, model: transformers.PreTrainedModel, moe_layers: set[int]) -> dict[str, LazyTensor]:
        experts = tuple(f"{self.modules[layer]}." for layer in moe_layers)
        names = [name for name in self.shards if not name.startswith(experts)]
        packed = {found[1]: found[2] for name in names if (found := re.fullmatch(r"(.*\.)weight\.(\w+)", name))}
        tensors = {
            name: LazyTensor(functools.partial(self.read, name))
            for name in names
            if not ((found := re.match(r"(.*\.)weight[._]", name)) and found[1] in packed)
        }
        for prefix, type in packed.items():
            matrix = functools.partial(self.matrix, prefix, _columns(model, prefix))
            tensors[f"{prefix}weight"] = LazyTensor(functools.partial(_floats, matrix), matrix, type)
        return tensors

    def matrix(self, prefix: str, columns: int) -> Matrix:
        tensors = {f"weight{key}": self.read(f"{prefix}weight{key}") for key in _under(self.shards, f"{prefix}weight")}
        return matrix_from(tensors, (max(len(tensor) for tensor in tensors.values() if tensor.ndim == 2), columns))


def _columns(model: transformers.PreTrainedModel, prefix: str) -> int:
    try:
        return model.get_parameter(f"{prefix}weight").shape[-1]
    except AttributeError:
        raise ValueError(f"{type(model).__name__} has no place for the file's tensor '{prefix}weight'") from None


def _floats(matrix: functools.partial[Matrix]) -> Tensor:
    return Linear(matrix()).dequantize()
