"""Low-rank updates to packed experts: each expert's matrix W acts as `W + scale * back @ into`.

A pass sorts its pairs into rows by expert, and stays in that order from the first product to the last. So the packed
products and the low-rank ones add up in place, and an expert's update meets only that expert's rows:

    x --gather--> rows --gate, up--> (+) --activation--> hidden --down--> (+) --weighted sum--> y
                   +--into--back------+                    +--into--back---+

Sorting costs a decoded token more than its products do. So a few tokens without gradients gather each pair's factors.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import _handles, _layer
from .._arrays import refuse_tangents
from .._operations import sort
from ._activation import activate, through_activation
from ._layer import MoELayer, routed_rows
from ._operators import traced_handle, unwatched
from ._products import Projection, project, sum_slots, transposed
from ._training import ExpertPass, working_dtype

_MOST_GATHERED = 32  # pairs


class Update(NamedTuple):
    """To gate and up, which are two parts that share `into`; or to down. The tensors may have any strides."""

    into: Tensor  # (experts, rank, inputs)
    back: Tensor  # (parts, experts, outputs, rank)
    scale: float

    def plus(self, other: Update) -> Update:
        into = torch.cat([self.into * self.scale, other.into * other.scale], 1)
        return Update(into, torch.cat([self.back, other.back], -1), 1.0)

    def to(self, device: torch.device) -> Update:
        return Update(self.into.to(device), self.back.to(device), self.scale)

    def of_pairs(self, rows: Tensor, ids: Tensor) -> Tensor:
        """What it adds for `ids`, (T, R), as (T, R, parts, outputs). `rows` is (T, R or 1, inputs)."""
        chosen = ids.flatten().to(self.into.device)
        into = self.into.index_select(0, chosen).view(rows.shape[0] * rows.shape[1], -1, rows.shape[2])
        back = self.back.movedim(1, 0).index_select(0, chosen).flatten(1, 2)
        narrow = rows.to(into).view(len(into), 1, -1) @ into.mT
        added = (narrow.view(len(chosen), 1, -1) * self.scale) @ back.mT
        return added.view(*ids.shape, len(self.back), -1).to(rows.device)


def row_blocks(pairs: int, experts: int, padded: bool) -> tuple[int, int]:
    """The number of blocks that holds any routing, with one to spare, and the rows in each."""
    height = 1 if not padded or pairs <= experts else 8 if pairs < 16 * experts else 64
    return torch.sym_min(pairs, (pairs + experts * (height - 1)) // height) + 1, height


class SortedRows:
    """A row for each pair that names an expert, in blocks that each belong to one expert. The rest is padding.

    The host reads where each expert's rows are, and multiplies those. CUDA must not wait to know that, so it pads each
    expert to whole blocks, whose number depends only on the shapes, and takes one batched product over them.
    """

    def __init__(self, ids: Tensor, experts: int, padded: bool) -> None:
        blocks, height = row_blocks(ids.numel(), experts, padded)
        offsets, positions = (table.long() for table in sort(ids, experts))
        counts, steps = offsets.diff(), torch.arange(blocks * height, device=ids.device)
        own_blocks = (counts + (height - 1)) // height
        self.first_blocks = functional.pad(own_blocks.cumsum(0), (1, 0))  # of each expert, and of the spare ones
        self.owners = torch.searchsorted(self.first_blocks[1:], steps[:blocks], right=True).clamp_(max=experts - 1)
        within = steps.view(blocks, height) - (self.first_blocks * height)[self.owners, None]
        self.padding = within >= counts[self.owners, None]
        self.ids = torch.where(self.padding, -1, self.owners[:, None]).int()
        # Each row's pair and each pair's row. One past the last pair and the last row stand for none.
        self.pairs = positions[(offsets[self.owners, None] + within).clamp_(max=ids.numel() - 1)]
        self.pairs.masked_fill_(self.padding, ids.numel())
        rows = steps.new_full((ids.numel() + 1,), len(steps) - 1).scatter_(0, self.pairs.flatten(), steps)
        self.rows, self.tokens = rows[:-1].view(ids.shape), self.pairs // ids.shape[1]
        self.padded, self.offsets = padded, [] if padded else offsets.tolist()

    def of_tokens(self, values: Tensor) -> Tensor:
        return functional.embedding(self.tokens, functional.pad(values, (0, 0, 0, 1)))

    def of_pairs(self, values: Tensor) -> Tensor:
        return functional.pad(values.flatten(), (0, 1))[self.pairs]

    def sum_slots(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        rows[-1, -1].zero_()
        shares = None if weights is None else weights.to(rows.dtype)
        return functional.embedding_bag(self.rows, rows.flatten(0, 1), mode="sum", per_sample_weights=shares)

    def _runs(self, *rows: Tensor) -> Iterator[tuple[Any, ...]]:
        for expert, (start, end) in enumerate(itertools.pairwise(self.offsets)):
            if start < end:
                yield expert, *(tensor[start:end, 0] for tensor in rows)

    def multiply(self, rows: Tensor, matrices: Tensor, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix. Padding gives 0 or anything."""
        out = rows.new_zeros((*rows.shape[:-1], matrices.shape[-1])) if add_to is None else add_to
        if self.padded:
            # Several blocks may read a matrix, so it is worth making compact first.
            stack = matrices if rows.shape[1] == 1 else matrices.to(rows.dtype).contiguous()
            return out.baddbmm_(rows, stack[self.owners].to(rows.dtype), alpha=scale)
        for expert, left, total in self._runs(rows, out):
            total.addmm_(left, matrices[expert].to(rows.dtype), alpha=scale)
        return out

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its rows. Padding must be 0."""
        shape = (len(self.first_blocks) - 1, left.shape[-1], right.shape[-1])
        if self.padded:
            # Unlike index_add, this sum needs no atomics.
            blocks = torch.arange(len(left), device=left.device)
            products = (left.mT @ right).flatten(1)
            return functional.embedding_bag(blocks, products, self.first_blocks, mode="sum")[:-1].view(shape)
        sums = left.new_zeros(shape)
        for expert, some_left, some_right in self._runs(left, right):
            torch.mm(some_left.T, some_right, out=sums[expert])
        return sums


def pads_rows(x: Tensor) -> bool:
    return x.is_cuda


class UpdatedPass(ExpertPass):
    """A pass through a layer's routed experts, for at least one token. An update of rank 0 is none."""

    def __init__(
        self, layer: _layer.MoELayer, x: Tensor, ids: Tensor, weights: Tensor, inner: Update, outer: Update
    ) -> None:
        super().__init__(layer, False, x, ids, weights)
        self.inner_update, self.down_update = inner, outer
        self.weights = torch.where(self.present, self.weights, 0)
        self.rows = SortedRows(self.ids, self.experts.count, pads_rows(x))

    def inputs(self) -> Tensor:
        rows = self.rows.of_tokens(self.x.to(self.dtype))
        return rows.mul_(self.rows.of_pairs(self.weights)[..., None]) if self.on_input else rows

    def hidden(self, products: Tensor) -> Tensor:
        return activate(products, self.rows.ids, self.experts.count, self.activation)

    def project(self, rows: Tensor, projections: list[Projection], update: Update, out: Tensor) -> Tensor:
        """Writes each part to `out`, and returns the rows at the update's rank."""
        for projection, part in zip(projections, out.unbind(2), strict=True):
            project(rows, projection, self.rows.ids, self.precision, part)
        if update.into.numel() == 0:
            return rows.new_empty((*rows.shape[:-1], 0))
        narrow = self.rows.multiply(rows, update.into.mT, update.scale)
        for back, part in zip(update.back, out.unbind(2), strict=True):
            self.rows.multiply(narrow, back.mT, add_to=part)
        return narrow

    def updated_forward(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output; gate and up before the activation; and the two updates' inputs at their rank."""
        shape = self.rows.ids.shape
        products = self.x.new_empty((*shape, *self.products_shape[2:]), dtype=self.dtype)
        narrow_x = self.project(self.inputs(), self.inner, self.inner_update, products)
        outputs = products.new_empty((*shape, 1, self.x.shape[1]))
        narrow_hidden = self.project(self.hidden(products), [self.down], self.down_update, outputs)
        y = self.rows.sum_slots(outputs[:, :, 0], None if self.on_input else self.weights)
        return y.to(dtype), products, narrow_x, narrow_hidden

    def through_back(self, grads: Tensor, update: Update, narrow: Tensor) -> tuple[Tensor, Tensor]:
        """From the gradients of the parts, those of `rows @ into.T` and of `back`."""
        grad_narrow = torch.zeros_like(narrow)
        for grad, back in zip(grads.unbind(2), update.back, strict=True):
            self.rows.multiply(grad, back, update.scale, add_to=grad_narrow)
        return grad_narrow, torch.stack([self.rows.outer_sums(grad, narrow) for grad in grads.unbind(2)])

    def updated_backward(self, grad: Tensor, products: Tensor, narrow_x: Tensor, narrow_hidden: Tensor) -> list[Tensor]:
        """The gradients of `x`, of the routing weights, and of the updates' four tensors."""
        rows, inner, down = self.rows, self.inner_update, self.down_update
        grad = self.checked(grad, "grad", tuple(self.x.shape))
        shares = (~rows.padding).float() if self.on_input else rows.of_pairs(self.weights)
        factors = (inner.into, inner.back, down.into, down.back)
        grad_factors = list(factors)  # those of rank 0 have no elements

        def rescale(values: Tensor, projection: Projection) -> None:
            if projection.scales is not None:
                values.mul_(projection.scales[rows.owners, None, None])

        # The routing weights join after the activation, since their own gradient needs these without them.
        grad_rows = rows.of_tokens(grad.to(self.dtype))[:, :, None]
        grad_hidden = transposed(grad_rows, [self.down], rows.ids, self.precision)
        rescale(grad_hidden, self.down)
        if down.into.numel() > 0:
            weigh = shares[..., None].to(self.dtype)
            grad_narrow, grad_factors[3] = self.through_back(grad_rows, down, narrow_hidden * weigh)
            grad_factors[2] = rows.outer_sums(grad_narrow * weigh, self.hidden(products))
            rows.multiply(grad_narrow, down.into, add_to=grad_hidden)
        del grad_rows
        grad_hidden.masked_fill_(rows.padding[..., None], 0)
        grad_products, part_shares = torch.empty_like(products), shares[..., None].expand(products.shape[:-1])
        dots = through_activation(products, grad_hidden, part_shares, self.activation, grad_products)
        del grad_hidden

        if inner.into.numel() > 0:
            grad_narrow, grad_factors[1] = self.through_back(grad_products, inner, narrow_x)
            grad_factors[0] = rows.outer_sums(grad_narrow, self.inputs())
        for part, projection in zip(grad_products.unbind(2), self.inner, strict=True):
            rescale(part, projection)
        grad_rows = transposed(grad_products, self.inner, rows.ids, self.precision)
        if inner.into.numel() > 0:
            rows.multiply(grad_narrow, inner.into, add_to=grad_rows)

        if self.on_input:
            grad_weights = (grad_rows.float() * rows.of_tokens(self.x)).sum(-1).flatten()[rows.rows]
        else:
            grad_weights = self.with_down_bias(dots.flatten()[rows.rows], grad)
        grad_x = rows.sum_slots(grad_rows, self.weights if self.on_input else None).to(self.x.dtype)
        grad_factors = [
            found.to(factor.dtype) if factor.numel() > 0 else factor.new_empty(factor.shape)
            for found, factor in zip(grad_factors, factors, strict=True)
        ]
        return [grad_x, torch.where(self.present, grad_weights, 0), *grad_factors]


def gathered_forward(through: ExpertPass, inner: Update, down: Update, dtype: torch.dtype) -> Tensor:
    """As `updated_forward`'s output. The updates may be on another device."""
    x, ids, weights = through.x, through.ids, through.weights
    rows = x[:, None] * weights[..., None] if through.on_input else x[:, None]
    products = x.new_empty(through.products_shape, dtype=through.dtype)
    for projection, out in zip(through.inner, products.unbind(2), strict=True):
        project(rows if through.on_input else x, projection, ids, through.precision, out)
    if inner.into.numel() > 0:
        products += inner.of_pairs(rows, through.safe_ids)
    hidden = activate(products, ids, through.experts.count, through.activation)
    shares = torch.ones_like(weights) if through.on_input else weights
    y = project(hidden, through.down, ids, through.precision, x.new_empty(x.shape, dtype=torch.float32), shares)
    if down.into.numel() > 0:
        y += sum_slots(down.of_pairs(hidden, through.safe_ids)[:, :, 0], shares, through.present)
    return y.to(dtype)


def _pass(inputs: list[Tensor], scales: list[float], layer: int) -> UpdatedPass:
    x, ids, weights, into, back, down_into, down_back = inputs
    updates = Update(into, back, scales[0]), Update(down_into, down_back, scales[1])
    return UpdatedPass(_handles.find(layer, _layer.MoELayer), x, ids, weights, *updates)


@torch.library.custom_op("moeblas::updated_experts", mutates_args=())
def updated_experts(
    inputs: list[Tensor], scales: list[float], layer: int, wide: bool, precision: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output of a layer's routed experts with low-rank updates, and what their backward pass needs.

    `inputs` are x, ids, weights, and `into` and `back` for gate and up and then for down. `precision` is the layer's.
    """
    with torch.autocast(inputs[0].device.type, enabled=False):
        return _pass(inputs, scales, layer).updated_forward(torch.float32 if wide else inputs[0].dtype)


@updated_experts.register_fake
def _(inputs: list[Tensor], scales: list[float], layer: int, wide: bool, precision: str) -> tuple[Tensor, ...]:
    x, ids, _, _, back, down_into, _ = inputs
    parts, experts, width, rank = back.shape
    rows = row_blocks(ids.numel(), experts, pads_rows(x))
    kept = ((*rows, parts, width), (*rows, rank), (*rows, down_into.shape[1]))
    y = x.new_empty(x.shape, dtype=torch.float32 if wide else x.dtype)
    return y, *(x.new_empty(shape, dtype=working_dtype(x, precision)) for shape in kept)


@torch.library.custom_op("moeblas::updated_experts_backward", mutates_args=())
def updated_experts_backward(
    grad: Tensor, kept: list[Tensor], inputs: list[Tensor], scales: list[float], layer: int
) -> list[Tensor]:
    """The gradients of all inputs but the ids."""
    with torch.autocast(grad.device.type, enabled=False):
        return _pass(inputs, scales, layer).updated_backward(grad, *kept)


@updated_experts_backward.register_fake
def _(grad: Tensor, kept: list[Tensor], inputs: list[Tensor], *others: Any) -> list[Tensor]:
    x, ids, _, *factors = inputs
    return [x.new_empty(x.shape), x.new_empty(ids.shape, dtype=torch.float32), *(f.new_empty(f.shape) for f in factors)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.scales, ctx.handle = inputs[:3]
    ctx.save_for_backward(*output[1:], *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.keeps_alive = _handles.peek(ctx.handle)


def _through(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    grad_x, *others = (
        [None] * 6 if grad is None else updated_experts_backward(grad, saved[:3], saved[3:], ctx.scales, ctx.handle)
    )
    return [grad_x, None, *others], *[None] * 4


updated_experts.register_autograd(_through, setup_context=_keep)


def with_updates(
    layer: MoELayer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    inner: Update | None,
    down: Update | None,
    *,
    float32: bool = False,
) -> Tensor:
    """The sum of the layer's routed experts, with gradients for the updates too. Arguments may be on any device."""
    layer = layer._on_host or layer
    packed = layer.packed
    if packed._packed.experts.up_order is not None:
        raise ValueError("experts with an order of columns take no updates")
    if packed._packed.latent_down is not None:
        raise ValueError("updates need a layer of the routed experts alone, without their latent projections")
    rows, ids, weights = routed_rows(x, ids, weights, packed.hidden, packed.routing.top_k, None)
    if len(rows) == 0:
        return x.to(torch.float32 if float32 else x.dtype).clone()

    def none(parts: int, outputs: int, inputs: int) -> Update:
        return Update(x.new_empty((packed.experts, 0, inputs)), x.new_empty((parts, packed.experts, outputs, 0)), 0.0)

    if inner is None:
        inner = none(1 if packed._packed.experts.gate is None else 2, packed.width, packed.hidden)
    if down is None:
        down = none(1, packed.hidden, packed.width)
    call, factors = [tensor.to(layer.device) for tensor in (rows, ids, weights)], [*inner[:2], *down[:2]]
    refuse_tangents(*call, *factors)
    needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*call, *factors))
    if not needs_gradients and unwatched(x) and ids.numel() <= _MOST_GATHERED:
        with torch.autocast(x.device.type, enabled=False):
            y = gathered_forward(ExpertPass(packed, False, *call), inner, down, torch.float32 if float32 else x.dtype)
    else:
        inputs, scales = call + [factor.to(layer.device) for factor in factors], [float(inner.scale), float(down.scale)]
        y = updated_experts(inputs, scales, traced_handle(packed, layer._handle), float32, layer.precision)[0]
    return y.view(x.shape).to(x.device)
