#!/bin/sh
# Installs what is missing of what building and testing need. Each argument adds a group: `lint`, `cross`.
# System packages come from apt; everything else goes under .deps/.
set -eu
cd "$(dirname "$0")/.."

packages="ca-certificates cmake g++ libcli11-dev libfmt-dev libgtest-dev ninja-build nlohmann-json3-dev python3-venv"
for group; do
    case $group in
    lint) packages="$packages clang-format clang-tidy git libomp-dev" ;;
    cross) packages="$packages g++-aarch64-linux-gnu qemu-user" ;;
    *) echo "deps.sh: unknown group $group" >&2 && exit 2 ;;
    esac
done
llama_cpp="llama.cpp=9222=cpu*"

has() { command -v "$1" >/dev/null; }

install_packages() {
    if ! has apt-get; then
        echo "This system has no apt. It needs its own versions of: $packages"
        return
    fi
    missing=
    for package in $packages; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    as_root=
    if [ "$(id -u)" != 0 ]; then
        has sudo || { echo "Run this as root, then try again: apt-get install$missing" >&2 && exit 1; }
        as_root=sudo
    fi
    echo "Installing$missing"
    $as_root apt-get update -qq
    # shellcheck disable=SC2086
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null
}

# The copy of the requirements marks a finished installation, and the venv holds its own path, so it cannot be moved.
install_python_tools() {
    if cmp -s tools/requirements.txt .deps/venv/requirements.txt && .deps/venv/bin/pip --version >/dev/null 2>&1; then
        return
    fi
    echo "Installing Python tools into .deps/venv"
    python3 -m venv --clear .deps/venv
    .deps/venv/bin/python -m pip install --quiet --disable-pip-version-check -r tools/requirements.txt
    cp tools/requirements.txt .deps/venv/
}

# Only tests use llama.cpp, and they say so when they are skipped for lack of it.
install_llama_cpp() {
    [ "$(cat .deps/llama/installed 2>/dev/null)" != "$llama_cpp" ] || return 0
    for conda in micromamba mamba conda; do
        has $conda || continue
        echo "Installing llama.cpp into .deps/llama, for the tests that compare with it"
        rm -rf .deps/llama
        if $conda create --yes --quiet --prefix "$PWD/.deps/llama" --override-channels -c conda-forge "$llama_cpp" >/dev/null; then
            echo "$llama_cpp" >.deps/llama/installed
            return
        fi
        rm -rf .deps/llama
        break
    done
    echo "Note: the tests that compare with llama.cpp will be skipped. They need it from micromamba, mamba or conda."
}

install_packages
install_python_tools
install_llama_cpp
