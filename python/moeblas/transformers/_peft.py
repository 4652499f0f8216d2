"""PEFT's LoRA on a stack of packed experts. Its parameters, names and saved files are those of PEFT's own wrapper."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from .._recipe import Experts
from .._weights import Quantized, dequantize, portable, quantize, type_info
from ..torch._lora import Update
from ._stamp import Stamp, can_stamp

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


# PEFT knows its wrappers by this name.
class ParamWrapper(lora.ParamWrapper):
    """One stack's adapters. Those of gate and up may be inside those of down, and the outermost runs both."""

    _unmerged: dict[str, Any]  # while it is merged: the stack as it was loaded
    _copies: dict[str, tuple[Stamp, Tensor]]  # by adapter

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, adapter_names: list[str] | None = None) -> Tensor:
        if adapter_names is not None:
            raise ValueError("adapters on the experts apply to the whole batch, so they take no adapter_names")
        updates: dict[bool, Update | None] = {False: None, True: None}
        layer = self
        while isinstance(layer, ParamWrapper):
            updates[layer.parameter_name == "down_proj"] = layer._active_update()
            layer = layer.base_layer
        if updates[False] is None and updates[True] is None:
            return layer(x, ids, weights)
        return layer.updated(x, ids, weights, updates[False], updates[True])

    def _active_update(self) -> Update | None:
        if self.disable_adapters and self.merged:
            self.unmerge()
        return None if self.disable_adapters or self.merged else self._update(self.active_adapters)

    def _update(self, adapters: list[str]) -> Update | None:
        """The sum of those that this stack has."""
        experts, updates = self.get_base_layer(), []
        for name in adapters:
            if name in self.lora_A:
                a = self.lora_A[name].weight.unflatten(0, (self.num_experts, -1))
                b = self._by_expert(name, self.lora_B[name].weight)
                factors = (a.mT, b.mT) if experts.is_transposed else (b, a)
                updates.append(experts.update_of(self.parameter_name, *factors, self.scaling[name]))
        return functools.reduce(Update.plus, updates) if updates else None

    def _by_expert(self, name: str, weight: Tensor) -> Tensor:
        """PEFT interleaves the experts' B value by value, so a CPU reads all for each. Inference keeps a copy."""
        stack = weight.unflatten(1, (-1, self.num_experts)).movedim(2, 0)
        if torch.compiler.is_compiling() or weight.is_cuda:
            return stack
        if stack.requires_grad and torch.is_grad_enabled() or not can_stamp(weight):
            self._copies = {}
            return stack
        if name not in self._copies or not self._copies[name][0].holds(weight):
            with torch.inference_mode(False):
                self._copies[name] = Stamp(weight), stack.detach().contiguous()
        return self._copies[name][1]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copies": {}}

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Every merge is safe: one that meets a value that is not finite leaves the stack as it was."""
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        update, layer = self._update(self.merged_adapters + names), self.get_base_layer().packed_layer()
        if not names or update is None:
            return
        if not (update.into.isfinite().all() and update.back.isfinite().all()):
            raise ValueError(f"the adapters {names} hold values that are not finite, so they cannot be merged")
        # Each merge starts from the weights as they were loaded, so that they are rounded once and can come back.
        original = self._unmerged if self.merged else self._fields(layer.packed.recipe().experts)
        _repack(layer, _merged(original, update.to(torch.device("cpu"))))
        self._unmerged = original
        self.merged_adapters += names

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("no adapter is merged, so there is nothing to unmerge", stacklevel=2)
            return
        _repack(self.get_base_layer().packed_layer(), self._unmerged)
        self.merged_adapters.clear()
        del self._unmerged

    def _fields(self, experts: Experts) -> dict[str, Any]:
        names = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}[self.parameter_name]
        return {field: getattr(experts, field) for name in names for field in (name, f"{name}_scales")}


def adopt(wrapper: lora.ParamWrapper) -> None:
    if wrapper.get_base_layer().packed_layer().packed._packed.experts.up_order is not None:
        raise NotImplementedError(
            "experts in GPTQ's act-order take no adapters, because loading reorders their inner channels: "
            "use a checkpoint without act-order, or leave the routed experts out of the adapter's targets"
        )
    wrapper.__class__, wrapper._copies = ParamWrapper, {}


def merged_type(stored: str) -> str:
    """Stored weights already lie on their type's grid, so rounding to it again would take a small update away."""
    info = type_info(stored)
    if stored in _FLOATS:
        return stored
    return "q8_0" if info.block_bytes < info.block_values and info.columns_multiple % 32 == 0 else "bf16"


def _merged(fields: dict[str, Any], update: Update) -> dict[str, Any]:
    """One matrix at a time is held as floats."""
    result: dict[str, Any] = {}
    for name, back in zip(list(fields)[::2], update.back, strict=True):
        stack, scales = fields[name], fields[f"{name}_scales"]
        type = merged_type(stack.type)
        blocks = np.empty((*stack.shape[:-1], type_info(type).row_bytes(stack.columns)), np.uint8)
        for expert, stored in enumerate(stack.blocks):
            values = torch.from_numpy(dequantize(Quantized(stack.type, stored, stack.columns)))
            factor = 1.0 if scales is None else float(scales[expert])
            values.addmm_(back[expert].float(), update.into[expert].float(), beta=factor, alpha=update.scale)
            blocks[expert] = (portable(values.to(_FLOATS[type])) if type in _FLOATS else quantize(values, type)).blocks
        result |= {name: Quantized(type, blocks, stack.columns), f"{name}_scales": None}
    return result


def _repack(layer: Any, fields: dict[str, Any]) -> None:
    recipe = layer.packed.recipe()
    experts = dataclasses.replace(recipe.experts, **fields)
    layer._pack(dataclasses.replace(recipe, experts=experts), layer.device, kernels=layer.packed._chosen_kernels)
