"""vLLM's methods for linear layers and the output head: a GGUF file's quantized ones, and floats that are rounded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from .._model import Matrix
from .._weights import Quantized, quantize
from ..torch import Linear
from ._experts import Packing, with_constant_handle
from ._shares import share_of_columns, share_of_rows


class PackedMethod(LinearMethodBase):
    """The layer's outputs are those of the modules in `layer.moeblas`, side by side."""

    packing: Packing

    def pack(self, layer: nn.Module, matrices: Iterable[Matrix]) -> None:
        linears = (Linear(matrix, None, self.packing.device, precision=self.packing.precision) for matrix in matrices)
        layer.moeblas = nn.ModuleList(map(with_constant_handle, linears))

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = [linear(x) for linear in layer.moeblas]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return y if bias is None else y + bias

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        """A head has its own packed copy of the embeddings."""
        return layer


class MoeblasRoundingMethod(PackedMethod):
    """Takes over a layer once vLLM's own method has loaded this worker's share of its floats."""

    def __init__(self, type: str, packing: Packing) -> None:
        self.type, self.packing = type, packing

    def create_weights(self, layer: nn.Module, *_: Any, **__: Any) -> None:
        raise NotImplementedError("moeblas rounds only weights that are already loaded")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.pack(layer, [Matrix(quantize(layer.weight.detach().cpu(), self.type))])
        # A new parameter, since the embeddings may share the old one.
        layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


class MoeblasLinearMethod(PackedMethod):
    """`matrices` are those that vLLM fuses into the layer, such as q, k and v. Each may have its own type."""

    def __init__(self, matrices: list[Matrix], packing: Packing) -> None:
        self.matrices, self.packing = matrices, packing

    def create_weights(
        self, layer: nn.Module, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        self.sizes = [(rows, input_size_per_partition) for rows in output_partition_sizes]

    def share(self, layer: nn.Module, matrix: Quantized, rows: int, columns: int) -> Quantized:
        if matrix.columns != columns:
            return share_of_columns(matrix, layer.tp_rank, layer.tp_size)
        # Where there are fewer shares than workers, as of key heads, neighbours hold the same one.
        shares = max(matrix.shape[0] // rows, 1)
        return share_of_rows(matrix, layer.tp_rank * shares // layer.tp_size, shares)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        shares = [
            Matrix(self.share(layer, matrix.weights, *size), matrix.scale)
            for matrix, size in zip(self.matrices, self.sizes, strict=True)
        ]
        if (found := [share.weights.shape for share in shares]) != self.sizes:
            raise ValueError(f"config.json gives a layer the shapes {self.sizes}, but the file's are {found}")
        joined = [
            Matrix(Quantized(type, np.concatenate([share.weights.blocks for share in run]), self.sizes[0][1]), scale)
            for (type, scale), run in itertools.groupby(shares, lambda share: (share.weights.type, share.scale))
        ]
        self.pack(layer, joined)
        self.matrices = []


class MoeblasHeadMethod(MoeblasLinearMethod):
    def share(self, layer: nn.Module, matrix: Quantized, rows: int, columns: int) -> Quantized:
        """vLLM pads the vocabulary, and drops the padding's logits."""
        own = matrix.blocks[layer.shard_indices.org_vocab_start_index : layer.shard_indices.org_vocab_end_index]
        return Quantized(matrix.type, np.pad(own, ((0, rows - len(own)), (0, 0))), matrix.columns)
