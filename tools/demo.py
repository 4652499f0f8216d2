#!/usr/bin/env python3
"""`make demo`: makes a small model, runs and checks one of its layers, and times a layer of a real model's size."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from make_moe_gguf import Sizes, write_model

SIZES = Sizes(layers=2, embd=512, ff=256, experts=16, used=4)


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def show(*command: str | Path) -> None:
    words = [str(word) for word in command]
    print(f"$ {shlex.join(words)}", flush=True)
    if status := subprocess.run(words).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moeblas", type=Path, help="the command")
    parser.add_argument("folder", type=Path, help="for the model and the arrays")
    args = parser.parse_args()
    moeblas = args.moeblas
    model, x, y = (args.folder / name for name in ("model.gguf", "x.npy", "y.npy"))

    step("A small Qwen3-MoE model with random Q4_0 experts")
    args.folder.mkdir(parents=True, exist_ok=True)
    write_model(model, "qwen3moe", SIZES, expert_type="q4_0")
    show(moeblas, "inspect", model)

    step("Run a layer on 16 tokens")
    np.save(x, np.random.default_rng(0).standard_normal((16, SIZES.embd), dtype=np.float32))
    show(moeblas, "run", model, "--layer", "0", "--input", x, "--output", y)
    result = np.load(y)
    print(f"{y} is {result.dtype} {list(result.shape)}, and starts with {np.array2string(result[0, :4], precision=4)}")

    devices = subprocess.run([moeblas, "devices"], check=True, capture_output=True, text=True).stdout
    for device in ["cpu", "cuda"] if "\ncuda:" in devices else ["cpu"]:
        where, options = ("the CPU", []) if device == "cpu" else ("the GPU", ["--device", device])
        step(f"Check {where} against the f64 reference")
        show(moeblas, "check", model, *options)
        step(f"Time one layer of Qwen3-30B-A3B's size on {where}")
        show(moeblas, "bench", "--shape", "qwen3-30b-a3b", "--type", "q4_0", "--tokens", "1,8,64,512", *options)

    print(f"\nNext, try a model of your own: {moeblas} inspect MODEL.gguf")


if __name__ == "__main__":
    main()
