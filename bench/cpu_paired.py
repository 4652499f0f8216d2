#!/usr/bin/env python3
"""Times moeblas and a peer in turns, and prints the median of the ratios: above 1, moeblas is faster.

The peer is a program that you have built. docs/benchmarks/method.md says what it must take and print.
"""

import argparse
import csv
import json
import os
import shlex
import statistics
import subprocess
import sys

from shapes import SHAPES

DEFAULT_CASES = [
    *(f"qwen3-30b-a3b:{name}" for name in ("q4_0", "q4_k", "q6_k", "q8_0")),
    "gpt-oss-20b:mxfp4",
    "mixtral-8x7b:q4_0",
]


def output_of(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, check=False, env={"OMP_PROC_BIND": "true", **os.environ}
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{shlex.join(command)} failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def time_moeblas(options: argparse.Namespace, shape: str, weights: str, flags: str) -> list[float]:
    command = [options.moeblas, "bench", "--shape", shape, "--type", weights, "--tokens", options.tokens, "--json"]
    command += ["--threads", str(options.threads), "--seconds", str(options.seconds), *shlex.split(flags)]
    return [row["median_us"] / 1e3 for row in json.loads(output_of(command))]


def time_ours(options: argparse.Namespace, shape: str, weights: str) -> list[float]:
    return time_moeblas(options, shape, weights, options.flags)


def time_peer(options: argparse.Namespace, shape: str, weights: str) -> list[float]:
    if options.peer == "self":
        return time_moeblas(options, shape, weights, "")
    sizes = "/".join(map(str, SHAPES.get(shape, [shape])))
    command = [options.peer, sizes, weights, options.tokens, *shlex.split(options.peer_flags)]
    command += ["--threads", str(options.threads), "--seconds", str(options.seconds)]
    return [float(row["median_ms"]) for row in csv.DictReader(output_of(command).splitlines())]


def compare(options: argparse.Namespace, case: str) -> list[float]:
    """Prints the case's row of the table, and returns its ratios."""
    shape, weights = case.split(":")
    ours: list[list[float]] = []
    theirs: list[list[float]] = []
    for index in range(options.rounds):
        turns = [(ours, time_ours), (theirs, time_peer)]
        for times, measure in turns if index % 2 == 0 else reversed(turns):
            times.append(measure(options, shape, weights))
    ratios, cells = [], []
    for our_times, peer_times in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        ratios.append(statistics.median(peer / our for our, peer in zip(our_times, peer_times, strict=True)))
        cells.append(f"{ratios[-1]:.2f}x ({median_text(our_times)} / {median_text(peer_times)})")
    print_row(f"{shape} {weights}", cells)
    return ratios


def median_text(times: tuple[float, ...]) -> str:
    median = statistics.median(times)
    return f"{median:.0f}" if median >= 100 else f"{median:#.3g}"


def print_row(label: str, cells: list[str]) -> None:
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("peer", help="the path of the peer's benchmark, or `self` for moeblas without --flags")
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="SHAPE:TYPE", help="what to time")
    parser.add_argument("--moeblas", default="build/bin/moeblas", help="the path of our command")
    parser.add_argument("--tokens", default="1,8,64,512", help="batch sizes")
    parser.add_argument("--threads", type=int, default=2, help="for both sides")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each batch size in each turn")
    parser.add_argument("--flags", default="", help="more for `moeblas bench`, such as --flags=--borrow")
    parser.add_argument("--peer-flags", default="--repack --huge-pages", help="more for the peer")
    options = parser.parse_args()
    if options.rounds < 1 or any(case.count(":") != 1 for case in options.cases):
        parser.error("expected at least one round, and cases such as qwen3-30b-a3b:q4_0")

    tokens = options.tokens.split(",")
    print_row("Ratio (our ms / the peer's), by tokens", tokens)
    print_row("---", ["---"] * len(tokens))
    ratios = [compare(options, case) for case in options.cases]
    print_row("Median", [f"{statistics.median(column):.2f}x" for column in zip(*ratios, strict=True)])


if __name__ == "__main__":
    main()
