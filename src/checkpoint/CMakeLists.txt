find_package(nlohmann_json REQUIRED)
moeblas_add_layer(checkpoint architecture.cpp array.cpp block.cpp config.cpp gguf.cpp gguf_layers.cpp int4.cpp json.cpp
    keys.cpp linear.cpp mapped_file.cpp model.cpp recipe.cpp safetensors.cpp safetensors_layers.cpp)
target_link_libraries(moeblas_checkpoint PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(moeblas_checkpoint PRIVATE $<$<BOOL:${MOEBLAS_SANITIZE}>:MOEBLAS_SANITIZE>)
