"""Which device each part of a model is on, and how a call gets from one to the next."""

from __future__ import annotations

import itertools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ..torch._layer import torch_device

DeviceMap = dict[str, torch.device]  # by the name of a module, or "" for the whole model

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
# Of a card's free memory. The rest is for activations, keys and values.
_SHARE_FOR_WEIGHTS = 0.85


def checked_map(device_map: Any) -> DeviceMap | None:
    """None for a map that is still to be chosen."""
    if isinstance(device_map, str) and device_map in _AUTOMATIC:
        return None if torch.cuda.is_available() else {"": torch.device("cpu")}
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    if not places or "disk" in places.values():
        raise ValueError(
            f"device_map must name CPUs and cards, but is {device_map!r}: "
            "with expert_cache, a GGUF file's experts are read from the disk as they are needed"
        )
    devices = {name: torch_device(place) for name, place in places.items()}
    return devices if len(set(devices.values())) > 1 else {"": next(iter(devices.values()))}


def loading_device(device_map: DeviceMap | None) -> torch.device:
    """For the float weights, until they are placed."""
    return device_map[""] if device_map is not None and len(device_map) == 1 else torch.device("cpu")


def device_of(device_map: DeviceMap, name: str) -> torch.device:
    """That of the longest name which this one starts with."""
    part = name
    while part not in device_map:
        if not part:
            raise ValueError(f'device_map has no device for {name}: name it, or give "" for all the rest')
        part = part.rpartition(".")[0]
    return device_map[part]


def room_on_cards() -> dict[torch.device, int]:
    """The current card comes first."""
    current = torch.cuda.current_device()
    room = {}
    for index in sorted(range(torch.cuda.device_count()), key=lambda index: index != current):
        idle = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        room[torch.device("cuda", index)] = int(_SHARE_FOR_WEIGHTS * (torch.cuda.mem_get_info(index)[0] + idle))
    return room


def spread(
    room: dict[torch.device, int], layers: dict[str, int], rest: int, experts: int
) -> tuple[DeviceMap, int | None]:
    """A map that takes as few cards as it can, and each card's expert cache if even all are too few.

    `layers` has each decoder layer's bytes, `rest` those of all else, and `experts` those of the routed experts alone.
    """
    first, total = next(iter(room)), sum(layers.values())
    room = room | {first: room[first] - rest}
    sums = list(itertools.accumulate(room.values()))
    # A layer cannot be cut, so each further card may waste one.
    fits = [total + index * max(layers.values()) <= enough for index, enough in enumerate(sums)]
    cards = list(room)[: fits.index(True) + 1] if any(fits) else list(room)
    device_map, before = {"": first}, 0
    for name, size in layers.items():
        middle = (before + size / 2) / total * sums[len(cards) - 1]
        card = next((card for card, enough in zip(cards, sums, strict=False) if middle <= enough), cards[-1])
        if card != first:
            device_map[name] = card
        room[card] -= size * (total - experts) // total
        before += size
    return device_map, None if any(fits) else max(min(room.values()), 0)


def place(model: nn.Module, device_map: DeviceMap) -> None:
    """Moves the parameters and buffers, which leaves packed weights where they are."""
    for name in device_map:
        if name and name not in dict(model.named_modules()):
            raise ValueError(f"device_map names {name!r}, but {type(model).__name__} has no such module")
    homes: dict[int, str] = {}
    for name, module in model.named_modules():
        for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            device = device_of(device_map, f"{name}.{key}".lstrip("."))
            if device_of(device_map, owner := homes.setdefault(id(tensor), name)) != device:
                raise ValueError(f"{owner} and {name} share their {key}, so device_map must give them one device")
            tensor.data = tensor.data.to(device)


def connect(model: nn.Module, device_map: DeviceMap) -> None:
    """Each module that the map names takes its arguments from any device, and gives its result back there."""

    def visit(name: str, module: nn.Module, device: torch.device) -> None:
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            crossing = Crossing(device)
            module.register_forward_pre_hook(crossing.enter, with_kwargs=True)
            module.register_forward_hook(crossing.leave)
            return
        for key, child in module.named_children():
            if f"{name}.{key}" not in device_map:
                visit(f"{name}.{key}", child, device)

    for name, device in device_map.items():
        visit(name, model.get_submodule(name), device)


def _moved(value: Any, device: torch.device) -> Any:
    """A cache of keys and values is left alone, since each layer's part of it is on that layer's device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    if isinstance(value, dict):
        return type(value)(**{key: _moved(item, device) for key, item in value.items()})
    return value


class Crossing:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.callers: dict[int, torch.device] = {}  # by thread

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self.callers[threading.get_ident()] = next((tensor.device for tensor in tensors), self.device)
        return _moved(args, self.device), _moved(kwargs, self.device)

    def leave(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        return _moved(result, self.callers.pop(threading.get_ident()))
