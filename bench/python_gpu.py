#!/usr/bin/env python3
"""Times a MoE block from PyTorch on a CUDA card: its backward pass, training, transformers' own block, and a cache."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import numpy as np
import python_training
import torch
from shapes import LAYERS

import moeblas
import moeblas.torch

PARTS = ["backward", "training", "transposed", "transformers", "cache"]


def microseconds(work: Callable[[], object], calls: int = 10, rounds: int = 3) -> float:
    """A call's share of a run of them, the host's part included."""
    work()
    times = []
    for _ in range(rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / calls)
    return statistics.median(times)


def graph_microseconds(work: Callable[[], object]) -> float:
    """The same without the host's part."""
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return microseconds(graph.replay)


def random_recipe(shape: str) -> moeblas.Recipe:
    experts, top_k, hidden, width = LAYERS[shape]
    router = np.random.default_rng(0).standard_normal((experts, hidden), np.float32) / hidden**0.5
    routing = moeblas.Routing(top_k, renormalize=True)
    return moeblas.Recipe(python_training.random_experts(experts, hidden, width, "cuda"), routing, router)


def time_backward(layer: moeblas.torch.MoELayer, tokens: int, routes: bool) -> str:
    x, grad = torch.randn(2, tokens, layer.packed.hidden, dtype=torch.bfloat16, device="cuda")
    inputs = [x.requires_grad_()]
    if not routes:
        ids, weights = moeblas.route(torch.randn(tokens, layer.packed.experts, device="cuda"), layer.packed.routing)
        inputs += [ids, weights.requires_grad_()]
    with torch.no_grad():
        fused = microseconds(lambda: layer(*inputs))
    forward, y = microseconds(lambda: layer(*inputs)), layer(*inputs)
    through = functools.partial(torch.autograd.grad, y, inputs[::2], grad, retain_graph=True)
    backward = {"eager": microseconds(through)}
    with torch.autograd.set_multithreading_enabled(False):
        backward["on the caller's thread"] = microseconds(through)

    def step(with_backward: bool) -> object:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        result = layer(*leaves)
        return torch.autograd.grad(result, leaves[::2], grad) if with_backward else result

    backward["in a graph"] = graph_microseconds(lambda: step(True)) - graph_microseconds(lambda: step(False))
    times = "; ".join(f"{how} {time:.0f} us, {time / forward:.2f}x" for how, time in backward.items())
    return f"forward {forward:.0f} us, or {fused:.0f} without gradients. Backward: {times}"


def time_transposed(layer: moeblas.torch.MoELayer, tokens: int) -> str:
    """The backward pass's two products, each with its sort."""
    packed, experts = layer.packed, layer.packed._packed.experts
    ids, _ = moeblas.route(torch.randn(tokens, packed.experts, device="cuda"), packed.routing)
    product, times = functools.partial(moeblas.moe_gemm, ids=ids, transposed=True, bf16_rows=True), []
    for name, weights, gate, shape in (
        ("down", experts.down, None, (tokens, packed.hidden)),
        ("gate and up", experts.up, experts.gate, (*ids.shape, 2 * packed.width)),
    ):
        grad = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        out = grad.new_empty((*ids.shape, weights.shape[-1]))
        time = graph_microseconds(functools.partial(product, grad, weights, gate=gate, out=out))
        times.append(f"{name} {time:.0f} us, {2 * out.numel() * shape[-1] / time / 1e6:.0f} TFLOP/s")
    return "; ".join(times)


def compare_with_transformers(shape: str, layer: moeblas.torch.MoELayer, batches: list[int]) -> None:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    experts, top_k, hidden, width = LAYERS[shape]
    config = qwen3.Qwen3MoeConfig(
        num_experts=experts,
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        moe_intermediate_size=width,
        norm_topk_prob=True,
    )
    with torch.device("cuda"):
        stock, packed = (qwen3.Qwen3MoeSparseMoeBlock(config).bfloat16().requires_grad_(False) for _ in range(2))
    for parameter in stock.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    packed.gate, packed.experts = stock.gate, layer
    for tokens in batches:
        x = torch.randn(1, tokens, hidden, dtype=torch.bfloat16, device="cuda")
        times = {}
        # batched_mm copies an expert for each pair.
        for name in ["grouped_mm", "batched_mm"][: 2 if tokens <= 8 else 1]:
            config._experts_implementation = name
            times[name] = microseconds(functools.partial(stock, x))
        ours, best = microseconds(functools.partial(packed, x)), min(times, key=times.__getitem__)
        print(
            f"{shape}, {tokens} tokens: {best} {times[best]:.0f} us, moeblas {ours:.0f} us, {times[best] / ours:.2f}x"
        )


def time_cache(shape: str, recipe: moeblas.Recipe, layer: moeblas.torch.MoELayer) -> None:
    """With room for half of the experts. Random tokens choose all alike, which is the worst that a cache can meet."""
    cache = moeblas.torch.ExpertCache(layer.packed.nbytes // 2)
    cached, on_host = moeblas.torch.MoELayer(recipe, "cuda", cache=cache), moeblas.torch.MoELayer(recipe)

    def each(layer: torch.nn.Module, inputs: torch.Tensor) -> str:
        return f"{microseconds(lambda: [layer(batch) for batch in inputs], calls=1) / len(inputs):.0f} us"

    for tokens, calls in ((1, 100), (64, 5), (512, 2)):
        x = torch.randn(calls, tokens, layer.packed.hidden, dtype=torch.bfloat16, device="cuda")
        times = f"cached {each(cached, x)}, all on the CPU {each(on_host, x.cpu())}, all on the card {each(layer, x)}"
        print(f"{shape}, {tokens} tokens: {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LAYERS, default=list(LAYERS)[:3])
    parser.add_argument("--what", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for shape in args.shapes:
        recipe = random_recipe(shape)
        layer = moeblas.torch.MoELayer(recipe, "cuda")
        for routes in (False, True) if "backward" in args.what else ():
            print(f"{shape}, 4096 tokens, {'with' if routes else 'no'} router:", time_backward(layer, 4096, routes))
        for rank, timer in ((0, graph_microseconds), (16, microseconds)) if "training" in args.what else ():
            python_training.compare(shape, 4096, rank, "cuda", timer, ["bfloat16"])
        for tokens in (64, 4096) if "transposed" in args.what else ():
            print(f"{shape}, {tokens} tokens, transposed:", time_transposed(layer, tokens))
        if "transformers" in args.what:
            compare_with_transformers(shape, layer, [1, 8, 64, 512, 4096])
        if "cache" in args.what:
            time_cache(shape, recipe, layer)


if __name__ == "__main__":
    main()
