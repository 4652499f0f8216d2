#!/usr/bin/env python3
"""Run llama-bench without and with the plug-in in turn, and print tokens a second and the median ratio.

Arguments that this script does not know go to llama-bench.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path


def speeds(command: list[str], plugin: Path | None) -> dict[str, float]:
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    if plugin:
        environment["GGML_BACKEND_PATH"] = str(plugin.resolve())
    result = subprocess.run([*command, "-o", "json"], env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}llama-bench failed")
    if plugin and "moeblas: took" not in result.stderr:
        sys.exit(f"{result.stderr}the plug-in did no work")
    return {
        f"pp{test['n_prompt']} tg{test['n_gen']}".replace("pp0 ", "").replace(" tg0", ""): statistics.median(
            test["samples_ts"]
        )
        for test in json.loads(result.stdout)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("llama_bench", help="the llama-bench program")
    parser.add_argument("--plugin", type=Path, default=Path("build/lib/libggml-moeblas.so"))
    parser.add_argument("--rounds", type=int, default=5)
    args, rest = parser.parse_known_args()

    pairs = defaultdict(list)
    for number in range(args.rounds):
        print(f"round {number + 1} of {args.rounds}", file=sys.stderr)
        without, with_plugin = (speeds([args.llama_bench, *rest], plugin) for plugin in (None, args.plugin))
        for test, speed in without.items():
            pairs[test].append((speed, with_plugin[test]))

    print("| Test | llama.cpp | With the plug-in | Ratio | Range |\n| --- | --- | --- | --- | --- |")
    for test, rounds in pairs.items():
        before, after = (statistics.median(column) for column in zip(*rounds, strict=True))
        ratios = [ours / theirs for theirs, ours in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {test} | {before:.0f} | {after:.0f} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
