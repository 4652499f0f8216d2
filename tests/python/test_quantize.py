"""The quantizers, against the usual one for each type."""

import gguf
import numpy as np
import pytest

from library import Refused, block, decode, e4m3_values, empty_blocks, ggml_row, quantize
from support import LLAMA, NEWER_TYPES, normal

KINDS = ["q1_0", "q2_0", "q4_0", "q8_0", "q4_k", "q6_k", "mxfp4", "int4_g32", "int4_g128", "fp8"]


def usual(values, kind):
    """ggml's quantizer; for int4, the minimum and maximum of each group; for FP8, blocks of 128 x 128."""
    if kind == "fp8":
        tiles = values.reshape(-1, 128, values.shape[1] // 128, 128)
        scale = np.abs(tiles).max(axis=(1, 3), keepdims=True) / 448
        sizes = e4m3_values()[:127]
        nearest = sizes[np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(tiles) / scale)]
        return (np.sign(tiles) * nearest * scale).reshape(values.shape)
    if kind.startswith("int4"):
        groups = values.reshape(-1, block(kind)[1])
        least, most = groups.min(axis=1, keepdims=True).clip(max=0), groups.max(axis=1, keepdims=True).clip(min=0)
        scale = ((most - least) / 15).astype(np.float16).astype(np.float32).clip(min=2**-24)
        zero = np.round(-least / scale).clip(0, 15)
        return (scale * ((np.round(groups / scale) + zero).clip(0, 15) - zero)).reshape(values.shape)
    if kind in NEWER_TYPES or kind.endswith("_k"):
        where = {} if kind in NEWER_TYPES else {"folder": LLAMA.parent}
        size = empty_blocks(kind, values.shape).size
        blocks = ggml_row(f"quantize_row_{kind.replace('k', 'K')}_ref", values, values.size, size, **where)
    else:
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[kind.upper()])
    return decode(blocks, kind, values.shape[1])


def samples(name):
    random, values = np.random.default_rng(0), normal(128, 1024) * 0.02
    return {
        "gaussian": values,
        "heavy tails": random.standard_t(3, values.shape) * 0.02,
        "uniform": random.uniform(-1, 1, values.shape),
        "outlier channels": values * np.where(np.arange(1024) % 200 == 100, 30, 1),
        "positive": np.abs(values) + 0.01,
        "sparse": values * (random.random(values.shape) < 0.1),
        "tiny": values * 1e-3,
    }[name].astype(np.float32)


def error(values, exact):
    return np.linalg.norm(values.astype(np.float64) - exact) / np.linalg.norm(exact.astype(np.float64))


@pytest.mark.parametrize(
    "name", ["gaussian", "heavy tails", "uniform", "outlier channels", "positive", "sparse", "tiny"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_is_no_worse_than_the_usual_quantizers(kind, name):
    values = samples(name)
    ours, theirs = error(decode(quantize(values, kind), kind, 1024), values), error(usual(values, kind), values)
    print(f"{kind:10} {name:17} {ours:.5f} {theirs:.5f} {ours / theirs:.3f}")
    assert ours <= theirs


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_stay_zeros_and_specks_stay_small(kind):
    assert not decode(quantize(np.zeros((2, 256), np.float32), kind), kind, 256).any()
    for size in 1e-44, 1e-38, 1e-30, 1e-12:
        assert np.abs(decode(quantize(normal(2, 256) * np.float32(size), kind), kind, 256)).max() < max(
            10 * size, 1e-36
        )


@pytest.mark.parametrize(("kind", "levels"), [("q1_0", [-1, 1]), ("q2_0", [-1, 0, 1])])
def test_binary_and_ternary_weights_are_kept_exactly(kind, levels):
    scales = (normal(64, 1) * 10.0 ** np.linspace(-6, 4, 64)[:, None]).astype(np.float16)
    values = np.float32(np.random.default_rng(0).choice(levels, (64, 256)) * scales)
    np.testing.assert_array_equal(decode(quantize(values, kind), kind, 256), values)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in NEWER_TYPES])
def test_large_weights_keep_their_precision(kind):
    values = normal(8, 256) * np.float32(2.0**118 if kind in ("mxfp4", "fp8", "int4_g128") else 2.0**16)
    assert error(decode(quantize(values, kind), kind, 256), values) < 0.13


@pytest.mark.parametrize("kind", KINDS)
def test_neither_threads_nor_the_float_type_change_the_result(kind):
    values = normal(3, 100, 512).astype(np.float16)
    np.testing.assert_array_equal(
        quantize(values, kind, threads=1), quantize(values.astype(np.float32), kind, threads=3)
    )


@pytest.mark.parametrize("kind", ["fp8", "int4_g128"])
def test_a_row_may_end_inside_a_block(kind):
    values = normal(5, 160)
    np.testing.assert_array_equal(quantize(values, kind), quantize(np.pad(values, ((0, 0), (0, 96))), kind))


@pytest.mark.parametrize(
    ("value", "words"), [(np.nan, "nan, and only finite"), (-np.inf, "-inf"), (1e9, "q4_0 holds none")]
)
def test_a_bad_weight_is_refused_with_its_position(value, words):
    values, blocks = normal(3, 400, 256), empty_blocks("q4_0", (3, 400, 256))
    values[1, 399, 17] = values[2, 0, 0] = value
    with pytest.raises(Refused, match=f"expert 1, row 399, column 17 is .*{words}"):
        quantize(values, "q4_0", blocks=blocks)
    assert not blocks.any()


def test_other_requests_are_refused():
    with pytest.raises(Refused, match=r"no quantizer for iq2_s \(there is for q1_0, "):
        quantize(normal(1, 256), "iq2_s")
    with pytest.raises(Refused, match="multiple of 256 values, but they hold 96"):
        quantize(normal(1, 96), "q4_k")
    with pytest.raises(Refused, match="bytes must be the result's 18, but is 17"):
        quantize(normal(1, 32), "q4_0", blocks=np.zeros(17, np.uint8))
