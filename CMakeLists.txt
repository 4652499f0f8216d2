cmake_minimum_required(VERSION 3.25)
project(moeblas VERSION 0.1.0 LANGUAGES C CXX)

set(MOEBLAS_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for wherever there is a toolkit")
option(MOEBLAS_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(MOEBLAS_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
                    "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${MOEBLAS_WERROR}>>:-Werror>")

find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_subdirectory(src)
if(MOEBLAS_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
