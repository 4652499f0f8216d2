"""Whole models from GGUF, against the logits of llama.cpp. Only another reader can vouch for an inferred config."""

import numpy as np
import pytest

from blocks import error

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from llama_models import TOKEN_IDS, TOKENS, run_in_llama_cpp, write_model  # noqa: E402
from moeblas.torch import Linear  # noqa: E402
from moeblas.transformers import from_pretrained  # noqa: E402
from moeblas.transformers._gguf_config import _ARCHITECTURES  # noqa: E402
from support import Contents  # noqa: E402

# Optional tensors that llama.cpp takes for any architecture, and that transformers' models have no place for.
ANY = r"\.\w+_scale$|(?<!ffn_gate_inp)(?<!down_exps)\.scale$|^cls|^dense_|rope_factors"
BIASES = r"attn_(q|k|v|qkv|output)\.bias|^output\.bias|ffn_(gate|up|down)\.bias|ssm_(in|out)\.bias"
PLAIN = f"{BIASES}|rope_freqs|ffn_gate_inp\\.scale"
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
HALF_ROPE = {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
DELTA_NET = HALF_ROPE | {"ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.state_size": 32}
GRANITE = {"attention.scale": 0.1, "expert_shared_feed_forward_length": None, "expert_shared_count": None}
NO_SECTIONS = {"rope.dimension_sections": None}
INDEXED = {"attention.indexer.top_k": 8, "attention.indexer.head_count": 16}
ONE_LIMIT = {"swiglu_clamp_shexp": 1.0}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 8}
YARN |= {"rope.scaling.yarn_log_multiplier": 0.1}
# Where llama.cpp takes either kind of feed-forward layer, by which tensors are there.
DENSE_FIRST = r"0\.(ffn_(\w+_(exps|shexp)|gate_inp)|exp_probs_b)|[123]\.ffn_(gate|up|down)\."
# Each case's keys beside the common ones, and the tensors that it leaves out.
CASES = [
    ("afmoe", {"attention.sliding_window_pattern": None}, PLAIN),
    ("deepseek2", GROUPS, PLAIN),
    ("deepseek2", {"expert_gating_func": 1, "expert_weights_norm": False}, f"{PLAIN}|exp_probs_b"),
    ("dots1", GROUPS, PLAIN),
    ("exaone-moe", GROUPS, PLAIN),
    (
        "glm-dsa",
        {"attention.indexer.types": [True] * 4, "attention.indexer.top_k": 8, "attention.indexer.head_count": 16},
        PLAIN,
    ),
    ("ernie4_5-moe", {"interleave_moe_layer_step": 1}, PLAIN),
    (
        "gemma4",
        {
            "attention.key_length": 64,
            "attention.value_length": 64,
            "rope.dimension_count": 64,
            "rope.dimension_count_swa": 32,
        },
        BIASES,
    ),
    ("gemma4", {"attention.head_count_kv": [2, 1] * 2}, rf"{BIASES}|[13]\.attn_v\."),
    ("glm4moe", GROUPS | HALF_ROPE | {"rope.dimension_sections": None}, r"attn_output\.bias|^output\.bias"),
    ("gpt-oss", {"attention.sliding_window_pattern": None}, r"^output\.bias"),
    ("granitehybrid", {"attention.scale": 0.1, "rope.scaling.finetuned": False}, PLAIN),
    ("granitemoe", GRANITE, PLAIN),
    ("hunyuan-moe", {}, PLAIN),
    ("lfm2moe", {}, PLAIN),
    ("llama", {"expert_shared_feed_forward_length": None}, PLAIN),
    ("llama4", {"attention.sliding_window_pattern": None, "expert_used_count": 1}, BIASES),
    ("minimax-m2", HALF_ROPE, PLAIN),
    ("nemotron_h_moe", {}, PLAIN),
    ("nemotron_h_moe", {"moe_latent_size": 96, "ssm.group_count": 2}, PLAIN),
    ("olmoe", {}, PLAIN),
    ("qwen2moe", {}, r"attn_output\.bias|^output\.bias"),
    ("qwen35moe", DELTA_NET, PLAIN),
    ("qwen3moe", {}, PLAIN),
    ("qwen3next", DELTA_NET, rf"{PLAIN}|ssm_in\."),
    ("qwen3next", DELTA_NET, rf"{PLAIN}|attn_qkv\.|attn_gate\."),
    ("qwen3vlmoe", {}, PLAIN),
    ("bailingmoe3", GROUPS | NO_SECTIONS | {"swiglu_clamp_shexp": [0.0, 0.5, 0.0, 0.5]}, PLAIN),
    ("beam", {}, PLAIN),
    (
        "cohere2moe",
        {"attention.sliding_window_pattern": [False, True, False, True], "expert_weights_scale": None},
        PLAIN,
    ),
    ("deepseek32", GROUPS | INDEXED, PLAIN),
    ("deepseek4", ONE_LIMIT | INDEXED | {"attention.indexer.top_k": 2}, PLAIN),
    # Its indexer keeps every token here, since llama.cpp and transformers rotate that one differently.
    ("dots3note", {"attention.head_count": [4, 2] * 2, "rope.freq_base": 5e5}, PLAIN),
    (
        "mistral-large4",
        INDEXED
        | YARN
        | {"expert_gating_func": 1, "rope.scaling.yarn_log_multiplier": 1.0, "final_logit_softcapping": 3.0}
        | {"attention.rope_pattern": [True, True, True, False], "attention.kv_source_map": [0, 1, 1, 3]},
        BIASES,
    ),
    ("flint", {"expert_weights_scale": None}, f"{PLAIN}|exp_probs_b"),
    ("glm5-next", ONE_LIMIT | INDEXED, PLAIN),
    ("granite_swa", {"attention.scale": 0.1, "attention.rope_pattern": [True, True, False, True]}, PLAIN),
    ("hy_v3", {}, rf"{PLAIN}|{DENSE_FIRST}"),
    ("hy_v4", INDEXED, PLAIN),
    ("jamba", {}, rf"{PLAIN}|[02]\.ffn_\w+_exps\.scale"),
    ("kimi-linear", {}, PLAIN),
    ("kolibri1", {"expert_weights_scale": None}, PLAIN),
    ("laguna", {"rope.dimension_count": 16, "rope.dimension_count_swa": 32, "rope.freq_base": 5e5}, PLAIN),
    ("mellum", {"rope.freq_base": 5e5, "expert_gating_func": 1}, PLAIN),
    (
        "mimo2",
        HALF_ROPE | {"attention.head_count_kv": [2, 1] * 2, "attention.value_scale": 0.7},
        rf"{PLAIN}|{DENSE_FIRST}|[13]\.attn_sinks",
    ),
    ("minimax-01", {}, PLAIN),
    ("minimax-m3", HALF_ROPE, PLAIN),
    (
        "mistral4",
        YARN | {"expert_gating_func": 1, "attention.temperature_scale": 0.1, "attention.temperature_length": 8},
        f"{PLAIN}|exp_probs_b",
    ),
    (
        "step35",
        {
            "attention.head_count": [4, 2] * 2,
            "attention.key_length": 32,
            "attention.value_length": 32,
            "rope.freq_base": 5e5,
        },
        rf"{BIASES}|{DENSE_FIRST}|ffn_gate_inp\.scale",
    ),
]


def rotate_a_quarter(contents):
    pairs = len(contents.values("rope_freqs.weight"))
    contents.set_tensor("rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("f"))


def drop_the_decays_signs(contents):
    for name in "blk.0.ssm_a", "blk.2.ssm_a":
        contents.set_tensor(name, -contents.values(name))


def make_even_layers_dense(contents):
    for layer in "blk.0", "blk.2":
        del contents.tensors[f"{layer}.ffn_gate_inp.weight"]
        for part in f"{layer}.ffn_gate", f"{layer}.ffn_up", f"{layer}.ffn_down":
            contents.set_tensor(f"{part}.weight", contents.tensors.pop(f"{part}_exps.weight")[0][0])


# What makes random tensors like those of a real file.
EDITS = {"gemma4": rotate_a_quarter, "bailingmoe3": drop_the_decays_signs, "jamba": make_even_layers_dense}


def logits_of(model):
    return model(torch.tensor(TOKEN_IDS)[None].long(), use_cache=False).logits[0]


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _, _ in CASES} == set(_ARCHITECTURES)


@pytest.mark.parametrize(("architecture", "keys", "without"), CASES, ids=[case[0] for case in CASES])
def test_logits(tmp_path, architecture, keys, without):
    path = write_model(tmp_path / "model.gguf", architecture, keys, f"{ANY}|{without}")
    if architecture in EDITS:
        EDITS[architecture](contents := Contents(path))
        path = contents.save(tmp_path / "edited.gguf")
    run_in_llama_cpp(path, tmp_path)
    expected = np.fromfile(tmp_path / "logits", np.float32).reshape(TOKENS, -1)
    # ggml takes GELU from a table in f16.
    assert error(logits_of(from_pretrained(path, precision="f32")), expected) < (
        5e-3 if architecture == "gemma4" else 2e-4
    )


@pytest.mark.parametrize("architecture", ["granitehybrid", "qwen35moe", "qwen3next"])
def test_matrices_that_are_joined_or_reordered_stay_packed(tmp_path, architecture):
    _, keys, without = next(case for case in CASES if case[0] == architecture)
    contents = Contents(write_model(tmp_path / "floats.gguf", architecture, keys, f"{ANY}|{without}"))
    for name, (values, _) in list(contents.tensors.items()):
        if values.ndim == 2 and values.shape[1] % 32 == 0 and "gate_inp" not in name:
            contents.set_tensor(name, values, "q8_0")
    path = contents.save(tmp_path / "packed.gguf")
    packed, floats = (from_pretrained(path, precision="f32", dense_type=kind) for kind in (None, "float"))
    parts = [part for name, part in packed.named_modules() if name.endswith(("_linear", "_proj", "_qkv", "_qkvz"))]
    assert {type(part) for part in parts} == {Linear}
    assert error(logits_of(packed), logits_of(floats)) < 1e-4
