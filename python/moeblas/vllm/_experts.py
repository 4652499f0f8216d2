"""vLLM's method for a layer of routed experts. vLLM routes, runs the shared experts and adds up its workers' sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .._model import Model
from .._recipe import Recipe, Routing
from ..torch import MoELayer
from ._shares import share_of_width


@dataclass(frozen=True)
class Packing:
    """Where and how weights are packed."""

    device: torch.device
    type: str | None = None
    precision: str = "auto"
    dense_type: str | None = None


def with_constant_handle(module: Any) -> Any:
    """vLLM would take a handle that is a symbol in its graph for the batch size."""
    module._handle = module.packed._handle
    return module


def obstacle(files: Model, index: int, moe: Any) -> str | None:
    """Why the file's layer cannot stand in for vLLM's, whose FusedMoEConfig is `moe`."""
    try:
        count, _ = files._outline(index)
        stored = (count, *files.recipe(index, experts=[0]).experts.up.shape[1:])
    except ValueError as error:
        return str(error)
    wanted = (moe.num_logical_experts, moe.intermediate_size, moe.hidden_dim)
    return None if stored == wanted else f"the file's experts have shape {stored}, but vLLM's have {wanted}"


def _refuse_weights(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("moeblas reads the experts from the model's files, and cannot replace them afterwards")


class MoeblasMoEMethod(FusedMoEMethodBase):
    """Packs this worker's share straight from the model's files, so that vLLM never holds the originals."""

    def __init__(self, moe: Any, files: Model, index: int, packing: Packing) -> None:
        super().__init__(moe)
        if moe.is_lora_enabled:
            raise ValueError("--quantization moeblas cannot run LoRA adapters: merge them, or drop --enable-lora")
        self.files: Model | None = files
        self.index, self.packing = index, packing

    def _read(self, layer: nn.Module, experts: list[int] | None) -> Recipe:
        assert self.files is not None
        whole = self.files.recipe(self.index, experts=experts, type=self.packing.type).experts
        return Recipe(
            share_of_width(whole, self.moe.tp_rank, self.moe.tp_size),
            Routing(self.moe.experts_per_token),
            weight_on_input=layer.apply_router_weight_on_input,
        )

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._read(layer, [0])  # a cut or a type that cannot work says so before anything is loaded
        # An update of the weights looks for these names, and some models pass over a name that is missing.
        for name in ("w13_weight", "w2_weight"):
            layer.register_parameter(name, nn.Parameter(torch.empty(0), requires_grad=False))
            getattr(layer, name).weight_loader = _refuse_weights

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.files is None:
            _refuse_weights()
        own, self.slots = None, None
        if layer.expert_map is not None:
            slots = layer.expert_map.tolist()
            own = sorted((expert for expert, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
            # The last entry is for the id -1, which vLLM gives to padding.
            self.slots = torch.tensor([*slots, -1], dtype=torch.int32, device=self.packing.device)
        packed = MoELayer(self._read(layer, own), self.packing.device, precision=self.packing.precision)
        layer.moeblas = with_constant_handle(packed)
        self.files = None

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        return layer.moeblas(x, topk_ids if self.slots is None else self.slots[topk_ids], topk_weights)
