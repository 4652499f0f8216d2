"""Loads the weights that stay floats. Each parameter comes from the file, and each of the file's tensors is used
or is known to be unused. Anything else is an error."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import EllipsisType

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from .._arrays import Array
from .._model import Matrix, Model

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Like a slice of a safetensors file, which transformers reads with `[...]` when its turn comes."""

    read: Callable[[], torch.Tensor]
    # For a matrix that can also be read as it is stored, and its type then.
    matrix: Callable[[], Matrix] | None = None
    type: str = "f32"

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        return self.read()

    def with_rows(self, rows: Array) -> LazyTensor:
        """Only these rows, in this order. Blocks never span rows, so a quantized matrix stays one."""

        def matrix() -> Matrix:
            assert self.matrix is not None
            whole = self.matrix()
            return whole._replace(weights=replace(whole.weights, blocks=whole.weights.blocks[rows]))

        return LazyTensor(lambda: self.read()[torch.as_tensor(rows)], self.matrix and matrix, self.type)


def lazy_tensor(files: Model, name: str) -> LazyTensor:
    """One of the file's tensors. "NAME.weight" is the linear layer NAME, whichever tensors that is stored as."""

    def read() -> torch.Tensor:
        return torch.from_numpy(files.values(name))

    if not name.endswith(".weight") or len(files.shapes.get(name, (1, 1))) != 2:
        return LazyTensor(read)
    stored = files._tensors.get(name)
    type = stored.type if stored and stored.type in FLOAT_TYPES else files._native.matrix(os.fsencode(name))[0]
    return LazyTensor(read, lambda: files.matrix(name), type)


def other_tensors(files: Model, moe_layers: set[int], layers: int) -> list[str]:
    """The file's tensors, without the routed experts of `moe_layers` and without the drafting layers.

    A drafting layer, for multi-token prediction, follows the model's last. It is known by its `eh_proj` and not by a
    key, which may have been copied from a model that had one.
    """
    expert, own = next((name, info.expert_layer) for name, info in files._tensors.items() if info.expert_layer >= 0)
    pattern = re.compile(re.escape(expert[: expert.index(f".{own}.")]) + r"\.(\d+)\.")
    beyond = {
        name: layer for name in files.shapes if (found := pattern.match(name)) and (layer := int(found[1])) >= layers
    }
    drafting = {layer for name, layer in beyond.items() if ".eh_proj." in name}
    for name, layer in beyond.items():
        if layer not in drafting:
            raise ValueError(
                f"the file's keys give the model {layers} layers, but it has the tensor {name!r}, "
                f"and layer {layer} has no eh_proj as a drafting layer does"
            )
    return [name for name, info in files._tensors.items() if name not in beyond and info.expert_layer not in moe_layers]


def load_weights(
    model: transformers.PreTrainedModel,
    tensors: dict[str, LazyTensor],
    needs_renaming: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """With transformers' own loader, which renames, ties, and fills in the buffers that no file holds."""
    options = LoadStateDictConfig(
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(model) if needs_renaming else [],
    )
    report, _ = model._load_pretrained_model(model, tensors, None, options)
    for name, stored, wanted in sorted(report.mismatched_keys):
        raise ValueError(f"the model's {name} has shape {tuple(wanted)}, but the file's has {tuple(stored)}")
    model._finalize_model_loading(model, options, report)
    if report.missing_keys:
        raise ValueError(f"the checkpoint has no tensor {min(report.missing_keys)}")
    refuse_unused(model.config, report.unexpected_keys)


def refuse_unused(config: transformers.PreTrainedConfig, names: Iterable[str]) -> None:
    for name in sorted(names):
        raise ValueError(f"transformers' {config.model_type} has no place for the file's tensor {name!r}")
