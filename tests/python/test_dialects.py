"""Each dialect of safetensors checkpoints, against its definition in NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e8m0fnu

from checkpoints import (
    BLOCK,
    UP,
    Checkpoint,
    X,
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
from library import Model
from support import moeblas, normal, row_errors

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
