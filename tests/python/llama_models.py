"""Small random models of any architecture. Only the keys are written here: llama.cpp says which tensors they imply."""

import os
import re
import subprocess

import gguf
import numpy as np
import pytest

from make_moe_gguf import add_vocabulary, finish
from support import BUILD

LLAMA1_BLOCKS, LLAMA1_TENSORS = BUILD / "bin/llama1_blocks", BUILD / "bin/llama1_tensors"
TOKENS, VOCABULARY = 20, 288
TOKEN_IDS = (3 + 37 * np.arange(TOKENS, dtype=np.int32)) % VOCABULARY  # as llama_blocks.cpp has them

# An architecture ignores the keys that it does not read. Those of the experts have values that are nobody's default.
EXPERTS = {
    "expert_count": 8,
    "expert_used_count": 3,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
    "swiglu_clamp_exp": 1.0,
    "swiglu_clamp_shexp": 0.5,
    "activation.situ_beta": 1.5,
    "activation.situ_linear_beta": 2.0,
}
COMMON = EXPERTS | {
    "vocab_size": VOCABULARY,
    "context_length": 256,
    "block_count": 4,
    "embedding_length": 64,
    "feed_forward_length": 32,
    "leading_dense_block_count": 1,
    "interleave_moe_layer_step": 2,
    "full_attention_interval": 2,
    "logit_scale": 2.0,
    "residual_scale": 0.5,
    "embedding_scale": 3.0,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 256,
    "attention.indexer.block_size": 4,
    "attention.indexer.local_blocks": 1,
    "attention.indexer.kpool": 4,
    "rope.dimension_count": 32,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_sections": [6, 5, 5, 0],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 128,
    "ssm.state_size": 64,
    "ssm.time_step_rank": 2,
    "ssm.group_count": 1,
    "kda.head_dim": 32,
    "kda.gate_lower_bound": -5.0,
    "shortconv.l_cache": 3,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hyper_connection.magnitude": 2.0,
    "hyper_connection.low_rank": 8,
}
# All heads share one latent vector as their key and value.
LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 32,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 16,
}
# A layer without heads is recurrent.
HYBRID = {"attention.head_count_kv": [0, 2] * 2}
LATENT_HYBRID = LATENT | {"attention.head_count_kv": [0, 1] * 2}
COMPRESSED = {
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.indexer.key_length": 128,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.compress_ratios": [0, 0, 4, 128],
    "attention.compress_rope_freq_base": 1e5,
    "expert_gating_func": 4,
    "hash_layer_count": 2,
}
SLIDING_LATENT = {f"{key}_swa": value for key, value in LATENT.items() if "length" in key}
INKLING = {
    "attention.qk_clip": 0.25,
    "attention.relative_clip": 0.1,
    "attention.relative_length": 4,
    "attention.relative_extent": 16,
    "attention.log_scale_floor": 4,
    "attention.log_scale_alpha": 0.1,
    "attn_res.block_size": 1,
    "vocab_size_unpadded": VOCABULARY,
    "final_logit_softcapping": 30.0,
}
KIMI_K3 = LATENT_HYBRID | {"expert_latent_length": 96, "attn_res.block_size": 12}
OWN_KEYS = {
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa", "mistral4", "mistral-large4", "xing4_0"), LATENT),
    **dict.fromkeys(("granitehybrid", "jamba", "lfm2moe"), HYBRID),
    **dict.fromkeys(("bailingmoe3", "kimi-linear"), LATENT_HYBRID),
    **dict.fromkeys(("kimi-k3", "kimi-k31"), KIMI_K3),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"), {"attention.head_count_kv": [0, 0, 2, 0], "feed_forward_length": [0, 32] * 2}
    ),
    "dbrx": {"attention.clamp_kqv": 8.0},
    "deepseek4": COMPRESSED,
    "deepseek41": COMPRESSED
    | {
        "attention.compress_ratios": [0, 0, 2, 2],
        "attention.kv_source_layers": [2],
        "attention.indexer.source_layers": [2],
        "hash_layer_count": 0,
    },
    "dots3note": LATENT | SLIDING_LATENT | {"attention.kv_lora_rank_swa": 32, "attention.indexer.types": [0, 1] * 2},
    "flint": {"attention.rope_pattern": [True, False] * 2},
    "gemma4": {"embedding_length_per_layer_input": 0, "attention.key_length_swa": 32, "attention.value_length_swa": 32},
    "glm5-next": LATENT_HYBRID | {"attention.key_length": 32, "rope.dimension_count": 0},
    "hy_v4": LATENT | {"attention.indexer.types": [1, 0] * 2},
    "inkling2": INKLING,
    "inkling2_loop": INKLING | {"loop.start": 1, "loop.end": 2, "loop.count": 2, "loop.gate_rank": 8},
    "maion-coder": {"moe_latent_size": 96},
    "nomic-bert-moe": {"moe_every_n_layers": 2},
    "zaya1": {"router_hidden_size": 64, "ssm.conv_kernel": 2, "expert_used_count": 1},
}


def call(program, *args):
    if not program.exists():
        give_up = pytest.fail if os.environ.get("MOEBLAS_REQUIRE_LLAMA") else pytest.skip
        give_up("llama.cpp with ggml 1.0 is not installed: `tools/deps.sh llama1` builds it")
    return subprocess.run([program, *map(str, args)], capture_output=True, text=True, errors="replace", timeout=300)


def run_in_llama_cpp(model, folder):
    """llama_blocks.cpp says what the folder then holds."""
    result = call(LLAMA1_BLOCKS, model, TOKENS, folder)
    assert result.returncode == 0, result.stderr[-500:]


def start_file(path, architecture, keys):
    writer = gguf.GGUFWriter(path, architecture)
    add_vocabulary(writer, VOCABULARY)
    writer.add_token_type_count(1)
    for key, value in (COMMON | OWN_KEYS.get(architecture, {}) | keys).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    return writer


def list_tensors(path, architecture, keys):
    """The shape of each tensor that llama.cpp takes, optional ones included. Raises ValueError if it takes no model."""
    finish(start_file(path, architecture, keys))
    result = call(LLAMA1_TENSORS, path)
    if result.returncode != 0:
        raise ValueError(result.stderr[-1000:])
    return {name: tuple(map(int, shape)) for name, *shape in map(str.split, result.stdout.splitlines())}


def random_values(name, shape, random):
    if "tid2eid" in name:
        return random.integers(0, EXPERTS["expert_count"], shape, np.int32)
    if name.endswith(".ssm_a"):
        return -random.uniform(0.5, 1.5, shape).astype(np.float32)
    if re.search(r"norm|\.scale|rope_f", name):
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    deviation = shape[-1] ** -0.5 if name.endswith(".weight") else 0.2
    return random.normal(0, deviation, shape).astype(np.float32)


def write_model(path, architecture, keys=None, without=r"\.input_scale$"):
    """Tensors that match `without` are left out, and so are keys that are None."""
    shapes, random = list_tensors(path, architecture, keys or {}), np.random.default_rng(0)
    writer = start_file(path, architecture, keys or {})
    for name, shape in shapes.items():
        if not re.search(without, name):
            writer.add_tensor(name, random_values(name, shape, random))
    finish(writer)
    return path
