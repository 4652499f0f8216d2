"""Model folders: each dialect against its definition in NumPy, the forms that folders take, and their faults."""

import ctypes
import json
import os
import resource
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from checkpoints import (
    BLOCK,
    Checkpoint,
    auto_round,
    awq,
    floats,
    fp8,
    gptq,
    mxfp4,
    mxfp8,
    nvfp4,
    packed_int4,
    plain_int8,
    quark,
    quark_settings,
)
from library import Model, Refused, block, decode, dequantize, quantize
from support import Contents, moeblas, normal, refusal, row_errors

# With the type that each becomes.
DIALECTS = {
    "bf16": (floats(bfloat16), "bf16"),
    "f16": (floats(np.float16), "f16"),
    "fp8 blocks": (fp8(), "fp8"),
    "fp8 flat blocks": (fp8(1, 256, dtype=bfloat16), "fp8"),
    "fp8 powers of two": (fp8(name="scale", dtype=float8_e8m0fnu), "fp8"),
    "fp8 rows": (fp8(1, None, "weight_scale"), "fp8"),
    "fp8 whole": (fp8(None, None, "weight_scale"), "fp8"),
    "fp8 blocks of 64": (fp8(64, 64), "fp8_g32"),
    "mxfp8": (mxfp8("mxfp8", "weight_scale_inv"), "fp8_g32"),
    "mxfp8 modelopt": (mxfp8("modelopt"), "fp8_g32"),
    "gptq symmetric": (gptq(128, symmetric=True), "int4_g128"),
    "gptq symmetric 64": (gptq(64, symmetric=True), "q4_0"),
    "gptq rows": (gptq(-1), "int4_g128"),
    "gptq act-order": (gptq(128, act_order=True), "int4_g128"),
    "gptq by gptqmodel": (gptq(32, whole_words=True), "int4_g32"),
    "gptq v2 act-order": (gptq(32, act_order=True, version="gptq_v2"), "int4_g32"),
    "gptq 2 bits": (gptq(32, whole_words=True, bits=2), "int4_g32"),
    "gptq 3 bits": (gptq(128, act_order=True, bits=3), "int4_g128"),
    "gptq 3 bits symmetric": (gptq(64, symmetric=True, bits=3), "q4_0"),
    "gptq 8 bits": (gptq(128, symmetric=True, act_order=True, bits=8), "q8_0"),
    "packed 8 bits": (packed_int4(-1, bits=8), "q8_0"),
    "gptq 8 bits with zero points": (gptq(128, act_order=True, whole_words=True, bits=8), "int8_g32"),
    "packed 8 bits with zero points": (packed_int4(64, symmetric=False, bits=8), "int8_g32"),
    "packed 3 bits": (packed_int4(32, symmetric=False, bits=3), "int4_g32"),
    "packed 6 bits": (packed_int4(128, bits=6), "q8_0"),
    "packed 7 bits": (packed_int4(32, symmetric=False, bits=7), "int8_g32"),
    "auto-round as gptq": (auto_round(gptq(64, symmetric=True), "auto_round:auto_gptq"), "q4_0"),
    "auto-round as gptq v2": (auto_round(gptq(128, version="gptq_v2"), "auto_round"), "int4_g128"),
    "auto-round as awq": (auto_round(awq(128), "auto_round:auto_awq"), "int4_g128"),
    "w8a8": (plain_int8(-1), "q8_0"),
    "w8a8 groups and zero points of 0": (plain_int8(64, zero_points=True), "q8_0"),
    "w8a8 f32 scales": (plain_int8(-1, dtype=np.float32), "int8_g32"),
    "w8a8 zero points": (plain_int8(-1, zero_points=True, symmetric=False), "int8_g32"),
    "int8 modelopt": ((plain_int8(64)[0], {"quant_method": "modelopt", "group_size": 64}), "q8_0"),
    "quark int4": (quark("int4", 32), "q4_0"),
    "quark uint4": (quark("uint4", 64, "order"), "int4_g32"),
    "quark uint4 rows": (quark("uint4", -1), "int4_g128"),
    "quark int8 whole": (quark("int8", None), "q8_0"),
    "quark uint8": (quark("uint8", 64), "int8_g32"),
    "quark fp8": (
        (fp8(32, 64, "weight_scale")[0], quark_settings("fp8_e4m3", "per_block", block_size=[32, 64])),
        "fp8_g32",
    ),
    "quark mxfp4": (
        (mxfp4("weight")[0], quark_settings("fp4", "per_group", group_size=32, scale_format="e8m0")),
        "mxfp4",
    ),
    "awq": (awq(128), "int4_g128"),
    "awq 64": (awq(64), "int4_g32"),
    "packed": (packed_int4(32), "q4_0"),
    "packed tiny scales": (packed_int4(32, size=1e-6), "q4_0"),
    "packed f32 scales": (packed_int4(128, dtype=np.float32), "int4_g128"),
    "packed rows": (packed_int4(-1), "int4_g128"),
    "packed asymmetric act-order": (packed_int4(64, symmetric=False, act_order=True), "int4_g32"),
    "mxfp4": (mxfp4(), "mxfp4"),
    "mxfp4 of deepseek": (mxfp4("weight", "scale"), "mxfp4"),
    "nvfp4 modelopt": (nvfp4("modelopt"), "nvfp4"),
    "nvfp4 compressed-tensors": (nvfp4("compressed-tensors"), "nvfp4"),
}
X = normal(9, 192)
UP = BLOCK + "experts.2.up_proj."


@pytest.fixture
def plain():
    return Checkpoint(floats(np.float16))


@pytest.fixture
def agrees(run):
    def check(folder, expected):
        assert row_errors(run(folder, X, "--activations", "f32"), expected).max() < 2e-5

    return check


@pytest.fixture
def refused(tmp_path):
    def message(folder, *args):
        np.save(tmp_path / "x.npy", X)
        text = refusal(
            "run", folder, "--layer", 1, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy", *args
        )
        assert not (tmp_path / "y.npy").exists()
        return text

    return message


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_means_what_it_defines(agrees, tmp_path, name):
    dialect, kind = DIALECTS[name]
    checkpoint = Checkpoint(dialect)
    folder = checkpoint.save(tmp_path / "model", shards=3)
    assert f"gate {kind}, up {kind}, down {kind}" in moeblas("inspect", folder)
    agrees(folder, checkpoint.expected(X))
    model = Model(folder)
    # Nothing is lost, but for rounding a tensor's own scale.
    for stem, exact in checkpoint.exact.items():
        values = model.values(stem + ".weight", exact.shape)
        np.testing.assert_allclose(values, exact.astype(np.float32), rtol=2e-7 if kind == "nvfp4" else 0)


def test_gpt_oss_is_stacked_and_interleaved(agrees, tmp_path):
    checkpoint = Checkpoint(mxfp4("blocks", "scales"), width=96)
    checkpoint.config |= {"model_type": "gpt_oss", "swiglu_limit": 1.5}
    router, router_bias = checkpoint.exact[BLOCK + "gate"], normal(3)
    checkpoint.tensors = {BLOCK + "router.weight": router.astype(bfloat16), BLOCK + "router.bias": router_bias}
    exact, biases = {}, {}
    for name, shape in {"gate_up_proj": (192, 192), "down_proj": (192, 96)}.items():
        tensors, exact[name] = zip(*(checkpoint.pack(checkpoint.random, *shape) for _ in range(3)), strict=True)
        biases[name] = normal(3, 192, seed=len(name)).astype(bfloat16)
        stacks = {role: np.stack([each[role] for each in tensors]) for role in tensors[0]} | {"bias": biases[name]}
        checkpoint.tensors |= {f"{BLOCK}experts.{name}_{role}": stack for role, stack in stacks.items()}

    scores = np.exp(X @ router.T + router_bias)
    scores[scores == scores.min(axis=1, keepdims=True)] = 0
    expected = 0
    for expert, weight in enumerate((scores / scores.sum(axis=1, keepdims=True)).T):
        both = X @ exact["gate_up_proj"][expert].T + biases["gate_up_proj"][expert].astype(float)
        gate, up = both[:, ::2].clip(max=1.5), both[:, 1::2].clip(-1.5, 1.5)
        inner = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
        expected += weight[:, None] * (inner @ exact["down_proj"][expert].T + biases["down_proj"][expert].astype(float))
    agrees(checkpoint.save(tmp_path / "model"), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [96, 192])
def test_stacked_floats_with_square_matrices(agrees, tmp_path, transposed, width):
    checkpoint = Checkpoint(floats(np.float16), width=width)
    gate, up, down = zip(*map(checkpoint.matrices, range(3)), strict=True)
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if "experts" not in name}
    for name, stack in {"gate_up_proj": np.concatenate([gate, up], axis=1), "down_proj": np.array(down)}.items():
        checkpoint.tensors[f"{BLOCK}experts.{name}"] = np.float16(stack.swapaxes(1, 2) if transposed else stack)
    agrees(checkpoint.save(tmp_path / "model"), checkpoint.expected(X))


@pytest.mark.parametrize("sizes", [(128, 128), (1, None), (64, 256), (64, 64)])
def test_stacked_fp8_that_is_stored_inputs_first(agrees, tmp_path, sizes):
    checkpoint = Checkpoint(fp8(*sizes), hidden=192, width=384)
    stored, checkpoint.tensors = checkpoint.tensors, {BLOCK + "gate.weight": checkpoint.tensors[BLOCK + "gate.weight"]}
    for name, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        for role, suffix in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
            stack = [np.concatenate([stored[f"{BLOCK}experts.{e}.{p}_proj.{role}"] for p in parts]).T for e in range(3)]
            checkpoint.tensors[f"{BLOCK}experts.{name}_proj{suffix}"] = np.stack(stack)
    agrees(checkpoint.save(tmp_path / "model"), checkpoint.expected(X))


@pytest.mark.parametrize("dialect", [fp8(None, None, "weight_scale"), nvfp4("modelopt")], ids=["fp8", "nvfp4"])
def test_modelopts_stacks_share_one_scale(agrees, tmp_path, dialect):
    """As it exports Llama 4 and gpt-oss: inputs first, and with its scales named after the stack."""
    checkpoint = Checkpoint(dialect, width=192)
    checkpoint.tensors = {BLOCK + "gate.weight": checkpoint.tensors[BLOCK + "gate.weight"]}
    for name, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        tensors, exact = checkpoint.pack(checkpoint.random, 3 * len(parts) * 192, 192)
        for role, tensor in tensors.items():
            stack = tensor.reshape(3, -1, tensor.shape[1]).swapaxes(1, 2) if tensor.ndim else tensor
            checkpoint.tensors[f"{BLOCK}experts.{name}_proj_{role}".removesuffix("_weight")] = stack
        stems = [f"{BLOCK}experts.{expert}.{part}_proj" for expert in range(3) for part in parts]
        checkpoint.exact |= zip(stems, exact.reshape(-1, 192, 192), strict=True)
    agrees(checkpoint.save(tmp_path / "model"), checkpoint.expected(X))


@pytest.mark.parametrize("writer", ["gptq", "compressed-tensors"])
def test_widths_and_groups_that_differ_between_modules(agrees, run, tmp_path, writer):
    if writer == "gptq":
        checkpoint = Checkpoint(gptq(128, symmetric=True))
        own = {"gate": gptq(64, bits=2), "down": gptq(32, symmetric=True, act_order=True, bits=8)}
        checkpoint.config["quantization_config"]["dynamic"] = {
            rf"+:.*\.{name}_proj": {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act")}
            for name, (_, settings) in own.items()
        }
    else:
        checkpoint, own = Checkpoint(packed_int4(32)), {"down": packed_int4(64, bits=8)}
        groups = checkpoint.config["quantization_config"]["config_groups"]
        groups["another"] = own["down"][1]["config_groups"]["group_0"]
    for name, (pack, _) in own.items():
        for stem in [stem for stem in checkpoint.exact if stem.endswith(f".{name}_proj")]:
            checkpoint.add(stem, *checkpoint.exact[stem].shape, pack)
    folder = checkpoint.save(tmp_path / "model")
    agrees(folder, checkpoint.expected(X))
    assert row_errors(run(folder, X), checkpoint.expected(X)).max() < 2e-2


def test_biases_follow_the_order_of_down(agrees, tmp_path):
    """Gate and up are floats here, and a bias is the weight of an input that is always 1."""
    checkpoint = Checkpoint(gptq(32, act_order=True))
    for stem in [stem for stem in checkpoint.exact if stem.endswith(("gate_proj", "up_proj"))]:
        checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(stem)}
        checkpoint.add(stem, 320, 193, floats(np.float32)[0])
        whole = checkpoint.tensors[stem + ".weight"]
        checkpoint.tensors |= {stem + ".weight": whole[:, :-1], stem + ".bias": whole[:, -1]}
    checkpoint.exact[BLOCK + "gate"] = np.pad(checkpoint.exact[BLOCK + "gate"], ((0, 0), (0, 1)))
    agrees(checkpoint.save(tmp_path / "model"), checkpoint.expected(np.pad(X, ((0, 0), (0, 1)), constant_values=1)))


@pytest.mark.parametrize(
    ("dialect", "code", "zero"), [(gptq(128), 9, 7), (gptq(128, version="gptq_v2"), 9, 8), (awq(128), 1, 0)]
)
def test_no_zero_point_is_off_by_one(tmp_path, dialect, code, zero):
    checkpoint = Checkpoint(dialect)
    for role, value in {
        "qweight": np.uint32(0x11111111 * code).view(np.int32),
        "qzeros": np.uint32(0x11111111 * zero).view(np.int32),
        "scales": 1,
    }.items():
        checkpoint.tensors[UP + role][:] = value
    assert (Model(checkpoint.save(tmp_path / "model")).values(UP + "weight", (320, 192)) == 1).all()


# ---- Loading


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


# ---- Folders


def test_any_of_its_files_opens_a_model(plain, agrees, tmp_path):
    for file in plain.save(tmp_path / "model", shards=2).iterdir():
        agrees(file, plain.expected(X))
    (tmp_path / "model/model.safetensors.index.json").unlink()
    agrees(tmp_path / "model", plain.expected(X))


def test_the_files_that_transformers_would_take(plain, agrees, refused, tmp_path):
    """Saving again leaves an older model's files beside the new ones."""
    older = Checkpoint(floats(np.float32), width=96)
    folder = plain.save(older.save(tmp_path / "model", shards=2))
    for path in folder, folder / "config.json", folder / "model.safetensors":
        agrees(path, plain.expected(X))
    config = older.config | {"transformers_weights": "model.safetensors.index.json"}
    (folder / "config.json").write_text(json.dumps(config))
    agrees(folder, older.expected(X))
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "../model/model.safetensors"}))
    assert "not a file inside the model's folder" in refused(folder)

    folder = plain.save(older.save(tmp_path / "shards", shards=2), shards=3)
    agrees(folder, plain.expected(X))
    (folder / "model.safetensors.index.json").unlink()
    assert "another shard has it too" in refused(folder)


def test_the_index_overrules_what_a_reused_shard_still_holds(plain, agrees, tmp_path):
    """A quantized model keeps its source's shard for the tensors that have not changed."""
    old = (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/old.safetensors")
    new = Checkpoint(gptq(32))
    new.tensors[BLOCK + "gate.weight"] = new.tensors[BLOCK + "gate.weight"][::-1]
    new.exact[BLOCK + "gate"] = new.exact[BLOCK + "gate"][::-1]
    new.tensors = {name: tensor for name, tensor in new.tensors.items() if name.startswith(BLOCK)}
    (new.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/new.safetensors")
    places = dict.fromkeys(new.tensors, "new.safetensors") | {"model.layers.0.self_attn.q_proj.weight": old.name}
    del places[UP + "scales"]  # which lies with its kin, and so counts
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    agrees(tmp_path / "model", new.expected(X))
    assert UP + "weight" not in moeblas("inspect", tmp_path / "model", "--tensors")


@pytest.mark.parametrize("name", ["model-{:05}-of-00011.safetensors", "model-{}-of-11.safetensors"])
@pytest.mark.parametrize("missing", [1, 9, 11])
def test_a_missing_shard_without_an_index(plain, agrees, refused, tmp_path, name, missing):
    folder = plain.save(tmp_path / "model", shards=11)
    (folder / "model.safetensors.index.json").unlink()
    for number, shard in enumerate(sorted(folder.glob("*.safetensors")), 1):
        shard.rename(folder / name.format(number))
    agrees(folder, plain.expected(X))
    (folder / name.format(missing)).unlink()
    assert name.format(missing) in refused(folder)


def test_a_missing_layer_among_shards_without_numbers(plain, agrees, refused, tmp_path):
    plain.config["num_hidden_layers"] = 3
    shard = (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/layers-1.safetensors")
    assert "no shard with layer 2 of 3" in refused(tmp_path / "model")
    agrees(shard, plain.expected(X))


def test_which_keys_count(plain, agrees, tmp_path):
    """A layer's own value, the last of two, and not the text_config of a model that has none."""
    plain.config |= {"num_experts_per_tok": 1, "text_config": {"model_type": "mixtral"}}
    plain.config["per_layer_config"] = {"1": {"num_experts_per_tok": 2, "norm_topk_prob": False}}
    file = plain.save(tmp_path / "model") / "config.json"
    file.write_text(file.read_text()[:-1] + ', "per_layer_config": {"01": {"num_experts_per_tok": 2}}}')
    agrees(tmp_path / "model", plain.expected(X))


def test_links_as_a_model_cache_makes_them(plain, agrees, tmp_path):
    (tmp_path / "blobs").mkdir()
    folder = plain.save(tmp_path / "снимок 1", shards=2)
    for index, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blobs/{index}")
        file.symlink_to(f"../blobs/{index}")
    agrees(folder, plain.expected(X))


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_model_that_also_sees(plain, agrees, tmp_path, prefix):
    plain.config = {"model_type": "qwen3_vl_moe", "text_config": plain.config | {"model_type": None}}
    plain.tensors = {name.replace("model.", prefix): tensor for name, tensor in plain.tensors.items()}
    plain.tensors["model.visual.layers.1.mlp.gate.weight"] = normal(3, 3)
    agrees(plain.save(tmp_path / "model"), plain.expected(X))


def test_a_model_lists_its_files(plain, tmp_path):
    folder = plain.save(tmp_path / "model", shards=2)
    (folder / "quantize_config.json").write_text("{}")
    assert sorted(Model(folder).files()) == sorted(folder.iterdir())


@pytest.mark.parametrize("change", [lambda data: data[:4096], lambda data: data[::-1]], ids=["shorter", "as long"])
@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "renamed"])
def test_a_shard_that_is_rewritten_while_it_is_open(plain, tmp_path, change, name):
    shard = plain.save(tmp_path / "model", shards=2) / "model-00002-of-00002.safetensors"
    os.utime(shard, (0, 0))
    model = Model(tmp_path / "model")
    moved = shard.rename(shard.with_name(name))
    moved.write_bytes(change(moved.read_bytes()))
    with pytest.raises(Refused, match=f'{shard.name}" has changed since the model was opened'):
        model.load(1)


def test_more_open_shards_than_descriptors(plain, tmp_path):
    shard = plain.save(tmp_path / "model", shards=2) / "model-00002-of-00002.safetensors"
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/proc/self/fd")) + 32
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        models = [Model(tmp_path / "model") for _ in range(limit)]
        shard.write_bytes(b"shorter")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for model in models[0], models[-1]:
        with pytest.raises(Refused, match="has changed since the model was opened"):
            model.load(1)


def test_a_shard_that_is_replaced_lives_on(plain, tmp_path):
    shard = plain.save(tmp_path / "model") / "model.safetensors"
    model = Model(shard)
    (tmp_path / "new").write_bytes(b"another")
    (tmp_path / "new").replace(shard)
    np.testing.assert_array_equal(model.values(UP + "weight", (320, 192)), plain.exact[UP[:-1]])


def test_a_folder_is_read_again_only_if_it_has_changed(plain, tmp_path):
    def rewrite(file, old, new):
        """In place, and with its size and its time of writing kept."""
        before = file.stat()
        file.write_bytes(file.read_bytes().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def up(model):
        return model.values(UP + "weight", (320, 192))

    same, config, shard, index, added = (plain.save(tmp_path / name, shards=3) for name in "abcde")
    time.sleep(2.1)  # newer files are always read again

    first, second = Model(same), Model(same)
    assert first.address_of_a_name() == second.address_of_a_name()
    del first, second
    assert str(same) not in Path("/proc/self/maps").read_text()
    with ThreadPoolExecutor(4) as threads:
        for values in threads.map(lambda _: up(Model(same)), range(100)):
            np.testing.assert_array_equal(values, plain.exact[UP[:-1]])

    Model(config)
    rewrite(config / "config.json", b'"num_experts_per_tok": 2', b'"num_experts_per_tok": 1')
    assert Model(config).key("num_experts_per_tok") == 1
    Model(shard)
    for file in shard.glob("*.safetensors"):
        rewrite(file, b'"F16"', b'"I16"')
    with pytest.raises(Refused, match="has type i16"):
        up(Model(shard))
    Model(index)
    rewrite(index / "model.safetensors.index.json", b"00001-of", b"00009-of")
    with pytest.raises(Refused, match="model-00009-of-00003"):
        Model(index)
    still_open = Model(added)
    (added / "adapter_config.json").write_text("{}")
    with pytest.raises(Refused, match="adapter_config.json"):
        up(Model(added))
    np.testing.assert_array_equal(up(still_open), plain.exact[UP[:-1]])


def test_a_shard_is_never_overwritten(plain, tmp_path):
    shard = plain.save(tmp_path / "model") / "model.safetensors"
    assert "is a model" in refusal("run", shard, "--layer", 1, "--input", tmp_path / "x.npy", "--output", shard)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_saved_on_windows(plain, agrees, refused, tmp_path, name):
    file = plain.save(tmp_path / "model", shards=2) / name
    text = json.dumps(json.loads(file.read_text()), indent=2)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    agrees(tmp_path / "model", plain.expected(X))
    file.write_text(text, "utf-16")
    assert f'{name}" is not a JSON object: it is UTF-16 text' in refused(tmp_path / "model")


def test_an_index_may_spell_a_shard_in_several_ways(plain, agrees, tmp_path):
    index = plain.save(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"./model-0', 5))
    agrees(tmp_path / "model", plain.expected(X))


def test_gptq_settings_in_a_file_of_their_own(agrees, tmp_path):
    checkpoint = Checkpoint(gptq(64))
    settings = checkpoint.config.pop("quantization_config")
    del settings["quant_method"]
    (checkpoint.save(tmp_path / "model") / "quantize_config.json").write_text(json.dumps(settings))
    agrees(tmp_path / "model", checkpoint.expected(X))


def test_modelopts_settings_in_a_file_of_their_own(agrees, tmp_path):
    checkpoint = Checkpoint((plain_int8(64)[0], None))
    settings = {"quantization": {"quant_algo": "INT8_PB_WO", "group_size": 64}}
    (checkpoint.save(tmp_path / "model") / "hf_quant_config.json").write_text(json.dumps(settings))
    agrees(tmp_path / "model", checkpoint.expected(X))


def test_a_lone_file_has_tensors_but_no_recipe(plain, compute, refused, tmp_path):
    (plain.save(tmp_path / "model") / "config.json").unlink()
    file = tmp_path / "model/model.safetensors"
    assert row_errors(compute("gemm", file, X, "--tensor", UP + "weight"), X @ plain.exact[UP[:-1]].T).max() < 6e-3
    assert "no config.json" in refused(file)


@pytest.mark.parametrize("name", ["../outside.safetensors", "a/../../outside.safetensors", "absolute", "", 7])
def test_an_index_cannot_leave_its_folder(plain, refused, tmp_path, name):
    (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "outside.safetensors")
    places = dict.fromkeys(plain.tensors, str(tmp_path / "outside.safetensors") if name == "absolute" else name)
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert "not a file inside the model's folder" in refused(tmp_path / "model")


def test_faults_of_shards(plain, refused, tmp_path):
    folder = plain.save(tmp_path / "model", shards=2)
    first, second = sorted(folder.glob("*.safetensors"))
    for content, words in {
        second.read_bytes()[:-1]: "is truncated",
        second.read_bytes()[:100]: "is truncated",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        first.read_bytes(): "which lacks it",
        struct.pack("<Q", 2) + b"{}": "which lacks it",
    }.items():
        second.write_bytes(content)
        assert words in (message := refused(folder))
        assert second.name in message
    second.unlink()
    assert second.name in refused(folder)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"t": entry(shape=[3])}, '"t" is f32 [3], but lies from byte 0 to 8'),
        ({"t": entry(shape=[-2])}, 'shape of tensor "t"'),
        ({"t": entry(shape=[2**32, 2**32, 0])}, "2^48"),
        ({"t": entry(offsets=[8])}, 'data_offsets of tensor "t"'),
        ({"t": entry("X", offsets=[8, 0])}, "from byte 8 to 0"),
        ({"t": entry(), "u": entry(offsets=[4, 12])}, "the one before it ends at 8"),
        ({"t\x1b[2J": 5}, r'"t\x1b[2J" has no dtype'),
        ('{"t": ' + "[" * 100000, "nested more than 32 deep"),
        ({"t": entry(shape=[1] * 9)}, "must be up to 8 whole numbers"),
        ({"t": entry(shape=[[2]])}, 'shape of tensor "t"'),
        ({"t": {"dtype": "F32", "data_offsets": [0, 4]}}, 'shape of tensor "t"'),
        ('{"t": }', "its JSON has an error"),
    ],
    ids=range(12),
)
def test_a_damaged_header(tmp_path, header, words):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(64))
    assert words in refusal("inspect", tmp_path)


def test_text_from_a_folder_cannot_steer_the_terminal(plain, tmp_path):
    evil = "\x1b[2J\n\u009b\u202e"
    plain.config["hidden_act"] = evil
    plain.tensors |= {evil: normal(1), f"model.layers.2.mlp.experts.{evil}": normal(1)}
    folder = plain.save(tmp_path / evil)
    text = moeblas("inspect", folder, "--tensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {evil: evil}}))
    text += refusal("inspect", folder)
    assert text.count(r"\x1b[2J\n\x9b\u202e") == 6
    assert all(line.isprintable() for line in text.split("\n"))
    with pytest.raises(Refused) as error:
        Model(folder)
    assert str(error.value).isprintable()


# ---- Checkpoints that cannot be read rightly


def first_set_to(value):
    def change(tensor):
        tensor.flat[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("dialect", "role", "change", "words"),
    [
        (floats(np.float16), "weight", None, "is missing"),
        (floats(np.float16), "weight", np.transpose, "holds 192 outputs of 320 inputs, where 320 of 192"),
        (floats(np.float16), "weight", np.float32, "must be alike"),
        (floats(np.float16), "weight_scale", lambda _: normal(1), "has no place"),
        (fp8(), "weight", lambda weight: weight.view(float8_e5m2), "has type f8_e5m2"),
        (fp8(), "weight", lambda weight: weight.view(np.int8), "integers of that kind are not supported"),
        (fp8(), "weight_scale_inv", np.transpose, "has shape [2, 3], where [3, 2]"),
        (gptq(32), "qzeros", None, "is missing"),
        (gptq(32), "scales", lambda scales: scales[:3], "has shape [3, 320], where [6, 320]"),
        (gptq(32, act_order=True), "g_idx", None, "is missing"),
        (gptq(32), "g_idx", first_set_to(6), "puts column 0 in group 6"),
        (gptq(32), "g_idx", first_set_to(1), "more than 32 columns in group 1"),
        (gptq(32, symmetric=True), "qzeros", first_set_to(0x77777778), "has the zero point 9"),
        (packed_int4(32), "qweight", lambda _: np.ones((8, 8), np.int32), "does not say how"),
        (awq(32), "pre_quant_scale", lambda _: normal(192), "has no place"),
        (packed_int4(32), "weight_shape", lambda shape: shape // [1, 2], "says 320 by 96"),
        (packed_int4(32), "weight_scale", lambda scales: scales.astype(np.float32) / 3, "finer than the f16"),
        (packed_int4(32, symmetric=False), "weight_zero_point", None, "is missing"),
        (plain_int8(-1, zero_points=True), "weight_zero_point", first_set_to(3), "config.json says that all are"),
        (quark("uint4", 32), "weight_zero_point", None, "is missing"),
        (quark("int8", -1), "input_rotation", lambda _: np.eye(32, dtype=np.int8), "has no place"),
        (mxfp4(), "weight_scale", first_set_to(255), "NaN or negative in row 0, group 0"),
        (nvfp4("modelopt"), "weight_scale", first_set_to(float8_e4m3fn(-1)), "NaN or negative"),
        (nvfp4("modelopt"), "weight_scale_2", None, "is missing"),
    ],
)
def test_a_bad_tensor_is_named(refused, tmp_path, dialect, role, change, words):
    checkpoint = Checkpoint(dialect)
    tensor = checkpoint.tensors.pop(UP + role, None)
    if change:
        checkpoint.tensors[UP + role] = change(tensor)
    message = refused(checkpoint.save(tmp_path / "model"))
    assert f'"{UP}{role}"' in message
    assert words in message


@pytest.mark.parametrize(
    ("dialect", "settings", "words"),
    [
        (gptq(32), {"bits": 5}, "has 5 bits a weight"),
        (gptq(32, symmetric=True), {"bits": 8}, "has shape"),
        (auto_round(gptq(32), "mlx"), {}, 'packing_format is "mlx"'),
        (auto_round(gptq(32), "auto_round"), {"data_type": "mx_fp"}, 'data_type is "mx_fp"'),
        (packed_int4(32, bits=1), {}, "has 1 bits a weight"),
        (quark("int4", 32), quark_settings("fp6_e2m3", "per_group"), 'dtype is "fp6_e2m3"'),
        (quark("int4", 32), quark_settings("fp4", "per_group", scale_format="e5m3"), 'scale_format is "e5m3"'),
        (quark("int8", -1), quark_settings("int8", "per_channel", ch_axis=1), "ch_axis 1"),
        (quark("int4", 32), {"layer_quant_config": {"*": {"weight": {"dtype": "uint4"}}}}, "both int4 and uint4"),
        (quark("int4", 32), {"export": {"pack_method": "zigzag"}}, '"zigzag"'),
        (quark("int4", 32), {"algo_config": [{"name": "quarot"}]}, "rotates"),
        (awq(32), {"bits": 8}, "has 8 bits a weight"),
        (gptq(128), {"dynamic": {"+:.*up.*": {"group_size": 96}}}, "fits groups of both"),
        (gptq(32), {"checkpoint_format": "marlin"}, '"marlin"'),
        (gptq(32), {"quant_method": "hqq"}, '"hqq"'),
        (gptq(32), {"quant_method": None}, "does not say how"),
        (gptq(32), {"quant_method": "awq"}, "has shape"),
        (gptq(32), {"bits": "four"}, "must be a number"),
        (gptq(16), {}, "every 16 weights"),
        (awq(32), {"version": "gemv"}, '"gemv"'),
        (fp8(16, 16), {}, "every 16 columns"),
        (fp8(), {"weight_block_size": [0, 128]}, "0 by 128"),
    ],
)
def test_unsupported_settings(refused, tmp_path, dialect, settings, words):
    checkpoint = Checkpoint(dialect)
    checkpoint.config["quantization_config"] = dialect[1] | settings
    message = refused(checkpoint.save(tmp_path / "model"))
    assert f'"{BLOCK}experts.0.' in message
    assert words in message
    assert "layer 1: cannot run" in moeblas("inspect", tmp_path / "model")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "future_moe"),
        ("num_experts", 4),
        ("num_experts_per_tok", None),
        ("num_experts_per_tok", 4),
        ("num_experts_per_tok", 1.5),
        ("num_experts_per_tok", "2"),
        ("hidden_size", 256),
        ("moe_intermediate_size", 256),
        ("hidden_act", "mish"),
        ("hidden_act", None),
    ],
)
def test_a_bad_key_is_named(plain, refused, tmp_path, key, value):
    plain.config[key] = value
    assert (value if key == "model_type" else key) in refused(plain.save(tmp_path / "model"))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0, None])
def test_a_bad_routing_scale(plain, refused, tmp_path, value):
    plain.config |= {"model_type": "deepseek_v2", "n_shared_experts": 0, "routed_scaling_factor": value}
    assert "routed_scaling_factor is" in refused(plain.save(tmp_path / "model")).replace('" must be', " is")


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("hadamard_packing.json", None, "hadamard_packing.json"),
        ("adapter_config.json", None, "adapter_config.json"),
        (None, {"transform_config": {"config_groups": {"v": {"type": "random-matrix"}}}}, "transform_config"),
        (None, {"quant_method": "fp_quant", "hadamard_group_size": 32}, "hadamard_group_size"),
        (None, {"quant_method": "gptq", "rotation": "random"}, "rotation"),
        (None, {"quant_method": "auto-round", "spinquant_config": {"r1": True}}, "spinquant_config"),
    ],
)
def test_an_announced_transform_is_never_ignored(plain, refused, tmp_path, file, settings, words):
    plain.config["quantization_config"] = settings
    folder = plain.save(tmp_path / "model")
    if file:
        (folder / file).write_text("{}")
    assert words in refused(folder)
    assert words in moeblas("inspect", folder)
    with pytest.raises(Refused, match=words):
        Model(folder).values(UP + "weight", (320, 192))


def test_transforms_that_are_off(plain, agrees, tmp_path):
    plain.config["quantization_config"] = {"transform_config": {}, "rotation": None, "use_hadamard": False}
    agrees(plain.save(tmp_path / "model"), plain.expected(X))
