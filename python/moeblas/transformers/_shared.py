"""A block's shared expert as one fused product, whose result the routed experts' call adds before it rounds.

It runs on the weights of the expert's own linear layers. So there is no second copy, and adapters still find them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._names import ACTIVATIONS, PRECISIONS
from ..torch import Linear
from ._classes import is_plain, settings_of

_PARTS = ("gate_proj", "up_proj", "down_proj")


class SharedExpert:
    def __init__(self, block: nn.Module, name: str) -> None:
        module, experts = block._modules[name], block.experts.packed._packed.experts
        self.name, self.kind, self.settings = name, type(module), settings_of(module)
        self.children = {name: type(child) for name, child in module.named_children()}
        self.activation = ACTIVATIONS.index(experts.activation), experts.limit, experts.alpha

    @classmethod
    @torch.no_grad()
    def of(cls, block: nn.Module, name: str) -> SharedExpert | None:
        """None unless the module computes what a routed expert would, on values large enough to meet any limit."""
        shared, module = cls(block, name), block._modules[name]
        if not (parts := shared.linear_layers(module)):
            return None
        x = 8 * torch.randn((4, parts[-1].out_features), generator=torch.Generator().manual_seed(0), device="cpu")
        x, usual = x.to(block.experts.device, torch.float32), parts[0]._precision
        for part in parts:
            part._precision = PRECISIONS.index("f32")
        with torch.autocast(x.device.type, enabled=False):
            expected, got = module(x), shared.product(parts, x, None)
        for part in parts:
            part._precision = usual
        return shared if expected.shape == got.shape and (expected - got).norm() <= 1e-4 * expected.norm() else None

    def linear_layers(self, module: Any) -> list[Linear]:
        """Gate if there is one, up and down; or none, if anything but their products might matter."""
        if not is_plain(module, self.kind, self.settings):
            return []
        children = module._modules
        if not all(is_plain(children.get(name), kind, {}) for name, kind in self.children.items()):
            return []
        parts = [children.get(name) for name in _PARTS[_PARTS[0] not in children :]]
        for part in parts:
            if type(part) is not Linear or part._parameters["bias"] is not None or part._order is not None:
                return []
            if part._scale != 1 or part.packed.device != parts[0].packed.device:
                return []
            if part.packed._threads != parts[0].packed._threads:  # which means another open device
                return []
        return parts

    def product(self, parts: list[Linear], x: Tensor, shares: Tensor | None) -> Tensor:
        *gate, up, down = (part.packed._native for part in parts)
        arguments = x.contiguous(), shares, *self.activation, parts[0]._precision
        return _core.feed_forward(gate[0] if gate else None, up, down, *arguments)

    def run(self, modules: dict[str, Any], x: Tensor) -> Tensor | None:
        """In float32, from the block's modules. None if they have to run themselves."""
        gate = modules.get("shared_expert_gate")
        if not (parts := self.linear_layers(modules[self.name])) or (gate is not None and torch.is_grad_enabled()):
            return None
        return self.product(parts, x, None if gate is None else gate(x).float().sigmoid())
