"""`devices`, `check` and `bench`. Nothing here asserts a speed."""

import json
import os

import numpy as np
import pytest

from make_moe_gguf import BUILDERS
from support import OWN_TYPES, TYPES, Contents, attempt, moeblas, refusal


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if f"\n{request.param}" not in moeblas("devices"):
        pytest.skip(f"no {request.param} device")
    return request.param


def bench(*args):
    result = attempt("bench", *args, "--seconds", 0, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_devices():
    cpu = moeblas("devices", "--threads", 3, env=os.environ | {"MOEBLAS_ISA": "portable"}).splitlines()[1].split()
    assert (cpu[0], cpu[1], cpu[4]) == ("cpu", "portable", "3")


def test_help_and_version():
    assert all(command in moeblas("--help") for command in ("devices", "inspect", "run", "gemm", "bench", "check"))
    assert moeblas("--version").count(".") == 2
    assert attempt().returncode == 2
    assert "frobnicate" in refusal("frobnicate")
    assert "To chat, use `moeblas exec" in refusal("run", "model.gguf")
    assert "To chat" not in refusal("run", "model.gguf", "--input", "x.npy")


@pytest.mark.parametrize("activations", ["auto", "f32"])
def test_check_covers_every_type(device, activations):
    rows = [line.split() for line in moeblas("check", "--device", device, "--activations", activations).splitlines()]
    passed = {(row[0], row[1]) for row in rows if row[-1:] == ["ok"]}
    in_place = {("grouped", "q4_0"), ("gate_only", "e4m3"), ("gate_up", "e4m3"), ("down", "e4m3")}
    assert passed == {(name, kind) for name in ("gemm", "moe") for kind in TYPES + OWN_TYPES} | in_place
    assert [row[3] for row in rows if row[2:3] == ["stream,"]] == ["nt", "nn", "tt", "tn"]


def test_bench_times_operations_in_place(device):
    names = ["gemm_nt", "gemm_tn", "grouped", "gate_up", "down"]
    options = "--shape", "70/96,4/2/64/32", "--op", ",".join(names), "--tokens", 3, "--seconds", 0, "--json"
    rows = json.loads(moeblas("bench", "--device", device, *options))
    assert [row["type"].split()[0] for row in rows] == names
    assert [row["operations"] // 6 for row in rows] == [70 * 96, 70 * 96, 2 * 64 * 32, 4 * 64 * 32, 2 * 64 * 32]
    assert "unknown operation" in refusal("bench", "--shape", "dense", "--op", "gemm")
    assert "needs the --shape of a layer" in refusal("bench", "--shape", "dense", "--op", "down")


@pytest.mark.parametrize("architecture", BUILDERS)
def test_check_a_model(device, make_model, architecture):
    layers = 1 if architecture == "nemotron_h_moe" else 2
    assert f"All {layers} checks passed" in moeblas("check", make_model(architecture), "--device", device)


def test_weights_that_are_not_numbers_fail(model, tmp_path):
    contents = Contents(model)
    contents.set_tensor("blk.0.ffn_up_exps.weight", np.full((8, 256, 256), np.nan, np.float32))
    file = contents.save(tmp_path / "nan.gguf")
    result = attempt("check", file)
    assert result.returncode == 1
    assert "FAILED" in result.stdout
    assert "1 of 2 checks" in result.stderr
    assert "cannot be timed" in refusal("bench", file, "--json")


def test_bench_counts_the_router_and_the_shared_expert(device, model):
    shape = "--shape", "16/2/512/1024", "--type", "q8_0", "--device", device, "--router"
    rows, _ = bench(*shape, "--router-type", "bf16", "--shared", 256, "--tokens", "1,200")
    expert, dense = 3 * 512 * 1024, 3 * 512 * 256
    assert [row["routing"] for row in rows] == ["router", "router"]
    assert [row["operations"] for row in rows] == [2 * tokens * (2 * expert + dense + 16 * 512) for tokens in (1, 200)]
    assert [row["bytes"] for row in rows] == [(used * expert + dense) * 34 // 32 + 2 * 16 * 512 for used in (2, 16)]
    assert all("router:" in row["plan"] and "shared expert:" in row["plan"] for row in rows)
    assert "router:" in bench(model, "--router", "--tokens", 1, "--device", device)[0][0]["plan"]
    assert "needs a multiple of 32" in refusal("bench", *shape, "--shared", 100)
    assert "excludes" in refusal("bench", *shape, "--routing", "skewed")


def test_bench_lists_every_cell(device):
    shapes, routings = "16/2/512/1024,4096/1056", "uniform,skewed"
    rows, notes = bench(
        "--shape", shapes, "--type", "q4_0,q6_k", "--tokens", "1-2,200", "--routing", routings, "--device", device
    )
    assert notes == "moeblas: skipped: 4096/1056 has rows of 1056 values, and q6_k needs a multiple of 256\n"
    cells = [("16/2/512/1024", kind, routing) for kind in ("q4_0", "q6_k") for routing in ("uniform", "skewed")]
    cells.append(("4096/1056", "q4_0", "none"))
    assert [(row["shape"], row["type"], row["routing"], row["tokens"]) for row in rows] == [
        (*cell, tokens) for cell in cells for tokens in (1, 2, 200)
    ]
    for row in rows:
        assert row["device"] == device
        assert 0 < row["min_us"] <= row["median_us"]
        assert 0 < row["error"] < 2e-2
        floor = max(
            row["bytes"] / row["ceiling_bytes_per_second"], row["operations"] / row["ceiling_operations_per_second"]
        )
        assert row["floor_us"] == pytest.approx(floor * 1e6, abs=1e-3)
        assert device != "cpu" or row["busy"] or not row["cold"] or row["floor_us"] <= row["median_us"]

    expert_values = 3 * 512 * 1024
    assert (rows[0]["bytes"], rows[0]["operations"]) == (2 * expert_values * 18 // 32, 2 * 2 * expert_values)
    assert rows[2]["bytes"] == 16 * expert_values * 18 // 32
    assert (rows[-1]["bytes"], rows[-1]["operations"]) == (4096 * 1056 * 18 // 32, 2 * 200 * 4096 * 1056)


def test_bench_says_when_its_threads_lack_cores():
    crowded = ("--shape", "256/256", "--type", "q4_0", "--tokens", 1, "--threads", 2 * len(os.sched_getaffinity(0)))
    (row,), _ = bench(*crowded)
    assert row["busy"] is True


def test_skewed_routing_touches_fewer_experts():
    (uniform, skewed), _ = bench(
        "--shape", "256/4/256/256", "--type", "q8_0", "--tokens", 32, "--routing", "uniform,skewed"
    )
    assert skewed["bytes"] < 0.8 * uniform["bytes"]


def test_bench_a_file_with_borrowed_weights(make_model):
    (row,), notes = bench(make_model("glm4moe", dense=1), "--tokens", 4, "--borrow")
    assert (row["shape"], row["type"], row["borrow"], row["cold"], notes) == (
        "glm4moe.gguf layer 1",
        "q4_0",
        True,
        True,
        "",
    )


def test_bench_prints_a_table():
    lines = moeblas("bench", "--shape", "dense", "--type", "q4_k", "--tokens", "1,3", "--seconds", 0).splitlines()
    assert lines[-4] == "dense, q4_k, auto activations"
    assert all(column in lines[-3] for column in ("time", "GB/s", "GOP/s", "of floor"))
    assert [line.split()[0] for line in lines[-2:]] == ["1", "3"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("", "--shape"),
        ("--shape dense", "--type"),
        ("--shape dense --type q9_9", "q9_9"),
        ("--shape gpt-5 --type q4_0", "qwen3-30b-a3b"),
        ("--shape 4/8/256/256 --type q4_0", "R of at most E"),
        ("--shape 4096/1/131072/131072 --type f32", "the weights take"),
        ("--shape 2/2/131072/32 --type q4_0 --tokens 1000000 --threads 1", "buffers for 1000000 tokens"),
        ("--shape gpt-oss-20b --type q4_k", "multiple of 256"),
        ("--shape dense --type q4_0 --tokens 0", '"0"'),
        ("--shape dense --type q4_0 --tokens 9-3", '"9-3"'),
        ("--shape dense --type q4_0 --tokens 1,x", '"x"'),
        ("--shape dense --type q4_0 --tokens 99999999999999999999", "from 1 to"),
        ("--shape dense --type q4_0 --routing odd", "odd"),
    ],
)
def test_bad_benchmarks(args, cause):
    assert cause in refusal("bench", *args.split(), "--json")
