from __future__ import annotations

from typing import NamedTuple

from . import _core
from ._names import instance, integer


class DeviceInfo(NamedTuple):
    name: str
    description: str
    kernels: str
    memory_bytes: int


def devices() -> list[DeviceInfo]:
    """The devices that can be opened. Those of a missing driver are left out."""
    return [DeviceInfo(*fields) for fields in _core.devices()]


def unusable_devices() -> dict[str, str]:
    """The devices that are present but cannot be opened, each with the reason."""
    return _core.unusable_devices()


_open: dict[tuple[str, int, str], _core.Device] = {}


def open_device(name: object, threads: int = 0, kernels: str = "") -> _core.Device:
    """Each device is opened once, so that all of its weights can meet in one call."""
    key = (str(name), threads, kernels)
    if key not in _open:
        device = _core.Device(key[0], integer(threads, "threads"), instance(kernels, str, "kernels"))
        _open[key] = _open.setdefault((device.name, threads, kernels), device)
    return _open[key]
