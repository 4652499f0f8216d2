"""One block whose experts are split between a GPU and the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array
from .._model import FilePath, Model
from .._names import instance, integer
from .._recipe import Experts, Recipe, named_arrays, replace_arrays
from .._weights import Quantized
from ._cache import ExpertCache, stored_bytes
from ._layer import MoELayer, torch_device
from ._parts import SpreadLayer


def busiest_experts(counts: Array, room: int) -> Tensor:
    """A boolean map of the `room` experts with the highest routing counts. Ties go to the lowest index.

    `counts` is (experts,), or (layers, experts) to share the room among layers.
    """
    counts = torch.as_tensor(counts).cpu()
    if integer(room, "room") < 0:
        raise ValueError(f"room must be 0 or more, but is {room}")
    chosen = torch.zeros(counts.numel(), dtype=torch.bool)
    chosen[counts.flatten().argsort(descending=True, stable=True)[:room]] = True
    return chosen.view(counts.shape)


def checked_map(on_device: Array, experts: int) -> Array:
    near = torch.as_tensor(on_device).cpu().numpy()
    if near.dtype != bool or near.shape != (experts,):
        raise ValueError(f"on_device must be {experts} booleans, but is {near.dtype} of shape {near.shape}")
    return near


def room_for(experts: Experts, on_device: Array) -> int:
    """The bytes of the experts that `on_device` names."""
    return stored_bytes(experts) * int(checked_map(on_device, experts.count).sum()) // experts.count


class _HostShare(MoELayer):
    """Released pickles name this class."""


def _in_order(numbers: Tensor, shares: list[Array]) -> Array:
    """Released files hold the card's share of the experts and then the host's, and each expert's number in both."""
    in_card, in_host = numbers[:-1].cpu().numpy().T
    return np.concatenate(shares)[np.where(in_card >= 0, in_card, in_host + (in_card >= 0).sum())]


class SplitLayer(SpreadLayer):
    """A block with an `ExpertCache` of its own, which has room for as many experts as `on_device` has True.

    Tokens, router and shared expert are on `device`. `options` are those of `MoELayer`. `counts` adds up how often each
    expert is chosen.
    """

    def __init__(self, recipe: Recipe, on_device: Array, device: Any = "cuda", **options: Any) -> None:
        device, experts = torch_device(device), instance(recipe, Recipe, "recipe").experts
        cache = options.pop("cache", None)
        if not checked_map(on_device, experts.count).all() and cache is None:
            cache = ExpertCache(room_for(experts, on_device), threads=options.get("threads", 0))
            experts = experts.select(range(experts.count))  # a copy, since the cache makes none
        super().__init__(recipe, device, options)
        self.stack = self.pack_share(recipe, experts, device, options | {"cache": cache})
        self.register_buffer("_tally", torch.zeros(experts.count + 1, dtype=torch.int64, device=device), False)

    @classmethod
    def from_file(
        cls,
        path: FilePath,
        layer: int,
        on_device: Array,
        device: Any = "cuda",
        *,
        type: str | None = None,
        **options: Any,
    ) -> SplitLayer:
        """As `MoELayer.from_file`."""
        return cls(Model(path).recipe(layer, type=type), on_device, device, **options)

    @property
    def counts(self) -> Tensor:
        return self._tally[:-1]

    def _count(self, ids: Tensor) -> None:
        rows = self.table_rows(ids, len(self.counts)).flatten()
        self._tally.index_add_(0, rows, self._tally.new_ones(()).expand(len(rows)))

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y = self.stack(x, ids, weights, float32=True)
        self._count(ids)
        return y if self.shared is None else y + self.shared_output(x)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if (numbers := state_dict.pop(f"{prefix}numbers", None)) is not None:
            shares: dict[str, list[Array]] = {}
            for start in f"{prefix}device_share.", f"{prefix}host_share.":
                for key in [key for key in state_dict if key.startswith(start)]:
                    shares.setdefault(key.removeprefix(start), []).append(state_dict.pop(key).cpu().numpy())
            for name, arrays in shares.items():
                state_dict[f"{prefix}stack.{name}"] = torch.from_numpy(_in_order(numbers, arrays))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (numbers := self._buffers.pop("numbers", None)) is None:
            return
        found = (self._modules.pop(name, None) or self.__dict__.pop(name) for name in ("device_share", "host_share"))
        layers = [layer for layer in found if layer is not None]
        recipes = [layer.packed.recipe() for layer in layers]

        def joined(name: str, first: Any) -> Any:
            arrays = [named_arrays(recipe)[name] for recipe in recipes]
            if isinstance(first, Quantized):
                return Quantized(first.type, _in_order(numbers, [array.blocks for array in arrays]), first.columns)
            return _in_order(numbers, arrays)

        recipe, threads = replace_arrays(recipes[0], joined), layers[0].threads
        cache = ExpertCache(room_for(recipe.experts, numbers[:-1, 0] >= 0), threads=threads)
        self.stack = MoELayer(recipe, numbers.device, precision=layers[0].precision, threads=threads, cache=cache)
