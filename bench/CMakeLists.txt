add_executable(moeblas_cpu_packing cpu_packing.cpp)
target_link_libraries(moeblas_cpu_packing PRIVATE moeblas fmt::fmt-header-only)
