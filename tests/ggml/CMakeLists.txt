set(MOEBLAS_TEST_GGML ${PROJECT_SOURCE_DIR}/.deps/llama CACHE PATH "An installed ggml to test the plug-in in")
if(NOT EXISTS ${MOEBLAS_TEST_GGML}/include/ggml.h OR CMAKE_CROSSCOMPILING)
    add_test(NAME ggml_graphs COMMAND ${CMAKE_COMMAND} -E echo "skipped: no ggml in ${MOEBLAS_TEST_GGML}")
    set_tests_properties(ggml_graphs PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
    return()
endif()

add_executable(moeblas_ggml_tests graphs_test.cpp)
add_dependencies(moeblas_ggml_tests ggml-moeblas)
target_compile_definitions(moeblas_ggml_tests PRIVATE PLUGIN="$<TARGET_FILE:ggml-moeblas>")
target_compile_options(moeblas_ggml_tests PRIVATE -O0)
target_include_directories(moeblas_ggml_tests SYSTEM PRIVATE ${MOEBLAS_TEST_GGML}/include)
target_link_libraries(moeblas_ggml_tests PRIVATE moeblas_test_support GTest::gtest_main
                                                 ${MOEBLAS_TEST_GGML}/lib/libggml.so ${MOEBLAS_TEST_GGML}/lib/libggml-base.so)
# An old-style run path also serves the libraries' own needs.
target_link_options(moeblas_ggml_tests PRIVATE LINKER:--allow-shlib-undefined,--disable-new-dtags)
add_test(NAME ggml_graphs COMMAND moeblas_ggml_tests --gtest_brief=1)
set_tests_properties(ggml_graphs PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
