"""Experts split between a GPU and the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array
from .._model import FilePath, Model
from .._names import instance, integer
from .._recipe import Recipe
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


class _HostShare(MoELayer):
    """Stays on the CPU when its model moves."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoELayer:
        return self


class SplitLayer(SpreadLayer):
    """A block with some routed experts on `device` and the others on the CPU, both working at once.

    `on_device` has a boolean for each expert. Tokens, router and shared expert are on `device`. `options` are those of
    `MoELayer`. `counts` adds up how often each expert is chosen, for `busiest_experts`.
    """

    def __init__(self, recipe: Recipe, on_device: Array, device: Any = "cuda", **options: Any) -> None:
        device = torch_device(device)
        near = torch.as_tensor(on_device).cpu().numpy()
        experts = instance(recipe, Recipe, "recipe").experts
        if near.dtype != bool or near.shape != (experts.count,):
            raise ValueError(f"on_device must be {experts.count} booleans, but is {near.dtype} of shape {near.shape}")
        super().__init__(recipe, device, options)
        self.device_share = self.host_share = None
        if near.any():
            self.device_share = self.pack_share(recipe, experts.select(np.flatnonzero(near)), device, options)
        if not near.all():
            self.host_share = self.pack_share(recipe, experts.select(np.flatnonzero(~near)), "cpu", options, _HostShare)
        # Each expert's number in the device's share and in the host's, or -1.
        numbers = [np.append(np.where(share, share.cumsum() - 1, -1), -1) for share in (near, ~near)]
        self.register_buffer("numbers", torch.tensor(np.stack(numbers, -1), dtype=torch.int32, device=device))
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
        self._tally.index_add_(0, ids.flatten(), self._tally.new_ones(()).expand(ids.numel()))

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.device != self.numbers.device:
            raise ValueError(f"x must be on {self.numbers.device}, but is on {x.device}")
        ids = self.table_rows(ids, len(self.counts))
        device_ids, host_ids = self.numbers[ids].unbind(-1)
        # The copies go first, so that the host waits for them alone, and works while the device does.
        if self.host_share is not None:
            on_host = [tensor.to("cpu", non_blocking=True) for tensor in (x, host_ids, weights)]
            copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None
        y = self.shared_output(x)
        if self.device_share is not None:
            y = y + self.device_share(x, device_ids, weights, float32=True)
        self._count(ids)
        if self.host_share is not None:
            if copied is not None:
                copied.synchronize()
            y = y + self.host_share(*on_host, float32=True).to(x.device, non_blocking=True)
        return y
