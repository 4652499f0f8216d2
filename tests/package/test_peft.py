"""PEFT on a packed model, against PEFT on transformers' own model with the same weights."""

import copy
import io
import json
import pickle
import re
import runpy
import sys

import numpy as np
import pytest

import moeblas
from blocks import error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import tokenizers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

import test_model_types  # noqa: E402
from moeblas.transformers import from_pretrained  # noqa: E402
from support import ROOT  # noqa: E402
from test_transformers import DIALECTS, TOKENS, expert_matrices, random_model, rewrite  # noqa: E402

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BAR = 1e-4


def lora(**settings):
    defaults = dict(r=4, lora_alpha=2, target_modules=["q_proj"], target_parameters=STACKS, init_lora_weights=False)
    return peft.LoraConfig(**defaults | settings)


def load_stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def load_packed(folder, device="cpu", **options):
    return from_pretrained(folder, device, dtype=torch.float32, precision="f32", **options)


def save_adapter(model, folder):
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def compare(stock, packed, config, folder):
    """Returns both with the same adapter."""
    stock = peft.get_peft_model(stock, config)
    packed = peft.PeftModel.from_pretrained(packed, save_adapter(stock, folder / "theirs"), is_trainable=True)
    assert error(logits(packed.eval()), logits(stock.eval())) < BAR
    found, wanted = gradients(packed), gradients(stock)
    assert found.keys() == wanted.keys() and any("experts" in name for name in found)
    assert max(error(found[name], wanted[name]) for name in found) < 10 * BAR
    save_adapter(packed, folder / "ours")
    ours, theirs = (load_file(folder / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    return stock.eval(), packed.eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen3")
    random_model("qwen3_moe").save_pretrained(path)
    return path


# Concatenated stacks, interleaved and transposed ones with biases, Llama 4's, and experts without a gate.
@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_every_kind_of_stack(device, model_type, tmp_path):
    test_model_types.save_model(model_type, tmp_path)
    config = lora(target_modules=[], target_parameters=[*STACKS, "experts.up_proj"])
    compare(load_stock(tmp_path), load_packed(tmp_path, device), config, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"], target_parameters=None),
        dict(target_modules="all-linear", target_parameters=None),
        dict(target_parameters=["layers.1.mlp.experts.down_proj"], use_rslora=True),
        dict(target_parameters=["experts.gate_up_proj", "gate.weight"], rank_pattern={"gate_up_proj": 3}),
    ],
)
def test_targets(folder, settings, tmp_path):
    compare(load_stock(folder), load_packed(folder), lora(**settings), tmp_path)
    fresh = peft.get_peft_model(load_packed(folder), lora(**settings | dict(init_lora_weights=True)))
    assert error(logits(fresh), logits(load_stock(folder))) < BAR
    saved = load_file(save_adapter(fresh, tmp_path / "fresh") / "adapter_model.safetensors")
    theirs = load_file(tmp_path / "theirs/adapter_model.safetensors")
    assert {name: t.shape for name, t in saved.items()} == {name: t.shape for name, t in theirs.items()}


def test_an_adapter_of_separate_experts(folder, tmp_path):
    """As transformers 4 saved it."""
    projections = ["gate_proj", "up_proj", "down_proj"]
    lora(target_modules=projections, target_parameters=None).save_pretrained(tmp_path)
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}.{factor}.weight": torch.randn(shape) / 8
        for layer, expert in np.ndindex(2, 8)
        for name in projections
        for factor, shape in (("lora_A", (4, 128)), ("lora_B", (128, 4)))
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    found, wanted = (
        logits(peft.PeftModel.from_pretrained(load(folder), tmp_path)) for load in (load_packed, load_stock)
    )
    assert error(found, wanted) < BAR < error(wanted, logits(load_stock(folder))) / 100


def test_transformers_own_methods_and_checkpointing(folder, tmp_path):
    stock = peft.get_peft_model(load_stock(folder), lora())
    model = load_packed(folder)
    model.load_adapter(save_adapter(stock, tmp_path), is_trainable=True)
    assert error(logits(model), logits(stock)) < BAR
    model.activation_checkpointing_enable()
    found, wanted = gradients(model), gradients(stock.base_model.model)
    assert max(error(found[name], wanted[name]) for name in wanted) < 10 * BAR


def test_several_adapters_and_none(folder, tmp_path):
    stock, packed = compare(load_stock(folder), load_packed(folder), lora(), tmp_path)
    stock.add_adapter("other", lora(r=2, lora_alpha=3))
    packed.load_adapter(save_adapter(stock, tmp_path / "both") / "other", "other")
    results = []
    for active in ("default", "other", ["default", "other"]):
        for model in (stock, packed):
            model.base_model.set_adapter(active)
        results.append(logits(stock))
        assert error(logits(packed), results[-1]) < BAR
    with packed.disable_adapter():
        # Asking for the routers' logits runs transformers' routers, as a model with adapters does.
        plain = load_packed(folder).requires_grad_(False)(TOKENS, output_router_logits=True).logits
        assert torch.equal(logits(packed), plain)
    with pytest.raises(ValueError, match="whole batch"):
        copy.deepcopy(packed)(TOKENS, adapter_names=["default", "other"])
    packed.set_adapter("other")
    packed.delete_adapter("default")
    for model in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert error(logits(model), results[1]) < BAR
    assert torch.equal(logits(packed.unload()), logits(load_packed(folder)))


def test_decoding_follows_an_adapters_changes(device, folder, tmp_path):
    models = compare(load_stock(folder), load_packed(folder, device), lora(), tmp_path)

    @torch.no_grad()
    def one_token():
        theirs, ours = (model(TOKENS[:1, :1].to(model.device)).logits for model in models)
        assert error(ours, theirs) < 10 * BAR
        return ours

    before = one_token()
    for model in models:
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=10.0, fused=True).step()
    assert error(stepped := one_token(), before) > 100 * BAR
    for name, parameter in (*models[0].named_parameters(), *models[1].named_parameters()):
        if "experts" in name and "lora_B" in name:
            parameter.data *= -1
    assert error(one_token(), stepped) > 100 * BAR


@pytest.mark.parametrize("split", [False, True])
def test_merging_into_floats(device, folder, split, tmp_path):
    options = dict(on_device=np.arange(16).reshape(2, 8) % 3 == 0) if split else {}
    stock, packed = compare(load_stock(folder), load_packed(folder, device, **options), lora(), tmp_path)
    merged = packed.merge_and_unload()
    assert not any("lora" in name for name in merged.state_dict())
    assert error(logits(merged), logits(stock)) < BAR


@pytest.mark.parametrize(("stored", "merged"), [("q4_0", "q8_0"), ("q8_0", "bf16")])
def test_merging_keeps_a_small_update_and_can_be_undone(folder, stored, merged):
    """The update is about the stored type's rounding error, so rounding to that type would leave little of it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(load_packed(folder, type=stored), lora(target_modules=[], lora_alpha=0.1))
    wrapper = model.base_model.model.model.layers[0].mlp.experts
    experts, update = wrapper.get_base_layer(), wrapper.get_delta_weight("default").detach()
    before = experts.packed.recipe().experts.down
    weights = torch.tensor(moeblas.dequantize(before))
    factor = float(weights.std() * {"q4_0": 0.05, "q8_0": 0.005}[stored] / update.std())
    wrapper.scaling["default"] *= factor
    unmerged = logits(model)

    model.merge_adapter()
    after = experts.packed.recipe().experts.down
    assert after.type == merged
    assert error(torch.tensor(moeblas.dequantize(after)) - weights, factor * update) < 0.4
    model.unmerge_adapter()
    assert np.array_equal(experts.packed.recipe().experts.down.blocks, before.blocks)
    assert torch.equal(logits(model), unmerged)

    wrapper.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        wrapper.merge()
    assert not wrapper.merged and experts.packed.recipe().experts.down.type == stored


def test_quantized_experts(device, folder, tmp_path):
    stock = load_stock(folder).requires_grad_(False)
    packed = load_packed(folder, device, type="q4_0", dense_type="float")
    for stack in expert_matrices(stock):
        stack.copy_(moeblas.dequantize(moeblas.quantize(stack.contiguous(), "q4_0")))
    compare(stock, packed, lora(), tmp_path)


def test_the_placeholders_are_no_parameters_of_the_model(folder):
    model = load_packed(folder)
    assert not any(".experts." in name for name, _ in model.named_parameters())
    assert not any(name.endswith("_proj") for name in model.state_dict())


def test_act_order_is_refused(tmp_path):
    to_gptq, quantization = DIALECTS["gptq"]

    def convert(name, tensor):
        if ".experts." in name:
            parts, values = to_gptq(tensor)
            return {name.removesuffix("weight") + role: part for role, part in parts.items()}, values

    random_model("qwen3_moe").save_pretrained(tmp_path)
    rewrite(tmp_path, convert, quantization)
    model = load_packed(tmp_path)
    with pytest.raises(NotImplementedError, match="act-order"):
        peft.get_peft_model(model, lora())
    assert not any("lora" in name for name in model.state_dict())


def test_the_example_learns_saves_and_chats(device, tmp_path, monkeypatch, capsys):
    random_model("granitemoe", eos_token_id=2, tie_word_embeddings=False).save_pretrained(tmp_path)
    words = ["pad", "user", "end", "assistant", "ping", "pong", "again", *(f"word{index}" for index in range(293))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "pad"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = (
        "{% for m in messages %}{{m.role}} {{m.content}} end {% endfor %}{{'assistant' if add_generation_prompt}}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, eos_token="end", chat_template=template
    ).save_pretrained(tmp_path)
    chat = json.dumps({"messages": [dict(role="user", content="ping"), dict(role="assistant", content="pong again")]})

    def run(data):
        (tmp_path / "chats.jsonl").write_bytes(data.encode("utf-8-sig"))
        options = dict(
            model=tmp_path,
            type="q4_0",
            device=device,
            data=tmp_path / "chats.jsonl",
            output=tmp_path / "lora",
            steps=20,
        )
        monkeypatch.setattr(
            sys, "argv", ["", "--learning-rate=1e-3", *(f"--{name}={value}" for name, value in options.items())]
        )
        monkeypatch.setattr(sys, "stdin", io.StringIO("ping\n"))
        runpy.run_path(ROOT / "examples/train_lora.py", run_name="__main__")
        return capsys.readouterr().out

    output = run(f"{chat}\r\n\r\n")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 4
    assert "before: pong again" not in output and "after: pong again\n" in output and output.endswith("\npong again\n")
    stock = peft.PeftModel.from_pretrained(load_stock(tmp_path), tmp_path / "lora")
    assert stock(torch.tensor([[1, 4, 2, 3]])).logits[0, -1].argmax() == words.index("pong")
    with pytest.raises(SystemExit, match=r"chats\.jsonl:2: a line must be JSON"):
        run(f"{chat}\n[]")


def test_transformers_trainer_then_merging_and_saving(tmp_path):
    random_model("granitemoe", residual_multiplier=1.0).save_pretrained(folder := tmp_path / "tied")
    config = moeblas.transformers.MoeblasConfig(type="q4_0")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    base = peft.prepare_model_for_kbit_training(base)
    model = peft.get_peft_model(base, lora(init_lora_weights=True, task_type="CAUSAL_LM"))
    options = dict(max_steps=10, learning_rate=1e-2, use_cpu=True, logging_steps=1, save_steps=10, report_to="none")
    rows = [dict(input_ids=row, labels=row) for row in TOKENS]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[-2]["loss"] < 0.8 * trainer.state.log_history[0]["loss"]
    trained = logits(model.eval())
    again = peft.PeftModel.from_pretrained(from_pretrained(folder, type="q4_0"), tmp_path / "checkpoint-10")
    assert torch.equal(logits(again), trained)

    merged = again.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(from_pretrained(tmp_path / "merged")), logits(merged))
    assert error(logits(merged), trained) < error(logits(from_pretrained(folder, type="q4_0")), trained) / 4


def test_a_compiled_model(folder):
    model = peft.get_peft_model(load_packed(folder), lora())
    block, x = model.base_model.model.model.layers[0].mlp, torch.randn(1, 9, 128)
    parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    found, wanted = (torch.autograd.grad(call(x).square().sum(), parameters) for call in (compiled, block))
    assert max(map(error, found, wanted)) < BAR
