find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(moeblas_cli
    bench.cpp bench_report.cpp check.cpp compat_calls.cpp floors.cpp inspect.cpp llama_cpp.cpp loading.cpp main.cpp
    npy.cpp operation.cpp output_file.cpp random_data.cpp run.cpp target.cpp text.cpp timing.cpp)
set_target_properties(moeblas_cli PROPERTIES OUTPUT_NAME moeblas)
target_link_libraries(moeblas_cli PRIVATE moeblas::moeblas CLI11::CLI11 moeblas_fmt nlohmann_json::nlohmann_json
                                          ${CMAKE_DL_LIBS})
# Nothing here is hot, and other libraries' templates make it slow to optimize.
target_compile_options(moeblas_cli PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(main.cpp bench_report.cpp llama_cpp.cpp PROPERTIES COMPILE_OPTIONS -O0)
