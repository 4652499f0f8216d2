#!/usr/bin/env python3
"""A peer for cpu_paired.py: OpenBLAS's sgemm, as NumPy's wheels bundle it, on f32 weights whatever the type."""

import argparse
import os
import statistics
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", metavar="N/K")
    parser.add_argument("type")
    parser.add_argument("tokens")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()

    os.environ["OPENBLAS_NUM_THREADS"] = options.threads  # read when NumPy loads
    import numpy as np

    rows, columns = map(int, options.shape.split("/"))
    random = np.random.default_rng(0)
    weights = random.standard_normal((rows, columns), dtype=np.float32)
    print("tokens,median_ms")
    for tokens in map(int, options.tokens.split(",")):
        x = random.standard_normal((tokens, columns), dtype=np.float32)
        y = x @ weights.T
        times: list[float] = []
        while len(times) < 3 or sum(times) < options.seconds:
            start = time.perf_counter()
            np.matmul(x, weights.T, out=y)
            times.append(time.perf_counter() - start)
        print(f"{tokens},{statistics.median(times) * 1e3}")


if __name__ == "__main__":
    main()
