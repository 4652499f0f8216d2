"""What a MoE block is made of, in host memory and for any device. moeblas/layer.h defines each field."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ._arrays import Array
from ._names import ACTIVATIONS, SCORINGS, instance, integer, number_of
from ._weights import Quantized, Weights, dequantize, portable, quantize, type_info


@dataclass(frozen=True)
class Routing:
    """How logits become each token's experts and their weights."""

    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 0
    groups_used: int = 0

    @functools.cached_property
    def _fields(self) -> tuple[int, int, int, float, int, int]:
        """As the extension takes them."""
        if self.scale == 0:
            raise ValueError("scale must not be 0")
        return (
            integer(self.top_k, "top_k"),
            number_of(self.scoring, SCORINGS, "scoring"),
            int(bool(self.renormalize)),
            float(self.scale),
            integer(self.groups, "groups"),
            integer(self.groups_used, "groups_used"),
        )

    @staticmethod
    def _from_fields(top_k: int, scoring: int, renormalize: int, scale: float, groups: int, used: int) -> Routing:
        return Routing(
            top_k,
            scoring=SCORINGS[scoring],
            renormalize=bool(renormalize),
            scale=scale or 1.0,
            groups=groups,
            groups_used=used,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    """A stack of E feed-forward experts of width I, on hidden states of size H.

    Each projection is a `Quantized`, or an array of floats. It computes `scales[e] * (x[order[e]] @ W[e].T) + bias[e]`.
    """

    gate: Any = None  # (E, I, H); None for ungated experts
    up: Any  # (E, I, H)
    down: Any  # (E, H, I)
    gate_bias: Array = None  # (E, I)
    up_bias: Array = None  # (E, I)
    down_bias: Array = None  # (E, H)
    gate_scales: Array = None  # (E,)
    up_scales: Array = None
    down_scales: Array = None
    gate_order: Array = None  # (E, H) integers
    up_order: Array = None
    activation: str = "silu"
    limit: float = 0.0  # 0 takes the activation's usual one
    alpha: float = 0.0

    def __post_init__(self) -> None:
        _normalize(self, ("gate", "up", "down"), rank=3)
        if self.up is None or self.down is None:
            raise TypeError("up and down must be weights, but one is None")

    @property
    def count(self) -> int:
        return self.up.shape[0]

    def select(self, ids: Iterable[int]) -> Experts:
        """A copy of these experts alone, in this order. Of a mapped file, it reads no others."""
        chosen = [integer(expert, "an expert") for expert in ids]
        if not chosen or min(chosen) < 0 or max(chosen) >= self.count:
            raise ValueError(f"ids must be one or more experts from 0 to {self.count - 1}, but are {chosen}")

        def take(_: str, value: Any) -> Any:
            if isinstance(value, Quantized):
                return Quantized(value.type, value.blocks[chosen], value.columns)
            return value[chosen]

        return replace_arrays(self, take)

    def quantize(self, type: str) -> Experts:
        """With every projection rounded to `type`. At most one expert's matrix is held as floats at a time."""
        return replace_arrays(self, lambda _, value: _rounded(value, type) if isinstance(value, Quantized) else value)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A whole block: from its normalized input to its output, without the residual."""

    experts: Experts
    routing: Routing
    router: Any = None  # (E, H); None if every call brings its own ids
    _: KW_ONLY
    router_bias: Array = None  # (E,), added to the logits
    selection_bias: Array = None  # (E,), which only decides who is chosen
    expert_scale: Array = None  # (E,), a factor of the routing weights
    weight_on_input: bool = False
    shared: Experts | None = None  # one expert that every token takes
    shared_gate: Any = None  # (1, H): the shared expert is weighted by the sigmoid of this product
    latent_down: Any = None  # (L, H) and (H, L): the routed experts work on L values, between these two projections
    latent_up: Any = None
    hash_router: Any = None  # (E, H), in the place of `router`: it only weights the experts that the next one names
    token_experts: Array = None  # (vocabulary, top_k) integers

    def __post_init__(self) -> None:
        instance(self.experts, Experts, "experts")
        instance(self.routing, Routing, "routing")
        if self.shared is not None:
            instance(self.shared, Experts, "shared")
        _normalize(self, ("router", "shared_gate", "latent_down", "latent_up", "hash_router"), rank=2)

    @property
    def hidden(self) -> int:
        """The size of the block's input and output."""
        return (self.experts.up if self.latent_down is None else self.latent_down).shape[-1]


_SETTINGS = {"routing", "weight_on_input", "activation", "limit", "alpha"}


def _normalize(part: Experts | Recipe, matrices: tuple[str, ...], rank: int) -> None:
    """Gives all weights NumPy blocks without a copy, and makes NumPy copies of the small arrays."""
    for name, value in vars(part).items():
        if value is None or name in _SETTINGS or name in ("experts", "shared") or isinstance(value, Weights):
            continue
        try:
            stored = _with_rank(portable(value), rank) if name in matrices else _small_array(name, value)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None
        object.__setattr__(part, name, stored)


def _with_rank(weights: Quantized, rank: int) -> Quantized:
    if len(weights.shape) == rank:
        return weights
    if rank == 2 and weights.shape[0] != 1:
        raise ValueError(f"it must be one matrix, but has shape {weights.shape}")
    return Quantized(weights.type, weights.blocks[None] if rank == 3 else weights.blocks[0], weights.columns)


def _small_array(name: str, value: Array) -> Array:
    is_index = name.endswith("_order") or name == "token_experts"
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        # NumPy cannot take bfloat16 itself.
        value = np.from_dlpack(value) if is_index else dequantize(portable(value[None]))[0]
    return np.asarray(value).astype(np.int32 if is_index else np.float32, "C", "same_kind")


def _rounded(stack: Quantized, type: str) -> Quantized:
    if stack.type == type_info(type).name:
        return stack
    blocks = np.empty((*stack.shape[:-1], type_info(type).row_bytes(stack.columns)), np.uint8)
    for source, target in zip(stack.blocks, blocks, strict=True):
        target[...] = quantize(dequantize(Quantized(stack.type, source, stack.columns)), type).blocks
    return Quantized(type, blocks, stack.columns)


def named_arrays(part: Experts | Recipe, prefix: str = "") -> dict[str, Any]:
    """All weights and arrays, under names such as "experts.up"."""
    found: dict[str, Any] = {}
    for name, value in vars(part).items():
        if isinstance(value, Experts):
            found |= named_arrays(value, f"{name}.")
        elif value is not None and name not in _SETTINGS:
            found[prefix + name] = value
    return found


def replace_arrays(part: Any, replacement: Callable[[str, Any], Any], prefix: str = "") -> Any:
    """A recipe, or experts, with `replacement(name, value)` for each entry of `named_arrays`."""
    changes = {
        name: replace_arrays(value, replacement, f"{name}.")
        if isinstance(value, Experts)
        else replacement(prefix + name, value)
        for name, value in vars(part).items()
        if value is not None and name not in _SETTINGS
    }
    return dataclasses.replace(part, **changes)


def to_native(recipe: Recipe) -> dict[str, Any]:
    def fields(experts: Experts | None) -> dict[str, Any] | None:
        if experts is None:
            return None
        activation = number_of(experts.activation, ACTIVATIONS, "activation")
        settings = {"activation": activation, "limit": float(experts.limit), "alpha": float(experts.alpha)}
        # Where both orders have one address, one gather serves both.
        same = experts.up_order is not None and np.array_equal(experts.gate_order, experts.up_order)
        return vars(experts) | settings | ({"gate_order": experts.up_order} if same else {})

    # A pickle may lack fields, which then have their defaults.
    return {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)} | {
        "vocabulary": 0 if recipe.token_experts is None else len(recipe.token_experts),
        "experts": fields(recipe.experts),
        "shared": fields(recipe.shared),
        "weight_on_input": int(bool(recipe.weight_on_input)),
    }


def from_native(fields: dict[str, Any]) -> dict[str, Any]:
    """Arguments of `Recipe` or `Experts`."""

    def value_of(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return Experts(**from_native(value))
        if isinstance(value, tuple):
            return Quantized(*value)
        return ACTIVATIONS[value] if name == "activation" else bool(value) if name == "weight_on_input" else value

    return {name: value_of(name, value) for name, value in fields.items() if name != "vocabulary"}
