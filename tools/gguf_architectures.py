"""The keys and tensors of some MoE architectures' layers, as llama.cpp wants them, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

HEAD_DIM = 64
LATENT_RANK = 256
NORM_EPS = 1e-6
SQRT_SOFTPLUS = 4


@dataclass(frozen=True)
class Sizes:
    layers: int = 2
    embd: int = 256
    ff: int = 256
    experts: int = 8
    used: int = 2
    vocab: int = 512
    context: int = 4096
    dense: int = 0
    groups: int = 0
    groups_used: int = 0

    @property
    def heads(self) -> int:
        return self.embd // HEAD_DIM


class Model:
    """Adds random tensors to a GGUF file. Shapes are in NumPy order: the last axis is K."""

    def __init__(self, writer: gguf.GGUFWriter, sizes: Sizes, seed: int, expert_type: str, merged: bool) -> None:
        self.writer = writer
        self.sizes = sizes
        self._rng = np.random.default_rng(seed)
        self._expert_type = expert_type
        self._merged = merged
        self.gated = True

    def _normal(self, shape: tuple[int, ...], std: float) -> np.ndarray:
        return self._rng.standard_normal(shape, dtype=np.float32) * np.float32(std)

    def weight(self, name: str, *shape: int, bias: bool = False, kind: str = "f16") -> None:
        """Add a matrix, or a stack of them, scaled to preserve the variance of its input."""
        stored = gguf.GGMLQuantizationType[kind.upper()]
        values = gguf.quantize(self._normal(shape, shape[-1] ** -0.5), stored)
        self.writer.add_tensor(f"{name}.weight", values, raw_dtype=stored)
        if bias:
            self.bias(name, *shape[:-1])

    def bias(self, name: str, *shape: int) -> None:
        self.writer.add_tensor(f"{name}.bias", self._normal(shape, 0.1))

    def ones(self, name: str, size: int) -> None:
        self.writer.add_tensor(f"{name}.weight", np.ones(size, dtype=np.float32))

    def factors(self, name: str, size: int) -> None:
        self.writer.add_tensor(name, self._rng.uniform(0.5, 1.5, size).astype(np.float32))

    def attention(self, block: str, bias: bool = False) -> None:
        embd = self.sizes.embd
        self.ones(f"{block}.attn_norm", embd)
        for part in ("q", "k", "v", "output"):
            self.weight(f"{block}.attn_{part}", embd, embd, bias=bias)

    def feed_forward(self, block: str, suffix: str, *stack: int, width: int, bias: bool = False) -> None:
        embd, kind = self.sizes.embd, self._expert_type
        if not self.gated:
            self.weight(f"{block}.ffn_up{suffix}", *stack, width, embd, bias=bias, kind=kind)
        elif stack and self._merged:
            self.weight(f"{block}.ffn_gate_up{suffix}", *stack, 2 * width, embd, bias=bias, kind=kind)
        else:
            self.weight(f"{block}.ffn_gate{suffix}", *stack, width, embd, bias=bias, kind=kind)
            self.weight(f"{block}.ffn_up{suffix}", *stack, width, embd, bias=bias, kind=kind)
        self.weight(f"{block}.ffn_down{suffix}", *stack, embd, width, bias=bias, kind=kind)

    def experts(self, block: str, bias: bool = False) -> None:
        s = self.sizes
        self.weight(f"{block}.ffn_gate_inp", s.experts, s.embd, bias=bias, kind="f32")
        self.feed_forward(block, "_exps", s.experts, width=s.ff, bias=bias)


def build_llama(m: Model, blocks: list[str]) -> None:
    """Mixtral."""
    for block in blocks:
        m.attention(block)
        m.ones(f"{block}.ffn_norm", m.sizes.embd)
        m.experts(block)


def add_query_and_key_norms(m: Model, blocks: list[str], size: int) -> None:
    for block in blocks:
        m.ones(f"{block}.attn_q_norm", size)
        m.ones(f"{block}.attn_k_norm", size)


def add_shared_experts(m: Model, blocks: list[str]) -> None:
    for block in blocks:
        m.feed_forward(block, "_shexp", width=m.sizes.ff)


def build_qwen3moe(m: Model, blocks: list[str]) -> None:
    """Mixtral's layout with each head's queries and keys normalized."""
    m.writer.add_expert_feed_forward_length(m.sizes.ff)
    build_llama(m, blocks)
    add_query_and_key_norms(m, blocks, HEAD_DIM)


def build_olmoe(m: Model, blocks: list[str]) -> None:
    """Mixtral's layout with whole queries and keys normalized. Routing weights are not renormalized."""
    build_llama(m, blocks)
    add_query_and_key_norms(m, blocks, m.sizes.embd)


def build_granitemoe(m: Model, blocks: list[str]) -> None:
    """Mixtral's layout with scales outside the block."""
    m.writer.add_logit_scale(6.0)
    m.writer.add_residual_scale(0.22)
    m.writer.add_embedding_scale(12.0)
    m.writer.add_attention_scale(1 / HEAD_DIM)
    build_llama(m, blocks)


def build_qwen2moe(m: Model, blocks: list[str]) -> None:
    """A wider shared expert behind a sigmoid gate."""
    s = m.sizes
    m.writer.add_expert_feed_forward_length(s.ff)
    m.writer.add_expert_shared_feed_forward_length(2 * s.ff)
    build_llama(m, blocks)
    for block in blocks:
        m.weight(f"{block}.ffn_gate_inp_shexp", s.embd, kind="f32")
        m.feed_forward(block, "_shexp", width=2 * s.ff)


def build_llama4(m: Model, blocks: list[str]) -> None:
    """Sigmoid weights on the experts' input, and a shared expert."""
    m.writer.add_expert_feed_forward_length(m.sizes.ff)
    m.writer.add_interleave_moe_layer_step(1)
    build_llama(m, blocks)
    add_shared_experts(m, blocks)


def build_gpt_oss(m: Model, blocks: list[str]) -> None:
    """Biased experts with a clamped SwiGLU, attention sinks and a sliding window."""
    m.writer.add_expert_feed_forward_length(m.sizes.ff)
    m.writer.add_sliding_window(128)
    for block in blocks:
        m.attention(block, bias=True)
        m.ones(f"{block}.attn_sinks", m.sizes.heads)
        m.ones(f"{block}.post_attention_norm", m.sizes.embd)
        m.experts(block, bias=True)


def add_deepseek_blocks(m: Model, blocks: list[str], gating: int = gguf.ExpertGatingFuncType.SIGMOID) -> None:
    """Dense layers first; then sigmoid routing with a selection bias and scaled weights, and one shared expert."""
    s, w = m.sizes, m.writer
    w.add_leading_dense_block_count(s.dense)
    w.add_expert_feed_forward_length(s.ff)
    w.add_expert_shared_count(1)
    w.add_uint32(f"{w.arch}.expert_gating_func", gating)
    w.add_expert_weights_norm(True)
    w.add_expert_weights_scale(2.5)
    for block in blocks[: s.dense]:
        m.feed_forward(block, "", width=s.ff)
    for block in blocks[s.dense :]:
        m.experts(block)
        m.bias(f"{block}.exp_probs_b", s.experts)
        m.feed_forward(block, "_shexp", width=s.ff)


def build_glm4moe(m: Model, blocks: list[str]) -> None:
    """DeepSeek's experts after ordinary attention."""
    for block in blocks:
        m.attention(block)
        m.ones(f"{block}.post_attention_norm", m.sizes.embd)
    add_deepseek_blocks(m, blocks)


def build_deepseek2(m: Model, blocks: list[str]) -> None:
    """DeepSeek's experts after latent attention."""
    s, w = m.sizes, m.writer
    rank, rope = LATENT_RANK, HEAD_DIM // 2
    w.add_rope_dimension_count(rope)
    w.add_q_lora_rank(rank)
    w.add_kv_lora_rank(rank)
    for block in blocks:
        m.ones(f"{block}.attn_norm", s.embd)
        m.ones(f"{block}.attn_kv_a_norm", rank)
        m.ones(f"{block}.attn_q_a_norm", rank)
        m.weight(f"{block}.attn_q_a", rank, s.embd)
        m.weight(f"{block}.attn_q_b", s.embd, rank)
        m.weight(f"{block}.attn_kv_a_mqa", rank + rope, s.embd)
        m.weight(f"{block}.attn_kv_b", s.heads * (2 * HEAD_DIM - rope), rank)
        m.weight(f"{block}.attn_output", s.embd, s.embd)
        m.ones(f"{block}.ffn_norm", s.embd)
    add_deepseek_blocks(m, blocks)


def build_qwen35moe(m: Model, blocks: list[str]) -> None:
    """Qwen2's experts. Linear attention takes turns with full attention, which has a gate beside each query."""
    s, w = m.sizes, m.writer
    w.add_expert_feed_forward_length(s.ff)
    w.add_expert_shared_feed_forward_length(s.ff)
    w.add_rope_dimension_count(HEAD_DIM)
    w.add_rope_dimension_sections([11, 11, 10, 0])
    w.add_full_attention_interval(2)
    add_state_space_sizes(m)
    for index, block in enumerate(blocks):
        m.ones(f"{block}.attn_norm", s.embd)
        m.ones(f"{block}.post_attention_norm", s.embd)
        if index % 2:
            for part, rows in {"q": 2 * s.embd, "k": s.embd, "v": s.embd, "output": s.embd}.items():
                m.weight(f"{block}.attn_{part}", rows, s.embd)
            add_query_and_key_norms(m, [block], HEAD_DIM)
        else:
            channels = s.embd + 2 * HEAD_DIM
            rows_of = {"attn_qkv": channels, "attn_gate": s.embd, "ssm_out": s.embd}
            rows_of |= {"ssm_alpha": s.heads, "ssm_beta": s.heads}
            for name, rows in rows_of.items():
                m.weight(f"{block}.{name}", rows, s.embd)
            add_state_space_tensors(m, block, (s.heads,))
            m.ones(f"{block}.ssm_norm", HEAD_DIM)
        m.experts(block)
        m.weight(f"{block}.ffn_gate_inp_shexp", s.embd, kind="f32")
        m.feed_forward(block, "_shexp", width=s.ff)


def add_state_space_sizes(m: Model) -> None:
    m.writer.add_ssm_conv_kernel(4)
    m.writer.add_ssm_inner_size(m.sizes.embd)
    m.writer.add_ssm_state_size(HEAD_DIM)
    m.writer.add_ssm_time_step_rank(m.sizes.heads)
    m.writer.add_ssm_group_count(1)


def add_state_space_tensors(m: Model, block: str, decay_shape: tuple[int, ...]) -> None:
    m.weight(f"{block}.ssm_conv1d", m.sizes.embd + 2 * HEAD_DIM, 4, kind="f32")
    m.bias(f"{block}.ssm_dt", m.sizes.heads)
    m.writer.add_tensor(f"{block}.ssm_a", np.full(decay_shape, -1, np.float32))


def add_mamba(m: Model, block: str) -> None:
    s, inner = m.sizes, m.sizes.embd
    m.weight(f"{block}.ssm_in", 2 * inner + 2 * HEAD_DIM + s.heads, s.embd)
    m.weight(f"{block}.ssm_out", s.embd, inner)
    add_state_space_tensors(m, block, (s.heads, 1))
    m.bias(f"{block}.ssm_conv1d", inner + 2 * HEAD_DIM)
    m.writer.add_tensor(f"{block}.ssm_d", np.ones((s.heads, 1), np.float32))
    m.ones(f"{block}.ssm_norm", inner)


def build_nemotron_h_moe(m: Model, blocks: list[str]) -> None:
    """A layer has one part: Mamba and attention take turns, and each odd layer has DeepSeek's experts without gates."""
    s, w = m.sizes, m.writer
    m.gated = False
    w.add_feed_forward_length([s.ff * (index % 2) for index in range(s.layers)])
    w.add_head_count_kv([s.heads * (index % 4 == 2) for index in range(s.layers)])
    w.add_layer_norm_eps(NORM_EPS)
    w.add_expert_shared_feed_forward_length(s.ff)
    add_state_space_sizes(m)
    for block in blocks[0::4]:
        add_mamba(m, block)
    for index, block in enumerate(blocks):
        if index % 4 == 2:
            m.attention(block)
        else:
            m.ones(f"{block}.attn_norm", s.embd)
    add_deepseek_blocks(m, blocks[1::2])


def add_sliding_windows(m: Model) -> None:
    m.writer.add_sliding_window(128)
    m.writer.add_sliding_window_pattern([index % 2 == 0 for index in range(m.sizes.layers)])


def build_step35(m: Model, blocks: list[str], gating: int = gguf.ExpertGatingFuncType.SIGMOID) -> None:
    """DeepSeek's experts, with clamps that differ from layer to layer."""
    add_sliding_windows(m)
    m.writer.add_expert_shared_feed_forward_length(m.sizes.ff)
    m.writer.add_swiglu_clamp_exp([index / 2 for index in range(m.sizes.layers)])
    m.writer.add_swiglu_clamp_shexp([index / 4 for index in range(m.sizes.layers)])
    for block in blocks:
        m.attention(block)
        m.ones(f"{block}.ffn_norm", m.sizes.embd)
    add_deepseek_blocks(m, blocks, gating)


def build_deepseek4(m: Model, blocks: list[str]) -> None:
    """Only the MoE blocks are DeepSeek-V4's, so llama.cpp cannot run it."""
    build_step35(m, blocks, SQRT_SOFTPLUS)


def build_gemma4(m: Model, blocks: list[str]) -> None:
    """Scaled GeGLU experts beside a dense block. Both have norms of their own, and so has the router."""
    s, w = m.sizes, m.writer
    add_sliding_windows(m)
    w.add_embedding_length_per_layer_input(0)
    w.add_key_length_swa(HEAD_DIM)
    w.add_value_length_swa(HEAD_DIM)
    m.ones("rope_freqs", HEAD_DIM // 2)
    build_qwen3moe(m, blocks)
    for block in blocks:
        m.feed_forward(block, "", width=s.ff)
        for norm in ("post_attention_norm", "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2"):
            m.ones(f"{block}.{norm}", s.embd)
        m.factors(f"{block}.pre_ffw_norm_2.weight", s.embd)
        m.factors(f"{block}.ffn_gate_inp.scale", s.embd)
        m.factors(f"{block}.ffn_down_exps.scale", s.experts)


BUILDERS: dict[str, Callable[[Model, list[str]], None]] = {
    "qwen3moe": build_qwen3moe,
    "qwen2moe": build_qwen2moe,
    "llama": build_llama,
    "llama4": build_llama4,
    "gpt-oss": build_gpt_oss,
    "deepseek2": build_deepseek2,
    "glm4moe": build_glm4moe,
    "olmoe": build_olmoe,
    "granitemoe": build_granitemoe,
    "qwen35moe": build_qwen35moe,
    "nemotron_h_moe": build_nemotron_h_moe,
    "gemma4": build_gemma4,
    "step35": build_step35,
    "deepseek4": build_deepseek4,
}
LEAST_LAYERS = {"gpt-oss": 2, "qwen35moe": 2, "gemma4": 2, "step35": 2, "llama4": 4, "nemotron_h_moe": 4}
