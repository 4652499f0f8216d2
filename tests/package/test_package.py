"""The package on NumPy and DLPack arrays in host memory."""

import gc
import pickle
import subprocess
import sys
import threading
import tracemalloc

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

import checkpoints
import moeblas
from blocks import EXPERTS, HIDDEN, TOP_K, WIDTH, awkward_ids, error, make_experts, make_recipe, normal
from support import moeblas as command

# OpenCL takes the same path as Vulkan, and its driver for CPUs needs a minute to compile.
TAKE_HOST_ARRAYS = [info.name for info in moeblas.devices() if info.name.startswith(("cpu", "vulkan"))]
everywhere = pytest.mark.parametrize("where", TAKE_HOST_ARRAYS)


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(np.from_dlpack(array))


def silu(g):
    return g / (1 + np.exp(-g))


def test_import_leaves_torch_alone():
    subprocess.run([sys.executable, "-c", "import moeblas, sys; assert 'torch' not in sys.modules"], check=True)


def test_devices():
    assert moeblas.devices()[0].name == "cpu"
    with pytest.raises(RuntimeError, match="(?i)cuda"):
        moeblas.MoELayer(make_recipe(), "cuda:99")
    with pytest.raises(ValueError, match='must be cpu.*but is "tpu"'):
        moeblas.MoELayer(make_recipe(), "tpu")


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen2moe", "gpt-oss", "deepseek2"])
@pytest.mark.parametrize("borrow", [False, True])
def test_a_file_gives_what_the_command_gives(make_model, architecture, borrow, tmp_path):
    np.save(tmp_path / "x.npy", x := normal(5, 256))
    command(
        "run", make_model(architecture), "--layer", 1, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"
    )
    layer = moeblas.MoELayer.from_file(make_model(architecture), layer=1, borrow=borrow)
    gc.collect()
    assert error(layer(x), np.load(tmp_path / "y.npy")) < 1e-6


@pytest.mark.parametrize("dialect", [checkpoints.nvfp4("modelopt"), checkpoints.gptq(32, act_order=True)])
def test_a_folder_with_scales_or_orders(dialect, tmp_path):
    checkpoint, x = checkpoints.Checkpoint(dialect), normal(5, 192)
    layer = moeblas.MoELayer.from_file(checkpoint.save(tmp_path), layer=1, precision="f32")
    assert error(layer(x), checkpoint.expected(x)) < 2e-5
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_model(make_model, tmp_path):
    model = moeblas.Model(make_model("deepseek2", "f16", dense=1))
    assert (model.format, model.architecture, model.moe_layers) == ("gguf", "deepseek2", (1,))
    assert [model.setting(key) for key in ("deepseek2.expert_count", "general.name", "?")] == [
        8,
        "random deepseek2",
        None,
    ]
    up = moeblas.dequantize(model.tensor("blk.1.ffn_up_exps.weight"))
    assert np.array_equal(up, model.values("blk.1.ffn_up_exps.weight"))
    chosen, expected = model.recipe(1, experts=[5, 2], type="q8_0").experts, moeblas.quantize(up[[5, 2]], "q8_0")
    assert np.array_equal(chosen.up.blocks, expected.blocks)
    assert np.array_equal(model.recipe(1).experts.select([5, 2]).quantize("q8_0").up.blocks, expected.blocks)
    with pytest.raises(ValueError, match="dense"):
        model.recipe(0)
    with pytest.raises(FileNotFoundError):
        moeblas.Model(tmp_path / "absent.gguf")
    (tmp_path / "text.gguf").write_bytes(b"\xff" * 100)
    with pytest.raises(OSError, match="text.gguf"):
        moeblas.Model(tmp_path / "text.gguf")


@everywhere
def test_a_layer_from_arrays(where):
    recipe, x, ids = make_recipe(), normal(2, 4, HIDDEN), awkward_ids(8).reshape(2, 4, TOP_K)
    weights = normal(2, 4, TOP_K, seed=1)
    gate, up, down = (moeblas.dequantize(getattr(recipe.experts, name)) for name in ("gate", "up", "down"))
    expected = x + sum(
        (weights * (ids == e)).sum(-1, keepdims=True) * ((silu(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T)
        for e in range(EXPERTS)
    )
    floats = moeblas.Recipe(moeblas.Experts(gate=gate, up=up, down=down), recipe.routing)
    for each in (recipe, floats):
        assert error(moeblas.MoELayer(each, where, precision="f32")(x, ids, weights, addend=x), expected) < 2e-5


@everywhere
def test_results_are_of_the_kind_that_came(where):
    layer, x = moeblas.MoELayer(make_recipe(), where), normal(3, HIDDEN)
    expected = layer(x)
    assert layer(x.astype(np.float16)).dtype == np.float16
    assert np.array_equal(layer(x[1]), expected[1])
    assert layer(x[:0]).shape == (0, HIDDEN)
    assert np.array_equal(layer(Foreign(x)).values, expected)
    assert np.array_equal(layer(memoryview(x)), expected)
    wide = np.zeros((3, 2 * HIDDEN), np.float32)
    assert layer(x, out=(out := wide[:, HIDDEN:])) is out
    assert np.array_equal(out, expected) and not wide[:, :HIDDEN].any()
    assert isinstance(moeblas.dequantize(moeblas.quantize(Foreign(x), "q8_0")), Foreign)


def test_numpys_other_floats():
    layer, x = moeblas.MoELayer(make_recipe()), normal(4, HIDDEN).astype(bfloat16)
    wide = x.astype(np.float32)
    y = layer(x)
    assert y.dtype == bfloat16
    np.testing.assert_array_equal(y, layer(wide).astype(bfloat16))
    np.testing.assert_array_equal(layer(wide, out=np.empty_like(x)), y)
    np.testing.assert_array_equal(moeblas.dequantize(moeblas.Weights(x).unpack()), wide)

    records = np.zeros(4, [("flag", "u1"), ("state", "f4", HIDDEN)])
    records["state"] = wide
    ids = awkward_ids(4)
    for same in (wide.astype(">f4"), records["state"]):
        np.testing.assert_array_equal(layer(same, ids.astype(">i8")), layer(wide, ids))
        np.testing.assert_array_equal(moeblas.quantize(same, "q8_0").blocks, moeblas.quantize(x, "q8_0").blocks)


@everywhere
def test_a_long_call_goes_in_pieces(where):
    tokens, experts = 4099 if where == "cpu" else 16387, moeblas.Weights(normal(EXPERTS, 8, 32), where)
    x, ids, shares = normal(tokens, TOP_K, 32), awkward_ids(tokens), normal(tokens, TOP_K, seed=1)
    narrow = moeblas.Experts(up=normal(EXPERTS, 32, 32), down=normal(EXPERTS, 32, 32, seed=1))
    layer, matrix = (
        moeblas.MoELayer(moeblas.Recipe(narrow, moeblas.Routing(TOP_K)), where),
        moeblas.Weights(x[0], where),
    )
    for call in (
        lambda at: layer(x[at, 0], ids[at], shares[at], addend=x[at, 1].astype(np.float16)),
        lambda at: moeblas.gemm(x[at, 1], matrix),
        lambda at: moeblas.moe_gemm(x[at], experts, ids[at]),
        lambda at: moeblas.moe_gemm(x[at, 0], experts, ids[at], routing_weights=shares[at]),
    ):
        assert error(call(slice(None)), np.concatenate([call(slice(3000)), call(slice(3000, None))])) < 1e-6


def test_no_piece_overwrites_a_later_ones_input():
    layer, rows = moeblas.MoELayer(make_recipe()), normal(8000, HIDDEN)
    with pytest.raises(ValueError, match="must not overlap"):
        layer(rows[:5000], out=rows[3000:])
    expected = layer(rows)
    np.testing.assert_array_equal(layer(rows, out=rows), expected)


def test_kernels_can_be_chosen(monkeypatch):
    monkeypatch.setenv("MOEBLAS_ISA", "none")
    assert "portable" in moeblas.MoELayer(make_recipe(), kernels="portable").kernels
    with pytest.raises(ValueError, match='kernels is "mmx", but .* only .*portable'):
        moeblas.Weights(normal(4, 32), kernels="mmx")


def test_a_device_that_cannot_be_used_is_listed_apart(monkeypatch):
    names = [name for name in TAKE_HOST_ARRAYS if name.startswith("vulkan")]
    if not names:
        pytest.skip("there is no Vulkan device")
    monkeypatch.setenv("MOEBLAS_VULKAN_KERNELS", "none")
    assert not set(names) & {info.name for info in moeblas.devices()}
    assert "MOEBLAS_VULKAN_KERNELS must be one of" in moeblas.unusable_devices()[names[0]]
    assert f"\nCannot use {names[0]}: MOEBLAS_VULKAN_KERNELS must be one of" in command("devices")


def test_nothing_is_copied():
    layer, x = moeblas.MoELayer(make_recipe()), normal(2000, 2 * HIDDEN)[:, :HIDDEN]
    x.flags.writeable, out = False, np.empty((2000, HIDDEN), np.float32)
    tracemalloc.start()
    layer(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10
    with pytest.raises(ValueError, match="overlap"):  # which only the caller's own memory can
        layer(out[:-1], out=out[1:])


def test_precisions_by_name():
    recipe, x = make_recipe(), normal(3, HIDDEN)
    assert np.array_equal(moeblas.MoELayer(recipe, precision="int8")(x), moeblas.MoELayer(recipe)(x))
    with pytest.raises(ValueError, match="the CPU has no bf16 activations"):
        moeblas.MoELayer(recipe, precision="bf16", kernels="portable")


def test_the_gil_is_released():
    """With no switching by time, this thread runs before the other ends only if that one lets go."""
    layer, x, done = moeblas.MoELayer(make_recipe()), normal(512, HIDDEN), []
    out, interrupted, interval = np.empty_like(x), False, sys.getswitchinterval()

    def work():
        for _ in range(2000):
            if not interrupted:
                layer(x, out=out)
        done.append(interrupted)

    sys.setswitchinterval(1000)
    try:
        (thread := threading.Thread(target=work)).start()
        interrupted = True
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert done == [True]


def test_threads_share_a_layer():
    layer, inputs = moeblas.MoELayer(make_recipe("everything")), [normal(50 * n + 1, HIDDEN, seed=n) for n in range(4)]
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: [layer(inputs[n]) for _ in range(10)]}))
        for n in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert all(np.array_equal(y, layer(inputs[n])) for n in range(4) for y in results[n])


@everywhere
def test_pickles_hold_the_portable_format(where):
    recipe, x = make_recipe("everything"), normal(3, HIDDEN)
    layer = moeblas.MoELayer(recipe, where, precision="f32")
    assert recipe.experts.up.blocks.tobytes() in (data := pickle.dumps(layer))
    assert np.array_equal(pickle.loads(data)(x), layer(x))
    assert error(layer.to("cpu")(x), layer(x)) < 2e-5
    weights = pickle.loads(pickle.dumps(moeblas.Weights(recipe.experts.up, where)))
    assert np.array_equal(weights.unpack().blocks, recipe.experts.up.blocks)


@pytest.mark.parametrize("type", moeblas.types())
def test_every_type_packs_and_unpacks(type):
    info = moeblas.types()[type]
    columns = 256 + info.columns_multiple
    blocks = np.random.default_rng(0).integers(0, 64, (2, 5, info.row_bytes(columns)), np.uint8)
    weights = moeblas.Weights(stored := moeblas.Quantized(type, blocks, columns))
    # By value, since random bytes may spell a ternary block in a way that no quantizer does.
    assert np.array_equal(moeblas.dequantize(weights.unpack()), moeblas.dequantize(stored))
    assert error(weights.expand(np.empty((1, 5, columns), np.float32), 1), moeblas.dequantize(stored)[1:]) < 1e-6


def test_a_type_is_named_in_any_case():
    stored = moeblas.quantize(normal(2, 64, 64), "Q4_0")
    assert stored.type == moeblas.Quantized("Q4_0", stored.blocks).type == "q4_0"
    assert moeblas.Experts(up=stored, down=stored).quantize("Q4_0").up is stored


def test_quantize_agrees_with_the_gguf_package():
    stored = moeblas.quantize(normal(3, 128, 64)[:, ::2], "q8_0")
    assert stored.shape == (3, 64, 64)
    assert np.array_equal(moeblas.dequantize(stored), gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType.Q8_0))
    assert error(moeblas.dequantize(stored), normal(3, 128, 64)[:, ::2]) < 1e-2


@everywhere
def test_gemm(where):
    stored, x, bias = moeblas.quantize(normal(40, 256), "q4_k"), normal(2, 9, 256, seed=1), normal(40)
    weights, expected = moeblas.Weights(stored, where), x @ moeblas.dequantize(stored).T + bias
    assert error(moeblas.gemm(x, weights, bias, precision="f32"), expected) < 1e-5
    assert error(moeblas.gemm(x, weights, bias), expected) < 6e-3


@everywhere
def test_route_and_sort(where):
    logits = normal(30, 16)
    ids, weights = moeblas.route(logits, moeblas.Routing(3, scoring="sigmoid", scale=2), device=where)
    assert np.array_equal(ids, np.argsort(-logits)[:, :3])
    assert error(weights, 2 / (1 + np.exp(-np.take_along_axis(logits, ids, 1)))) < 1e-6
    offsets, positions = moeblas.sort(np.array([[2, 0], [2**32, 2], [-1, 0]]), 3, device=where)
    assert (offsets.tolist(), positions.tolist()) == ([0, 2, 2, 4], [1, 5, 0, 3, 0, 0])


@everywhere
def test_moe_gemm_makes_a_layer(where):
    experts, x, ids, shares = make_experts(), normal(9, HIDDEN), awkward_ids(9), normal(9, TOP_K)
    gate, up, down = (moeblas.Weights(stack, where) for stack in (experts.gate, experts.up, experts.down))
    hidden = moeblas.moe_gemm(x, up, ids, gate=gate, activation="silu", precision="f32")
    assert hidden.shape == (9, TOP_K, WIDTH)
    assert not hidden[(ids < 0) | (ids >= EXPERTS)].any()
    y = moeblas.moe_gemm(hidden, down, ids, routing_weights=shares, precision="f32")
    assert error(y, moeblas.MoELayer(make_recipe(), precision="f32")(x, ids, shares)) < 2e-5
