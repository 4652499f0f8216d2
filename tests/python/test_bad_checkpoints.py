"""Checkpoints that cannot be read rightly are refused by name."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2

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
    nvfp4,
    packed_int4,
    plain_int8,
    quark,
    quark_settings,
)
from library import Model, Refused
from support import moeblas, normal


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
