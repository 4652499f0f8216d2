"""FetchContent from a git URL. The library is compiled once by each compiler, unoptimized and for the CPU alone."""

import json
import re
import shlex

import pytest

from outside import COMPILERS, CPU_ONLY, EXAMPLES, configure_app, files_under, loaded_library, need, run
from support import ROOT

# These save three quarters of the time. Each folder becomes one unit, so its files' private names must not clash.
QUICK = ("-DMOEBLAS_CPU_SETS=portable", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of a repository with the checkout's files as they are now, committed or not."""
    need("git")
    folder = tmp_path_factory.mktemp("moeblas.git")
    alone = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_DIR": str(folder)}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    run(*git, "init", "--bare", "--initial-branch=main", **alone)
    run(*git, "add", "--all", cwd=ROOT, GIT_WORK_TREE=str(ROOT), **alone)
    run(*git, "commit", "--message=Snapshot", cwd=ROOT, GIT_WORK_TREE=str(ROOT), **alone)
    return folder.as_uri()


@pytest.fixture
def configure(url, tmp_path):
    """Calls share a build folder, so the library is not compiled again."""
    fixed = (f"-DMOEBLAS_URL={url}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *CPU_ONLY, *QUICK)
    queries = tmp_path / "build/.cmake/api/v1/query"
    queries.mkdir(parents=True)
    (queries / "codemodel-v2").touch()
    return lambda compiler, language, *more: configure_app(tmp_path, "fetch_content", compiler, language, *fixed, *more)


def targets(build):
    replies = (build / ".cmake/api/v1/reply").glob("target-*.json")
    return {target["name"]: target for target in (json.loads(reply.read_text()) for reply in replies)}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_fetch_content(configure, compiler, tmp_path):
    for language in EXAMPLES:
        build = configure(compiler, language)
        run("cmake", "--build", build)
        run(build / "app")
        assert loaded_library(build / "app").is_relative_to(build / "_deps/moeblas-build")

    run("cmake", "--install", build, "--prefix", tmp_path / "without")
    assert files_under(tmp_path / "without") == {"bin/app"}
    configure(compiler, language, "-DMOEBLAS_INSTALL=ON", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", tmp_path / "with")
    run(tmp_path / "with/bin/app", LD_LIBRARY_PATH=str(tmp_path / "with/lib"))
    assert not (build / "CPackConfig.cmake").exists()


def test_the_parent_gets_only_what_it_asks_for(configure, tmp_path):
    build = configure("gcc", "CXX", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tmp_path}/build/mine")

    units = json.loads((build / "compile_commands.json").read_text())
    (command,) = (unit["command"] for unit in units if "/app.dir/" in unit["command"])
    flags = {word for word in shlex.split(command) if word.startswith("-")}
    assert flags - {"-std=gnu++20"} == {f"-I{build}/_deps/moeblas-src/include", "-o", "-c"}

    ours = targets(build)
    assert ours.pop("app")["artifacts"] == [{"path": "app"}]
    assert ours.pop("moeblas")["artifacts"] == [{"path": "mine/libmoeblas.so"}]
    assert all(name.startswith("moeblas_") for name in ours)
    assert {target["type"] for target in ours.values()} <= {"OBJECT_LIBRARY", "STATIC_LIBRARY"}

    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE))
    assert cache["CMAKE_BUILD_TYPE"] == cache["CMAKE_CXX_FLAGS"] == ""
    assert not [name for name in cache if re.match("BUILD_|CPACK_|CMAKE_PROJECT_VERSION|CMAKE_INSTALL_LIBDIR", name)]
    packages = re.findall(r"configuration file for (\S+)\.$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    assert set(packages) == {"fmt", "nlohmann_json"}

    configure("gcc", "CXX", "-DMOEBLAS_CLI=ON", "-DMOEBLAS_PLUGIN=ON")
    assert set(targets(build)) - set(ours) == {"app", "moeblas", "moeblas_cli", "ggml-moeblas", "ggml-moeblas-preload"}
