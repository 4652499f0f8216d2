"""`vllm serve`, on loopback alone."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single worker then needs no process of its own
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
OPTIONS = [
    *("--host", "127.0.0.1", "--served-model-name", "model", "--skip-tokenizer-init", "--no-enable-prefix-caching"),
    *("--max-model-len", "256", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
    *("--kv-cache-memory-bytes", "128M", "--worker-extension-cls", "probe.Probe"),
]


class StartFailed(Exception):
    """With the server's log."""


class Server:
    def __init__(self, port, log):
        self.address, self.log = f"http://127.0.0.1:{port}", log
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path, **fields):
        request = urllib.request.Request(
            self.address + path, json.dumps(fields).encode(), {"Content-Type": "application/json"}
        )
        with self.opener.open(request, timeout=900) as response:
            return json.load(response)

    def is_ready(self):
        with contextlib.suppress(OSError), self.opener.open(self.address + "/health", timeout=5):
            return True
        return False

    def ask_workers(self, method):
        return self.post("/collective_rpc", method=method)["results"]

    def complete(self, prompts, new_tokens):
        """All at once. For each: the prompt and its continuation, and their log-probabilities from the second on."""

        def one(prompt):
            settings = dict(max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
            ids = dict(return_token_ids=True, return_tokens_as_token_ids=True)
            (choice,) = self.post("/v1/completions", model="model", prompt=prompt, **settings, **ids)["choices"]
            given = [
                by_id[str(token)]["logprob"]
                for token, by_id in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
            ]
            return prompt + choice["token_ids"], given + choice["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(one, prompts))


@contextlib.contextmanager
def serve(model, folder, *options):
    """`folder` gets the log. vLLM's caches go beside it, where the tests share them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(port, folder / "vllm.log")
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--port", port, *OPTIONS, *options]
    variables = os.environ | VARIABLES | {"VLLM_CACHE_ROOT": str(folder.parent / "vllm_cache")}
    with server.log.open("w") as log:
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log, process_group=0)
    try:
        deadline = time.monotonic() + 1200
        while not server.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise StartFailed(server.log.read_text())
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
