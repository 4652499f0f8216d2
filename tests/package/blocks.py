"""Random blocks of every kind, and a plain implementation to judge them by."""

import numpy as np

import moeblas

EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 2, 96, 160
ACTIVATIONS = [
    "identity",
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "relu_squared",
    "silu_clamp_before",
    "silu_clamp_after",
    "swiglu_oai",
    "situ",
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def error(values, expected):
    values, expected = (
        np.asarray(a.detach().double().cpu() if hasattr(a, "detach") else a, np.float64) for a in (values, expected)
    )
    assert values.shape == expected.shape
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def make_experts(count=EXPERTS, gated=True, extras=False, seed=0, **settings):
    """With `extras`: biases, scales and column orders."""
    rng = np.random.default_rng(seed)
    fields = {}
    for name in ("gate", "up", "down")[not gated :]:
        rows, columns = (HIDDEN, WIDTH) if name == "down" else (WIDTH, HIDDEN)
        values = rng.standard_normal((count, rows, columns), dtype=np.float32) / columns**0.5
        fields[name] = moeblas.quantize(values, "q8_0" if name == "down" else "q4_0")
        if extras:
            fields[f"{name}_bias"] = rng.normal(0, 0.3, (count, rows))
            fields[f"{name}_scales"] = rng.uniform(0.5, 2, count)
        if extras and name != "down":
            fields[f"{name}_order"] = np.stack([rng.permutation(HIDDEN) for _ in range(count)])
    return moeblas.Experts(**fields, **settings)


def make_recipe(kind="plain"):
    router = normal(EXPERTS, HIDDEN, seed=1) / HIDDEN**0.5
    if kind == "plain":
        return moeblas.Recipe(make_experts(), moeblas.Routing(TOP_K, renormalize=True), router)
    if kind == "raw_softmax":
        shared, gate = make_experts(1, seed=2), normal(1, HIDDEN, seed=3) / HIDDEN**0.5
        return moeblas.Recipe(make_experts(), moeblas.Routing(TOP_K), router, shared=shared, shared_gate=gate)
    if kind == "on_input":
        routing = moeblas.Routing(TOP_K, scoring="sigmoid")
        return moeblas.Recipe(make_experts(extras=True), routing, router, weight_on_input=True)
    if kind == "ungated":
        experts = make_experts(gated=False, activation="relu_squared")
        return moeblas.Recipe(experts, moeblas.Routing(TOP_K, scoring="sqrt_softplus", renormalize=True), router)
    if kind == "latent":
        down, up = normal(64, HIDDEN, seed=4) / HIDDEN**0.5, normal(HIDDEN, 64, seed=5) / 8
        experts = moeblas.Experts(up=normal(EXPERTS, 32, 64, seed=6) / 8, down=normal(EXPERTS, 64, 32, seed=7) / 6)
        routing = moeblas.Routing(TOP_K, scoring="sigmoid_logit_bias")
        parts = dict(latent_down=down, latent_up=up, shared=make_experts(1, seed=2), selection_bias=normal(EXPERTS))
        return moeblas.Recipe(experts, routing, router, **parts)
    assert kind == "everything"
    return moeblas.Recipe(
        make_experts(extras=True, activation="swiglu_oai", limit=2.0),
        moeblas.Routing(TOP_K, scoring="sigmoid", renormalize=True, scale=2.5),
        router,
        router_bias=normal(EXPERTS, seed=4),
        selection_bias=normal(EXPERTS, seed=5) / 10,
        expert_scale=np.linspace(0.5, 1.5, EXPERTS),
        shared=make_experts(1, seed=2),
    )


KINDS = ["plain", "raw_softmax", "on_input", "ungated", "latent", "everything"]


def awkward_ids(tokens, seed=0):
    """Expert 1 gets nothing, some tokens name an expert twice, and some slots name none."""
    return np.random.default_rng(seed).choice([-1, 0, 0, 0, 2, 3, 4, 5, EXPERTS], (tokens, TOP_K))
