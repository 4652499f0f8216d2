"""Settings for a small model of each model_type in transformers, and the result of one of its blocks."""

SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 64, "intermediate_size": 64, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES = {"moe_intermediate_size": 96, "num_experts_per_tok": 3}
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 3}
QWEN = SIZES | {"num_experts": 8, "shared_expert_intermediate_size": 160}
DEEPSEEK = SIZES | {"n_routed_experts": 8, "first_k_dense_replace": 1}
GROUPS = DEEPSEEK | {"n_group": 4, "topk_group": 2}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
ARCHITECTURES = {
    "deepseek_v2": DEEPSEEK | {"routed_scaling_factor": 2.0},
    "deepseek_v3": GROUPS,
    "deepseek_v32": GROUPS | SPARSE,
    "deepseek_v4": SIZES | {"n_routed_experts": 8, "swiglu_limit": 1.0, "mlp_layer_types": ["hash_moe", "moe"]},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 96,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": GROUPS,
    "glm4_moe_lite": DEEPSEEK | SPARSE,
    "glm_moe_dsa": DEEPSEEK | SPARSE,
    "gpt_oss": LOCAL | {"swiglu_limit": 1.0},
    "granitemoe": LOCAL,
    "granitemoehybrid": LOCAL | {"shared_intermediate_size": 96, "layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 96},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 64},
    "minimax_m2": LOCAL,
    "mixtral": LOCAL,
    "nemotron_h": SIZES
    | {
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 160,
        "layers_block_type": ["attention", "moe"],
        "routed_scaling_factor": 2.5,
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "qwen2_moe": QWEN,
    "qwen3_5_moe_text": QWEN,
    "qwen3_moe": SIZES | {"num_experts": 8, "norm_topk_prob": True},
    "qwen3_next": QWEN,
    "qwen3_vl_moe_text": SIZES | {"num_experts": 8},
    "step3p5": SIZES
    | SPARSE
    | {
        "n_routed_experts": 8,
        "share_expert_dim": 160,
        "swiglu_limits": [0, 1.0],
        "swiglu_limits_shared": [0, 0.5],
        "moe_router_scaling_factor": 3.0,
    },
}


def block_result(layer, x):
    """The block's input, and its output."""
    if hasattr(layer, "router"):
        _, weights, ids = layer.router(x)
        x = layer.pre_feedforward_layernorm_2(x)
        return x.numpy(), layer.experts(x, ids, weights).numpy()
    block = next(
        getattr(layer, name) for name in ("block_sparse_moe", "feed_forward", "mixer", "mlp") if hasattr(layer, name)
    )
    y = block(x[None].clone())
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    return x.numpy(), (y + layer.shared_mlp(x) if getattr(layer, "shared_mlp", None) else y).numpy()
