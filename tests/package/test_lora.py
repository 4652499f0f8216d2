"""Low-rank updates to a packed layer, against autograd in float64 on the updated weights."""

import dataclasses

import pytest

import moeblas
from blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, awkward_ids, error, make_recipe, normal

torch = pytest.importorskip("torch")

import moeblas.torch  # noqa: E402
import plain_torch  # noqa: E402
from moeblas.torch import _lora  # noqa: E402
from moeblas.torch._lora import Update, with_updates  # noqa: E402
from test_gradients import BARS, leaf  # noqa: E402


@pytest.fixture(params=["cpu", "cpu with CUDA's padding", "cuda"])
def device(request, monkeypatch):
    if "padding" in request.param:
        monkeypatch.setattr(_lora, "pads_rows", lambda x: True)
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def routed_part(kind):
    recipe = make_recipe(kind)
    experts = dataclasses.replace(recipe.experts, gate_order=None, up_order=None)
    return moeblas.Recipe(experts, recipe.routing, weight_on_input=recipe.weight_on_input)


def random_updates(recipe, device):
    def update(parts, outputs, inputs, rank):
        into, back = normal(EXPERTS, rank, inputs, seed=rank), normal(parts, EXPERTS, outputs, rank, seed=7)
        return Update(leaf(into / inputs**0.5, device), leaf(back / rank**0.5, device), 0.5)

    return [update(1 if recipe.experts.gate is None else 2, WIDTH, HIDDEN, 5), update(1, HIDDEN, WIDTH, 3)]


def random_call(tokens, device, dtype=torch.float32):
    ids = torch.tensor(awkward_ids(tokens, seed=4), device=device)
    return leaf(normal(tokens, HIDDEN), device, dtype), ids, leaf(normal(tokens, TOP_K, seed=1), device)


def compare(recipe, device, tokens, precision="f32", dtype=torch.float32, without=None, call=with_updates):
    updates = [None if index == without else update for index, update in enumerate(random_updates(recipe, device))]
    deltas = {}
    for names, update in zip((("gate", "up"), ("down",)), updates, strict=True):
        if update is not None:
            products = update.scale * update.back.double().cpu() @ update.into.double().cpu()
            deltas |= zip(names[-len(products) :], products, strict=True)
    x, ids, weights = random_call(tokens, device, dtype)
    leaves = [x, weights, *(factor for update in updates if update for factor in update[:2])]
    y = call(moeblas.torch.MoELayer(recipe, device, precision=precision), x, ids, weights, *updates)
    expected, grad = (
        plain_torch.layer(recipe, x, ids, weights, deltas),
        torch.tensor(normal(*x.shape, seed=2)).to(dtype),
    )
    assert error(y, expected) < BARS[precision]
    found = torch.autograd.grad(y, leaves, grad.to(device))
    for gradient, wanted in zip(found, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert error(gradient, wanted) < BARS[precision]


@pytest.mark.parametrize("kind", ["plain", "on_input", "ungated", "everything"])
def test_every_kind_of_block(device, kind):
    compare(routed_part(kind), device, 301)


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("without", [None, 0, 1])
def test_few_tokens_and_one_update(device, tokens, without):
    compare(routed_part("everything"), device, tokens, without=without)


@pytest.mark.parametrize("kind", ["plain", "on_input", "ungated", "everything"])
@pytest.mark.parametrize("without", [None, 0, 1])
def test_decoding_needs_no_sort(device, kind, without, monkeypatch):
    recipe = routed_part(kind)
    updates = [None if index == without else update for index, update in enumerate(random_updates(recipe, device))]
    call = moeblas.torch.MoELayer(recipe, device, precision="f32"), *random_call(7, device), *updates
    expected = with_updates(*call)
    monkeypatch.delattr(_lora, "SortedRows")
    with torch.no_grad():
        assert error(with_updates(*call), expected) < BARS["f32"]


def test_rounded_activations(device):
    compare(routed_part("plain"), device, 301, "auto", torch.bfloat16)


def test_compiled(device):
    torch.compiler.reset()
    compiled = torch.compile(with_updates, fullgraph=True, dynamic=True, backend="aot_eager")
    kept = []  # a compiled graph does not keep its layer alive for the backward pass
    compare(routed_part("plain"), device, 50, call=lambda *arguments: kept.append(arguments) or compiled(*arguments))


def test_the_operator(device):
    recipe = routed_part("plain")
    layer, (inner, down) = moeblas.torch.MoELayer(recipe, device), random_updates(recipe, device)
    inputs = [*random_call(20, device), *inner[:2], *down[:2]]
    torch.library.opcheck(_lora.updated_experts, (inputs, [0.5, 2.0], layer._handle, False, "auto"))


def test_what_no_pair_chose_is_not_used(device):
    recipe = routed_part("plain")
    layer, updates = moeblas.torch.MoELayer(recipe, device), random_updates(recipe, device)
    x, ids, weights = random_call(301, device)
    ids[ids == EXPERTS - 1] = 0
    with torch.no_grad():
        expected = with_updates(layer, x, ids, weights, *updates)
        weights[ids < 0] = torch.nan
        for into, back, _ in updates:
            into[[1, -1]] = back[:, [1, -1]] = torch.nan
    y = with_updates(layer, x, ids, weights, *updates)
    assert torch.equal(y, expected)
    y.sum().backward()
    assert x.grad.isfinite().all() and weights.grad.isfinite().all()
    for into, back, _ in updates:
        assert into.grad[0].any() and not into.grad[[1, -1]].any() and not back.grad[:, [1, -1]].any()


def test_no_tokens(device):
    recipe = routed_part("plain")
    x, ids, weights = random_call(0, device)
    y = with_updates(moeblas.torch.MoELayer(recipe, device), x, ids, weights, *random_updates(recipe, device))
    assert y.shape == x.shape and y.requires_grad


def test_it_never_waits_for_the_card(cuda):
    recipe = routed_part("everything")
    call = moeblas.torch.MoELayer(recipe, cuda), *random_call(301, cuda), *random_updates(recipe, cuda)
    with_updates(*call).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with_updates(*call).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
