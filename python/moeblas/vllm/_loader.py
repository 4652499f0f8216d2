"""Loads a model as vLLM does, but for the layers that moeblas takes."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .. import __version__, _handles
from .._model import Model
from .._names import PRECISIONS, instance, number_of
from .._weights import chosen_dense_type, type_info, type_that_fits
from ._dense import MoeblasRoundingMethod
from ._experts import MoeblasMoEMethod, Packing, obstacle

_logger = init_logger("vllm.moeblas")
_LOAD_FORMATS = ("auto", "hf", "safetensors", "gguf")
# The language model's attention, shared experts and dense layers. Models read other layers' weights without a method.
_ROUNDED = re.compile(r"(?!.*(vision|visual|audio)).*\blayers\.\d+\..*\b(qkv|[qkvo]|gate_up|down)_proj")


class Settings(dict[str, Any]):
    """Our entry of `additional_config`. A worker that unpickles it imports this module, and so learns the loader."""


def check_plugins(model: str) -> None:
    if str(model).endswith(".gguf") and importlib.util.find_spec("vllm_gguf_plugin") is None:
        raise ValueError("vLLM opens a GGUF file only with a plug-in of its own: pip install vllm-gguf-plugin")


def use_moeblas(config: Any) -> Any:
    """Checks the user's settings in a VllmConfig, and has its workers load with `Loader`."""
    given = instance(config.additional_config.get("moeblas", {}), dict, "moeblas in --additional-config")
    for name in given.keys() - {"type", "dense_type", "precision"}:
        raise ValueError(f"moeblas's settings are type, dense_type and precision, but --additional-config has {name!r}")
    if (load_format := config.load_config.load_format) not in _LOAD_FORMATS:
        raise ValueError(
            f"--quantization moeblas reads the model's files itself, so --load-format must be one of "
            f"{', '.join(_LOAD_FORMATS)}, but is {load_format}"
        )
    settings = Settings(type=None, dense_type=None, precision="auto", load_format=load_format)
    settings.update(given)
    number_of(settings["precision"], PRECISIONS, "precision")
    if settings["type"] is not None:
        type_info(settings["type"])
    settings["dense_type"] = chosen_dense_type(settings["type"], settings["dense_type"])
    config.additional_config = config.additional_config | {"moeblas": settings}
    config.load_config.load_format = "moeblas"
    return config


class FloatConfig(QuantizationConfig):
    """Stands for no quantization, since vLLM's layers ask for a method only if there is a config."""

    def get_name(self) -> str:
        return "moeblas"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> FloatConfig:
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


@contextlib.contextmanager
def offering_layers(config: Any, quantization: Any, take: Callable[[nn.Module, str], Any]) -> Iterator[None]:
    """While it lasts, `take` may give each new layer a method. If it does not, `quantization` chooses as usual."""
    before, usual = config.quant_config, quantization.get_quant_method
    quantization.get_quant_method = lambda layer, prefix: take(layer, prefix) or usual(layer, prefix)
    config.quant_config = quantization
    try:
        yield
    finally:
        del quantization.get_quant_method
        config.quant_config = before


class ExpertLayers:
    """Matches vLLM's layers of experts with the file's."""

    def __init__(self, files: Model, packing: Packing) -> None:
        self.files, self.packing = files, packing
        self.taken: set[int] = set()
        self.declined: dict[str, str] = {}
        if not files.moe_layers:
            raise ValueError(f"--quantization moeblas needs a model with experts, but {files.architecture} has none")

    def take(self, layer: nn.Module, prefix: str) -> MoeblasMoEMethod | None:
        if not isinstance(layer, RoutedExperts):
            return None
        found = re.search(r"\blayers\.(\d+)\.", prefix)
        if found is None or (index := int(found[1])) in self.taken:
            self.declined[prefix] = "its name does not tell which of the file's layers it is"
        elif layer.expert_map_manager.num_fused_shared_experts:
            self.declined[prefix] = "vLLM has put the shared experts among the routed ones"
        elif reason := obstacle(self.files, index, layer.moe_config):
            self.declined[prefix] = reason
        else:
            self.taken.add(index)
            return MoeblasMoEMethod(layer.moe_config, self.files, index, self.packing)
        return None

    def report(self, may_decline: bool) -> None:
        for prefix, reason in self.declined.items():
            if not (may_decline and self.taken):
                raise ValueError(f"moeblas cannot run {prefix}: {reason}")
            _logger.warning("%s keeps vLLM's own method: %s", prefix, reason)
        _logger.info("moeblas %s runs %d layers of experts on %s", __version__, len(self.taken), self.packing.device)


def round_dense(model: nn.Module, packing: Packing, with_head: bool) -> None:
    """Gives the loaded model's dense floats the method that quantizes and packs them."""
    if packing.dense_type is None or packing.dense_type == "float":
        return
    for name, layer in model.named_modules():
        wanted = with_head if isinstance(layer, ParallelLMHead) else _ROUNDED.fullmatch(name)
        floats = type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        if wanted and floats and (fitting := type_that_fits(packing.dense_type, layer.weight.shape[1])):
            layer.quant_method = MoeblasRoundingMethod(fitting, packing)


class SafetensorsLoader(DefaultModelLoader):
    def load(self, config: Any, model_config: Any, prefix: str, packing: Packing) -> nn.Module:
        folder, *_ = self._prepare_weights(model_config.model, None, model_config.revision, False, None)
        self.experts = ExpertLayers(Model(folder), packing)
        with offering_layers(config, config.quant_config or FloatConfig(), self.experts.take):
            return self.load_model(vllm_config=config, model_config=model_config, prefix=prefix)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        # vLLM can give a head another dtype only as floats.
        round_dense(model, self.experts.packing, model_config.head_dtype == model_config.dtype)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        self.experts.report(may_decline=True)
        ours = {name for name, info in self.experts.files._tensors.items() if info.expert_layer in self.experts.taken}
        return ((name, tensor) for name, tensor in super().get_all_weights(model_config, model) if name not in ours)


@register_model_loader("moeblas")
class Loader(BaseModelLoader):
    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        settings = vllm_config.additional_config["moeblas"]
        # Whatever the worker loads next, such as a draft model, is vLLM's own affair.
        vllm_config.load_config.load_format = settings["load_format"]
        kind: Any = SafetensorsLoader
        if settings["load_format"] == "gguf":
            from ._gguf import GgufLoader as kind
        packing = Packing(
            vllm_config.device_config.device, settings["type"], settings["precision"], settings["dense_type"]
        )
        model = kind(vllm_config.load_config).load(vllm_config, model_config, prefix, packing)
        # Compiled graphs hold handles. vLLM keeps graphs on disk, under a hash that includes this.
        settings["handles"] = [__version__, *_handles.describe()]
        return model

    def download_model(self, model_config: Any) -> None:
        raise NotImplementedError("moeblas downloads a model as it loads it")

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        raise NotImplementedError("moeblas loads weights only into a model that it makes")
