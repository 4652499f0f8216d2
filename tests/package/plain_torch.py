"""A recipe on its dequantized weights, in float64 and in ordinary PyTorch, so that autograd gives its gradients."""

import math

import torch
from torch.nn import functional

import moeblas


def tensor(values):
    return torch.tensor(moeblas.dequantize(values) if isinstance(values, moeblas.Quantized) else values).double()


def soft_cap(values, limit):
    return limit * torch.tanh(values / limit) if limit else values


def activate(experts, g, u):
    name = experts.activation
    limit = experts.limit or (7 if name == "swiglu_oai" else math.inf)
    h = g.clamp(max=limit)
    value = {
        "identity": lambda: g,
        "silu": lambda: functional.silu(g),
        "gelu": lambda: functional.gelu(g),
        "gelu_tanh": lambda: functional.gelu(g, approximate="tanh"),
        "relu": g.relu,
        "relu_squared": lambda: g.relu() ** 2,
        "silu_clamp_before": lambda: functional.silu(h),
        "silu_clamp_after": lambda: functional.silu(g).clamp(max=limit),
        "swiglu_oai": lambda: h * torch.sigmoid((experts.alpha or 1.702) * h),
        "situ": lambda: soft_cap(g, experts.limit) * g.sigmoid(),
    }[name]()
    if u is None:
        return value
    if name == "situ":
        return value * soft_cap(u, experts.alpha)
    if name == "swiglu_oai":
        return value * (u.clamp(-limit, limit) + 1)
    return value * (u.clamp(-limit, limit) if "clamp" in name else u)


def expert(experts, index, x, deltas=()):
    def project(name, x):
        weights, bias, scales, order = (
            getattr(experts, name + part, None) for part in ("", "_bias", "_scales", "_order")
        )
        y = (x if order is None else x[..., order[index]]) @ tensor(weights)[index].T
        y = y * (1 if scales is None else float(scales[index])) + (0 if bias is None else tensor(bias)[index])
        return y + x @ deltas[name][index].T if name in deltas else y

    if experts.gate is None:
        return project("down", activate(experts, project("up", x), None))
    return project("down", activate(experts, project("gate", x), project("up", x)))


def route(routing, logits, selection_bias=None, expert_scale=None):
    scores = {
        "softmax": lambda: logits.softmax(-1),
        "sigmoid": logits.sigmoid,
        "sigmoid_logit_bias": logits.sigmoid,
        "sqrt_softplus": lambda: functional.softplus(logits).sqrt(),
    }[routing.scoring]()
    ranks = logits if routing.scoring == "sigmoid_logit_bias" else scores
    ids = (ranks + (0 if selection_bias is None else tensor(selection_bias))).topk(routing.top_k).indices
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights * routing.scale * (1 if expert_scale is None else tensor(expert_scale)[ids])


def layer(recipe, x, ids=None, weights=None, deltas=()):
    """`deltas` are added to the routed experts' weights, by the name of the projection."""
    x = x.double().cpu()
    if ids is None:
        logits = x @ tensor(recipe.router).T + (0 if recipe.router_bias is None else tensor(recipe.router_bias))
        ids, weights = route(recipe.routing, logits, recipe.selection_bias, recipe.expert_scale)
    inner = x if recipe.latent_down is None else x @ tensor(recipe.latent_down).T
    y = torch.zeros_like(inner)
    for slot_ids, weight in zip(ids.cpu().split(1, -1), weights.double().cpu().split(1, -1), strict=True):
        for index in range(recipe.experts.count):
            if recipe.weight_on_input:
                y = y + (slot_ids == index) * expert(recipe.experts, index, inner * weight, deltas)
            else:
                y = y + (slot_ids == index) * weight * expert(recipe.experts, index, inner, deltas)
    if recipe.latent_up is not None:
        y = y @ tensor(recipe.latent_up).T
    if recipe.shared is not None:
        gate = 1 if recipe.shared_gate is None else torch.sigmoid(x @ tensor(recipe.shared_gate).T)
        y = y + gate * expert(recipe.shared, 0, x)
    return y
