"""Packed experts that stand for transformers' stacks of float weights, so that PEFT can put a LoRA on them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..torch import MoELayer, SplitLayer
from ..torch._lora import Update, with_updates


class Adaptable(nn.Module):
    """PEFT looks for a stack among a module's own `named_parameters`, and reads only its shape, dtype and device.

    So this module lists a placeholder for each, which takes no memory. A model gathers its parameters and its
    state_dict in another way, and so has none of them.
    """

    def stand_for(self, stock: nn.Module) -> None:
        stacks = {name: stack for name, stack in stock.named_parameters(recurse=False) if stack.ndim == 3}
        self._stack_shapes = {name: tuple(stack.shape) for name, stack in stacks.items()}
        self._stack_dtype = stacks["down_proj"].dtype
        # PEFT reads `is_transposed`. Llama 4 lacks it although its stacks are, and its saved adapters follow that.
        self.is_transposed = getattr(stock, "is_transposed", False)
        self._inputs_first = getattr(stock, "is_transposed", True)
        self._interleaved = not getattr(stock, "is_concatenated", True)

    def _placeholder(self, name: str) -> nn.Parameter:
        if name not in self._stack_shapes:
            raise AttributeError(name)
        one = torch.full((), torch.nan, dtype=self._stack_dtype, device=self.device)
        return nn.Parameter(one.expand(self._stack_shapes[name]), requires_grad=False)

    gate_up_proj = property(lambda self: self._placeholder("gate_up_proj"))
    up_proj = property(lambda self: self._placeholder("up_proj"))  # of experts that have no gate
    down_proj = property(lambda self: self._placeholder("down_proj"))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        for name in self._stack_shapes:
            yield f"{prefix}.{name}" if prefix else name, self._placeholder(name)

    def update_of(self, name: str, left: Tensor, right: Tensor, scale: float) -> Update:
        """The update that adds `scale * left @ right` to a stack, as transformers stores that."""
        into, back = (left.mT, right.mT) if self._inputs_first else (right, left)
        if name != "gate_up_proj":
            return Update(into, back[None], scale)
        if self._interleaved:
            return Update(into, back.unflatten(1, (-1, 2)).movedim(2, 0), scale)
        return Update(into, back.unflatten(1, (2, -1)).movedim(1, 0), scale)

    def packed_layer(self) -> MoELayer:
        raise NotImplementedError

    def updated(self, x: Tensor, ids: Tensor, weights: Tensor, inner: Update | None, down: Update | None) -> Tensor:
        return with_updates(self.packed_layer(), x, ids, weights, inner, down)


class PackedExperts(Adaptable, MoELayer):
    def packed_layer(self) -> MoELayer:
        return self


class SplitExperts(Adaptable, SplitLayer):
    @property
    def device(self) -> torch.device:
        return self.stack.device

    def packed_layer(self) -> MoELayer:
        return self.stack

    def updated(self, x: Tensor, ids: Tensor, weights: Tensor, inner: Update | None, down: Update | None) -> Tensor:
        self._count(ids)
        return super().updated(x, ids, weights, inner, down)


def _adopt_wrapper(parent: nn.Module, name: str, module: Any) -> None:
    """PEFT's wrapper would add its update to the whole stack. This gives it our methods as it enters a model.

    PEFT has no hook for that which a model could set: its own belongs to the user's config, and is not saved with it.
    """
    if type(module).__name__ == "ParamWrapper" and isinstance(module.get_base_layer(), Adaptable):
        from ._peft import adopt

        adopt(module)


nn.modules.module.register_module_module_registration_hook(_adopt_wrapper)
