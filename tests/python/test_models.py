"""Reading models: the forms that files take, `inspect`, and layers that cannot run."""

import ctypes
import struct
import subprocess

import gguf
import numpy as np
import pytest

from library import Model, Refused
from make_moe_gguf import BUILDERS
from support import BUILD, Contents, attempt, moeblas, normal, refusal, row_errors


@pytest.fixture
def same(run, x_file):
    return lambda one, other: np.testing.assert_array_equal(run(one, x_file), run(other, x_file))


@pytest.fixture
def obstacle(x_file, tmp_path):
    """Why layer 1 cannot run. `inspect` must still work, and say so too."""

    def find(contents):
        file = contents.save(tmp_path / "changed.gguf")
        assert "cannot run" in moeblas("inspect", file)
        message = refusal("run", file, "--layer", 1, "--input", x_file, "--output", tmp_path / "y.npy")
        assert not (tmp_path / "y.npy").exists()
        return message

    return find


@pytest.fixture
def parts(model, tmp_path):
    Contents(model).save(tmp_path / "split.gguf", split_max_tensors=10, small_first_shard=True)
    return sorted(tmp_path.glob("split-*.gguf"))


@pytest.mark.parametrize("architecture", BUILDERS)
def test_a_layer_cut_out_of_a_model(same, make_model, tmp_path, architecture):
    whole = make_model(architecture)
    contents = Contents(whole)
    contents.keys = {
        key: value
        for key, value in contents.keys.items()
        if "expert_used" in key or "expert_weights" in key or "gating" in key or "clamp" in key
    }
    contents.tensors = {
        name: tensor
        for name, tensor in contents.tensors.items()
        if name.startswith(("blk.1.ffn_", "blk.1.exp_", "blk.1.pre_ffw_")) and "ffn_norm" not in name
    }
    cut = contents.save(tmp_path / "cut.gguf")
    same(cut, whole)
    assert "layer 0: not in the file" in moeblas("inspect", cut)


def test_any_part_opens_a_split_model(same, model, parts):
    assert len(parts) == 4
    for part in parts:
        same(part, model)


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    assert parts[2].name in refusal("inspect", parts[0])


def test_parts_in_the_wrong_order(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert "is not part 3 of 4" in refusal("inspect", parts[0])


def test_a_renamed_part(parts, tmp_path):
    assert "-00001-of-00004.gguf" in refusal("inspect", parts[0].rename(tmp_path / "model.gguf"))


def test_links_as_a_model_cache_makes_them(same, model, parts, tmp_path):
    (tmp_path / "модель 1").mkdir()
    for index, part in enumerate(parts):
        (tmp_path / "модель 1" / part.name).symlink_to(part.rename(tmp_path / f"blob{index}"))
    same(tmp_path / "модель 1" / parts[0].name, model)


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_alignments(same, make_model, tmp_path, alignment):
    file = make_model("gpt-oss")
    same(Contents(file).save(tmp_path / "aligned.gguf", alignment), file)


def test_version_2(same, model, tmp_path):
    (tmp_path / "v2.gguf").write_bytes(b"GGUF" + struct.pack("<I", 2) + model.read_bytes()[8:])
    same(tmp_path / "v2.gguf", model)


def test_gate_and_up_in_one_tensor(same, model, tmp_path):
    contents = Contents(model)
    halves = [contents.tensors.pop(f"blk.1.ffn_{part}_exps.weight")[0] for part in ("gate", "up")]
    contents.set_tensor("blk.1.ffn_gate_up_exps.weight", np.concatenate(halves, axis=1), "q4_0")
    same(contents.save(tmp_path / "merged.gguf"), model)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_narrow_biases(same, make_model, tmp_path, kind):
    narrow, wide = Contents(make_model("gpt-oss")), Contents(make_model("gpt-oss"))
    for name in [name for name in narrow.tensors if "ffn_" in name and name.endswith(".bias")]:
        narrow.set_tensor(name, narrow.tensors[name][0], kind)
        wide.set_tensor(name, narrow.values(name).astype(np.float32))
    same(narrow.save(tmp_path / "narrow.gguf"), wide.save(tmp_path / "wide.gguf"))


def test_early_glm_flash_files_route_by_sigmoid(make_model, tmp_path):
    contents = Contents(make_model("deepseek2"))
    contents.set_key("expert_gating_func", None)
    assert "by softmax" in moeblas("inspect", contents.save(tmp_path / "v2.gguf"))
    contents.set_key("block_count", 47)
    contents.keys["tokenizer.ggml.tokens"] = (["t"] * 154880, gguf.GGUFValueType.ARRAY)
    assert "by sigmoid" in moeblas("inspect", contents.save(tmp_path / "flash.gguf"))


def test_deepseek4(run, make_model, tmp_path):
    """No llama.cpp that the tests install knows it, so this is its block in NumPy."""
    contents, x = Contents(make_model("deepseek4")), normal(9, 256)

    def expert(group, limit, index=...):
        gate, up, down = (contents.values(f"blk.1.ffn_{part}_{group}.weight")[index] for part in ("gate", "up", "down"))
        clamped = (x @ gate.T).clip(max=limit)
        return (clamped / (1 + np.exp(-clamped)) * (x @ up.T).clip(-limit, limit)) @ down.T

    scores = np.sqrt(np.log1p(np.exp(x @ contents.values("blk.1.ffn_gate_inp.weight").T)))
    ids = np.argsort(-scores - contents.values("blk.1.exp_probs_b.bias"))[:, :2]
    weights = np.take_along_axis(scores, ids, 1)
    weights *= 2.5 / weights.sum(axis=1, keepdims=True)
    expected = expert("shexp", 0.25) + sum(
        (weights * (ids == e)).sum(1, keepdims=True) * expert("exps", 0.5, e) for e in range(8)
    )
    assert row_errors(run(make_model("deepseek4"), x, "--activations", "f32"), expected).max() < 2e-5

    del contents.tensors["blk.1.exp_probs_b.bias"]
    contents.tensors["blk.1.ffn_gate_tid2eid.weight"] = (np.zeros((512, 2), np.int32), gguf.GGMLQuantizationType.I32)
    hashed = contents.save(tmp_path / "hashed.gguf")
    assert "2 by the token's id" in moeblas("inspect", hashed)
    assert row_errors(run(hashed, x, "--ids", ids, "--weights", weights, "--activations", "f32"), expected).max() < 2e-5


def test_arrays_of_metadata(make_model):
    model, invalid_argument = Model(make_model("step35", layers=4)), 1
    assert model.keys("step35.swiglu_clamp_exp") == [0, 0.5, 1, 1.5]
    assert model.keys("step35.attention.sliding_window_pattern") == [1, 0, 1, 0]
    assert model.keys("general.architecture", ctypes.c_char_p) == [b"step35"]
    tokens = model.keys("tokenizer.ggml.tokens", ctypes.c_char_p)
    assert (len(tokens), tokens[1], tokens[-1].decode()) == (512, b"<s>", "\u2581w252")
    for read, words in (model.key, "an array, not a number"), (model.keys, "a string, not a number"):
        with pytest.raises(Refused, match=words) as error:
            read("tokenizer.ggml.tokens")
        assert error.value.status == invalid_argument


@pytest.mark.parametrize("kind", ["nvfp4", "q8_0", "f16"])
def test_gemm_applies_the_scale_beside_a_tensor(compute, tmp_path, kind):
    contents, x, scales = Contents(), normal(16, 256), np.float32([3, 1e-4])
    blocks = np.random.default_rng(0).integers(0x30, 0x70, (2, 32, 4 * 36), np.uint8)
    contents.set_tensor("t.weight", blocks if kind == "nvfp4" else normal(2, 32, 256), kind)
    contents.set_tensor("t.scale", scales)
    file, weights = contents.save(tmp_path / "scaled.gguf"), contents.values("t.weight") * scales[:, None, None]
    y = compute("gemm", file, x, "--tensor", "t.weight", "--expert", 1, "--activations", "f32")
    assert row_errors(y, x @ weights[1].T).max() < 2e-5
    np.testing.assert_allclose(Model(file).values("t.weight", weights.shape), weights, rtol=2e-7)


def test_weights_that_are_stored_rotated(obstacle, model, x_file, tmp_path):
    contents = Contents(model)
    contents.keys["prism.hadamard.version"] = (1, gguf.GGUFValueType.UINT32)
    assert '"prism.hadamard.version"' in obstacle(contents)
    files = ["--input", x_file, "--output", tmp_path / "y.npy"]
    assert "rotated" in refusal("gemm", tmp_path / "changed.gguf", "--tensor", "blk.0.attn_q.weight", *files)


def test_the_example_in_c(run, model):
    command = [BUILD / "bin/example_model", model]
    printed = subprocess.run([*command, "1"], capture_output=True, text=True, check=True).stdout
    x = np.float32(np.arange(256) % 7 - 3)[None]
    np.testing.assert_allclose(np.float32(printed.split()), run(model, x)[0], rtol=1e-5)
    failed = subprocess.run([*command, "2"], capture_output=True, text=True)
    assert (failed.returncode, "layers with experts: 0-1" in failed.stderr) == (1, True)


def test_inspect(make_model):
    file = make_model("deepseek2", layers=4, dense=1, experts=16, used=4, groups=4, groups_used=2, ff=96)
    text = moeblas("inspect", file, "--tensors")
    for expected in [
        "deepseek2",
        "layer 0: dense",
        "layers 1-3: can run",
        "16, hidden size 256, width 96",
        "gate q4_0, up q4_0, down q4_0",
        "top 4 by sigmoid plus a selection bias, from 2 of 4 groups, renormalized, times 2.5",
        "shared expert",
        "[16, 256, 96]",
    ]:
        assert expected in text


def test_a_dense_layer_points_to_the_others(make_model, x_file, tmp_path):
    file = make_model("glm4moe", layers=3, dense=1)
    message = refusal("run", file, "--layer", 0, "--input", x_file, "--output", tmp_path / "y.npy")
    assert "dense" in message
    assert "1-2" in message


def test_every_gguf_type_is_named_and_sized(tmp_path):
    contents = Contents()
    # The package's size for q8_1, which no file holds, is out of date.
    kinds = [kind for kind in gguf.GGMLQuantizationType if kind.name != "Q8_1"]
    for kind in kinds:
        contents.tensors = {"t": (np.zeros(gguf.quant_shape_to_byte_shape((32, 256), kind), np.uint8), kind)}
        file = contents.save(tmp_path / "one.gguf")
        assert moeblas("inspect", file).splitlines()[-1].split() == ["t", kind.name.lower(), "[32,", "256]"]
        file.write_bytes(file.read_bytes()[:-1])
        assert "truncated" in refusal("inspect", file)


def test_an_unknown_architecture_is_refused_by_name(obstacle, model):
    contents = Contents(model)
    contents.architecture = "futuremoe"
    assert '"futuremoe" is not supported' in obstacle(contents)


def test_a_type_that_is_lacking_stops_only_its_layer(obstacle, run, model, x_file, tmp_path):
    contents = Contents(model)
    contents.set_tensor("blk.1.ffn_down_exps.weight", np.zeros((8, 256, 292), np.uint8), "q8_k")
    assert '"blk.1.ffn_down_exps.weight" has type q8_k' in obstacle(contents)
    np.testing.assert_array_equal(run(tmp_path / "changed.gguf", x_file, layer=0), run(model, x_file, layer=0))
    checked = attempt("check", tmp_path / "changed.gguf")
    assert checked.returncode == 1
    assert "cannot run" in checked.stdout


@pytest.mark.parametrize("name", ["ffn_down_exps.zeros", "ffn_up_exps.bias", "exp_probs_b.bias", "ffn_up_shexp.weight"])
def test_no_tensor_of_the_block_is_ignored(obstacle, model, name):
    contents = Contents(model)
    contents.set_tensor(f"blk.1.{name}", normal(8))
    assert f'"blk.1.{name}" has no place' in obstacle(contents)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("qwen3moe", "ffn_gate_inp.weight"),
        ("qwen3moe", "ffn_gate_exps.weight"),
        ("qwen3moe", "ffn_down_exps.weight"),
        ("gpt-oss", "ffn_up_exps.bias"),
        ("glm4moe", "exp_probs_b.bias"),
        ("deepseek2", "ffn_down_shexp.weight"),
        ("qwen2moe", "ffn_gate_inp_shexp.weight"),
    ],
)
def test_a_missing_tensor(obstacle, make_model, architecture, name):
    contents = Contents(make_model(architecture))
    del contents.tensors[f"blk.1.{name}"]
    assert f'"blk.1.{name}" is missing' in obstacle(contents)


def test_a_tensor_of_the_wrong_shape(obstacle, model):
    contents = Contents(model)
    contents.set_tensor("blk.1.ffn_up_exps.weight", normal(8, 128, 256))
    assert "has shape [8, 128, 256], where [8, 256, 256] was expected" in obstacle(contents)


def test_a_router_that_is_one_block_for_all_experts(obstacle):
    contents = Contents()
    contents.set_key("expert_used_count", 1)
    for name in "gate", "up", "down":
        contents.set_tensor(f"blk.1.ffn_{name}_exps.weight", normal(32, 1, 1))
    contents.set_tensor("blk.1.ffn_gate_inp.weight", normal(32), "q4_0")
    assert '"blk.1.ffn_gate_inp.weight" has rows of 1 values' in obstacle(contents)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_used_count", None),
        ("expert_used_count", 0),
        ("expert_used_count", 9),
        ("expert_used_count", "two"),
        ("expert_count", 2**31 - 1),
        ("embedding_length", 512),
        ("expert_gating_func", 77),
        ("expert_weights_scale", float("nan")),
        ("expert_group_count", 3),
    ],
)
def test_a_bad_key(obstacle, make_model, key, value):
    contents = Contents(make_model("deepseek2"))
    contents.set_key(key, value)
    assert f"deepseek2.{key}" in obstacle(contents)


def test_text_from_a_file_cannot_steer_the_terminal(obstacle, model, tmp_path):
    contents = Contents(model)
    contents.architecture = "evil\x1b[2J\n"
    contents.keys["general.name"] = ("\x1b]0;title\x07\u009b", gguf.GGUFValueType.STRING)
    contents.set_tensor("t\x1b[31m\r", normal(8))
    text = obstacle(contents) + moeblas("inspect", tmp_path / "changed.gguf", "--tensors")
    assert r"evil\x1b[2J\n" in text
    assert all(line.isprintable() for line in text.split("\n"))
