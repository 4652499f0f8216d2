"""Packed experts take no adapters. PEFT would leave that part of an adapter out, and at most warn."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import transformers
from torch import nn

# In the names of an adapter's tensors, and in none of a MoELayer's own.
_ADAPTER = re.compile(r"(^|\.)(experts|block_sparse_moe\.(in|out)put_linear)\.(.*\.)?(base_layer|lora_\w+|default)\b")


def refuse_adapters_on_experts(model: transformers.PreTrainedModel, parameters: list[str]) -> None:
    """`parameters` are those that the packed experts stand for."""
    guard = _Guard(model, parameters)
    model.load_adapter = guard.load_adapter
    model.register_load_state_dict_pre_hook(_check_state_dict)
    # A new adapter has no weights to give it away, and PEFT calls the outermost `forward` without its hooks.
    model.get_submodule(parameters[0].partition(".")[0]).register_forward_pre_hook(guard.check_targets)


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"the adapter changes {name!r}, and packed experts take no adapters: "
        "merge it into the float model before loading that, or leave the routed experts out of its targets"
    )


def _check_weights(names: Iterable[str]) -> None:
    for name in sorted(filter(_ADAPTER.search, names)):
        _refuse(name)


def _check_state_dict(module: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
    _check_weights(state_dict)


class _Guard:
    def __init__(self, model: transformers.PreTrainedModel | None, parameters: list[str]) -> None:
        # A cycle would keep the model's memory until the next garbage collection.
        self.model, self.parameters = weakref.ref(self if model is None else model), parameters

    def __reduce__(self) -> tuple[type[_Guard], tuple[Any, list[str]]]:
        model = self.model()
        return _Guard, (None if model is self else model, self.parameters)

    def check_targets(self, *_: Any) -> None:
        for config in getattr(self.model(), "peft_config", {}).values():
            for target in getattr(config, "target_parameters", None) or ():
                for name in self.parameters:
                    if f".{name}".endswith(f".{target}"):
                        _refuse(name)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        report = transformers.PreTrainedModel.load_adapter(self.model(), *args, **kwargs)
        self.check_targets()
        _check_weights(report.unexpected_keys)
        return report
