"""Every MoE architecture of llama.cpp with ggml 1.0: its blocks against ours, or its place among those that remain."""

import gguf
import numpy as np
import pytest

from llama_models import LLAMA1_TENSORS, TOKEN_IDS, TOKENS, call, list_tensors, run_in_llama_cpp, write_model
from support import Contents, documented, known_architectures, moeblas, refusal, row_errors

RUNNING, _ = documented("GGUF")
ROUTED_ONLY = ("kimi-k3", "kimi-k31", "smallthinker")
# ggml takes GELU from a table in f16.
TOLERANCES = dict.fromkeys(("gemma4", "grok", "nomic-bert-moe"), 2e-3)
# These have no experts, and need more keys than llama_models.py gives before they say so.
DENSE = """
    (unknown) apertus arwkv7 clef clip domynedge eagle3 gemma-embedding2 gemma4-assistant gptj gptneox graniteswitch
    hrm_text lfm3 limite qwen3tts rwkv6 rwkv6qwen2 rwkv7 sensenova_u1 t5 t5encoder vllm-decision2 wavtokenizer-dec
""".split()  # noqa: SIM905
# Optional tensors that llama.cpp loads but would not run.
WITHOUT = dict.fromkeys(("llama", "llama-embed", "mistral3"), "_shexp")
WITHOUT |= dict.fromkeys(("hy_v3", "mimo2", "step35"), r"ffn_(gate|up|down)\.")


@pytest.fixture
def compare(run, tmp_path):
    def check(file, architecture, layers=(1, 3)):
        run_in_llama_cpp(file, tmp_path)
        for layer in layers:

            def saved(name, dtype=np.float32, layer=layer):
                return np.fromfile(tmp_path / f"{name}-{layer}", dtype).reshape(TOKENS, -1)

            x = saved("experts" if architecture in (*ROUTED_ONLY, "gemma4") else "input")
            if architecture in ROUTED_ONLY:
                expected, routing = saved("sum"), ("--ids", saved("ids", np.int32), "--weights", saved("weights"))
            else:
                expected, routing = saved("output"), ("--token-ids", TOKEN_IDS)
            y = run(file, x, *routing, "--activations", "f32", "--threads", 1, layer=layer)
            assert row_errors(y, expected).max() < TOLERANCES.get(architecture, 2e-5), layer

    return check


def small_model(tmp_path, architecture, without="$^", **keys):
    unused = rf"\.input_scale$|{WITHOUT.get(architecture, '$^')}|{without}"
    return write_model(tmp_path / "model.gguf", architecture, keys, unused)


def test_the_manual_lists_what_runs_and_what_remains(tmp_path):
    """When a newer llama.cpp makes this fail, give the architecture a row, or a reason in the manual."""
    running, remaining = documented("GGUF")
    file = Contents(architecture="other")
    file.set_tensor("blk.0.ffn_down_exps.weight", np.ones((2, 1, 1), np.float32))
    assert running == known_architectures(moeblas("inspect", file.save(tmp_path / "other.gguf")))

    def may_have_experts(architecture):
        try:
            return any("_exps." in name for name in list_tensors(tmp_path / "keys.gguf", architecture, {}))
        except ValueError:
            return True

    upstream = set(call(LLAMA1_TENSORS).stdout.split())
    assert {*running, *remaining, *DENSE} <= upstream
    assert sorted(filter(may_have_experts, upstream - {*running, *DENSE})) == remaining


@pytest.mark.parametrize("architecture", RUNNING)
def test_a_block_with_every_key_and_optional_tensor(compare, tmp_path, architecture):
    compare(small_model(tmp_path, architecture), architecture)


@pytest.mark.parametrize("architecture", RUNNING)
def test_a_block_with_other_keys(compare, tmp_path, architecture):
    """Those that llama.cpp does not read for an architecture must change nothing."""
    keys = {"expert_weights_norm": False, "expert_weights_scale": 0.5}
    if architecture not in ("deepseek4", "deepseek41", "kolibri1"):
        keys |= {"expert_gating_func": 1, "expert_group_count": 2, "expert_group_used_count": 1}
    compare(
        small_model(tmp_path, architecture, r"\.scale$" * (architecture != "gemma4") or "$^", **keys), architecture, [3]
    )


@pytest.mark.parametrize(
    "architecture", ["cohere2moe", "glm5-next", "hy_v3", "k2-horizon", "laguna", "mellum", "xing4_0"]
)
def test_defaults_of_missing_keys(compare, tmp_path, architecture):
    missing = ("expert_gating_func", "expert_weights_norm", "expert_weights_scale", "swiglu_clamp_shexp")
    compare(small_model(tmp_path, architecture, **dict.fromkeys(missing)), architecture, [3])


def test_without_a_shared_expert_nothing_is_averaged(compare, tmp_path):
    compare(small_model(tmp_path, "grok", r"ffn_(gate|up|down)\."), "grok")
    compare(
        small_model(tmp_path, "cohere2moe", expert_shared_count=0, expert_shared_feed_forward_length=0), "cohere2moe"
    )


def test_inspect_says_where_a_recipe_is_not_the_whole_block(tmp_path):
    assert "only the routed experts" in moeblas("inspect", small_model(tmp_path, "kimi-k3"))


def test_latent_experts_whose_counts_differ_by_layer(compare, tmp_path):
    keys = {"moe_latent_size": 96, "expert_used_count": [0, 2, 0, 4], "expert_feed_forward_length": [0, 32, 0, 64]}
    contents = Contents(small_model(tmp_path, "nemotron_h_moe", r"_exps\.scale", **keys))
    for name, (values, kind) in contents.tensors.items():
        if name.startswith("blk.1.") and len(values) == 8:
            contents.tensors[name] = values[:5], kind
    file = contents.save(tmp_path / "puzzle.gguf")
    compare(file, "nemotron_h_moe")
    assert "5, hidden size 96, width 32" in moeblas("inspect", file)
    assert "All" in moeblas("check", file)


def test_a_hashed_layer_needs_good_token_ids(tmp_path):
    file = small_model(tmp_path, "deepseek4")
    np.save(tmp_path / "x.npy", np.ones((2, 64), np.float32))

    def refused(file, *token_ids):
        np.save(tmp_path / "tokens.npy", np.array(token_ids, np.int64))
        given = ("--token-ids", tmp_path / "tokens.npy") if token_ids else ()
        return refusal("run", file, "--layer", 0, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy", *given)

    assert "give those with --token-ids" in refused(file)
    assert "an id for each token" in refused(file, 1)
    assert "has the id 288, and the vocabulary has 288 tokens" in refused(file, 1, 288)
    contents = Contents(file)
    contents.tensors["blk.0.ffn_gate_tid2eid.weight"] = np.full((288, 3), 8, np.int32), gguf.GGMLQuantizationType.I32
    assert "names expert 8, and there are 8" in refused(contents.save(tmp_path / "bad.gguf"), 1, 2)
