"""transformers' configuration for a GGUF file, from its keys and the shapes of its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers

from .._model import Model

Settings = dict[str, Any]

# llama.cpp applies these keys, and transformers' models have nothing to match them but at these values.
_NEUTRAL = {"attention.causal": 1, "attention.temperature_scale": 0, "rope.scaling.attn_factor": 1}


def gguf_config(files: Model) -> transformers.PreTrainedConfig:
    if files.architecture not in _ARCHITECTURES or not files.moe_layers:
        raise ValueError(
            f"a GGUF file must have experts and one of the architectures {', '.join(_ARCHITECTURES)}, "
            f"but has {len(files.moe_layers)} layers of experts and is {files.architecture!r}"
        )
    keys = _Keys(files)
    settings = _common(keys) | _ARCHITECTURES[files.architecture](keys)
    model_type = settings.pop("model_type")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    neutral = dict(_NEUTRAL)
    if "partial_rotary_factor" not in settings["rope_parameters"] and model_type not in ("gemma4_text", "nemotron_h"):
        neutral["rope.dimension_count"] = settings["head_dim"]
    if model_type == "granitemoe":
        neutral["rope.scaling.finetuned"] = 1  # which there says whether it rotates at all
    if keys.routing.groups and "n_group" not in settings:
        neutral["expert_group_count"] = 1
    for key, value in neutral.items():
        if (stated := keys.number(key, value)) != value:
            raise ValueError(f"{files.architecture}.{key} is {stated}, and transformers' {model_type} needs {value}")
    return config


class _Keys:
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

    def require_scoring(self, scoring: str) -> None:
        if self.routing.scoring != scoring:
            raise ValueError(
                f"transformers routes {self.files.architecture} by {scoring}, but the file by {self.routing.scoring}"
            )


def _common(keys: _Keys) -> Settings:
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
        "rope_parameters": _rope(keys),
        "rms_norm_eps": float(keys.number("attention.layer_norm_rms_epsilon")),
        "tie_word_embeddings": "output.weight" not in files.shapes,
        "num_experts_per_tok": keys.routing.top_k,
        # A dense layer's width, or where there is none, the experts'.
        "intermediate_size": keys.columns("ffn_down") or keys.width,
        **tokens,
    }


def _rope(keys: _Keys) -> Settings:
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


def _partial_rope(keys: _Keys, **more: Any) -> Settings:
    head = _common(keys)["head_dim"]
    fraction = keys.integer("rope.dimension_count", head) / head
    return {"rope_parameters": _rope(keys) | {"partial_rotary_factor": fraction} | more}


def _mixtral(keys: _Keys, model_type: str = "mixtral") -> Settings:
    return {"model_type": model_type, "num_local_experts": keys.experts}


def _qwen(keys: _Keys, model_type: str) -> Settings:
    shared = {"shared_expert_intermediate_size": width} if (width := keys.columns("ffn_down_shexp")) else {}
    return shared | {
        "model_type": model_type,
        "num_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "norm_topk_prob": keys.routing.renormalize,
    }


def _qwen_hybrid(keys: _Keys, model_type: str) -> Settings:
    value_heads = keys.integer("ssm.time_step_rank")
    is_linear = (f"blk.{layer}.ssm_out.weight" in keys.files.shapes for layer in range(keys.layers))
    return _qwen(keys, model_type) | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // max(value_heads, 1),
        **_partial_rope(keys),
    }


def _qwen3_5(keys: _Keys) -> Settings:
    sections = keys.setting("rope.dimension_sections", [])[:3]
    return _qwen_hybrid(keys, "qwen3_5_moe_text") | _partial_rope(keys, mrope_section=sections, mrope_interleaved=True)


def _granite(keys: _Keys, model_type: str = "granitemoe") -> Settings:
    return _mixtral(keys, model_type) | {
        "embedding_multiplier": float(keys.number("embedding_scale")),
        "residual_multiplier": float(keys.number("residual_scale")),
        "attention_multiplier": float(keys.number("attention.scale")),
        "logits_scaling": float(keys.number("logit_scale")),
    }


def _granite_hybrid(keys: _Keys) -> Settings:
    return _granite(keys, "granitemoehybrid") | {
        "shared_intermediate_size": keys.columns("ffn_down_shexp"),
        "layer_types": ["attention" if heads else "mamba" for heads in keys.by_layer("attention.head_count_kv")],
        "position_embedding_type": "rope" if keys.number("rope.scaling.finetuned", 1) else "nope",
        "mamba_n_heads": keys.integer("ssm.time_step_rank"),
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_expand": keys.integer("ssm.inner_size") // keys.integer("embedding_length"),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
    }


def _grouped_experts(keys: _Keys, model_type: str) -> Settings:
    """DeepSeek-V3's settings for its block, which other models have taken over."""
    routing = keys.routing
    keys.require_scoring("softmax" if model_type == "deepseek_v2" else "sigmoid")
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


def _deepseek(keys: _Keys) -> Settings:
    routing, rope = keys.routing, keys.integer("rope.dimension_count")
    is_v2 = routing.scoring == "softmax"
    if is_v2 and (routing.renormalize or routing.groups_used < routing.groups):
        raise ValueError(
            "with a softmax, transformers' DeepSeek neither renormalizes nor ranks groups as llama.cpp does"
        )
    key, value = (
        keys.integer(f"attention.{part}_length_mla", 0) or keys.integer(f"attention.{part}_length")
        for part in ("key", "value")
    )
    return _grouped_experts(keys, "deepseek_v2" if is_v2 else "deepseek_v3") | {
        "num_key_value_heads": keys.integer("attention.head_count"),
        "q_lora_rank": keys.columns("attn_q_b") or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "head_dim": rope,
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": key - rope,
        "v_head_dim": value,
    }


def _glm_sparse(keys: _Keys) -> Settings:
    keys.require_scoring("sigmoid")
    if keys.setting("attention.indexer.types") is None and keys.integer("context_length") >= 2**20:
        raise ValueError("the file must have attention.indexer.types, to say which layers share an indexer")
    return _deepseek(keys) | {
        "model_type": "glm_moe_dsa",
        "index_topk": keys.integer("attention.indexer.top_k"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "indexer_types": ["full" if own else "shared" for own in keys.by_layer("attention.indexer.types", 1)],
    }


def _exaone(keys: _Keys) -> Settings:
    settings = _grouped_experts(keys, "exaone_moe") | _every_fourth_full(keys)
    return settings | {"num_experts": keys.experts, "num_shared_experts": settings["n_shared_experts"]}


def _every_fourth_full(keys: _Keys) -> Settings:
    pattern = keys.setting("attention.sliding_window_pattern", 4)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(keys.layers)]
    return {
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": ["sliding_attention" if layer else "full_attention" for layer in slides[: keys.layers]],
    }


def _afmoe(keys: _Keys) -> Settings:
    keys.require_scoring("sigmoid")
    if not keys.routing.renormalize:
        raise ValueError("transformers' afmoe always renormalizes, but the file does not")
    return (
        _qwen(keys, "afmoe")
        | _every_fourth_full(keys)
        | {
            "num_dense_layers": keys.moe_layers[0],
            "num_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
            "route_scale": keys.routing.scale,
            "mup_enabled": True,  # llama.cpp always scales the embedding
        }
    )


def _glm(keys: _Keys) -> Settings:
    return _grouped_experts(keys, "glm4_moe") | _partial_rope(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")}


def _minimax(keys: _Keys) -> Settings:
    keys.require_scoring("sigmoid")
    return _mixtral(keys, "minimax_m2") | _partial_rope(keys)


def _nemotron(keys: _Keys) -> Settings:
    kinds = {"ssm_out": "mamba", "attn_output": "attention", "ffn_down_exps": "moe"}
    heads = keys.integer("ssm.time_step_rank")
    return _grouped_experts(keys, "nemotron_h") | {
        "layers_block_type": [
            next((kind for part, kind in kinds.items() if f"blk.{layer}.{part}.weight" in keys.files.shapes), "mlp")
            for layer in range(keys.layers)
        ],
        "layer_norm_epsilon": float(keys.number("attention.layer_norm_rms_epsilon")),
        "moe_shared_expert_intermediate_size": keys.columns("ffn_down_shexp"),
        "moe_latent_size": keys.columns("ffn_latent_up") or None,
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.integer("ssm.inner_size") // max(heads, 1),
        "n_groups": keys.integer("ssm.group_count"),
        "ssm_state_size": keys.integer("ssm.state_size"),
        "conv_kernel": keys.integer("ssm.conv_kernel"),
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
    }


def _lfm2(keys: _Keys) -> Settings:
    keys.require_scoring("sigmoid")
    return _qwen(keys, "lfm2_moe") | {
        "layer_types": ["full_attention" if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")],
        "num_dense_layers": keys.moe_layers[0],
        "norm_eps": float(keys.number("attention.layer_norm_rms_epsilon")),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
    }


def _ernie(keys: _Keys) -> Settings:
    return {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "moe_num_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
        "moe_layer_start_index": keys.moe_layers[0],
        "moe_layer_interval": keys.integer("interleave_moe_layer_step"),
    }


def _rope_factors(keys: _Keys) -> list[float]:
    """What each frequency is divided by."""
    return keys.files.values("rope_freqs.weight").tolist() if "rope_freqs.weight" in keys.files.shapes else []


def _llama4(keys: _Keys) -> Settings:
    settings = _mixtral(keys, "llama4_text") | {
        "intermediate_size": keys.width,
        "intermediate_size_mlp": keys.columns("ffn_down") or keys.width,
        "moe_layers": [*keys.moe_layers],
        "use_qk_norm": keys.experts != 128,  # llama.cpp knows Maverick by this too
    }
    if keys.number("attention.sliding_window", 1) == 0:
        raise ValueError("attention.sliding_window is 0, and transformers' llama4_text needs chunked attention")
    if factors := _rope_factors(keys):
        # The one kind of RoPE that takes a factor for each frequency.
        context = keys.integer("context_length")
        same = {"short_factor": factors, "long_factor": factors, "original_max_position_embeddings": context}
        settings["rope_parameters"] = _rope(keys) | same | {"rope_type": "longrope", "factor": 1.0}
    return settings


def _gemma4(keys: _Keys) -> Settings:
    slides = keys.by_layer("attention.sliding_window_pattern")
    factors, kv_heads = _rope_factors(keys), dict(zip(slides, keys.by_layer("attention.head_count_kv"), strict=True))
    rotated = factors.count(1)
    if not rotated or slides[-1] or min(factors[rotated:], default=1e30) < 1e20:
        raise ValueError("Gemma 4 must end with full attention, whose rope_freqs are ones and then huge numbers")
    full = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)}
    sliding = {"rope_type": "default", "rope_theta": float(keys.number("rope.freq_base_swa", 10000))}
    own = {"head_dim": _common(keys)["head_dim"], "num_key_value_heads": kv_heads[0]}
    return {
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "num_experts": keys.experts,
        "top_k_experts": keys.routing.top_k,
        "moe_intermediate_size": keys.width,
        "layer_types": ["sliding_attention" if layer else "full_attention" for layer in slides],
        "sliding_window": keys.integer("attention.sliding_window"),
        "head_dim": keys.integer("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get(1, kv_heads[0]),
        "per_layer_config": {layer: own for layer, sliding in enumerate(slides) if not sliding},
        "attention_k_eq_v": f"blk.{keys.layers - 1}.attn_v.weight" not in keys.files.shapes,
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input"),
        "final_logit_softcapping": float(keys.number("final_logit_softcapping", 30)) or None,
        "rope_parameters": {"full_attention": _rope(keys) | full, "sliding_attention": sliding},
    }


# By GGUF's name: the model_type, and the settings that are not common to all.
_ARCHITECTURES: dict[str, Callable[[_Keys], Settings]] = {
    "qwen3moe": lambda keys: _qwen(keys, "qwen3_moe"),
    "llama": _mixtral,
    "gpt-oss": lambda keys: _mixtral(keys, "gpt_oss") | {"sliding_window": keys.integer("attention.sliding_window")},
    "deepseek2": _deepseek,
    "olmoe": lambda keys: _qwen(keys, "olmoe") | {"clip_qkv": float(keys.number("attention.clamp_kqv", 0)) or None},
    "granitemoe": _granite,
    "afmoe": _afmoe,
    "dots1": lambda keys: _grouped_experts(keys, "dots1") | {"sliding_window": None},
    "ernie4_5-moe": _ernie,
    "exaone-moe": _exaone,
    "glm-dsa": _glm_sparse,
    "gemma4": _gemma4,
    "glm4moe": _glm,
    "granitehybrid": _granite_hybrid,
    "hunyuan-moe": lambda keys: {"model_type": "hunyuan_v1_moe", "num_experts": keys.experts},
    "lfm2moe": _lfm2,
    "llama4": _llama4,
    "minimax-m2": _minimax,
    "nemotron_h_moe": _nemotron,
    "qwen2moe": lambda keys: _qwen(keys, "qwen2_moe") | {"qkv_bias": keys.has("attn_q.bias")},
    "qwen35moe": _qwen3_5,
    "qwen3next": lambda keys: _qwen_hybrid(keys, "qwen3_next"),
    # The file holds only the language model. Text has the same position along every axis, which is ordinary RoPE.
    "qwen3vlmoe": lambda keys: _qwen(keys, "qwen3_moe"),
}
