find_package(Threads REQUIRED)
add_library(moeblas_os STATIC pages.cpp parallel.cpp processors.cpp thread_pool.cpp)
target_include_directories(moeblas_os PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moeblas_os PRIVATE moeblas_fmt Threads::Threads ${CMAKE_DL_LIBS})
