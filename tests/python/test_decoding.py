"""Every weight type against the gguf package, ggml or NumPy, on random bit patterns."""

import numpy as np
import pytest

from library import Tensor, block, decode, dequantize, e4m3_values, empty_blocks, library
from support import OWN_TYPES, TYPES, Contents, normal, row_errors


def random_blocks(kind, rows, columns):
    return np.random.default_rng(block(kind)[0]).integers(0, 256, empty_blocks(kind, (rows, columns)).shape, np.uint8)


def decoded_elsewhere(blocks, kind, columns):
    with np.errstate(all="ignore"):
        return decode(blocks, kind, columns)


def test_every_type_of_the_library_is_listed():
    assert library().moeblas_type_count() == len(TYPES + OWN_TYPES)


@pytest.mark.parametrize("kind", TYPES + OWN_TYPES)
def test_decoding_agrees_bit_for_bit(kind):
    columns = 1024 - (32 if kind in OWN_TYPES else 0)
    blocks = random_blocks(kind, 1024, columns)
    values = dequantize(Tensor(block(kind)[0], 1, 1024, columns, blocks.ctypes.data))[0]

    expected = decoded_elsewhere(blocks, kind, columns)
    # Which NaN an operation yields is the processor's choice.
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(values), numbers)
    np.testing.assert_array_equal(values.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])


@pytest.mark.parametrize("borrow", [[], ["--borrow"]], ids=["packed", "borrowed"])
@pytest.mark.parametrize("kind", TYPES)
def test_the_identity_brings_the_weights_back(compute, tmp_path, kind, borrow):
    """The whole way from a file through the packer and the f32 kernel."""
    blocks = random_blocks(kind, 400, 256)
    sizes = np.abs(decoded_elsewhere(blocks, kind, 256))
    # A row with an infinity or a NaN is NaN throughout, so take those out block by block.
    _, block_values, block_bytes = block(kind)
    blocks.reshape(-1, block_bytes)[~(sizes.reshape(-1, block_values).max(axis=1) < np.float32(1e30))] = 0
    contents = Contents()
    contents.set_tensor("w", blocks, kind)

    file = contents.save(tmp_path / "w.gguf")
    result = compute("gemm", file, np.eye(256, dtype=np.float32), "--tensor", "w", "--activations", "f32", *borrow)
    np.testing.assert_array_equal(result.T, decoded_elsewhere(blocks, kind, 256))


def test_f8_experts_take_the_scales_beside_them(run, make_model, tmp_path):
    """As llama.cpp's converter writes an FP8 model: a scale for each expert, and one for its input that is not used."""
    stored, widened = Contents(make_model()), Contents(make_model())
    for seed, stem in enumerate(f"blk.1.ffn_{name}_exps" for name in ("gate", "up", "down")):
        codes, scales = random_blocks("f8_e4m3", 8 * 256, 256).reshape(8, 256, 256) & 0xFE, normal(8, seed=seed) / 2000
        stored.set_tensor(f"{stem}.weight", codes, "f8_e4m3")
        stored.set_tensor(f"{stem}.scale", scales)
        stored.set_tensor(f"{stem}.input_scale", np.full(8, 5, np.float32))
        widened.set_tensor(f"{stem}.weight", e4m3_values()[codes] * scales[:, None, None])
    x = normal(9, 256)
    expected = run(widened.save(tmp_path / "f32.gguf"), x, "--activations", "f32")
    assert row_errors(run(stored.save(tmp_path / "f8.gguf"), x, "--activations", "f32"), expected).max() < 2e-5
