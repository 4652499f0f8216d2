import itertools
import pathlib

import numpy as np
import pytest

import moeblas
from blocks import EXPERTS, HIDDEN, TOP_K, awkward_ids, make_experts, make_recipe, normal

X, IDS, SHARES = normal(3, HIDDEN), awkward_ids(3), normal(3, TOP_K)
ORDINARY = (TypeError, ValueError, OSError, MemoryError, RuntimeError, OverflowError)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "arguments, raised, message",
    [
        ({"x": X[:, 1:]}, ValueError, r"x must have shape \(..., 96\), but has \(3, 95\)"),
        ({"x": X.astype(float)}, TypeError, "x must be float32 or float16 or bfloat16, but is float64"),
        ({"x": X.astype(object)}, TypeError, "x must hold floats or integers of a common type, but holds object"),
        ({"x": X.astype(">f8")}, TypeError, "but is float64"),
        ({"out": X.astype(">f4")}, TypeError, "out must be in this machine's byte order"),
        ({"x": X.tolist()}, TypeError, "x must be a dense array .* but is a list"),
        ({"x": np.asfortranarray(X)}, ValueError, "x must have contiguous, evenly spaced rows"),
        ({"x": X[::-1]}, ValueError, "contiguous copy"),
        ({"x": np.broadcast_to(X[0], (10**6, HIDDEN))}, ValueError, "contiguous copy"),
        ({"ids": IDS[1:]}, ValueError, r"ids must have shape \(3, 2\), but has \(2, 2\)"),
        ({"ids": SHARES}, TypeError, "ids must be int32 or int64, but is float32"),
        ({"ids": IDS, "weights": SHARES[:, :1]}, ValueError, r"weights must have shape \(3, 2\)"),
        ({"weights": SHARES}, ValueError, "weights must come with ids"),
        ({"out": X[:2].copy()}, ValueError, r"out must have shape \(3, 96\)"),
        ({"out": read_only(X.copy())}, TypeError, "out must be a writable"),
    ],
)
def test_a_call_says_what_was_expected(arguments, raised, message):
    with pytest.raises(raised, match=message):
        moeblas.MoELayer(make_recipe())(**{"x": X} | arguments)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"up_bias": normal(EXPERTS, 3)}, r"up_bias must have shape \(6, 160\), but has \(6, 3\)"),
        ({"down": normal(EXPERTS, HIDDEN, 32)}, r"down must be \[6\]\[96\]\[160\]"),
        ({"gate": normal(5)}, r"gate: .* must have shape \(rows, columns\)"),
        ({"activation": "swish"}, "activation must be one of identity, silu"),
    ],
)
def test_a_recipe_says_what_was_expected(changes, message):
    with pytest.raises(ValueError, match=message):
        moeblas.MoELayer(moeblas.Recipe(moeblas.Experts(**vars(make_experts()) | changes), moeblas.Routing(TOP_K)))


def odd_values():
    yield from (None, True, -1, 0, 2**31 - 1, 2**70, 0.5, float("nan"))
    yield from ("", "cpu", "a\0b", "\udcff", b"x", [], [1, 2])
    yield from (object(), np.ndarray, pathlib.Path("/dev/null"), moeblas.Weights(normal(4, 32)), make_experts(1))
    shapes = [(), (0,), (3,), (6,), (3, 0), (0, 96), (3, 2), (3, 96), (6, 160), (3, 2, 96), (6, 1, 54), (1,) * 40]
    for shape, dtype in itertools.product(shapes, ["f4", "f2", "i4", "i8", "u1"]):
        values = np.full(shape, 100, dtype)
        yield values
        if values.ndim in (2, 3) and values.size:
            yield from (values[::-1], values.T, np.broadcast_to(values[:1], (4096, *shape[1:])))
            yield np.frombuffer(b"\1" + values.tobytes(), dtype, offset=1).reshape(shape)
    yield from (X.astype(dtype) for dtype in (">f4", object, "U3", "c8", bool))
    yield from (X * np.nan, np.full((3, 2), -(2**31), np.int32), np.empty((2**40, 0), np.float32))
    yield moeblas.Quantized("q4_0", np.broadcast_to(np.zeros(54, np.uint8), (6, 160, 54)))
    yield moeblas.Quantized("q4_0", np.zeros((6, 160, 54), np.int64))


def test_nothing_crashes(make_model):
    """Each argument of each call, in turn, is each of some 250 odd values."""
    recipe, model = make_recipe("everything"), moeblas.Model(make_model())
    stack, matrix = moeblas.Weights(recipe.experts.up), moeblas.Weights(normal(6, HIDDEN))
    routing = dict(top_k=2, scoring="sigmoid", renormalize=True, scale=1.0, groups=0, groups_used=0)
    optional = ["bias", "scales", "gate", "gate_bias", "gate_scales", "routing_weights", "out"]
    calls = [
        (moeblas.MoELayer(recipe), dict(x=X, ids=IDS, weights=SHARES, addend=X, out=None)),
        (moeblas.gemm, dict(x=X, weights=matrix, bias=None, precision="auto", out=None)),
        (moeblas.moe_gemm, dict(x=X, weights=stack, ids=IDS, activation="silu", limit=1, **dict.fromkeys(optional))),
        (moeblas.route, dict(logits=X, routing=recipe.routing, selection_bias=None, expert_scale=None, device=None)),
        (lambda **fields: moeblas.route(X, moeblas.Routing(**fields)), routing),
        (moeblas.sort, dict(ids=IDS, experts=EXPERTS)),
        (moeblas.quantize, dict(values=X, type="q4_0")),
        (moeblas.dequantize, dict(weights=recipe.experts.up)),
        (
            lambda **fields: moeblas.dequantize(moeblas.Quantized(**fields)),
            dict(type="q4_0", blocks=recipe.experts.up.blocks, columns=HIDDEN),
        ),
        (moeblas.Weights, dict(weights=X, device="cpu")),
        (stack.expand, dict(out=np.empty((1, 160, HIDDEN), np.float32), first=0)),
        (lambda **fields: moeblas.MoELayer(moeblas.Recipe(**fields))(X), vars(recipe)),
        (
            lambda **fields: moeblas.MoELayer(moeblas.Recipe(moeblas.Experts(**fields), recipe.routing))(X, IDS),
            vars(recipe.experts),
        ),
        (lambda path: moeblas.Model(path), dict(path=make_model())),
        (model.recipe, dict(layer=0, experts=[1], type=None)),
        (model.values, dict(name="output_norm.weight", shape=None)),
        (model.tensor, dict(name="output.weight")),
        (model.setting, dict(key="general.name")),
    ]
    values, refused = list(odd_values()), 0
    for call, arguments in calls:
        call(**arguments)
        for name, value in itertools.product(arguments, values):
            try:
                call(**arguments | {name: value})
            except ORDINARY:
                refused += 1
    assert refused > 10 * len(values)
