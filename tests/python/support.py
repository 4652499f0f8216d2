"""What the tests share: running the command, and reading and writing GGUF with the gguf package."""

import os
import re
import resource
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np

from make_moe_gguf import finish

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MOEBLAS_BUILD", ROOT / "build"))
LLAMA = ROOT / ".deps/llama/bin"
COMMAND = BUILD / "bin/moeblas"
TYPES = [
    *("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl"),
    *("iq4_xs", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0", "mxfp4", "nvfp4"),
    *("q1_0", "q2_0", "f8_e4m3"),
]
OWN_TYPES = ["fp8", "fp8_g32", "int4_g32", "int4_g128", "int8_g32"]
# The number, and a block's values and bytes, of the types that only ggml 1.0 can decode.
NEWER_TYPES = {"q1_0": (41, 128, 18), "q2_0": (42, 64, 18), "f8_e4m3": (43, 1, 1)}
for number, *sizes in NEWER_TYPES.values():
    gguf.GGML_QUANT_SIZES.setdefault(number, tuple(sizes))  # so that its writer takes them


def attempt(*args, timeout=300, **options):
    return subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)


def license_phrases():
    """The licence files of what is compiled into the library and the command, each with words that it must hold."""
    phrases = {"fmt.txt": "Victor Zverovich", "nlohmann_json.txt": "Niels Lohmann", "ggml.txt": "Georgi Gerganov"}
    has_cuda = "no cuda back end" not in attempt("devices", "--device", "cuda").stderr
    return phrases | {"CLI11.txt": "University of Cincinnati"} | ({"cuda.txt": "NVIDIA"} if has_cuda else {})


def documented(column):
    """The architectures that the manual names in a column of its tables: those that run, and those that remain."""

    def names(section):
        found, at = set(), None
        for cells in (line.split("|") for line in section.splitlines() if line.startswith("|")):
            at = cells.index(f" {column} ") if f" {column} " in cells else at
            found |= set(re.findall("`(.*?)`", cells[at]))
        return sorted(found)

    sections = re.split(r"^## ", (ROOT / "docs/guide/architectures.md").read_text(), flags=re.MULTILINE)
    by_heading = {section.partition("\n")[0]: section for section in sections}
    return names(by_heading["Architectures that run"]), names(by_heading["Architectures that remain"])


def known_architectures(refusal_of_another):
    return re.search(r"these are: (.*)\)", refusal_of_another)[1].split(", ")


def limit(which, size):
    """Options for a run under one of the system's limits."""
    return {"preexec_fn": lambda: resource.setrlimit(which, (size, size))}


def moeblas(*args, **options):
    result = attempt(*args, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(*args, **options):
    """The one line with which the command turns down bad input: quickly, and without crashing."""
    result = attempt(*args, timeout=20, **options)
    assert result.returncode in (1, 2), (result.returncode, result.stdout, result.stderr)
    assert result.stdout == ""
    assert result.stderr.startswith("moeblas: ")
    assert result.stderr.count("\n") == 1
    return result.stderr


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def row_errors(values, expected):
    return np.linalg.norm(values - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


# The parts of a GGUF header, for files that no writer would make.
def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def entry(name, *axes, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)


class Contents:
    """A GGUF file's keys and tensors, to be changed and saved again. Tensors are (array or raw bytes, type)."""

    def __init__(self, path=None, architecture="qwen3moe"):
        self.architecture, self.keys, self.tensors = architecture, {}, {}
        if path is None:
            return
        reader = gguf.GGUFReader(path)
        self.architecture = reader.fields["general.architecture"].contents()
        for name, field in reader.fields.items():
            if not name.startswith("GGUF.") and name != "general.architecture":
                self.keys[name] = (field.contents(), field.types[0])
        self.tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}

    def set_key(self, name, value):
        """Of the architecture's own keys. None removes it."""
        self.keys.pop(f"{self.architecture}.{name}", None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
            self.keys[f"{self.architecture}.{name}"] = (value, kind)

    def set_tensor(self, name, values, kind="f32"):
        stored = NEWER_TYPES[kind][0] if kind in NEWER_TYPES else gguf.GGMLQuantizationType[kind.upper()]
        self.tensors[name] = (values if values.dtype == np.uint8 else gguf.quantize(values, stored), stored)

    def values(self, name):
        return gguf.dequantize(*self.tensors[name]).astype(np.float64)

    def save(self, path, alignment=None, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, (value, kind) in self.keys.items():
            writer.add_key_value(name, value, kind)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        finish(writer)
        return path


def write_lora(path):
    """An adapter for the first layer of a qwen3moe model with eight experts."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    for seed, name in enumerate(["gate", "up", "down"]):
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight.lora_a", (normal(8, 4, 256, seed=seed) / 16).astype("e"))
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight.lora_b", normal(8, 256, 4, seed=seed) / 4)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", (normal(4, 256, seed=3) / 16).astype("e"))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", normal(256, 4, seed=4) / 4)
    finish(writer)
    return path
