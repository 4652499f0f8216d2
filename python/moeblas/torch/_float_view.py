"""The `weight` of a quantized module, for code that takes it for an ordinary one, as PEFT and some models do."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from ._dense import QuantizedModule


class _Values:
    """A module's weight in floats, which a `FloatView` and its own views share."""

    def __init__(self, module: QuantizedModule) -> None:
        self.module = module

    @functools.cached_property
    def floats(self) -> Tensor:
        if "weight" in self.module._parameters:
            return self.module.weight.data
        with torch.inference_mode(False):  # since it may become a parameter
            return self.module.dequantize()

    def keep(self) -> nn.Parameter:
        if "weight" not in self.module._parameters:
            self.module._become_float(nn.Parameter(self.floats, requires_grad=False))
        return self.module.weight


class FloatView(Tensor):
    """Its shape, dtype and device cost nothing. Reading its values dequantizes them.

    Writing to it, or asking it for gradients, turns its module into PyTorch's own. Rounding the new values again would
    lose most of a small update, such as an adapter's.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_hf_initialized = True  # or transformers would fill it with random numbers
    _whole: _Values
    _part: Tensor | None

    @classmethod
    def of(cls, module: QuantizedModule, shape: tuple[int, ...], like: Tensor) -> FloatView:
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        view._whole, view._part = _Values(module), None
        return view

    def _floats(self) -> Tensor:
        return self._whole.floats if self._part is None else self._part

    def _view(self, part: Tensor) -> FloatView:
        view = Tensor._make_wrapper_subclass(
            FloatView, part.shape, part.stride(), part.storage_offset(), dtype=part.dtype, device=part.device
        )
        view._whole, view._part = self._whole, part
        return view

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain_args, plain_kwargs = tree_map_only(FloatView, FloatView._floats, (args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        for place, formal in enumerate(operator._schema.arguments):
            given = args[place] if place < len(args) else (kwargs or {}).get(formal.name)
            if isinstance(given, FloatView) and formal.alias_info is not None:
                if not formal.alias_info.is_write:
                    return tree_map_only(Tensor, given._view, result)
                given._whole.keep()
                return given
        return result

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        self._whole.keep().data = values._floats() if isinstance(values, FloatView) else values

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return self._whole.keep().requires_grad_() if requires_grad else self

    # PyTorch does not dispatch these.

    def numpy(self, *, force: bool = False) -> Any:
        values = self._floats().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self._floats().tolist()

    def data_ptr(self) -> int:
        return self._floats().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._floats().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self._floats())
