"""The modules and operators as PyTorch sees them."""

import copy
import dataclasses
import io

import pytest

import moeblas
from blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, awkward_ids, error, make_experts, make_recipe, normal

torch = pytest.importorskip("torch")

import moeblas.torch  # noqa: E402
import plain_torch  # noqa: E402
from moeblas.torch import MoELayer  # noqa: E402


def tensor(*shape, device="cpu", seed=0, **options):
    return torch.tensor(normal(*shape, seed=seed), device=device, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_go_through_the_plain_package(device, dtype):
    recipe = make_recipe()
    x = tensor(7, 2 * HIDDEN, device=device, dtype=dtype)[:, HIDDEN:]
    y = moeblas.MoELayer(recipe, device)(x)
    assert (type(y), y.dtype, y.device) == (torch.Tensor, dtype, x.device)
    assert error(y, plain_torch.layer(recipe, x)) < 1.5e-2


def test_ids_beyond_32_bits_name_no_expert(device):
    layer, x = MoELayer(make_recipe(), device), tensor(2, HIDDEN, device=device)
    ids = torch.tensor([[2**32 + 1, 3], [-(2**32), 2**63 - 1]], device=device)
    assert torch.equal(layer(x, ids), layer(x, torch.tensor([[-1, 3], [-1, -1]], dtype=torch.int32, device=device)))


def test_a_long_call_goes_in_pieces(device):
    layer, x = MoELayer(make_recipe("everything"), device, precision="f32"), tensor(16387, HIDDEN, device=device)
    assert error(layer(x), torch.cat([layer(part) for part in x.split(4000)])) < 1e-5


def test_forward_mode_derivatives_are_refused():
    recipe, x, forward_ad = make_recipe(), tensor(3, HIDDEN), torch.autograd.forward_ad
    layer, plain, matrix = MoELayer(recipe), moeblas.MoELayer(recipe), moeblas.Weights(normal(4, HIDDEN))
    ids, other = torch.zeros((3, TOP_K), dtype=torch.int32), tensor(3, HIDDEN, seed=1)
    for call in (
        layer,
        lambda x: layer(other, ids, x[:, :TOP_K]),
        lambda x: layer(x + torch.zeros((), requires_grad=True)),
        lambda x: moeblas.torch.gemm(x, matrix),
        lambda x: moeblas.torch.route(x, recipe.routing)[1],
        plain,
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
            call(forward_ad.make_dual(x, other))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(call, (x,), (other,))
    expected = layer(x)
    with forward_ad.dual_level():
        assert torch.equal(layer(x), expected)


def test_tensors_as_weights():
    values = torch.nn.Parameter(tensor(2, 8, 64, dtype=torch.bfloat16))
    stored = moeblas.quantize(values, "q8_0")
    assert isinstance(stored.blocks, torch.Tensor)
    assert error(moeblas.dequantize(stored), values) < 1e-2
    experts = moeblas.Experts(up=values, down=values.mT.contiguous(), up_bias=values[:, :, 0].contiguous())
    assert (experts.up.type, experts.up_bias.tolist()) == ("bf16", values[:, :, 0].tolist())


def test_tensors_that_cannot_be_read():
    layer, x = moeblas.MoELayer(make_recipe()), tensor(3, HIDDEN)
    with pytest.raises(ValueError, match="x requires gradients"):
        layer(x.clone().requires_grad_())
    emptied = x.clone()
    emptied.untyped_storage().resize_(0)
    for bad in (x.to("meta"), x.to_sparse(), x.double(), x[:1].expand(3, -1), emptied, x.to(torch.float8_e4m3fn)):
        with pytest.raises((TypeError, ValueError), match="x must"):
            layer(bad)
    with pytest.raises(ValueError, match="handle of a MoELayer"):
        torch.ops.moeblas.moe(x, None, None, -1, False)


def test_a_wrong_device(cuda):
    with pytest.raises(ValueError, match="x must be on cuda:0, but is on cpu"):
        MoELayer(make_recipe(), cuda)(tensor(3, HIDDEN))
    with pytest.raises(ValueError, match="x must be on cpu, but is on cuda:0"):
        MoELayer(make_recipe())(tensor(3, HIDDEN, device=cuda))


def test_cupy(cuda):
    cupy = pytest.importorskip("cupy")
    layer = moeblas.MoELayer(make_recipe(), cuda)
    y = layer(cupy.asarray(normal(5, HIDDEN)))
    assert isinstance(y, cupy.ndarray)
    assert y.tolist() == layer(tensor(5, HIDDEN, device=cuda)).tolist()


def test_opcheck(device):
    layer = MoELayer(make_recipe("everything"), device)
    weights = moeblas.Weights(moeblas.quantize(normal(24, HIDDEN), "q4_0"), device)
    x, shares, bias = (tensor(*shape, device=device, requires_grad=True) for shape in ((5, HIDDEN), (5, TOP_K), (24,)))
    ids, frozen = torch.tensor(awkward_ids(5), device=device), x.detach()
    operators, training = torch.ops.moeblas, (x, ids, shares, layer._handle, False, True, 2, WIDTH, "auto")
    products = operators.experts(*training)[1]
    for operator, arguments in (
        (operators.moe, (frozen, None, None, layer._handle, False)),
        (operators.experts, training),
        (operators.experts_backward, (frozen, products, frozen, ids, shares.detach(), layer._handle, False)),
        (operators.route, (x, None, None, 2, "softmax", True, 1.0, 0, 0)),
        (operators.gemm, (x, bias, weights._handle, 24, "auto", False)),
        (operators.gemm_backward, (frozen[:, :24], weights._handle, HIDDEN)),
        (operators.expand, (frozen, weights._handle, 24, HIDDEN)),
        (operators.dequantize, (torch.tensor(weights.unpack().blocks), "q4_0", HIDDEN)),
    ):
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(device, backend):
    torch.compiler.reset()
    first, second = MoELayer(make_recipe(), device), MoELayer(make_recipe("everything"), device)
    routing = moeblas.Routing(TOP_K, renormalize=True)

    def model(x, logits):
        return first(second(x), *moeblas.torch.route(logits, routing))

    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    for tokens in (5, 9):
        x, logits = tensor(tokens, HIDDEN, device=device, requires_grad=True), tensor(tokens, EXPERTS, device=device)
        y, expected = compiled(x, logits), model(x, logits)
        assert torch.equal(y, expected)
        assert error(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, expected))) < 1e-6
    with torch.no_grad():
        assert torch.equal(compiled(x, logits), model(x, logits))


class Block(torch.nn.Module):
    def __init__(self, seed, device):
        super().__init__()
        self.moe = MoELayer(dataclasses.replace(make_recipe(), experts=make_experts(seed=seed)), device)
        self.linear = moeblas.torch.Linear(moeblas.quantize(normal(HIDDEN, HIDDEN, seed=seed), "q8_0"), None, device)

    def forward(self, x):
        return self.moe(self.linear(x))


@pytest.mark.parametrize("gradients", [False, True])
def test_one_compiled_graph_serves_all_layers(device, gradients):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), tensor(5, HIDDEN, device=device, requires_grad=gradients)
    for seed in range(3):
        block = Block(seed, device)
        y, expected = torch.compile(block, fullgraph=True, backend=counter)(x), block(x)
        assert torch.equal(y, expected)
        if gradients:
            assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, expected)))
    assert counter.frame_count == 1


def test_each_layer_replays_its_own_cuda_graph(cuda):
    torch.compiler.reset()
    blocks = [Block(seed, cuda) for seed in range(3)]
    compiled = [torch.compile(block, fullgraph=True, mode="reduce-overhead") for block in blocks]
    for seed in range(4):
        x = tensor(5, HIDDEN, device=cuda, seed=seed)
        for ours, block in zip(compiled, blocks, strict=True):
            assert torch.equal(ours(x), block(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, x = Block(0, "cpu"), tensor(3, HIDDEN)
    assert torch.equal(torch.export.export(block, (x,), strict=strict).module()(x), block(x))


def test_tracing_sees_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = MoELayer(make_recipe())
    traced = make_fx(layer)(tensor(3, HIDDEN))
    assert torch.equal(traced(tensor(3, HIDDEN, seed=1)), layer(tensor(3, HIDDEN, seed=1)))


def test_graphs_forward_and_backward(cuda):
    layer = MoELayer(make_recipe("everything"), cuda)
    x = tensor(33, HIDDEN, device=cuda, requires_grad=True)

    def step():
        y = layer(x)
        with torch.no_grad():
            direct = layer(x.detach())
        return y.detach(), direct, torch.autograd.grad(y.square().sum(), x)[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        step()
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    x.data.copy_(tensor(33, HIDDEN, seed=1))
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def test_graphs_made_by_compile(cuda):
    torch.compiler.reset()
    layer = MoELayer(make_recipe("everything"), cuda)
    compiled = torch.compile(lambda x: layer(x), fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        x = tensor(5, HIDDEN, device=cuda, seed=seed)
        assert torch.equal(compiled(x), layer(x))


def test_the_current_stream(cuda):
    layer, x = MoELayer(make_recipe(), cuda), tensor(9, HIDDEN, device=cuda)
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(layer(late.copy_(x)), expected)


def test_moving(cuda):
    model, x = torch.nn.Sequential(MoELayer(make_recipe("everything"))), tensor(9, HIDDEN)
    before, state = model(x), model.state_dict()
    assert error(model.to(cuda)(x.to(cuda)), before) < 3e-2
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)(x), before)
    assert torch.equal(model.cpu()(x), before)


def test_dtypes_leave_the_weights_alone():
    layer, x = MoELayer(make_recipe("everything")), tensor(3, HIDDEN)
    assert torch.equal(layer(x), layer.to(torch.bfloat16)(x))
    with pytest.raises(ValueError, match="must be cpu or cuda"):
        layer.to("meta")


def test_state_dict_holds_the_portable_format(device):
    recipe, x = make_recipe("everything"), tensor(4, HIDDEN, device=device)
    model = torch.nn.Sequential(MoELayer(recipe, device))
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["0.experts.up.q4_0"].numpy().tobytes() == recipe.experts.up.blocks.tobytes()
    assert state["0.experts.gate_order"].tolist() == recipe.experts.gate_order.tolist()

    experts = make_experts(extras=True, seed=9, activation="swiglu_oai", limit=2.0)
    other = torch.nn.Sequential(MoELayer(moeblas.Recipe(**vars(recipe) | {"experts": experts}), device))
    before = other(x)
    assert not torch.equal(before, model(x))
    with pytest.raises(RuntimeError, match=r"0.experts.up.q4_0 must be uint8 of shape \(6, 160, 54\)"):
        other.load_state_dict(state | {"0.experts.up.q4_0": state["0.experts.up.q4_0"][1:]})
    assert torch.equal(other(x), before)
    other.load_state_dict(state)
    assert torch.equal(other(x), model(x))
    keys = other.load_state_dict({"0.experts.up.q8_0": torch.zeros(1)}, strict=False)
    assert "0.experts.up.q4_0" in keys.missing_keys and keys.unexpected_keys == ["0.experts.up.q8_0"]


def test_copies(device):
    layer, x = MoELayer(make_recipe("everything"), device, precision="f32"), tensor(4, HIDDEN, device=device)
    expected, twin = layer(x), copy.deepcopy(layer)
    del layer
    assert torch.equal(twin(x), expected)
    assert error(twin(x.requires_grad_()), expected) < 2e-6
