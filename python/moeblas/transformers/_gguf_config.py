"""transformers' configuration for a GGUF file, from its keys and the shapes of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

import transformers

from .._model import Model
from ._gguf_keys import (
    Keys,
    Settings,
    by_attention,
    common,
    grouped_experts,
    hyper_connections,
    indexer,
    latent_attention,
    mlp_types,
    one_limit,
    own_indexers,
    partial_rope,
    rope_factors,
    rope_parameters,
    sliding_layers,
    swiglu_limits,
    two_ropes,
    with_factors,
)

# llama.cpp applies these keys, and transformers' models have nothing to match them but at these values.
_NEUTRAL = {"attention.causal": 1, "attention.temperature_scale": 0, "rope.scaling.attn_factor": 1}
# What models call the factor of their routing weights, if they have one.
_SCALES = (
    "routed_scaling_factor",
    "route_scale",
    "router_scaling_factor",
    "moe_router_scaling_factor",
    "moe_routed_scaling_factor",
)
# These rotate nothing, or have other settings than head_dim for how much.
_OWN_ROTATION = ("bailing_hybrid", "jamba", "nemotron_h")


def gguf_config(files: Model) -> transformers.PreTrainedConfig:
    if files.architecture not in _ARCHITECTURES or not files.moe_layers:
        raise ValueError(
            f"a GGUF file must have experts and one of the architectures {', '.join(_ARCHITECTURES)}, "
            f"but has {len(files.moe_layers)} layers of experts and is {files.architecture!r}"
        )
    keys = Keys(files)
    settings = common(keys) | _ARCHITECTURES[files.architecture](keys)
    model_type = settings.pop("model_type")
    neutral: dict[str, float] = dict(_NEUTRAL)
    if settings["head_dim"] and "partial_rotary_factor" not in repr(settings) and model_type not in _OWN_ROTATION:
        neutral["rope.dimension_count"] = settings["head_dim"]
    if model_type == "mistral4":
        del neutral["attention.temperature_scale"], settings["head_dim"]
    if model_type == "beam":
        neutral |= {"attention.temperature_scale": 0.1, "attention.temperature_length": 2048}
    if model_type == "granitemoe":
        neutral["rope.scaling.finetuned"] = 1  # which there says whether it rotates at all
    if keys.routing.groups and "n_group" not in settings:
        neutral["expert_group_count"] = 1
    if keys.routing.scale not in (settings.get(name) for name in _SCALES) and keys.routing.scale != 1:
        neutral["expert_weights_scale"] = 1
    for key, value in neutral.items():
        if not math.isclose(stated := keys.number(key, value), value, rel_tol=1e-6):
            raise ValueError(f"{files.architecture}.{key} is {stated}, and transformers' {model_type} needs {value}")
    return transformers.AutoConfig.for_model(model_type, **settings)


def _mixtral(keys: Keys, model_type: str = "mixtral") -> Settings:
    return {"model_type": model_type, "num_local_experts": keys.experts}


def _qwen(keys: Keys, model_type: str) -> Settings:
    shared = {"shared_expert_intermediate_size": width} if (width := keys.columns("ffn_down_shexp")) else {}
    return shared | {
        "model_type": model_type,
        "num_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "norm_topk_prob": keys.routing.renormalize,
    }


def _qwen_hybrid(keys: Keys, model_type: str) -> Settings:
    value_heads = keys.integer("ssm.time_step_rank")
    is_linear = (f"blk.{layer}.ssm_out.weight" in keys.files.shapes for layer in range(keys.layers))
    return _qwen(keys, model_type) | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // max(value_heads, 1),
        **partial_rope(keys),
    }


def _qwen3_5(keys: Keys) -> Settings:
    sections = keys.setting("rope.dimension_sections", [])[:3]
    return _qwen_hybrid(keys, "qwen3_5_moe_text") | partial_rope(keys, mrope_section=sections, mrope_interleaved=True)


def _granite(keys: Keys, model_type: str = "granitemoe") -> Settings:
    return _mixtral(keys, model_type) | {
        "embedding_multiplier": float(keys.number("embedding_scale")),
        "residual_multiplier": float(keys.number("residual_scale")),
        "attention_multiplier": float(keys.number("attention.scale")),
        "logits_scaling": float(keys.number("logit_scale")),
    }


def _granite_hybrid(keys: Keys) -> Settings:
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


def _deepseek(keys: Keys) -> Settings:
    routing = keys.routing
    is_v2 = routing.scoring == "softmax"
    if is_v2 and (routing.renormalize or routing.groups_used < routing.groups):
        raise ValueError(
            "with a softmax, transformers' DeepSeek neither renormalizes nor ranks groups as llama.cpp does"
        )
    return grouped_experts(keys, "deepseek_v2" if is_v2 else "deepseek_v3") | latent_attention(keys)


def _glm_sparse(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    if keys.setting("attention.indexer.types") is None and keys.integer("context_length") >= 2**20:
        raise ValueError("the file must have attention.indexer.types, to say which layers share an indexer")
    return _deepseek(keys) | own_indexers(keys) | {"model_type": "glm_moe_dsa"}


def _exaone(keys: Keys) -> Settings:
    settings = grouped_experts(keys, "exaone_moe") | sliding_layers(keys)
    return settings | {"num_experts": keys.experts, "num_shared_experts": settings["n_shared_experts"]}


def _afmoe(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    keys.require_renormalized()
    return (
        _qwen(keys, "afmoe")
        | sliding_layers(keys)
        | {
            "num_dense_layers": keys.moe_layers[0],
            "num_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
            "route_scale": keys.routing.scale,
            "mup_enabled": True,  # llama.cpp always scales the embedding
        }
    )


def _glm(keys: Keys) -> Settings:
    return grouped_experts(keys, "glm4_moe") | partial_rope(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")}


def _minimax(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    return _mixtral(keys, "minimax_m2") | partial_rope(keys)


def _nemotron(keys: Keys) -> Settings:
    kinds = {"ssm_out": "mamba", "attn_output": "attention", "ffn_down_exps": "moe"}
    heads = keys.integer("ssm.time_step_rank")
    return grouped_experts(keys, "nemotron_h") | {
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


def _lfm2(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    return _qwen(keys, "lfm2_moe") | {
        "layer_types": ["full_attention" if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")],
        "num_dense_layers": keys.moe_layers[0],
        "norm_eps": float(keys.number("attention.layer_norm_rms_epsilon")),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
    }


def _ernie(keys: Keys) -> Settings:
    return {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "moe_num_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
        "moe_layer_start_index": keys.moe_layers[0],
        "moe_layer_interval": keys.integer("interleave_moe_layer_step"),
    }


def _llama4(keys: Keys) -> Settings:
    settings = _mixtral(keys, "llama4_text") | {
        "intermediate_size": keys.width,
        "intermediate_size_mlp": keys.columns("ffn_down") or keys.width,
        "moe_layers": [*keys.moe_layers],
        "use_qk_norm": keys.experts != 128,  # llama.cpp knows Maverick by this too
    }
    if keys.number("attention.sliding_window", 1) == 0:
        raise ValueError("attention.sliding_window is 0, and transformers' llama4_text needs chunked attention")
    return settings | {"rope_parameters": rope_parameters(keys) | with_factors(keys, rope_factors(keys))}


def _gemma4(keys: Keys) -> Settings:
    slides = keys.by_layer("attention.sliding_window_pattern")
    factors, kv_heads = rope_factors(keys), dict(zip(slides, keys.by_layer("attention.head_count_kv"), strict=True))
    rotated = factors.count(1)
    if not rotated or slides[-1] or min(factors[rotated:], default=1e30) < 1e20:
        raise ValueError("Gemma 4 must end with full attention, whose rope_freqs are ones and then huge numbers")
    full = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)}
    sliding = {"rope_type": "default", "rope_theta": float(keys.number("rope.freq_base_swa", 10000))}
    own = {"head_dim": common(keys)["head_dim"], "num_key_value_heads": kv_heads[0]}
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
        "rope_parameters": {"full_attention": rope_parameters(keys) | full, "sliding_attention": sliding},
    }


def _deepseek_v32(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    return _deepseek(keys) | indexer(keys) | {"model_type": "deepseek_v32"}


def _deepseek_v4(keys: Keys) -> Settings:
    keys.require_scoring("sqrt_softplus")
    rope = partial_rope(keys)["rope_parameters"]
    main = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")} | {"rope_type": "default"}
    compress = rope | {"rope_theta": float(keys.number("attention.compress_rope_freq_base"))}
    if not set(ratios := keys.by_layer("attention.compress_ratios")) <= {0, 4, 128}:
        raise ValueError(f"attention.compress_ratios must be 0, 4 or 128, but are {ratios}")
    return {
        "model_type": "deepseek_v4",
        "n_routed_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "norm_topk_prob": keys.routing.renormalize,
        "routed_scaling_factor": keys.routing.scale,
        "num_hash_layers": keys.integer("hash_layer_count"),
        "q_lora_rank": keys.columns("attn_q_b"),
        "o_groups": keys.integer("attention.output_group_count"),
        "o_lora_rank": keys.integer("attention.output_lora_rank"),
        "sliding_window": keys.integer("attention.sliding_window"),
        "compress_ratios": ratios,
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rope_parameters": {
            "main": main,
            "compress": compress | ({"attention_factor": 1.0} if "factor" in rope else {}),
        },
        **indexer(keys) | hyper_connections(keys) | one_limit(keys, True),
    }


def _mistral4(keys: Keys) -> Settings:
    keys.require_scoring("softmax")
    settings = latent_attention(keys) | grouped_experts(keys, "mistral4")
    length = keys.integer("attention.temperature_length", keys.integer("rope.scaling.original_context_length", 1))
    rope = rope_parameters(keys) | {"llama_4_scaling_beta": float(keys.number("attention.temperature_scale", 0))}
    if rope.setdefault("original_max_position_embeddings", length) != length:
        raise ValueError("transformers' mistral4 needs attention.temperature_length to be the original context length")
    return settings | {"rope_parameters": rope, "head_dim": None}


def _mistral_large4(keys: Keys) -> Settings:
    keys.require_renormalized()
    rope, sources = rope_parameters(keys), keys.setting("attention.kv_source_map", [*range(keys.layers)])
    if rope.pop("mscale", None):  # here the file has the multiplier itself, and not a tenth of it
        tenth = 0.1 * math.log(rope["factor"])
        rope["attention_factor"] = (1 + tenth) / (1 + tenth * rope.pop("mscale_all_dim") / 10)
    return (
        grouped_experts(keys, "mistral_large4_text")
        | {
            "rope_parameters": rope,
            "no_rope_layers": keys.by_layer("attention.rope_pattern", 1),  # where 1 means that it rotates
            "kv_source_layers": sources[: keys.layers],
            "final_logit_softcapping": float(keys.number("final_logit_softcapping", 0)) or None,
            **latent_attention(keys) | own_indexers(keys) | mlp_types(keys),
        }
    )


def _dots3(keys: Keys) -> Settings:
    settings, sliding = grouped_experts(keys, "dots3_note_text") | latent_attention(keys), sliding_layers(keys)
    full_heads, sliding_heads = by_attention(keys, "attention.head_count", sliding)
    rope, sliding_key = settings["qk_rope_head_dim"], keys.integer("attention.key_length_mla_swa")
    ropes = two_ropes(keys)["rope_parameters"]
    return settings | {
        "num_attention_heads": full_heads,
        "num_key_value_heads": full_heads,
        "head_dim": settings["qk_nope_head_dim"] + rope,
        "swa_num_attention_heads": sliding_heads,
        "swa_num_key_value_heads": sliding_heads,
        "swa_q_lora_rank": settings["q_lora_rank"],
        "swa_kv_lora_rank": keys.integer("attention.kv_lora_rank_swa"),
        "swa_head_dim": sliding_key,
        "swa_qk_nope_head_dim": sliding_key - rope,
        "swa_v_head_dim": keys.integer("attention.value_length_mla_swa"),
        "shared_experts_intermediate_size": keys.columns("ffn_down_shexp"),
        "rope_parameters": {
            "indexed_attention": ropes["full_attention"],
            "sliding_attention": ropes["sliding_attention"],
        },
        **sliding | indexer(keys) | mlp_types(keys),
    }


def _kimi_linear(keys: Keys, model_type: str = "kimi_linear") -> Settings:
    kinds = ["full_attention" if heads else "linear_attention" for heads in keys.by_layer("attention.head_count_kv")]
    settings = latent_attention(keys) | grouped_experts(keys, model_type) | mlp_types(keys)
    return settings | {
        "num_local_experts": keys.experts,
        "layer_types": kinds,
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_num_heads": keys.integer("attention.head_count"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
    }


def _ling(keys: Keys) -> Settings:
    if any((shared_limits := swiglu_limits(keys, "swiglu_clamp_shexp"))[: keys.moe_layers[0]]):
        raise ValueError("swiglu_clamp_shexp has a limit for a dense layer, which transformers' model would not apply")
    return _kimi_linear(keys, "bailing_hybrid") | {
        "head_dim": keys.integer("kda.head_dim"),
        "short_conv_kernel_size": keys.integer("ssm.conv_kernel"),
        "kda_safe_gate": bool(keys.number("kda.safe_gate", 1)),
        "kda_lower_bound": float(keys.number("kda.gate_lower_bound")),
        "expert_swiglu_limit_list": swiglu_limits(keys, "swiglu_clamp_exp"),
        "share_expert_swiglu_limit_list": shared_limits,
    }


def _glm5(keys: Keys) -> Settings:
    return _kimi_linear(keys, "glm5_next_text") | {
        "linear_lower_bound": float(keys.number("kda.gate_lower_bound")),
        "index_kpool": keys.integer("attention.indexer.kpool"),
        "index_kpool_always_select_tail": bool(keys.number("attention.indexer.kpool_select_tail", 1)),
        **own_indexers(keys) | hyper_connections(keys) | one_limit(keys, True),
    }


def _hunyuan4(keys: Keys) -> Settings:
    settings = latent_attention(keys) | grouped_experts(keys, "hy_v4") | mlp_types(keys) | own_indexers(keys)
    magnitude = {"hc_magnitude": float(keys.number("hyper_connection.magnitude"))}
    return settings | hyper_connections(keys) | magnitude | one_limit(keys, False)


def _hunyuan3(keys: Keys) -> Settings:
    settings = grouped_experts(keys, "hy_v3") | mlp_types(keys)
    keys.require_renormalized()
    shared, scale = settings["n_shared_experts"], keys.routing.scale
    return settings | {"num_experts": keys.experts, "num_shared_experts": shared, "router_scaling_factor": scale}


def _mimo(keys: Keys) -> Settings:
    sliding = sliding_layers(keys)
    return grouped_experts(keys, "mimo_v2_flash") | {
        "num_key_value_heads": by_attention(keys, "attention.head_count_kv", sliding)[0],
        "v_head_dim": keys.integer("attention.value_length", common(keys)["head_dim"]),
        "attention_value_scale": float(keys.number("attention.value_scale", 1)),
        **sliding | mlp_types(keys) | two_ropes(keys, usual_theta=10000),
    }


def _step(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    keys.require_renormalized()
    sliding, ropes = sliding_layers(keys), two_ropes(keys, 0.5, 10000)["rope_parameters"]
    full_heads, sliding_heads = by_attention(keys, "attention.head_count", sliding)
    rotated = round(ropes["full_attention"]["partial_rotary_factor"] * common(keys)["head_dim"])
    ropes["full_attention"] |= with_factors(keys, rope_factors(keys)[: rotated // 2])
    return {
        "model_type": "step3p5",
        "allow_global_per_layer_attribute_access": True,  # for its check of the RoPE's factors
        "pad_token_id": common(keys)["pad_token_id"] or 0,  # which it must have
        "n_routed_experts": keys.experts,
        "moe_intermediate_size": keys.width,
        "share_expert_dim": keys.columns("ffn_down_shexp"),
        "moe_router_scaling_factor": keys.routing.scale,
        "num_attention_heads": full_heads,
        "num_sliding_attention_heads": sliding_heads,
        "swiglu_limits": swiglu_limits(keys, "swiglu_clamp_exp"),
        "swiglu_limits_shared": swiglu_limits(keys, "swiglu_clamp_shexp"),
        "rope_parameters": ropes,
        **sliding | mlp_types(keys),
    }


def _minimax_01(keys: Keys) -> Settings:
    is_linear = (f"blk.{layer}.attn_norm_2.weight" in keys.files.shapes for layer in range(keys.layers))
    alphas = (f"{part}_alpha_factor" for part in ("full_attn", "linear_attn", "mlp"))
    settings = _mixtral(keys, "minimax") | dict.fromkeys(alphas, float(keys.number("residual_scale")))
    return settings | {"layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear]}


def _minimax_m3(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    keys.require_renormalized()
    is_indexed = (f"blk.{layer}.indexer.q_proj.weight" in keys.files.shapes for layer in range(keys.layers))
    return _mixtral(keys, "minimax_m3_vl_text") | {
        "intermediate_size": keys.width,
        "dense_intermediate_size": keys.columns("ffn_down") or keys.width,
        "shared_intermediate_size": keys.columns("ffn_down_shexp"),
        "routed_scaling_factor": keys.routing.scale,
        "rotary_dim": keys.integer("rope.dimension_count"),
        "layer_types": ["indexed_attention" if indexed else "full_attention" for indexed in is_indexed],
        "index_topk_blocks": keys.integer("attention.indexer.top_k"),
        "index_block_size": keys.integer("attention.indexer.block_size"),
        "index_local_blocks": keys.integer("attention.indexer.local_blocks"),
        **indexer(keys) | mlp_types(keys) | partial_rope(keys),
    }


def _granite_sliding(keys: Keys) -> Settings:
    theta = rope_parameters(keys)["rope_theta"]
    return _granite(keys, "granitemoe_swa") | {
        "shared_intermediate_size": keys.columns("ffn_down_shexp"),
        "layer_rope_theta": [theta if rotates else 0 for rotates in keys.by_layer("attention.rope_pattern", 1)],
        **sliding_layers(keys),
    }


def _command(keys: Keys) -> Settings:
    rms = float(keys.number("attention.layer_norm_rms_epsilon", 0))
    return {
        "model_type": "cohere2_moe",
        "num_experts": keys.experts,
        "intermediate_size": keys.width,
        "prefix_dense_intermediate_size": keys.columns("ffn_down") or None,
        "num_shared_experts": keys.columns("ffn_down_shexp") // keys.width,
        "expert_selection_fn": keys.routing.scoring,
        "norm_topk_prob": keys.routing.renormalize,
        "logit_scale": float(keys.number("logit_scale")),
        "rms_norm_eps": rms or None,
        "layer_norm_eps": float(keys.number("attention.layer_norm_epsilon", rms)),
        **sliding_layers(keys, full_first=True) | mlp_types(keys),
    }


def _jamba(keys: Keys) -> Settings:
    def regular(layers: list[int], name: str) -> Settings:
        period = layers[1] - layers[0] if len(layers) > 1 else keys.layers
        if not layers or layers != list(range(layers[0] % period, keys.layers, period)):
            raise ValueError(f"transformers' jamba needs its {name} layers at equal distances, but they are {layers}")
        return {f"{name}_layer_offset": layers[0], f"{name}_layer_period": period}

    attending = [layer for layer, heads in enumerate(keys.by_layer("attention.head_count_kv")) if heads]
    return {
        "model_type": "jamba",
        "num_experts": keys.experts,
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_expand": keys.integer("ssm.inner_size") // keys.integer("embedding_length"),
        "mamba_dt_rank": keys.integer("ssm.time_step_rank"),
        **regular(attending, "attn") | regular([*keys.moe_layers], "expert"),
    }


def _laguna(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    keys.require_renormalized()
    heads = keys.by_layer("attention.head_count")
    return _qwen(keys, "laguna") | {
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if keys.first_shape("attn_gate.weight")[:1] == (heads[0],) else "per-element",
        "moe_routed_scaling_factor": keys.routing.scale,
        **sliding_layers(keys, full_first=True) | mlp_types(keys) | two_ropes(keys),
    }


def _flint(keys: Keys) -> Settings:
    keys.require_scoring("sigmoid")
    dense = [layer for layer in range(keys.layers) if layer not in keys.moe_layers]
    settings = _qwen(keys, "flint") | sliding_layers(keys) | {"mlp_only_layers": dense}
    if keys.by_layer("attention.rope_pattern") != [kind == "sliding_attention" for kind in settings["layer_types"]]:
        raise ValueError("transformers' flint rotates in the sliding layers alone, but attention.rope_pattern differs")
    return settings


def _beam(keys: Keys) -> Settings:
    rope = rope_parameters(keys) | {
        "rope_theta": float(keys.number("rope.freq_base_swa", rope_parameters(keys)["rope_theta"]))
    }
    return grouped_experts(keys, "beam") | {
        "num_experts": keys.experts,
        "final_logit_softcapping": float(keys.number("final_logit_softcapping", 0)) or None,
        "rope_parameters": {"sliding_attention": rope, "full_attention": None},
        **sliding_layers(keys) | mlp_types(keys),
    }


# By GGUF's name: the model_type, and the settings that are not common to all.
_ARCHITECTURES: dict[str, Callable[[Keys], Settings]] = {
    "afmoe": _afmoe,
    "bailingmoe3": _ling,
    "beam": _beam,
    "cohere2moe": _command,
    "deepseek2": _deepseek,
    "deepseek32": _deepseek_v32,
    "deepseek4": _deepseek_v4,
    "dots1": lambda keys: grouped_experts(keys, "dots1") | {"sliding_window": None},
    "dots3note": _dots3,
    "ernie4_5-moe": _ernie,
    "exaone-moe": _exaone,
    "flint": _flint,
    "gemma4": _gemma4,
    "glm-dsa": _glm_sparse,
    "glm4moe": _glm,
    "glm5-next": _glm5,
    "gpt-oss": lambda keys: _mixtral(keys, "gpt_oss") | {"sliding_window": keys.integer("attention.sliding_window")},
    "granite_swa": _granite_sliding,
    "granitehybrid": _granite_hybrid,
    "granitemoe": _granite,
    "hunyuan-moe": lambda keys: {"model_type": "hunyuan_v1_moe", "num_experts": keys.experts},
    "hy_v3": _hunyuan3,
    "hy_v4": _hunyuan4,
    "jamba": _jamba,
    "kimi-linear": _kimi_linear,
    "kolibri1": lambda keys: _qwen(keys, "kolibri1") | sliding_layers(keys),
    "laguna": _laguna,
    "lfm2moe": _lfm2,
    "llama": _mixtral,
    "llama4": _llama4,
    "mellum": lambda keys: _qwen(keys, "mellum") | sliding_layers(keys) | mlp_types(keys) | two_ropes(keys),
    "mimo2": _mimo,
    "minimax-01": _minimax_01,
    "minimax-m2": _minimax,
    "minimax-m3": _minimax_m3,
    "mistral-large4": _mistral_large4,
    "mistral4": _mistral4,
    "nemotron_h_moe": _nemotron,
    "olmoe": lambda keys: _qwen(keys, "olmoe") | {"clip_qkv": float(keys.number("attention.clamp_kqv", 0)) or None},
    "qwen2moe": lambda keys: _qwen(keys, "qwen2_moe") | {"qkv_bias": keys.has("attn_q.bias")},
    "qwen35moe": _qwen3_5,
    "qwen3moe": lambda keys: _qwen(keys, "qwen3_moe"),
    "qwen3next": lambda keys: _qwen_hybrid(keys, "qwen3_next"),
    # The file holds only the language model. Text has the same position along every axis, which is ordinary RoPE.
    "qwen3vlmoe": lambda keys: _qwen(keys, "qwen3_moe"),
    "step35": _step,
}
