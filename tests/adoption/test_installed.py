"""The build, installed and then moved: its files, find_package, pkg-config, and the archive."""

import os
import platform
import shlex
import shutil

import numpy as np
import pytest

from make_moe_gguf import Sizes, write_model
from outside import (
    COMPILERS,
    CPU_ONLY,
    EXAMPLES,
    VERSION,
    configure_app,
    dynamic_entries,
    files_under,
    loaded_library,
    need,
    run,
)
from support import BUILD, COMMAND, ROOT, license_phrases, moeblas, normal


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def lib(prefix):
    """Which folder that is depends on the distribution."""
    (link,) = prefix.rglob("libmoeblas.so")
    return link.parent


def test_a_plain_configuration_is_optimized(tmp_path):
    run("cmake", "-S", ROOT, "-B", tmp_path, "-DMOEBLAS_TESTS=OFF", *CPU_ONLY)
    assert "\nCMAKE_BUILD_TYPE:STRING=Release\n" in (tmp_path / "CMakeCache.txt").read_text()


def test_the_files(prefix, lib):
    headers = {f"include/{name}" for name in files_under(ROOT / "include")}
    libraries = {"libmoeblas.so", "libmoeblas.so.0", f"libmoeblas.so.{VERSION}"}
    libraries |= {"libggml-moeblas.so", "libggml-moeblas-preload.so"}
    packages = {"pkgconfig/moeblas.pc", *(f"cmake/moeblas/{name}" for name in files_under(lib / "cmake/moeblas"))}
    in_lib = {str(lib.relative_to(prefix) / name) for name in libraries | packages}
    licenses = {f"share/doc/moeblas/licenses/{name}" for name in license_phrases()}
    assert files_under(prefix) == {"bin/moeblas", "share/doc/moeblas/LICENSE"} | licenses | headers | in_lib
    for name, phrase in license_phrases().items():
        assert phrase in (prefix / "share/doc/moeblas/licenses" / name).read_text(errors="replace")
    for name in packages:
        assert not any(str(path) in (lib / name).read_text() for path in (ROOT, BUILD, prefix.parent))


def test_the_command_and_the_plug_in_load_the_installed_library(prefix, lib):
    assert run(prefix / "bin/moeblas", "--version") == f"{VERSION}\n"
    for client in (prefix / "bin/moeblas", lib / "libggml-moeblas.so"):
        assert loaded_library(client).parent == lib


def test_run_paths_name_neither_the_build_nor_the_current_folder(prefix, lib):
    """An empty entry is the current folder. The build's files count, since the wheel takes them as they are."""
    for file in (COMMAND, prefix / "bin/moeblas", *lib.glob("*.so"), *(BUILD / "lib").glob("*moeblas.so")):
        for path in dynamic_entries(file, "R(?:UN)?PATH"):
            assert all(entry.startswith(("$ORIGIN", "/")) for entry in path.split(":")), path
            assert str(BUILD) not in path


def test_only_the_compilers_runtimes_are_needed(prefix, lib):
    runtimes = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    for file in (lib / "libmoeblas.so", lib / "libggml-moeblas.so", prefix / "bin/moeblas"):
        needed = {name.split(".")[0] for name in dynamic_entries(file, "NEEDED") if not name.startswith("ld-")}
        assert needed <= runtimes | {"libmoeblas"} | ({"libgomp", "libomp"} if "ggml" in file.name else set())


@pytest.mark.parametrize("language", EXAMPLES)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_find_package(prefix, lib, compiler, language, tmp_path):
    build = configure_app(tmp_path, "find_package", compiler, language, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    run(build / "app")
    assert loaded_library(build / "app").parent == lib


@pytest.mark.parametrize("wanted, found", [("0.0.1", 1), (f"{VERSION} EXACT", 1), ("0.999", 0), ("1", 0)])
def test_find_package_by_version(lib, wanted, found, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(app NONE)
        find_package(moeblas {wanted} PATHS "{lib}/cmake" NO_DEFAULT_PATH)
        message(STATUS "found: ${{moeblas_FOUND}}")
    """)
    assert f"found: {found}\n" in run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build")


@pytest.mark.parametrize("language, standard", [("C", "c99"), ("CXX", "c++20")])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_pkg_config(lib, compiler, language, standard, tmp_path):
    driver = COMPILERS[compiler][language]
    need("pkg-config", driver)
    where = {"PKG_CONFIG_PATH": str(lib / "pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", f"moeblas = {VERSION}", **where))
    # Here the headers do not count as the system's, so their warnings show.
    strict = [f"-std={standard}", "-Wall", "-Wpedantic", "-Werror"]
    run(driver, *strict, shutil.copy(EXAMPLES[language], tmp_path), *flags, "-o", tmp_path / "app")
    run(tmp_path / "app", LD_LIBRARY_PATH=str(lib))


def test_the_archive_runs_a_layer_elsewhere(prefix, tmp_path):
    name = f"moeblas-{VERSION}-Linux-{platform.machine()}"
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path / "packed", cwd=tmp_path)
    run("tar", "-xf", tmp_path / f"packed/{name}.tar.gz", cwd=tmp_path)
    shutil.rmtree(tmp_path / "packed")
    assert os.listdir(tmp_path) == [name]
    assert files_under(tmp_path / name) == files_under(prefix)

    command = tmp_path / name / "bin/moeblas"
    assert loaded_library(command).is_relative_to(tmp_path / name)
    write_model(tmp_path / "model.gguf", "qwen3moe", Sizes(), expert_type="q4_0")
    np.save(tmp_path / "x.npy", normal(5, 256))
    job = ["run", "model.gguf", "--layer", "1", "--input", "x.npy", "--output"]
    run(command, *job, "y.npy", cwd=tmp_path)
    moeblas(*job, "expected.npy", cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.load(tmp_path / "expected.npy"))
    run(command, "check", "model.gguf", cwd=tmp_path)
