"""Puts packed modules into a model of transformers. Both ways to load a model go through here.

A model is built without weights. `Packer` takes out the weights that it will pack, transformers loads the rest, and
`finish` packs. So no packed weight ever passes through floats.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Protocol

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._arrays import Array
from .._model import Matrix
from .._recipe import Recipe
from .._weights import quantize, type_info, type_that_fits
from ..torch import Embedding, ExpertCache, Linear
from ..torch._split import room_for
from ._adapters import PackedExperts, SplitExperts
from ._attention import join_projections
from ._block import fuse, with_router
from ._classes import combined
from ._config import MoeblasConfig
from ._llama4 import Llama4Block
from ._placement import DeviceMap, connect, device_of, place, room_on_cards, spread
from ._weights import FLOAT_TYPES, LazyTensor

# Rounding these would change which experts are chosen, or save next to nothing.
_ROUTING = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


class Source(Protocol):
    config: transformers.PreTrainedConfig
    # Whether the tensors have a file's names, which transformers maps to its own.
    needs_renaming: bool
    # What reads the routed experts: a Model, or something with its `recipe` and `_outline`.
    files: Any

    def tensors(self, model: transformers.PreTrainedModel, moe_layers: set[int]) -> dict[str, LazyTensor]: ...


class Packer:
    def __init__(self, model: transformers.PreTrainedModel, source: Source, config: MoeblasConfig) -> None:
        self.files, self.config = source.files, config
        self.layers, self.stock_experts = expert_modules(model), {}
        for name, layer in self.layers.items():
            self.files._outline(layer)  # a layer that cannot run says why before anything is loaded
            self.stock_experts[name] = model.get_submodule(name)
            model.set_submodule(name, _placeholder(self.stock_experts[name]))
        # What is left for transformers to load, and the dense weights that are not.
        self.floats = source.tensors(model, set(self.layers.values()))
        self.dense: dict[str, LazyTensor] = {}
        self.packable = [] if config.dense_type == "float" else _packable(model)
        self._take_dense(model, _model_names(model, self.floats) if source.needs_renaming else {})

    def _take_dense(self, model: transformers.PreTrainedModel, renamed: dict[str, str]) -> None:
        stored = {renamed.get(key, key): key for key in self.floats}
        ties = model.all_tied_weights_keys
        for tie in ties.items():
            modules = {name.removesuffix(".weight") for name in tie}
            if not modules <= set(self.packable):
                self.packable = [name for name in self.packable if name not in modules]
            for name, other in (tie, tie[::-1]):
                if name not in stored and other in stored:
                    stored[name] = stored[other]
        taken = set()
        for name in self.packable:
            module, tensor = model.get_submodule(name), self.floats.get(stored.get(f"{name}.weight", ""))
            if tensor is None or tensor.matrix is None or self._type_for(tensor.type, module.weight.shape[1]) is None:
                continue
            self.dense[name] = tensor
            taken.add(stored[f"{name}.weight"])
            # No longer a parameter, but still there for code that initializes the model.
            weight = module._parameters.pop("weight").data
            module.weight, weight._is_hf_initialized = weight, True
        self.floats = {key: tensor for key, tensor in self.floats.items() if key not in taken}
        if any(name.removesuffix(".weight") in self.dense for tie in ties.items() for name in tie):
            for module in model.modules():
                if isinstance(module, transformers.PreTrainedModel):
                    module._tied_weights_keys, module.all_tied_weights_keys = {}, {}

    def _type_for(self, stored: str, columns: int) -> str | None:
        """None for a matrix that stays a parameter."""
        if stored not in FLOAT_TYPES:
            return stored if columns % type_info(stored).columns_multiple == 0 else None
        return None if self.config.dense_type is None else type_that_fits(self.config.dense_type, columns)

    def _spread(self, model: transformers.PreTrainedModel) -> tuple[DeviceMap, int | None]:
        """Over the cards, by what each part will take there."""
        sizes = {name: tensor.nbytes for name, tensor in model.named_parameters()}
        for name in self.packable:
            module, tensor = model.get_submodule(name), self.dense.get(name)
            rows, columns = module.weight.shape
            type = self._type_for("f32" if tensor is None else tensor.type, columns)
            packed = type is not None and isinstance(module, nn.Linear)
            sizes[f"{name}.weight"] = rows * type_info(type).row_bytes(columns) if packed else module.weight.nbytes
        # Reading every layer would take long where that converts it. So the first stands for all, in its widest type.
        first = self.files.recipe(min(self.layers.values())).experts
        types = [self.config.type] if self.config.type else [first.up.type, first.down.type]
        each = max(info.block_bytes / info.block_values for info in map(type_info, types))
        experts = {
            name: int(each * sum(stack.numel() for stack in stock.parameters()))
            for name, stock in self.stock_experts.items()
        }
        prefix = re.split(r"(?<=layers\.)(?=\d)", min(self.layers))[0]
        layers: dict[str, int] = dict.fromkeys((prefix + key for key in model.get_submodule(prefix[:-1])._modules), 0)
        rest = 0
        for name, size in (sizes | experts).items():
            if name.startswith(prefix):
                layers[prefix + name.removeprefix(prefix).partition(".")[0]] += size
            else:
                rest += size
        return spread(room_on_cards(), layers, rest, sum(experts.values()))

    def finish(
        self, model: transformers.PreTrainedModel, device_map: DeviceMap | None, on_device: Array = None
    ) -> None:
        """Without a map, it chooses one."""
        model.eval()
        size = self.config.expert_cache
        if size is not None and device_map is not None and all(on.type == "cpu" for on in device_map.values()):
            raise ValueError("expert_cache is memory on a card, but the model is all on the CPU: pass a CUDA device")
        if device_map is None:
            device_map, needed = self._spread(model)
            size = needed if size is None else size
            place(model, device_map)
        elif len(device_map) > 1:
            place(model, device_map)
        cache = None if size is None and on_device is None else ExpertCache(size or 0)
        tied = {name.removesuffix(".weight") for tie in model.all_tied_weights_keys.items() for name in tie}
        # A head and its embedding follow each other, so that a matrix which they share is rounded once.
        dense = sorted(set(self.packable) - tied, key=lambda name: (id(self.dense.get(name)), name))
        rounded = functools.lru_cache(1)(self._rounded)
        with transformers.logging.tqdm(total=len(dense) + len(self.layers), desc="Packing weights") as progress:
            for name in dense:
                self._pack_dense(model, name, device_of(device_map, name), rounded)
                progress.update(1)
            rounded.cache_clear()
            for name, layer in self.layers.items():
                self._pack_experts(model, name, device_map, cache, None if on_device is None else on_device[layer])
                progress.update(1)
        model.eval()
        # Only now, since trying a block opens the cache.
        verdicts: dict[str, bool | None] = {}
        for name in self.layers:
            if on_device is None and model.get_submodule(name).packed._packed.router is not None:
                fuse(model.get_submodule(name.rpartition(".")[0]), verdicts)
        join_projections(model)
        if cache is not None:
            cache.open()
        if len(device_map) > 1:
            connect(model, device_map)
            model.hf_device_map = device_map

    def _rounded(self, tensor: LazyTensor, type: str) -> Matrix:
        assert tensor.matrix is not None
        matrix = tensor.matrix()
        if matrix.weights.type == type:
            return matrix
        values = torch.from_numpy(matrix.weights.blocks).view(FLOAT_TYPES[matrix.weights.type])
        return matrix._replace(weights=quantize(values, type))

    def _pack_dense(self, model: nn.Module, name: str, device: torch.device, rounded: Any) -> None:
        stock, tensor = model.get_submodule(name), self.dense.get(name)
        shape, dtype = tuple(stock.weight.shape), stock.weight.dtype
        if (type := self._type_for("f32" if tensor is None else tensor.type, shape[1])) is None:
            return
        try:
            # transformers has loaded those that it had to cut or join.
            matrix = Matrix(quantize(stock.weight.detach().cpu(), type)) if tensor is None else rounded(tensor, type)
        except ValueError as error:
            raise ValueError(f"{name}.weight: {error}") from None
        if matrix.weights.shape != shape:
            raise ValueError(f"the model's {name}.weight has shape {shape}, but the file's has {matrix.weights.shape}")
        if isinstance(stock, nn.Linear):
            packed = Linear(matrix, stock.bias, device, dtype=dtype, precision=self.config.precision)
        else:
            packed = _embedding_like(stock, Embedding(matrix, stock.padding_idx, device, dtype=dtype))
        packed._is_hf_initialized = True
        model.set_submodule(name, packed)

    def _pack_experts(
        self, model: nn.Module, name: str, device_map: DeviceMap, cache: ExpertCache | None, on_device: Array
    ) -> None:
        whole, block_name = self.files.recipe(self.layers[name], type=self.config.type), name.rpartition(".")[0]
        # transformers keeps its own router and shared expert, so that adapters and auxiliary losses find them.
        recipe = Recipe(whole.experts, whole.routing, weight_on_input=whole.weight_on_input)
        block, device = model.get_submodule(block_name), device_of(device_map, name)
        options: dict[str, Any] = {"precision": self.config.precision, "cache": cache}
        experts: PackedExperts | SplitExperts
        if on_device is None:
            if not any(key.startswith(f"{block_name}.") for key in device_map):
                recipe = with_router(recipe, block)
            experts = PackedExperts(recipe, device, **options)
            experts._ids_fit_int32, experts._copies = True, ("router", "router_bias", "selection_bias")
        else:
            assert cache is not None
            experts = SplitExperts(recipe, on_device, device, **options)
            cache.size += room_for(recipe.experts, on_device)
        experts.stand_for(self.stock_experts[name])
        model.set_submodule(name, experts)
        if recipe.weight_on_input:
            model.set_submodule(block_name, Llama4Block(block))


def _placeholder(experts: nn.Module) -> nn.Module:
    """It has no parameters, but their names are still there for code that initializes the model."""
    module = nn.Identity()
    for name, parameter in experts.named_parameters(recurse=False):
        setattr(module, name, parameter.data)
        getattr(module, name)._is_hf_initialized = True
    return module


def expert_modules(model: nn.Module) -> dict[str, int]:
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


def _packable(model: transformers.PreTrainedModel) -> list[str]:
    """The language model's linear layers and its embedding, but for those that transformers keeps in float32."""
    inside, embedding = {*model.get_decoder().modules(), model.get_output_embeddings()}, model.get_input_embeddings()
    delicate = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    return [
        name
        for name, module in model.named_modules()
        if module in inside
        and (type(module) is nn.Linear or (module is embedding and _only_looks_up(module)))
        and not _ROUTING.search(name)
        and not any(re.search(pattern.replace("*", ".*"), f"{name}.weight") for pattern in delicate)
    ]


def _only_looks_up(module: nn.Module) -> bool:
    return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


def _embedding_like(stock: nn.Module, packed: Embedding) -> Embedding:
    """A subclass keeps its own forward, which calls the packed one."""
    if type(stock) is not nn.Embedding:
        kind: Any = type(stock)
        packed.__class__ = combined(kind, (kind, Embedding))
        packed.__dict__.update(
            {key: value for key, value in vars(stock).items() if key not in ("weight", "_parameters")}
        )
    return packed


def _model_names(model: transformers.PreTrainedModel, tensors: dict[str, LazyTensor]) -> dict[str, str]:
    """The model's name for each of a file's tensors, or "" for one that transformers converts."""
    mapping, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    names = {}
    for key in sorted(tensors, key=transformers.core_model_loading.dot_natural_key):
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        names[key] = key if name not in own and key in own else "" if converted else name
    return names
