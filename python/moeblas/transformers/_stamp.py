"""Tells whether a parameter has changed since a copy of it was made, without reading its values."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook


class WatchedParameter(nn.Parameter):
    """Writes through its `data` count in its version, which those through an ordinary parameter's do not."""

    data = property(Tensor.detach, Tensor.data.__set__)


def can_stamp(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, WatchedParameter) and not tensor.is_inference()


# Its entry stands for the time since any optimizer's last step, because a fused one's does not count as a write.
_epoch: dict[str, object] = {"now": None}


class Stamp:
    def __init__(self, tensor: Tensor) -> None:
        tensor.__class__ = WatchedParameter
        # The alias keeps the memory, so that no other tensor can get its address.
        self.tensor, self.alias, self.version = tensor, tensor.detach(), tensor._version
        self.epoch = _epoch["now"] = _epoch["now"] or object()

    def holds(self, tensor: Tensor) -> bool:
        same = tensor is self.tensor and tensor.data_ptr() == self.alias.data_ptr()
        return same and tensor._version == self.version and self.epoch is _epoch["now"]


def _end_epoch(*_: Any) -> None:
    _epoch["now"] = None  # not a counter, which would make torch.compile trace a step again each time


register_optimizer_step_post_hook(_end_epoch)
