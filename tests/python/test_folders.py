"""The forms that model folders take, and their faults."""

import json
import os
import resource
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    BLOCK,
    UP,
    Checkpoint,
    X,
    floats,
    gptq,
    plain_int8,
)
from library import Model, Refused
from support import moeblas, normal, refusal, row_errors


def test_any_of_its_files_opens_a_model(plain, agrees, tmp_path):
    for file in plain.save(tmp_path / "model", shards=2).iterdir():
        agrees(file, plain.expected(X))
    (tmp_path / "model/model.safetensors.index.json").unlink()
    agrees(tmp_path / "model", plain.expected(X))


def test_the_files_that_transformers_would_take(plain, agrees, refused, tmp_path):
    """Saving again leaves an older model's files beside the new ones."""
    older = Checkpoint(floats(np.float32), width=96)
    folder = plain.save(older.save(tmp_path / "model", shards=2))
    for path in folder, folder / "config.json", folder / "model.safetensors":
        agrees(path, plain.expected(X))
    config = older.config | {"transformers_weights": "model.safetensors.index.json"}
    (folder / "config.json").write_text(json.dumps(config))
    agrees(folder, older.expected(X))
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "../model/model.safetensors"}))
    assert "not a file inside the model's folder" in refused(folder)

    folder = plain.save(older.save(tmp_path / "shards", shards=2), shards=3)
    agrees(folder, plain.expected(X))
    (folder / "model.safetensors.index.json").unlink()
    assert "another shard has it too" in refused(folder)


def test_the_index_overrules_what_a_reused_shard_still_holds(plain, agrees, tmp_path):
    """A quantized model keeps its source's shard for the tensors that have not changed."""
    old = (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/old.safetensors")
    new = Checkpoint(gptq(32))
    new.tensors[BLOCK + "gate.weight"] = new.tensors[BLOCK + "gate.weight"][::-1]
    new.exact[BLOCK + "gate"] = new.exact[BLOCK + "gate"][::-1]
    new.tensors = {name: tensor for name, tensor in new.tensors.items() if name.startswith(BLOCK)}
    (new.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/new.safetensors")
    places = dict.fromkeys(new.tensors, "new.safetensors") | {"model.layers.0.self_attn.q_proj.weight": old.name}
    del places[UP + "scales"]  # which lies with its kin, and so counts
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    agrees(tmp_path / "model", new.expected(X))
    assert UP + "weight" not in moeblas("inspect", tmp_path / "model", "--tensors")


@pytest.mark.parametrize("name", ["model-{:05}-of-00011.safetensors", "model-{}-of-11.safetensors"])
@pytest.mark.parametrize("missing", [1, 9, 11])
def test_a_missing_shard_without_an_index(plain, agrees, refused, tmp_path, name, missing):
    folder = plain.save(tmp_path / "model", shards=11)
    (folder / "model.safetensors.index.json").unlink()
    for number, shard in enumerate(sorted(folder.glob("*.safetensors")), 1):
        shard.rename(folder / name.format(number))
    agrees(folder, plain.expected(X))
    (folder / name.format(missing)).unlink()
    assert name.format(missing) in refused(folder)


def test_a_missing_layer_among_shards_without_numbers(plain, agrees, refused, tmp_path):
    plain.config["num_hidden_layers"] = 3
    shard = (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "model/layers-1.safetensors")
    assert "no shard with layer 2 of 3" in refused(tmp_path / "model")
    agrees(shard, plain.expected(X))


def test_which_keys_count(plain, agrees, tmp_path):
    """A layer's own value, the last of two, and not the text_config of a model that has none."""
    plain.config |= {"num_experts_per_tok": 1, "text_config": {"model_type": "mixtral"}}
    plain.config["per_layer_config"] = {"1": {"num_experts_per_tok": 2, "norm_topk_prob": False}}
    file = plain.save(tmp_path / "model") / "config.json"
    file.write_text(file.read_text()[:-1] + ', "per_layer_config": {"01": {"num_experts_per_tok": 2}}}')
    agrees(tmp_path / "model", plain.expected(X))


def test_links_as_a_model_cache_makes_them(plain, agrees, tmp_path):
    (tmp_path / "blobs").mkdir()
    folder = plain.save(tmp_path / "снимок 1", shards=2)
    for index, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blobs/{index}")
        file.symlink_to(f"../blobs/{index}")
    agrees(folder, plain.expected(X))


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_model_that_also_sees(plain, agrees, tmp_path, prefix):
    plain.config = {"model_type": "qwen3_vl_moe", "text_config": plain.config | {"model_type": None}}
    plain.tensors = {name.replace("model.", prefix): tensor for name, tensor in plain.tensors.items()}
    plain.tensors["model.visual.layers.1.mlp.gate.weight"] = normal(3, 3)
    agrees(plain.save(tmp_path / "model"), plain.expected(X))


def test_a_model_lists_its_files(plain, tmp_path):
    folder = plain.save(tmp_path / "model", shards=2)
    (folder / "quantize_config.json").write_text("{}")
    assert sorted(Model(folder).files()) == sorted(folder.iterdir())


@pytest.mark.parametrize("change", [lambda data: data[:4096], lambda data: data[::-1]], ids=["shorter", "as long"])
@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "renamed"])
def test_a_shard_that_is_rewritten_while_it_is_open(plain, tmp_path, change, name):
    shard = plain.save(tmp_path / "model", shards=2) / "model-00002-of-00002.safetensors"
    os.utime(shard, (0, 0))
    model = Model(tmp_path / "model")
    moved = shard.rename(shard.with_name(name))
    moved.write_bytes(change(moved.read_bytes()))
    with pytest.raises(Refused, match=f'{shard.name}" has changed since the model was opened'):
        model.load(1)


def test_more_open_shards_than_descriptors(plain, tmp_path):
    shard = plain.save(tmp_path / "model", shards=2) / "model-00002-of-00002.safetensors"
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/proc/self/fd")) + 32
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        models = [Model(tmp_path / "model") for _ in range(limit)]
        shard.write_bytes(b"shorter")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for model in models[0], models[-1]:
        with pytest.raises(Refused, match="has changed since the model was opened"):
            model.load(1)


def test_a_shard_that_is_replaced_lives_on(plain, tmp_path):
    shard = plain.save(tmp_path / "model") / "model.safetensors"
    model = Model(shard)
    (tmp_path / "new").write_bytes(b"another")
    (tmp_path / "new").replace(shard)
    np.testing.assert_array_equal(model.values(UP + "weight", (320, 192)), plain.exact[UP[:-1]])


def test_a_folder_is_read_again_only_if_it_has_changed(plain, tmp_path):
    def rewrite(file, old, new):
        """In place, and with its size and its time of writing kept."""
        before = file.stat()
        file.write_bytes(file.read_bytes().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def up(model):
        return model.values(UP + "weight", (320, 192))

    same, config, shard, index, added = (plain.save(tmp_path / name, shards=3) for name in "abcde")
    time.sleep(2.1)  # newer files are always read again

    first, second = Model(same), Model(same)
    assert first.address_of_a_name() == second.address_of_a_name()
    del first, second
    assert str(same) not in Path("/proc/self/maps").read_text()
    with ThreadPoolExecutor(4) as threads:
        for values in threads.map(lambda _: up(Model(same)), range(100)):
            np.testing.assert_array_equal(values, plain.exact[UP[:-1]])

    Model(config)
    rewrite(config / "config.json", b'"num_experts_per_tok": 2', b'"num_experts_per_tok": 1')
    assert Model(config).key("num_experts_per_tok") == 1
    Model(shard)
    for file in shard.glob("*.safetensors"):
        rewrite(file, b'"F16"', b'"I16"')
    with pytest.raises(Refused, match="has type i16"):
        up(Model(shard))
    Model(index)
    rewrite(index / "model.safetensors.index.json", b"00001-of", b"00009-of")
    with pytest.raises(Refused, match="model-00009-of-00003"):
        Model(index)
    still_open = Model(added)
    (added / "adapter_config.json").write_text("{}")
    with pytest.raises(Refused, match="adapter_config.json"):
        up(Model(added))
    np.testing.assert_array_equal(up(still_open), plain.exact[UP[:-1]])


def test_a_shard_is_never_overwritten(plain, tmp_path):
    shard = plain.save(tmp_path / "model") / "model.safetensors"
    assert "is a model" in refusal("run", shard, "--layer", 1, "--input", tmp_path / "x.npy", "--output", shard)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_saved_on_windows(plain, agrees, refused, tmp_path, name):
    file = plain.save(tmp_path / "model", shards=2) / name
    text = json.dumps(json.loads(file.read_text()), indent=2)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    agrees(tmp_path / "model", plain.expected(X))
    file.write_text(text, "utf-16")
    assert f'{name}" is not a JSON object: it is UTF-16 text' in refused(tmp_path / "model")


def test_an_index_may_spell_a_shard_in_several_ways(plain, agrees, tmp_path):
    index = plain.save(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"./model-0', 5))
    agrees(tmp_path / "model", plain.expected(X))


def test_gptq_settings_in_a_file_of_their_own(agrees, tmp_path):
    checkpoint = Checkpoint(gptq(64))
    settings = checkpoint.config.pop("quantization_config")
    del settings["quant_method"]
    (checkpoint.save(tmp_path / "model") / "quantize_config.json").write_text(json.dumps(settings))
    agrees(tmp_path / "model", checkpoint.expected(X))


def test_modelopts_settings_in_a_file_of_their_own(agrees, tmp_path):
    checkpoint = Checkpoint((plain_int8(64)[0], None))
    settings = {"quantization": {"quant_algo": "INT8_PB_WO", "group_size": 64}}
    (checkpoint.save(tmp_path / "model") / "hf_quant_config.json").write_text(json.dumps(settings))
    agrees(tmp_path / "model", checkpoint.expected(X))


def test_a_lone_file_has_tensors_but_no_recipe(plain, compute, refused, tmp_path):
    (plain.save(tmp_path / "model") / "config.json").unlink()
    file = tmp_path / "model/model.safetensors"
    assert row_errors(compute("gemm", file, X, "--tensor", UP + "weight"), X @ plain.exact[UP[:-1]].T).max() < 6e-3
    assert "no config.json" in refused(file)


@pytest.mark.parametrize("name", ["../outside.safetensors", "a/../../outside.safetensors", "absolute", "", 7])
def test_an_index_cannot_leave_its_folder(plain, refused, tmp_path, name):
    (plain.save(tmp_path / "model") / "model.safetensors").rename(tmp_path / "outside.safetensors")
    places = dict.fromkeys(plain.tensors, str(tmp_path / "outside.safetensors") if name == "absolute" else name)
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert "not a file inside the model's folder" in refused(tmp_path / "model")


def test_faults_of_shards(plain, refused, tmp_path):
    folder = plain.save(tmp_path / "model", shards=2)
    first, second = sorted(folder.glob("*.safetensors"))
    for content, words in {
        second.read_bytes()[:-1]: "is truncated",
        second.read_bytes()[:100]: "is truncated",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        first.read_bytes(): "which lacks it",
        struct.pack("<Q", 2) + b"{}": "which lacks it",
    }.items():
        second.write_bytes(content)
        assert words in (message := refused(folder))
        assert second.name in message
    second.unlink()
    assert second.name in refused(folder)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"t": entry(shape=[3])}, '"t" is f32 [3], but lies from byte 0 to 8'),
        ({"t": entry(shape=[-2])}, 'shape of tensor "t"'),
        ({"t": entry(shape=[2**32, 2**32, 0])}, "2^48"),
        ({"t": entry(offsets=[8])}, 'data_offsets of tensor "t"'),
        ({"t": entry("X", offsets=[8, 0])}, "from byte 8 to 0"),
        ({"t": entry(), "u": entry(offsets=[4, 12])}, "the one before it ends at 8"),
        ({"t\x1b[2J": 5}, r'"t\x1b[2J" has no dtype'),
        ('{"t": ' + "[" * 100000, "nested more than 32 deep"),
        ({"t": entry(shape=[1] * 9)}, "must be up to 8 whole numbers"),
        ({"t": entry(shape=[[2]])}, 'shape of tensor "t"'),
        ({"t": {"dtype": "F32", "data_offsets": [0, 4]}}, 'shape of tensor "t"'),
        ('{"t": }', "its JSON has an error"),
    ],
    ids=range(12),
)
def test_a_damaged_header(tmp_path, header, words):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(64))
    assert words in refusal("inspect", tmp_path)


def test_text_from_a_folder_cannot_steer_the_terminal(plain, tmp_path):
    evil = "\x1b[2J\n\u009b\u202e"
    plain.config["hidden_act"] = evil
    plain.tensors |= {evil: normal(1), f"model.layers.2.mlp.experts.{evil}": normal(1)}
    folder = plain.save(tmp_path / evil)
    text = moeblas("inspect", folder, "--tensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {evil: evil}}))
    text += refusal("inspect", folder)
    assert text.count(r"\x1b[2J\n\x9b\u202e") == 6
    assert all(line.isprintable() for line in text.split("\n"))
    with pytest.raises(Refused) as error:
        Model(folder)
    assert str(error.value).isprintable()
