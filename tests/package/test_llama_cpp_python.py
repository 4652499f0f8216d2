"""`moeblas.llama_cpp`, and with it the plug-in in a llama.cpp that has ggml 1.0."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from support import BUILD, ROOT, write_lora

LLAMA1 = ROOT / ".deps/llama1"
# The plug-in cannot be taken out again, so each comparison has a process of its own.
BOTH_WAYS = """
import ctypes, json, sys
import llama_cpp, numpy as np
import moeblas.llama_cpp

floats, kind, folder, options = sys.argv[1:]
options = json.loads(options)

# As llama.cpp's -ot PATTERN=CPU, which the package has no argument for.
if pattern := options.pop("on_cpu", "").encode():
    bindings = llama_cpp.llama_cpp
    cpu = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ggml_backend_cpu_buffer_type", bindings._lib))()
    overrides = (ctypes.c_void_p * 4)(ctypes.cast(pattern, ctypes.c_void_p), cpu)
    defaults = bytes(bindings.llama_model_default_params())

    def with_overrides():
        params = bindings.llama_model_params.from_buffer_copy(defaults)
        params.tensor_buft_overrides = ctypes.addressof(overrides)
        return params

    bindings.llama_model_default_params = with_overrides

def convert(source, name, ftype):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.allow_requantize = ftype, 1, True
    assert llama_cpp.llama_model_quantize(source.encode(), f"{folder}/{name}".encode(), ctypes.byref(options)) == 0
    return f"{folder}/{name}"

def predict(path, name):
    tokens = np.random.default_rng(0).integers(33, 127, 128).tolist()
    model = llama_cpp.Llama(path, n_ctx=256, n_threads=2, n_threads_batch=2, logits_all=True, **options)
    for batch in (tokens[:64], tokens[64:69], *([token] for token in tokens[69:])):
        model.eval(batch)
    np.save(f"{folder}/{name}.npy", model.logits_to_logprobs(model.scores[: len(tokens)]))
    model.close()

quantized = convert(floats, "quantized.gguf", getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"))
predict(convert(quantized, "dequantized.gguf", llama_cpp.LLAMA_FTYPE_ALL_F32), "exact")
predict(quantized, "host")
moeblas.llama_cpp.enable()
moeblas.llama_cpp.enable()
predict(quantized, "ours")
"""


def python(*args, **variables):
    if not (LLAMA1 / "installed").exists():
        give_up = pytest.fail if os.environ.get("MOEBLAS_REQUIRE_LLAMA") else pytest.skip
        give_up("llama-cpp-python is not installed: `tools/deps.sh llama1` builds it")
    path = os.pathsep.join([str(LLAMA1 / "python"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "OMP_WAIT_POLICY": "passive"} | variables
    command = [sys.executable, "-c", *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", timeout=300)


def compare(model, kind, folder, variables=None, **options):
    """Returns what the plug-in printed. Each token of `model` must use every expert. Otherwise near-ties in a random
    router would hide the rounding."""
    result = python(BOTH_WAYS, model, kind, folder, json.dumps(options), MOEBLAS_GGML_VERBOSE="1", **variables or {})
    assert result.returncode == 0, result.stderr[-3000:]
    exact, host, ours = (np.load(folder / f"{name}.npy") for name in ("exact", "host", "ours"))
    for part in (slice(64), slice(64, None)):
        hosts, our = (np.median((np.exp(exact) * (exact - logs)).sum(axis=1)[part]) for logs in (host, ours))
        print(f"median divergence from the dequantized file: {hosts:.2e}, and {our:.2e} with the plug-in")
        # In Q4_0 and MXFP4 both round activations in groups of 32, and chance decides which comes closer.
        assert our < (hosts if "_K" in kind else 1.25 * hosts)
    return result.stderr


def calls(log):
    """For each back end that did any work: fused blocks and single products of experts, and dense products."""
    found = re.findall(r"moeblas: ran (\d+) fused blocks and (\d+) single products of experts, and \d+ and (\d+)", log)
    return [tuple(map(int, counts)) for counts in found if set(counts) != {"0"}]


MODELS = [("qwen3moe", "Q4_K_M"), ("llama", "Q4_0"), ("gpt-oss", "MXFP4_MOE"), ("deepseek2", "Q5_K_M")]


@pytest.mark.parametrize(("architecture", "kind"), MODELS)
def test_predictions_are_as_exact_as_the_hosts(make_model, tmp_path, architecture, kind):
    ((blocks, products, dense),) = calls(compare(make_model(architecture, "f16", experts=4, used=4), kind, tmp_path))
    assert blocks > 0 and products == 0 and dense > 0


# Two cards, which compute on the CPU.
STAND_IN = {"LD_PRELOAD": str(BUILD / "lib/libmoeblas_cuda_stand_in.so"), "MOEBLAS_GGML_CUDA": "1"}
ON_ONE_CARD = {"n_gpu_layers": -1, "split_mode": 0}


@pytest.mark.parametrize(("architecture", "kind"), MODELS)
def test_on_a_stand_in_for_cuda_a_token_is_one_launch(make_model, tmp_path, architecture, kind):
    # DeepSeek's router takes one whole group of two.
    sizes = {"experts": 8, "groups": 2, "groups_used": 1} if architecture == "deepseek2" else {"experts": 4}
    model = make_model(architecture, "f16", used=4, **sizes)
    log = compare(model, kind, tmp_path, STAND_IN, **ON_ONE_CARD)
    assert re.search(r"ran \d+ routers", log)
    ((blocks, products, dense),) = calls(log)
    assert blocks > 0 and products == 0 and dense > 0
    # The first of 59 single tokens runs directly.
    assert "captured 1 graphs and launched them 58 times" in log
    assert re.search(r"took \d+ expert tensors .* on CUDA0's", log)


def test_on_a_stand_in_for_cuda_layers_are_split_over_cards(make_model, tmp_path):
    model = make_model("qwen3moe", "f16", experts=4, used=4)
    options = {"n_gpu_layers": -1, "tensor_split": [1, 3], "use_mmap": False}
    assert [counts[0] > 0 for counts in calls(compare(model, "Q4_K_M", tmp_path, STAND_IN, **options))] == [True, True]

    log = compare(model, "Q4_K_M", tmp_path, STAND_IN | {"STAND_IN_OLD_SECOND_CARD": "1"}, **options)
    assert "CUDA1 stays with llama.cpp: it has no virtual memory management" in log
    assert len(calls(log)) == 1


def test_on_a_stand_in_for_cuda_an_adapter_works(make_model, tmp_path):
    model, lora = make_model("qwen3moe", "f16", experts=8, used=8), write_lora(tmp_path / "lora.gguf")
    ((blocks, products, _),) = calls(compare(model, "Q4_K_M", tmp_path, STAND_IN, lora_path=str(lora), **ON_ONE_CARD))
    assert blocks > 0 and products > 0


@pytest.mark.parametrize(
    ("architecture", "kind", "pattern", "options", "blocks"),
    [
        ("qwen3moe", "Q4_K_M", "_exps", {}, 2),
        ("gpt-oss", "MXFP4_MOE", "_exps", {"use_mmap": False}, 2),
        # As --fit leaves the layer at which the card fills up.
        ("qwen3moe", "Q4_K_M", "1.ffn_down_exps", {}, 1),
    ],
)
def test_on_a_stand_in_for_cuda_experts_on_the_cpu_are_cached(
    make_model, tmp_path, architecture, kind, pattern, options, blocks
):
    model, variables = make_model(architecture, "f16", experts=4, used=4), STAND_IN | {"MOEBLAS_GGML_CACHE_MIB": "70"}
    log = compare(model, kind, tmp_path, variables, on_cpu=pattern, **ON_ONE_CARD, **options)
    assert [counts[1] for counts in calls(log)] == [0]
    assert "captured 1 graphs and launched them 58 times" in log
    # The stand-in counts a block as one expert.
    assert f"a cache of {blocks} experts (70 MiB)" in log


def test_on_a_stand_in_for_cuda_an_adapter_works_on_experts_on_the_cpu(make_model, tmp_path):
    model, lora = make_model("qwen3moe", "f16", experts=8, used=8), write_lora(tmp_path / "lora.gguf")
    log = compare(model, "Q4_K_M", tmp_path, STAND_IN, lora_path=str(lora), on_cpu="_exps", **ON_ONE_CARD)
    assert "a cache of" in log
    # The CPU ran the adapted block's three products for each single token, and those and the adapter's six for the
    # batch of 5. The prompt of 64 ran on the card.
    assert sum(products for _, products, _ in calls(log)) == 3 * 59 + 9


def test_on_a_stand_in_for_cuda_the_programs_own_cache_keeps_the_experts(make_model, tmp_path):
    model, variables = make_model("qwen3moe", "f16", experts=4, used=4), STAND_IN | {"LLAMA_ARG_MOE_CACHE_MIB": "1"}
    log = compare(model, "Q4_K_M", tmp_path, variables, on_cpu="_exps", **ON_ONE_CARD)
    assert "a cache of" not in log and "took 0 expert tensors" in log


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"MOEBLAS_GGML_CUDA": "1"}, "no CUDA back end"),
        (STAND_IN | {"MOEBLAS_GGML_CUDA": ""}, "known only on Hopper"),
        (STAND_IN | {"GGML_CUDA_GRAPH_OPT": "1"}, "GRAPH_OPT is set"),
    ],
)
def test_it_says_why_it_leaves_cuda_alone(variables, reason):
    result = python("import moeblas.llama_cpp; moeblas.llama_cpp.enable()", **variables)
    assert result.returncode == 0
    assert re.search(f"the cards stay with llama.cpp: .*{reason}", result.stderr)


def test_it_raises_if_the_plug_in_steps_aside():
    result = python("import moeblas.llama_cpp; moeblas.llama_cpp.enable()", MOEBLAS_GGML_MODE="fast")
    assert "steps aside: MOEBLAS_GGML_MODE" in result.stderr
    assert "RuntimeError: llama-cpp-python did not load" in result.stderr
