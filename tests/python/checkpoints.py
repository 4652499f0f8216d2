"""Model folders in every dialect. Each packer draws random codes and scales, lays them out as the dialect defines, and
says in f64 what they mean."""

import json

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from safetensors.numpy import save_file

from library import e4m3_values
from support import normal

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = "model.layers.1.mlp."
UP = BLOCK + "experts.2.up_proj."
X = normal(9, 192)  # tokens for a Checkpoint


def words(codes, axis, places=None, bits=4):
    """Packs along the axis into int32, lowest bits first. With `places`, the i-th of eight goes to nibble places[i]."""
    codes = np.moveaxis(codes, axis, -1).astype(np.uint8)
    if places:
        codes = codes.reshape(*codes.shape[:-1], -1, 8)[..., np.argsort(places)].reshape(codes.shape)
    stream = np.unpackbits(codes[..., None], -1, bits, "little").reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.moveaxis(np.packbits(stream, -1, "little").copy().view(np.int32), -1, axis)


def pairs(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def floats(dtype):
    def pack(random, n, k):
        weight = (random.standard_normal((n, k)) / k**0.5).astype(dtype)
        return {"weight": weight}, weight.astype(np.float64)

    return pack, None


def fp8(height=128, width=128, name="weight_scale_inv", dtype=np.float32):
    """A size of None is the whole."""

    def pack(random, n, k):
        codes = random.integers(0, 127, (n, k), np.uint8) + 128 * random.integers(0, 2, (n, k), np.uint8)
        rows, columns = np.arange(n) // (height or n), np.arange(k) // (width or k)
        scales = (random.uniform(0.5, 1.5, (rows[-1] + 1, columns[-1] + 1)) / 100 / k**0.5).astype(dtype)
        exact = e4m3_values()[codes] * scales.astype(np.float64)[rows][:, columns]
        stored = scales if height else scales.reshape(())
        return {"weight": codes.view(float8_e4m3fn), name: stored, "input_scale": np.ones((), np.float32)}, exact

    return pack, {"quant_method": "fp8"} | ({"weight_block_size": [height, width]} if width else {})


def mxfp8(method, name="weight_scale"):
    """The scales are plain bytes, and the settings do not say how many weights share one."""

    def pack(random, n, k):
        tensors, exact = fp8(1, 32, name, float8_e8m0fnu)[0](random, n, k)
        return tensors | {name: tensors[name].view(np.uint8)}, exact

    return pack, {"quant_method": method}


def int4(random, n, k, group, symmetric, shuffled, dtype=np.float16, size=1, bits=4):
    index = np.arange(k) // (group if group > 0 else k)
    index = random.permutation(index) if shuffled else index
    codes = random.integers(0, 2**bits, (n, k))
    scales = (size * 2.0 ** (4 - bits) * random.uniform(0.1, 0.3, (n, index.max() + 1)) / k**0.5).astype(dtype)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, scales.shape)
    return codes, scales, zeros, index.astype(np.int32), scales.astype(np.float64)[:, index] * (codes - zeros[:, index])


def gptq(group, symmetric=False, act_order=False, version="gptq", whole_words=False, bits=4):
    def pack(random, n, k):
        codes, scales, zeros, index, exact = int4(random, n, k, group, symmetric, act_order, bits=bits)
        stored = words((zeros.T - (version == "gptq")) % 2**bits, 1, bits=bits)
        if whole_words:
            stored = (words(zeros.T, 1, bits=bits).view(np.uint32) - np.uint32(0xFFFFFFFF // (2**bits - 1))).view(
                np.int32
            )
        return {"qweight": words(codes.T, 0, bits=bits), "qzeros": stored, "scales": scales.T, "g_idx": index}, exact

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    return pack, config | {"checkpoint_format": version, "meta": {"quantizer": ["gptqmodel:2.2.0"] * whole_words}}


def awq(group):
    def pack(random, n, k):
        codes, scales, zeros, _, exact = int4(random, n, k, group, False, False)
        places = (0, 4, 1, 5, 2, 6, 3, 7)
        return {"qweight": words(codes.T, 1, places), "qzeros": words(zeros.T, 1, places), "scales": scales.T}, exact

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}


def packed_int4(group, symmetric=True, act_order=False, dtype=bfloat16, size=1, bits=4):
    def pack(random, n, k):
        codes, scales, zeros, index, exact = int4(random, n, k, group, symmetric, act_order, dtype, size, bits)
        tensors = {
            "weight_packed": words(codes, 1, bits=bits),
            "weight_scale": scales,
            "weight_shape": np.array([n, k]),
        }
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros, 0, bits=bits)}
        return tensors | ({"weight_g_idx": index} if act_order else {}), exact

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group if group > 0 else None}
    groups = {"group_0": {"weights": weights | {"actorder": "group" if act_order else None}}}
    return pack, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def auto_round(dialect, packing):
    """The same tensors under AutoRound's labels."""
    pack, settings = dialect
    kept = {key: settings[key] for key in ("bits", "group_size", "sym") if key in settings}
    return pack, kept | {"quant_method": "auto-round", "data_type": "int", "packing_format": packing}


def plain_int8(group, zero_points=False, symmetric=True, dtype=bfloat16):
    def pack(random, n, k):
        codes, scales, zeros, _, exact = int4(random, n, k, group, symmetric, False, dtype, 1, 8)
        tensors = {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}
        return tensors | ({"weight_zero_point": (zeros - 128).astype(np.int8)} if zero_points else {}), exact

    return pack, packed_int4(group, symmetric, bits=8)[1] | {"format": "int-quantized"}


def quark_settings(dtype, scheme, method="reorder", **more):
    weight = {"dtype": dtype, "qscheme": scheme, "symmetric": not dtype.startswith("u")} | more
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": {"pack_method": method}}


def quark(dtype, group, method="reorder"):
    """A group of -1 is a row, and None is the whole."""
    bits, signed = int(dtype[-1]), dtype.startswith("int")

    def store(values):
        values = values - signed * 2 ** (bits - 1)
        if bits == 8:
            return values.astype(dtype)
        return words(values % 16, -1, (0, 4, 1, 5, 2, 6, 3, 7) if method == "reorder" else None)

    def pack(random, n, k):
        codes, scales, zeros, _, exact = int4(random, n, k, group or -1, signed, False, bfloat16, 1, bits)
        if group is None:
            scales, zeros, exact = scales[0, 0], zeros[0, 0], float(scales[0, 0]) * (codes - zeros[0, 0])
        elif group < 0:
            scales, zeros = scales[:, 0], zeros[:, 0]
        else:
            codes, scales, zeros = codes.T, scales.T, zeros.T
        tensors = {"weight": store(codes), "weight_scale": scales, "weight_zero_point": store(zeros)}
        return {role: np.asarray(tensor) for role, tensor in tensors.items()}, exact

    scheme = "per_tensor" if group is None else "per_channel" if group < 0 else "per_group"
    return pack, quark_settings(dtype, scheme, method, group_size=group)


def mxfp4(codes_name="weight_packed", scales_name="weight_scale"):
    def pack(random, n, k):
        codes, scales = random.integers(0, 16, (n, k)), random.integers(120, 123, (n, k // 32), np.uint8)
        stored = pairs(codes).reshape(n, -1, 16) if codes_name == "blocks" else pairs(codes)
        exact = E2M1[codes] * (2.0 ** (scales - 127.0)).repeat(32, axis=1)
        if codes_name == "weight":
            stored, scales = stored.view(np.int8), scales.view(float8_e8m0fnu)
        return {codes_name: stored, scales_name: scales}, exact

    return pack, {
        "quant_method": {"blocks": "mxfp4", "weight": "fp8", "weight_packed": "compressed-tensors"}[codes_name]
    }


def nvfp4(writer):
    def pack(random, n, k):
        codes, scales = random.integers(0, 16, (n, k)), random.integers(100, 127, (n, k // 16), np.uint8)
        whole = np.array(random.uniform(400, 800) * k**0.5, np.float32)
        exact = E2M1[codes] * e4m3_values()[scales].repeat(16, axis=1) / whole
        tensors = {"weight_scale": scales.view(float8_e4m3fn)}
        if writer == "modelopt":
            return tensors | {
                "weight": pairs(codes),
                "weight_scale_2": np.array(1 / whole),
                "input_scale": whole,
            }, exact
        return tensors | {"weight_packed": pairs(codes), "weight_global_scale": whole.reshape(1)}, exact

    return pack, {"quant_method": writer}


class Checkpoint:
    """Layer 1 of a Qwen3, whose config and tensors may be changed before it is saved."""

    def __init__(self, dialect, hidden=192, width=320, experts=3):
        self.pack, quantization = dialect
        self.config = {"model_type": "qwen3_moe", "hidden_size": hidden, "moe_intermediate_size": width}
        self.config |= {"num_experts": experts, "num_experts_per_tok": 2, "norm_topk_prob": True}
        self.config |= {"quantization_config": quantization}
        self.random, self.tensors, self.exact = np.random.default_rng(0), {}, {}
        self.add(BLOCK + "gate", experts, hidden, floats(bfloat16)[0])
        self.add("model.layers.0.self_attn.q_proj", 40, hidden)
        for expert in range(experts):
            for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
                self.add(f"{BLOCK}experts.{expert}.{name}_proj", *shape)

    def add(self, stem, rows, columns, pack=None):
        tensors, self.exact[stem] = (pack or self.pack)(self.random, rows, columns)
        self.tensors |= {f"{stem}.{role}": tensor for role, tensor in tensors.items()}

    def matrices(self, expert):
        return [self.exact[f"{BLOCK}experts.{expert}.{name}_proj"] for name in ("gate", "up", "down")]

    def expected(self, x):
        scores = np.exp(x @ self.exact[BLOCK + "gate"].T)
        scores[scores < np.sort(scores)[:, -2, None]] = 0
        y = 0
        for expert, weight in enumerate((scores / scores.sum(axis=1, keepdims=True)).T):
            gate, up, down = self.matrices(expert)
            y = y + weight[:, None] * ((x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T)
        return y

    def save(self, folder, shards=1):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        files = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        places = {name: files[at % shards] for at, name in enumerate(self.tensors)}
        for file in files:
            save_file({name: self.tensors[name].copy("C") for name in places if places[name] == file}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return folder
