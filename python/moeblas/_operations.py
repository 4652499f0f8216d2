"""The single operations. moeblas/ops.h defines them. Each result is of the same kind as the first argument."""

from __future__ import annotations

from typing import Any

from . import _core
from ._arrays import Array
from ._devices import open_device
from ._names import ACTIVATIONS, PRECISIONS, instance, integer, number_of
from ._recipe import Routing
from ._weights import Weights


def gemm(
    x: Array,
    weights: Weights,
    bias: Array = None,
    *,
    precision: str = "auto",
    transposed: bool = False,
    out: Array = None,
) -> Array:
    """`x @ weights.T + bias`, for `x` of shape (..., columns) and a float32 `bias`.

    With `transposed`, it is the backward pass: `x @ weights`, for `x` of shape (..., rows), with no bias.
    """
    native = instance(weights, Weights, "weights")._native
    return _core.gemm(native, x, bias, number_of(precision, PRECISIONS, "precision"), bool(transposed), out)


def route(
    logits: Array, routing: Routing, *, selection_bias: Array = None, expert_scale: Array = None, device: Any = None
) -> tuple[Array, Array]:
    """Each token's experts and their weights, as int32 and float32 (..., top_k), from logits (..., experts).

    It runs on the device that holds the logits, unless `device` names another that takes host arrays.
    """
    opened = open_device(device or _core.device_of(logits, "logits"))
    return _core.route(opened, logits, instance(routing, Routing, "routing")._fields, selection_bias, expert_scale)


def sort(ids: Array, experts: int, *, device: Any = None) -> tuple[Array, Array]:
    """Groups ids (..., top_k) by expert: `positions[offsets[e]:offsets[e + 1]]` are expert e's flat indices.

    Returns `offsets` and `positions`. Ids that name no expert are left out. `device` is as in `route`.
    """
    return _core.sort(open_device(device or _core.device_of(ids, "ids")), ids, integer(experts, "experts"))


def moe_gemm(
    x: Array,
    weights: Weights,
    ids: Array,
    *,
    bias: Array = None,
    scales: Array = None,
    gate: Weights | None = None,
    gate_bias: Array = None,
    gate_scales: Array = None,
    activation: str = "identity",
    limit: float = 0.0,
    alpha: float = 0.0,
    routing_weights: Array = None,
    precision: str = "auto",
    transposed: bool = False,
    bf16_rows: bool = False,
    out: Array = None,
) -> Array:
    """One product for each entry of `ids`, (..., top_k), with that expert's matrix.

    `x` is (..., columns), or (..., top_k, columns) for a row to each entry. The result is (..., top_k, rows); with
    `routing_weights`, it is their weighted sum, (..., rows). The row of an id that names no expert is 0, or is left as
    it was in `out`. With `transposed`, rows and columns change places as in `gemm`, and there is no activation or bias.
    moeblas/ops.h says what a `gate` means then, and how `bf16_rows` saves memory on CUDA.
    """
    return _core.moe_gemm(
        instance(weights, Weights, "weights")._native,
        None if gate is None else instance(gate, Weights, "gate")._native,
        x,
        ids,
        bias,
        gate_bias,
        scales,
        gate_scales,
        routing_weights,
        number_of(activation, ACTIVATIONS, "activation"),
        float(limit),
        float(alpha),
        number_of(precision, PRECISIONS, "precision"),
        bool(transposed),
        bool(bf16_rows),
        out,
    )
