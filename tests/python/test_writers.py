"""Folders that transformers and each dialect's own package write, against those packages' own results.

`make test` installs transformers and compressed-tensors. The others are large, so their tests may be skipped."""

import copy
import importlib.util
import json
import sys

import numpy as np
import pytest

from library import Model, dequantize
from model_types import ARCHITECTURES, HEADS, SMALL, block_result, language_model
from support import moeblas, row_errors

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file


def build(model_type, **changes):
    torch.manual_seed(0)
    model = language_model(transformers, model_type, SMALL | HEADS | ARCHITECTURES[model_type] | changes)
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


def test_a_layer_that_looks_its_experts_up(run, tmp_path):
    model = build("deepseek_v4")
    block, x, tokens = model.layers[0].mlp, torch.randn(16, 128), torch.arange(16) * 3
    block.gate.tid2eid.random_(8)
    model.save_pretrained(tmp_path / "model")
    expected = block(x[None], tokens)[0].numpy()
    _, weights, ids = block.gate(x[None], tokens)
    for routing in ("--token-ids", tokens.numpy()), ("--ids", ids.numpy(), "--weights", weights.numpy()):
        y = run(tmp_path / "model", x.numpy(), *routing, "--activations", "f32", layer=0)
        assert row_errors(y, expected).max() < 2e-5
    assert "checks passed" in moeblas("check", tmp_path / "model", "--layer", 0, "--activations", "f32")


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *((f"W{bits}A16", {"symmetric": symmetric}) for bits in range(2, 9) for symmetric in (True, False)),
        *((name, {}) for name in ("W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4A16", "MXFP4A16")),
        ("W8A8", {"symmetric": False}),
        ("W8A8", {"strategy": "tensor"}),
        ("FP8_BLOCK", {"block_structure": [64, 64]}),
        ("FP8", {"strategy": "group", "group_size": 64}),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, preset, changes):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import (
        QuantizationArgs,
        apply_quantization_config,
        fake_quantize,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"linear": torch.nn.Linear(384, 256, bias=False)}).requires_grad_(False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump(exclude_none=True) | changes)
    apply_quantization_config(model, package.QuantizationConfig(config_groups={"group": scheme}))
    linear, args = model.linear, model.linear.quantization_scheme.weights
    rows, columns = (1, 1, *linear.weight_scale.shape)[-2:]
    groups = linear.weight.reshape(rows, 256 // rows, columns, -1)
    whole = generate_gparam(groups.min(), groups.max()) if hasattr(linear, "weight_global_scale") else None
    scales, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, whole)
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
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 128, "sym": False, "desc_act": act_order}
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


def causal_model(model_type):
    torch.manual_seed(0)
    width = {"moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size": 256}
    sizes = SMALL | HEADS | ARCHITECTURES[model_type] | width | {"num_hidden_layers": 1, "head_dim": 64}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    model.config.architectures = [type(model).__name__]
    return model.eval().requires_grad_(False)


def expert_matrices(folder):
    """Gate, up and down of layer 0, as the library would multiply by them."""
    model = Model(folder)
    experts = model.load(0).experts[0]
    for name in "gate", "up", "down":
        values, scales = dequantize(getattr(experts, name)[0]), getattr(experts, f"{name}_scales")
        yield values * np.float32(scales[: len(values)])[:, None, None] if scales else values


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [
        *(("qwen3_moe", name) for name in ("FP8_DEFAULT", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "INT8_WEIGHT_ONLY")),
        *(("qwen3_moe", name) for name in ("MXFP8_DEFAULT", "MXFP4_DEFAULT", "NVFP4_DEFAULT")),
        *(("llama4_text", name) for name in ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT")),
        *(("gpt_oss", name) for name in ("FP8_DEFAULT", "NVFP4_DEFAULT")),
    ],
)
def test_modelopt(tmp_path, model_type, recipe):
    """It has no reader of its exports on the CPU. So the weights are ones that its types hold exactly."""
    package = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = causal_model(model_type)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    # Nearly surely, every block has the largest level.
    levels = (
        [-127, -5, 0, 64, 127] if "INT8" in recipe else [-6, -1.5, 0.5, 4, 6] if "FP4" in recipe else [-448, 3, 448]
    )
    levels = torch.tensor(levels + [levels[0], levels[-1]] * 3) * 2.0**-12
    for stack in experts.gate_up_proj, experts.down_proj:
        stack.copy_(levels[torch.randint(len(levels), stack.shape)])
    both, down = (
        s.clone() if model_type == "qwen3_moe" else s.mT.clone() for s in (experts.gate_up_proj, experts.down_proj)
    )
    halves = (both[:, ::2], both[:, 1::2]) if model_type == "gpt_oss" else both.chunk(2, 1)
    package.quantize(model, copy.deepcopy(getattr(package, f"{recipe}_CFG")), lambda m: m(torch.randint(64, (2, 32))))
    export_hf_checkpoint(model, export_dir=tmp_path)
    for values, expected in zip(expert_matrices(tmp_path), (*halves, down), strict=True):
        np.testing.assert_allclose(values, expected, rtol=3e-7)


def test_modelopts_nvfp4_scales(tmp_path):
    quantizer = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    torch.manual_seed(0)
    packed, scales, whole = quantizer.quantize(torch.randn(256, 384), 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    values = read_back(tmp_path, tensors, {"quant_method": "modelopt"})
    np.testing.assert_allclose(
        values, packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16}), rtol=3e-7
    )


@pytest.mark.parametrize(
    "scheme",
    [
        "int4_wo_32",
        "uint4_wo_128",
        "int4_wo_per_channel",
        "uint4_wo_per_channel",
        "int8",
        "fp8",
        "ptpc_fp8",
        "mxfp4",
        "nvfp4",
    ],
)
def test_quark(tmp_path, scheme):
    package = pytest.importorskip("quark.torch")
    torch.manual_seed(0)
    sizes = SMALL | HEADS | {"num_hidden_layers": 1, "head_dim": 64, "intermediate_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()
    quantizer = package.ModelQuantizer(package.LLMTemplate.get("llama").get_config(scheme))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(torch.randint(64, (2, 8)))))
    linear = model.model.layers[0].mlp.up_proj
    # Freezing has rounded the weights already, unless there are two stages.
    expected = (linear.get_quant_weight(linear.weight) if scheme == "nvfp4" else linear.weight).detach().clone()
    package.export_safetensors(model, tmp_path)
    values = Model(tmp_path).values("model.layers.0.mlp.up_proj.weight", (256, 128))
    # Quark rounds its weights to the model's type.
    torch.testing.assert_close(torch.from_numpy(values).bfloat16(), expected, rtol=0, atol=0)
