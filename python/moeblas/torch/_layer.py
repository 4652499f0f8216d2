from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _layer
from .._arrays import refuse_tangents
from .._model import FilePath, Model
from .._names import instance
from .._recipe import Experts, Recipe, Routing, named_arrays, replace_arrays
from .._weights import Quantized, Weights, type_info
from ._cache import CachedLayer, ExpertCache
from ._operators import gemm, route, run_layer, traced_handle, unwatched, variable_handle
from ._products import backward_precision


def _key(name: str, value: Any) -> str:
    """A state_dict holds only tensors, so the type of its blocks is part of their name."""
    return f"{name}.{value.type}" if isinstance(value, Quantized | Weights) else name


def _stored_shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, Quantized | Weights):
        return value.shape
    return (*value.shape[:-1], type_info(value.type).row_bytes(value.shape[-1]))


def torch_device(device: Any) -> torch.device:
    """With CUDA's current card filled in."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu or cuda, but is {device}")
    return torch.empty(0, device=device).device


def routed_rows(
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    hidden: int,
    top_k: int,
    router: Callable[[Tensor], tuple[Tensor, Tensor]] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A call's arguments, checked and completed, with a row for each token."""
    for name, given in (("x", x), ("ids", ids), ("weights", weights)):
        if not isinstance(given, Tensor) and (given is not None or name == "x"):
            raise TypeError(f"{name} must be a Tensor, but is a {type(given).__name__}")
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x must have shape (..., {hidden}), but has {tuple(x.shape)}")
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"x must be float32 or float16 or bfloat16, but is {x.dtype}")
    if ids is None:
        if weights is not None or router is None:
            raise ValueError("ids are needed with weights, and where the layer has no router")
        ids, weights = router(x)
    elif weights is None:
        weights = torch.ones_like(ids, dtype=torch.float32)
    pairs = (*x.shape[:-1], top_k)
    if ids.shape != pairs or weights.shape != pairs:
        raise ValueError(f"ids and weights must have shape {pairs}, but have {ids.shape} and {weights.shape}")
    return x.reshape(-1, hidden), ids.reshape(-1, top_k), weights.reshape(-1, top_k).float()


def looked_up(logits: Tensor, routing: Routing, table: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids and weights of a hash router."""
    if token_ids is None or token_ids.shape != logits.shape[:-1]:
        raise ValueError(f"the layer has a hash router, so it needs ids, or token_ids of shape {(*logits.shape[:-1],)}")
    ids = nn.functional.embedding(token_ids, table)
    order, weights = route(logits.gather(-1, ids.long()), routing)
    return ids.gather(-1, order.long()), weights


class MoELayer(nn.Module):
    """`moeblas.MoELayer` as a module. Its weights are frozen, and are not among its parameters or buffers.

    `state_dict` and pickles hold them in the portable format. `to` repacks them for another device, and ignores dtypes.
    `threads` is PyTorch's count when the layer is packed, unless it is given. With a `cache`, a layer on CUDA reads its
    routed experts where the recipe has them, so those must stay unchanged.
    """

    cache: ExpertCache | None = None
    # For a layer in a cache: the same on the CPU, which takes the calls that need gradients. It is no submodule.
    _on_host: MoELayer | None = None
    # Set where the ids come from a model's own router, which saves CUDA the operator that guards against larger ones.
    _ids_fit_int32 = False
    # The recipe's arrays that are copies of another module's, whose `state_dict` has them.
    _copies: tuple[str, ...] = ()

    def __init__(
        self,
        recipe: Recipe,
        device: Any = "cpu",
        *,
        precision: str = "auto",
        threads: int = 0,
        borrow: bool = False,
        kernels: str = "",
        cache: ExpertCache | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.threads = precision, threads
        if cache is not None:
            self.cache, self._place = cache, instance(cache, ExpertCache, "cache")._new_place()
        self._pack(recipe, torch_device(device), borrow, kernels)

    @classmethod
    def from_file(
        cls, path: FilePath, layer: int, device: Any = "cpu", *, type: str | None = None, **options: Any
    ) -> MoELayer:
        """As `moeblas.MoELayer.from_file`."""
        return cls(Model(path).recipe(layer, type=type), device, **options)

    def _pack(self, recipe: Recipe, device: torch.device, borrow: bool = False, kernels: str = "") -> None:
        threads = self.threads or torch.get_num_threads()
        self.packed: _layer.MoELayer
        on_host = None
        if self.cache is None or device.type == "cpu":
            self.packed = _layer.MoELayer(
                recipe, device, precision=self.precision, threads=threads, borrow=borrow, kernels=kernels
            )
        else:
            on_host = MoELayer(recipe, precision=backward_precision(self.precision), threads=threads, borrow=True)
            self.packed = CachedLayer(recipe, str(device), self.cache, self._place, self.precision, threads, kernels)
        self.device, self._handle, self.__dict__["_on_host"] = device, variable_handle(self.packed), on_host
        if self.cache is not None:
            self.cache._update(self._place, self)
        for weights in named_arrays(self.packed._packed).values():
            if isinstance(weights, Weights):
                weights._variable_handle = variable_handle(weights)
        self._routing_constants = {
            name: None if (values := getattr(recipe, name)) is None else torch.tensor(values, device=device)
            for name in ("router_bias", "selection_bias", "expert_scale", "token_experts")
        }

    def forward(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        float32: bool = False,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """As `moeblas.MoELayer`. The result has the dtype of `x`, unless `float32` asks for the sum before rounding."""
        if ids is None and weights is None and (table := self._routing_constants["token_experts"]) is not None:
            recipe, bias = self.packed._packed, self._routing_constants["router_bias"]
            logits = gemm(x, recipe.hash_router, bias, precision="f32", float32=True)
            ids, weights = looked_up(logits, recipe.routing, table, token_ids)
        if self._ids_fit_int32 and isinstance(ids, Tensor) and ids.is_cuda and ids.dtype == torch.int64:
            ids = ids.int()
        if torch.is_grad_enabled() and (getattr(x, "requires_grad", False) or getattr(weights, "requires_grad", False)):
            return self._forward_with_gradients(x, ids, weights, float32)
        if unwatched(x) and (ids is None or type(ids) is Tensor) and (weights is None or type(weights) is Tensor):
            return run_layer(self.packed, x, ids, weights, float32)
        refuse_tangents(x, weights)
        return torch.ops.moeblas.moe(x, ids, weights, traced_handle(self.packed, self._handle), float32)

    def _forward_with_gradients(self, x: Tensor, ids: Tensor | None, weights: Tensor | None, float32: bool) -> Tensor:
        if self._on_host is not None:
            if x.device != self.device:
                raise ValueError(f"x must be on {self.device}, but is on {x.device}")
            inputs = (tensor.cpu() if isinstance(tensor, Tensor) else tensor for tensor in (x, ids, weights))
            return self._on_host(*inputs, float32=float32).to(x.device)
        refuse_tangents(x, weights)
        recipe, constants = self.packed._packed, self._routing_constants

        def own_router(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = gemm(x, recipe.router, constants["router_bias"], precision="f32", float32=True)
            return route(
                logits,
                recipe.routing,
                selection_bias=constants["selection_bias"],
                expert_scale=constants["expert_scale"],
            )

        def through(experts: Experts, rows: Tensor, ids: Tensor, weights: Tensor, shared: bool) -> Tensor:
            sizes = 1 if experts.gate is None else 2, experts.up.shape[1]
            wide = float32 or recipe.shared is not None
            handle = traced_handle(self.packed, self._handle)
            return torch.ops.moeblas.experts(rows, ids, weights, handle, shared, wide, *sizes, self.precision, True)[0]

        router = None if recipe.router is None else own_router
        rows, ids, weights = routed_rows(x, ids, weights, self.packed.hidden, recipe.routing.top_k, router)
        if recipe.latent_down is None:
            y = through(recipe.experts, rows, ids, weights, False)
        else:
            latent = gemm(rows, recipe.latent_down, precision="f32", float32=True)
            y = gemm(through(recipe.experts, latent, ids, weights, False), recipe.latent_up, precision="f32")
        if recipe.shared is not None:
            if recipe.shared_gate is None:
                gates = torch.ones_like(weights[:, :1])
            else:
                gates = gemm(rows, recipe.shared_gate, precision="f32", float32=True).sigmoid()
            y = y + through(recipe.shared, rows, torch.zeros_like(ids[:, :1]), gates, True)
        return y.view(x.shape).to(torch.float32 if float32 else x.dtype)

    def extra_repr(self) -> str:
        return self.packed._summary()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoELayer:
        device = torch_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device:
            self._pack(self.packed.recipe(), device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, value in named_arrays(self.packed.recipe()).items():
            if name not in self._copies:
                destination[prefix + _key(name, value)] = torch.from_numpy(getattr(value, "blocks", value))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        arrays = named_arrays(self.packed._packed)
        own = {prefix + _key(name, value): value for name, value in arrays.items() if name not in self._copies}
        given = {key: state_dict[key] for key in own if key in state_dict}
        missing_keys += [key for key in own if key not in given]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in own]
        in_blocks = {key: isinstance(value, Quantized | Weights) for key, value in own.items()}
        errors = [
            f"{key} must be {'uint8' if in_blocks[key] else 'numbers'} of shape "
            f"{_stored_shape(own[key])}, but is {tensor.dtype} of shape {tuple(tensor.shape)}"
            for key, tensor in given.items()
            if tensor.shape != _stored_shape(own[key]) or in_blocks[key] != (tensor.dtype == torch.uint8)
        ]
        error_msgs += errors
        if errors or not given:
            return

        def loaded(name: str, value: Any) -> Any:
            tensor = given.get(prefix + _key(name, value))
            if tensor is None:
                return value.unpack() if isinstance(value, Weights) else value
            tensor = tensor.to("cpu", copy=self._on_host is not None).contiguous()
            return Quantized(value.type, tensor, value.shape[-1]) if isinstance(value, Quantized | Weights) else tensor

        self._pack(replace_arrays(self.packed._packed, loaded), self.device, kernels=self.packed._chosen_kernels)

    def __getstate__(self) -> dict[str, Any]:
        # The device is that of an empty tensor, which torch.load's map_location can move.
        portable = {"packed": self.packed.recipe(), "device": torch.empty(0, device=self.device), "_handle": None}
        portable["_routing_constants"] = portable["_on_host"] = None
        return super().__getstate__() | portable

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.cache is not None and self._place in self.cache._modules:  # a shallow copy
            self._place = self.cache._new_place()
        self._pack(state["packed"], state["device"].device)
