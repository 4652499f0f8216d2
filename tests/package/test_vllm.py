"""The vLLM plug-in against stand-ins for vLLM's classes. `make test-vllm` runs it in the real engine."""

import dataclasses
import importlib
import pickle
import subprocess
import sys
import tomllib
from types import ModuleType
from types import SimpleNamespace as Fields

import pytest

import moeblas
from blocks import error, normal
from checkpoints import Checkpoint, gptq
from support import ROOT

torch = pytest.importorskip("torch")

import plain_torch  # noqa: E402


class Method:
    def __init__(self, moe=None):
        self.moe = moe


class Head(torch.nn.Linear):
    pass


class RoutedExperts(torch.nn.Module):
    def __init__(self, whole, rank=0, ranks=1, expert_map=None, **changes):
        super().__init__()
        count, width, hidden = whole.up.shape
        sizes = dict(num_logical_experts=count, intermediate_size=width, hidden_dim=hidden, experts_per_token=2)
        self.moe_config = Fields(**sizes | dict(tp_rank=rank, tp_size=ranks, is_lora_enabled=False) | changes)
        self.expert_map, self.apply_router_weight_on_input = expert_map, False
        self.expert_map_manager = Fields(num_fused_shared_experts=0)


@pytest.fixture
def vllm(monkeypatch):
    """The stand-in package. The plug-in's modules are imported afresh, and forgotten afterwards."""

    @dataclasses.dataclass
    class EngineArgs:
        model: str = "model"
        quantization: str | None = "moeblas"
        load_format: str = "auto"
        additional_config: dict = dataclasses.field(default_factory=dict)

        def create_engine_config(self):
            return Fields(**vars(self), load_config=Fields(load_format=self.load_format))

    layers, loaders = "vllm.model_executor.layers", "vllm.model_executor.model_loader"
    logger = Fields(info=lambda *args: None, warning=lambda text, *args: print(text % args))
    contents = {
        "vllm": {"__version__": "0.32.0+cpu", "EngineArgs": EngineArgs},
        "vllm.engine.arg_utils": {"EngineArgs": EngineArgs},
        "vllm.logger": {"init_logger": lambda name: logger},
        f"{layers}.fused_moe": {"RoutedExperts": RoutedExperts},
        f"{layers}.fused_moe.fused_moe_method_base": {"FusedMoEMethodBase": Method},
        f"{layers}.linear": {
            "LinearBase": torch.nn.Linear,
            "LinearMethodBase": Method,
            "UnquantizedLinearMethod": Method,
        },
        f"{layers}.vocab_parallel_embedding": {"ParallelLMHead": Head, "UnquantizedEmbeddingMethod": Method},
        f"{layers}.quantization.base_config": {"QuantizationConfig": object},
        loaders: {"register_model_loader": lambda name: lambda loader: loader},
        f"{loaders}.base_loader": {"BaseModelLoader": object},
        f"{loaders}.default_loader": {"DefaultModelLoader": object},
    }
    for name, members in contents.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"]["vllm.general_plugins"]["moeblas"].split(":")
    getattr(importlib.import_module(module), function)()
    yield sys.modules["vllm"]
    for name in [name for name in sys.modules if name.startswith("moeblas.vllm")]:
        del sys.modules[name]


def expert_layers(path, device="cpu", type=None):
    from moeblas.vllm._loader import ExpertLayers, Packing

    return ExpertLayers(moeblas.Model(path), Packing(torch.device(device), type, "f32"))


def loaded(path, layer, *packing, index=0):
    """The method, after the calls that vLLM makes as it loads."""
    method = expert_layers(path, *packing).take(layer, f"model.layers.{index}.mlp.experts")
    method.create_weights(layer=layer, num_experts=8)
    method.process_weights_after_loading(layer)
    return method


def check_workers(path, make_layers, device, type=None):
    """Their outputs add up to the block's. The last token is padding."""
    index = moeblas.Model(path).moe_layers[0]
    whole = moeblas.Model(path).recipe(index, type=type).experts
    torch.manual_seed(0)
    x = torch.from_numpy(normal(9, whole.up.shape[2]))
    weights, ids = torch.rand(9, whole.count).topk(2)
    expected = plain_torch.layer(moeblas.Recipe(whole, moeblas.Routing(2)), x.double(), ids, weights.double())
    ids[-1], expected[-1] = -1, 0
    total = 0
    for layer in make_layers(whole):
        method = loaded(path, layer, device, type, index=index)
        assert sum(tensor.numel() for tensor in layer.parameters()) == 0 and method.files is None
        total += method.apply(
            layer, x.to(device), weights.to(device), ids.to(device, method.topk_indices_dtype), None, None
        )
    assert error(total[:-1], expected[:-1]) < 1e-5 and not total[-1].any()


def test_importing_needs_neither_vllm_nor_torch():
    program = "import sys, moeblas.vllm; assert not {'vllm', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_others_are_left_alone_even_in_an_unknown_version(vllm):
    vllm.__version__ = "2.0.0"
    config = vllm.EngineArgs(quantization="fp8").create_engine_config()
    assert (config.quantization, config.load_config.load_format, config.additional_config) == ("fp8", "auto", {})
    assert "moeblas.vllm._loader" not in sys.modules


@pytest.mark.parametrize("version", ["0.31.9", "0.37.0rc1", "1.32.0", "dev"])
def test_an_unknown_version_is_named(vllm, version):
    vllm.__version__ = version
    with pytest.raises(ValueError, match=f"needs vLLM 0.32 to 0.36, but this is {version}"):
        vllm.EngineArgs().create_engine_config()


def test_the_name_exchanges_only_the_loader(vllm):
    arguments = vllm.EngineArgs(additional_config={"moeblas": {"type": "Q4_K"}, "other": 1})
    for _ in range(2):
        config = arguments.create_engine_config()
        assert (config.quantization, config.load_config.load_format) == (None, "moeblas")
        assert config.additional_config["other"] == 1 and config.additional_config["moeblas"]["type"] == "Q4_K"
    assert b"moeblas.vllm._loader" in pickle.dumps(config.additional_config)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"additional_config": {"moeblas": {"typ": "q4_k"}}}, "are type, dense_type and precision, but .* has 'typ'"),
        ({"additional_config": {"moeblas": {"type": "q4"}}}, "the type must be one of"),
        ({"additional_config": {"moeblas": {"precision": "int4"}}}, "precision must be one of"),
        ({"additional_config": {"moeblas": {"dense_type": "q4"}}}, "the type must be one of"),
        ({"load_format": "dummy"}, "--load-format must be one of"),
        ({"model": "model.gguf"}, "pip install vllm-gguf-plugin"),
    ],
)
def test_bad_settings(vllm, arguments, message):
    with pytest.raises(ValueError, match=message):
        vllm.EngineArgs(**arguments).create_engine_config()


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("source", ["biases", "act-order", "quantized as it loads"])
def test_tensor_parallel_shares_add_up(vllm, make_model, device, source, ranks, tmp_path):
    path, type = make_model("gpt-oss", "mxfp4"), None
    if source == "act-order":
        Checkpoint(gptq(32, act_order=True), 256, 256).save(path := tmp_path / "model")
    elif source == "quantized as it loads":
        path, type = make_model("qwen3moe", "f16"), "q8_0"
    check_workers(path, lambda whole: [RoutedExperts(whole, rank, ranks) for rank in range(ranks)], device, type)


def test_expert_maps_add_up(vllm, make_model, device):
    maps = [[-1, 2, -1, 0, -1, 1, -1, -1], [0, -1, 1, -1, 3, -1, 2, -1], [-1] * 7 + [0]]
    path = make_model("gpt-oss", "mxfp4")
    check_workers(path, lambda whole: [RoutedExperts(whole, expert_map=torch.tensor(each)) for each in maps], device)


def test_refusals(vllm, make_model):
    path = make_model("qwen3moe", "f16", ff=768)
    whole = moeblas.Model(path).recipe(0).experts
    with pytest.raises(ValueError, match="add --enable-expert-parallel, or use a --tensor-parallel-size of 1 or 3$"):
        loaded(path, RoutedExperts(whole, 0, 4), "cpu", "q4_k")
    with pytest.raises(ValueError, match="drop --enable-lora"):
        loaded(path, RoutedExperts(whole, is_lora_enabled=True))
    loaded(path, layer := RoutedExperts(whole))
    with pytest.raises(NotImplementedError, match="cannot replace them"):
        layer.w13_weight.weight_loader(layer.w13_weight, torch.ones(1))


def test_other_layers_keep_their_method(vllm, make_model, capsys):
    from moeblas.vllm._loader import FloatConfig, offering_layers

    whole = moeblas.Model(path := make_model()).recipe(0).experts
    layers, config, own = expert_layers(path), Fields(quant_config=None), FloatConfig()
    with offering_layers(config, own, layers.take):
        choose = config.quant_config.get_quant_method
        assert type(choose(torch.nn.Linear(1, 1), "model.layers.0.self_attn.o_proj")) is Method
        assert choose(RoutedExperts(whole, hidden_dim=512), "model.layers.0.mlp.experts") is None
        with pytest.raises(ValueError, match=r"cannot run model.layers.0.mlp.experts: .* vLLM's have \(8, 256, 512\)"):
            layers.report(may_decline=True)
        (fused := RoutedExperts(whole)).expert_map_manager.num_fused_shared_experts = 1
        assert choose(fused, "model.layers.1.mlp.experts") is None
        assert choose(RoutedExperts(whole), "model.layers.1.mlp.experts").index == 1
        layers.report(may_decline=True)
    assert "model.layers.0.mlp.experts keeps vLLM's own method" in capsys.readouterr().out
    assert config.quant_config is None and "get_quant_method" not in vars(own)


@pytest.mark.parametrize("rank", range(4))
def test_a_fused_dense_layer_of_two_types(vllm, device, rank):
    """Four workers, and two heads of keys and values."""
    from moeblas.vllm._dense import Matrix, MoeblasLinearMethod, Packing

    shapes = {"q": (128, "q4_0"), "k": (64, "q4_0"), "v": (64, "q8_0")}
    matrices = [moeblas.quantize(normal(rows, 64, seed=ord(name)), type) for name, (rows, type) in shapes.items()]
    q, k, v = (torch.from_numpy(moeblas.dequantize(matrix)).split(32) for matrix in matrices)
    layer, method = (
        torch.nn.Module(),
        MoeblasLinearMethod([*map(Matrix, matrices)], Packing(torch.device(device), None, "f32")),
    )
    layer.tp_rank, layer.tp_size = rank, 4
    method.create_weights(layer, input_size_per_partition=64, output_partition_sizes=[32] * 3)
    method.process_weights_after_loading(layer)
    x, bias = torch.from_numpy(normal(3, 64)), torch.from_numpy(normal(96))
    expected = x @ torch.cat((q[rank], k[rank // 2], v[rank // 2])).T + bias
    assert error(method.apply(layer, x.to(device), bias.to(device)), expected) < 1e-5


@pytest.mark.parametrize(
    "settings, types",
    [
        ({}, [None, None]),
        ({"type": "q4_k"}, ["q8_0", "q8_0"]),
        ({"dense_type": "Q6_K"}, ["q6_k", "q8_0"]),
        ({"type": "q4_k", "dense_type": "float"}, [None, None]),
    ],
)
def test_dense_floats_are_rounded_with_the_experts(vllm, device, settings, types):
    from moeblas.vllm._loader import Packing, round_dense

    config = vllm.EngineArgs(additional_config={"moeblas": settings}).create_engine_config()
    layers = {
        "model.layers.0.self_attn.qkv_proj": (torch.nn.Linear(256, 64), types[0]),
        "model.layers.0.mlp.shared_expert.down_proj": (torch.nn.Linear(96, 64), types[1]),
        "model.layers.0.self_attn.o_proj": (torch.nn.Linear(40, 64), None),
        "model.layers.0.self_attn.kv_b_proj": (torch.nn.Linear(256, 64), None),
        "model.layers.0.mlp.gate": (torch.nn.Linear(256, 8), None),
        "vision_tower.layers.0.self_attn.qkv_proj": (torch.nn.Linear(256, 64), None),
        "lm_head": (Head(256, 64), types[0]),
    }
    for layer, _ in layers.values():
        layer.to(device).quant_method = Method()
    model = Fields(named_modules=lambda: [(name, layer) for name, (layer, _) in layers.items()])
    packing = Packing(torch.device(device), None, "f32", config.additional_config["moeblas"]["dense_type"])
    round_dense(model, packing, with_head=True)
    for name, (layer, wanted) in layers.items():
        assert getattr(layer.quant_method, "type", None) == wanted, name
        if wanted is not None:
            tied, x = layer.weight, torch.from_numpy(normal(3, layer.in_features))
            layer.quant_method.process_weights_after_loading(layer)
            expected = x @ moeblas.dequantize(moeblas.quantize(tied.detach().cpu(), wanted)).T
            assert layer.weight.numel() == 0 and error(layer.quant_method.apply(layer, x.to(device)), expected) < 1e-5


def test_it_compiles_as_one_graph_and_is_captured(vllm, make_model, device):
    whole = moeblas.Model(path := make_model()).recipe(0).experts
    layer = RoutedExperts(whole, expert_map=torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3]))
    method = loaded(path, layer, device)
    x, weights = torch.randn(5, 256, device=device), torch.rand(5, 2, device=device)
    ids = torch.arange(10, dtype=torch.int32, device=device).view(5, 2) % 8
    expected = method.apply(layer, x, weights, ids)
    assert torch.equal(
        torch.compile(method.apply, fullgraph=True, backend="aot_eager")(layer, x, weights, ids), expected
    )
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = method.apply(layer, x, weights, ids)
        graph.replay()
        assert torch.equal(captured, expected)
