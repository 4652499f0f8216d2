"""The steps of _host_kernels.py on CUDA. None waits for the device, and none uses atomics.

A transposed product expands a group of experts at a time to floats, for the grouped product, which is a persistent
kernel. A work item is a tile of one expert's pairs and columns, found from the sorted offsets on the device. It gathers
its rows as it loads them and scatters them as it stores, so sorting costs no pass over memory. Tensor cores bound it;
memory bounds the others.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._operations import sort
from ._host_kernels import Activation, Projection, in_natural_order

# Smaller groups leave the card's last wave of tiles too empty.
GROUP_BYTES = 512 << 20


class Tiling(NamedTuple):
    pairs: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_multiprocessor: int


LARGE_TILES = Tiling(128, 256, 64, 8, 4, 1)
SMALL_TILES = Tiling(64, 128, 32, 4, 3, 2)  # for float32, and cards with less shared memory than Hopper


@triton.jit
def _grouped_product(
    rows: tl.tensor,
    group: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    rows_part_stride: tl.tensor,
    group_part_stride: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_EXPERTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (DEPTH + TILE_DEPTH - 1) // TILE_DEPTH
    ACROSS: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    each = tl.arange(0, MOST_EXPERTS)
    counts = tl.load(offsets + each + 1, each < experts, 0) - tl.load(offsets + each, each < experts, 0)
    items = tl.cdiv(counts, TILE_PAIRS) * ACROSS
    ends = tl.cumsum(items, 0)
    for item in range(tl.program_id(0), tl.sum(items), tl.num_programs(0)):
        expert = tl.sum((ends <= item).to(tl.int32))
        within = item - tl.sum(tl.where(ends <= item, items, 0))
        start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
        # Neighbouring items share their weights.
        height = tl.cdiv(end - start, TILE_PAIRS)
        sorted_rows = start + within % height * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
        columns = within // height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        pairs = tl.load(positions + tl.minimum(sorted_rows, end - 1)).to(tl.int64)
        depths = tl.arange(0, TILE_DEPTH)
        left = rows + (pairs // PAIRS_PER_ROW * DEPTH)[:, None] + depths[None, :]
        right = group + expert.to(tl.int64) * DEPTH * COLUMNS + (depths[:, None] * COLUMNS + columns[None, :])

        total = tl.zeros((TILE_PAIRS, TILE_COLUMNS), tl.float32)
        for step in range(PARTS * STEPS):
            part, depth = step // STEPS, step % STEPS * TILE_DEPTH
            left_step = left + (part * rows_part_stride + depth)
            right_step = right + (part * group_part_stride + tl.cast(depth, tl.int64) * COLUMNS)
            if DEPTH % TILE_DEPTH == 0:
                a = tl.load(left_step)
                b = tl.load(right_step, columns[None, :] < COLUMNS, 0.0)
            else:
                a = tl.load(left_step, depth + depths[None, :] < DEPTH, 0.0)
                b = tl.load(right_step, (depth + depths[:, None] < DEPTH) & (columns[None, :] < COLUMNS), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        inside = (sorted_rows[:, None] < end) & (columns[None, :] < COLUMNS)
        tl.store(out + (pairs * COLUMNS)[:, None] + columns[None, :], total.to(out.dtype.element_ty), inside)


def grouped_product(rows: Tensor, group: Tensor, offsets: Tensor, positions: Tensor, out: Tensor) -> None:
    """For each pair of the group's experts, writes the sum over i of `rows[i, pair] @ group[i, expert]` to `out`."""
    card = torch.cuda.get_device_properties(rows.device)
    tiles = LARGE_TILES if rows.dtype == torch.bfloat16 and card.major in (9, 10) else SMALL_TILES
    parts, experts, depth, columns = group.shape
    with torch.cuda.device(rows.device):
        _grouped_product[(card.multi_processor_count * tiles.programs_per_multiprocessor,)](
            rows,
            group,
            offsets,
            positions,
            out,
            len(offsets) - 1,
            rows.stride(0),
            group.stride(0),
            1 if rows.dim() == 4 else out.shape[1],
            parts,
            depth,
            columns,
            max(triton.next_power_of_2(experts), 2),
            tiles.pairs,
            tiles.columns,
            tiles.depth,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )


class Transposed:
    def __init__(self, ids: Tensor, experts: int) -> None:
        self.pairs_shape = ids.shape
        self.offsets, self.positions = sort(ids, experts)

    def pairs(self, rows: Tensor, projections: list[Projection]) -> Tensor:
        experts, *matrix = projections[0].weights.shape
        expert_bytes = len(projections) * math.prod(matrix) * rows.element_size()
        groups = math.ceil(experts / max(1, GROUP_BYTES // expert_bytes))
        size = math.ceil(experts / groups)
        group = rows.new_empty((len(projections), size, *matrix))
        out = rows.new_empty((*self.pairs_shape, matrix[1]))
        for first in range(0, experts, size):
            offsets = self.offsets[first : first + size + 1]
            for projection, floats in zip(projections, group[:, : len(offsets) - 1], strict=True):
                projection.weights.expand(floats, first)
                if projection.order is not None:
                    floats.copy_(
                        in_natural_order(floats, projection.order[first : first + size, None].expand_as(floats))
                    )
            grouped_product(rows, group, offsets, self.positions, out)
        return out

    def tokens(self, rows: Tensor, projections: list[Projection], present: Tensor, dtype: torch.dtype) -> Tensor:
        return sum_slots(self.pairs(rows, projections), present, dtype)


@triton.jit
def _cap(values: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tanh = 2 * tl.sigmoid(2 * values / limit) - 1
    return tl.where(limit < float("inf"), limit * tanh, values), 1 - tanh * tanh


@triton.jit
def _value_and_slope(
    g: tl.tensor, limit: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION == "identity":
        value, slope = g, tl.full(g.shape, 1.0, tl.float32)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
        value, slope = g * share, share + g * tl.exp(-0.5 * g * g) * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * g * (1 + 0.044715 * g * g))
        value, slope = g * share, share + g * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * g * g)
    elif ACTIVATION == "relu":
        value, slope = tl.maximum(g, 0.0), tl.where(g > 0, 1.0, 0.0)
    elif ACTIVATION == "relu_squared":
        value, slope = tl.maximum(g, 0.0) * g, 2 * tl.maximum(g, 0.0)
    elif ACTIVATION == "situ":
        capped, cap_slope = _cap(g, limit)
        share = tl.sigmoid(g)
        value, slope = capped * share, share * (cap_slope + capped * (1 - share))
    else:
        BEFORE: tl.constexpr = (ACTIVATION == "silu_clamp_before") | (ACTIVATION == "swiglu_oai")
        h = tl.minimum(g, limit) if BEFORE else g
        steep = alpha * h if ACTIVATION == "swiglu_oai" else h
        share = tl.sigmoid(steep)
        value, slope = h * share, share + steep * share * (1 - share)
        if BEFORE:
            slope = tl.where(g <= limit, slope, 0.0)
        if ACTIVATION == "silu_clamp_after":
            value, slope = tl.minimum(value, limit), tl.where(value <= limit, slope, 0.0)
    return value, slope


@triton.jit
def _factor(
    up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr, CLAMPS_UP: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "situ":
        up, _ = _cap(up, alpha)
    if CLAMPS_UP:
        up = tl.minimum(tl.maximum(up, -limit), limit)
    return up + 1 if ACTIVATION == "swiglu_oai" else up


@triton.jit
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    present: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLAMPS_UP: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    absent = tl.load(present + pair) == 0
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        at, inside = pair * WIDTH + columns, columns < WIDTH
        value, _ = _value_and_slope(tl.load(gates + at, inside).to(tl.float32), limit, alpha, ACTIVATION)
        if GATED:
            value *= _factor(tl.load(ups + at, inside).to(tl.float32), limit, alpha, ACTIVATION, CLAMPS_UP)
            tl.store(ups + at, 0.0, inside & absent)
        tl.store(gates + at, 0.0, inside & absent)
        tl.store(out + at, value, inside)


def _activation_arguments(products: Tensor, activation: Activation) -> tuple[object, ...]:
    name, limit, alpha = activation
    return limit, alpha, name, activation.clamps_up, len(products) == 2, products.shape[-1], 1024


def activate(products: Tensor, present: Tensor, activation: Activation) -> Tensor:
    out = torch.empty_like(products[0])
    with torch.cuda.device(out.device):
        _activate[(present.numel(),)](
            products[0], products[-1], present, out, *_activation_arguments(products, activation)
        )
    return out


@triton.jit
def _through_activation(
    gates: tl.tensor,
    ups: tl.tensor,
    grads: tl.tensor,
    gate_factors: tl.tensor,
    up_factors: tl.tensor,
    gate_grads: tl.tensor,
    up_grads: tl.tensor,
    dots: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLAMPS_UP: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    gate_factor, up_factor = tl.load(gate_factors + pair), tl.load(up_factors + pair)
    dot = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        at, inside = pair * WIDTH + columns, columns < WIDTH
        grad = tl.load(grads + at, inside, 0.0).to(tl.float32)
        value, slope = _value_and_slope(tl.load(gates + at, inside, 0.0).to(tl.float32), limit, alpha, ACTIVATION)
        if GATED:
            up = tl.load(ups + at, inside, 0.0).to(tl.float32)
            grad_up = grad * value * up_factor
            if ACTIVATION == "situ":
                _, cap_slope = _cap(up, alpha)
                grad_up *= cap_slope
            tl.store(up_grads + at, tl.where(tl.abs(up) > limit, 0.0, grad_up) if CLAMPS_UP else grad_up, inside)
            grad *= _factor(up, limit, alpha, ACTIVATION, CLAMPS_UP)
        tl.store(gate_grads + at, grad * slope * gate_factor, inside)
        dot += grad * value
    tl.store(dots + pair, tl.sum(dot))


def through_activation(
    products: Tensor, grad: Tensor, factors: list[Tensor], activation: Activation
) -> tuple[Tensor, Tensor]:
    grads, dots = torch.empty_like(products), torch.empty_like(factors[0])
    tensors = products[0], products[-1], grad, factors[0], factors[-1], grads[0], grads[-1], dots
    with torch.cuda.device(grad.device):
        _through_activation[(dots.numel(),)](*tensors, *_activation_arguments(products, activation))
    return grads, dots


@triton.jit
def _sum_slots(
    pairs: tl.tensor, present: tl.tensor, out: tl.tensor, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in range(SLOTS):
        pair = token * SLOTS + slot
        total += tl.load(pairs + pair * WIDTH + columns, (columns < WIDTH) & tl.load(present + pair), 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def sum_slots(pairs: Tensor, present: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, slots, width = pairs.shape
    out = pairs.new_empty((tokens, width), dtype=dtype)
    with torch.cuda.device(pairs.device):
        _sum_slots[(tokens, triton.cdiv(width, 1024))](pairs, present, out, slots, width, 1024)
    return out
