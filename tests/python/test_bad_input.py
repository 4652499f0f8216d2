"""Bad input gets one quick line that names the cause, a failing status and no output file."""

import os
import resource
import struct

import numpy as np
import pytest
from ml_dtypes import bfloat16

import checkpoints
from support import attempt, entry, header, key, limit, moeblas, normal, refusal, text


@pytest.fixture
def refused(model, x_file, tmp_path):
    def run(*args, file=model, x=x_file, layer=0, output=tmp_path / "y.npy", **options):
        before = sorted(tmp_path.rglob("*"))
        message = refusal("run", file, "--layer", layer, "--input", x, "--output", output, *args, **options)
        assert sorted(tmp_path.rglob("*")) == before
        return message

    return run


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="bad"):
        with open(tmp_path / name, "wb") as file:
            np.save(file, contents) if isinstance(contents, np.ndarray) else file.write(contents)
        return tmp_path / name

    return save


HUGE = struct.pack("<Q", 2**62)
ROOM = bytes(4096)
BAD_MODELS = {
    "empty": (b"", "empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 18556686\n", "Git LFS pointer"),
    "html": (b"<!DOCTYPE html><html>Not found", "web page"),
    "safetensors": (text(b'{"__metadata__":{}}')[:-1], "safetensors"),
    "other": (b"\x1b[2Jabc", "not a GGUF file"),
    "version": (header(version=9), "version 9"),
    "big-endian": (header(version=3 << 24), "big-endian"),
    "tensor count": (header(tensors=2**60), f"tensor count of {2**60}"),
    "key count": (header(keys=2**60), f"key count of {2**60}"),
    "too few tensors": (header(tensors=1000000), "truncated"),
    "name length": (header(keys=1) + HUGE, "name length"),
    "string length": (header(keys=1) + key(b"k", 8, HUGE), "string length"),
    "array length": (header(keys=1) + key(b"k", 9, struct.pack("<I", 10) + HUGE), "array length"),
    "nesting": (header(keys=1) + key(b"k", 9, struct.pack("<IQ", 9, 1) * 100000), "nested"),
    "value type": (header(keys=1) + key(b"k", 99, b""), "unknown type 99"),
    "key twice": (header(keys=2) + 2 * key(b"k", 0, b"\0"), "twice"),
    "alignment": (header(keys=1) + key(b"general.alignment", 4, bytes(4)), "alignment is 0"),
    "part count": (header(keys=1) + key(b"split.count", 10, HUGE), "split.count"),
    "rank": (header(1) + text(b"t") + struct.pack("<I", 2**31), "dimension count"),
    "dimensions": (header(1) + entry(b"t", 2**32, 2**32) + ROOM, "limit of 2^48 values"),
    "empty dimensions": (header(1) + entry(b"t", 0, 2**40, 2**40) + ROOM, "limit of 2^48 values"),
    "partial block": (header(1) + entry(b"t", 33, kind=2) + ROOM, "multiple of 32"),
    "offset": (header(1) + entry(b"t", 8, offset=2**64 - 32) + ROOM, "offset"),
    "overlap": (header(2) + entry(b"a", 64) + entry(b"b", 64, offset=32) + ROOM, "inside another tensor"),
    "tensor twice": (header(2) + entry(b"a", 8) + entry(b"a", 8, offset=32) + ROOM, "twice"),
    "layer number": (header(1) + entry(b"blk.4000000000.ffn_up.weight", 8) + ROOM, "limit of 4096 layers"),
}


@pytest.mark.parametrize(("contents", "cause"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_bad_models(refused, saved, contents, cause):
    file = saved(contents)
    assert cause in refused(file=file, **limit(resource.RLIMIT_DATA, 256 << 20))
    for command in ("inspect", "check", "bench"):
        assert cause in refusal(command, file)


def test_a_type_from_the_future_can_still_be_listed(saved):
    assert "unknown_999" in moeblas("inspect", saved(header(1) + entry(b"t", 256, kind=999) + ROOM))


@pytest.mark.parametrize("length", [4, 10, 24, 300, 9000, 100000, -1])
def test_a_cut_off_download(refused, saved, model, length):
    assert "truncated" in refused(file=saved(model.read_bytes()[:length]))


def test_random_damage_to_a_header_never_crashes(saved, make_model, x_file, tmp_path):
    good = make_model("deepseek2", vocab=259).read_bytes()
    places = np.r_[4 : good.index(b"tokenizer."), good.index(b"token_embd") : good.index(b"output_norm")]
    random = np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(good)
        for place in random.choice(places, 2):
            damaged[place] = random.choice([0, 1, 2, 255, random.integers(256)])
        result = attempt("run", saved(damaged), "--layer", 1, "--input", x_file, "--output", tmp_path / "y.npy")
        assert (result.returncode, result.stderr[:9]) in [(0, ""), (1, "moeblas: ")]


def test_what_is_not_a_file(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "No such file" in refused(file=tmp_path / "absent.gguf")
    assert "directory" in refused(file=tmp_path)
    assert "pipe" in refused(file=tmp_path / "pipe")
    assert "No such file" in refused(x=tmp_path / "absent.npy")
    assert "directory" in refused(x=tmp_path)


def npy(description):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(description)) + description


BAD_ARRAYS = {
    "width": (normal(5, 255), "[5, 255], where [..., 256] was expected"),
    "transposed": (normal(256, 5), "[256, 5], where [..., 256] was expected"),
    "scalar": (np.array(1.0), "shape []"),
    "integers": (np.ones((5, 256), np.int64), "<i8"),
    "complex": (np.ones((5, 256), np.complex64), "<c8"),
    "objects": (np.array([None]), "|O"),
    "records": (np.zeros(3, "f4,f4"), "records"),
    "empty": (b"", "empty"),
    "text": (b"1.0,2.0,3.0\n", "not a NumPy"),
    "npz": (b"PK\3\4 and so on", ".npz"),
    "no values": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (99999999999, 256)}"), "truncated"),
    "overflow": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (4294967296, 4294967296)}"), "shape"),
    "negative": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (-1, 256)}"), "shape"),
    "order": (npy(b"{'descr': '<f4', 'fortran_order': 1, 'shape': (0, 256)}"), "not True or False"),
    "axes": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (" + b"1, " * 64 + b"256)}"), "shape"),
    "no shape": (npy(b"{'descr': '<f4', 'fortran_order': False}"), "no shape"),
    "header length": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "header of 4294967295 bytes"),
}


@pytest.mark.parametrize(("contents", "cause"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
def test_bad_arrays(refused, saved, contents, cause):
    assert cause in refused(x=saved(contents), **limit(resource.RLIMIT_DATA, 256 << 20))


def test_bad_routing(refused, saved):
    ids, weights = saved(np.zeros((5, 2), int), "ids"), saved(np.ones((5, 2)), "weights")
    assert "--weights" in refused("--ids", ids)
    assert "--ids" in refused("--weights", weights)
    assert "integer" in refused("--ids", weights, "--weights", weights)
    assert "[4, 2], where [5, 2]" in refused("--ids", saved(np.zeros((4, 2), int)), "--weights", weights)
    assert "[5, 3], where [5, 2]" in refused("--ids", ids, "--weights", saved(np.ones((5, 3))))


@pytest.mark.parametrize("layer", [2, -1, 2**31 - 1])
def test_a_layer_that_is_not_there(refused, layer):
    assert f"layer {layer}: the model has no such layer (layers with experts: 0-1)" in refused(layer=layer)


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "cpu:x"])
def test_a_missing_device(refused, model, device):
    name = device.split(":")[0]
    assert name in refused("--device", device).lower()
    for command in (["devices"], ["inspect", model], ["check"], ["bench", model, "--json"]):
        assert name in refusal(*command, "--device", device).lower()


def test_an_unknown_instruction_set(refused):
    assert "MOEBLAS_ISA" in refused(env=os.environ | {"MOEBLAS_ISA": "mmx"})


@pytest.mark.parametrize("option", [("--threads", "-1"), ("--threads", "many"), ("--activations", "f8"), ("--fast",)])
def test_bad_options(refused, option):
    assert option[0] in refused(*option)


def test_bad_tensors(model, x_file, tmp_path):
    command = ("gemm", model, "--input", x_file, "--output", tmp_path / "y.npy", "--tensor")
    assert 'no tensor named "nothing"' in refusal(*command, "nothing")
    assert "--expert, from 0 to 7" in refusal(*command, "blk.0.ffn_up_exps.weight")
    assert "--expert, from 0 to 7" in refusal(*command, "blk.0.ffn_up_exps.weight", "--expert", 8)
    assert not (tmp_path / "y.npy").exists()


def test_outputs_that_cannot_be_written(refused, x_file, tmp_path):
    assert "No such file" in refused(output=tmp_path / "absent/y.npy")
    assert "Is a directory" in refused(output=tmp_path)
    assert "Not a directory" in refused(output=x_file / "y.npy")


def test_a_write_that_fails_half_way_keeps_the_old_output(refused, saved):
    output = saved(b"old", "y.npy")
    assert "too large" in refused(output=output, **limit(resource.RLIMIT_FSIZE, 1000))
    assert output.read_bytes() == b"old"


def test_a_model_is_never_overwritten(refused, saved, model):
    copy = saved(model.read_bytes())
    assert "is a model" in refused(file=copy, output=copy)
    assert copy.read_bytes() == model.read_bytes()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer.json"])
def test_no_file_of_a_checkpoint_is_overwritten(refused, saved, tmp_path, name):
    folder = checkpoints.Checkpoint(checkpoints.floats(np.float32), hidden=256).save(tmp_path / "model", shards=2)
    # As in a download cache, the folder may hold a link.
    (folder / "tokenizer.json").symlink_to(saved(b"{}", "blob"))
    (tmp_path / "link").symlink_to(folder / name)
    contents = (folder / name).read_bytes()
    for output in (folder / name, (folder / name).resolve(), tmp_path / "link"):
        assert "is a file of the model" in refused(file=folder, layer=1, output=output)
    assert (folder / name).read_bytes() == contents
    for _ in range(2):
        moeblas("run", folder, "--layer", 1, "--input", tmp_path / "x.npy", "--output", folder / "y.bin")


def test_a_descriptor_that_cannot_be_written(refused, x_file):
    assert "Bad file descriptor" in refused(output="/dev/fd/77")
    with x_file.open("rb") as file:
        assert "Bad file descriptor" in refused(output="/dev/stdin", stdin=file)


def test_bfloat16_is_named(refused, saved):
    assert "convert bfloat16" in refused(x=saved(normal(2, 256).astype(bfloat16)))
