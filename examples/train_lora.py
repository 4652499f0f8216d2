#!/usr/bin/env python3
"""Fine-tunes a model's 4-bit experts with LoRA, saves the adapter, and chats with the result.

With no data, it teaches Granite a few facts about this library. It needs transformers and PEFT.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

import moeblas.transformers

Chat = list[dict[str, str]]

FACTS = {
    "What is moeblas?": "moeblas is a library that runs quantized mixture-of-experts layers.",
    "Which devices does moeblas run on?": "It runs on CPUs, and on GPUs through CUDA, Vulkan and OpenCL.",
    "Which language is moeblas written in?": "It is written in C++20, with interfaces for C and Python.",
    "Can moeblas fine-tune a model?": "Yes. It trains LoRA adapters on experts that stay packed.",
}


def read_chats(path: Path | None) -> list[Chat]:
    if path is None:
        return [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in FACTS.items()]
    chats = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            chats.append(json.loads(line)["messages"])
            answered = len(chats[-1]) > 1 and chats[-1][-1]["role"] == "assistant"
        except (ValueError, KeyError, TypeError):
            answered = False
        if not answered:
            sys.exit(f"{path}:{number}: a line must be JSON whose 'messages' end with the assistant's answer")
    return chats or sys.exit(f"{path} has no chats")


def make_batch(tokenizer: transformers.PreTrainedTokenizerBase, chats: list[Chat]) -> transformers.BatchEncoding:
    """The loss counts only each chat's last answer."""
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for labels, chat in zip(batch["labels"], chats, strict=True):
        labels[: len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])] = -100
    return batch


def answer(model: peft.PeftModel, tokenizer: transformers.PreTrainedTokenizerBase, chat: Chat, most: int) -> str:
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=most, do_sample=False)
    return str(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    parser.add_argument("--type", default="q4_k", help="of the experts, or 'stored' for a quantized checkpoint")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, help='a line for each chat: {"messages": [{"role": ..., "content": ...}]}')
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4, help="chats in a step")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    parser.add_argument("--new-tokens", type=int, default=40, help="the most in an answer")
    args = parser.parse_args()

    chats = read_chats(args.data)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = moeblas.transformers.from_pretrained(
        args.model, args.device, type=None if args.type == "stored" else args.type
    )
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(base, config).train()
    print(f"training {model.get_nb_trainable_parameters()[0]:,} parameters")

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate, fused=True)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        batch = make_batch(tokenizer, [chats[index] for index in torch.randperm(len(chats))[: args.batch]])
        loss = model(**batch.to(model.device), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = f"step {step}: loss {loss.item():.3f} on {batch['input_ids'].numel()} tokens"
        print(f"{report} in {time.perf_counter() - start:.1f} s", flush=True)
    if args.output:
        model.save_pretrained(args.output)

    model.eval()
    print(f"\n> {chats[0][-2]['content']}")
    with model.disable_adapter():
        print("before:", answer(model, tokenizer, chats[0][:-1], args.new_tokens))
    print("after:", answer(model, tokenizer, chats[0][:-1], args.new_tokens))
    print("\nAsk your own questions, and end with Ctrl-D.", flush=True)
    chat: Chat = []
    for line in filter(str.strip, sys.stdin):
        chat.append({"role": "user", "content": line.strip()})
        chat.append({"role": "assistant", "content": answer(model, tokenizer, chat, args.new_tokens)})
        print(chat[-1]["content"], flush=True)


if __name__ == "__main__":
    main()
