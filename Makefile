# A thin front for the CMake presets. docs/internals/building.md describes the targets.

# Such as CMAKE_ARGS=-DMOEBLAS_CUDA=OFF
CMAKE_ARGS ?=
PYTHON := .deps/venv/bin/python
# The package is built for the interpreter that has PyTorch, if tools/deps.sh could get one.
PACKAGE_PYTHON = $(CURDIR)/$$([ -f .deps/torch/installed ] && echo .deps/torch/bin/python || echo $(PYTHON))
WITH_PACKAGE = -DMOEBLAS_PYTHON=ON -DPython_EXECUTABLE=$(PACKAGE_PYTHON)
# The demo and the tests run here alone, and CUDA takes minutes to compile for each generation of card.
FOR_THIS_MACHINE = -DMOEBLAS_CUDA_NATIVE=ON

.PHONY: build configure deps test test-arm test-sanitizers test-vllm demo lint format clean
.NOTPARALLEL:

build: configure
	cmake --build --preset default

configure:
	cmake --preset default $(CMAKE_ARGS)

deps:
	@tools/deps.sh

test: deps
	@tools/deps.sh clang drivers llama1 torch
	cmake --preset default $(FOR_THIS_MACHINE) $(WITH_PACKAGE) $(CMAKE_ARGS)
	cmake --build --preset default
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $$(nproc)
	$(PYTHON) -m pytest
	PYTHONPATH=$(CURDIR)/build/python $(PACKAGE_PYTHON) -m pytest tests/package tests/manual
	$(PACKAGE_PYTHON) -m pytest tests/python/test_writers.py

test-arm:
	@tools/deps.sh cross
	cmake --preset arm
	cmake --build --preset arm
	ctest --test-dir build-arm --output-on-failure --no-tests=error --parallel $$(nproc) --tests-regex '^cpu_'

test-sanitizers:
	@tools/deps.sh clang
	cmake --preset sanitize $(CMAKE_ARGS)
	cmake --build --preset sanitize
	ctest --test-dir build-sanitize --output-on-failure --no-tests=error --parallel $$(nproc) \
		--tests-regex '^(unit$$|fuzz_|sanitized_)'
	cmake --preset threads
	cmake --build --preset threads
	build-threads/bin/moeblas_cpu_tests --gtest_filter='Threads.*'
	build-threads/bin/moeblas_offload_tests --gtest_filter='*/stand_in'

test-vllm:
	@tools/deps.sh vllm
	cmake --preset default $(FOR_THIS_MACHINE) $(CMAKE_ARGS)
	cmake --build --preset default --target moeblas_cli ggml-moeblas
	.deps/vllm/bin/python -m pip install --quiet --no-deps --no-build-isolation --force-reinstall \
		--config-settings=cmake.define.MOEBLAS_PREBUILT=$(CURDIR)/build .
	.deps/vllm/bin/python -m pytest tests/vllm

demo: deps
	cmake --preset default $(FOR_THIS_MACHINE) $(CMAKE_ARGS)
	cmake --build --preset default --target moeblas_cli ggml-moeblas
	@$(PYTHON) tools/demo.py build/bin/moeblas build/demo

lint:
	@tools/deps.sh lint
	cmake --preset lint $(WITH_PACKAGE) $(CMAKE_ARGS)
	tools/lint.sh

format:
	@tools/deps.sh lint
	tools/lint.sh --format

clean:
	rm -rf build build-*
