foreach(source gemm.c layer.cpp q8_gemm.c grouped_gemm.cpp scaled_gemm.cpp)
    cmake_path(GET source STEM name)
    add_executable(example_${name} ${source})
    target_link_libraries(example_${name} PRIVATE moeblas::moeblas)
    add_test(NAME example_${name} COMMAND example_${name})
endforeach()
# It needs a model file, so tests/python runs it.
add_executable(example_model model.c)
target_link_libraries(example_model PRIVATE moeblas::moeblas)
# The C headers must stay plain C99.
set_target_properties(example_gemm example_model PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(example_gemm PRIVATE -Wpedantic)
target_compile_options(example_model PRIVATE -Wpedantic)
target_link_libraries(example_gemm PRIVATE m)

# These two call their API themselves, so unlike the library they link its loader.
foreach(api Vulkan OpenCL)
    string(TOLOWER ${api} name)
    find_package(${api} QUIET)
    if(TARGET moeblas_${name} AND ${api}_FOUND)
        add_executable(example_${name} ${name}.c)
        target_link_libraries(example_${name} PRIVATE moeblas::moeblas ${api}::${api})
        add_test(NAME example_${name} COMMAND example_${name})
        set_tests_properties(example_${name} PROPERTIES SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION Validation
                             ENVIRONMENT "VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation;MOEBLAS_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache")
    endif()
endforeach()
