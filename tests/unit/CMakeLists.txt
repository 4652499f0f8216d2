add_executable(moeblas_unit_tests allocations.cpp backoff_test.cpp errors_test.cpp formats_test.cpp hot_calls_test.cpp
                                  reference_test.cpp model_test.cpp out_of_memory_test.cpp small_floats_test.cpp)
target_link_libraries(moeblas_unit_tests PRIVATE moeblas_formats moeblas_layout moeblas_test_support GTest::gtest_main)
target_compile_options(moeblas_unit_tests PRIVATE -O0)
add_test(NAME unit COMMAND moeblas_unit_tests --gtest_brief=1)
# One test asks for more memory than there is.
set_tests_properties(unit PROPERTIES ENVIRONMENT ASAN_OPTIONS=allocator_may_return_null=1)
