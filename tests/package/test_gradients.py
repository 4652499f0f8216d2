"""Against autograd on the dequantized layer."""

import pickle

import numpy as np
import pytest

import moeblas
from blocks import (
    ACTIVATIONS,
    EXPERTS,
    HIDDEN,
    KINDS,
    TOP_K,
    WIDTH,
    awkward_ids,
    error,
    make_experts,
    make_recipe,
    normal,
)

torch = pytest.importorskip("torch")

import moeblas.torch  # noqa: E402
import plain_torch  # noqa: E402
from moeblas.torch import _activation  # noqa: E402

# The forward pass's bars in docs/guide/numerics.md.
BARS = {"f32": 2e-5, "auto": 1.3e-2}
TOKENS = 301


def leaf(values, device, dtype=torch.float32):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def compare(layer, recipe, device, bar, own_routing, dtype=torch.float32):
    inputs = [leaf(normal(TOKENS, HIDDEN), device, dtype)]
    if own_routing:
        inputs += [torch.tensor(awkward_ids(TOKENS), device=device), leaf(normal(TOKENS, TOP_K, seed=1), device, dtype)]
    leaves, grad = inputs[::2], torch.tensor(normal(TOKENS, HIDDEN, seed=2), dtype=dtype)
    y, expected = layer(*inputs), plain_torch.layer(recipe, *inputs)
    assert error(y, expected) < bar
    found = torch.autograd.grad(y, leaves, grad.to(device))
    for gradient, wanted in zip(found, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert gradient.dtype == dtype
        assert error(gradient, wanted) < bar


@pytest.mark.parametrize("own_routing", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_block(device, kind, own_routing):
    recipe = make_recipe(kind)
    compare(moeblas.torch.MoELayer(recipe, device, precision="f32"), recipe, device, BARS["f32"], own_routing)


def test_a_hash_router(device):
    router, table = normal(EXPERTS, HIDDEN, seed=1) / 10, np.random.default_rng(0).integers(EXPERTS, size=(50, TOP_K))
    routing = moeblas.Routing(TOP_K, scoring="sqrt_softplus", renormalize=True, scale=1.5)
    recipe = moeblas.Recipe(make_experts(), routing, hash_router=router, token_experts=table)
    x, tokens = leaf(normal(2, 9, HIDDEN), device), torch.arange(18, device=device).view(2, 9) * 2
    ids = torch.tensor(table)[tokens.cpu()]
    scores = torch.nn.functional.softplus(x.cpu().double() @ plain_torch.tensor(router).T).sqrt().gather(-1, ids)
    expected = plain_torch.layer(recipe, x, ids, 1.5 * scores / scores.sum(-1, keepdim=True))
    (wanted,) = torch.autograd.grad(expected.sum(), x)

    layer = moeblas.torch.MoELayer(recipe, device, precision="f32")
    for module in layer, moeblas.torch.SplitLayer(recipe, np.arange(EXPERTS) < 3, device, precision="f32"):
        y = module(x, token_ids=tokens)
        assert error(y, expected) < BARS["f32"]
        assert error(torch.autograd.grad(y.sum(), x)[0], wanted) < BARS["f32"]
        with pytest.raises(ValueError, match="token_ids of shape"):
            module(x)
    plain = pickle.loads(pickle.dumps(layer.packed))
    assert error(plain(x.detach(), token_ids=tokens.int()), expected) < BARS["f32"]
    with pytest.raises(ValueError, match="needs token_ids"):
        plain(x.detach())


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, activation, gated):
    recipe = moeblas.Recipe(make_experts(gated=gated, activation=activation, limit=1.0), moeblas.Routing(TOP_K))
    compare(moeblas.torch.MoELayer(recipe, device, precision="f32"), recipe, device, BARS["f32"], True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_routing", [False, True])
def test_rounded_activations(device, own_routing, dtype):
    recipe = make_recipe("raw_softmax")
    compare(moeblas.torch.MoELayer(recipe, device), recipe, device, BARS["auto"], own_routing, dtype)


@pytest.mark.parametrize("kind", ["on_input", "ungated"])
def test_other_blocks_in_bfloat16(device, kind):
    recipe = make_recipe(kind)
    compare(moeblas.torch.MoELayer(recipe, device), recipe, device, BARS["auto"], True, torch.bfloat16)


def test_no_weights_are_expanded(device, monkeypatch):
    monkeypatch.delattr(moeblas.Weights, "expand")
    monkeypatch.setattr(_activation, "_PIECE", 7 * TOP_K * WIDTH)
    recipe = make_recipe("everything")
    compare(moeblas.torch.MoELayer(recipe, device, precision="f32"), recipe, device, BARS["f32"], False)


def test_a_graph_that_is_kept_gives_the_same_gradient_again(device):
    x = leaf(normal(TOKENS, HIDDEN), device)
    loss = moeblas.torch.MoELayer(make_recipe(), device)(x).square().sum()
    first, second, last = (torch.autograd.grad(loss, x, retain_graph=keep)[0] for keep in (True, True, False))
    assert torch.equal(first, second) and torch.equal(first, last)


def test_leading_axes_and_no_tokens(device):
    layer = moeblas.torch.MoELayer(make_recipe(), device)
    x = leaf(normal(2, 3, HIDDEN), device)
    (stacked,) = torch.autograd.grad(layer(x.transpose(0, 1)).sum(), x)
    (flat,) = torch.autograd.grad(layer(x.view(6, HIDDEN)).sum(), x)
    assert error(stacked, flat) < 1e-6
    layer(x[:0]).sum().backward()
    assert not x.grad.any()


def test_backward_outlives_the_module(device):
    x = leaf(normal(3, HIDDEN), device)
    y = moeblas.torch.MoELayer(make_recipe(), device)(x)
    y.sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_route(device, scoring, renormalize):
    routing = moeblas.Routing(3, scoring=scoring, renormalize=renormalize, scale=1.5)
    logits, grad = leaf(normal(50, 16), device), torch.tensor(normal(50, 3, seed=1))
    ids, weights = moeblas.torch.route(logits, routing)
    expected_ids, expected = plain_torch.route(routing, logits.double().cpu())
    assert ids.tolist() == expected_ids.tolist()
    found, wanted = (torch.autograd.grad((w.cpu() * grad).sum(), logits)[0] for w in (weights, expected))
    assert error(found, wanted) < 1e-5


def test_gemm(device):
    stored = moeblas.quantize(normal(40, 64), "q4_0")
    x, bias = leaf(normal(2, 5, 64), device), leaf(normal(40), device)
    y = moeblas.torch.gemm(x, moeblas.Weights(stored, device), bias, precision="f32")
    expected = x.double() @ plain_torch.tensor(stored).to(device).T + bias
    found, wanted = (torch.autograd.grad(out.square().sum(), (x, bias)) for out in (y, expected))
    assert max(map(error, found, wanted)) < 1e-5


def test_backward_never_waits_for_the_card(cuda):
    layer = moeblas.torch.MoELayer(make_recipe("everything"), cuda)
    x = leaf(normal(TOKENS, HIDDEN), cuda)
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_transposed_products_of_numpy_arrays():
    stored, grad, ids = moeblas.quantize(normal(EXPERTS, 40, 64), "q4_0"), normal(9, 40), awkward_ids(9)
    values, present = moeblas.dequantize(stored), (ids >= 0) & (ids < EXPERTS)
    expected = (grad[:, None, None] @ values[ids % EXPERTS])[:, :, 0] * present[..., None]
    assert error(moeblas.moe_gemm(grad, moeblas.Weights(stored), ids, transposed=True), expected) < 1e-5
    one = moeblas.Weights(moeblas.Quantized("q4_0", stored.blocks[0]))
    assert error(moeblas.gemm(grad, one, transposed=True), grad @ values[0]) < 1e-5
    with pytest.raises(ValueError, match="bias must be left out"):
        moeblas.gemm(grad, one, normal(40), transposed=True)
