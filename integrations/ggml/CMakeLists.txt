# The llama.cpp plug-in. It needs nothing of ggml to build.
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(ggml-moeblas MODULE census.cpp cpu_site.cpp host.cpp pages.cpp patterns.cpp placement.cpp plugin.cpp
            routing.cpp runner.cpp stack.cpp storage.cpp cuda/cached_blocks.cpp cuda/card_site.cpp cuda/card_storage.cpp cuda/decorator.cpp
            cuda/session.cpp)
target_link_libraries(ggml-moeblas PRIVATE moeblas::moeblas moeblas_fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# ggml's own tables point into it, so dlclose must not unmap it.
target_link_options(ggml-moeblas PRIVATE LINKER:--no-undefined,-z,nodelete)

add_library(ggml-moeblas-preload MODULE preload.c)
target_compile_definitions(ggml-moeblas-preload PRIVATE _GNU_SOURCE)
target_link_libraries(ggml-moeblas-preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(ggml-moeblas ggml-moeblas-preload)
