# What `cmake --install` and CPack deliver. Installed files find each other by relative paths, so the tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(DIRECTORY include/moeblas TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/moeblas)
install(DIRECTORY ${MOEBLAS_LICENSES} DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/moeblas)

function(moeblas_add_run_path target from to)
    cmake_path(RELATIVE_PATH to BASE_DIRECTORY ${from})
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN/${to})
endfunction()

set(binaries moeblas)
install(TARGETS moeblas EXPORT moeblas INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(MOEBLAS_CLI)
    list(APPEND binaries moeblas_cli)
    moeblas_add_run_path(moeblas_cli ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    install(TARGETS moeblas_cli)
endif()
if(MOEBLAS_PLUGIN)
    list(APPEND binaries ggml-moeblas)
    set_property(TARGET ggml-moeblas APPEND PROPERTY INSTALL_RPATH $ORIGIN)
    install(TARGETS ggml-moeblas ggml-moeblas-preload DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
# Clang's OpenMP runtime may lie outside the loader's folders.
set_target_properties(${binaries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# One run path serves the build too. To change it while installing, CMake would pad the build's with empty entries,
# which make the loader search the current folder.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CONFIGURATION_TYPES)
    set_target_properties(${binaries} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
    if(MOEBLAS_CLI)
        moeblas_add_run_path(moeblas_cli ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
    endif()
endif()

# The library's dependencies are all private, so the exported target is the whole package.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/moeblas)
install(EXPORT moeblas NAMESPACE moeblas:: FILE moeblasConfig.cmake DESTINATION ${package})
write_basic_package_version_file(package/moeblasConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/moeblasConfigVersion.cmake DESTINATION ${package})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR} OUTPUT_VARIABLE to_headers)
configure_file(cmake/moeblas.pc.in package/moeblas.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/moeblas.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
    set(CPACK_GENERATOR TGZ)
    set(CPACK_SYSTEM_NAME ${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
    include(CPack)
endif()
