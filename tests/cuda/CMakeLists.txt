add_test(NAME cuda_default_architectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures_test.cmake)

if(NOT TARGET moeblas_cuda)
    return()
endif()
find_package(CUDAToolkit REQUIRED)

add_executable(moeblas_cuda_tests contexts_test.cpp engine_test.cpp graphs_test.cpp rates_test.cpp strips_test.cpp wiring_test.cpp
               ${PROJECT_SOURCE_DIR}/src/cuda/pack/strips.cpp ${PROJECT_SOURCE_DIR}/src/cuda/pack/wiring.cpp)
target_link_libraries(moeblas_cuda_tests PRIVATE moeblas_test_support moeblas_formats moeblas_layout CUDA::cudart_static
                                                 GTest::gtest_main)
target_compile_options(moeblas_cuda_tests PRIVATE -O1)
add_test(NAME cuda_host_side COMMAND moeblas_cuda_tests --gtest_filter=-Graphs.*:Engine.*:Contexts.* --gtest_brief=1)
add_test(NAME cuda_graphs COMMAND moeblas_cuda_tests --gtest_filter=Graphs.*)
add_test(NAME cuda_engine COMMAND moeblas_cuda_tests --gtest_filter=Engine.*)
add_test(NAME cuda_no_context COMMAND moeblas_cuda_tests --gtest_filter=Contexts.AThread*)
add_test(NAME cuda_second_card COMMAND moeblas_cuda_tests --gtest_filter=Contexts.TheSecond*)
set_tests_properties(cuda_engine cuda_graphs cuda_no_context cuda_second_card
                     PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
