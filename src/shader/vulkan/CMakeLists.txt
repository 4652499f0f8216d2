if(NOT MOEBLAS_VULKAN)
    return()
endif()
set(MOEBLAS_NEWER_VULKAN ${PROJECT_SOURCE_DIR}/.deps/vulkan CACHE PATH "Where tools/deps.sh puts newer tools than Debian 12's")
find_program(MOEBLAS_GLSLC glslc NO_CACHE HINTS ${MOEBLAS_NEWER_VULKAN}/bin $ENV{VULKAN_SDK}/bin)
find_path(MOEBLAS_VULKAN_HEADERS vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
if(MOEBLAS_VULKAN_HEADERS)
    file(STRINGS ${MOEBLAS_VULKAN_HEADERS}/vulkan/vulkan_core.h recent REGEX "define VK_VERSION_1_3")
endif()
if(NOT MOEBLAS_GLSLC OR NOT recent)
    if(NOT MOEBLAS_VULKAN STREQUAL "AUTO")
        message(FATAL_ERROR "The Vulkan back end needs glslc and the headers of Vulkan 1.3")
    endif()
    message(STATUS "moeblas: no glslc, or no headers of Vulkan 1.3, so no Vulkan back end")
    return()
endif()

# A module is a kernel and a kind of arithmetic. Layouts and tiles are specialization constants.
set(modules combine.float dequantize_matrix.float gemm.float gemv.float peak.float prepare.float route.float
            small_m.float sort.float gemm.dot gemv.dot peak.dot prepare.dot
            quantize_q8_1.float read_table.float scatter.float strided_gemm.float strided_gemv.float
            strided_small_m.float widen.float write_table.float q8_1_gemm.dot q8_1_gemm.emulated)
set(trial ${CMAKE_CURRENT_BINARY_DIR}/trial.comp)
file(WRITE ${trial} "#version 460\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${MOEBLAS_GLSLC} --target-env=vulkan1.3 ${trial} -o ${trial}.spv RESULT_VARIABLE failed
                OUTPUT_QUIET ERROR_QUIET)
if(failed)
    message(STATUS "moeblas: Vulkan back end without its matrix tier: ${MOEBLAS_GLSLC} lacks GL_KHR_cooperative_matrix")
else()
    message(STATUS "moeblas: Vulkan back end")
    list(APPEND modules peak.matrix probe.matrix gemm.matrix peak.shallow gemm.shallow q8_1_gemm.matrix
                        q8_1_gemm.shallow)
endif()

set(float_flags --target-env=vulkan1.2 -DFLOAT_OPERANDS)
set(dot_flags --target-env=vulkan1.2)
set(emulated_flags ${dot_flags} -DEMULATED_DOT)
set(matrix_flags --target-env=vulkan1.3 -DMATRIX_MMA)
set(shallow_flags ${matrix_flags} -DSHALLOW_MATRICES)
file(GLOB shaders CONFIGURE_DEPENDS kernels/*)
set(includes vulkan/kernels kernels kernels/common kernels/compat kernels/gemm kernels/moe)
list(TRANSFORM includes PREPEND -I${PROJECT_SOURCE_DIR}/src/shader/)
foreach(module IN LISTS modules)
    string(REGEX MATCH "(.*)\\.(.*)" module ${module})
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/${CMAKE_MATCH_1})
    set(flags ${${CMAKE_MATCH_2}_flags})
    file(CONFIGURE OUTPUT ${folder}/kernel.inc CONTENT "#include \"${CMAKE_MATCH_1}.inc\"\n")
    add_custom_command(OUTPUT ${folder}/${module} DEPENDS ${shaders} ${kernel_files} VERBATIM
                       COMMAND ${MOEBLAS_GLSLC} ${flags} -Werror -I ${folder} ${includes}
                               ${CMAKE_CURRENT_SOURCE_DIR}/kernels/main.comp -o ${folder}/${module})
    list(APPEND compiled ${folder}/${module})
endforeach()

moeblas_add_driver(vulkan SOURCES api.cpp backend.cpp driver.cpp features.cpp queue.cpp EMBED ${compiled})
target_include_directories(moeblas_vulkan SYSTEM PRIVATE ${MOEBLAS_VULKAN_HEADERS})
