moeblas_add_layer(api cache.cpp checks.cpp composed_layer.cpp devices.cpp guard.cpp interop.cpp layer.cpp model.cpp
                  operands.cpp ops.cpp reference.cpp training.cpp weights.cpp)
set_source_files_properties(guard.cpp PROPERTIES COMPILE_DEFINITIONS MOEBLAS_VERSION="${PROJECT_VERSION}")
foreach(backend cuda vulkan opencl)
    string(TOUPPER ${backend} name)
    set_property(SOURCE devices.cpp APPEND PROPERTY COMPILE_DEFINITIONS MOEBLAS_WITH_${name}=$<TARGET_EXISTS:moeblas_${backend}>)
endforeach()
