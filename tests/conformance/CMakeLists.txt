set(cases compat_test.cpp gemm_test.cpp hazards_test.cpp layer_test.cpp loud_channels_test.cpp moe_gemm_test.cpp
          moe_test.cpp property_test.cpp residuals_test.cpp reuse_test.cpp route_test.cpp scaled_gemm_test.cpp sort_test.cpp
          transposed_test.cpp weights_test.cpp)
add_executable(moeblas_conformance main.cpp harness.cpp memory.cpp ${cases})
target_link_libraries(moeblas_conformance PRIVATE moeblas_test_support GTest::gtest)
# The tests' own time goes into the oracle and the support code.
if(NOT CMAKE_UNITY_BUILD)
    set_source_files_properties(main.cpp ${cases} PROPERTIES COMPILE_OPTIONS -O0)
endif()

foreach(target cpu_portable cpu_avx2 cpu_avxvnni cpu_avx512 cpu_amx cpu_neon cpu_neoni8mm cuda_wgmma cuda_mma cuda_imma)
    add_test(NAME conformance_${target} COMMAND moeblas_conformance --gtest_filter=*/${target}:*/${target}_*)
    # Spinning workers would starve the tests that run beside this one.
    set_tests_properties(conformance_${target} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

if(MOEBLAS_SANITIZE)
    foreach(target cpu_avx2 cpu_neon)
        add_test(NAME sanitized_${target} COMMAND moeblas_conformance
                 --gtest_filter=*/${target}:*/${target}_*-*Outliers*:*LaunchGrid*:*Skew*:*Larger*)
        set_tests_properties(sanitized_${target} PROPERTIES SKIP_RETURN_CODE 77
                             ENVIRONMENT MOEBLAS_TEST_BRIEF=1)
    endforeach()
endif()
