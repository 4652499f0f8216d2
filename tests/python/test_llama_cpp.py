"""`run` against the same block in llama.cpp's own graph, on files that llama-quantize made."""

import subprocess

import numpy as np
import pytest

from make_moe_gguf import BUILDERS
from support import BUILD, LLAMA, Contents, moeblas, row_errors

LLAMA_BLOCKS = BUILD / "bin/llama_blocks"
TOKENS = 40
# Mostly llama.cpp's own error, since it rounds activations more coarsely than we do.
TOLERANCE = 4e-2

pytestmark = pytest.mark.usefixtures("llama_cpp")

ARCHITECTURES = [name for name in BUILDERS if name != "deepseek4"]  # which that version lacks


def call(*args):
    result = subprocess.run(list(map(str, args)), capture_output=True, text=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture
def compare(run, tmp_path):
    def check(file, kind, architecture, layers=(0, 1)):
        quantized = tmp_path / "quantized.gguf"
        call(LLAMA / "llama-quantize", file, quantized, kind, 1)
        call(LLAMA_BLOCKS, quantized, TOKENS, tmp_path)
        for layer in layers:
            x, expected = (
                np.fromfile(tmp_path / f"{name}-{layer}", np.float32).reshape(TOKENS, -1)
                for name in ("experts" if architecture == "gemma4" else "input", "output")
            )
            worst = row_errors(run(quantized, x, layer=layer), expected).max()
            print(f"{architecture} {kind} layer {layer}: worst row {worst:.1e}")
            assert worst < TOLERANCE

    return check


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "MXFP4_MOE"])
@pytest.mark.parametrize("architecture", ["qwen3moe", "llama", "gpt-oss", "deepseek2"])
def test_quantizations(compare, make_model, architecture, kind):
    compare(make_model(architecture, "f16"), kind, architecture)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(compare, make_model, architecture, kind):
    layers = (1, 3) if architecture == "nemotron_h_moe" else (0, 3)
    compare(make_model(architecture, "f16", layers=4, experts=16, used=4, embd=512), kind, architecture, layers)


@pytest.mark.parametrize("architecture", ["deepseek2", "glm4moe"])
def test_groups_after_a_dense_layer(compare, make_model, architecture):
    file = make_model(architecture, "f16", layers=3, dense=1, experts=16, used=4, groups=4, groups_used=2)
    compare(file, "Q8_0", architecture, layers=(1, 2))


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1", "Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS", "IQ3_S", "TQ1_0", "TQ2_0"])
def test_other_types_that_need_no_importance_matrix(compare, make_model, kind):
    compare(make_model("qwen3moe", "f16", experts=4), kind, "qwen3moe")


def test_gate_and_up_in_one_tensor(compare, make_model):
    compare(make_model("deepseek2", "f16", merged=True), "Q4_K_M", "deepseek2")


@pytest.mark.parametrize("architecture", ["deepseek2", "glm4moe"])
def test_defaults_of_missing_routing_keys(compare, make_model, tmp_path, architecture):
    contents = Contents(make_model(architecture, "f16"))
    for key in ("expert_gating_func", "expert_weights_norm", "expert_weights_scale"):
        contents.set_key(key, None)
    compare(contents.save(tmp_path / "bare.gguf"), "Q8_0", architecture)


def test_granite_with_a_shared_expert(compare, make_model, tmp_path):
    contents = Contents(make_model("granitemoe", "f16"))
    donor = Contents(make_model("deepseek2", "f16"))
    contents.tensors |= {name: tensor for name, tensor in donor.tensors.items() if "shexp" in name}
    contents.set_key("expert_shared_feed_forward_length", 256)
    compare(contents.save(tmp_path / "shared.gguf"), "Q8_0", "granitemoe")


def test_nvfp4_with_its_tensor_scales(compare, make_model, tmp_path):
    contents, random = Contents(make_model("qwen35moe", "f16")), np.random.default_rng(0)
    for name, (values, _) in list(contents.tensors.items()):
        if name.endswith(("_exps.weight", "_shexp.weight")) and "_inp_" not in name:
            blocks = random.integers(0, 256, (*values.shape[:-1], values.shape[-1] // 64, 36), np.uint8)
            blocks[..., :4] = random.integers(0x60, 0x70, blocks[..., :4].shape)
            contents.set_tensor(name, blocks.reshape(*values.shape[:-1], -1), "nvfp4")
            scales = random.uniform(2e-4, 5e-4, values.shape[:-2] or 1).astype(np.float32)
            contents.set_tensor(name.replace("weight", "scale"), scales)
            contents.set_tensor(name.replace("weight", "input_scale"), 3 * scales)
    compare(contents.save(tmp_path / "nvfp4.gguf"), "COPY", "qwen35moe")


def test_the_clamps_of_gpt_oss(compare, make_model, tmp_path):
    contents = Contents(make_model("gpt-oss", "f16"))
    for layer in (0, 1):
        contents.set_tensor(f"blk.{layer}.post_attention_norm.weight", np.full(256, 5, np.float32))
    compare(contents.save(tmp_path / "loud.gguf"), "Q8_0", "gpt-oss")


def test_a_model_split_by_llama_cpp(run, model, x_file, tmp_path):
    call(LLAMA / "llama-gguf-split", "--split-max-tensors", 5, model, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*.gguf"))
    assert f"in {1 + len(others)} files" in moeblas("inspect", first)
    np.testing.assert_array_equal(run(first, x_file), run(model, x_file))
