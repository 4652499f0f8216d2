# The llama.cpp plug-in. It needs nothing of ggml to build.
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(ggml-moeblas MODULE host.cpp pages.cpp patterns.cpp plugin.cpp runner.cpp storage.cpp)
target_link_libraries(ggml-moeblas PRIVATE moeblas::moeblas moeblas_fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(ggml-moeblas PRIVATE LINKER:--no-undefined)
