#!/usr/bin/env python3
"""Fails if a file includes one from a layer that its own may not use. docs/internals/architecture.md has the layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each may also use whatever those use, and the public headers.
USES = {
    "src/base": [],
    "src/os": ["src/base"],
    "src/layout": ["src/os"],
    "src/formats": ["src/layout"],
    "src/backend": ["src/layout"],
    "src/cpu": ["src/backend"],
    "src/gpu": ["src/backend"],
    "src/cuda": ["src/gpu"],
    "src/shader": ["src/gpu"],
    "src/shader/vulkan": ["src/shader"],
    "src/shader/opencl": ["src/shader"],
    "src/offload": ["src/backend"],
    "src/checkpoint": ["src/formats"],
    "src/reference": ["src/formats"],
    "src/api": ["src/offload", "src/checkpoint", "src/reference"],
    "src/compat": ["src/api"],
    **{folder: [] for folder in ("include", "cli", "python", "integrations", "examples", "bench")},
}
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh", ".inc", ".cl", ".comp"}
# Within src/, only src/os may use these.
SYSTEM_HEADER = re.compile(r"(sys/.*|linux/.*|dlfcn|fcntl|omp|pthread|sched|semaphore|unistd|windows)\.h")
INCLUDE = re.compile(r'\s*#\s*include\s*["<](.+)[">]')


def layer_of(path: Path) -> str:
    parts = path.relative_to(ROOT).parts
    if (inner := "/".join(parts[:3])) in USES:
        return inner
    return "/".join(parts[:2]) if parts[0] == "src" else parts[0]


def allowed(layer: str) -> set[str]:
    return {layer, "include"}.union(*(allowed(lower) for lower in USES[layer]))


def faults(source: Path) -> Iterator[str]:
    layer = layer_of(source)
    if layer not in USES:
        yield f"{source.relative_to(ROOT)}: {layer} is no known layer"
        return
    for number, line in enumerate(source.read_text().splitlines(), 1):
        for name in INCLUDE.findall(line):
            if SYSTEM_HEADER.fullmatch(name) and layer.startswith("src/") and layer != "src/os":
                yield f"{source.relative_to(ROOT)}:{number}: only src/os may call the operating system"
            for target in ((folder / name).resolve() for folder in (source.parent, ROOT / "src")):
                if target.is_file() and target.is_relative_to(ROOT) and layer_of(target) not in allowed(layer):
                    yield f"{source.relative_to(ROOT)}:{number}: {layer} may not use {layer_of(target)}"


def main() -> None:
    folders = {layer.split("/")[0] for layer in USES}
    sources = sorted(path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SUFFIXES)
    sys.exit("\n".join(fault for source in sources for fault in faults(source)) or None)


if __name__ == "__main__":
    main()
