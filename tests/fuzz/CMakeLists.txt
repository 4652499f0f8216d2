# docs/internals/building.md says how to run these.
if(NOT MOEBLAS_SANITIZE)
    return()
endif()

add_library(moeblas_fuzz_support STATIC models.cpp support.cpp)
target_link_libraries(moeblas_fuzz_support PUBLIC moeblas moeblas_fmt)
# The fuzzers' own code only has to be quick.
set_source_files_properties(caller.cpp config.cpp descriptors.cpp models.cpp support.cpp PROPERTIES COMPILE_OPTIONS
                            -fno-sanitize=undefined)
add_custom_target(moeblas_fuzzers)

find_program(MOEBLAS_TEST_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.deps/venv/bin NO_CACHE)
add_test(NAME fuzz_corpus COMMAND ${MOEBLAS_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/make_corpus.py corpus)
set_tests_properties(fuzz_corpus PROPERTIES FIXTURES_SETUP fuzz_corpus
                     ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/tools:${PROJECT_SOURCE_DIR}/tests/python)

foreach(name config descriptors gguf npy safetensors)
    add_executable(fuzz_${name} ${name}.cpp)
    target_link_libraries(fuzz_${name} PRIVATE moeblas_fuzz_support)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(moeblas_fuzzers fuzz_${name})
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} -runs=0 -timeout=20 -malloc_limit_mb=256 corpus/${name})
    set_tests_properties(fuzz_${name} PROPERTIES FIXTURES_REQUIRED fuzz_corpus)
endforeach()

target_sources(fuzz_descriptors PRIVATE caller.cpp)
target_sources(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli/npy.cpp)
target_include_directories(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_compile_options(fuzz_npy PRIVATE $<TARGET_PROPERTY:moeblas_checkpoint,COMPILE_OPTIONS>)
