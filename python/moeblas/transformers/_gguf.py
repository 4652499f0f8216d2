"""The configuration and the weights outside the routed experts, from a GGUF file as llama.cpp's converter writes it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from .._model import Model
from ._weights import LazyTensor, lazy_tensor, other_tensors, refuse_unused

_OUTSIDE_LAYERS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INSIDE_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_WHOLE_NAMES = {"self_attn.sinks": "attn_sinks.weight", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
# These store each head's query and key rows with the two halves of the rotation interleaved.
_INTERLEAVED = ("llama", "granitemoe")


# llama.cpp applies these keys, and transformers' models have nothing to match them but at these values.
_NEUTRAL = {"attention.causal": 1, "attention.temperature_scale": 0, "rope.scaling.attn_factor": 1}


class GgufSource:
    needs_renaming = False

    def __init__(self, files: Model) -> None:
        self.files = files
        self.unread: set[str] = set()
        if files.architecture not in _ARCHITECTURES or not files.moe_layers:
            raise ValueError(
                f"a GGUF file must have experts and one of the architectures {', '.join(_ARCHITECTURES)}, "
                f"but has {len(files.moe_layers)} layers of experts and is {files.architecture!r}"
            )
        model_type, particulars = _ARCHITECTURES[files.architecture]
        self.recipe = files.recipe(files.moe_layers[0])
        self.config = transformers.AutoConfig.for_model(model_type, **(self.common_settings() | particulars(self)))
        neutral = _NEUTRAL | {"rope.dimension_count": self.config.head_dim}
        if files.architecture == "granitemoe":
            neutral["rope.scaling.finetuned"] = 1  # which there says whether it rotates at all
        if self.recipe.routing.groups and not hasattr(self.config, "n_group"):
            neutral["expert_group_count"] = 1
        for key, value in neutral.items():
            if (stated := self.number(key, value)) != value:
                raise ValueError(
                    f"{files.architecture}.{key} is {stated}, and transformers' {model_type} needs {value}"
                )

    def number(self, key: str, default: float | None = None) -> float:
        value = self.files.setting(f"{self.files.architecture}.{key}", default)
        if not isinstance(value, int | float):
            raise ValueError(f"the file must have a number for {self.files.architecture}.{key}, but has {value!r}")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self.number(key, default))

    def has(self, tensor: str) -> bool:
        return tensor in self.files.shapes

    def common_settings(self) -> dict[str, Any]:
        hidden, heads = self.integer("embedding_length"), self.integer("attention.head_count")
        if heads < 1 or not self.has("token_embd.weight"):
            raise ValueError("the file must be a whole model, with attention heads and a token_embd.weight")
        tokens = {
            f"{name}_token_id": self.files.setting(f"tokenizer.ggml.{key}_token_id")
            for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
        }
        return {
            "vocab_size": self.files.shapes["token_embd.weight"][0],
            "hidden_size": hidden,
            "num_hidden_layers": self.integer("block_count") - self.integer("nextn_predict_layers", 0),
            "num_attention_heads": heads,
            "num_key_value_heads": self.integer("attention.head_count_kv", heads),
            "head_dim": self.integer("attention.key_length", hidden // heads),
            "attention_bias": self.has("blk.0.attn_q.bias"),
            "max_position_embeddings": self.integer("context_length"),
            "rope_parameters": self.rope_parameters(),
            "rms_norm_eps": float(self.number("attention.layer_norm_rms_epsilon")),
            "tie_word_embeddings": not self.has("output.weight"),
            "num_local_experts": self.recipe.experts.count,
            "num_experts_per_tok": self.recipe.routing.top_k,
            "intermediate_size": self.recipe.experts.up.shape[1],
            **tokens,
        }

    def rope_parameters(self) -> dict[str, Any]:
        kind = self.files.setting(f"{self.files.architecture}.rope.scaling.type", "linear")
        factor = float(self.number("rope.scaling.factor", self.number("rope.scale_linear", 0)))
        plain = {"rope_type": "default", "rope_theta": float(self.number("rope.freq_base", 10000))}
        if kind == "none" or factor in (0, 1):
            return plain
        if kind == "linear":
            return plain | {"rope_type": "linear", "factor": factor}
        if kind != "yarn":
            raise ValueError(f"rope.scaling.type must be none, linear or yarn, but is {kind!r}")
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": self.integer("rope.scaling.original_context_length"),
            "beta_fast": float(self.number("rope.scaling.yarn_beta_fast", 32)),
            "beta_slow": float(self.number("rope.scaling.yarn_beta_slow", 1)),
            # The file does not say, but the model's own configuration does.
            "truncate": self.files.architecture != "gpt-oss",
        }
        mscale = 10.0 * self.number("rope.scaling.yarn_log_multiplier", 0)
        return plain | yarn | ({"mscale": mscale, "mscale_all_dim": mscale} if mscale else {})

    def stored_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        if module in _OUTSIDE_LAYERS:
            return f"{_OUTSIDE_LAYERS[module]}.{kind}"
        _, _, layer, rest = name.split(".", 3)
        if rest in _WHOLE_NAMES:
            return f"blk.{layer}.{_WHOLE_NAMES[rest]}"
        stored = _INSIDE_LAYERS[rest.rpartition(".")[0]]
        if stored == "ffn_norm" and self.files.architecture == "gpt-oss":
            stored = "post_attention_norm"
        return f"blk.{layer}.{stored}.{kind}"

    def tensors(self, model: transformers.PreTrainedModel, moe_layers: set[int]) -> dict[str, LazyTensor]:
        """The configuration is inferred, so a tensor that is left over means that the model is another."""
        self.unread = set(other_tensors(self.files, moe_layers, self.config.num_hidden_layers))
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        if self.config.tie_word_embeddings:
            del shapes["lm_head.weight"]
        tensors = {name: self.reader(self.stored_name(name), shape) for name, shape in shapes.items()}
        refuse_unused(self.config, self.unread)
        return tensors

    def take(self, stored: str, shape: tuple[int, ...]) -> LazyTensor:
        if self.files.shapes.get(stored) != shape:
            found = self.files.shapes.get(stored, "none")
            raise ValueError(f"the file must have a tensor {stored} of shape {shape}, but has {found}")
        self.unread.discard(stored)
        module, _, kind = stored.rpartition(".")
        if kind == "weight" and not module.endswith(".ffn_gate_inp"):
            # The values include the first, and the second is for rounding activations.
            self.unread -= {f"{module}.scale", f"{module}.input_scale"}
        return lazy_tensor(self.files, stored)

    def reader(self, stored: str, shape: tuple[int, ...]) -> LazyTensor:
        config = self.config
        if stored.endswith("attn_kv_b.weight") and self.has(keys := stored.replace("kv_b", "k_b")):
            # Newer files have keys and values apart, with the keys transposed.
            self.unread.discard(stored)
            heads, rank = config.num_attention_heads, config.kv_lora_rank
            for_keys = self.take(keys, (heads, rank, config.qk_nope_head_dim))
            for_values = self.take(stored.replace("kv_b", "v_b"), (heads, config.v_head_dim, rank))
            return LazyTensor(lambda: torch.cat((for_keys.read().mT, for_values.read()), 1).view(shape))
        tensor = self.take(stored, shape)
        if self.files.architecture in _INTERLEAVED and re.search(r"\.attn_[qk]\.", stored):
            return tensor.with_rows(np.arange(shape[0]).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel())
        return tensor


def _qwen3(source: GgufSource) -> dict[str, Any]:
    return {"moe_intermediate_size": source.recipe.experts.up.shape[1], "norm_topk_prob": True}


def _gpt_oss(source: GgufSource) -> dict[str, Any]:
    return {"sliding_window": source.integer("attention.sliding_window")}


def _olmoe(source: GgufSource) -> dict[str, Any]:
    return {"clip_qkv": float(source.number("attention.clamp_kqv", 0)) or None}


def _granite(source: GgufSource) -> dict[str, Any]:
    return {
        "embedding_multiplier": float(source.number("embedding_scale")),
        "residual_multiplier": float(source.number("residual_scale")),
        "attention_multiplier": float(source.number("attention.scale")),
        "logits_scaling": float(source.number("logit_scale")),
    }


def _deepseek_v3(source: GgufSource) -> dict[str, Any]:
    routing, rope = source.recipe.routing, source.integer("rope.dimension_count")
    if routing.scoring != "sigmoid":
        raise ValueError(f"a deepseek2 file must route by sigmoid, as DeepSeek-V3 does, but uses {routing.scoring}")
    key, value = (
        source.integer(f"attention.{part}_length_mla", 0) or source.integer(f"attention.{part}_length")
        for part in ("key", "value")
    )
    return {
        "intermediate_size": source.integer("feed_forward_length"),
        "moe_intermediate_size": source.recipe.experts.up.shape[1],
        "first_k_dense_replace": source.files.moe_layers[0],
        "n_shared_experts": source.integer("expert_shared_count"),
        "n_group": routing.groups if routing.groups_used else 1,
        "topk_group": routing.groups_used or 1,
        "norm_topk_prob": routing.renormalize,
        "routed_scaling_factor": routing.scale,
        "num_key_value_heads": source.integer("attention.head_count"),
        "q_lora_rank": source.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": source.integer("attention.kv_lora_rank"),
        "head_dim": rope,
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": key - rope,
        "v_head_dim": value,
    }


# By GGUF's name: transformers' name, and the settings that are not common to all.
_ARCHITECTURES: dict[str, tuple[str, Callable[[GgufSource], dict[str, Any]]]] = {
    "qwen3moe": ("qwen3_moe", _qwen3),
    "llama": ("mixtral", lambda source: {}),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "deepseek2": ("deepseek_v3", _deepseek_v3),
    "olmoe": ("olmoe", _olmoe),
    "granitemoe": ("granitemoe", _granite),
}
