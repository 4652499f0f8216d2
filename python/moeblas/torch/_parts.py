"""A block in parts, for layers whose routed experts are spread over devices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._arrays import Array
from .._model import Matrix
from .._names import instance
from .._recipe import Experts, Recipe, Routing
from .._weights import dequantize
from ._dense import Linear
from ._layer import MoELayer, looked_up, routed_rows
from ._operators import route


class Router(nn.Module):
    """A recipe's router with ordinary float32 parameters. They are frozen until `requires_grad_()`."""

    def __init__(self, recipe: Recipe, device: Any = "cpu") -> None:
        super().__init__()
        weights = instance(recipe, Recipe, "recipe").router or recipe.hash_router
        if weights is None:
            raise ValueError("the recipe has no router")

        def tensor(values: Array) -> Tensor | None:
            return None if values is None else torch.tensor(values, device=device)

        self.routing = recipe.routing
        self.weight = nn.Parameter(tensor(dequantize(weights)), requires_grad=False)
        self.bias = None if recipe.router_bias is None else nn.Parameter(tensor(recipe.router_bias), False)
        self.register_buffer("selection_bias", tensor(recipe.selection_bias))
        self.register_buffer("expert_scale", tensor(recipe.expert_scale))
        self.register_buffer("token_experts", tensor(recipe.token_experts))

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's ids and weights."""
        # Rounded logits would change which experts are chosen.
        with torch.autocast(x.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.float()
            logits = nn.functional.linear(x.float(), self.weight.float(), bias)
        if (table := getattr(self, "token_experts", None)) is not None:  # a pickle may lack it
            return looked_up(logits, self.routing, table, token_ids)
        return route(logits, self.routing, selection_bias=self.selection_bias, expert_scale=self.expert_scale)


class SpreadLayer(nn.Module):
    """Runs the router and the shared expert on `device`. A subclass runs the routed experts."""

    def __init__(self, recipe: Recipe, device: torch.device, options: dict[str, Any]) -> None:
        super().__init__()
        self.top_k, self.hidden = recipe.routing.top_k, recipe.experts.up.shape[-1]
        self.router = Router(recipe, device) if recipe.router or recipe.hash_router else None
        self.shared, self.shared_is_gated = None, recipe.shared_gate is not None
        if recipe.shared is not None:
            alone = Recipe(recipe.shared, Routing(1, scoring="sigmoid"), recipe.shared_gate)
            self.shared = MoELayer(alone, device, **options)
        if recipe.latent_down is not None:
            projections = (recipe.latent_down, recipe.latent_up)
            self.latent = nn.ModuleList(Linear(Matrix(part), None, device, precision="f32") for part in projections)

    @staticmethod
    def pack_share(recipe: Recipe, experts: Experts, device: Any, options: dict[str, Any]) -> MoELayer:
        share = Recipe(experts, Routing(recipe.routing.top_k), weight_on_input=recipe.weight_on_input)
        return MoELayer(share, device, **options)

    @staticmethod
    def table_rows(ids: Tensor, experts: int) -> Tensor:
        """For tables that have a last row for the ids that name no expert."""
        return ids.clamp(-1, experts) % (experts + 1)

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For rows of tokens, the sum of the routed experts and of `shared_output`, in float32."""
        raise NotImplementedError

    def shared_output(self, x: Tensor) -> Tensor:
        """What joins the routed experts' sum. With latent experts, the shared expert joins only later."""
        return x.new_zeros(x.shape, dtype=torch.float32) if hasattr(self, "latent") else self._through_shared(x)

    def _through_shared(self, x: Tensor) -> Tensor:
        if self.shared is None:
            return x.new_zeros(x.shape, dtype=torch.float32)
        return self.shared(
            x, None if self.shared_is_gated else x.new_zeros((len(x), 1), dtype=torch.int32), float32=True
        )

    def forward(
        self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None, *, token_ids: Tensor | None = None
    ) -> Tensor:
        """As `MoELayer`."""
        router = self.router
        choose = None if router is None else lambda x: router(x, token_ids)
        if hasattr(self, "latent"):
            down, up = self.latent
            rows, ids, weights = routed_rows(x, ids, weights, down.in_features, self.top_k, choose)
            y = up(self.routed(down(rows.float()), ids, weights)) + self._through_shared(rows)
        else:
            y = self.routed(*routed_rows(x, ids, weights, self.hidden, self.top_k, choose))
        return y.view(x.shape).to(x.dtype)
