add_executable(moeblas_cpu_tests balance_test.cpp example_format.cpp kernels_test.cpp stack_test.cpp
                                 thread_pool_test.cpp threads_test.cpp)
target_link_libraries(moeblas_cpu_tests PRIVATE moeblas_cpu moeblas_formats moeblas_layout GTest::gtest_main)
target_compile_options(moeblas_cpu_tests PRIVATE -O1)
add_test(NAME cpu_internals COMMAND moeblas_cpu_tests --gtest_brief=1)

add_test(NAME cpu_instruction_sets_stay_private
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<FILTER:$<TARGET_OBJECTS:moeblas_cpu>,INCLUDE,/isa/>" -P
                 ${CMAKE_CURRENT_SOURCE_DIR}/private_code.cmake)

# qemu is about a hundred times slower than a processor. The cases left out are the largest, and reach no other kernel:
# cpu_internals packs, expands and runs every tile of every type. i8mm adds only kernels for packed int8.
if(CMAKE_CROSSCOMPILING_EMULATOR)
    set(too_long *Outliers*:*LaunchGrid*:*Skew*:*Larger*:*WholeLayer*:All/Moe.*:All/Gemm.Holds*:All/Gemm.Reads*)
    string(APPEND too_long :All/Packing.*:All/MoeVariants.*_f32)
    add_test(NAME cpu_neon_emulated COMMAND moeblas_conformance --gtest_filter=*/cpu_neon:*/cpu_neon_*-${too_long})
    add_test(NAME cpu_neoni8mm_emulated COMMAND moeblas_conformance --gtest_filter=*/cpu_neoni8mm_auto*-${too_long})
    set_tests_properties(cpu_neon_emulated cpu_neoni8mm_emulated PROPERTIES
                         ENVIRONMENT MOEBLAS_TEST_BRIEF=1)
endif()
