"""The steps of _training.py on the CPU. A pair that names no expert may hold anything, NaN included."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._operations import moe_gemm
from .._weights import Weights

# The values that each thread takes through an activation function at a time, so that its temporaries stay in cache.
_PIECE = 1 << 16


class Projection(NamedTuple):
    weights: Weights
    bias: Tensor | None
    scales: Tensor | None
    order: Tensor | None  # with H for a column that reads 0


class Activation(NamedTuple):
    name: str
    limit: float
    alpha: float

    @property
    def clamps_up(self) -> bool:
        return self.name in ("silu_clamp_before", "silu_clamp_after", "swiglu_oai")


def in_natural_order(values: Tensor, order: Tensor) -> Tensor:
    """Moves each column of `values` to where `order` says."""
    natural = values.new_zeros((*values.shape[:-1], values.shape[-1] + 1))
    return natural.scatter_add_(-1, order, values)[..., :-1]


class Transposed:
    """Transposed products for the pairs in `ids`, (T, R). They leave out the projections' scales.

    `rows` is (parts, T, R, rows), or (parts, T, rows) where a token's pairs share one. Each part meets one projection.
    """

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.ids, self.experts = ids, experts

    def pairs(self, rows: Tensor, projections: list[Projection]) -> Tensor:
        """Each pair's sum of `rows[i] @ projections[i]`, as (T, R, columns)."""
        total = None
        for part, (weights, _, _, order) in zip(rows, projections, strict=True):
            product = moe_gemm(part, weights, self.ids, transposed=True)
            if order is not None:
                product = in_natural_order(product, order[self.ids.clamp(0, self.experts - 1)])
            total = product if total is None else total.add_(product)
        return total

    def tokens(self, rows: Tensor, projections: list[Projection], present: Tensor, dtype: torch.dtype) -> Tensor:
        """The same, summed over each token's slots."""
        if any(projection.order is not None for projection in projections):
            return sum_slots(self.pairs(rows, projections), present, dtype)
        first, *others = (
            moe_gemm(part, projection.weights, self.ids, routing_weights=present.float(), transposed=True)
            for part, projection in zip(rows, projections, strict=True)
        )
        return sum(others, first).to(dtype)


def _cap(values: Tensor, limit: float) -> Tensor:
    return values if limit == math.inf else (values / limit).tanh_().mul_(limit)


def _cap_slope(values: Tensor, limit: float) -> Tensor:
    return 1 - (values / limit).tanh_().square_()


def _value(g: Tensor, activation: Activation) -> Tensor:
    name, limit, alpha = activation
    if name == "identity":
        return g.clone()
    if name in ("gelu", "gelu_tanh"):
        return functional.gelu(g, approximate="none" if name == "gelu" else "tanh")
    if name in ("relu", "relu_squared"):
        return g.relu() if name == "relu" else g.relu().square_()
    if name == "situ":
        return g.sigmoid().mul_(_cap(g, limit))
    if name == "silu_clamp_before":
        return functional.silu(g.clamp(max=limit))
    if name == "swiglu_oai":
        return functional.silu(g.clamp(max=limit).mul_(alpha)).div_(alpha)
    return functional.silu(g) if name == "silu" else functional.silu(g).clamp_(max=limit)


def _times_slope(grad: Tensor, g: Tensor, activation: Activation) -> Tensor:
    name, limit, alpha = activation
    if name == "identity":
        return grad
    if name in ("gelu", "gelu_tanh"):
        return torch.ops.aten.gelu_backward(grad, g, approximate="none" if name == "gelu" else "tanh")
    if name in ("relu", "relu_squared"):
        return grad * (g > 0 if name == "relu" else 2 * g.relu())
    if name == "situ":
        share = g.sigmoid()
        return grad * share * (_cap_slope(g, limit) + _cap(g, limit) * (1 - share))
    through = torch.ops.aten.silu_backward(grad, g * alpha if name == "swiglu_oai" else g)
    if name == "silu":
        return through
    return through.masked_fill_((functional.silu(g) if name == "silu_clamp_after" else g) > limit, 0)


def _factor(up: Tensor, activation: Activation) -> Tensor:
    if activation.name == "situ":
        return _cap(up, activation.alpha)
    if not activation.clamps_up:
        return up
    return up.clamp(-activation.limit, activation.limit).add_(int(activation.name == "swiglu_oai"))


def _pieces(products: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of a few tokens at a time: of `products`, whose first axis is the parts, and of the others."""
    tokens = max(1, _PIECE * torch.get_num_threads() // products[0, 0].numel())
    return zip(products.split(tokens, 1), *(tensor.split(tokens) for tensor in others), strict=True)


def activate(products: Tensor, present: Tensor, activation: Activation) -> Tensor:
    """The input of down, from gate and up. Clears the `products` of pairs that are not `present`."""
    if not present.all():
        products[:, ~present] = 0
    hidden = torch.empty_like(products[0])
    for piece, out in _pieces(products, hidden):
        value = _value(piece[0], activation)
        torch.mul(value, _factor(piece[1], activation) if len(piece) == 2 else 1, out=out)
    return hidden


def through_activation(
    products: Tensor, grad: Tensor, factors: list[Tensor], activation: Activation
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, times each pair's `factors`; and each pair's dot product of `grad` and output."""
    grads, dots = torch.empty_like(products), torch.empty_like(factors[0])
    for piece, grad_piece, dots_piece, gate_out, up_out, gate_factor, up_factor in _pieces(
        products, grad, dots, grads[0], grads[-1], factors[0], factors[-1]
    ):
        grad_value, grad_up = grad_piece, _value(piece[0], activation).mul_(grad_piece)
        if len(piece) == 1:
            torch.sum(grad_up, -1, out=dots_piece)
        else:
            factor = _factor(piece[1], activation)
            grad_value = grad_piece * factor
            torch.linalg.vecdot(grad_up, factor, out=dots_piece)
            if activation.clamps_up:
                grad_up.masked_fill_(piece[1].abs() > activation.limit, 0)
            elif activation.name == "situ":
                grad_up.mul_(_cap_slope(piece[1], activation.alpha))
            torch.mul(grad_up, up_factor[..., None], out=up_out)
        torch.mul(_times_slope(grad_value, piece[0], activation), gate_factor[..., None], out=gate_out)
    return grads, dots


def sum_slots(pairs: Tensor, present: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's sum over its slots that are `present`."""
    return pairs.masked_fill_(~present[..., None], 0).sum(1).to(dtype)
