"""Writes each fuzzer's first inputs to FOLDER/NAME, with the writers of the other tests.

Among them is an input for each fault that has been found. A fuzzer's source says how its inputs are laid out."""

import io
import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

from checkpoints import BLOCK, Checkpoint, awq, floats, fp8, gptq, mxfp4, nvfp4, packed_int4
from make_moe_gguf import BUILDERS, Sizes, write_model
from support import Contents, entry, header

CUT = b"\n--\n"
DIALECTS = {
    "bf16": floats(bfloat16),
    "fp8": fp8(),
    "gptq-3": gptq(32, bits=3),
    "packed-8": packed_int4(32, bits=8),
    "fp8-rows": fp8(1, None, "weight_scale"),
    "gptq": gptq(32, act_order=True, whole_words=True),
    "gptq-symmetric": gptq(32, symmetric=True),
    "awq": awq(32),
    "packed": packed_int4(32, size=1e-6),
    "packed-asymmetric": packed_int4(32, symmetric=False, act_order=True),
    "mxfp4": mxfp4(),
    "nvfp4-modelopt": nvfp4("modelopt"),
    "nvfp4-packed": nvfp4("compressed-tensors"),
}


def header_of(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset] + b"+"


def gguf_inputs(scratch):
    path = scratch / "model.gguf"
    for at, architecture in enumerate(BUILDERS):
        sizes = Sizes(embd=64, ff=32, experts=4, used=1, vocab=259, groups=at % 2 * 2, groups_used=1)
        write_model(path, architecture, sizes, expert_type="q4_0", merged=at % 3 == 2)
        contents = Contents(path)
        contents.keys = {key: value for key, value in contents.keys.items() if "exp" in key or key == "general.name"}
        contents.tensors = {
            name: tensor
            for name, tensor in contents.tensors.items()
            if name.startswith(("blk.1.ffn_", "blk.1.exp_", "blk.1.pre_ffw_"))
        }
        yield architecture, header_of(contents.save(path))
    yield "whole", contents.save(path, alignment=8).read_bytes()
    contents.save(path, split_max_tensors=len(contents.tensors) - 1)
    yield "split", CUT.join(map(header_of, sorted(scratch.glob("model-*.gguf"))))

    yield "huge-but-empty", header(1) + entry(b"t", 0, 2**40, 2**40) + b"+"
    contents = Contents(architecture="llama")
    contents.set_key("expert_used_count", 1)
    for name in "gate", "up", "down":
        contents.set_tensor(f"blk.0.ffn_{name}_exps.weight", np.ones((32, 1, 1), np.float32))
    contents.set_tensor("blk.0.ffn_gate_inp.weight", np.ones(32, np.float32), "q4_0")
    yield "router-of-one-block", contents.save(path).read_bytes()


def small(dialect):
    """With one expert, and nothing but its block."""
    checkpoint = Checkpoint(dialect, hidden=64, width=64, experts=1)
    checkpoint.config["num_experts_per_tok"] = 1
    checkpoint.tensors = {
        name.replace("model.", ""): tensor.copy("C") for name, tensor in checkpoint.tensors.items() if BLOCK in name
    }
    return checkpoint


def header_and_data(tensors):
    file = safetensors.numpy.save(tensors)
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end], file[end:]


def safetensors_inputs(_):
    for name in "fp8", "mxfp4", "nvfp4-modelopt":
        yield name, CUT.join(header_and_data(small(DIALECTS[name]).tensors))
    shapes = {"gate.weight": (2, 3), "experts.gate_up_proj": (2, 4, 3), "experts.down_proj": (2, 3, 2)}
    stacked = {f"layers.0.mlp.{name}": np.ones(shape, np.float16) for name, shape in shapes.items()}
    yield "stacked", CUT.join(header_and_data(stacked))
    transposed = {name: tensor.mT.astype("f4", "C") if tensor.ndim == 3 else tensor for name, tensor in stacked.items()}
    yield "transposed", CUT.join(header_and_data(transposed))
    plain = {kind: np.ones((2, 1), kind) for kind in ("f8", "f4", "?", "u1", "i2", "i4", "u8")}
    yield "plain", CUT.join(header_and_data(plain))
    yield "whole", safetensors.numpy.save(plain, {"format": "np"})


def folder(config, lines, index=b"", settings=b""):
    return CUT.join([json.dumps(config).encode(), index, settings, "\n".join(lines).encode()])


def tensor_lines(tensors):
    for name, listed in json.loads(header_and_data(tensors)[0]).items():
        filler = np.int32([1, 0]).tobytes() if name.endswith("g_idx") else tensors[name].tobytes()[:16]
        yield f"{name} {listed['dtype']} {','.join(map(str, listed['shape'] or [1]))} {filler.hex()}"


def block(**shapes):
    return [f"layers.0.{name.replace('__', '.')} F16 {shape} 0038" for name, shape in shapes.items()]


def config_inputs(_):
    for name, dialect in DIALECTS.items():
        checkpoint = small(dialect)
        yield name, folder(checkpoint.config, tensor_lines(checkpoint.tensors))
    checkpoint = small(gptq(32))
    index = {"weight_map": {name: "ab"[at % 2] + ".safetensors" for at, name in enumerate(checkpoint.tensors)}}
    settings = json.dumps(checkpoint.config.pop("quantization_config")).encode()
    yield "index", folder(checkpoint.config, tensor_lines(checkpoint.tensors), json.dumps(index).encode(), settings)
    yield (
        "two-kinds-of-codes",
        folder(small(packed_int4(32)).config, ["a.qweight I32 1,8 11", "a.weight_packed I32 1 11"]),
    )

    stacks = block(experts__gate_up_proj="4,64,32", experts__down_proj="4,32,32")
    shared = block(**{f"mlp__shared_expert__{name}_proj__weight": "32,32" for name in ("gate", "up", "down")})
    router = block(router__weight="4,32")
    routing = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}
    biased = router + shared + block(mlp__e_score_correction_bias="4")
    for model_type, (keys, lines) in {
        "deepseek_v2": (
            {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1, "n_shared_experts": 0},
            router,
        ),
        "deepseek_v3": (routing | {"hidden_act": "gelu", "unused": [float("nan"), -float("inf")]}, biased),
        "deepseek_v4": ({"swiglu_limit": 7}, biased),
        "step3p5": ({"swiglu_limits": [1, 0], "swiglu_limits_shared": [None]}, biased),
        "qwen2_moe": ({}, router + shared + block(mlp__shared_expert_gate__weight="1,32")),
        "gpt_oss": (
            {"swiglu_alpha": 1.7},
            router + block(router__bias="4", experts__gate_up_proj_bias="4,64", experts__down_proj_bias="4,32"),
        ),
        "gemma4_text": (
            {"top_k_experts": 2},
            router + block(router__scale="32", router__per_expert_scale="4", pre_feedforward_layernorm_2__weight="32"),
        ),
    }.items():
        config = keys | {"model_type": model_type, "num_experts_per_tok": 2}
        yield model_type, folder({"text_config": config} if "text" in model_type else config, stacks + lines)

    config = {"model_type": "mixtral", "num_experts_per_tok": 2}
    yield "transposed", folder(config, router + block(experts__gate_up_proj="4,32,6", experts__down_proj="4,3,32"))
    blocks = [
        f"layers.0.experts.{name}_{role} U8 4,{rows},{axes} 7f"
        for name, rows in {"gate_up_proj": 64, "down_proj": 32}.items()
        for role, axes in {"blocks": "1,16", "scales": "1"}.items()
    ]
    yield "blocks", folder(config, router + blocks)


def npy_inputs(_):
    for at, dtype in enumerate(["<f2", ">f4", "<f8", "i1", "u1", ">i2", "<u2", "<i4", ">u8", "f4,f4"]):
        file = io.BytesIO()
        np.lib.format.write_array(file, np.ones((2, 1, 3), dtype, "CF"[at % 2]), (at % 3 + 1, 0))
        yield f"{at}", file.getvalue()
    yield "control-code", file.getvalue().replace(b"[", b"'<f4',").replace(b"(2,", b"(\x1b,")


def descriptors_inputs(_):
    """Most random choices are sensible ones. The last byte chooses the operation."""
    random = np.random.default_rng(0)
    for at in range(500):
        yield f"{at}", random.bytes(400) + bytes([at % 10])


def main(corpus):
    for inputs in config_inputs, descriptors_inputs, gguf_inputs, npy_inputs, safetensors_inputs:
        target = corpus / inputs.__name__.removesuffix("_inputs")
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            for name, contents in inputs(Path(scratch)):
                (target / name).write_bytes(contents)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
