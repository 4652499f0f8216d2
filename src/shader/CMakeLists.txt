# What Vulkan and OpenCL share. Each of them that can be built calls moeblas_add_driver.
# A kernel includes another file by its name alone, whatever its folder.
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.inc)

# Adds the layer `name`, made of SOURCES and with the files EMBED in it, and this folder's layer if it is the first.
function(moeblas_add_driver name)
    cmake_parse_arguments(PARSE_ARGV 1 driver "" "" "SOURCES;EMBED")
    set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
    if(NOT TARGET moeblas_shader)
        set(sources compat/compat.cpp heuristics/tiling.cpp launch/plans.cpp launch/launchers.cpp pack/records.cpp
                    pack/weights.cpp runtime/cache.cpp runtime/context.cpp runtime/device.cpp)
        list(TRANSFORM sources PREPEND ${here}/)
        moeblas_add_layer(shader ${sources})
    endif()
    set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
    add_custom_command(OUTPUT ${embedded} DEPENDS ${driver_EMBED} ${here}/runtime/embed.cmake VERBATIM
                       COMMAND ${CMAKE_COMMAND} "-DFILES=${driver_EMBED}" -DFUNCTION=${name}_files -DOUTPUT=${embedded}
                               -P ${here}/runtime/embed.cmake)
    set_source_files_properties(${embedded} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    moeblas_add_layer(${name} ${driver_SOURCES} ${embedded})
    target_link_libraries(moeblas_${name} PUBLIC ${CMAKE_DL_LIBS})
endfunction()

add_subdirectory(vulkan)
add_subdirectory(opencl)
