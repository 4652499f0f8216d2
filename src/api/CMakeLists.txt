moeblas_add_layer(api guard.cpp)
target_compile_definitions(moeblas_api PRIVATE MOEBLAS_VERSION="${PROJECT_VERSION}")
