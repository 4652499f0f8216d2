#!/bin/sh
# Checks all the code, with warnings as errors. With --format, rewrites it instead.
set -eu
cd "$(dirname "$0")/.."
tools=.deps/venv/bin

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }
c_family() { files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh'; }

if [ "${1-}" = --format ]; then
    c_family | xargs -0 clang-format -i
    $tools/ruff format
    exit
fi

c_family | xargs -0 clang-format --dry-run --Werror
$tools/ruff format --check
$tools/ruff check
files '*.py' ':!tests/' | xargs -0 $tools/mypy

# clang-tidy 14 cannot parse CUDA 13's headers, so .cu files are only formatted. Unknown flags are GCC's.
log=build/clang-tidy.log
if ! run-clang-tidy -p build -quiet -extra-arg=-Wno-unknown-warning-option -extra-arg=-Wno-ignored-optimization-argument \
    '\.(c|cpp)$' >$log 2>&1; then
    grep -Ev '^clang-tidy|warnings? generated' $log
    exit 1
fi
