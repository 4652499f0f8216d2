"""`moeblas.llama_cpp`, and with it the plug-in in a llama.cpp that has ggml 1.0."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT

LLAMA1 = ROOT / ".deps/llama1"
# The plug-in cannot be taken out again, so each comparison has a process of its own.
BOTH_WAYS = """
import ctypes, sys
import llama_cpp, numpy as np
import moeblas.llama_cpp

floats, kind, folder = sys.argv[1:]

def convert(source, name, ftype):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.allow_requantize = ftype, 1, True
    assert llama_cpp.llama_model_quantize(source.encode(), f"{folder}/{name}".encode(), ctypes.byref(options)) == 0
    return f"{folder}/{name}"

def predict(path, name):
    tokens = np.random.default_rng(0).integers(33, 127, 128).tolist()
    model = llama_cpp.Llama(path, n_ctx=256, n_threads=2, n_threads_batch=2, logits_all=True)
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


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("qwen3moe", "Q4_K_M"), ("llama", "Q4_0"), ("gpt-oss", "MXFP4_MOE"), ("deepseek2", "Q5_K_M")],
)
def test_predictions_are_as_exact_as_the_hosts(make_model, tmp_path, architecture, kind):
    """Each token uses every expert. Otherwise near-ties in a random router would hide the rounding."""
    result = python(
        BOTH_WAYS, make_model(architecture, "f16", experts=4, used=4), kind, tmp_path, MOEBLAS_GGML_VERBOSE="1"
    )
    assert result.returncode == 0, result.stderr[-3000:]
    ((blocks, products, dense_products),) = re.findall(
        r"moeblas: ran (\d+) fused blocks and (\d+) single products of experts, and \d+ and (\d+)", result.stderr
    )
    assert int(blocks) > 0 and int(products) == 0 and int(dense_products) > 0
    exact, host, ours = (np.load(tmp_path / f"{name}.npy") for name in ("exact", "host", "ours"))
    for part in (slice(64), slice(64, None)):
        hosts, our = (np.median((np.exp(exact) * (exact - logs)).sum(axis=1)[part]) for logs in (host, ours))
        print(f"median divergence from the dequantized file: {hosts:.2e}, and {our:.2e} with the plug-in")
        # In Q4_0 and MXFP4 both round activations in groups of 32, and chance decides which comes closer.
        assert our < (hosts if "_K" in kind else 1.25 * hosts)


def test_it_raises_if_the_plug_in_steps_aside():
    result = python("import moeblas.llama_cpp; moeblas.llama_cpp.enable()", MOEBLAS_GGML_MODE="fast")
    assert "steps aside: MOEBLAS_GGML_MODE" in result.stderr
    assert "RuntimeError: llama-cpp-python did not load" in result.stderr
