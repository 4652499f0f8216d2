"""Folders that transformers and each dialect's own package write, against those packages' own results.

They are large, so `make deps` leaves them out, and these tests are skipped without them."""

import importlib.util
import json
import sys

import numpy as np
import pytest

from library import Model
from model_types import ARCHITECTURES, HEADS, SMALL, block_result
from support import moeblas, refusal, row_errors

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file


def build(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | HEADS | ARCHITECTURES[model_type] | changes)
    model = (
        transformers.Step3p7TextModel(config) if model_type == "step3p5" else transformers.AutoModel.from_config(config)
    )
    model = model.float().eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.1 if tensor.ndim > 1 else 0.3)
    return model


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_under_both_of_its_namings(run, tmp_path, model_type):
    model = build(model_type)
    x, expected = block_result(model.layers[1], torch.randn(16, 128))
    for original in True, False:
        model.save_pretrained(tmp_path / str(original), save_original_format=original, max_shard_size="1MB")
        assert row_errors(run(tmp_path / str(original), x, "--activations", "f32"), expected).max() < 2e-5


@pytest.mark.parametrize(
    ("model_type", "changes", "layer"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}, 1),
        ("deepseek_v4", {}, 0),
    ],
)
def test_a_router_that_ours_cannot_follow(run, tmp_path, model_type, changes, layer):
    model = build(model_type, **changes)
    model.save_pretrained(tmp_path / "model")
    x, block = torch.randn(16, 128), model.layers[layer].mlp
    arguments = (x[None], torch.arange(16)) if model_type == "deepseek_v4" else (x[None],)
    _, weights, ids = block.gate(*arguments)
    y = run(
        tmp_path / "model",
        x.numpy(),
        "--ids",
        ids.numpy(),
        "--weights",
        weights.numpy(),
        "--activations",
        "f32",
        layer=layer,
    )
    assert row_errors(y, block(*arguments)[0].numpy()).max() < 2e-5
    assert "--ids" in refusal(
        "run", tmp_path / "model", "--layer", layer, "--input", "x.npy", "--output", tmp_path / "y.npy"
    )
    assert "checks passed" in moeblas("check", tmp_path / "model", "--layer", layer, "--activations", "f32")


@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"],
)
def test_compressed_tensors(tmp_path, preset):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"linear": torch.nn.Linear(384, 256, bias=False)}).requires_grad_(False)
    apply_quantization_config(model, package.QuantizationConfig(config_groups={preset: ["Linear"]}))
    linear, args = model.linear, model.linear.quantization_scheme.weights
    rows, columns = (1, 1, *linear.weight_scale.shape)[-2:]
    groups = linear.weight.reshape(rows, 256 // rows, columns, -1)
    whole = generate_gparam(groups.min(), groups.max()) if hasattr(linear, "weight_global_scale") else None
    scales, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, whole)
    if preset in ("W8A16", "W8A8", "W4A8"):  # as a bf16 model has them; finer ones are refused
        scales = scales.bfloat16()
    for name, value in {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": whole}.items():
        if hasattr(linear, name):
            getattr(linear, name).data.copy_(value.reshape(getattr(linear, name).shape))
    expected = fake_quantize(
        linear.weight, linear.weight_scale, getattr(linear, "weight_zero_point", None), args, global_scale=whole
    )

    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (tmp_path / "config.json").write_text(json.dumps({}))
    compressor.update_config(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert model.state_dict().get("linear.weight", torch.zeros(1, dtype=torch.uint8)).element_size() == 1
    np.testing.assert_allclose(Model(tmp_path).values("linear.weight", (256, 384)), expected.numpy(), rtol=3e-7)


def import_alone(name, monkeypatch):
    """Without its package's __init__, which needs a transformers of years ago."""
    package = name.split(".")[0]
    spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def read_back(folder, tensors, quantization):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file({f"linear.{role}": tensor.contiguous() for role, tensor in tensors.items()}, folder / "model.safetensors")
    return Model(folder).values("linear.weight", (256, 384))


def on_a_grid(groups, bits=4):
    """A layer whose weights are quantized already, with its scales and zero points as [N][groups]."""
    torch.manual_seed(0)
    scales, zeros = torch.randint(64, 128, (256, 3)) / 4096, torch.randint(1, 2**bits, (256, 3))
    if bits == 8:
        zeros.fill_(128)
    linear = torch.nn.Linear(384, 256, bias=False).requires_grad_(False)
    linear.weight.copy_(scales[:, groups] * (torch.randint(2**bits, (256, 384)) - zeros[:, groups]))
    return linear, scales, zeros


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(tmp_path, monkeypatch, act_order, bits):
    packed = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch).QuantLinear(
        bits, 128, 384, 256, False
    )
    groups = ((torch.randperm if act_order else torch.arange)(384) // 128).int()
    linear, scales, zeros = on_a_grid(groups, bits)
    packed.pack(linear, scales, zeros.float(), groups)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 128, "sym": bits == 8, "desc_act": act_order}
    np.testing.assert_array_equal(read_back(tmp_path, packed.state_dict(), settings), linear.weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("packing", "module"), [("auto_round:auto_gptq", "_zp"), ("auto_round", "")])
def test_auto_round(tmp_path, packing, module, bits):
    packer = pytest.importorskip(f"auto_round_extension.torch.qlinear_torch{module}").QuantLinear
    packed = packer(bits, 128, 384, 256, False)
    packed.device = "cpu"  # as its exporter sets it
    linear, scales, zeros = on_a_grid(torch.arange(384) // 128, bits)
    packed.pack(linear, scales, zeros, device="cpu")
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": True}
    settings["extra_config"] = {"linear": {"bits": bits, "group_size": 128, "sym": False}, "head": {"bits": 16}}
    np.testing.assert_array_equal(read_back(tmp_path, packed.state_dict(), settings), linear.weight)


def test_autoawq(tmp_path, monkeypatch):
    packer = import_alone("awq.modules.linear.gemm", monkeypatch).WQLinear_GEMM
    linear, scales, zeros = on_a_grid(torch.arange(384) // 128)
    packed = packer.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    np.testing.assert_array_equal(read_back(tmp_path, packed.state_dict(), settings), linear.weight)


def test_modelopt(tmp_path):
    quantizer = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    torch.manual_seed(0)
    packed, scales, whole = quantizer.quantize(torch.randn(256, 384), 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    values = read_back(tmp_path, tensors, {"quant_method": "modelopt"})
    np.testing.assert_allclose(
        values, packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16}), rtol=3e-7
    )
