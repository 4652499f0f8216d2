"""Layers and models whose routed experts stay in host memory."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moeblas
from blocks import EXPERTS, HIDDEN, KINDS, TOP_K, awkward_ids, error, make_experts, make_recipe

torch = pytest.importorskip("torch")

import plain_torch  # noqa: E402
from moeblas.torch import ExpertCache, MoELayer, SplitLayer, _split, busiest_experts  # noqa: E402
from test_torch import tensor  # noqa: E402

ROOM = 190_000  # for four of these experts, and not for five
BAR = 2e-5


def cached_model(device, kinds=("plain", "raw_softmax"), size=ROOM):
    """With a function that gives its exact result."""
    cache, recipes = ExpertCache(size, threads=2), [make_recipe(kind) for kind in kinds]
    model = torch.nn.Sequential(*(MoELayer(recipe, device, precision="f32", cache=cache) for recipe in recipes))

    def exact(x):
        for recipe in recipes:
            x = plain_torch.layer(recipe, x)
        return x

    return model, exact


def test_sizes():
    sizes = [ExpertCache(size).size for size in (0, 77, "4400MiB", "1.5 GB", "2kib")]
    assert sizes == [0, 77, 4400 << 20, 1_500_000_000, 2048]
    for size in -1, "4G", "much":
        with pytest.raises(ValueError, match="size must be a number of bytes"):
            ExpertCache(size)
    with pytest.raises(TypeError, match="cache must be"):
        MoELayer(make_recipe(), cache="4GiB")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_block(device, kind):
    model, exact = cached_model(device, [kind])
    for tokens in 1, 0, 3, 40, 5000, 1:
        x = tensor(tokens, HIDDEN, device=device, seed=tokens)
        y = model(x)
        assert y.shape == x.shape and (tokens == 0 or error(y, exact(x)) < BAR)
    x = tensor(9, HIDDEN, device=device, requires_grad=True)
    assert error(*(torch.autograd.grad(run(x).square().sum(), x)[0] for run in (model, exact))) < BAR


def test_layers_share_the_budget_and_it_learns(cuda):
    model, exact = cached_model(cuda)
    x = tensor(1, HIDDEN, device=cuda)
    expected = exact(x)
    for _ in range(2000):
        assert error(model(x), expected) < BAR
        now = model[0].cache.statistics()
        if now.missed_pairs < now.pairs / 2:
            break
    assert (now.slots, now.uploads) == (4, 4) and now.slots * now.slot_bytes <= ROOM
    assert now.missed_pairs < now.pairs / 2


def test_a_cuda_graph(cuda):
    (model, exact), x = cached_model(cuda), tensor(2, HIDDEN, device=cuda)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    for seed in range(50):
        x.copy_(tensor(2, HIDDEN, seed=seed))
        graph.replay()
        assert error(y, exact(x)) < BAR


def test_threads_with_streams_of_their_own(cuda):
    model, exact = cached_model(cuda)
    inputs = [tensor(3, HIDDEN, device=cuda, seed=seed) for seed in range(3)]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([model(x) for _ in range(30)]).cpu()

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert max(error(y, exact(x)) for y in results) < BAR


def test_copies_moves_and_new_weights(device):
    (model, exact), x = cached_model(device), tensor(4, HIDDEN, device=device)
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert twin[0].cache is twin[1].cache is not model[0].cache
        assert error(twin(x), exact(x)) < BAR
    assert error(model.cpu()(x.cpu()), exact(x)) < BAR
    assert model[0].cache.statistics().slots == 0
    assert error(model.to(device)(x), exact(x)) < BAR

    other = moeblas.Recipe(**vars(make_recipe()) | {"experts": make_experts(seed=5)})
    model[0].load_state_dict(state := MoELayer(other).state_dict())
    state["experts.up.q4_0"].zero_()
    assert error(model[0](x), plain_torch.layer(other, x)) < BAR


def test_layers_of_two_precisions(cuda):
    cache = ExpertCache(ROOM)
    layers = [MoELayer(make_recipe(), cuda, precision=precision, cache=cache) for precision in ("auto", "f32")]
    with pytest.raises(ValueError, match="one precision"):
        layers[0](tensor(1, HIDDEN, device=cuda))


@pytest.mark.parametrize("near", [[0, 3, 4], [], range(EXPERTS)])
@pytest.mark.parametrize("kind", KINDS)
def test_split(device, kind, near):
    recipe = make_recipe(kind)
    split = SplitLayer(recipe, [expert in near for expert in range(EXPERTS)], device, precision="f32", threads=2)
    x, shares = (tensor(2, 20, columns, device=device) for columns in (HIDDEN, TOP_K))
    ids = torch.tensor(awkward_ids(40), device=device).view(2, 20, TOP_K)
    assert error(split(x, ids, shares), plain_torch.layer(recipe, x, ids, shares)) < BAR
    assert split.counts.tolist() == [(ids == expert).sum() for expert in range(EXPERTS)]
    y, expected = split(x.requires_grad_()), plain_torch.layer(recipe, x)
    assert error(y, expected) < BAR
    assert error(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, expected))) < BAR


def in_two_shares(recipe, near, device):
    """A SplitLayer as release 0.1 holds it."""
    split = SplitLayer(recipe, near, device, precision="f32")
    del split.stack
    for name, share, place in ("device_share", near, device), ("host_share", ~near, "cpu"):
        layer = None
        if share.any():
            layer = split.pack_share(recipe, recipe.experts.select(np.flatnonzero(share)), place, {"precision": "f32"})
            layer.__class__ = _split._HostShare if name == "host_share" else MoELayer
        setattr(split, name, layer)
    numbers = [np.append(np.where(share, share.cumsum() - 1, -1), -1) for share in (near, ~near)]
    split.register_buffer("numbers", torch.tensor(np.stack(numbers, -1), dtype=torch.int32, device=device))
    return split


@pytest.mark.parametrize("near", [[1, 4], []])
def test_released_pickles_and_state_dicts(device, near):
    recipe, near, x = make_recipe("everything"), np.isin(range(EXPERTS), near), tensor(9, HIDDEN, device=device)
    released, expected = in_two_shares(recipe, near, device), plain_torch.layer(recipe, x)
    assert error(pickle.loads(pickle.dumps(released))(x), expected) < BAR
    experts = make_experts(extras=True, seed=9, activation="swiglu_oai", limit=2.0)
    other = SplitLayer(moeblas.Recipe(**vars(recipe) | {"experts": experts}), ~near, device, precision="f32")
    other.load_state_dict(released.state_dict())
    assert error(other(x), expected) < BAR


def test_busiest_experts():
    assert busiest_experts([5, 9, 5, 1], 2).tolist() == [True, True, False, False]
    assert busiest_experts([[1, 2], [7, 8]], 3).tolist() == [[False, True], [True, True]]
    with pytest.raises(ValueError, match="on_device must be 6 booleans"):
        SplitLayer(make_recipe(), [0, 1], "cpu")
