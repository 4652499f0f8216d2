"""Expert parallelism with Gloo on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from blocks import HIDDEN, error, make_recipe, normal

torch = pytest.importorskip("torch")

from moeblas.torch import ExpertParallelLayer, MoELayer  # noqa: E402

HERE = Path(__file__).parent
# One thread, since PyTorch cannot compute in a forked child once its OpenMP has started others.
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def reports(make_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, HERE / "ranks.py", make_model("deepseek2"), folder], env=ENVIRONMENT, check=True)
    return lambda name: [json.loads(file.read_text()) for file in sorted((folder / name).glob("*.json"))]


@pytest.mark.parametrize("ranks", [2, 4])
def test_results_and_gradients_are_those_of_one_process(reports, ranks):
    found = reports(f"agreement-{ranks}")
    assert len(found) == ranks
    for rank, report in enumerate(found):
        assert max(report["differences"]) < 2e-6
        assert max(report["in float16"], default=0) < 2**-9
        assert report["nobody has tokens"] == [0, HIDDEN]
        assert report["experts"] == list(range(rank * 8 // ranks, (rank + 1) * 8 // ranks))
        assert report["packed"] == 8 // ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_that_dies_is_an_error(reports, ranks):
    messages = reports(f"dies-{ranks}")
    assert len(messages) == ranks - 1
    assert all(messages)


def test_a_rank_that_stalls_is_a_timeout(reports):
    (message,) = reports("stalls-2")
    assert "Timed out" in message


def test_the_example_under_torchrun(make_model):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += [HERE.parents[1] / "examples/expert_parallel.py", make_model()]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=300)
    differences = re.findall(r"holds 4 experts, and differs from one process by (\S+)", output)
    assert len(differences) == 2
    assert max(map(float, differences)) < 2e-6


def test_one_rank_of_nccl(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x = torch.tensor(normal(9, HIDDEN), device=cuda, requires_grad=True)
        outputs = [kind(make_recipe(), cuda, precision="f32")(x) for kind in (ExpertParallelLayer, MoELayer)]
        assert error(*outputs) < 2e-6
        assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs)) < 2e-6
    finally:
        torch.distributed.destroy_process_group()
