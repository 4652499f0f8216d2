add_executable(moeblas_cpu_tests balance_test.cpp kernels_test.cpp threads_test.cpp)
target_link_libraries(moeblas_cpu_tests PRIVATE moeblas_cpu moeblas_formats moeblas_layout GTest::gtest_main)
target_compile_options(moeblas_cpu_tests PRIVATE -O1)
add_test(NAME cpu_internals COMMAND moeblas_cpu_tests --gtest_brief=1)

add_test(NAME cpu_instruction_sets_stay_private
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<FILTER:$<TARGET_OBJECTS:moeblas_cpu>,INCLUDE,/isa/>" -P
                 ${CMAKE_CURRENT_SOURCE_DIR}/private_code.cmake)
