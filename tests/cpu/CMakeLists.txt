add_executable(moeblas_cpu_tests kernels_test.cpp)
target_link_libraries(moeblas_cpu_tests PRIVATE moeblas_cpu moeblas_formats moeblas_layout GTest::gtest_main)
add_test(NAME cpu COMMAND moeblas_cpu_tests)
