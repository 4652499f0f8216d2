"""Experts with gradients.

The forward pass runs projection by projection, on packed weights, and keeps gate's and up's products. The backward
pass takes the same steps in reverse, with transposed products. Each kind of device has a module of those steps.
"""

from __future__ import annotations

import math
import weakref
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from .._layer import MoELayer
from .._operations import moe_gemm
from .._recipe import Experts, Routing, named_arrays
from . import _host_kernels
from ._host_kernels import Projection

# The small arrays of each layer's experts, on its device.
_constants: weakref.WeakKeyDictionary[MoELayer, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def _constants_of(layer: MoELayer) -> dict[str, Tensor]:
    if layer not in _constants:
        arrays = {name: value for name, value in named_arrays(layer._packed).items() if isinstance(value, np.ndarray)}
        for name, value in arrays.items():
            if name.endswith("_order"):
                columns = value.shape[-1]
                arrays[name] = np.where((value >= 0) & (value < columns), value, columns).astype(np.int64)
        _constants[layer] = {name: torch.tensor(value, device=layer.device) for name, value in arrays.items()}
    return _constants[layer]


def _kernels_for(x: Tensor) -> ModuleType:
    if not x.is_cuda:
        return _host_kernels
    from . import _cuda_kernels  # needs Triton, which only PyTorch's CUDA builds bring

    return _cuda_kernels


def logit_gradients(
    routing: Routing, grad: Tensor, logits: Tensor, ids: Tensor, expert_scale: Tensor | None = None
) -> Tensor:
    """From the gradient of the routing weights."""
    index, wide = ids.long(), logits.float()
    grad = grad * routing.scale if expert_scale is None else grad * routing.scale * expert_scale.float()[index]
    # Each case gives the chosen scores, and the slopes of their logarithms.
    if routing.scoring.startswith("softmax"):
        probabilities = wide.softmax(-1)
        scores, slopes = probabilities.gather(-1, index), None
    elif routing.scoring.startswith("sigmoid"):
        scores = wide.gather(-1, index).sigmoid()
        slopes = 1 - scores
    else:
        chosen = wide.gather(-1, index)
        softplus = torch.nn.functional.softplus(chosen)
        scores, slopes = softplus.sqrt(), torch.where(softplus > 0, chosen.sigmoid() / (2 * softplus), 0)
    if routing.renormalize:
        total = scores.sum(-1, keepdim=True)
        scores = torch.where(total > 0, scores / total, scores)
        grad = grad - (grad * scores).sum(-1, keepdim=True)
    grad = grad * scores
    result = torch.zeros_like(wide).scatter(-1, index, grad if slopes is None else grad * slopes)
    if slopes is None and not routing.renormalize:
        result = result - probabilities * grad.sum(-1, keepdim=True)
    return result.to(logits.dtype)


def working_dtype(x: Tensor, precision: str) -> torch.dtype:
    return torch.bfloat16 if x.is_cuda and precision != "f32" else torch.float32


class ExpertPass:
    """A pass through a layer's routed or shared experts, for T tokens with R slots each."""

    def __init__(self, layer: MoELayer, shared: bool, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        stack, slots = ("shared", 1) if shared else ("experts", layer.routing.top_k)
        if getattr(layer._packed, stack) is None:
            raise ValueError("the layer has no shared expert")
        self.experts: Experts = getattr(layer._packed, stack)
        self.device = torch.device(layer.device)
        self.x = self.checked(x, "x", (len(x), self.experts.up.shape[-1]))
        self.weights = self.checked(weights, "weights", (len(x), slots)).float()
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids must be int32 or int64, but is {ids.dtype}")
        ids = self.checked(ids, "ids", (len(x), slots))
        self.ids = ids if ids.dtype == torch.int32 else ids.clamp(-1, self.experts.count).int()
        self.safe_ids = self.ids.clamp(0, self.experts.count - 1)
        self.present = self.ids == self.safe_ids

        constants = _constants_of(layer)
        *self.inner, self.down = (
            Projection(packed, *(constants.get(f"{stack}.{name}_{part}") for part in ("bias", "scales", "order")))
            for name in ("gate", "up", "down")
            if (packed := getattr(self.experts, name)) is not None
        )
        self.products_shape = (len(self.inner), *ids.shape, self.experts.up.shape[1])
        self.on_input = layer._packed.weight_on_input and not shared
        self.precision, self.dtype, self.kernels = layer.precision, working_dtype(x, layer.precision), _kernels_for(x)
        name = self.experts.activation
        limit = self.experts.limit or (7.0 if name == "swiglu_oai" else math.inf)
        alpha = self.experts.alpha or (math.inf if name == "situ" else 1.702)
        self.activation = _host_kernels.Activation(name, float(limit), float(alpha))

    def checked(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        if tensor.device != self.device:
            raise ValueError(f"{name} must be on {self.device}, but is on {tensor.device}")
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, but has {tuple(tensor.shape)}")
        return tensor.detach().contiguous()

    def forward(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The output, and gate and up before the activation, as (1 or 2, T, R, I)."""
        x, ids = self.x, self.ids
        y, products = x.new_empty(x.shape, dtype=dtype), x.new_empty(self.products_shape, dtype=self.dtype)
        if len(x) == 0:
            return y, products
        inputs = x[:, None] * self.weights[..., None] if self.on_input else x
        for (packed, bias, scales, order), out in zip(self.inner, products, strict=True):
            rows = inputs
            if order is not None:
                padded = torch.nn.functional.pad(inputs.view(len(x), -1, x.shape[-1]), (0, 1))
                rows = padded.expand(*ids.shape, -1).gather(-1, order[self.safe_ids])
            moe_gemm(rows, packed, ids, bias=bias, scales=scales, precision=self.precision, out=out)
        hidden = self.kernels.activate(products, self.present, self.activation)
        packed, bias, scales, _ = self.down
        shares = torch.ones_like(self.weights) if self.on_input else self.weights
        moe_gemm(hidden, packed, ids, bias=bias, scales=scales, routing_weights=shares, precision=self.precision, out=y)
        return y, products

    def backward(self, grad: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of the routing weights."""
        x, weights, down = self.x, self.weights, self.down
        grad = self.checked(grad, "grad", tuple(x.shape))
        products = self.checked(products, "products", self.products_shape).to(self.dtype)
        if len(x) == 0:
            return torch.empty_like(x), torch.empty_like(weights)
        transposed = self.kernels.Transposed(self.ids, self.experts.count)
        grad_hidden = transposed.pairs(grad.to(self.dtype)[None], [down])

        def scaled(values: Tensor, projection: Projection) -> Tensor:
            return values if projection.scales is None else values * projection.scales[self.safe_ids]

        outer = scaled(torch.ones_like(weights) if self.on_input else weights, down)
        factors = [scaled(outer, projection) for projection in self.inner]
        grad_products, dots = self.kernels.through_activation(products, grad_hidden, factors, self.activation)
        del grad_hidden

        if self.on_input:
            grad_pairs = transposed.pairs(grad_products, self.inner)
            grad_weights = (grad_pairs.float() * x[:, None]).sum(-1)
            grad_x = self.kernels.sum_slots(grad_pairs.mul_(weights[..., None]), self.present, x.dtype)
        else:
            grad_x = transposed.tokens(grad_products, self.inner, self.present, x.dtype)
            grad_weights = self.with_down_bias(scaled(dots, down), grad)
        return grad_x, torch.where(self.present, grad_weights, 0)

    def with_down_bias(self, grad_weights: Tensor, grad: Tensor) -> Tensor:
        """Adds that bias's part to the gradient of the routing weights."""
        if self.down.bias is None:
            return grad_weights
        return grad_weights + (grad.float() @ self.down.bias.T).gather(-1, self.safe_ids.long())
