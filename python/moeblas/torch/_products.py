"""A training pass's products on packed weights, for the pairs in `ids`, (T, R).

`rows` is (T, R, values), or (T, values) where a token's pairs share one. The row of a pair that names no expert may
hold anything, NaN included, in an argument and in a result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operations import moe_gemm
from .._weights import Weights


class Projection(NamedTuple):
    weights: Weights
    bias: Tensor | None
    scales: Tensor | None
    order: Tensor | None  # with H for a column that reads 0


def backward_precision(precision: str) -> str:
    return "f32" if precision == "f32" else "auto"


def _product(rows: Tensor, weights: Weights, ids: Tensor, precision: str, **options: Any) -> Tensor:
    aligned = rows.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in rows.stride()[:-1])
    in_place = rows.is_cuda and rows.dtype == torch.bfloat16 and precision != "f32" and rows.shape[-1] % 8 == 0
    return moe_gemm(rows, weights, ids, precision=precision, bf16_rows=in_place and aligned, **options)


def project(
    rows: Tensor, projection: Projection, ids: Tensor, precision: str, out: Tensor, weights: Tensor | None = None
) -> Tensor:
    """With `weights`, it is their weighted sum for each token."""
    packed, bias, scales, order = projection
    if order is not None:
        padded = torch.nn.functional.pad(rows.view(len(rows), -1, rows.shape[-1]), (0, 1))
        rows = padded.expand(*ids.shape, -1).gather(-1, order[ids.clamp(0, len(order) - 1)])
    return _product(rows, packed, ids, precision, bias=bias, scales=scales, routing_weights=weights, out=out)


def transposed(
    rows: Tensor,
    projections: list[Projection],
    ids: Tensor,
    precision: str,
    weights: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The sum over i of `rows[..., i, :] @ projections[i]`, without their scales. `weights` are as in `project`."""
    first, last = projections[0].weights, projections[-1].weights
    experts, width, columns = first.shape
    shape = (*ids.shape, columns) if weights is None else (len(ids), columns)

    def product(part: Tensor, matrix: Weights, dtype: torch.dtype | None, gate: Weights | None = None) -> Tensor:
        options = {"gate": gate, "routing_weights": weights, "out": rows.new_empty(shape, dtype=dtype)}
        return _product(part, matrix, ids, backward_precision(precision), transposed=True, **options)

    if projections[0].order is not None:
        # Each column goes back to where its expert's order took it from.
        safe_ids = ids.clamp(0, experts - 1)
        pairs = rows.new_zeros((*ids.shape, columns + 1), dtype=torch.float32)
        for part, projection in zip(rows.split(1, -2), projections, strict=True):
            assert projection.order is not None
            ordered = transposed(part, [projection._replace(order=None)], ids, precision, dtype=torch.float32)
            pairs.scatter_add_(-1, projection.order[safe_ids], ordered)
        pairs = pairs[..., :-1]
        return (pairs if weights is None else sum_slots(pairs, weights, ids == safe_ids)).to(dtype or rows.dtype)
    if len(projections) == 1:
        return product(rows.squeeze(-2), first, dtype)
    if rows.is_cuda and first.type == last.type and width % 8 == 0:
        return product(rows.flatten(-2), last, dtype, gate=first)
    gate, up = (
        product(part, matrix, torch.float32) for part, matrix in zip(rows.unbind(-2), (first, last), strict=True)
    )
    return gate.add_(up).to(dtype or rows.dtype)


def sum_slots(pairs: Tensor, weights: Tensor, present: Tensor) -> Tensor:
    """Each token's weighted sum over its slots that are `present`."""
    return torch.where(present[..., None], pairs * weights[..., None], 0).sum(1)
