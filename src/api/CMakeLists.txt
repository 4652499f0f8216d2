moeblas_add_layer(api checks.cpp compat.cpp composed_layer.cpp devices.cpp grouped_gemm.cpp guard.cpp layer.cpp model.cpp operands.cpp ops.cpp
                  q8_gemm.cpp reference.cpp scaled_gemm.cpp weights.cpp)
set_source_files_properties(guard.cpp PROPERTIES COMPILE_DEFINITIONS MOEBLAS_VERSION="${PROJECT_VERSION}")
foreach(backend cuda vulkan opencl)
    string(TOUPPER ${backend} name)
    set_property(SOURCE devices.cpp APPEND PROPERTY COMPILE_DEFINITIONS MOEBLAS_WITH_${name}=$<TARGET_EXISTS:moeblas_${backend}>)
endforeach()
