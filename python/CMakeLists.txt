# The Python package. In a build folder it is python/moeblas, for PYTHONPATH. scikit-build-core installs it as a wheel.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD AND MOEBLAS_PREBUILT)
    add_library(moeblas::moeblas SHARED IMPORTED)
    file(REAL_PATH ${MOEBLAS_PREBUILT}/lib/libmoeblas.so.0 library)
    set_target_properties(moeblas::moeblas PROPERTIES IMPORTED_LOCATION ${library}
                          INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)
    add_executable(moeblas_cli IMPORTED)
    set_target_properties(moeblas_cli PROPERTIES IMPORTED_LOCATION ${MOEBLAS_PREBUILT}/bin/moeblas)
    foreach(plugin ggml-moeblas ggml-moeblas-preload)
        add_library(${plugin} MODULE IMPORTED)
        set_target_properties(${plugin} PROPERTIES IMPORTED_LOCATION ${MOEBLAS_PREBUILT}/lib/lib${plugin}.so)
    endforeach()
endif()

# nanobind's own sources are not ours to lint.
set(lints "${CMAKE_EXPORT_COMPILE_COMMANDS}")
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
nanobind_add_module(moeblas_python STABLE_ABI NB_SUPPRESS_WARNINGS
    bindings/arrays.cpp bindings/call.cpp bindings/gil.cpp bindings/layers.cpp bindings/module.cpp
    bindings/operations.cpp bindings/weights.cpp)
target_link_libraries(moeblas_python PRIVATE moeblas::moeblas fmt::fmt-header-only)
# A RUNPATH would hide the interpreter's own search path, and with it the C++ runtime that conda's PyTorch needs.
target_link_options(moeblas_python PRIVATE LINKER:--disable-new-dtags)
set(package ${CMAKE_CURRENT_BINARY_DIR}/moeblas)
set_target_properties(moeblas_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                      INSTALL_RPATH $ORIGIN/lib)
# One unit reads nanobind's headers once.
set_target_properties(moeblas_python PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS "${lints}")

if(NOT SKBUILD)
    file(MAKE_DIRECTORY ${package})
    file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/moeblas moeblas/*)
    list(REMOVE_ITEM sources __pycache__)
    foreach(source IN LISTS sources)
        file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/moeblas/${source} ${package}/${source} SYMBOLIC)
    endforeach()
    file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)
    file(CREATE_LINK ${PROJECT_BINARY_DIR}/lib ${package}/lib SYMBOLIC)
    return()
endif()

# A wheel cannot hold links, so the library has only its soname. The command looks for it in ../lib, as when built.
add_dependencies(moeblas_python moeblas_cli)
install(TARGETS moeblas_python LIBRARY DESTINATION moeblas COMPONENT python)
install(PROGRAMS $<TARGET_FILE:moeblas::moeblas> DESTINATION moeblas/lib RENAME libmoeblas.so.0 COMPONENT python)
install(PROGRAMS $<TARGET_FILE:moeblas_cli> DESTINATION moeblas/bin COMPONENT python)
if(MOEBLAS_PLUGIN)
    add_dependencies(moeblas_python ggml-moeblas)
    install(PROGRAMS $<TARGET_FILE:ggml-moeblas> $<TARGET_FILE:ggml-moeblas-preload> DESTINATION moeblas/lib
            COMPONENT python)
endif()

set(licenses ${CMAKE_CURRENT_BINARY_DIR}/licenses)
moeblas_copy_license(nanobind ${licenses} ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE ${nanobind_DIR}/../LICENSE)
moeblas_extract_license(robin_map ${licenses} ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h)
install(DIRECTORY ${MOEBLAS_LICENSES} ${licenses} DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT python)
