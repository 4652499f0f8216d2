set(MOEBLAS_TEST_GGML ${PROJECT_SOURCE_DIR}/.deps/llama CACHE PATH "An installed ggml to test the plug-in in")
set(llama1 ${PROJECT_SOURCE_DIR}/.deps/llama1)

function(skip_ggml_test name folder)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: no ggml in ${folder}")
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endfunction()

function(add_ggml_graph_tests name target prefix)
    if(NOT EXISTS ${prefix}/include/ggml.h OR CMAKE_CROSSCOMPILING)
        skip_ggml_test(${name} ${prefix})
        return()
    endif()
    add_executable(${target} graphs_test.cpp)
    add_dependencies(${target} ggml-moeblas)
    target_compile_definitions(${target} PRIVATE PLUGIN="$<TARGET_FILE:ggml-moeblas>")
    target_compile_options(${target} PRIVATE -O0)
    target_include_directories(${target} SYSTEM PRIVATE ${prefix}/include)
    target_link_libraries(${target} PRIVATE moeblas_test_support GTest::gtest_main ${prefix}/lib/libggml.so
                                            ${prefix}/lib/libggml-base.so)
    if(EXISTS ${prefix}/lib/libggml-base.so.1)
        target_compile_definitions(${target} PRIVATE WITH_GGML_1)
    endif()
    # An old-style run path also serves the libraries' own needs.
    target_link_options(${target} PRIVATE LINKER:--allow-shlib-undefined,--disable-new-dtags)
    add_test(NAME ${name} COMMAND ${target} --gtest_brief=1)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

add_ggml_graph_tests(ggml_graphs moeblas_ggml_tests ${MOEBLAS_TEST_GGML})
add_ggml_graph_tests(ggml1_graphs moeblas_ggml1_tests ${llama1}/python)
# The second compiles all that the first does, so linting it is enough.
if(TARGET moeblas_ggml_tests AND TARGET moeblas_ggml1_tests)
    set_target_properties(moeblas_ggml_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

file(GLOB releases RELATIVE ${llama1}/headers ${llama1}/headers/*)
foreach(release IN LISTS releases)
    add_test(NAME ggml_abi_${release}
             COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/integrations/ggml
                     -isystem ${llama1}/headers/${release} ${CMAKE_CURRENT_SOURCE_DIR}/abi_check.cpp)
endforeach()
if(NOT releases)
    skip_ggml_test(ggml_abi ${llama1})
endif()
