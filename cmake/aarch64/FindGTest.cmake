# Debian's libgtest-dev has libraries for the host only, and the sources too.
if(NOT TARGET GTest::gtest)
    add_subdirectory(/usr/src/googletest ${PROJECT_BINARY_DIR}/googletest EXCLUDE_FROM_ALL SYSTEM)
    target_compile_options(gtest PRIVATE -O0 -w)
    target_compile_options(gmock PRIVATE -O0 -w)
endif()
set(GTest_FOUND TRUE)
