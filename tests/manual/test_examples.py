"""Runs the manual's examples as a reader does: page by page and in order, each page in a folder of its own."""

import importlib.util
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pages import Example, all_examples, examples_in
from stand_ins import ONE_RANK, VARIABLES, adapt, make_files, python_names
from support import BUILD, LLAMA, ROOT

EXAMPLES = all_examples()
OPTIONAL_PART = re.compile(r"(?<= )\[(?=--|floats)([^][]*)\]")


def need(what, present):
    if not present:
        (pytest.fail if os.environ.get(f"MOEBLAS_REQUIRE_{what.upper()}") else pytest.skip)(f"needs {what}")


def need_tools_of(code):
    if re.search(r"llama-\w+ |moeblas compare", code):
        need("llama", LLAMA.exists())
    if re.search(r"torch|transformers|bench/python_", code):
        need("torch", importlib.util.find_spec("transformers"))


def readings(synopsis):
    """Without any of its optional parts, and with all."""
    shortest = longest = synopsis
    while OPTIONAL_PART.search(longest):
        shortest, longest = OPTIONAL_PART.sub("", shortest), OPTIONAL_PART.sub(r"\1", longest)
    return dict.fromkeys([shortest, longest])


class Reader:
    """Keeps what a page's earlier examples left: files, `export` and `cd`, and Python's names."""

    def __init__(self, page, folder):
        self.page, self.folder, self.settings, self.names = page, folder, [], None

    def shell(self, command):
        script = "\n".join([*self.settings, command])
        if re.match(r"(\S*moeblas exec )?llama-server", command):
            return self.serve("\n".join([*self.settings, f"exec {command}"]))
        result = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        if "GGML_BACKEND_PATH" in script and re.match(r"(\S+=\S+ )?llama-bench", command):
            assert "moeblas: took" in result.stderr
        if command.startswith(("export ", "cd ")):
            self.settings.append(command)
        return result.stdout

    def serve(self, script):
        """Until it is ready."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(["bash", "-c", script], **options) as server:
            watchdog = threading.Timer(300, server.kill)
            watchdog.start()
            log = ""
            while "listening" not in log and (line := server.stdout.readline()):
                log += line
            watchdog.cancel()
            server.kill()  # it misses a SIGTERM that comes this early
        assert "listening" in log and "moeblas: took" in log, log

    def python(self, code, line):
        self.names = self.names or python_names(self.page)
        exec(compile("\n" * (line - 1) + code, self.page, "exec"), self.names)

    def compile(self, code, language):
        compiler = ["cc", "-xc", "-std=c99"] if language == "c" else ["c++", "-xc++", "-std=c++20"]
        if not code.startswith("#include"):
            code = f'#include "{Path(__file__).with_name("given.h")}"\nvoid fragment(void) {{\n{code}}}\n'
        flags = ["-fsyntax-only", "-Wall", "-Wno-unused", "-Werror", f"-I{ROOT}/include", f"-I{ROOT}/src"]
        subprocess.run([*compiler, *flags, "-"], input=code, text=True, check=True)


@pytest.fixture(scope="module")
def readers():
    return {}


@pytest.fixture
def reader(example, readers, tmp_path_factory, monkeypatch):
    if example.page not in readers:
        readers[example.page] = Reader(example.page, tmp_path_factory.mktemp(Path(example.page).stem))
    reader = readers[example.page]
    programs = [BUILD / "bin", Path(sys.executable).parent, os.environ["PATH"], LLAMA]
    variables = {"PATH": ":".join(map(str, programs)), "HOME": str(reader.folder), "PWD": str(reader.folder)}
    for name, value in (variables | VARIABLES | (ONE_RANK if example.language == "python" else {})).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(reader.folder)
    yield reader
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def check_excerpt(code, source):
    """Spacing aside. A line of `...` stands for any text."""
    rest = "".join((ROOT / source).read_text().split())
    for piece in re.split(r"^\s*(?://|#)? ?\.\.\.$", code, flags=re.MULTILINE):
        if wanted := "".join(piece.split()):
            assert wanted in rest, f"{source} does not have:\n{piece}"
            rest = rest.partition(wanted)[2]


def check_output(example, output):
    if example.code == "moeblas devices":  # below the heading, each machine has its own
        assert output.splitlines()[0].split() == example.output.splitlines()[0].split()
    else:
        assert output.strip() == example.output.strip()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: f"{example.page}:{example.line}")
def test_example(example, reader):
    if example.source:
        return check_excerpt(example.code, example.source)
    if example.language in ("c", "cpp") and not example.skip:
        return reader.compile(example.code, example.language)
    code, lack = (None, example.skip) if example.skip else adapt(example.code)
    if code is not None:
        assert example.language in ("sh", "python"), "nothing runs this language: mark the block, as pages.py says"
        need_tools_of(code)
        make_files(example.page, code)
        if example.language == "python":
            reader.python(code, example.line)
        else:
            outputs = [reader.shell(command) for command in readings(code)]
            if example.output:
                check_output(example, outputs[-1])
    if lack:
        pytest.skip(f"{example.page}:{example.line} {lack}")


def test_every_kind_of_block_is_found():
    page = "Text\n\n    one \\\n      --more\n    two\n\n- A list\n  ```python\n  three\n  ```\n\n```text\nnone\n```\n"
    page += "\n```\n$ four\nits output\n```\n\n<!-- skip: slow -->\n\n    five\n"
    assert list(examples_in("page", page)) == [
        Example("page", 3, "sh", "one \\\n  --more"),
        Example("page", 5, "sh", "two"),
        Example("page", 9, "python", "three\n"),
        Example("page", 17, "sh", "four", "its output\n"),
        Example("page", 23, "sh", "five\n", skip="slow"),
    ]
    assert {example.language for example in EXAMPLES} >= {"sh", "python", "c", "cpp"}
