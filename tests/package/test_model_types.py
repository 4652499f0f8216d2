"""Every model_type that the library knows, against transformers: whole models by their logits, and blocks under keys
that are absent, null or another architecture's."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import moeblas
from blocks import error
from model_types import ARCHITECTURES, HEADS, ROUTED_ONLY, SMALL, VARIANTS, block_result, language_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.numpy import load_file, save_file  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from moeblas.transformers import from_pretrained  # noqa: E402
from moeblas.transformers._language_models import build  # noqa: E402
from support import documented, known_architectures  # noqa: E402

TOKENS = torch.arange(3, 43).view(2, 20)
LATENT = dict(q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=32, qk_nope_head_dim=16, v_head_dim=16)
INDEXED = LATENT | dict(index_head_dim=32, index_n_heads=2)
LINEAR = dict(layer_types=["linear_attention", "full_attention"], linear_num_key_heads=1, linear_num_value_heads=2)
ROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5])
# What a whole model needs beside the settings of its blocks. 16 experts leave room for every default number of them.
SHORT = dict(
    swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_head_dim=32, rel_extent=32, unpadded_vocab_size=64
)
ATTENTION = {
    "axk1": LATENT,
    "axk2": INDEXED,
    "bailing_hybrid": LATENT | dict(layer_group_size=2),
    "dots3_note_text": INDEXED,
    "glm5_next_text": INDEXED
    | dict(qk_rope_head_dim=0, linear_num_heads=2, linear_head_dim=32, layer_types=LINEAR["layer_types"]),
    "hy_v4": INDEXED,
    "hy_v4_vl_text": INDEXED | dict(qk_rope_head_dim=64, index_head_dim=64),
    "inkling_text": SHORT,
    "inkling2_text": SHORT,
    "inkling2_loop_text": SHORT,
    "lara_mini": dict(linear_num_key_heads=1, linear_num_value_heads=2),
    "longcat_flash": LATENT,
    "minimax_m3_vl_text": dict(rotary_dim=16),
    "mistral_large4_text": INDEXED,
    "qwen4_exp_text": LINEAR | dict(hc_lowrank=16, layer_types=["linear_attention"] * 2),
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v32": INDEXED,
    "deepseek_v4": dict(q_lora_rank=32, o_lora_rank=32, o_groups=2, num_key_value_heads=1, index_n_heads=2),
    "flex_olmo": dict(head_dim=64),
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": INDEXED,
    "glm4v_moe_text": dict(rope_parameters=ROPE | dict(mrope_section=[2, 3, 3], partial_rotary_factor=0.5)),
    "kimi_linear": dict(kv_lora_rank=32, qk_rope_head_dim=32, qk_nope_head_dim=16, v_head_dim=16, linear_num_heads=2),
    "minicpm5_moe": LATENT,
    "mimo_v2_flash": dict(num_key_value_heads=1, head_dim=48),
    "mistral4": LATENT | dict(head_dim=48),
    "olmoe": dict(head_dim=64),
    "qwen3_5_moe_text": LINEAR,
    "qwen3_next": LINEAR,
    "qwen3_omni_moe_text": dict(rope_parameters=ROPE),
    "qwen3_vl_moe_text": dict(rope_parameters=ROPE),
    "qwen4_moe_text": LINEAR | dict(hc_lowrank=16, indexer_head_dim=32, layer_types=None, output_gate_type="sigmoid"),
    "step3p5": dict(sliding_window=8),
}
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
QWEN_TOWER = dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=2, out_hidden_size=128)
LLAMA_TOWER = TOWER | dict(vision_output_dim=32, projector_input_dim=32, projector_output_dim=32)
# By the model_type of a multimodal model: that of its language model, and its vision_config.
MULTIMODAL = {
    "aria": ("aria_text", TOWER),
    "glm5_next": ("glm5_next_text", QWEN_TOWER | dict(projection_intermediate_size=32)),
    "hy_v4_vl": ("hy_v4_vl_text", TOWER | dict(out_hidden_size=128, max_image_size=64)),
    "inkling2": ("inkling2_text", TOWER | dict(projection_hidden_dim=32, text_hidden_size=128)),
    "minimax_m3_vl": ("minimax_m3_vl_text", TOWER),
    "mistral_large4": ("mistral_large4_text", TOWER | dict(model_type="pixtral")),
    "qwen4_exp": ("qwen4_exp_text", QWEN_TOWER),
    "gemma4": ("gemma4_text", None),
    "glm4v_moe": ("glm4v_moe_text", QWEN_TOWER),
    "kimi_k25": ("deepseek_v3", TOWER),
    "llama4": ("llama4_text", LLAMA_TOWER),
    "mistral3": ("mistral4", TOWER | dict(model_type="pixtral")),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
    "qwen4_moe": ("qwen4_moe_text", QWEN_TOWER),
    "step3p7": ("step3p5", TOWER),
}
SAM = TOWER | dict(image_size=64, output_channels=32, mlp_dim=32, global_attn_indexes=[0], downsample_channels=[32, 32])
ENCODER = TOWER | dict(num_key_value_heads=2, vocab_size=64)
MULTIMODAL |= {
    "deepseek_ocr2": ("deepseek_ocr2_text", dict(sam_config=SAM, encoder_config=ENCODER)),
    "dots3_note": (
        "dots3_note_text",
        TOWER | dict(adapter_in_dim=32, adapter_out_dim=128, mlp_layer_types=["dense"], per_layer_config={}),
    ),
    "inkling2_loop": ("inkling2_loop_text", MULTIMODAL["inkling2"][1]),
    "inkling_mm_model": ("inkling_text", dict(text_hidden_size=128, patch_size=4)),
    "qwen3_omni_moe_thinker": ("qwen3_omni_moe_text", QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
    "unlimited_ocr": ("unlimited_ocr_text", dict(sam_config=SAM, encoder_config=TOWER)),
}
AUDIO = {
    "dots3_note": TOWER | dict(downsample_hidden_size=32, adapter_input_size=32, adapter_out_dim=128),
    "inkling_mm_model": dict(text_hidden_size=128),
    "qwen3_omni_moe_thinker": TOWER | dict(downsample_hidden_size=32, output_dim=128),
}
WHOLE_MODELS = [
    *(name for name in ARCHITECTURES | ROUTED_ONLY if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    *MULTIMODAL,
]


def settings_of(model_type):
    settings = SMALL | HEADS | (ARCHITECTURES | ROUTED_ONLY)[model_type] | ATTENTION.get(model_type, {})
    counts = {
        key: 16
        for key in ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        if key in settings
    }
    return settings | counts


def randomized(model):
    torch.manual_seed(0)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 16).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1) if tensor.ndim > 1 else tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model


def save_model(model_type, folder):
    """Returns transformers' class for loading it."""
    if model_type in MULTIMODAL:
        text, vision = MULTIMODAL[model_type]
        language = settings_of(text) | {"model_type": text}
        audio = {"audio_config": AUDIO[model_type]} if model_type in AUDIO else {}
        config = transformers.AutoConfig.for_model(model_type, text_config=language, vision_config=vision, **audio)
        writer = transformers.AutoModelForImageTextToText
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings_of(model_type))
        writer = transformers.AutoModelForCausalLM
    randomized(writer.from_config(config)).save_pretrained(folder)
    return writer


def test_the_manual_lists_what_runs_and_what_remains(tmp_path):
    """When a newer transformers makes this fail, give the model_type a row, or a reason in the manual."""
    running, remaining = documented("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "other"}')
    save_file({"model.layers.0.mlp.gate.weight": np.ones((1, 1), "f")}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="these are") as refusal:
        moeblas.Model(tmp_path).recipe(0)
    assert running == known_architectures(str(refusal.value)) == sorted([*ARCHITECTURES, *ROUTED_ONLY, "kimi_k2"])

    def is_lacking(folder):
        def source(kind):
            return "".join(file.read_text("utf-8") for file in folder.glob(f"{kind}_*.py"))

        has_experts = re.search(r"^class \w*(Experts|Mo[eE](Block)?)\(nn\.Module", source("modeling"), re.MULTILINE)
        return has_experts and not set(running) & set(re.findall(r'model_type = "(.*)"', source("configuration")))

    folders = Path(transformers.__file__).with_name("models").iterdir()
    assert sorted(folder.name for folder in folders if is_lacking(folder)) == remaining


@pytest.mark.parametrize("model_type", [*WHOLE_MODELS, "kimi_k2"])
def test_logits(model_type, tmp_path):
    reader = save_model("deepseek_v3" if model_type == "kimi_k2" else model_type, tmp_path)
    stock = reader.from_pretrained(tmp_path, experts_implementation="eager", use_kernels=False)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    model = from_pretrained(tmp_path, precision="f32")
    assert not any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters())
    with torch.no_grad():
        assert error(model(TOKENS, use_cache=False).logits, stock(TOKENS, use_cache=False).logits) < 1e-4


def test_qwen3_omni_loads_without_its_voice(tmp_path):
    stock = save_model("qwen3_omni_moe_thinker", tmp_path).from_pretrained(tmp_path, experts_implementation="eager")
    tensors = {f"thinker.{name}": values for name, values in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"talker.model.layers.0.mlp.gate.weight": np.ones((2, 2), "f")}, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_omni_moe", "thinker_config": json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.no_grad():
        assert error(from_pretrained(tmp_path, precision="f32")(TOKENS).logits, stock(TOKENS).logits) < 1e-4


@pytest.mark.parametrize("model_type", ["glm5_next_text", "mistral4", "mistral_large4_text", "step3p5"])
def test_a_language_model_that_transformers_has_no_automatic_class_for(model_type, tmp_path):
    stock = randomized(build(transformers.AutoConfig.for_model(model_type, **settings_of(model_type))))
    stock.save_pretrained(tmp_path / "floats")
    model = from_pretrained(tmp_path / "floats", precision="f32")
    model.save_pretrained(tmp_path / "packed")
    with torch.no_grad():
        expected = stock(TOKENS, use_cache=False).logits
        for each in model, from_pretrained(tmp_path / "packed"), pickle.loads(pickle.dumps(model)):
            assert error(each(TOKENS, use_cache=False).logits, expected) < 1e-4
    assert model(TOKENS, labels=TOKENS).loss.isfinite()
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert torch.equal(model.generate(TOKENS, **options), stock.generate(TOKENS, use_cache=False, **options))


def test_a_model_that_generates_no_text(tmp_path):
    randomized(
        language_model(transformers, "openai_privacy_filter", settings_of("openai_privacy_filter"))
    ).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no model that generates text for the model_type 'openai_privacy_filter'"):
        from_pretrained(tmp_path)


# All the keys that bear on any architecture's block, at values that are nobody's default.
UNUSUAL = dict(num_experts_per_tok=5, top_k_experts=7, moe_top_k=9, experts_per_token=1, n_group=2, topk_group=1)
UNUSUAL |= dict(routed_scaling_factor=0.7, moe_router_scaling_factor=1.3, scoring_func="sigmoid", swiglu_limit=0.5)
UNUSUAL |= dict(hidden_activation="relu", mlp_hidden_act="gelu", swiglu_alpha=1.1, norm_expert_weight=False)
UNUSUAL |= dict(route_scale=1.7, router_scaling_factor=0.4, moe_k=4, moe_topk=6, use_expert_bias=False)
UNUSUAL |= dict(num_experts_per_token=4, num_expert_group=1, moe_renormalize=True)
# Any other function is refused for these.
ONLY_SILU = ("aria_text", "bailing_hybrid", "deepseek_v4", "glm5_next_text", "hy_v4", "hy_v4_vl_text", "step3p5")


def variants(model_type):
    settings = settings_of(model_type)
    # These have no default.
    needed = dict.fromkeys(("deepseek_ocr2_text", "deepseek_v2", "dots1"), "num_experts_per_tok") | {
        "gemma4_text": "top_k_experts"
    }
    defaulted = {*UNUSUAL, "norm_topk_prob"} - {needed.get(model_type)}
    yield {key: value for key, value in settings.items() if key not in defaulted}
    yield settings
    yield from (settings | changes for name, changes in VARIANTS if name == model_type)
    other = {"hidden_act": "silu" if model_type in ONLY_SILU else "gelu_new"}
    sizes = dict(moe_intermediate_size=32, moe_num_experts=16, n_shared_experts=1, shared_intermediate_size=32)
    for renormalize in True, False:
        yield sizes | settings | UNUSUAL | other | {"norm_topk_prob": renormalize}
    if model_type in ("deepseek_v2", "deepseek_v3", "mixtral"):  # elsewhere transformers refuses it
        yield settings | {"norm_topk_prob": None}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_block_reads_the_keys_that_transformers_reads(model_type, tmp_path):
    for settings in variants(model_type):
        model = randomized(language_model(transformers, model_type, settings))
        model.save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": model_type}))
        x, expected = block_result(model.layers[1], torch.randn(16, 128))
        assert error(moeblas.MoELayer.from_file(tmp_path, 1, precision="f32")(x), expected) < 2e-5, settings
