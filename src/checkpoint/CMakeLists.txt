find_package(nlohmann_json REQUIRED)
moeblas_add_layer(checkpoint keys.cpp model.cpp tensor.cpp gguf/layers.cpp gguf/reader.cpp
    recipe/architectures.cpp recipe/moe_block.cpp recipe/recipe.cpp safetensors/config.cpp safetensors/packed_ints.cpp
    safetensors/json.cpp safetensors/layers.cpp safetensors/linear.cpp safetensors/quantization.cpp
    safetensors/last_folder.cpp safetensors/reader.cpp)
target_link_libraries(moeblas_checkpoint PRIVATE nlohmann_json::nlohmann_json)
