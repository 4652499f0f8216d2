add_executable(moeblas_cpu_tests balance_test.cpp example_format.cpp kernels_test.cpp matrix_kernel_test.cpp
                                 plain_tiles.cpp stack_test.cpp thread_pool_test.cpp threads_test.cpp)
target_link_libraries(moeblas_cpu_tests PRIVATE moeblas_cpu moeblas_formats moeblas_layout GTest::gtest_main)
target_compile_options(moeblas_cpu_tests PRIVATE -O1)
# plain_tiles.cpp compiles a kernel as an instruction set's unit does.
target_compile_options(moeblas_cpu_tests PRIVATE -ffp-contract=off)
target_compile_definitions(moeblas_cpu_tests PRIVATE $<$<BOOL:${MOEBLAS_SANITIZE}>:MOEBLAS_SANITIZE>)
add_test(NAME cpu_internals COMMAND moeblas_cpu_tests --gtest_brief=1)

# ThreadSanitizer cannot see OpenMP's barriers, and the other checking builds need not have a runtime.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
    add_executable(moeblas_openmp_tests openmp_test.cpp ${PROJECT_SOURCE_DIR}/src/cpu/runtime/threads.cpp)
    target_link_libraries(moeblas_openmp_tests PRIVATE moeblas_internal OpenMP::OpenMP_CXX GTest::gtest_main ${CMAKE_DL_LIBS})
    target_compile_definitions(moeblas_openmp_tests PRIVATE MOEBLAS_LIBRARY="$<TARGET_FILE:moeblas>")
    target_compile_options(moeblas_openmp_tests PRIVATE -O0)
    add_dependencies(moeblas_openmp_tests moeblas)
    add_test(NAME openmp_program COMMAND moeblas_openmp_tests --gtest_brief=1)
endif()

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
