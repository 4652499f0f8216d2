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
ANY = r"_scale$|(?<!ffn_gate_inp)(?<!down_exps)\.scale$|^cls|^dense_|rope_factors"
BIASES = r"attn_(q|k|v|qkv|output)\.bias|^output\.bias|ffn_(gate|up|down)\.bias|ssm_(in|out)\.bias"
PLAIN = f"{BIASES}|rope_freqs|ffn_gate_inp\\.scale"
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
HALF_ROPE = {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
DELTA_NET = HALF_ROPE | {"ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.state_size": 32}
GRANITE = {"attention.scale": 0.1, "expert_shared_feed_forward_length": None, "expert_shared_count": None}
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
]


def logits_of(model):
    return model(torch.tensor(TOKEN_IDS)[None].long(), use_cache=False).logits[0]


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _, _ in CASES} == set(_ARCHITECTURES)


@pytest.mark.parametrize(("architecture", "keys", "without"), CASES, ids=[case[0] for case in CASES])
def test_logits(tmp_path, architecture, keys, without):
    path = write_model(tmp_path / "model.gguf", architecture, keys, f"{ANY}|{without}")
    if architecture == "gemma4":
        contents = Contents(path)
        pairs = len(contents.values("rope_freqs.weight"))
        contents.set_tensor("rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("f"))
        path = contents.save(tmp_path / "gemma.gguf")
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
