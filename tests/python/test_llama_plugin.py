"""The plug-in inside llama.cpp's own programs. Results are right without it too, so each test checks that it ran."""

import functools
import json
import os
import re
import resource
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import gguf
import numpy as np
import pytest

from make_moe_gguf import finish
from support import BUILD, COMMAND, LLAMA, attempt, limit, moeblas, write_lora

PLUGIN = BUILD / "lib/libggml-moeblas.so"
THREADS = ["-t", "2"]
# Warming up ends with one token, for which some borrowed types go to the host, so that their block is not fused.
NO_SINGLE_TOKENS = ["--no-warmup"]

pytestmark = pytest.mark.usefixtures("llama_cpp")


def environment(mode):
    """With no mode, the plug-in is left out. Vulkan's devices are hidden, since a GPU would take the experts."""
    quiet = os.environ | {"OMP_WAIT_POLICY": "passive", "GGML_VK_VISIBLE_DEVICES": ""}
    if mode is None:
        return quiet
    return quiet | {"MOEBLAS_GGML_MODE": mode, "MOEBLAS_GGML_VERBOSE": "1"}


def command_line(program, *args, mode):
    return [*([COMMAND, "exec"] if mode else []), LLAMA / f"llama-{program}", *map(str, args)]


@dataclass
class Output:
    text: str

    def calls(self):
        pattern = r"moeblas: ran (\d+) fused blocks and (\d+) single products of experts, and (\d+) and (\d+) of dense"
        return [sum(int(counts[which]) for counts in re.findall(pattern, self.text)) for which in range(4)]

    def work(self):
        return self.calls()[:2]

    def dense_work(self):
        return self.calls()[2:]

    def assert_fused(self, mode="packed", tensors=6):
        taken = re.findall(r"moeblas: took (\d+) expert tensors and (\d+) dense ones \(\d+ MiB\), (\w+)", self.text)
        assert [(experts, how) for experts, _, how in taken] == [(str(tensors), mode)]
        assert (int(taken[0][1]) > 0) == (self.dense_work()[1] > 0)
        assert "load the plug-in" not in self.text
        blocks, products = self.work()
        assert blocks > 0
        assert products == 0


def llama(program, *args, mode=None, extra=None, **options):
    result = subprocess.run(
        command_line(program, *args, mode=mode),
        env=environment(mode) | (extra or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        **options,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return Output(result.stdout + result.stderr)


@pytest.fixture(scope="module")
def quantized(make_model, tmp_path_factory):
    @functools.cache
    def make(architecture="qwen3moe", kind="Q4_K_M", **sizes):
        path = tmp_path_factory.mktemp("quantized") / "model.gguf"
        llama("quantize", make_model(architecture, "f16", **sizes), path, kind, 1)
        return path

    return make


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(np.random.default_rng(0).integers(33, 127, 4100, np.uint8).tobytes())
    return ["-f", path, "-c", 128, *THREADS]


def copy_without(source, target, name):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if tensor.name != name:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer)


def read_predictions(path):
    """Log-probabilities and the perplexity, from llama-perplexity's file. Its log can lose its last lines at exit."""
    context, vocabulary, chunks = np.fromfile(path, np.int32, 3, offset=8)
    tokens = np.fromfile(path, np.int32, chunks * context, offset=20)
    rows = np.fromfile(path, [("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary)], offset=20 + tokens.nbytes)
    logs = rows["steps"] * rows["step"][:, None] + rows["least"][:, None]
    scored = tokens.reshape(chunks, context)[:, context // 2 + 1 :].ravel()
    assert len(scored) == len(logs)
    return logs, np.exp(-logs[np.arange(len(logs)), scored].mean())


@pytest.fixture
def compare(text, tmp_path):
    """Perplexity says little about a random model, so the predictions are compared too."""

    def check(model, *args, mode="auto", placement=()):
        args = ["-m", model, *text, *args, "--kl-divergence-base"]
        llama("perplexity", *args, tmp_path / "host")
        output = llama("perplexity", *args, tmp_path / "ours", *placement, mode=mode)
        (host, host_perplexity), (ours, perplexity) = (read_predictions(tmp_path / name) for name in ("host", "ours"))
        divergence = np.median((np.exp(host) * (host - ours)).sum(axis=1))
        print(f"perplexity {perplexity / host_perplexity - 1:+.3%}, median divergence {divergence:.1e}")
        assert perplexity == pytest.approx(host_perplexity, rel=5e-3)
        assert divergence < 1e-3
        return output

    return check


@pytest.mark.parametrize("mode", ["packed", "borrowed"])
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("qwen3moe", "Q4_K_M"), ("llama", "Q4_0"), ("gpt-oss", "MXFP4_MOE"), ("deepseek2", "Q5_K_M")],
)
def test_perplexity(compare, quantized, architecture, kind, mode):
    output = compare(quantized(architecture, kind), *(NO_SINGLE_TOKENS if mode == "borrowed" else []), mode=mode)
    output.assert_fused(mode)
    dense_blocks, dense_products = output.dense_work()
    assert (dense_products > 0) == (mode == "packed")
    assert (dense_blocks > 0) == (mode == "packed" and architecture == "deepseek2")


def test_tied_embeddings(compare, make_model, tmp_path):
    copy_without(make_model("qwen3moe", "f16"), tmp_path / "tied.gguf", "output.weight")
    llama("quantize", tmp_path / "tied.gguf", tmp_path / "model.gguf", "Q8_0", 1)
    assert "and 9 dense ones" in compare(tmp_path / "model.gguf").text


def test_any_tensor_may_be_sent_to_the_plug_in(compare, quantized):
    compare(quantized(), placement=["-ot", ".=MOEBLAS"]).assert_fused()


def test_weights_on_the_input(compare, quantized):
    compare(quantized("llama4", "Q8_0", layers=4, used=1), "--no-warmup").assert_fused(tensors=12)


def test_gate_and_up_in_one_tensor(compare, quantized):
    compare(quantized("deepseek2", merged=True)).assert_fused(tensors=4)


def test_without_a_mapping_there_is_nothing_to_borrow(compare, quantized):
    compare(quantized(), "--no-mmap", mode="borrowed").assert_fused("packed")


def test_split_files(compare, quantized, tmp_path):
    llama("gguf-split", "--split-max-tensors", 5, quantized(), tmp_path / "part")
    compare(min(tmp_path.glob("part-*.gguf")), *NO_SINGLE_TOKENS, mode="borrowed").assert_fused("borrowed")


@pytest.mark.parametrize("placement", [[], ["-ot", "exps=MOEBLAS"]])
def test_a_block_of_mixed_types(compare, make_model, tmp_path, placement):
    model = tmp_path / "mixed.gguf"
    llama("quantize", "--tensor-type", "blk.0.ffn_up_exps=q1_0", make_model("qwen3moe", "f16"), model, "Q8_0", 1)
    compare(model, placement=placement).assert_fused()


def test_a_lora_adapter(compare, quantized, tmp_path):
    assert min(compare(quantized(), "--lora", write_lora(tmp_path / "lora.gguf")).work()) > 0


def test_imatrix(quantized, text, tmp_path):
    sums = []
    for mode in (None, "auto"):
        output = llama("imatrix", "-m", quantized(), *text, "-o", tmp_path / f"{mode}.gguf", mode=mode)
        tensors = gguf.GGUFReader(tmp_path / f"{mode}.gguf").tensors
        sums.append({t.name: np.array(t.data) for t in tensors if t.name.startswith("blk.0")})
    assert output.work()[1] > 0
    assert sums[0].keys() == sums[1].keys() != set()
    for name, expected in sums[0].items():
        assert np.linalg.norm(sums[1][name] - expected) < 2e-2 * np.linalg.norm(expected)


def test_bench(quantized):
    """It needs only the variable."""
    plugin = {"GGML_BACKEND_PATH": str(PLUGIN), "MOEBLAS_GGML_VERBOSE": "1"}
    llama("bench", "-m", quantized(), "-p", 40, "-n", 4, "-r", 1, *THREADS, extra=plugin).assert_fused()


def test_compare(quantized):
    arguments = ["--llama-bench", LLAMA / "llama-bench", "--rounds", 2, "--", "-p", 8, "-n", 2, "-r", 1, "-t", "1,2"]
    table = moeblas("compare", quantized(), *arguments, env=environment(None) | {"GGML_BACKEND_PATH": str(PLUGIN)})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == [f"{test} n_threads={count}" for count in (1, 2) for test in ("pp8", "tg2")]
    for _, before, after, ratio, spread in rows:
        least, most = map(float, spread.split(" to "))
        assert least <= float(ratio) <= most
        assert least - 0.02 <= float(after) / float(before) <= most + 0.02

    idle = attempt("compare", quantized(), *arguments, env=environment("fast"))
    assert (idle.returncode, idle.stdout) == (1, "")
    assert "steps aside" in idle.stderr and "the plug-in did no work" in idle.stderr
    missing = attempt("compare", quantized(), "--llama-bench", "no-such-bench")
    assert missing.returncode == 1 and "cannot start no-such-bench" in missing.stderr


def test_exec_passes_everything_on_and_says_if_the_plug_in_did_not_load():
    result = attempt("exec", "sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "--", "a b")
    assert (result.returncode, result.stdout) == (7, "--help -- a b\n")
    assert result.stderr.startswith("moeblas: sh did not load the plug-in")
    result = attempt("exec", "no-such-program")
    assert result.returncode == 1
    assert result.stderr == "moeblas: cannot start no-such-program: No such file or directory\n"
    assert attempt("exec").returncode == 2


@pytest.mark.parametrize("which", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_short_of_addresses_it_borrows_the_hosts_buffers(quantized, which):
    if int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) < 2 << 20:
        pytest.skip("the limit is generous for this machine's memory")
    test = ["-m", quantized(), "-p", 40, "-n", 4, "-r", 1, *THREADS]
    output = llama("bench", *test, mode="auto", **limit(which, 4 << 30))
    assert "the address space is limited" in output.text
    output.assert_fused("borrowed")


def test_cli(quantized):
    prompt = ["-p", "Hello", "-n", 4, "--single-turn", "--grammar", "root ::= [a-z]+"]
    llama("cli", "-m", quantized(), *prompt, *THREADS, mode="auto").assert_fused()


@pytest.mark.parametrize(
    ("mode", "tokens", "takes"), [("auto", 1, False), ("auto", 20, True), ("auto", 40, False), ("packed", 40, True)]
)
def test_beside_a_gpu(quantized, mode, tokens, takes):
    """Mesa's software driver plays the GPU."""
    drivers = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not (drivers and os.environ.get("MOEBLAS_TEST_LAVAPIPE")):
        pytest.skip("takes minutes to compile shaders: install mesa-vulkan-drivers, and set MOEBLAS_TEST_LAVAPIPE=1")
    gpu = {"VK_ICD_FILENAMES": str(drivers[0]), "GGML_VK_VISIBLE_DEVICES": "0"}
    test = ["-p", tokens, "-n", 0, "-r", 1, "--n-cpu-moe", 99, *THREADS]
    output = llama("bench", "-m", quantized("llama", "Q4_0"), *test, mode=mode, extra=gpu)
    assert ("a GPU is present" in output.text) == (mode == "auto")
    assert (output.work()[0] > 0) == takes


class LocalConnection(HTTPConnection):
    """To a server on a Unix socket, which needs no free port."""

    def __init__(self, path):
        super().__init__("localhost")
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(120)
        self.sock.connect(str(self.path))


@pytest.mark.parametrize("speculative", [False, True])
def test_server_with_parallel_requests(quantized, tmp_path, speculative):
    address = tmp_path / "s.sock"

    def ask(path, body=None):
        connection = LocalConnection(address)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)

    def complete(length):
        return ask("/completion", {"prompt": "x" * length, "n_predict": 12, "grammar": "root ::= [a-z]{99}"})

    draft = ["-md", quantized(), "--spec-type", "draft-simple", "--spec-draft-p-min", 0] if speculative else []
    options = ["-m", quantized(), "--host", address, "-np", 4, "-c", 1024, *THREADS, *draft]
    command = command_line("server", *options, mode="auto")
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=environment("auto"), stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (address.exists() and ask("/health")[0] == 200):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            with ThreadPoolExecutor(4) as pool:
                answers = list(pool.map(complete, [1, 10, 50, 150]))
        finally:
            server.terminate()
    assert [(status, answer["tokens_predicted"]) for status, answer in answers] == [(200, 12)] * 4
    assert any(answer["timings"].get("draft_n") for _, answer in answers) == speculative
    Output((tmp_path / "log").read_text(errors="replace")).assert_fused()


def test_it_steps_aside_from_an_unknown_mode(quantized):
    output = llama("bench", "-m", quantized(), "-p", 0, "-n", 1, "-r", 1, *THREADS, mode="fast")
    assert 'steps aside: MOEBLAS_GGML_MODE must be auto, packed or borrowed, but is "fast"' in output.text
    assert "moeblas: took" not in output.text


@pytest.mark.parametrize("version", ["0.9.11", "0.26.0", "1.1.0", "1.12.0", "1.0.0"])
def test_it_steps_aside_from_an_unknown_ggml(quantized, tmp_path, version):
    """The last is a known number on a ggml that is laid out differently."""
    (tmp_path / "version.c").write_text(f'const char* ggml_version(void) {{ return "{version}"; }}')
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "version.so", tmp_path / "version.c"], check=True)
    preload = {"LD_PRELOAD": str(tmp_path / "version.so")}
    output = llama("bench", "-m", quantized(), "-p", 0, "-n", 1, "-r", 1, *THREADS, mode="auto", extra=preload)
    unknown = f"it knows ggml 0.10 to 0.25 and 1.0, but this program has {version}"
    reason = "this program's ggml is not laid out as release 1.0.0 is" if version == "1.0.0" else unknown
    assert output.text.count(f"steps aside: {reason}") == 1
    assert "moeblas: took" not in output.text
