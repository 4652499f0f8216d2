#!/usr/bin/env python3
"""Compare `moeblas run` with transformers' own MoE layers, on a trained Granite model's real hidden states.

Needs torch, transformers and gguf, and llama-quantize from `make deps`. Prints the table of docs/guide/numerics.md.
"""

import argparse
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from make_moe_gguf import finish

ROOT = Path(__file__).resolve().parents[1]


def capture_inputs(name: str, text: str, tokens: int) -> tuple[list[torch.nn.Module], list[torch.Tensor]]:
    """Each layer's MoE block, in f32, and what the text makes its input."""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens]
    blocks = [layer.block_sparse_moe for layer in model.layers]
    inputs: list[torch.Tensor] = []
    hooks = [block.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for block in blocks]
    model(ids)
    for hook in hooks:
        hook.remove()
    return blocks, inputs


def write_block(path: Path, block: torch.nn.Module) -> None:
    """As layer 0 of a model, with the keys that llama-quantize insists on."""
    experts, hidden, width = block.experts.down_proj.shape
    writer = gguf.GGUFWriter(path, "granitemoe")
    writer.add_block_count(1)
    writer.add_context_length(1)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_logit_scale(1.0)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(block.router.top_k)
    writer.add_tensor("blk.0.ffn_gate_inp.weight", block.router.weight.numpy())
    for part, values in zip(("gate", "up", "down"), projections(block), strict=True):
        writer.add_tensor(f"blk.0.ffn_{part}_exps.weight", values.half().contiguous().numpy())
    finish(writer)


def projections(block: torch.nn.Module) -> list[torch.Tensor]:
    return [*block.experts.gate_up_proj.data.chunk(2, dim=1), block.experts.down_proj.data]


def load_weights(block: torch.nn.Module, path: Path) -> None:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for part, values in zip(("gate", "up", "down"), projections(block), strict=True):
        tensor = tensors[f"blk.0.ffn_{part}_exps.weight"]
        values.copy_(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)))


def relative_error(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of each token."""
    return np.linalg.norm(values - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--types", default="f16,q8_0,q6_k,q4_k,q4_0")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    parser.add_argument("--tokens", type=int, default=256, help="at most")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--moeblas", type=Path, default=ROOT / "build/bin/moeblas")
    parser.add_argument("--llama-quantize", type=Path, default=ROOT / ".deps/llama/bin/llama-quantize")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    blocks, inputs = capture_inputs(args.model, args.text.read_text(), args.tokens)
    errors: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        full, quantized, x_file, y_file = (Path(folder, name) for name in ("f16.gguf", "q.gguf", "x.npy", "y.npy"))
        for block, x in zip(blocks, inputs, strict=True):
            np.save(x_file, x.numpy())
            original = block(x).numpy()
            write_block(full, block)
            for kind in args.types.split(","):
                subprocess.run([args.llama_quantize, "--pure", full, quantized, kind], check=True, capture_output=True)
                load_weights(block, quantized)
                same_weights = block(x).numpy()
                for activations in ("f32", "auto"):
                    run = [args.moeblas, "run", quantized, "--layer", "0", "--input", x_file, "--output", y_file]
                    subprocess.run([*run, "--device", args.device, "--activations", activations], check=True)
                    errors[kind][f"`{activations}`, same weights"].append(relative_error(np.load(y_file), same_weights))
                errors[kind]["`auto`, original weights"].append(relative_error(np.load(y_file), original))
                errors[kind]["Quantization alone"].append(relative_error(same_weights, original))

    print(f"{len(blocks)} layers, {inputs[0].shape[1]} tokens. Relative error of a token: median / worst.\n")
    columns = list(next(iter(errors.values())))
    print(f"| Experts | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for kind, row in errors.items():
        print(f"| {kind} | {' | '.join(f'{np.median(row[name]):.1e} / {np.max(row[name]):.1e}' for name in columns)} |")


if __name__ == "__main__":
    main()
