import functools
import os

import numpy as np
import pytest

from checkpoints import Checkpoint, X, floats
from make_moe_gguf import Sizes, write_model
from support import BUILD, LLAMA, moeblas, normal, refusal, row_errors


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Makes each model once. Tests must not change the files."""

    @functools.cache
    def make(architecture="qwen3moe", expert_type="q4_0", merged=False, **sizes):
        path = tmp_path_factory.mktemp("model") / f"{architecture}.gguf"
        write_model(path, architecture, Sizes(**sizes), expert_type=expert_type, merged=merged)
        return path

    return make


@pytest.fixture
def model(make_model):
    return make_model()


@pytest.fixture
def x_file(tmp_path):
    np.save(tmp_path / "x.npy", normal(5, 256))
    return tmp_path / "x.npy"


@pytest.fixture
def compute(tmp_path):
    """Takes `x` through `run` or `gemm`. Arrays among the arguments go through files."""

    def call(command, file, x, *args):
        args = ["--input", x, *args]
        for index, arg in enumerate(args):
            if isinstance(arg, np.ndarray):
                args[index] = tmp_path / f"argument{index}.npy"
                np.save(args[index], arg)
        moeblas(command, file, *args, "--output", tmp_path / "result.npy")
        return np.load(tmp_path / "result.npy")

    return call


@pytest.fixture
def run(compute):
    return lambda file, x, *args, layer=1: compute("run", file, x, "--layer", layer, *args)


@pytest.fixture(scope="session")
def llama_cpp():
    if not ((BUILD / "bin/llama_blocks").exists() and LLAMA.exists()):
        give_up = pytest.fail if os.environ.get("MOEBLAS_REQUIRE_LLAMA") else pytest.skip
        give_up("llama.cpp is not installed: `make deps` gets it where there is micromamba, mamba or conda")


@pytest.fixture
def plain():
    return Checkpoint(floats(np.float16))


@pytest.fixture
def agrees(run):
    def check(folder, expected):
        assert row_errors(run(folder, X, "--activations", "f32"), expected).max() < 2e-5

    return check


@pytest.fixture
def refused(tmp_path):
    def message(folder, *args):
        np.save(tmp_path / "x.npy", X)
        text = refusal(
            "run", folder, "--layer", 1, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy", *args
        )
        assert not (tmp_path / "y.npy").exists()
        return text

    return message
