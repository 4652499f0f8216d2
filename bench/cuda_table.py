#!/usr/bin/env python3
"""Measures the CUDA layer on an H100, and prints the tables of docs/benchmarks/gpu.md with their plot.

The peers' times are not measured here: they are in cuda_h100_*.csv. PyTorch's are, as a check that the card is
like the one that those were measured on.
"""

import argparse
import csv
import json
import statistics
import subprocess
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Cell = tuple[str, str, int]  # shape, type, tokens
Results = dict[str, list[Row]]

# The H100's memory bandwidth and cuBLAS's bf16 rate. Fixed, so that the peers have the same floor.
BYTES_PER_US = 3240e3
OPERATIONS_PER_US = 796e6


def read_peers(name: str) -> dict[Cell, Row]:
    with (Path(__file__).parent / name).open() as file:
        return {(row["shape"], row["type"], int(row["tokens"])): row for row in csv.DictReader(file)}


def cases_of(cells: Iterable[Cell]) -> dict[tuple[str, str], list[int]]:
    return {case: [cell[2] for cell in group] for case, group in groupby(cells, key=lambda cell: cell[:2])}


PEERS = read_peers("cuda_h100_peers.csv")
FP8_PEERS = read_peers("cuda_h100_fp8_peers.csv")
GGML_TYPES = read_peers("cuda_h100_ggml_types.csv")
CASES = cases_of(PEERS)
SWEEP = "1-130,254-258,510-514"
# Those that ggml cannot run here come last.
OTHER_TYPES = "tq1_0,tq2_0,int4_g32,int4_g128,int8_g32,f8_e4m3,fp8,fp8_g32,f32"
TYPES = ",".join([*(kind for _, kind in cases_of(GGML_TYPES)), OTHER_TYPES])
PYTORCH_US = {"cuBLAS, dense, 512 tokens": 96.8, "grouped_mm, the two products of qwen3-30b-a3b, 512 tokens": 481.2}


def bench(moeblas: str, shape: str, types: str, tokens: str, *more: str) -> list[Row]:
    command = [moeblas, "bench", "--device", "cuda", "--json", "--shape", shape, "--type", types, "--tokens", tokens]
    return json.loads(subprocess.run([*command, *more], stdout=subprocess.PIPE, check=True).stdout)


def measure_cells(moeblas: str, cells: Iterable[Cell], *more: str) -> list[Row]:
    return [
        row
        for (shape, kind), tokens in cases_of(cells).items()
        for row in bench(moeblas, shape, kind, ",".join(map(str, tokens)), *more)
    ]


def measure_sweep(moeblas: str) -> list[Row]:
    first_types = dict(reversed(CASES.keys()))
    return [
        row for shape, kind in first_types.items() for row in bench(moeblas, shape, kind, SWEEP, "--seconds", "0.004")
    ]


def measure_pytorch() -> list[Row]:
    import torch

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    def microseconds(work: Callable[[], object]) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
        for event in events:
            work()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3

    x, dense = normal(512, 4096), normal(14336, 4096)
    ends = torch.randint(128, (4096,), device="cuda").bincount(minlength=128).cumsum(0).int()
    products = [(normal(4096, 2048), normal(128, 1536, 2048)), (normal(4096, 768), normal(128, 2048, 768))]
    times = [
        microseconds(lambda: x @ dense.T),
        microseconds(lambda: [torch.nn.functional.grouped_mm(a, b.mT, offs=ends) for a, b in products]),
    ]
    return [{"name": name, "median_us": time} for name, time in zip(PYTORCH_US, times, strict=True)]


PARTS: dict[str, Callable[[str], list[Row]]] = {
    "cells": lambda moeblas: measure_cells(moeblas, PEERS, "--routing", "uniform,skewed"),
    "fp8": lambda moeblas: measure_cells(moeblas, FP8_PEERS, "--activations", "fp8"),
    "types": lambda moeblas: bench(moeblas, "qwen3-30b-a3b", TYPES, "1,64,512"),
    "sweep": measure_sweep,
    "pytorch": lambda _: measure_pytorch(),
}


def floor(row: Row) -> float:
    return max(row["bytes"] / BYTES_PER_US, row["operations"] / OPERATIONS_PER_US)


def over_floor(row: Row) -> float:
    return row["median_us"] / floor(row)


def by_cell(rows: list[Row], skewed: bool = False) -> dict[Cell, Row]:
    return {(row["shape"], row["type"], row["tokens"]): row for row in rows if (row["routing"] == "skewed") == skewed}


def print_table(header: list[str], lines: Iterable[list[object]]) -> None:
    print()
    rows: list[Sequence[object]] = [header, ["---"] * len(header), *lines]
    for line in rows:
        cells = (f"{cell:.{int(cell < 1000)}f}" if isinstance(cell, float) else str(cell) for cell in line)
        print(f"| {' | '.join(cells)} |")


def print_summary(over_peer: list[float]) -> None:
    print(f"\nOver the best peer: {statistics.geometric_mean(over_peer):.2f}x as a geometric mean", end="")
    print(f", and {min(over_peer):.2f}x at least.")


def report_cells(results: Results) -> None:
    skewed = by_cell(results["cells"], skewed=True)
    lines: list[list[object]] = []
    over_peer = []
    for cell, row in by_cell(results["cells"]).items():
        ours, peer = row["median_us"], PEERS[cell]
        over_peer.append(float(peer["peer_us"]) / ours)
        lines.append(
            [*cell, floor(row), f"**{ours:.{int(ours < 1000)}f}**"]
            + [f"{float(peer['ggml_us']) / ours:.2f}x" if peer["ggml_us"] else ""]
            + [f"{over_peer[-1]:.2f}x {peer['peer']}"]
            + [f"{skewed[cell]['median_us'] / ours:.2f}" if cell in skewed else ""]
        )
    header = ["Shape", "Type", "Tokens", "Floor", "moeblas", "Over ggml 1.0", "Over the best peer"]
    print_table([*header, "Skewed / uniform"], lines)
    print_summary(over_peer)


def report_fp8(results: Results) -> None:
    lines: list[list[object]] = []
    over_peer = []
    for cell, row in by_cell(results["fp8"]).items():
        peer = FP8_PEERS[cell]
        over_peer.append(float(peer["peer_us"]) / row["median_us"])
        lines.append([*cell, row["median_us"], f"{over_peer[-1]:.2f}x {peer['peer']}"])
    print_table(["Shape", "Type", "Tokens", "moeblas", "Over the best peer"], lines)
    print_summary(over_peer)


def report_types(results: Results) -> None:
    def describe(row: Row) -> str:
        ours, ggml = row["median_us"], GGML_TYPES.get((row["shape"], row["type"], row["tokens"]))
        return f"{ours:.{int(ours < 100)}f}" + (f" ({float(ggml['ggml_us']) / ours:.2f}x)" if ggml else "")

    groups = {kind: list(rows) for kind, rows in groupby(results["types"], key=lambda row: row["type"])}
    print_table(
        ["Type", *(str(row["tokens"]) for row in next(iter(groups.values())))],
        ([kind, *map(describe, rows)] for kind, rows in groups.items()),
    )


def report_sweep(results: Results) -> None:
    lines: list[list[object]] = []
    for shape, rows in groupby(results["sweep"], key=lambda row: row["shape"]):
        steps = [(a, b) for a, b in pairwise(rows) if b["tokens"] == a["tokens"] + 1]
        rises = sorted(((over_floor(b) / over_floor(a) - 1, b["tokens"]) for a, b in steps), reverse=True)
        lines.append([shape, ", ".join(f"{rise:.0%} at {tokens}" for rise, tokens in rises[:3])])
    print_table(["Shape", "Largest rises in time over floor, from one token less"], lines)


def report_pytorch(results: Results) -> None:
    lines = ([row["name"], row["median_us"], PYTORCH_US[row["name"]]] for row in results["pytorch"])
    print_table(["PyTorch, bf16", "This card", "The peers' card"], lines)


REPORTS = {
    "cells": report_cells,
    "types": report_types,
    "fp8": report_fp8,
    "sweep": report_sweep,
    "pytorch": report_pytorch,
}


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    cells = by_cell(results["cells"])
    figure, grid = plt.subplots(2, len(CASES) // 2, figsize=(13, 6), sharey=True, layout="constrained")
    for axes, ((shape, kind), counts) in zip(grid.flat, CASES.items(), strict=True):
        rows = [cells[shape, kind, tokens] for tokens in counts]
        times = [float(PEERS[shape, kind, row["tokens"]]["peer_us"]) / floor(row) for row in rows]
        axes.plot(counts, times, "o--", label="best peer")
        axes.plot(counts, [over_floor(row) for row in rows], "o-", color="black", label="moeblas")
        axes.set(xscale="log", yscale="log", title=f"{shape}, {kind}", ylim=(1, 5))
        axes.set_xticks(counts, map(str, counts))
        axes.set_yticks([1, 1.5, 2, 3, 4], ["1", "1.5", "2", "3", "4"])
        axes.minorticks_off()
    grid[0, 0].legend()
    figure.supxlabel("tokens")
    figure.supylabel("time over floor (lower is better)")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file; parts that it holds are not measured again")
    parser.add_argument("--moeblas", default="build/bin/moeblas")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--plot", type=Path, help="an image to write; needs matplotlib")
    options = parser.parse_args()

    results: Results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for part in options.parts:
        if part not in results:
            results[part] = PARTS[part](options.moeblas)
            options.results.write_text(json.dumps(results))
    for part, report in REPORTS.items():
        if part in results:
            report(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
