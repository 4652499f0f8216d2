"""From the sdist to a wheel, and from that into a new environment outside the checkout.

The wheel takes the library and the command from the build folder, so only the extension is compiled again.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import moeblas
from support import BUILD, ROOT, license_phrases

USE = """
import sys, numpy, moeblas
assert moeblas.__file__.startswith(sys.prefix)
assert {line.split()[-1] for line in open("/proc/self/maps") if "libmoeblas" in line} == {
    moeblas.__path__[0] + "/lib/libmoeblas.so.0"
}
print(moeblas.MoELayer.from_file(sys.argv[1], layer=0)(numpy.ones((3, 256), "f")).shape)
"""


def test_sdist_wheel_and_command(make_model, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}

    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    backend = "import sys; from scikit_build_core.build import build_sdist; build_sdist(sys.argv[1])"
    run(sys.executable, "-c", backend, tmp_path, cwd=ROOT)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    sdist, prebuilt = tmp_path / f"moeblas-{moeblas.__version__}.tar.gz", f"cmake.define.MOEBLAS_PREBUILT={BUILD}"
    run(*pip, "wheel", *offline, "--no-build-isolation", "--no-cache-dir", f"--config-settings={prebuilt}", sdist)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 60e6
    assert {"moeblas/py.typed", "moeblas/_core.pyi", "moeblas/torch/__init__.py"} < set(
        zipfile.ZipFile(wheel).namelist()
    )
    for name, phrase in (
        license_phrases() | {"nanobind.txt": "Wenzel Jakob", "robin_map.txt": "Permission is"}
    ).items():
        path = f"moeblas-{moeblas.__version__}.dist-info/licenses/{name}"
        assert phrase.encode() in zipfile.ZipFile(wheel).read(path)

    run(sys.executable, "-m", "venv", "--without-pip", "new")
    run(*pip, "--python", "new/bin/python", "install", *offline, wheel)
    (packages,) = tmp_path.glob("new/lib/python*/site-packages")
    (packages / "numpy").symlink_to(Path(np.__file__).parent)
    assert run("new/bin/python", "-c", USE, make_model()) == "(3, 256)\n"
    assert "qwen3moe" in run("new/bin/moeblas", "inspect", make_model())
    plugin = Path(run("new/bin/moeblas", "exec", "printenv", "GGML_BACKEND_PATH").strip())
    assert plugin == packages.resolve() / "moeblas/lib/libggml-moeblas.so"
    assert str(plugin.with_name("libmoeblas.so.0")) in run("ldd", plugin)
