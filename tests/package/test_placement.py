"""Whole models on several devices, and models larger than the card."""

import pickle

import numpy as np
import pytest

from blocks import error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from moeblas.torch import busiest_experts  # noqa: E402
from moeblas.transformers import MoeblasConfig, _packing, _placement, from_pretrained  # noqa: E402
from test_transformers import TOKENS, random_model  # noqa: E402

EXACT = dict(type="q4_0", dtype=torch.float32, precision="f32")
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek")
    random_model("deepseek_v3", num_hidden_layers=3).save_pretrained(path)
    return path


def through_transformers(folder, expert_cache=None, **options):
    config = MoeblasConfig("q4_0", precision="f32", expert_cache=expert_cache)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, use_kernels=False, **options
    )


def ours(folder, **options):
    return from_pretrained(folder, **EXACT, **options)


def check(model, folder):
    expected, tokens = ours(folder), TOKENS.to(model.device)
    for gradients in True, False:
        with torch.set_grad_enabled(gradients):
            assert error(model(tokens).logits, expected(TOKENS).logits) < 1e-4
    options = dict(max_new_tokens=4, do_sample=False)
    assert model.generate(tokens, **options).tolist() == expected.generate(TOKENS, **options).tolist()


@pytest.mark.parametrize("load", [ours, through_transformers])
def test_one_device(folder, load):
    for device_map in "cpu", {"": "cpu"}, {"model": "cpu", "lm_head": torch.device("cpu")}:
        assert torch.equal(load(folder, device_map=device_map)(TOKENS).logits, ours(folder)(TOKENS).logits)
    model = load(folder, device_map="auto")
    assert model.lm_head.packed.device == str(model.device)
    with pytest.raises(ValueError, match="device_map must name CPUs and cards"):
        load(folder, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(ValueError, match="all on the CPU"):
        load(folder, expert_cache="1GiB")


@pytest.mark.parametrize("load", [ours, through_transformers])
@pytest.mark.parametrize("part", ["model.layers.1", "model.layers", "model.layers.2.mlp.experts", "lm_head"])
def test_a_part_on_the_cpu(cuda, folder, load, part):
    model = load(folder, device_map={"": 0, part: "cpu"})
    packed = {name: module.packed.device for name, module in model.named_modules() if hasattr(module, "packed")}
    assert all((device == "cpu") == name.startswith(part) for name, device in packed.items())
    check(model, folder)
    check(pickle.loads(pickle.dumps(model)), folder)


def test_a_wrong_map(cuda, folder):
    with pytest.raises(ValueError, match="names 'model.layer.1'"):
        ours(folder, device_map={"": 0, "model.layer.1": "cpu"})
    with pytest.raises(ValueError, match="no device for"):
        ours(folder, device_map={"model.layers": 0, "lm_head": "cpu"})


def test_spreading_over_cards():
    layers = {f"layers.{index}": 100 for index in range(6)}

    def spread(*room):
        device_map, cache = _placement.spread(dict(zip((FIRST, SECOND), room, strict=False)), layers, 50, 540)
        assert device_map.pop("") == FIRST and set(device_map.values()) <= {SECOND}
        return list(device_map), cache

    assert spread(650, 1000) == ([], None)
    assert spread(550, 250) == (["layers.4", "layers.5"], None)
    assert spread(400) == ([], 400 - 50 - 60)
    assert spread(250, 200) == (["layers.3", "layers.4", "layers.5"], 200 - 30)


def test_a_model_that_does_not_fit_gets_a_cache(cuda, folder, monkeypatch):
    whole = ours(folder, device=cuda).get_memory_footprint()
    monkeypatch.setattr(_packing, "room_on_cards", lambda: {FIRST: whole - 200_000})
    model = through_transformers(folder, device_map="auto")
    assert 0 < model.model.layers[1].mlp.experts.cache.statistics().slots < 16
    check(model, folder)


@pytest.mark.parametrize("load", [ours, through_transformers])
def test_an_expert_cache(cuda, folder, load, tmp_path):
    model = load(folder, device_map=cuda, expert_cache="100kB")
    first, second = (layer.mlp.experts for layer in model.model.layers[1:])
    assert first.cache is second.cache and first.cache.statistics().slots == 3
    check(model, folder)
    assert model.get_memory_footprint() > ours(folder, device=cuda).get_memory_footprint()
    model.save_pretrained(tmp_path)
    assert "expert_cache" not in (tmp_path / "config.json").read_text()
    check(from_pretrained(tmp_path, cuda, expert_cache=0), folder)


def test_on_device(device, folder, tmp_path):
    model = ours(folder, device=device, on_device=np.zeros((3, 8), bool))
    check(model, folder)
    counts = torch.stack([model.model.layers[max(layer, 1)].mlp.experts.counts for layer in range(3)])
    assert counts.sum() > 0
    check(model := ours(folder, device=device, on_device=busiest_experts(counts, 9)), folder)
    with pytest.raises(NotImplementedError, match="state_dict"):
        model.save_pretrained(tmp_path)
