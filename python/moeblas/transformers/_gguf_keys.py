"""A GGUF file's keys, and the settings that several of transformers' models make of them."""

from __future__ import annotations

import math
from typing import Any

from .._model import Model

Settings = dict[str, Any]


class Keys:
    """A file's keys without the architecture's name, and what its first MoE layer is like."""

    def __init__(self, files: Model) -> None:
        self.files, self.moe_layers = files, files.moe_layers
        self.layers = self.integer("block_count") - self.integer("nextn_predict_layers", 0)
        self.experts, fields = files._outline(files.moe_layers[0])
        self.routing, self.has_selection_bias = fields["routing"], "selection_bias" in fields
        self.width = self.columns("ffn_down_exps")

    def setting(self, key: str, default: Any = None) -> Any:
        return self.files.setting(f"{self.files.architecture}.{key}", default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.setting(key, default)
        if not isinstance(value, int | float):
            raise ValueError(f"the file must have a number for {self.files.architecture}.{key}, but has {value!r}")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self.number(key, default))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        values = self.setting(key)
        if isinstance(values, list) and len(values) >= self.layers:
            return [int(value) for value in values[: self.layers]]
        return [self.integer(key, default)] * self.layers

    def first_shape(self, tensor: str) -> tuple[int, ...]:
        """Of the first layer that has the tensor. If none has, it is empty."""
        shapes = (self.files.shapes.get(f"blk.{layer}.{tensor}") for layer in range(self.layers))
        return next(filter(None, shapes), ())

    def has(self, tensor: str) -> bool:
        return bool(self.first_shape(tensor))

    def columns(self, matrix: str) -> int:
        return (0, *self.first_shape(f"{matrix}.weight"))[-1]

    def require_renormalized(self) -> None:
        if not self.routing.renormalize:
            raise ValueError(f"transformers always renormalizes {self.files.architecture}, but the file does not")

    def require_scoring(self, scoring: str) -> None:
        if self.routing.scoring != scoring:
            raise ValueError(
                f"transformers routes {self.files.architecture} by {scoring}, but the file by {self.routing.scoring}"
            )


def common(keys: Keys) -> Settings:
    files, hidden, heads = keys.files, keys.integer("embedding_length"), max(keys.by_layer("attention.head_count"))
    if heads < 1 or "token_embd.weight" not in files.shapes:
        raise ValueError("the file must be a whole model, with attention heads and a token_embd.weight")
    tokens = {
        f"{name}_token_id": files.setting(f"tokenizer.ggml.{key}_token_id")
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
    }
    return {
        "vocab_size": files.shapes["token_embd.weight"][0],
        "hidden_size": hidden,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", heads)),
        "head_dim": keys.integer("attention.key_length", hidden // heads),
        "attention_bias": keys.has("attn_q.bias"),
        "max_position_embeddings": keys.integer("context_length"),
        "rope_parameters": rope_parameters(keys),
        "rms_norm_eps": float(
            keys.number("attention.layer_norm_rms_epsilon", keys.setting("attention.layer_norm_epsilon"))
        ),
        "tie_word_embeddings": "output.weight" not in files.shapes,
        "num_experts_per_tok": keys.routing.top_k,
        # A dense layer's width, or where there is none, the experts'.
        "intermediate_size": keys.columns("ffn_down") or keys.width,
        **tokens,
    }


def rope_parameters(keys: Keys) -> Settings:
    kind = keys.setting("rope.scaling.type", "linear")
    factor = float(keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)))
    plain = {"rope_type": "default", "rope_theta": float(keys.number("rope.freq_base", 10000))}
    if kind == "none" or factor in (0, 1):
        return plain
    if kind == "linear":
        return plain | {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise ValueError(f"rope.scaling.type must be none, linear or yarn, but is {kind!r}")
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.integer("rope.scaling.original_context_length"),
        "beta_fast": float(keys.number("rope.scaling.yarn_beta_fast", 32)),
        "beta_slow": float(keys.number("rope.scaling.yarn_beta_slow", 1)),
        # The file does not say, but the model's own configuration does.
        "truncate": keys.files.architecture != "gpt-oss",
    }
    mscale = 10.0 * keys.number("rope.scaling.yarn_log_multiplier", 0)
    return plain | yarn | ({"mscale": mscale, "mscale_all_dim": mscale} if mscale else {})


def partial_rope(keys: Keys, **more: Any) -> Settings:
    head = common(keys)["head_dim"]
    fraction = keys.integer("rope.dimension_count", head) / head
    return {"rope_parameters": rope_parameters(keys) | {"partial_rotary_factor": fraction} | more}


def two_ropes(keys: Keys, full_fraction: float = 1.0, usual_theta: float | None = None) -> Settings:
    """For a model whose sliding layers have their own, without scaling."""
    full = partial_rope(keys)["rope_parameters"]
    head = common(keys)["head_dim"]
    sliding = {
        "rope_type": "default",
        "rope_theta": float(keys.number("rope.freq_base_swa", usual_theta or full["rope_theta"])),
        "partial_rotary_factor": keys.integer("rope.dimension_count_swa", keys.integer("rope.dimension_count", head))
        / head,
    }
    full["partial_rotary_factor"] *= full_fraction
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def rope_factors(keys: Keys) -> list[float]:
    """What each frequency is divided by."""
    return keys.files.values("rope_freqs.weight").tolist() if "rope_freqs.weight" in keys.files.shapes else []


def with_factors(keys: Keys, factors: list[float]) -> Settings:
    """The one kind of RoPE that takes a factor for each frequency."""
    context = keys.integer("context_length")
    same = {"short_factor": factors, "long_factor": factors, "original_max_position_embeddings": context}
    return same | {"rope_type": "longrope", "factor": 1.0} if factors else {}


def sliding_layers(keys: Keys, full_first: bool = False) -> Settings:
    """Unless the file says otherwise, one layer in four has full attention."""
    pattern, window = keys.setting("attention.sliding_window_pattern", 4), keys.integer("attention.sliding_window", 0)
    if not isinstance(pattern, list):
        pattern = [(layer + (not full_first)) % pattern for layer in range(keys.layers)]
    kinds = ["sliding_attention" if slides and window else "full_attention" for slides in pattern[: keys.layers]]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def by_attention(keys: Keys, key: str, sliding: Settings) -> tuple[int, int]:
    """A key's value in the full layers and in the sliding ones."""
    found = set(zip(sliding["layer_types"], keys.by_layer(key), strict=True))
    if len(values := dict(found)) < len(found):
        raise ValueError(
            f"transformers needs {key} to be the same in all layers of one kind, but it is {sorted(found)}"
        )
    either = max(values.values())
    return values.get("full_attention", either), values.get("sliding_attention", either)


def latent_attention(keys: Keys) -> Settings:
    rope = keys.integer("rope.dimension_count")
    key, value = (
        keys.integer(f"attention.{part}_length_mla", 0) or keys.integer(f"attention.{part}_length")
        for part in ("key", "value")
    )
    return {
        "num_key_value_heads": max(keys.by_layer("attention.head_count")),
        "q_lora_rank": keys.columns("attn_q_b") or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "head_dim": rope,
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": key - rope,
        "v_head_dim": value,
    }


def indexer(keys: Keys) -> Settings:
    return {
        "index_topk": keys.integer("attention.indexer.top_k"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_n_heads": keys.integer("attention.indexer.head_count"),
    }


def own_indexers(keys: Keys) -> Settings:
    types = ["full" if own else "shared" for own in keys.by_layer("attention.indexer.types", 1)]
    return indexer(keys) | {"indexer_types": types}


def hyper_connections(keys: Keys) -> Settings:
    return {
        "hc_mult": keys.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.integer("hyper_connection.sinkhorn_iterations", 0),
        "hc_eps": float(keys.number("hyper_connection.epsilon")),
    }


def mlp_types(keys: Keys) -> Settings:
    return {"mlp_layer_types": ["sparse" if layer in keys.moe_layers else "dense" for layer in range(keys.layers)]}


def grouped_experts(keys: Keys, model_type: str) -> Settings:
    """DeepSeek-V3's settings for its block, which other models have taken over."""
    routing = keys.routing
    keys.require_scoring("softmax" if model_type in ("deepseek_v2", "mistral4", "mistral_large4_text") else "sigmoid")
    return {
        "model_type": model_type,
        "n_routed_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "first_k_dense_replace": keys.moe_layers[0],
        "n_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
        "n_group": routing.groups if routing.groups_used else 1,
        "topk_group": routing.groups_used or 1,
        "norm_topk_prob": routing.renormalize,
        "routed_scaling_factor": routing.scale,
    }


def swiglu_limits(keys: Keys, key: str) -> list[float]:
    """0 is none."""
    limits = keys.setting(key, 0)
    return (
        [float(limit) for limit in limits[: keys.layers]] if isinstance(limits, list) else [float(limits)] * keys.layers
    )


def one_limit(keys: Keys, shared_too: bool) -> Settings:
    routed = swiglu_limits(keys, "swiglu_clamp_exp")
    shared = swiglu_limits(keys, "swiglu_clamp_shexp") if shared_too and keys.setting("swiglu_clamp_shexp") else routed
    if len(limits := {each[layer] for each in (routed, shared) for layer in keys.moe_layers}) > 1:
        raise ValueError(f"transformers' model has one swiglu_limit, but the file has {sorted(limits)}")
    return {"swiglu_limit": limits.pop() or math.inf}
