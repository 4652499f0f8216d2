"""One worker's share of a matrix or of a layer's experts, under tensor parallelism."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from .._recipe import Experts, replace_arrays
from .._weights import Quantized, type_info


def _share(length: int, rank: int, ranks: int) -> slice:
    return slice(length * rank // ranks, length * (rank + 1) // ranks)


def share_of_rows(weights: Quantized, rank: int, ranks: int) -> Quantized:
    return Quantized(weights.type, weights.blocks[..., _share(weights.shape[-2], rank, ranks), :], weights.columns)


def _block(weights: Quantized) -> int:
    info = type_info(weights.type)
    return max(info.block_values, info.columns_multiple)


def columns_divide(weights: Quantized, ranks: int) -> bool:
    """Whether equal shares of the columns begin on blocks."""
    return ranks == 1 or weights.columns % (ranks * _block(weights)) == 0


def share_of_columns(weights: Quantized, rank: int, ranks: int) -> Quantized:
    blocks = weights.blocks[..., _share(weights.blocks.shape[-1], rank, ranks)]
    return Quantized(weights.type, blocks, weights.columns // ranks)


def share_of_width(experts: Experts, rank: int, ranks: int) -> Experts:
    """Narrower experts, whose outputs add up over the ranks to those of the whole."""
    if not columns_divide(experts.down, ranks):
        sizes = [str(size) for size in range(1, ranks) if columns_divide(experts.down, size)]
        raise ValueError(
            f"{ranks} workers cannot share experts of width {experts.down.columns}, since {experts.down.type} has "
            f"blocks of {_block(experts.down)}: add --enable-expert-parallel, or use a "
            f"--tensor-parallel-size of {' or '.join(sizes)}"
        )

    def cut(name: str, value: Any) -> Any:
        if name in ("gate", "up"):
            return share_of_rows(value, rank, ranks)
        if name in ("gate_bias", "up_bias"):
            return np.split(value, ranks, 1)[rank]
        return share_of_columns(value, rank, ranks) if name == "down" else value

    share = replace_arrays(experts, cut)
    return share if rank == 0 else dataclasses.replace(share, down_bias=None)
