"""The limits of docs/guide/models.md, under caps on memory and CPU time. test_bad_input.py has GGUF's false counts."""

import json
import resource

import pytest

from support import header, key, moeblas, refusal, text

EMPTY = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
INDEX = "model.safetensors.index.json"


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def shard(names):
    return text(("{" + ",".join(f'"{name}":{EMPTY}' for name in names) + "}").encode())


def index(shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


def config(**keys):
    return json.dumps(keys).encode()


PAST = {
    "size": ("config.json", lambda: b"{" + b" " * 100_000_000, "the limit is 100000000"),
    "nesting": ("config.json", lambda: b'{"a":' * 1_000_000, "nested more than 32 deep"),
    "values": ("config.json", lambda: b'{"a":[' + b"{}," * 30_000_000, "limit of 1048576 values"),
    "long keys": ("config.json", lambda: config(**{"k" * 500: [0] * 1_000_000}), "100000000 bytes of dotted keys"),
    "name": ("model.safetensors", lambda: shard(["n" * 4097]), "name of 4097 bytes"),
    "axes": ("model.safetensors", lambda: text(b'{"t":{"shape":[' + b"1," * 40_000_000), "up to 8 whole numbers"),
    "tensors": ("model.safetensors", lambda: shard(range(2**20 + 1)), "limit of 1048576 tensors"),
    "layers": ("model.safetensors", lambda: shard(["layers.4096.w"]), "limit of 4096 layers"),
    "shards": (INDEX, lambda: index(map(str, range(4097))), "4097 shards"),
    "shard's name": (INDEX, lambda: index(["n" * 4097]), "name of 4097 bytes"),
}


@pytest.mark.parametrize(("name", "make", "words"), PAST.values(), ids=PAST)
def test_a_folder_past_a_limit(tmp_path, name, make, words):
    (tmp_path / "other.safetensors").write_bytes(shard([]))
    (tmp_path / name).write_bytes(make())
    assert words in refusal("inspect", tmp_path, preexec_fn=capped)
    (tmp_path / name).unlink()


def test_a_gguf_header_past_its_limit(tmp_path):
    with open(tmp_path / "model.gguf", "wb") as file:
        file.write(header(keys=1) + key(b"k", 8, (2**28).to_bytes(8, "little")))
        file.truncate(2**29)
    assert f"the limit is {2**28}" in refusal("inspect", tmp_path / "model.gguf", preexec_fn=capped)


def test_a_large_config_is_not_read_again_for_each_layer(tmp_path):
    groups = {at: {"weights": {"group_size": at}} for at in range(100_000)}
    quantization = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": [0] * 200_000}
    (tmp_path / "config.json").write_bytes(
        config(text_config={"model_type": "mixtral", "quantization_config": quantization})
    )
    (tmp_path / "model.safetensors").write_bytes(shard(f"layers.{at}.mlp.gate.weight" for at in range(4096)))
    assert "layers 0-4095: cannot run" in moeblas("inspect", tmp_path, preexec_fn=capped)


def test_as_many_tensors_as_the_largest_models_have(tmp_path):
    """61 layers of 384 experts, with four tensors for each of three projections."""
    names = [f"layers.{at % 61}.self_attn.{at}.gate_proj.weight_scale" for at in range(61 * 384 * 12)]
    (tmp_path / "a.safetensors").write_bytes(shard(names))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, "a.safetensors")}))
    assert "281088 tensors" in moeblas("inspect", tmp_path, preexec_fn=capped)
