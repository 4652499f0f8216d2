add_library(moeblas_fmt STATIC base/fmt.cpp)
target_include_directories(moeblas_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)

add_subdirectory(os)

# What every layer compiles with.
add_library(moeblas_internal INTERFACE)
target_include_directories(moeblas_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(moeblas_internal INTERFACE moeblas_fmt moeblas_os)

add_library(moeblas SHARED)
add_library(moeblas::moeblas ALIAS moeblas)
target_include_directories(moeblas PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(moeblas PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# Adds the object library moeblas_<name> to libmoeblas. Unit tests link the ones that they need.
function(moeblas_add_layer name)
    add_library(moeblas_${name} OBJECT ${ARGN})
    target_link_libraries(moeblas_${name} PUBLIC moeblas_internal)
    target_link_libraries(moeblas PRIVATE moeblas_${name})
endfunction()

moeblas_add_layer(layout layout/codebooks.cpp layout/layout.cpp)
add_subdirectory(formats)
add_subdirectory(cpu)
add_subdirectory(reference)
add_subdirectory(checkpoint)
moeblas_add_layer(offload offload/dispatcher.cpp offload/expert_cache.cpp offload/residency.cpp offload/uploader.cpp)
add_subdirectory(api)
moeblas_add_layer(compat compat/grouped_gemm.cpp compat/plans.cpp compat/q8_gemm.cpp compat/scaled_gemm.cpp)

# The `sanitize` preset. Its checks are slow to optimize, so the library does without those that cost most.
if(MOEBLAS_SANITIZE)
    foreach(layer api checkpoint compat cpu fmt formats os reference)
        target_compile_options(moeblas_${layer} PRIVATE -O1 -fno-sanitize=null,object-size,pointer-overflow,vptr)
    endforeach()
    foreach(layer api checkpoint compat)
        target_compile_options(moeblas_${layer} PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize=alignment)
    endforeach()
endif()

target_link_options(moeblas PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map")
# Idle workers run the library's code, so dlclose must not unmap it.
target_link_options(moeblas PRIVATE LINKER:-z,nodelete)
set_property(TARGET moeblas APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
add_subdirectory(cuda)
add_subdirectory(shader)
