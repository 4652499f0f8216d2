#!/usr/bin/env python3
"""What quantizing costs a trained model: its perplexity, and its KL divergence from the model in float32."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import moeblas.transformers


def load(name: str, variant: str, device: str) -> transformers.PreTrainedModel:
    if variant not in ("float32", "bfloat16", "nf4"):
        type, _, dense_type = variant.partition("/")
        return moeblas.transformers.from_pretrained(name, device, type=type, dense_type=dense_type or None)
    options = {"dtype": "bfloat16" if variant == "nf4" else variant, "device_map": device, "use_kernels": False}
    if variant == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder of float weights, or a hub repository")
    parser.add_argument("variants", nargs="+", help="TYPE, TYPE/DENSE_TYPE, bfloat16, or nf4 for bitsandbytes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--text", type=Path, help="by default Python's reference manual, as pydoc has it")
    parser.add_argument("--tokens", type=int, default=512, help="of a window")
    parser.add_argument("--windows", type=int, default=2)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(" ".join(text.split())).input_ids
    if len(tokens) < (needed := args.windows * args.tokens):
        parser.error(f"the text must have {needed} tokens, but has {len(tokens)}")
    windows = torch.tensor(tokens[:needed], device=args.device).view(args.windows, 1, args.tokens)
    targets, reference = windows[:, 0, 1:].flatten(), None
    print(f"{'':<12}{'MB':>6}{'perplexity':>12}{'KL':>9}{'same top token':>16}")
    for variant in ("float32", *args.variants):
        model = load(args.model, variant, args.device)
        scores = torch.cat([model(window).logits[0, :-1].float().log_softmax(-1) for window in windows])
        megabytes = model.get_memory_footprint() / 1e6
        del model
        reference = scores if reference is None else reference
        perplexity = torch.nn.functional.nll_loss(scores, targets).exp()
        divergence = torch.nn.functional.kl_div(scores, reference, reduction="batchmean", log_target=True)
        same = (scores.argmax(-1) == reference.argmax(-1)).float().mean()
        print(f"{variant:<12}{megabytes:>6.0f}{perplexity:>12.3f}{divergence:>9.4f}{same:>16.1%}", flush=True)


if __name__ == "__main__":
    main()
