add_executable(moeblas_offload_tests cache_test.cpp policy_test.cpp stand_in.cpp
                                     ${PROJECT_SOURCE_DIR}/src/offload/residency.cpp)
target_link_libraries(moeblas_offload_tests PRIVATE moeblas_test_support moeblas_fmt GTest::gtest_main)
target_compile_options(moeblas_offload_tests PRIVATE -O0)
add_test(NAME offload COMMAND moeblas_offload_tests --gtest_filter=-*/cuda --gtest_brief=1)
add_test(NAME offload_cuda COMMAND moeblas_offload_tests --gtest_filter=*/cuda)
set_tests_properties(offload_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
