"""From a parameter's name in transformers to its tensor's in a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import gguf
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .._model import Model

# The converter respells these ends of names before it looks them up in the gguf package's map.
_RESPELLED = {
    ".dt_bias": ".dt_proj.bias",
    ".e_score_correction_bias": ".e_score_correction.bias",
    ".expert_bias": ".expert_bias.bias",
    ".sinks": ".sinks.weight",
    ".layer_scalar": ".layer_scalar.weight",
    ".router.scale": ".router.proj.scale",
}
# The released gguf package lacks many architectures. Most of their names are in the maps of these.
_RELATIVES = ("glm-dsa", "kimi-linear", "step35", "gpt-oss", "afmoe", "granitemoe", "qwen2moe")
# And the others are here: a pattern for the end of a name, and what the file may call that in the same layer.
_NEWER = {
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2.weight",
    r"hc_head\.hc_(\w+)": r"output_hc_\1.weight",
    r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid.weight",
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"e_score_correction_bias": "exp_probs_b",
    r"self_attn\.kv_proj\.weight": "attn_kv.weight",
    r"self_attn\.kv_norm\.weight": "attn_kv_a_norm.weight",
    r"self_attn\.q_a_norm\.weight": "attn_q_a_norm.weight",
    r"self_attn\.o_([ab])_proj\.weight": r"attn_output_\1.weight",
    r"compressor\.(kv|gate)_proj\.weight": r"attn_compressor_\1.weight",
    r"compressor\.kv_norm\.weight": "attn_compressor_norm.weight",
    r"compressor\.position_bias": "attn_compressor_ape.weight",
    r"indexer\.(kv|gate)_proj\.weight": r"indexer_compressor_\1.weight",
    r"indexer\.kv_norm\.weight": "indexer_compressor_norm.weight",
    r"indexer\.position_bias": "indexer_compressor_ape.weight",
    r"indexer\.index_kpool_compress_(\w+)": r"indexer_compressor_\1.weight",
    r"indexer\.q_b_proj\.weight": "indexer.attn_q_b.weight",
    r"indexer\.scorer\.weights_proj\.weight": "indexer.proj.weight",
    r"indexer\.([qk]_(proj|norm)\.weight)": r"indexer.\1",
    r"self_attn\.(gate_proj|output_gate|g_proj)\.weight": "attn_gate.weight",
    r"self_attn\.gate_bias": "attn_gate.bias",
    r"self_attn\.g_proj\.weight": "ssm_g_a.weight",
    r"forget_gate\.f(_a)?_proj\.weight": "ssm_f_a.weight",
    r"forget_gate\.f_b_proj\.weight": "ssm_f_b.weight",
    r"forget_gate\.A_log": "ssm_a",
    r"forget_gate\.dt_bias": "ssm_dt.bias",
    r"self_attn\.qkv_proj\.weight": "attn_qkv.weight",
    r"self_attn\.norm\.weight": "attn_norm_2.weight",
    r"self_attn\.softmax_scaling\.scale": "attn_ssmax.weight",
    r"self_attn\.softmax_scaling\.bias": "attn_ssmax.bias",
    r"indexer\.softmax_scaling\.scale": "indexer.ssmax.weight",
    r"indexer\.softmax_scaling\.bias": "indexer.ssmax.bias",
    r"indexer\.q_input_norm\.(\w+)": r"indexer.q_norm.\1",
    r"rotary_emb\.alpha": "rope_freqs.weight",
    r"k_rope_only_layernorm\.weight": "attn_k_norm.weight",
    r"pre_feedforward_layernorm\.weight": "ffn_norm.weight",
    r"post_self_attn_layernorm\.weight": "post_attention_norm.weight",
    r"post_(mlp|feedforward)_layernorm\.weight": "post_ffw_norm.weight",
}
# Where the relatives would give a name that the file has, but for another tensor.
_OWN = {"beam": {r"post_attention_layernorm\.weight": "post_attention_norm.weight"}}


def name_map(model: transformers.PreTrainedModel, files: Model) -> Callable[[str], str]:
    """The gguf package knows some tensors only by the names in their makers' checkpoints."""
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    own, relatives = (
        [gguf.get_tensor_name_map(numbers[name], model.config.num_hidden_layers) for name in names if name in numbers]
        for names in ([files.architecture], _RELATIVES)
    )
    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    backwards = [entry.reverse_transform() for entry in reversed(renamings)]

    def looked_up(name: str, maps: list[gguf.TensorNameMap]) -> Iterator[str]:
        for known in (rename_source_key(name, backwards, [])[0], name):
            end = next((end for end in _RESPELLED if known.endswith(end)), "")
            respelled = known.removesuffix(end) + _RESPELLED.get(end, "")
            yield from filter(None, (names.get_name(respelled, (".weight", ".bias", ".scale")) for names in maps))

    def matched(name: str, patterns: dict[str, str]) -> Iterator[str]:
        layer = "".join(f"blk.{number}." for number in re.findall(r"\blayers\.(\d+)\.", name))
        for pattern, stored in patterns.items():
            if found := re.search(rf"\.{pattern}$", name):
                yield layer + found.expand(stored)

    def stored_name(name: str) -> str:
        if name == "lm_head.weight":  # which the map lacks where published models tie it
            return "output.weight"
        usual = [*looked_up(name, own)]
        others = [*matched(name, _OWN.get(files.architecture, {})), *matched(name, _NEWER), *looked_up(name, relatives)]
        if not (candidates := usual + others):
            raise ValueError(f"the gguf package has no name for {name} in {files.architecture}")
        return next((stored for stored in candidates if stored in files.shapes), candidates[0])

    return stored_name
