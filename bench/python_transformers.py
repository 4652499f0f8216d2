#!/usr/bin/env python3
"""A whole model in transformers, packed and then stock: its loading time, its memory, and tokens a second."""

from __future__ import annotations

import argparse
import copy
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import moeblas.transformers


def resident_megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


@torch.no_grad()
def speeds(model: transformers.PreTrainedModel, args: argparse.Namespace) -> dict[str, float]:
    """Each is the best of its runs. The tokens are random, so that a model needs no tokenizer."""
    torch.manual_seed(0)
    prompt = torch.randint(model.config.get_text_config().vocab_size, (1, args.tokens)).to(model.device)

    def rate(tokens: int, runs: int, work: Callable[[], torch.Tensor]) -> float:
        def seconds() -> float:
            start = time.perf_counter()
            work().sum().item()
            return time.perf_counter() - start

        return tokens / min(seconds() for _ in range(runs))

    def generate(**options: Any) -> torch.Tensor:
        lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        return model.generate(prompt[:, :1], do_sample=False, **lengths, **options)

    found = {
        f"prompt of {args.tokens}": rate(args.tokens, args.runs, lambda: model(prompt, logits_to_keep=1).logits),
        "decoding": rate(args.new_tokens, args.runs, generate),
    }
    if model.device.type == "cuda":  # transformers compiles this on a GPU alone, in the first two runs
        found["with a static cache"] = rate(
            args.new_tokens, args.runs + 2, lambda: generate(cache_implementation="static")
        )
    return found


def load_stock(config: transformers.PreTrainedConfig, args: argparse.Namespace) -> transformers.PreTrainedModel:
    auto, options = transformers.AutoModelForCausalLM, {"dtype": getattr(torch, args.stock_dtype)}
    if args.stock or args.type:
        return auto.from_pretrained(args.stock or args.model, use_kernels=False, **options).to(args.device)
    config = copy.deepcopy(config)
    del config.quantization_config
    with torch.device(args.device):
        return auto.from_config(config, **options).eval()


def main() -> None:
    on_card, dtypes = torch.cuda.is_available(), ["float32", "bfloat16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, a folder or a hub repository")
    parser.add_argument("--type", help="to quantize float experts to")
    parser.add_argument("--dense-type", help="to quantize the other float matrices to, or float")
    parser.add_argument("--dtype", choices=dtypes, help="of the packed model's activations")
    parser.add_argument("--stock", help="the model in floats; by default MODEL with --type, and else random weights")
    parser.add_argument("--stock-dtype", choices=dtypes, default="bfloat16")
    parser.add_argument("--device", default="cuda" if on_card else "cpu")
    parser.add_argument("--tokens", type=int, default=2048 if on_card else 128, help="of the prompt")
    parser.add_argument("--new-tokens", type=int, default=96 if on_card else 32)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    # Starting the card is not part of loading.
    torch.ones(1, device=args.device).item()
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    model = moeblas.transformers.from_pretrained(
        args.model, args.device, type=args.type, dense_type=args.dense_type, dtype=args.dtype
    )
    seconds, peak = time.perf_counter() - start, resident_megabytes("VmHWM") - before
    print(f"loading took {seconds:.1f} s on {torch.get_num_threads()} threads, and at most {peak:.0f} MB of the host's")
    ours, config = {"weights, MB": model.get_memory_footprint() / 1e6} | speeds(model, args), model.config
    del model
    torch.compiler.reset()
    stock = load_stock(config, args)
    theirs = {"weights, MB": stock.get_memory_footprint() / 1e6} | speeds(stock, args)

    print(f"{'':<22}{'stock':>10}{'moeblas':>10}{'ratio':>8}")
    for name, value in ours.items():
        print(f"{name:<22}{theirs[name]:>10.1f}{value:>10.1f}{value / theirs[name]:>8.2f}")


if __name__ == "__main__":
    main()
