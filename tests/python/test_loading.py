"""Reading parts of a checkpoint, and quantizing it as it loads."""

import ctypes

import numpy as np
import pytest

from checkpoints import (
    UP,
    Checkpoint,
    X,
    fp8,
    gptq,
)
from library import Model, Refused, block, decode, dequantize, quantize
from support import Contents, moeblas, row_errors


@pytest.mark.parametrize("experts", [[1], [0, 2], [2, 0, 1]])
def test_only_some_experts(plain, make_model, tmp_path, experts):
    folder, file = Model(plain.save(tmp_path / "model")), Model(make_model())
    loaded = folder.load(1, experts)
    assert loaded.router is None
    np.testing.assert_array_equal(dequantize(loaded.experts[0].down[0]), [plain.matrices(e)[2] for e in experts])
    whole = Contents(make_model()).values("blk.1.ffn_up_exps.weight")
    np.testing.assert_array_equal(dequantize(file.load(1, experts).experts[0].up[0]), whole[experts])
    with pytest.raises(Refused, match="options.experts must be from 0 to 2, but is 3"):
        folder.load(1, [*experts, 3])


def test_an_outline_reads_no_expert(plain, tmp_path):
    model = Model(plain.save(tmp_path / "model"))
    up = model.load(1, outline=1, quantize=block("q4_0")[0]).experts[0].up[0]
    assert (up.type, up.experts, up.rows, up.columns, up.data) == (block("q4_0")[0], 3, 320, 192, None)


@pytest.mark.parametrize("kind", ["q4_0", "fp8"])
def test_quantizing_while_loading(plain, run, tmp_path, kind):
    folder = plain.save(tmp_path / "model")
    for stem, exact in plain.exact.items():
        if "experts" in stem:
            plain.exact[stem] = decode(quantize(exact.astype(np.float32), kind), kind, exact.shape[1]).astype(float)
    assert row_errors(run(folder, X, "--quantize", kind, "--activations", "f32"), plain.expected(X)).max() < 2e-5
    assert "All 1 checks passed" in moeblas("check", folder, "--quantize", kind.upper())


def test_what_cannot_be_quantized(plain, refused, tmp_path):
    assert "rows of 192 values, and q4_k needs a multiple of 256" in refused(
        plain.save(tmp_path / "a"), "--quantize", "q4_k"
    )
    assert "no quantizer for q5_0" in refused(tmp_path / "a", "--quantize", "q5_0")
    assert "is fp8 already" in refused(Checkpoint(fp8()).save(tmp_path / "b"), "--quantize", "q4_0")
    plain.tensors[UP + "weight"][7, 11] = np.inf
    message = refused(plain.save(tmp_path / "c"), "--quantize", "q8_0")
    assert f'"{UP}weight" cannot be quantized: the weight at row 7, column 11 is inf' in message


def test_keys_and_plain_tensors(plain, make_model, tmp_path):
    plain.config["nested"] = {"list": [1, 2.5], "limit": float("inf"), "word": "NaN"}
    plain.tensors["table"] = np.arange(6).reshape(2, 3)
    model = Model(plain.save(tmp_path / "model"))
    assert (model.key("nested.list.1"), model.key("norm_topk_prob")) == (2.5, 1)
    assert model.key("nested.word", ctypes.c_char_p) == b"NaN"
    np.testing.assert_array_equal(model.values("table", (2, 3)), plain.tensors["table"])
    with pytest.raises(Refused, match="count must be the 6 values"):
        model.values("table", 7)
    assert (model.keys("nested.list"), model.keys("num_experts")) == ([1, 2.5], [3])
    with pytest.raises(Refused, match='no key "absent"'):
        model.key("absent")
    file, name = Model(make_model()), "blk.1.ffn_up_exps.weight"
    assert (file.key("qwen3moe.expert_count"), file.key("general.architecture", ctypes.c_char_p)) == (8, b"qwen3moe")
    np.testing.assert_array_equal(file.values(name, (8, 256, 256)), Contents(make_model()).values(name))


def test_bench_names_the_folder(tmp_path):
    folder = Checkpoint(gptq(128, act_order=True)).save(tmp_path / "tiny-gptq")
    assert "tiny-gptq layer 1" in moeblas("bench", f"{folder}/", "--tokens", 1, "--seconds", 0, "--json")
