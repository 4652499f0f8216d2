"""Settings for a small model of each model_type in transformers, and the result of one of its blocks."""

from unittest import mock

SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 64, "intermediate_size": 64, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES = {"moe_intermediate_size": 96, "num_experts_per_tok": 3}
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 3}
QWEN = SIZES | {"num_experts": 8, "shared_expert_intermediate_size": 160}
DEEPSEEK = SIZES | {"n_routed_experts": 8, "first_k_dense_replace": 1}
GROUPS = DEEPSEEK | {"n_group": 4, "topk_group": 2}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
INKLING = SIZES | {"n_routed_experts": 8, "intermediate_size": 96, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.0}
CLAMPED = GROUPS | SPARSE | {"swiglu_limit": 1.0}
ARCHITECTURES = {
    "afmoe": SIZES | {"num_experts": 8, "route_scale": 2.0},
    "aria_text": {"moe_num_experts": 8, "moe_topk": 3},
    "axk1": GROUPS | SPARSE,
    "axk2": DEEPSEEK | SPARSE | {"n_group": None, "topk_group": None},
    "bailing_hybrid": SIZES
    | SPARSE
    | {
        "num_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "expert_swiglu_limit_list": [0, 1.0],
        "share_expert_swiglu_limit_list": [0, 0.5],
    },
    "beam": SIZES | SPARSE | {"num_experts": 8, "n_group": 4, "topk_group": 2},
    "cohere2_moe": {"num_experts": 8, "num_experts_per_tok": 3, "num_shared_experts": 2},
    "deepseek_ocr2_text": DEEPSEEK | SPARSE,
    "deepseek_v2": DEEPSEEK | {"routed_scaling_factor": 2.0},
    "deepseek_v3": GROUPS,
    "deepseek_v32": GROUPS | SPARSE,
    "deepseek_v4": SIZES | {"n_routed_experts": 8, "swiglu_limit": 1.0, "mlp_layer_types": ["hash_moe", "moe"]},
    "dots1": GROUPS | {"n_shared_experts": 2},
    "dots3_note_text": GROUPS | SPARSE | {"shared_experts_intermediate_size": 160},
    "ernie4_5_moe": {"moe_intermediate_size": 96, "moe_num_experts": 8, "moe_k": 3},
    "exaone_moe": SIZES | SPARSE | {"num_experts": 8, "n_group": 4, "topk_group": 2},
    "flex_olmo": {"num_experts": 8, "num_experts_per_tok": 3},
    "flint": QWEN | {"mlp_only_layers": []},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 96,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": GROUPS,
    "glm4_moe_lite": DEEPSEEK | SPARSE,
    "glm4v_moe_text": GROUPS,
    "glm5_next_text": CLAMPED,
    "glm_moe_dsa": DEEPSEEK | SPARSE,
    "gpt_oss": LOCAL | {"swiglu_limit": 1.0},
    "granitemoe": LOCAL,
    "granitemoe_swa": LOCAL | {"shared_intermediate_size": 96},
    "granitemoehybrid": LOCAL | {"shared_intermediate_size": 96, "layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 96},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": [2, 3]},
    "hy_v3": SIZES | SPARSE | {"num_experts": 8},
    "hy_v4": CLAMPED,
    "hy_v4_vl_text": CLAMPED,
    "inkling2_loop_text": INKLING
    | {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": INKLING,
    "jamba": {"num_experts": 8, "num_experts_per_tok": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": SPARSE
    | {
        "moe_intermediate_size": 96,
        "num_experts": 8,
        "num_experts_per_token": 3,
        "num_expert_group": 4,
        "topk_group": 2,
        "moe_renormalize": False,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "kolibri1": QWEN,
    "kolibri1_1": QWEN | {"mlp_only_layers": [], "index_layers": [], "index_num_heads": 1},
    "laguna": QWEN | SPARSE | {"moe_routed_scaling_factor": 2.5},
    "lara_mini": QWEN,
    "lfm2_moe": SIZES | {"num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 64},
    "mellum": SIZES | {"num_experts": 8},
    "mimo_v2_flash": GROUPS | {"routed_scaling_factor": None},
    "minicpm5_moe": DEEPSEEK | SPARSE,
    "minimax": LOCAL,
    "minimax_m2": LOCAL,
    "minimax_m3_vl_text": LOCAL | {"shared_intermediate_size": 96, "swiglu_limit": 1.0},
    "mistral4": GROUPS,
    "mistral_large4_text": GROUPS | SPARSE,
    "mixtral": LOCAL,
    "nemotron_h": SIZES
    | {
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 160,
        "layers_block_type": ["attention", "moe"],
        "routed_scaling_factor": 2.5,
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "openai_privacy_filter": LOCAL | {"swiglu_limit": 1.0},
    "qwen2_moe": QWEN,
    "qwen3_5_moe_text": QWEN,
    "qwen3_moe": SIZES | {"num_experts": 8, "norm_topk_prob": True},
    "qwen3_next": QWEN,
    "qwen3_omni_moe_text": SIZES | {"num_experts": 8},
    "qwen3_vl_moe_text": SIZES | {"num_experts": 8},
    "qwen4_exp_text": QWEN | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN,
    "solar_open": GROUPS,
    "step3p5": SIZES
    | SPARSE
    | {
        "n_routed_experts": 8,
        "share_expert_dim": 160,
        "swiglu_limits": [0, 1.0],
        "swiglu_limits_shared": [0, 0.5],
        "moe_router_scaling_factor": 3.0,
    },
    "unlimited_ocr_text": DEEPSEEK | SPARSE,
}
# Their recipes hold no router or shared expert, so only whole models show them at work.
ROUTED_ONLY = {
    "inkling_text": SIZES | {"n_routed_experts": 8},
    "longcat_flash": {
        "num_layers": 1,
        "n_routed_experts": 8,
        "zero_expert_num": 4,
        "moe_topk": 3,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 96,
    },
    "phimoe": {"num_local_experts": 8},
    "zaya": {"num_experts": 8, "moe_intermediate_size": 96},
}
# Settings that change the kind of block.
VARIANTS = [
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "shared_expert_combination_strategy": "sum"}),
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "num_shared_experts": 0}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    ("nemotron_h", {"moe_latent_size": 64}),
]


def language_model(transformers, model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    own_class = {
        "deepseek_ocr2_text": "DeepseekOcr2TextModel",
        "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
        "step3p5": "Step3p7TextModel",
        "unlimited_ocr_text": "UnlimitedOcrTextModel",
    }.get(model_type)
    return getattr(transformers, own_class)(config) if own_class else transformers.AutoModel.from_config(config)


def block_result(layer, x):
    """The block's input, and its output."""
    if hasattr(layer, "router"):
        _, weights, ids = layer.router(x)
        x = layer.pre_feedforward_layernorm_2(x)
        return x.numpy(), layer.experts(x, ids, weights).numpy()
    block = next(
        getattr(layer, name) for name in ("block_sparse_moe", "feed_forward", "mixer", "mlp") if hasattr(layer, name)
    )
    # A.X K1 keeps the norm that follows the block inside it.
    with mock.patch.object(getattr(block, "post_mlp_layernorm", mock.Mock()), "forward", lambda y: y):
        y = block(x[None].clone())
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    return x.numpy(), (y + layer.shared_mlp(x) if getattr(layer, "shared_mlp", None) else y).numpy()
