"""Layers whose routed experts stay in host memory, and share a budget on the card: moeblas/cache.h."""

from __future__ import annotations

import copy
import dataclasses
import re
import threading
import weakref
from typing import Any, NamedTuple

import torch

from .. import _core, _handles, _layer
from .._devices import open_device
from .._names import PRECISIONS, integer, number_of
from .._recipe import Recipe, named_arrays, to_native
from .._weights import Quantized, Weights
from ._operators import variable_handle


def byte_count(size: int | str, name: str) -> int:
    """From a number of bytes, or from a text such as "4GiB" or "500 MB"."""
    if not isinstance(size, str):
        count = integer(size, name)
    elif found := re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMGT])(i?)B\s*", size, re.IGNORECASE):
        count = int(float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2].upper()) + 1))
    else:
        count = -1
    if count < 0:
        raise ValueError(f'{name} must be a number of bytes, or a size such as "4GiB" or "500MB", but is {size!r}')
    return count


def stored_bytes(part: Any) -> int:
    """Of a portable recipe, or of its experts."""
    return sum(
        (value.blocks if isinstance(value, Quantized) else value).nbytes for value in named_arrays(part).values()
    )


class CacheStatistics(NamedTuple):
    """Since the cache last took a layer in. A pair is a token and one of its experts."""

    slots: int
    slot_bytes: int
    pairs: int
    missed_pairs: int  # whose expert was not on the card when the call began
    host_pairs: int  # those of them that the CPU multiplied, while the others' experts were uploaded in time
    uploads: int


class ExpertCache:
    """`size` of a card's memory, for the busiest routed experts of all the layers that are given it as their `cache`.

    The card multiplies the experts that it has, while `threads` of the CPU multiply the others. They are as many as
    PyTorch's, unless they are given. Make the layers in the order in which they run. Layers on several cards have
    `size` on each.
    """

    def __init__(self, size: int | str, *, threads: int = 0) -> None:
        self.size, self.threads, self._places = byte_count(size, "size"), integer(threads, "threads"), 0
        self._start()

    def _start(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by place
        self._cards: dict[str, _Card] = {}
        self._lock = threading.RLock()

    def _new_place(self) -> int:
        with self._lock:
            self._places += 1
            return self._places

    def _members(self, device: str | None = None) -> list[Any]:
        modules = (module for _, module in sorted(self._modules.items()))
        return [module for module in modules if device in (None, module.packed.device)]

    def _update(self, place: int, module: Any) -> None:
        """After a module was packed anew, wherever it now is. The library's cache is made again when it is needed."""
        with self._lock:
            self._modules.pop(place, None)
            if self._cards:
                self._cards = {}
                for other in self._members():
                    # So that torch.compile records its CUDA graphs again.
                    other.packed._handle = _handles.register(other.packed)
                    other._handle = variable_handle(other.packed)
            if isinstance(module.packed, CachedLayer):
                self._modules[place] = module

    def _card(self, device: str) -> _Card:
        with self._lock:
            if device not in self._cards:
                self._cards[device] = _Card(self, [module.packed for module in self._members(device)])
            return self._cards[device]

    def open(self) -> None:
        """Takes the card's memory and times the link, which the first call of a layer otherwise does."""
        for module in self._members():
            self._card(module.packed.device)

    def statistics(self) -> CacheStatistics:
        """Summed over the cards, but for `slot_bytes`, which is the largest."""
        self.open()
        cards = [CacheStatistics(*card.native.statistics()) for card in self._cards.values()]
        total = CacheStatistics(*map(sum, zip([0] * len(CacheStatistics._fields), *cards, strict=True)))
        return total._replace(slot_bytes=max((card.slot_bytes for card in cards), default=0))

    def __getstate__(self) -> dict[str, Any]:
        return {"size": self.size, "threads": self.threads, "_places": self._places}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __repr__(self) -> str:
        return f"ExpertCache({self.size} bytes, {len(self._modules)} layers)"


class _Card:
    """The library's cache on one card."""

    def __init__(self, cache: ExpertCache, layers: list[CachedLayer]) -> None:
        first = layers[0]
        if len(options := {(layer.precision, layer._chosen_kernels) for layer in layers}) > 1:
            raise ValueError(f"a cache's layers must have one precision and one choice of kernels, but have {options}")
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call a cache's layer once before you capture it in a CUDA graph")
        self.native = _core.Cache(
            open_device(first.device, first._threads, first._chosen_kernels),
            open_device("cpu", cache.threads or torch.get_num_threads()),
            [(to_native(layer._stored), layer.routing._fields) for layer in layers],
            cache.size,
            number_of(first.precision, PRECISIONS, "precision"),
        )
        self.layers = {layer._place: self.native.layer(index) for index, layer in enumerate(layers)}
        self.device, self.lock = torch.device(first.device), threading.Lock()
        self.stream = torch.cuda.current_stream(self.device)
        # The library's cache must outlive its calls.
        weakref.finalize(self, lambda device, _: torch.cuda.synchronize(device), self.device, self.native)

    def run(self, place: int, *arguments: Any) -> Any:
        """Calls must follow one another, whichever threads and streams they come from."""
        with self.lock:
            if torch._C._cuda_getCurrentRawStream(self.device.index) != self.stream.cuda_stream:
                earlier, self.stream = self.stream, torch.cuda.current_stream(self.device)
                if not torch.cuda.is_current_stream_capturing():
                    self.stream.wait_stream(earlier)
            return self.layers[place].run(*arguments)


class _Member:
    """Stands for the library's layer, which exists only once the cache knows all of them."""

    def __init__(self, cache: ExpertCache, device: str, place: int) -> None:
        self.cache, self.device, self.place = cache, device, place

    def run(self, *arguments: Any) -> Any:
        return self.cache._card(self.device).run(self.place, *arguments)

    def kernels(self) -> str:
        return self.cache._card(self.device).layers[self.place].kernels()


class CachedLayer(_layer.MoELayer):
    """It keeps its recipe, and makes no copy of the routed experts."""

    def __init__(
        self, recipe: Recipe, device: str, cache: ExpertCache, place: int, precision: str, threads: int, kernels: str
    ) -> None:
        number_of(precision, PRECISIONS, "precision")
        self._describe(recipe, open_device(device, threads, kernels).name, precision, threads, kernels)
        self._stored, self._packed, self._place = recipe, recipe, place
        self._native: Any = _Member(cache, self.device, place)
        if recipe.hash_router is not None:  # which the module multiplies itself
            hash_router = Weights(recipe.hash_router, device, threads=threads, kernels=kernels)
            self._packed = dataclasses.replace(recipe, hash_router=hash_router)

    @property
    def nbytes(self) -> int:
        """The memory of its weights, most of which is the host's. The cache's own is not counted."""
        return stored_bytes(self._stored)

    def recipe(self) -> Recipe:
        return copy.deepcopy(self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("pickle the module that has this layer, and not the layer alone")
