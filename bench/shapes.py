"""The shapes that `moeblas bench` knows by name, from its own table."""

import re
from pathlib import Path

_ROWS = re.findall(r'\{"(\S+)", "([\d/]+)"\}', (Path(__file__).parents[1] / "cli/shapes.hpp").read_text())
SHAPES = {name: tuple(map(int, sizes.split("/"))) for name, sizes in _ROWS}
LAYERS = {name: sizes for name, sizes in SHAPES.items() if len(sizes) == 4}
