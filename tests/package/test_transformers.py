"""Whole models, by their logits against transformers' own on the dequantized weights, and against llama.cpp's."""

import json
import os
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import moeblas
from blocks import error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import gguf  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from llama_models import write_model  # noqa: E402
from moeblas.torch import Embedding, Linear, MoELayer  # noqa: E402
from moeblas.transformers import from_pretrained  # noqa: E402
from support import LLAMA, Contents  # noqa: E402

SIZES = dict(vocab_size=300, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, num_local_experts=8, num_experts_per_tok=2, initializer_range=0.1)
SIZES |= dict(bos_token_id=1, eos_token_id=None, pad_token_id=0)
MODELS = {
    "qwen3_moe": dict(moe_intermediate_size=128, norm_topk_prob=True),
    "mixtral": {},
    "gpt_oss": dict(head_dim=32),
    "deepseek_v3": dict(moe_intermediate_size=128, first_k_dense_replace=1, n_group=2, topk_group=1)
    | dict(num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16),
    "olmoe": {},
    "granitemoe": dict(tie_word_embeddings=True, residual_multiplier=0.5, attention_multiplier=0.1),
}
ARCHITECTURES = ["qwen3moe", "llama", "gpt-oss", "deepseek2", "olmoe", "granitemoe"]
TOKENS = torch.arange(3, 43).view(2, 20)
DENSE = (torch.nn.Linear, torch.nn.Embedding)


def dense_types(model):
    return {name: module.type for name, module in model.named_modules() if isinstance(module, Linear | Embedding)}


def random_model(model_type, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS[model_type] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
        tensor.copy_(tensor.bfloat16())
    return model.requires_grad_(False)


def save_as_bfloat16(model, folder):
    model.save_pretrained(folder, state_dict={name: t.bfloat16() for name, t in model.state_dict().items()})


def expert_matrices(model):
    """Views of them, as (experts, outputs, inputs)."""
    for module in model.modules():
        if hasattr(module, "has_gate"):
            yield from (
                stack.mT if module.is_transposed else stack for stack in (module.gate_up_proj, module.down_proj)
            )


def check(model, stock, bar=1e-4):
    assert not any(hasattr(module, "has_gate") for module in model.modules())
    tokens = TOKENS.to(model.device)
    for gradients in True, False:  # which decides whose router runs
        with torch.set_grad_enabled(gradients):
            assert error(model(tokens).logits, stock(TOKENS).logits) < bar
    options = dict(max_new_tokens=4, do_sample=False)
    assert model.generate(tokens, **options).tolist() == stock.generate(TOKENS, **options).tolist()


@pytest.mark.parametrize("model_type", MODELS)
def test_quantizing_as_it_loads(device, model_type, tmp_path):
    stock = random_model(model_type)
    save_as_bfloat16(stock, tmp_path)
    for stack in expert_matrices(stock):
        stack.copy_(moeblas.dequantize(moeblas.quantize(stack.contiguous(), "q4_0")))
    options = dict(type="q4_0", dtype=torch.float32, precision="f32")
    check(from_pretrained(tmp_path, device, dense_type="float", **options), stock)
    dense = {name: module for name, module in stock.named_modules() if type(module) in DENSE}
    for weight in {module.weight for module in dense.values()}:
        weight.copy_(moeblas.dequantize(moeblas.quantize(weight, "q8_0")))
    check(model := from_pretrained(tmp_path, device, **options), stock)
    assert dense_types(model) == dict.fromkeys(dense, "q8_0")


def test_names_of_types_and_dtypes(tmp_path):
    random_model("olmoe").bfloat16().save_pretrained(tmp_path)
    for dtype, expected in ((None, torch.float32), ("auto", torch.bfloat16), ("float16", torch.float16)):
        model = from_pretrained(tmp_path, type="Q8_0", dtype=dtype)
        assert model(TOKENS).logits.dtype == expected
        assert "model.layers.0.mlp.experts.experts.up.q8_0" in model.state_dict()
    with pytest.raises(ValueError, match="dtype must be auto, float32, float16 or bfloat16, but is 'fp16'"):
        from_pretrained(tmp_path, dtype="fp16")


def to_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    blocks = [-(-length // 128) for length in weight.shape]
    return {"weight": codes, "weight_scale_inv": scale.expand(blocks).clone()}, codes.float() * scale


def to_gptq(weight):
    """With act-order, and groups of 32."""
    rows, columns = weight.shape
    scales = (weight.abs().max() / 7 * (1 + torch.rand(columns // 32, rows))).half()
    groups = torch.randperm(columns, dtype=torch.int32) // 32
    steps = scales.float()[groups]
    codes = (weight.T / steps).round().int() + 8
    words = (codes.view(-1, 8, rows) << 4 * torch.arange(8, dtype=torch.int32)[:, None]).sum(1, dtype=torch.int32)
    zeros = torch.full((columns // 32, rows // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": groups}, ((codes - 8) * steps).T


DIALECTS = {
    "fp8": (to_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "gptq": (to_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": True}),
}


def rewrite(folder, convert, quantization):
    """Quantizes a checkpoint, and returns the same model in floats."""
    floats, quantized = load_file(folder / "model.safetensors"), {}
    for name, tensor in floats.items():
        parts, floats[name] = convert(name, tensor) or ({name: tensor}, tensor)
        quantized |= parts
    save_file({name: tensor.contiguous() for name, tensor in floats.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", use_kernels=False)
    (folder / "model.safetensors").unlink()
    save_file({name: tensor.contiguous() for name, tensor in quantized.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return stock


@pytest.mark.parametrize(
    "model_type, dialect", [("qwen3_moe", "gptq"), ("mixtral", "gptq"), ("deepseek_v3", "fp8"), ("olmoe", "fp8")]
)
def test_quantized_checkpoints(model_type, dialect, tmp_path):
    quantize, quantization = DIALECTS[dialect]

    def convert(name, tensor):
        if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            parts, values = quantize(tensor)
            return {name.removesuffix("weight") + role: part for role, part in parts.items()}, values

    random_model(model_type).save_pretrained(tmp_path)
    stock = rewrite(tmp_path, convert, quantization)
    check(model := from_pretrained(tmp_path, precision="f32"), stock)
    assert [*dense_types(model)] == [name for name, _ in stock.named_modules() if name.endswith("_proj")]
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(from_pretrained(tmp_path / "saved")(TOKENS).logits, model(TOKENS).logits)
    floats = from_pretrained(tmp_path / "saved", dense_type="float")
    check(floats, stock)
    assert not dense_types(floats)


def test_gpt_oss_in_mxfp4(tmp_path):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def convert(name, tensor):
        if name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, (*tensor.mT.shape[:2], tensor.shape[1] // 32, 32), dtype=torch.uint8)
            scales = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
            parts = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
            return parts, (values[codes.long()] * 2 ** (scales[..., None] - 127.0)).flatten(2).mT

    random_model("gpt_oss").save_pretrained(tmp_path)
    stock = rewrite(tmp_path, convert, {"quant_method": "mxfp4"})
    check(from_pretrained(tmp_path, precision="f32"), stock)


def gguf_model(make_model, architecture):
    sizes = {"dense": 1, "groups": 2, "groups_used": 1} if architecture == "deepseek2" else {}
    return make_model(architecture, "mxfp4" if architecture == "gpt-oss" else "q4_0", **sizes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gguf(make_model, architecture):
    path = gguf_model(make_model, architecture)
    model, contents = from_pretrained(path, precision="f32"), Contents(path)
    stock = transformers.AutoModelForCausalLM.from_config(model.config, experts_implementation="eager").eval()
    stock.load_state_dict(from_pretrained(path, dense_type="float").state_dict(), strict=False)
    modules = [module for module in stock.requires_grad_(False).modules() if hasattr(module, "has_gate")]
    for layer, module in zip(moeblas.Model(path).moe_layers, modules, strict=True):
        for kind, suffix in (("weight", ""), ("bias", "_bias"))[: 1 + module.has_bias]:
            gate, up, down = (
                torch.tensor(contents.values(f"blk.{layer}.ffn_{part}_exps.{kind}")) for part in ("gate", "up", "down")
            )
            both = torch.stack((gate, up), 1 if module.is_concatenated else 2).flatten(1, 2)
            for name, values in (("gate_up_proj", both), ("down_proj", down)):
                getattr(module, name + suffix).copy_(values.mT if module.is_transposed and not suffix else values)
    check(model, stock)


@pytest.mark.parametrize("architecture", ["llama", "granitemoe", "deepseek2"])
def test_a_gguf_files_dense_weights_stay_as_stored(make_model, architecture, tmp_path):
    def edit(contents):
        for name in contents.tensors:
            if re.search(r"(attn_(q|k|v|q_a|q_b|output)|token_embd|^output)\.weight", name):
                kind = gguf.GGMLQuantizationType["Q5_1" if "attn_v" in name else "Q4_0"]
                contents.tensors[name] = (gguf.quantize(contents.values(name).astype("f"), kind), kind)

    path = change(gguf_model(make_model, architecture), edit, tmp_path / "m.gguf")
    model, floats = (from_pretrained(path, precision="f32", dense_type=type) for type in (None, "float"))
    assert error(model(TOKENS).logits, floats(TOKENS).logits) < 1e-4
    types = dense_types(model)
    assert types["lm_head"] == types["model.embed_tokens"] == types["model.layers.1.self_attn.o_proj"] == "q4_0"
    assert types.get("model.layers.1.self_attn.v_proj") == (None if architecture == "deepseek2" else "q5_1")


def with_yarn(contents):
    contents.set_key("rope.freq_base", 5000.0)
    contents.set_key("rope.scaling.type", "yarn")
    contents.set_key("rope.scaling.factor", 8.0)
    contents.set_key("rope.scaling.original_context_length", 512)


def as_published_deepseek(contents):
    """YaRN, and latent attention with keys and values apart."""
    with_yarn(contents)
    contents.set_key("rope.scaling.yarn_log_multiplier", 0.1)
    lengths = {"key_length": 288, "value_length": 256, "key_length_mla": 64, "value_length_mla": 64, "head_count_kv": 1}
    for key, value in lengths.items():
        contents.set_key(f"attention.{key}", value)
    for name in [name for name in contents.tensors if "attn_kv_b" in name]:
        keys, values = np.split(contents.values(name).astype(np.float32).reshape(4, 96, 256), [32], 1)
        del contents.tensors[name]
        contents.set_tensor(name.replace("kv_b", "k_b"), keys.swapaxes(1, 2).copy())
        contents.set_tensor(name.replace("kv_b", "v_b"), values.copy())


def add_chat_template(contents):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    contents.keys["tokenizer.chat_template"] = (template, gguf.GGUFValueType.STRING)
    contents.keys["tokenizer.ggml.tokens"][0][-1] = "\u2581"  # a space
    for name, token in ("eos", 2), ("eot", 7):
        contents.keys[f"tokenizer.ggml.{name}_token_id"] = (token, gguf.GGUFValueType.UINT32)


def change(path, edit, to):
    contents = Contents(path)
    for name, (value, kind) in contents.keys.items():
        contents.keys[name] = (np.asarray(value).tolist() if kind == gguf.GGUFValueType.ARRAY else value, kind)
    edit(contents)
    return contents.save(to)


@pytest.mark.parametrize(
    "architecture, edit",
    [(name, None) for name in ARCHITECTURES] + [("qwen3moe", with_yarn), ("deepseek2", as_published_deepseek)],
)
def test_gguf_means_the_same_to_llama_cpp(make_model, architecture, edit, tmp_path):
    """Only another reader can vouch for the configuration and the other weights."""
    if not LLAMA.exists():
        (pytest.fail if os.environ.get("MOEBLAS_REQUIRE_LLAMA") else pytest.skip)("llama.cpp is not installed")
    path = make_model(architecture, "f32", **({"dense": 1} if architecture == "deepseek2" else {}))
    path = change(path, edit, tmp_path / "changed.gguf") if edit else path
    command = [LLAMA / "llama-debug", "-m", path, "-p", "A prompt of some thirty bytes.", "--save-logits", "-t", "1"]
    subprocess.run([*command, "--logits-output-dir", tmp_path], check=True, capture_output=True, timeout=120)
    tokens = np.fromfile(next(tmp_path.glob("*-tokens.bin")), np.int32)
    expected = np.fromfile(tmp_path / f"llamacpp-{path.stem}.bin", np.float32)
    logits = from_pretrained(path, precision="f32")(torch.tensor(tokens)[None].long()).logits
    assert error(logits[0, -1], expected) < 5e-3  # llama.cpp rounds activations, keys and values to f16


def test_gguf_files_that_are_another_model(make_model, tmp_path):
    with pytest.raises(ValueError, match="one of the architectures afmoe, .* is 'bailingmoe2'"):
        from_pretrained(write_model(tmp_path / "ling.gguf", "bailingmoe2"))
    path = change(
        make_model(), lambda file: file.set_tensor("rope_freqs.weight", np.ones(32, "f")), tmp_path / "m.gguf"
    )
    with pytest.raises(ValueError, match="no place for the file's tensor 'rope_freqs.weight'"):
        from_pretrained(path)


@pytest.mark.parametrize(
    "architecture, key, value",
    [
        ("llama", "rope.dimension_count", 32),
        ("llama", "expert_group_count", 2),
        ("qwen3moe", "rope.scaling.attn_factor", 1.5),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("granitemoe", "rope.scaling.finetuned", 0),
    ],
)
def test_gguf_keys_that_transformers_cannot_follow(make_model, tmp_path, architecture, key, value):
    def edit(contents):
        contents.set_key("expert_group_used_count", 1)
        contents.set_key(key, value)

    with pytest.raises(ValueError, match=f"{architecture}.{key} is {value}"):
        from_pretrained(change(make_model(architecture), edit, tmp_path / "m.gguf"))


def test_only_a_real_drafting_layer_of_a_gguf_file_is_left_out(make_model, tmp_path):
    path = change(make_model(), lambda file: file.set_key("nextn_predict_layers", 1), tmp_path / "a.gguf")
    with pytest.raises(ValueError, match=r"1 layers, but it has the tensor 'blk\.1\."):
        from_pretrained(path)
    extra = np.ones((256, 512), "f")
    path = change(path, lambda file: file.set_tensor("blk.1.nextn.eh_proj.weight", extra), tmp_path / "b.gguf")
    assert len(from_pretrained(path).model.layers) == 1


def test_a_scale_on_attention_in_a_gguf_file(make_model, tmp_path):
    def edit(contents):
        contents.set_tensor("blk.0.attn_v.weight", 4 * contents.values("blk.0.attn_v.weight").astype("f"))
        contents.set_tensor("blk.0.attn_v.scale", np.float32([0.25]))

    scaled = from_pretrained(change(make_model(), edit, tmp_path / "m.gguf"))
    assert torch.equal(scaled(TOKENS).logits, from_pretrained(make_model())(TOKENS).logits)


def saved(folder, model_type, edit):
    """A small model, after `edit(tensors, config)`."""
    random_model(model_type).save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    edit(tensors, config)
    (folder / "model.safetensors").unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


EMBEDDING, QUERIES = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors, _: tensors.update({"lm_head.weight": tensors[EMBEDDING].flip(0)}),
        lambda tensors, _: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}),
        lambda tensors, _: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}),
        lambda tensors, _: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(2, 2)}),
        lambda tensors, _: tensors.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}),
    ],
    ids=["own head", "equal head", "only a head", "drafting layer", "scale of a cache"],
)
def test_a_folder_means_what_it_means_to_transformers(tmp_path, edit):
    model = from_pretrained(saved(tmp_path, "granitemoe", edit), precision="f32")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    check(model, stock)
    ours, theirs = (each.lm_head.weight is each.model.embed_tokens.weight for each in (model, stock))
    assert ours == theirs


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda tensors, _: tensors.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda tensors, _: tensors.update({QUERIES + "bias": torch.ones(128)}), f"no place .*{QUERIES}bias"),
        (lambda tensors, _: tensors.update({QUERIES + "weight_scale": torch.ones(1)}), "no place .*weight_scale"),
        (lambda tensors, _: tensors.update({EMBEDDING: tensors[EMBEDDING].T}), r"the file's has \(128, 300\)"),
        (lambda _, config: config.update(num_hidden_layers=1), r"1 layers, but it has the tensor 'model\.layers\.1\."),
        (lambda _, config: config.update(mlp_only_layers=[1]), r"model\.layers\.1\.mlp\."),
    ],
    ids=["missing", "bias", "scale", "transposed", "last layer", "dense layer"],
)
def test_no_tensor_is_made_up_or_dropped(tmp_path, edit, words):
    with pytest.raises(ValueError, match=words):
        from_pretrained(saved(tmp_path, "qwen3_moe", edit))


def test_a_model_can_be_pickled_and_is_freed_at_once(make_model):
    model = from_pretrained(make_model())
    assert torch.equal(pickle.loads(pickle.dumps(model))(TOKENS).logits, model(TOKENS).logits)
    model.load_state_dict(model.state_dict())
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_training_in_bfloat16(device, make_model):
    model, tokens = from_pretrained(make_model(), device, dtype=torch.bfloat16).train(), TOKENS.to(device)
    model(tokens, labels=tokens, output_router_logits=True).loss.backward()
    block = model.model.layers[0].mlp
    assert isinstance(block.experts, MoELayer)
    assert block.gate.weight.grad.abs().sum() > 0


MEASURE = """
import sys, re, moeblas.transformers
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
moeblas.transformers.from_pretrained(sys.argv[1], type="q4_0")
start = megabytes("VmRSS")
model = moeblas.transformers.from_pretrained(sys.argv[2], type="q4_0")
print(megabytes("VmHWM") - start)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it needs /proc")
def test_the_float_experts_are_never_all_in_memory(tmp_path):
    model = random_model("granitemoe", num_hidden_layers=12, intermediate_size=2048)
    save_as_bfloat16(random_model("granitemoe"), tmp_path / "small")
    save_as_bfloat16(model, tmp_path / "large")
    expert_values = sum(stack.numel() for stack in expert_matrices(model))
    final = expert_values * 18 / 32 + (model.num_parameters() - expert_values) * 34 / 32
    command = [sys.executable, "-c", MEASURE, tmp_path / "small", tmp_path / "large"]
    peak = float(subprocess.run(command, check=True, capture_output=True, timeout=300).stdout) * 2**20
    assert final / 2 < peak < 1.25 * final + expert_values * 2 / 12


def test_the_routers_ids_reach_cuda_as_int32(tmp_path):
    """So that they need no clamp. Fake tensors stand in for a card."""
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.moeblas.moe.default:
                seen.append(args[1].dtype)
            return operator(*args, **kwargs or {})

    save_as_bfloat16(random_model("mixtral"), tmp_path)
    experts, seen = from_pretrained(tmp_path).model.layers[0].mlp.experts, []
    users_own = MoELayer(experts.packed.recipe())
    with FakeTensorMode(), Watch():
        for layer in experts, users_own:
            layer(torch.empty(1, 128, device="cuda"), torch.empty(1, 2, dtype=torch.int64, device="cuda"))
    assert seen == [torch.int32, torch.int64]
